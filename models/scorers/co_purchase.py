"""Items that are bought together. The expected share of item b in the rest of a basket that holds item a is

    share(b | a) = r P(b | a) + (1.3 - r) P(b | items like a) / 2 + (1 - r) (3 P(b | a's category) + trending) / 10

P counts baskets, with the highest weights on small and recent ones. r = n / (n + 20) for an item in n baskets. The
items like a are those that share its baskets. The last two terms are a fallback that has no data on a itself, so they
leave out a's own category, which holds its substitutes.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

from facetrec.models.base.array_module import ArrayModule, gather_rows
from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import UserItemPairs, expand_ragged_ranges, gather_or_unknown, gather_or_zeros
from facetrec.models.scorers.baskets import mark_basket_starts
from facetrec.models.scorers.history import Interactions
from facetrec.models.scorers.popularity import compute_relative_ages, compute_trending_scores
from facetrec.models.scorers.sparse_matrices import compute_pruned_product, normalize_rows, prune_rows

MAX_BASKET_SIZE = 200  # a larger basket is split
BASKET_HALF_LIFE = 0.4  # as a fraction of the log's events
TREND_EXPONENT = 0.4  # applied to the ratio of an item's recent share of sales to its overall share
LINKS_PER_ITEM = 100
SIMILAR_ITEM_COUNT = 20
SHRINKAGE_BASKET_COUNT = 20  # the n at which r is 1/2
FALLBACK_WEIGHT = 0.1
_SAME_CATEGORY_WEIGHT = 1e-3  # of the trending term, for an item in a category that the cart already has
_TEXT_SIMILARITY_CHUNK_SIZE = 200_000  # item pairs


class CartLinks(NamedTuple):
    """The links that start at the items of a batch of carts. Every tensor is [link_count]."""

    pairs: UserItemPairs  # the cart, and the item that the link leads to
    source_item_indices: tf.Tensor  # the cart's item at which the link starts
    shares: tf.Tensor

    def find_source_items(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Return the cart's item with the strongest link to each of `item_indices` [cart_count, n], or 0."""
        distinct_pairs, pair_indices = self.pairs.deduplicate()
        max_shares = tf.math.unsorted_segment_max(self.shares, pair_indices, distinct_pairs.pair_count)
        is_strongest = self.shares >= tf.gather(max_shares, pair_indices)
        source_items = tf.math.unsorted_segment_max(
            tf.where(is_strongest, self.source_item_indices, 0), pair_indices, distinct_pairs.pair_count
        )
        requested_indices = UserItemPairs.from_padded(item_indices).find_in(distinct_pairs)
        return tf.reshape(gather_or_zeros(source_items, requested_indices), tf.shape(item_indices))


