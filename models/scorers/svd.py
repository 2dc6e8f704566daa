"""Item embeddings from a truncated SVD of interactions or of content, and their similarity with a user's history."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from facetrec.models.base.array_module import ArrayModule, gather_rows
from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import UserItemPairs, compute_decay, gather_or_unknown
from facetrec.models.scorers.history import TARGET_BEHAVIOR_INDEX, HistoryBatch, Interactions

# Limits of the matrix that `CollaborativeSvd` factorizes. It leaves out the rarest items, which add little.
MAX_INTERACTION_COUNT = 1_000_000
MAX_ITEM_COUNT = 30_000
HALF_LIVES_STEPS = (2.0, 30.0)
_BASE_EVENT_WEIGHT = 0.2  # in the profile of target events, which have a further weight of 1


class SvdSimilarity(ArrayModule):
    """Scores an item by its cosine with a user's profiles, which are weighted sums of their items' embeddings."""

    embeddings: tf.Variable  # [embedding_count, rank] unit vectors. Row 0 is zero, for items without an embedding

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    def lookup_embedding_indices(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Return each item's row of `embeddings`."""
        raise NotImplementedError

    def compute_similarities(self, history: HistoryBatch, candidates: UserItemPairs) -> tf.Tensor:
        """Return [pair_count, 3] cosines with the profiles of the user's last, recent and target events."""
        profiles = tf.gather(self._compute_profiles(history), candidates.user_indices)
        embeddings = gather_rows(self.embeddings, self.lookup_embedding_indices(candidates.item_indices))
        return tf.linalg.matvec(profiles, embeddings)

    def _compute_profiles(self, history: HistoryBatch) -> tf.Tensor:
        """Return [batch_size, profile_count, rank] unit vectors."""
        is_target = cast_to_float(history.behavior_indices == TARGET_BEHAVIOR_INDEX)
        decays = compute_decay(history.later_step_counts, HALF_LIVES_STEPS)
        weights = tf.concat([decays, is_target[:, None] + _BASE_EVENT_WEIGHT], 1)
        profile_count = weights.shape[1]

        # A sparse matrix of the weights, with a row for each user's profile and a column for each embedding.
        rows = history.user_indices[:, None] * profile_count + tf.range(profile_count)
        columns = self.lookup_embedding_indices(history.item_indices)[:, None] + 0 * rows  # broadcast to `rows`
        coordinates = tf.stack([tf.reshape(rows, [-1]), tf.reshape(columns, [-1])], 1)
        shape = tf.cast([history.batch_size * profile_count, tf.shape(self.embeddings)[0]], tf.int64)
        weight_matrix = tf.SparseTensor(tf.cast(coordinates, tf.int64), tf.reshape(weights, [-1]), shape)

        profiles = tf.math.l2_normalize(tf.sparse.sparse_dense_matmul(weight_matrix, self.embeddings), 1)
        return tf.reshape(profiles, [history.batch_size, profile_count, self.embeddings.shape[1]])


class CollaborativeSvd(SvdSimilarity):
    """Factorizes the binary user-item matrix, with active users and popular items scaled down."""

    embedding_indices: tf.Variable  # [item_count]

    def fit(self, partitions: Iterable[Interactions], item_count: int) -> None:
        matrix = _build_interaction_matrix(partitions if self.rank else (), item_count)
        user_counts = matrix.getnnz(0)
        embedded_count = min(np.count_nonzero(user_counts > 1), MAX_ITEM_COUNT)
        embedded_items = np.argsort(-user_counts, kind="stable")[:embedded_count]
        item_scales = sparse.diags((user_counts[embedded_items] + 2.0) ** -0.5)
        user_scales = sparse.diags(matrix.getnnz(1) ** -0.5)
        scaled_matrix = item_scales @ matrix.T[embedded_items] @ user_scales

        embeddings = np.zeros((1 + embedded_count, max(self.rank, 1)), np.float32)
        embedding_indices = np.zeros(item_count, np.int32)
        rank = min(self.rank, *scaled_matrix.shape)
        if rank:
            left_vectors, singular_values, _ = _compute_truncated_svd(scaled_matrix, rank)
            embeddings[1:, :rank] = normalize(left_vectors * singular_values)
            embedding_indices[embedded_items] = 1 + np.arange(embedded_count)
        embedding_indices[0] = 0
        self.store_arrays(embeddings=embeddings, embedding_indices=embedding_indices)

    def lookup_embedding_indices(self, item_indices: tf.Tensor) -> tf.Tensor:
        return gather_or_unknown(self.embedding_indices, item_indices)


