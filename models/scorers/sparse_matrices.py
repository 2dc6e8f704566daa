"""Pruning and multiplying sparse item-item matrices within a memory limit, for fitting the scorers."""

from itertools import pairwise

import numpy as np
from scipy import sparse

_MAX_TERMS_PER_BLOCK = 4_000_000  # of a sparse product


def select_top_per_row(row_indices: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of each row's `k` highest `scores`, sorted by row and best first. No score may be negative."""
    # The fraction is at most 1/2 and falls as the score rises, so one sort orders by row and then by score.
    order = np.argsort(row_indices + 1 / (2 + scores.astype(np.float64)))
    row_lengths = np.bincount(row_indices)
    row_starts = np.cumsum(row_lengths) - row_lengths
    ranks = np.arange(len(order)) - np.repeat(row_starts, row_lengths)
    return order[ranks < k]


def prune_rows(matrix: sparse.spmatrix, k: int) -> sparse.csr_matrix:
    """Return a float32 matrix with only the `k` highest positive entries of each row."""
    entries = matrix.tocoo()
    selected = select_top_per_row(entries.row, entries.data, k)
    selected = selected[entries.data[selected] > 0]
    coordinates = (entries.row[selected], entries.col[selected])
    return sparse.csr_matrix((entries.data[selected], coordinates), entries.shape, np.float32)


def compute_pruned_product(left: sparse.csr_matrix, right: sparse.spmatrix, k: int) -> sparse.csr_matrix:
    """Return the `k` highest off-diagonal entries of each row of the square matrix `left @ right`."""
    # Blocks have equal numbers of terms and not of rows, because each block also costs a pass over the catalogue.
    cumulative_term_counts = np.cumsum(left.sign() @ right.getnnz(1).astype(float))
    block_starts = np.flatnonzero(np.diff(cumulative_term_counts // _MAX_TERMS_PER_BLOCK, prepend=-1))
    blocks = []
    for start, end in pairwise([*block_starts, left.shape[0]]):
        block = (left[start:end] @ right).tocoo()
        block.data *= block.row + start != block.col
        blocks.append(prune_rows(block, k))
    return sparse.vstack(blocks, "csr")


def normalize_rows(matrix: sparse.spmatrix, smoothing: float = 1e-9) -> sparse.csr_matrix:
    """Divide each row by its sum plus `smoothing`."""
    row_sums = matrix @ np.ones(matrix.shape[1])
    return (sparse.diags(1 / (row_sums + smoothing)) @ matrix).tocsr()
