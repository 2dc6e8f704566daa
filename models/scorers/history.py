"""The inputs of the scorers: `Interactions` when they are fitted, and a `HistoryBatch` when they score."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import UserItemPairs, compute_row_splits

TARGET_BEHAVIOR_INDEX = 0  # the behaviour that is predicted: a purchase, or a high rating
SESSION_SECONDS = 600  # the time scale of one session


class Interactions(NamedTuple):
    """The events of a set of users as [event_count] arrays, sorted by user and time."""

    user_indices: np.ndarray
    item_indices: np.ndarray  # in the item table
    behavior_indices: np.ndarray
    timestamps: np.ndarray  # seconds
    quantities: np.ndarray

    @property
    def is_target(self) -> np.ndarray:
        return self.behavior_indices == TARGET_BEHAVIOR_INDEX

    def select(self, selection: np.ndarray) -> "Interactions":
        """Return the events that a boolean mask or an array of indices selects."""
        return Interactions(*(column[selection] for column in self))


class HistoryBatch:
    """The events of a batch of users as flat [event_count] tensors, sorted by user and time.

    `user_indices` count from 0 within the batch. An item that is not in the item table has an index past its end.
    `query_times` is [batch_size]: the second at which the recommendations are shown, or 0 for right after the user's
    last event. A *step* is a run of one user's events that share a timestamp.
    """

    def __init__(
        self,
        user_indices: tf.Tensor,
        item_indices: tf.Tensor,
        behavior_indices: tf.Tensor,
        timestamps: tf.Tensor,
        query_times: tf.Tensor,
        max_idle_seconds: float,
    ) -> None:
        self.user_indices = user_indices
        self.item_indices = item_indices
        self.behavior_indices = behavior_indices
        self.batch_size = tf.size(query_times)
        self.event_indices = tf.range(tf.size(user_indices))
        self.row_splits = compute_row_splits(user_indices, self.batch_size)  # [batch_size + 1]
        # For each event: the index of its user's last event, and how many events and steps of that user follow it.
        self.last_event_indices = tf.gather(self.row_splits[1:], user_indices) - 1
        self.later_event_counts = self.last_event_indices - self.event_indices
        differs_from_previous = (timestamps[1:] != timestamps[:-1]) | (user_indices[1:] != user_indices[:-1])
        self.starts_step = tf.concat([[True], differs_from_previous], 0)[: tf.size(user_indices)]
        self.later_step_counts = self.sum_later_events(cast_to_float(self.starts_step))

        # Timestamps are clipped to the query time, so that one outlier can't make all the other events look old.
        event_query_times = tf.gather(query_times, user_indices)
        timestamps = tf.where(event_query_times > 0, tf.minimum(timestamps, event_query_times), timestamps)
        last_timestamps = tf.gather(timestamps, self.last_event_indices)
        self.age_seconds = cast_to_float(last_timestamps - timestamps)  # before the user's last event
        # [batch_size]: the time since the last event. The features read it clipped to the range of their training.
        idle_seconds = self.compute_max_by_user(cast_to_float(event_query_times - last_timestamps))
        self.unclipped_idle_seconds = tf.maximum(idle_seconds, 0.0)
        self.idle_seconds = tf.minimum(self.unclipped_idle_seconds, max_idle_seconds)

    @property
    def pairs(self) -> UserItemPairs:
        """The user and the item of each event."""
        return UserItemPairs(self.user_indices, self.item_indices)

    def sum_later_events(self, values: tf.Tensor) -> tf.Tensor:
        """For each event, sum `values` [event_count, ...] over the later events of its user."""
        cumulative_sums = tf.cumsum(values)
        return tf.gather(cumulative_sums, self.last_event_indices) - cumulative_sums

    def sum_by_user(self, values: tf.Tensor) -> tf.Tensor:
        """Sum `values` [event_count, ...] over each user's events, which gives [batch_size, ...]."""
        return tf.math.unsorted_segment_sum(values, self.user_indices, self.batch_size)

    def compute_max_by_user(self, values: tf.Tensor) -> tf.Tensor:
        """Return each user's maximum of `values` [event_count], or the lowest float for a user without events."""
        return tf.math.unsorted_segment_max(values, self.user_indices, self.batch_size)