class CoPurchase(ArrayModule):
    """A sparse matrix of shares, with a row for each item and then a row for each category."""

    link_ranges: tf.Variable  # [item_count + category_count, 2]: the start and the end of each row's links
    linked_item_indices: tf.Variable  # [link_count]
    link_shares: tf.Variable  # [link_count]
    category_row_indices: tf.Variable  # [item_count]: the row of the item's category
    fallback_weights: tf.Variable  # [item_count]: (1 - r) / 10
    trending_shares: tf.Variable  # [item_count]

    def fit(
        self,
        partitions: Iterable[tuple[Interactions, np.ndarray]],
        category_ids: np.ndarray,
        term_counts: sparse.spmatrix,
    ) -> None:
        """Count the baskets of `partitions`, which pair events with each event's order number, or -1 without one.

        `category_ids` is [item_count], with 0 for no category. `term_counts` [item_count, term_count] counts each
        item's words and labels.
        """
        item_count = len(category_ids)
        pair_counts, basket_counts, trending_scores = _count_baskets(partitions, item_count)
        trending_shares = _normalize_counts(trending_scores)
        reliabilities = basket_counts / (basket_counts + SHRINKAGE_BASKET_COUNT)  # r

        item_shares = _compute_item_shares(pair_counts, basket_counts, reliabilities)
        trend_factors = (trending_shares / _normalize_counts(basket_counts)) ** TREND_EXPONENT
        item_shares = prune_rows(item_shares @ sparse.diags(trend_factors), 2 * LINKS_PER_ITEM).tocoo()
        _boost_by_text_similarity(item_shares, category_ids, term_counts)
        category_shares = _compute_category_shares(pair_counts, category_ids)

        links = prune_rows(sparse.vstack([item_shares, 3 * category_shares], "csr"), LINKS_PER_ITEM)
        self.store_arrays(
            link_ranges=np.c_[links.indptr[:-1], links.indptr[1:]].astype(np.int32),
            linked_item_indices=links.indices.astype(np.int32),
            link_shares=links.data,
            category_row_indices=(item_count + category_ids).astype(np.int32),
            fallback_weights=FALLBACK_WEIGHT * (1 - reliabilities),
            trending_shares=trending_shares,
        )

    def get_trending_shares(self, item_count: tf.Tensor) -> tf.Tensor:
        """Return each item's share of recent sales, [item_count]. A newer item gets the unknown item's share."""
        return gather_or_unknown(self.trending_shares, tf.range(item_count))

    def score_carts(
        self, cart_items: UserItemPairs, cart_count: tf.Tensor, category_ids: tf.Tensor
    ) -> tuple[tf.Tensor, CartLinks]:
        """Return the [item_count, cart_count] means of share(b | a) over each cart's items a, and the links used.

        `cart_items` pairs a cart's index with each of its items. An empty cart gets the trending shares.
        """
        cart_indices = cart_items.user_indices
        fallback_weights = gather_or_unknown(self.fallback_weights, cart_items.item_indices)
        links = self._gather_links(cart_items, fallback_weights)

        cart_sizes = tf.math.unsorted_segment_sum(tf.ones_like(fallback_weights), cart_indices, cart_count)
        cart_fallback_weights = tf.math.unsorted_segment_sum(fallback_weights, cart_indices, cart_count)
        category_weights = tf.where(_match_categories(cart_items, cart_count, category_ids), _SAME_CATEGORY_WEIGHT, 1.0)
        trending_shares = self.get_trending_shares(tf.size(category_ids))[:, None] * category_weights

        share_sums = trending_shares * tf.where(cart_sizes > 0, cart_fallback_weights, 1.0)
        coordinates = tf.stack([links.pairs.item_indices, links.pairs.user_indices], 1)
        share_sums = tf.tensor_scatter_nd_add(share_sums, coordinates, links.shares)
        return share_sums / tf.maximum(cart_sizes, 1), links

    def _gather_links(self, cart_items: UserItemPairs, fallback_weights: tf.Tensor) -> CartLinks:
        """Return the links of each cart item's own row, and those of its category's row times its fallback weight."""
        is_fitted = cart_items.item_indices < tf.size(self.trending_shares)
        item_rows = tf.where(is_fitted, cart_items.item_indices, 0)
        rows = tf.concat([item_rows, gather_rows(self.category_row_indices, item_rows)], 0)
        row_weights = tf.concat([tf.ones_like(fallback_weights), fallback_weights], 0)
        link_ranges = gather_rows(self.link_ranges, rows)
        range_indices, link_indices = expand_ragged_ranges(link_ranges[:, 0], link_ranges[:, 1])
        cart_indices = tf.gather(tf.tile(cart_items.user_indices, [2]), range_indices)
        return CartLinks(
            pairs=UserItemPairs(cart_indices, gather_rows(self.linked_item_indices, link_indices)),
            source_item_indices=tf.gather(tf.tile(cart_items.item_indices, [2]), range_indices),
            shares=gather_rows(self.link_shares, link_indices) * tf.gather(row_weights, range_indices),
        )


def _match_categories(cart_items: UserItemPairs, cart_count: tf.Tensor, category_ids: tf.Tensor) -> tf.Tensor:
    """Return a [item_count, cart_count] mask of the items whose category is also that of an item in the cart."""
    cart_category_ids = gather_rows(category_ids, cart_items.item_indices)
    category_counts = tf.scatter_nd(
        tf.stack([cart_category_ids, cart_items.user_indices], 1),
        cast_to_float(cart_category_ids > 0),
        [tf.reduce_max(category_ids) + 1, cart_count],
    )
    return tf.gather(category_counts, category_ids) > 0


def _count_baskets(
    partitions: Iterable[tuple[Interactions, np.ndarray]], item_count: int
) -> tuple[sparse.csr_matrix, np.ndarray, np.ndarray]:
    """Return the weighted basket counts of each item pair and of each item, and each item's trending score."""
    pair_counts = sparse.csr_matrix((item_count, item_count), dtype=np.float32)
    basket_counts = np.zeros(item_count)
    trending_scores = np.zeros(item_count)
    for interactions, order_numbers in partitions:
        ages = compute_relative_ages(interactions.timestamps)
        trending_scores += compute_trending_scores(interactions, ages, item_count)
        is_purchase = interactions.is_target
        baskets, weights = _build_basket_matrix(
            interactions.select(is_purchase), order_numbers[is_purchase], ages[is_purchase], item_count
        )
        pair_counts += compute_pruned_product(baskets.T.tocsr(), sparse.diags(weights) @ baskets, 2 * LINKS_PER_ITEM)
        basket_counts += baskets.T @ weights
    return pair_counts, basket_counts, trending_scores


