"""MAINT's packed batch format, which the pipeline builds directly and `Maint` derives from padded features."""

from typing import NamedTuple, Self

import tensorflow as tf

# Bucket boundaries for the time since the previous event: zero, then powers of two up to about one year.
INTERVAL_BOUNDARIES_SECONDS = [0.5, *(2.0**power for power in range(2, 26))]
SEPARATOR_ITEM = -1


class SequenceBatch(NamedTuple):
    """Windows of user histories, and the queries that read them. All tensors are int32.

    A window is a run of one user's events, oldest first. Windows are packed into rows, each after a separator step
    whose item is `SEPARATOR_ITEM`. A query is a point in time for which the model predicts, and it reads only the
    part of its window that is strictly earlier. Purchases have windows and rows of their own, because a user's latest
    purchases may be older than their latest events.
    """

    # [row_count, step_count]
    items: tf.Tensor
    behaviors: tf.Tensor  # indices from 0
    intervals: tf.Tensor  # bucket indices for `INTERVAL_BOUNDARIES_SECONDS`
    # [purchase_row_count, purchase_step_count]
    purchases: tf.Tensor
    # [query_count]
    query_rows: tf.Tensor  # the row of the query's window
    separator_steps: tf.Tensor  # the step directly before that window
    history_lengths: tf.Tensor  # the number of the window's events that precede the query
    purchase_rows: tf.Tensor
    last_purchase_steps: tf.Tensor  # the step of the last purchase that precedes the query, or else of a separator
    # [target_count]
    target_queries: tf.Tensor  # each target's query; targets with equal timestamps may share one

    @classmethod
    def from_padded(
        cls,
        items: tf.Tensor,
        behaviors: tf.Tensor,
        intervals: tf.Tensor,
        purchases: tf.Tensor,
        lengths: tf.Tensor,
        purchase_lengths: tf.Tensor,
    ) -> Self:
        """Build a batch with one row for each user, and one query and target after that user's last event.

        The first four arguments are [batch_size, step_count], oldest first and padded at the end. The lengths are
        [batch_size].
        """
        user_indices = tf.range(tf.size(lengths))
        return cls(
            items=_prepend_separator(items, SEPARATOR_ITEM),
            behaviors=_prepend_separator(behaviors),
            intervals=_prepend_separator(intervals),
            purchases=_prepend_separator(purchases, SEPARATOR_ITEM),
            query_rows=user_indices,
            separator_steps=tf.zeros_like(user_indices),
            history_lengths=lengths,
            purchase_rows=user_indices,
            last_purchase_steps=purchase_lengths,
            target_queries=user_indices,
        )


class SoftmaxTargets(NamedTuple):
    """The labels and negatives for the targets of a `SequenceBatch`. Rows of zeros are padding and add no loss."""

    # [target_count]
    target_items: tf.Tensor
    target_weights: tf.Tensor
    is_purchase: tf.Tensor  # 1.0 for a purchase, and 0.0 for any other interaction
    # [negative_count]
    negative_items: tf.Tensor  # shared by all targets; the first is item 0, so that a masked pair of zeros is padding
    negative_log_probabilities: tf.Tensor  # of being sampled, for the logQ correction
    # [pair_count, 2]
    masked_pairs: tf.Tensor  # (target, negative) index pairs to omit, such as a target's own item


def _prepend_separator(values: tf.Tensor, fill_value: int = 0) -> tf.Tensor:
    return tf.pad(values, [[0, 0], [1, 0]], constant_values=fill_value)
