"""A lookup table from string ids to indices."""

import numpy as np
import tensorflow as tf


class IdMap(tf.Module):
    """Maps each of `ids` to its index. The table is saved in the checkpoint and not in the graph, so it can change."""

    def __init__(self, ids: np.ndarray) -> None:
        super().__init__()
        # The empty id is left out, so that padding is never found.
        indices = np.flatnonzero([len(value) for value in ids]).astype(np.int32)
        self.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1)
        self.table.insert(tf.constant(ids[indices], tf.string), indices)

    def convert_to_indices(self, ids: tf.Tensor) -> tf.Tensor:
        """Return the index of each id, or -1 for "" and for an unknown id."""
        return tf.ensure_shape(self.table.lookup(ids), ids.shape)
