"""An item-based nearest-neighbour model of the residuals of the matrix factorization."""

from itertools import pairwise

import numpy as np
import tensorflow as tf
from scipy import sparse

from facetrec.models.base.array_module import ArrayModule, gather_rows

MAX_NEIGHBOUR_COUNT = 20
SIMILARITY_EXPONENT = 4
SHRINKAGE = 0.15
MAX_BLOCK_ENTRIES = 1 << 23  # of the item-by-item cosine matrix that are computed at once


class ResidualKnn(ArrayModule):
    """Corrects a rating by the user's residuals on items with nearly the same raters, such as variants.

        correction_ui = Σ_j s_ij e_uj / (Σ_j s_ij + 0.15)      over the neighbours j of i that u has rated

    s is the fourth power of the cosine between two items' sets of raters, and e holds `residuals`. `shape` is
    (user_count, item_count). Each residual is stored under the key user_index * item_count + item_index, and erasure
    relies on that layout.
    """

    def __init__(
        self, user_indices: np.ndarray, item_indices: np.ndarray, residuals: np.ndarray, shape: tuple[int, int]
    ) -> None:
        super().__init__()
        user_count, self.item_count = shape
        neighbour_indices, similarities = _find_neighbours(user_indices, item_indices, user_count, self.item_count)
        keys = user_indices.astype(np.int64) * self.item_count + item_indices
        order = np.argsort(keys)
        # A sentinel that is larger than every key keeps the result of each binary search in bounds.
        sentinel_key = user_count * self.item_count
        self.store_arrays(
            neighbour_indices=neighbour_indices,
            similarities=similarities,
            keys=np.r_[keys[order], sentinel_key],
            residuals=np.r_[residuals[order], 0],
        )

    def __call__(self, user_indices: tf.Tensor, item_indices: tf.Tensor) -> tf.Tensor:
        """Return the correction [batch_size] for each pair of a user and an item."""
        user_offsets = tf.cast(user_indices, tf.int64)[:, None] * self.item_count
        query_keys = user_offsets + gather_rows(self.neighbour_indices, item_indices)
        positions = tf.reshape(tf.searchsorted(self.keys, tf.reshape(query_keys, [-1])), tf.shape(query_keys))
        is_rated = gather_rows(self.keys, positions) == query_keys
        weights = tf.where(is_rated, gather_rows(self.similarities, item_indices), 0.0)
        weighted_sums = tf.reduce_sum(weights * gather_rows(self.residuals, positions), 1)
        return weighted_sums / (tf.reduce_sum(weights, 1) + SHRINKAGE)


def _find_neighbours(
    user_indices: np.ndarray, item_indices: np.ndarray, user_count: int, item_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's nearest neighbours and their similarities, both [item_count, neighbour_count].

    An item with fewer neighbours is padded with similarity 0.
    """
    inverse_norms = np.bincount(item_indices)[item_indices] ** -0.5
    item_vectors = sparse.csr_matrix(
        (inverse_norms, (item_indices, user_indices)), (item_count, user_count), np.float32
    )
    transposed_vectors = item_vectors.T.tocsr()
    neighbour_count = min(MAX_NEIGHBOUR_COUNT, item_count)
    neighbour_indices = np.zeros((item_count, neighbour_count), np.int64)
    similarities = np.zeros((item_count, neighbour_count))

    block_size = max(MAX_BLOCK_ENTRIES // item_count, 1)
    for block_start in range(0, item_count, block_size):
        cosine_block = item_vectors[block_start : block_start + block_size] @ transposed_vectors
        for item_index, (start, end) in enumerate(pairwise(cosine_block.indptr), block_start):
            other_indices = cosine_block.indices[start:end]
            cosines = cosine_block.data[start:end] * (other_indices != item_index)
            if len(cosines) > neighbour_count:
                top_positions = np.argpartition(-cosines, neighbour_count)[:neighbour_count]
            else:
                top_positions = np.arange(len(cosines))
            neighbour_indices[item_index, : len(top_positions)] = other_indices[top_positions]
            similarities[item_index, : len(top_positions)] = cosines[top_positions] ** SIMILARITY_EXPONENT
    return neighbour_indices, similarities
