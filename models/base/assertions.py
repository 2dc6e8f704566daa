"""Assertions that reject a request from inside the graph."""

import tensorflow as tf

from facetrec.models.base.sparse_ops import find_true_indices

_MAX_QUOTED_BYTES = 100


def assert_all_known(names: tf.Tensor, is_known: tf.Tensor, prefix: str, suffix: str = "") -> tf.Operation:
    """Return an op that fails unless `is_known` is true for all `names`, which are strings of the same shape.

    The error message is `prefix`, the first unknown name, and `suffix`.
    """
    unknown_indices = find_true_indices(~tf.reshape(is_known, [-1]))
    unknown_names = tf.gather(tf.reshape(names, [-1]), unknown_indices)
    quoted_name = tf.strings.substr(tf.strings.reduce_join(unknown_names[:1]), 0, _MAX_QUOTED_BYTES)
    return tf.Assert(tf.size(unknown_names) == 0, [tf.strings.join([prefix, quoted_name, suffix])])
