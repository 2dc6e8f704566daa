"""Operations on padded lists of ids."""

import tensorflow as tf

from facetrec.models.base.xla import select_active_indices


def has_values(ids: tf.Tensor) -> tf.Tensor:
    """Return whether each row of `ids` [batch_size, length] has an entry other than the padding 0."""
    return tf.reduce_any(ids > 0, 1)


def sum_embeddings(table: tf.Tensor, indices: tf.Tensor, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Sum the rows of `table` at `indices` [batch_size, length], over the entries where `mask` is true.

    Returns the sums [batch_size, embedding_dim] and the numbers of terms [batch_size, 1], which are at least 1.
    """
    positions = select_active_indices(mask)
    table_indices = tf.gather(tf.reshape(indices, [-1]), positions)
    is_selected = tf.gather(tf.reshape(mask, [-1]), positions)  # under XLA, `positions` includes the padding
    segment_ids = tf.where(is_selected, positions // tf.shape(indices)[1], -1)
    embeddings = tf.gather(table, tf.maximum(table_indices, 0))
    sums = tf.math.unsorted_segment_sum(embeddings, segment_ids, tf.shape(indices)[0])
    counts = tf.reduce_sum(tf.cast(mask, sums.dtype), 1, keepdims=True)
    return sums, tf.maximum(counts, 1)


def average_embeddings(table: tf.Tensor, indices: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Like `sum_embeddings`, but return the means. A row without a selected entry gives zeros."""
    sums, counts = sum_embeddings(table, indices, mask)
    return sums / counts
