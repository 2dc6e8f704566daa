"""The scorers combined: the candidates that they retrieve, and the features that the ranker reads.

Training and serving run the same ops. Only the fitted arrays differ: in training they have not seen the label.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import tensorflow as tf
from scipy import sparse

from facetrec.config.ranker import ScorerSettings
from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import (
    MASKED_SCORE,
    UserItemPairs,
    gather_or_unknown,
    gather_or_zeros,
    select_top_items,
)
from facetrec.models.retrieval.item_table import ItemAttributes
from facetrec.models.scorers.history import HistoryBatch, Interactions
from facetrec.models.scorers.history_features import HistoryFeatures
from facetrec.models.scorers.item_to_item import ItemToItem, NeighbourFeatures
from facetrec.models.scorers.popularity import Popularity
from facetrec.models.scorers.svd import CollaborativeSvd, ContentSvd


@dataclass(frozen=True)
class FeatureSpec:
    """The properties of the data that define the features. They are stored with the ranker, under these field names."""

    behaviors: list[str]  # the target first
    horizon: float  # seconds for which a list of recommendations is expected to stay in use

    def is_similar_to(self, other: Self) -> bool:
        """Return whether a ranker that was trained with this spec is a good warm start for `other`."""
        has_same_behaviors = set(self.behaviors) == set(other.behaviors)
        return has_same_behaviors and 2 / 3 < self.horizon / other.horizon < 3 / 2


class Scorers:
    """The fitted scorers. `term_counts` [item_count, term_count] counts each item's words and labels."""

    def __init__(self, settings: ScorerSettings, feature_spec: FeatureSpec, term_counts: sparse.spmatrix) -> None:
        self.settings = settings
        self.item_count = term_counts.shape[0]
        self.behavior_count = len(feature_spec.behaviors)
        self.horizon_seconds = feature_spec.horizon
        self.popularity = Popularity(self.behavior_count)
        self.item_to_item = ItemToItem(settings)
        self.collaborative_svd = CollaborativeSvd(settings.factors)
        self.content_svd = ContentSvd(settings.content, term_counts)

    def fit(self, iterate_partitions: Callable[[], Iterable[Interactions]]) -> None:
        """Fit the scorers that depend on events. Each call of `iterate_partitions` must yield the whole log."""
        self.popularity.fit(iterate_partitions(), self.item_count)
        self.item_to_item.fit(iterate_partitions(), self.item_count)
        self.collaborative_svd.fit(iterate_partitions(), self.item_count)


class FeatureExtractor:
    """Applies the scorers to one batch of histories."""

    def __init__(self, scorers: Scorers, item_attributes: ItemAttributes, history: HistoryBatch) -> None:
        self._scorers = scorers
        self._item_attributes = item_attributes
        self._history = history
        self.history_features = HistoryFeatures(history, scorers.behavior_count, scorers.horizon_seconds)
        self.neighbour_features = NeighbourFeatures(scorers.item_to_item, history)
        self.trending_item_indices = scorers.popularity.trending_item_indices

    def generate_candidates(self, is_eligible: Callable[[UserItemPairs], tf.Tensor]) -> list[tf.Tensor]:
        """Return the eligible history items, their neighbours and the trending items, as one list for each source.

        A list is [batch_size, n] item indices, best first and padded with -1.
        """
        settings = self._scorers.settings
        sources = [
            (self.history_features.pairs, self.history_features.compute_retrieval_scores(), settings.own),
            (self.neighbour_features.pairs, self.neighbour_features.compute_retrieval_scores(), settings.neighbours),
            (*self._score_trending_items(), settings.trending),
        ]
        source_lists = []
        for pairs, scores, candidate_count in sources:
            eligible_scores = tf.where(is_eligible(pairs), scores, MASKED_SCORE)
            source_lists.append(select_top_items(pairs, eligible_scores, self._history.batch_size, candidate_count))
        return source_lists

    def collect_features(self, candidates: UserItemPairs) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the [pair_count, feature_count] features of distinct `candidates`, and whether each is in the history.

        A stored ranker's weights depend on the order of the columns.
        """
        scorers = self._scorers
        history_features = self.history_features
        history_indices = candidates.find_in(history_features.pairs)

        # Arrays that were fitted after a user's events count those events, which they never do in training. So the
        # features that such events could change are zero for the items in question.
        is_new_to_user = cast_to_float(history_indices < 0)[:, None]
        is_purchased = cast_to_float(gather_or_zeros(history_features.purchase_counts, history_indices) > 0)[:, None]
        is_new_or_purchased = tf.maximum(is_new_to_user, is_purchased)
        features = [
            history_features.compute_item_features(history_indices),
            self._compute_label_features(self._item_attributes.category_ids, candidates, by_behavior=True),
            self._compute_label_features(self._item_attributes.brand_ids, candidates),
            self._compute_label_features(self._item_attributes.group_ids, candidates),
            tf.gather(history_features.compute_user_features(), candidates.user_indices),
            gather_or_unknown(scorers.popularity.sales_features, candidates.item_indices),
            gather_or_unknown(scorers.popularity.interaction_features, candidates.item_indices) * is_new_or_purchased,
            self.neighbour_features.compute_features(candidates) * is_new_to_user,
            scorers.collaborative_svd.compute_similarities(self._history, candidates) * is_new_or_purchased,
            scorers.content_svd.compute_similarities(self._history, candidates),
            self._compute_price_features(candidates),
        ]
        return tf.concat(features, 1), history_indices >= 0

    def _score_trending_items(self) -> tuple[UserItemPairs, tf.Tensor]:
        """Pair every user with every trending item. An item's score is minus its rank."""
        batch_size = self._history.batch_size
        trending_items = self.trending_item_indices
        trending_count = tf.size(trending_items)
        pair_indices = tf.range(batch_size * trending_count)
        pairs = UserItemPairs(pair_indices // trending_count, tf.tile(trending_items, [batch_size]))
        return pairs, -cast_to_float(pair_indices % trending_count)

    def _compute_label_features(
        self, label_ids: tf.Variable, candidates: UserItemPairs, by_behavior: bool = False
    ) -> tf.Tensor:
        event_label_ids = gather_or_unknown(label_ids, self._history.item_indices)
        user_labels = UserItemPairs(candidates.user_indices, gather_or_unknown(label_ids, candidates.item_indices))
        return self.history_features.compute_label_features(event_label_ids, user_labels, by_behavior)

    def _compute_price_features(self, candidates: UserItemPairs) -> tf.Tensor:
        """Return [pair_count, 3]: the log price, and its signed and absolute difference from the history's mean."""
        event_prices = gather_or_unknown(self._item_attributes.prices, self._history.item_indices)
        event_values = tf.stack([_compute_log_prices(event_prices), cast_to_float(event_prices > 0)], 1)
        user_sums = tf.gather(self._history.sum_by_user(event_values), candidates.user_indices)
        log_price_sums, priced_event_counts = tf.unstack(user_sums, num=2, axis=1)
        mean_log_prices = tf.math.divide_no_nan(log_price_sums, priced_event_counts)

        prices = gather_or_unknown(self._item_attributes.prices, candidates.item_indices)
        log_prices = _compute_log_prices(prices)
        differences = (log_prices - mean_log_prices) * cast_to_float((prices > 0) & (priced_event_counts > 0))
        return tf.stack([log_prices, differences, tf.abs(differences)], 1)


def _compute_log_prices(prices: tf.Tensor) -> tf.Tensor:
    """Return the logarithm of each price, or 0 for a missing one."""
    return tf.math.log(tf.where(prices > 0, prices, 1.0))