class ContentSvd(SvdSimilarity):
    """Factorizes the TF-IDF of `term_counts` [item_count, term_count], where a term is a word or a label.

    Every item has a row of `embeddings`. It is zero for an item with a single term, since that is a label of which
    the ranker already has features.
    """

    term_embeddings: tf.Variable  # [term_count, rank], multiplied by each term's IDF

    def __init__(self, rank: int, term_counts: sparse.spmatrix) -> None:
        super().__init__(rank)
        item_count, term_count = term_counts.shape
        embedded_items = 1 + np.flatnonzero(term_counts.getnnz(1)[1:] > 1)
        rank = min(rank, len(embedded_items), term_count)
        embeddings = np.zeros((item_count, max(rank, 1)), np.float32)
        term_embeddings = np.zeros((term_count, max(rank, 1)), np.float32)
        if rank:
            transformer = TfidfTransformer(sublinear_tf=True)
            tfidf = transformer.fit_transform(term_counts[embedded_items]).astype(np.float32)
            _, _, right_vectors = _compute_truncated_svd(tfidf, rank)
            embeddings[embedded_items] = normalize(tfidf @ right_vectors.T)
            term_embeddings[:] = transformer.idf_[:, None] * right_vectors.T
        self.store_arrays(embeddings=embeddings, term_embeddings=term_embeddings)

    def lookup_embedding_indices(self, item_indices: tf.Tensor) -> tf.Tensor:
        return tf.where(item_indices < tf.shape(self.embeddings)[0], item_indices, 0)

    def embed_items(self, term_indices: tf.Tensor) -> tf.Tensor:
        """Return [item_count, rank] embeddings of new items from `term_indices` [item_count, n], padded with -1."""
        item_count = tf.shape(term_indices)[0]
        distinct_pairs, pair_indices = UserItemPairs.from_padded(term_indices).deduplicate()
        items, terms = distinct_pairs
        term_frequencies = tf.math.unsorted_segment_sum(
            tf.ones_like(pair_indices, tf.float32), pair_indices, distinct_pairs.pair_count
        )
        weighted_embeddings = (1 + tf.math.log(term_frequencies))[:, None] * gather_rows(self.term_embeddings, terms)
        sums = tf.math.unsorted_segment_sum(weighted_embeddings, items, item_count)
        distinct_term_counts = tf.math.unsorted_segment_sum(tf.ones_like(term_frequencies), items, item_count)
        return tf.math.l2_normalize(sums, 1) * cast_to_float(distinct_term_counts > 1)[:, None]


def _build_interaction_matrix(partitions: Iterable[Interactions], item_count: int) -> sparse.csr_matrix:
    """Return the binary [user_count, item_count] matrix of the first partitions' users who have several items."""
    blocks = [sparse.csr_matrix((0, item_count), dtype=np.float32)]
    for interactions in partitions:
        users = interactions.user_indices
        shape = (users.max(initial=0) + 1, item_count)
        counts = sparse.csr_matrix((np.ones(len(users), np.float32), (users, interactions.item_indices)), shape)
        blocks.append(counts.sign())
        if sum(block.nnz for block in blocks) >= MAX_INTERACTION_COUNT:
            break
    matrix = sparse.vstack(blocks, "csr")
    return matrix[matrix.getnnz(1) > 1]


def _compute_truncated_svd(matrix: sparse.spmatrix, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return randomized_svd(matrix.astype(np.float32, copy=False), rank, n_iter=3, random_state=0)