def _build_basket_matrix(
    purchases: Interactions, order_numbers: np.ndarray, ages: np.ndarray, item_count: int
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return the binary [basket_count, item_count] matrix of the baskets with several items, and their weights."""
    purchase_count = len(ages)
    # Ties in time are broken at random, so that the splits of a large basket don't follow the item ids.
    tie_breakers = np.random.default_rng(0).random(purchase_count)
    order = np.lexsort((tie_breakers, purchases.timestamps, order_numbers, purchases.user_indices))
    purchases = purchases.select(order)
    is_start = mark_basket_starts(purchases.user_indices, order_numbers[order], purchases.timestamps)
    positions_in_basket = np.arange(purchase_count) - np.flatnonzero(is_start)[np.cumsum(is_start) - 1]
    is_start |= positions_in_basket % MAX_BASKET_SIZE == 0

    coordinates = (np.cumsum(is_start) - 1, purchases.item_indices)
    baskets = sparse.csr_matrix((np.ones(purchase_count, np.float32), coordinates), (is_start.sum(), item_count)).sign()
    basket_sizes = baskets.getnnz(1)
    basket_ages = ages[order][is_start]
    has_several_items = basket_sizes > 1
    weights = basket_sizes[has_several_items] ** -0.5 * 0.5 ** (basket_ages[has_several_items] / BASKET_HALF_LIFE)
    weights = weights * len(weights) / (weights.sum() or 1)  # a mean of 1
    return baskets[has_several_items], weights.astype(np.float32)


def _normalize_counts(counts: np.ndarray) -> np.ndarray:
    smoothed_counts = counts + 0.1
    return smoothed_counts / smoothed_counts.sum()


def _compute_item_shares(
    pair_counts: sparse.csr_matrix, basket_counts: np.ndarray, reliabilities: np.ndarray
) -> sparse.csr_matrix:
    """Return r P(b | a) + (1.3 - r) P(b | items like a) / 2, with a row for each item a."""
    direct_shares = normalize_rows(pair_counts)
    cosine_scales = sparse.diags((basket_counts + 3) ** -0.5)
    cosines = prune_rows(cosine_scales @ pair_counts @ cosine_scales, SIMILAR_ITEM_COUNT)
    indirect_shares = compute_pruned_product(normalize_rows(cosines.power(2)), direct_shares, LINKS_PER_ITEM)
    return sparse.diags(reliabilities) @ direct_shares + sparse.diags((1.3 - reliabilities) / 2) @ indirect_shares


def _boost_by_text_similarity(
    shares: sparse.coo_matrix, category_ids: np.ndarray, term_counts: sparse.spmatrix
) -> None:
    """Multiply each share in place by 1 plus the TF-IDF cosine of its two items, unless they share a category.

    This favours matching items, such as a cup and the saucer with the same pattern.
    """
    tfidf = TfidfTransformer().fit_transform(term_counts) if term_counts.nnz else term_counts.tocsr()
    for chunk in np.array_split(np.arange(shares.nnz), shares.nnz // _TEXT_SIMILARITY_CHUNK_SIZE + 1):
        first_items = shares.row[chunk]
        second_items = shares.col[chunk]
        is_same_category = (category_ids[first_items] == category_ids[second_items]) & (category_ids[first_items] > 0)
        cosines = tfidf[first_items].multiply(tfidf[second_items]) @ np.ones(tfidf.shape[1])
        shares.data[chunk] *= 1 + cosines * ~is_same_category


def _compute_category_shares(pair_counts: sparse.csr_matrix, category_ids: np.ndarray) -> sparse.csr_matrix:
    """Return P(b | category) as [category_count, item_count], without the category's own items."""
    coordinates = (np.arange(len(category_ids)), category_ids)
    memberships = sparse.csr_matrix((category_ids > 0, coordinates), dtype=np.float32)
    category_counts = (memberships.T @ pair_counts).tocoo()
    category_counts.data *= category_counts.row != category_ids[category_counts.col]
    return normalize_rows(category_counts, SHRINKAGE_BASKET_COUNT)
