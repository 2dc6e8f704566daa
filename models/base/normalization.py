"""The TensorFlow forms of the rules in `facetrec.schema.normalization`, which a request's strings go through.

Stock ops don't apply Unicode NFC, they trim only ASCII whitespace, and they recognize only ASCII digits.
"""

import tensorflow as tf

from facetrec.schema.columns import CATEGORY_SEPARATOR
from facetrec.schema.normalization import CATEGORY_SEPARATOR_PATTERN, WHOLE_NUMBER_PATTERN
from facetrec.schema.units import TIME_UNIT_THRESHOLDS


def normalize_behaviors(behaviors: tf.Tensor) -> tf.Tensor:
    """Apply `normalize_behavior` to a string tensor."""
    names = tf.strings.lower(tf.strings.strip(behaviors), encoding="utf-8")
    return tf.strings.regex_replace(names, WHOLE_NUMBER_PATTERN, r"\1")


def make_label_keys(names: tf.Tensor) -> tf.Tensor:
    """Apply `make_label_key` to a string tensor of category names or brands.

    This lower-cases where that function case-folds, so the two differ for a few letters, such as "ß". The item table
    computes its own keys with this function, so a filter still finds such a name in the catalogue's spelling.
    """
    paths = tf.strings.regex_replace(names, CATEGORY_SEPARATOR_PATTERN, CATEGORY_SEPARATOR)
    return tf.strings.lower(tf.strings.strip(paths), encoding="utf-8")


def convert_to_seconds(timestamps: tf.Tensor) -> tf.Tensor:
    """Convert Unix timestamps in any unit from seconds to nanoseconds to seconds. A negative one becomes 0."""
    for _ in TIME_UNIT_THRESHOLDS:
        timestamps = tf.where(timestamps >= TIME_UNIT_THRESHOLDS[0], timestamps // 1000, tf.maximum(timestamps, 0))
    return timestamps
