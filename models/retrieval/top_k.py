"""The network's best items for a request, by brute force or through an IVF index.

`item_embeddings` is [item_count, embedding_dim + 1], with the item table's log boosts as the last column. Scores of
all items are [item_count, batch_size], which makes each pass over them two or three times as fast as the transpose.
A selection of items is two [batch_size, n] tensors, indices and scores, with `MASKED_SCORE` where there is no item.
"""

from typing import NamedTuple

import tensorflow as tf

from facetrec.models.base.array_module import gather_rows
from facetrec.models.base.sparse_ops import MASKED_SCORE, UserItemPairs, gather_pair_scores, is_unmasked
from facetrec.models.retrieval.filters import ItemFilters, mask_filtered_items
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.ivf_index import IvfIndex

_CHUNK_SIZE = 32  # consecutive items whose maximum score decides whether they are examined individually


class RetrievalQuery(NamedTuple):
    query_embeddings: tf.Tensor  # [batch_size, embedding_dim]
    candidate_counts: tf.Tensor  # [batch_size]: how many items each instance needs
    # Give both or neither. The excluded items must be in the item table.
    exclusions: UserItemPairs | None = None
    filters: ItemFilters | None = None

    @property
    def max_candidate_count(self) -> tf.Tensor:
        return tf.maximum(tf.reduce_max(self.candidate_counts), 1)


class BruteForceTopK:
    """Scores every item. `item_indices` and `logits` are the selection, best first, with one variant of each group."""

    def __init__(self, item_table: ItemTable, item_embeddings: tf.Variable, query: RetrievalQuery) -> None:
        self._all_logits = _compute_filtered_logits(item_table, item_embeddings, query)
        self.item_indices, self.logits = select_top_groups(item_table, self._all_logits, query.max_candidate_count)

    def is_eligible(self, pairs: UserItemPairs) -> tf.Tensor:
        """Return whether each pair's item, which must be in the item table, is available and passes the filters."""
        return is_unmasked(gather_pair_scores(self._all_logits, pairs))


