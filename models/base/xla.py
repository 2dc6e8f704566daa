"""Index selection that works both with and without XLA, which requires static shapes."""

import tensorflow as tf

from facetrec.models.base.tf_internals import is_compiled


def select_active_indices(mask: tf.Tensor) -> tf.Tensor:
    """Return the int32 indices into the flattened boolean `mask` that need computing.

    Without XLA these are the true entries, so padding costs nothing. Under XLA they are all entries, so the caller
    must also mask the results for the false ones.
    """
    if is_compiled():
        static_size = mask.shape.num_elements()
        return tf.range(tf.size(mask) if static_size is None else static_size)
    return tf.cast(tf.where(tf.reshape(mask, [-1]))[:, 0], tf.int32)
