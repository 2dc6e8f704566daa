"""Each item's event and sales counts, overall and recent. A stored ranker depends on the order of the features."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from scipy.stats import rankdata

from facetrec.models.base.array_module import ArrayModule
from facetrec.models.scorers.history import TARGET_BEHAVIOR_INDEX, Interactions

# Half-lives are fractions of the log's events, so that they suit any time span, and a log without timestamps.
LONG_HALF_LIFE = 0.16
MEDIUM_HALF_LIFE = 0.04
SHORT_HALF_LIFE = 0.01
HALF_LIVES = (np.inf, LONG_HALF_LIFE, MEDIUM_HALF_LIFE, SHORT_HALF_LIFE)
MAX_TRENDING_ITEM_COUNT = 300  # enough for some to remain after a request's filters


def compute_relative_ages(timestamps: np.ndarray) -> np.ndarray:
    """Return the fraction of the events that are later than each one.

    A partition's users are a uniform sample of the log's, so the fractions of different partitions are comparable.
    """
    return 1 - rankdata(timestamps) / max(len(timestamps), 1)


def compute_trending_scores(interactions: Interactions, relative_ages: np.ndarray, item_count: int) -> np.ndarray:
    """Return [item_count] scores: each item's decayed sales, plus a small weight for each of its events."""
    long_decays = 0.5 ** (relative_ages / LONG_HALF_LIFE)
    medium_decays = 0.5 ** (relative_ages / MEDIUM_HALF_LIFE)
    weights = interactions.is_target * (medium_decays + 0.1 * long_decays) + 0.02 * medium_decays
    return np.bincount(interactions.item_indices, weights, item_count)


class Popularity(ArrayModule):
    """Popularity features as of the end of the log that was last fitted."""

    sales_features: tf.Variable  # [item_count, feature_count], from the target behaviour
    interaction_features: tf.Variable  # [item_count, feature_count], from all behaviours
    trending_item_indices: tf.Variable  # best first

    def __init__(self, behavior_count: int) -> None:
        super().__init__()
        self.behavior_count = behavior_count

    def fit(self, partitions: Iterable[Interactions], item_count: int) -> None:
        """Count the events of `partitions`, each of which holds all the events of its users."""
        counts = _ItemCounts(item_count, self.behavior_count)
        for interactions in partitions:
            counts.add_partition(interactions)
        self.store_arrays(
            sales_features=counts.compute_sales_features(),
            interaction_features=counts.compute_interaction_features(),
            trending_item_indices=counts.select_trending_items(),
        )


class _ItemCounts:
    """Running totals over partitions, with one value for each item."""

    def __init__(self, item_count: int, behavior_count: int) -> None:
        self.item_count = item_count
        self.behavior_count = behavior_count
        self.decayed_event_counts = np.zeros((len(HALF_LIVES), item_count, behavior_count))
        self.trending_scores = np.zeros(item_count)
        self.max_ages = np.zeros(item_count)
        self.min_ages = np.ones(item_count)
        self.user_counts = np.zeros(item_count)
        self.buyer_counts = np.zeros(item_count)
        self.repeat_buyer_counts = np.zeros(item_count)
        self.log_quantity_sums = np.zeros(item_count)
        self.decayed_repurchase_counts = np.zeros((2, item_count))  # with the long and the medium half-life
        # In these two, the events of a very active user count for less.
        self.weighted_event_counts = np.zeros(item_count)
        self.weighted_decayed_sales = np.zeros(item_count)

    def add_partition(self, interactions: Interactions) -> None:
        users = interactions.user_indices
        items = interactions.item_indices
        ages = compute_relative_ages(interactions.timestamps)
        user_weights = 5 / np.sqrt(np.bincount(users)[users])
        pair_keys = users.astype(np.int64) * self.item_count + items

        item_behavior_keys = items * self.behavior_count + interactions.behavior_indices
        for counts, half_life in zip(self.decayed_event_counts, HALF_LIVES, strict=True):
            counts += np.bincount(item_behavior_keys, 0.5 ** (ages / half_life), counts.size).reshape(counts.shape)
        self.trending_scores += compute_trending_scores(interactions, ages, self.item_count)
        np.maximum.at(self.max_ages, items, ages)
        np.minimum.at(self.min_ages, items, ages)
        self.weighted_event_counts += self._sum_by_item(items, user_weights)
        self.user_counts += self._sum_by_item(np.unique(pair_keys) % self.item_count)

        is_sale = interactions.is_target
        self._add_sales(interactions.select(is_sale), pair_keys[is_sale], ages[is_sale], user_weights[is_sale])

    def compute_sales_features(self) -> np.ndarray:
        decayed_sales = self.decayed_event_counts[..., TARGET_BEHAVIOR_INDEX]
        counts = np.c_[
            decayed_sales.T, self.buyer_counts, self.decayed_repurchase_counts.T, self.weighted_decayed_sales
        ]
        repeat_buyer_rates = self.repeat_buyer_counts / (self.buyer_counts + 5)
        mean_log_quantities = self.log_quantity_sums / np.maximum(decayed_sales[0], 1)
        return np.c_[np.log1p(counts), repeat_buyer_rates, mean_log_quantities]

    def compute_interaction_features(self) -> np.ndarray:
        recent_event_counts = self.decayed_event_counts.sum(2)[2:]  # with the medium and the short half-life
        non_target_event_counts = self.decayed_event_counts[0, :, 1:]  # without decay
        has_events = self.user_counts > 0
        values = np.c_[
            recent_event_counts.T,
            non_target_event_counts,
            self.weighted_event_counts,
            self.user_counts,
            100 * self.max_ages,
            100 * self.min_ages * has_events,
        ]
        return np.c_[np.log1p(values), has_events]

    def select_trending_items(self) -> np.ndarray:
        """Return the indices of the items with the highest positive trending scores, without the unknown item."""
        scores = self.trending_scores[1:]
        count = min(MAX_TRENDING_ITEM_COUNT, np.count_nonzero(scores))
        return 1 + np.argsort(-scores, kind="stable")[:count].astype(np.int32)

    def _add_sales(
        self, sales: Interactions, pair_keys: np.ndarray, ages: np.ndarray, user_weights: np.ndarray
    ) -> None:
        items = sales.item_indices
        distinct_keys, first_indices, purchase_counts = np.unique(pair_keys, return_index=True, return_counts=True)
        self.buyer_counts += self._sum_by_item(distinct_keys % self.item_count)
        self.repeat_buyer_counts += self._sum_by_item(distinct_keys % self.item_count, purchase_counts > 1)
        self.log_quantity_sums += self._sum_by_item(items, np.log(np.maximum(sales.quantities, 1)))

        is_repurchase = np.ones(len(items))
        is_repurchase[first_indices] = 0
        for counts, half_life in zip(self.decayed_repurchase_counts, (LONG_HALF_LIFE, MEDIUM_HALF_LIFE), strict=True):
            counts += self._sum_by_item(items, is_repurchase * 0.5 ** (ages / half_life))
        self.weighted_decayed_sales += self._sum_by_item(items, user_weights * 0.5 ** (ages / MEDIUM_HALF_LIFE))

    def _sum_by_item(self, item_indices: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(item_indices, weights, self.item_count)