class ApproximateTopK:
    """Like `BruteForceTopK`, but scores only the items that the IVF index probes.

    An instance gets the brute-force result if its filters are restrictive, or if too few probed items are eligible.
    """

    def __init__(
        self, item_table: ItemTable, item_embeddings: tf.Variable, ivf_index: IvfIndex, query: RetrievalQuery
    ) -> None:
        self._item_table = item_table
        self._exclusions = _collect_exclusions(item_table, query)
        k = tf.minimum(query.max_candidate_count, item_table.item_count)
        probed_items, probed_logits = self._search_index(item_embeddings, ivf_index, query.query_embeddings, k)

        eligible_counts = tf.math.count_nonzero(is_unmasked(probed_logits), 1, dtype=tf.int32)
        needs_brute_force = eligible_counts < query.candidate_counts
        if query.filters is not None:
            needs_brute_force |= query.filters.is_restrictive()
        self._has_all_logits = tf.reduce_any(needs_brute_force)
        batch_size = tf.shape(query.query_embeddings)[0]
        self._all_logits = tf.cond(
            self._has_all_logits,
            lambda: _compute_filtered_logits(item_table, item_embeddings, query),
            lambda: tf.zeros([0, batch_size]),
        )

        def merge_with_brute_force() -> list[tf.Tensor]:
            exact_items, exact_logits = select_top_groups(item_table, self._all_logits, k)
            return [
                tf.where(needs_brute_force[:, None], exact_items, probed_items),
                tf.where(needs_brute_force[:, None], exact_logits, probed_logits),
            ]

        self.item_indices, self.logits = tf.cond(
            self._has_all_logits, merge_with_brute_force, lambda: [probed_items, probed_logits]
        )

    def is_eligible(self, pairs: UserItemPairs) -> tf.Tensor:
        """Return whether each pair's item, which must be in the item table, is available and passes the filters."""
        return tf.cond(
            self._has_all_logits,
            lambda: is_unmasked(gather_pair_scores(self._all_logits, pairs)),
            lambda: self._item_table.is_available(pairs.item_indices) & self._is_not_excluded(pairs),
        )

    def _search_index(
        self, item_embeddings: tf.Variable, ivf_index: IvfIndex, query_embeddings: tf.Tensor, k: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the selection of the `k` best probed items that are not excluded, with one variant of each group."""
        item_table = self._item_table
        item_indices = ivf_index.probe(query_embeddings, item_table.item_count)
        item_indices = tf.pad(item_indices, [[0, 0], [0, tf.maximum(k - tf.shape(item_indices)[1], 0)]])
        extended_queries = _append_boost_weight(query_embeddings)
        logits = tf.matmul(gather_rows(item_embeddings, item_indices), extended_queries[..., None])[..., 0]

        max_exclusion_count = tf.reduce_max(tf.math.bincount(self._exclusions.user_indices, minlength=1))
        depth = tf.minimum(item_table.get_search_depth(k) + max_exclusion_count, tf.shape(item_indices)[1])
        item_indices, logits = _select_top_k(item_indices, logits, depth)

        is_included = tf.reshape(self._is_not_excluded(UserItemPairs.from_padded(item_indices)), tf.shape(item_indices))
        logits = tf.where(is_included, logits, MASKED_SCORE)
        # Sort again, so that an excluded variant doesn't displace the others of its group.
        item_indices, logits = _select_top_k(item_indices, logits, tf.shape(logits)[1])
        return _deduplicate_variants(item_table, item_indices, logits, k)

    def _is_not_excluded(self, pairs: UserItemPairs) -> tf.Tensor:
        return pairs.find_in(self._exclusions) < 0


def compute_all_logits(item_embeddings: tf.Variable, query_embeddings: tf.Tensor) -> tf.Tensor:
    """Return the [item_count, batch_size] logits with their boosts, which mask the unavailable items."""
    return tf.matmul(item_embeddings, _append_boost_weight(query_embeddings), transpose_b=True)


def select_top_groups(item_table: ItemTable, scores: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the selection of the `k` best items by `scores` [item_count, batch_size], one variant of each group."""
    k = tf.minimum(k, item_table.item_count)
    item_indices, top_scores = _select_top_k_by_chunks(scores, item_table.item_count, item_table.get_search_depth(k))
    return _deduplicate_variants(item_table, item_indices, top_scores, k)


def _select_top_k_by_chunks(scores: tf.Tensor, item_count: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the selection that `tf.math.top_k` would give, ties included, several times as fast.

    The `k` best items are all in the `k` chunks with the highest maxima, or in the remainder after the last chunk.
    """
    batch_size = tf.shape(scores)[1]
    chunk_count = item_count // _CHUNK_SIZE
    # A slice from the start of a flat tensor makes no copy.
    chunked_scores = tf.reshape(scores, [-1])[: chunk_count * _CHUNK_SIZE * batch_size]
    chunk_maxima = tf.reduce_max(tf.reshape(chunked_scores, [chunk_count, _CHUNK_SIZE, batch_size]), 1)
    top_chunks = tf.sort(tf.math.top_k(tf.transpose(chunk_maxima), tf.minimum(k, chunk_count)).indices)

    chunk_items = top_chunks[..., None] * _CHUNK_SIZE + tf.range(_CHUNK_SIZE)
    chunk_items = tf.reshape(chunk_items, [batch_size, tf.shape(top_chunks)[1] * _CHUNK_SIZE])
    remainder_items = tf.tile(tf.range(chunk_count * _CHUNK_SIZE, item_count)[None], [batch_size, 1])
    item_indices = tf.concat([chunk_items, remainder_items], 1)
    item_scores = gather_pair_scores(scores, UserItemPairs(tf.range(batch_size)[:, None], item_indices))
    return _select_top_k(item_indices, item_scores, k)


def _deduplicate_variants(
    item_table: ItemTable, item_indices: tf.Tensor, scores: tf.Tensor, k: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Reduce a selection that is sorted best first to `k` items, keeping the best variant of each group."""
    scores = tf.where(item_table.mark_first_variants(item_indices), scores, MASKED_SCORE)
    return _select_top_k(item_indices, scores, k)


def _select_top_k(item_indices: tf.Tensor, scores: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    top_scores, columns = tf.math.top_k(scores, k)
    return tf.gather(item_indices, columns, batch_dims=1), top_scores


def _collect_exclusions(item_table: ItemTable, query: RetrievalQuery) -> UserItemPairs:
    """Return the distinct pairs that the query excludes or blocks."""
    exclusions = query.exclusions
    if exclusions is None:
        no_indices = tf.zeros([0], tf.int32)
        exclusions = UserItemPairs(no_indices, no_indices)
    if query.filters is not None:
        blocked_pairs = UserItemPairs.from_padded(item_table.lookup_indices(query.filters.blocked))
        exclusions = UserItemPairs.concat([exclusions, blocked_pairs])
    distinct_exclusions, _ = exclusions.deduplicate()
    return distinct_exclusions


def _compute_filtered_logits(item_table: ItemTable, item_embeddings: tf.Variable, query: RetrievalQuery) -> tf.Tensor:
    logits = compute_all_logits(item_embeddings, query.query_embeddings)
    if query.exclusions is None or query.filters is None:
        return logits
    return mask_filtered_items(item_table, logits, query.exclusions, query.filters)


def _append_boost_weight(query_embeddings: tf.Tensor) -> tf.Tensor:
    """Append a column of ones, so that the product with an item's embedding includes its log boost."""
    return tf.pad(query_embeddings, [[0, 0], [0, 1]], constant_values=1)
