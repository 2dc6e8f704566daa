"""Weighting and subsampling of training targets."""

import numpy as np


def compute_user_weights(user_indices: np.ndarray, exponent: float) -> np.ndarray:
    """Return `n ** -exponent` for each entry, where n is the number of its user's entries.

    This reduces the influence of very active users and of bots.
    """
    entry_counts = np.bincount(user_indices)[user_indices]
    return entry_counts.astype(np.float32) ** np.float32(-exponent)


def subsample_by_weight(
    indices: np.ndarray, weights: np.ndarray, max_count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of at most about `max_count` of `indices`, and its weights.

    The probability of being sampled is proportional to the weight. The returned weights are divided by it, so that a
    weighted sum over the sample is unbiased.
    """
    probabilities = np.minimum(weights * max_count / weights.sum(), 1) if len(indices) > max_count else 1
    is_sampled = random.random(len(indices)) < probabilities
    return indices[is_sampled], (weights / probabilities)[is_sampled]
