"""Validation of the serialized `tf.Example`s that the signature `serving_default` takes."""

from collections.abc import Sequence

import tensorflow as tf

from facetrec.models.base.assertions import assert_all_known


def require_features(examples: tf.Tensor, feature_names: Sequence[str]) -> tf.Tensor:
    """Return `examples` [batch_size]. One that lacks any of `feature_names` fails the request.

    A feature may be an empty list, which `tf.io.parse_example` can't distinguish from a missing feature.
    """
    features = _decode_field(examples, "tensorflow.Example", "features")[:, 0]
    entries = _decode_field(features, "tensorflow.Features", "feature")
    keys = _decode_field(entries, "tensorflow.Features.FeatureEntry", "key")  # [batch_size, entry_count, 1]
    required_names = tf.constant(feature_names)
    is_present = tf.reduce_all(tf.reduce_any(keys == required_names, 1), 0)
    assertion = assert_all_known(
        required_names,
        is_present,
        "A tf.Example lacks the feature `",
        f"`. The required features are: {', '.join(feature_names)}",
    )
    with tf.control_dependencies([assertion]):
        return tf.identity(examples)


def _decode_field(messages: tf.Tensor, message_type: str, field_name: str) -> tf.Tensor:
    """Return a string or message field of serialized `messages` [...], as [..., n] padded with "", with n ≥ 1."""
    _, [values] = tf.io.decode_proto(messages, message_type, [field_name], [tf.string])
    return values
