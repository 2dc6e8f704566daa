"""Features of the items in a user's history: what the user did with an item and its category, and when.

Nothing is fitted. A stored ranker's weights depend on the order of the feature columns.
"""

import numpy as np
import tensorflow as tf

from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import UserItemPairs, compute_decay, gather_or_zeros
from facetrec.models.scorers.history import SESSION_SECONDS, TARGET_BEHAVIOR_INDEX, HistoryBatch
from facetrec.schema.units import SECONDS_PER_DAY, SECONDS_PER_HOUR

# The half-lives of an event's weight, in the order of the columns of the decays.
HALF_LIVES_SECONDS = (np.inf, SESSION_SECONDS, SECONDS_PER_DAY, 3 * SECONDS_PER_HOUR)  # before the user's last event
HALF_LIVES_HORIZONS = (0.5, 2.0, 8.0)  # before the query time
HALF_LIVES_STEPS = (1.5, 6.0)  # before the user's last step
_COARSE_HALF_LIFE_COUNT = 3  # the first half-lives, which are enough for a category or a user
_LABEL_SHARE_SCALE = 30  # a label's share of the events is multiplied by this before the logarithm


class HistoryFeatures:
    """Statistics of the distinct user-item `pairs` of a batch of histories.

    They read no fitted table, so they also cover items that training never saw. These attributes are [pair_count]:
    `last_event_indices`, `purchase_counts`, `purchase_interval_seconds` (the mean, or 0 below two purchases) and
    `seconds_since_purchase` (up to the query time, or 0 without a purchase).
    """

    def __init__(self, history: HistoryBatch, behavior_count: int, horizon_seconds: float) -> None:
        self._history = history
        self.pairs, self._event_pair_indices = history.pairs.deduplicate()
        self._pair_count = self.pairs.pair_count
        self.last_event_indices = self._compute_max_by_pair(history.event_indices)

        self._behaviors_one_hot = tf.one_hot(history.behavior_indices, behavior_count)
        seconds_before_query = history.age_seconds + tf.gather(history.idle_seconds, history.user_indices)
        decays = [
            compute_decay(history.age_seconds, HALF_LIVES_SECONDS),
            compute_decay(seconds_before_query / horizon_seconds, HALF_LIVES_HORIZONS),
            compute_decay(history.later_step_counts, HALF_LIVES_STEPS),
        ]
        self._decays = tf.concat(decays, 1)  # [event_count, half_life_count]
        # [event_count, half_life_count * behavior_count]: each event's decays, in the columns of its behaviour.
        self._behavior_decays = tf.reshape(
            self._decays[..., None] * self._behaviors_one_hot[:, None], [-1, self._decays.shape[1] * behavior_count]
        )
        self._coarse_behavior_decays = self._behavior_decays[:, : _COARSE_HALF_LIFE_COUNT * behavior_count]

        self._is_purchase = cast_to_float(history.behavior_indices == TARGET_BEHAVIOR_INDEX)
        self.purchase_counts = self._sum_by_pair(self._is_purchase)
        first_purchase_ages, last_purchase_ages = self._compute_purchase_ages()
        self.purchase_interval_seconds = tf.math.divide_no_nan(
            first_purchase_ages - last_purchase_ages, tf.nn.relu(self.purchase_counts - 1)
        )
        idle_seconds = tf.gather(history.idle_seconds, self.pairs.user_indices)
        self.seconds_since_purchase = (last_purchase_ages + idle_seconds) * cast_to_float(self.purchase_counts > 0)

    def compute_retrieval_scores(self) -> tf.Tensor:
        """Return [pair_count] scores that grow with the number and the recency of a pair's events."""
        return self._sum_by_pair(1 / (2 + self._history.later_step_counts))

    def compute_item_features(self, pair_indices: tf.Tensor) -> tf.Tensor:
        """Return the [n, feature_count] features of the `pairs` at `pair_indices` [n]. Index -1 gives zeros."""
        last_ages = tf.gather(self._history.age_seconds, self.last_event_indices)
        last_behaviors = tf.gather(self._behaviors_one_hot, self.last_event_indices)
        indicators = [tf.ones_like(last_ages), cast_to_float(self.purchase_counts > 0), cast_to_float(last_ages == 0)]
        counts = [self._compute_recency_counts(last_behaviors), self._sum_by_pair(self._behavior_decays)]
        features = [
            tf.stack(indicators, 1),
            last_behaviors,
            tf.sqrt(self._compute_purchase_shares()),
            _compress_seconds(self._compute_durations(last_ages)),
            tf.math.log1p(tf.concat(counts, 1)),
        ]
        return gather_or_zeros(tf.concat(features, 1), pair_indices)

    def compute_label_features(
        self, event_label_ids: tf.Tensor, user_labels: UserItemPairs, by_behavior: bool = False
    ) -> tf.Tensor:
        """Return the features of `user_labels`, which pair a user with a category, brand or group id.

        `event_label_ids` [event_count] is the id of each event's item. Id 0 means no label, and gives zeros. The
        features are the label's shares of the user's events, and then its purchase count, or with `by_behavior` its
        decayed counts of each behaviour.
        """
        history = self._history
        history_labels, event_indices = UserItemPairs(history.user_indices, event_label_ids).deduplicate()
        # The events' weights: equal, decayed by steps, and the last step only.
        in_last_step = cast_to_float(history.later_step_counts == 0)[:, None]
        weights = tf.concat([self._decays[:, :1], self._decays[:, -len(HALF_LIVES_STEPS) :], in_last_step], 1)
        shares = weights / tf.gather(history.sum_by_user(weights) + 0.1, history.user_indices)
        counts = self._coarse_behavior_decays if by_behavior else self._is_purchase[:, None]
        event_values = tf.concat([_LABEL_SHARE_SCALE * shares, counts], 1)
        sums = tf.math.unsorted_segment_sum(event_values, event_indices, history_labels.pair_count)
        indices = tf.where(user_labels.item_indices > 0, user_labels.find_in(history_labels), -1)
        return gather_or_zeros(tf.math.log1p(sums), indices)

    def compute_user_features(self) -> tf.Tensor:
        """Return the [batch_size, feature_count] features that describe a whole history."""
        history = self._history
        # The number of distinct items: with any event, purchased, and purchased more than once.
        item_indicators = [
            tf.ones_like(self.purchase_counts),
            cast_to_float(self.purchase_counts > 0),
            cast_to_float(self.purchase_counts > 1),
        ]
        item_counts = tf.math.unsorted_segment_sum(
            tf.stack(item_indicators, 1), self.pairs.user_indices, history.batch_size
        )
        repurchase_rates = item_counts[:, 2] / (item_counts[:, 1] + 2)
        step_counts = history.sum_by_user(cast_to_float(history.starts_step))
        counts = tf.concat([history.sum_by_user(self._coarse_behavior_decays), item_counts, step_counts[:, None]], 1)
        is_last_event = cast_to_float(history.later_event_counts == 0)[:, None]
        history_seconds = tf.nn.relu(history.compute_max_by_user(history.age_seconds))
        features = [
            tf.math.log1p(counts),
            history.sum_by_user(self._behaviors_one_hot * is_last_event),
            _compress_seconds(tf.stack([history.idle_seconds, history_seconds], 1)),
            tf.stack([cast_to_float(step_counts == 0), cast_to_float(history.idle_seconds == 0), repurchase_rates], 1),
        ]
        return tf.concat(features, 1)

    def _compute_purchase_ages(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the age in seconds of each pair's first and last purchase, or 0 without a purchase.

        Ages count from the user's last event, so that a long idle time can't round their difference away in float32.
        """
        age_seconds = self._history.age_seconds
        first_ages = self._compute_max_by_pair(age_seconds * self._is_purchase)
        last_ages = -self._compute_max_by_pair(tf.where(self._is_purchase > 0, -age_seconds, -1e12))
        return first_ages, tf.minimum(last_ages, first_ages)

    def _compute_durations(self, last_ages: tf.Tensor) -> tf.Tensor:
        """Return [pair_count, 7] durations in seconds. `last_ages` is the age of each pair's last event."""
        history = self._history
        user_indices = self.pairs.user_indices
        last_indices = self.last_event_indices
        idle_seconds = tf.gather(history.idle_seconds, user_indices)
        previous_indices = tf.maximum(last_indices - 1, tf.gather(history.row_splits, user_indices))
        next_indices = tf.minimum(last_indices + 1, tf.gather(history.last_event_indices, last_indices))
        durations = [
            last_ages,
            last_ages + idle_seconds,  # from the pair's last event to the query
            self._compute_max_by_pair(history.age_seconds) + idle_seconds,  # from its first event to the query
            tf.gather(history.age_seconds, previous_indices) - last_ages,  # from the user's previous event to its last
            last_ages - tf.gather(history.age_seconds, next_indices),  # from its last event to the user's next
            self.seconds_since_purchase,
            self.purchase_interval_seconds,
        ]
        return tf.stack(durations, 1)

    def _compute_recency_counts(self, last_behaviors: tf.Tensor) -> tf.Tensor:
        """Return [pair_count, 4] counts of what came after each pair's last event, whose behaviour is one-hot."""
        history = self._history
        later_behavior_counts = tf.gather(history.sum_later_events(self._behaviors_one_hot), self.last_event_indices)
        counts = [
            tf.gather(history.later_step_counts, self.last_event_indices),
            tf.reduce_sum(last_behaviors * later_behavior_counts, 1),  # events of the same behaviour
            later_behavior_counts[:, TARGET_BEHAVIOR_INDEX],
            # Purchase intervals since the last purchase. At 1, the next purchase is due.
            tf.math.divide_no_nan(self.seconds_since_purchase, self.purchase_interval_seconds),
        ]
        return tf.stack(counts, 1)

    def _compute_purchase_shares(self) -> tf.Tensor:
        """Return [pair_count, half_life_count]: the decayed share of the user's steps in which they bought the item."""
        history = self._history
        step_totals = history.sum_by_user(self._decays * cast_to_float(history.starts_step)[:, None])
        purchase_totals = self._sum_by_pair(self._decays * self._is_purchase[:, None])
        return purchase_totals / (tf.gather(step_totals, self.pairs.user_indices) + 0.5)

    def _sum_by_pair(self, event_values: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(event_values, self._event_pair_indices, self._pair_count)

    def _compute_max_by_pair(self, event_values: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_max(event_values, self._event_pair_indices, self._pair_count)


def _compress_seconds(seconds: tf.Tensor) -> tf.Tensor:
    return tf.math.log1p(seconds / 10)
