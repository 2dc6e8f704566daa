"""A request's filters on items, and their application to the scores of the whole catalogue."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import tensorflow as tf

from facetrec.models.base.sparse_ops import MASKED_SCORE, UserItemPairs, gather_pair_scores
from facetrec.models.retrieval.item_table import ItemTable


class ItemFilters(NamedTuple):
    """Each instance's filters. A list of only padding, or a price of 0, sets no limit."""

    # Strings, [batch_size, n] and padded with "".
    blocked: tf.Tensor
    allowed: tf.Tensor
    categories: tf.Tensor
    brands: tf.Tensor
    # [batch_size]
    min_price: tf.Tensor
    max_price: tf.Tensor

    @classmethod
    def from_inputs(cls, inputs: Mapping[str, tf.Tensor]) -> Self:
        """Select the filters from a signature's inputs."""
        return cls(
            blocked=inputs["blocked"],
            allowed=inputs["allowed"],
            categories=inputs["categories"],
            brands=inputs["brands"],
            min_price=inputs["min_price"],
            max_price=inputs["max_price"],
        )

    def has_allow_list(self) -> tf.Tensor:
        """Return whether each instance sets `allowed`."""
        return _has_values(self.allowed)

    def has_attribute_filter(self) -> tf.Tensor:
        """Return whether each instance filters by category, brand or price."""
        has_label_filter = _has_values(tf.concat([self.categories, self.brands], 1))
        return has_label_filter | (self.min_price > 0) | (self.max_price > 0)

    def is_restrictive(self) -> tf.Tensor:
        """Return whether each instance sets any filter other than `blocked`."""
        return self.has_allow_list() | self.has_attribute_filter()


def mask_filtered_items(
    item_table: ItemTable, scores: tf.Tensor, exclusions: UserItemPairs, filters: ItemFilters
) -> tf.Tensor:
    """Return `scores` [item_count, batch_size] with `MASKED_SCORE` at `exclusions` and wherever a filter fails.

    Unavailable items are not masked here: `ItemTable.log_boosts` does that.
    """
    blocked_pairs = UserItemPairs.from_padded(item_table.lookup_indices(filters.blocked))
    coordinates = tf.concat([_to_coordinates(exclusions), _to_coordinates(blocked_pairs)], 0)
    # Each condition saves passes over all the scores for a batch that doesn't need them.
    unblocked_scores = tf.cond(
        tf.size(coordinates) > 0,
        lambda: tf.tensor_scatter_nd_update(scores, coordinates, tf.fill(tf.shape(coordinates)[:1], MASKED_SCORE)),
        lambda: scores,
    )
    return tf.cond(
        tf.reduce_any(filters.is_restrictive()),
        lambda: _apply_restrictive_filters(item_table, unblocked_scores, filters),
        lambda: unblocked_scores,
    )


def _apply_restrictive_filters(item_table: ItemTable, scores: tf.Tensor, filters: ItemFilters) -> tf.Tensor:
    allowed_pairs = UserItemPairs.from_padded(item_table.lookup_indices(filters.allowed))
    scores = _mask_non_matches(scores, filters.allowed, allowed_pairs)
    scores = _mask_non_matches(scores, filters.categories, item_table.category_index.find_items(filters.categories))
    scores = _mask_non_matches(scores, filters.brands, item_table.brand_index.find_items(filters.brands))

    # An item without a price fails both `min_price` and `max_price`.
    prices = item_table.prices[:, None]
    fails_max_price = (filters.max_price > 0) & ((prices > filters.max_price) | (prices == 0))
    return tf.where((prices < filters.min_price) | fails_max_price, MASKED_SCORE, scores)


def _mask_non_matches(scores: tf.Tensor, filter_values: tf.Tensor, matches: UserItemPairs) -> tf.Tensor:
    """Mask all scores except those of `matches`, for each instance whose `filter_values` are not only padding."""
    masked_scores = tf.where(_has_values(filter_values), MASKED_SCORE, scores)
    return tf.tensor_scatter_nd_update(masked_scores, _to_coordinates(matches), gather_pair_scores(scores, matches))


def _has_values(padded_strings: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(padded_strings != "", 1)


def _to_coordinates(pairs: UserItemPairs) -> tf.Tensor:
    return tf.stack([pairs.item_indices, pairs.user_indices], 1)
