"""Fitting the weights that blend MAMF's network with the linear models, on validation ratings."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from facetrec.components.mamf.batches import iterate_chunks
from facetrec.components.mamf.ratings import RatingDataset
from facetrec.models.mamf.scale import RatingScale
from facetrec.models.rating.predictor import RatingPredictor

# The Gaussian prior of the network's weight in a rating without a review.
BLEND_PRIOR_MEAN = 0.2
BLEND_PRIOR_STDDEV = 0.07
MIN_BLEND_WEIGHT = 0.1

# The Gaussian priors of the weights of the network's and the n-gram model's corrections for a review.
REVIEW_PRIOR_MEANS = (0.2, 0.8)
REVIEW_PRIOR_STDDEVS = (0.07, 0.15)

PRIOR_NOISE_VARIANCE = 0.05  # of a normalized rating; it has the weight of one row


def fit_blend_weight(predictor: RatingPredictor, dataset: RatingDataset, rows: np.ndarray, scale: RatingScale) -> float:
    """Return the network's weight in a rating without a review, fitted to the `rows` of `dataset`."""
    rating_chunks = [np.zeros((2, 0))]
    for chunk in iterate_chunks(rows):
        user_indices = dataset.user_indices[chunk]
        user_vectors, _ = predictor.encode_users(user_indices)
        items = predictor.gather_items(dataset.item_indices[chunk])
        rating_chunks.append(np.array(predictor.predict_component_ratings(user_indices, user_vectors, items)))
    network_ratings, linear_ratings = np.concatenate(rating_chunks, 1)
    corrections = (network_ratings - linear_ratings)[:, None]
    residuals = scale.normalize(dataset.ratings[rows]) - linear_ratings
    [weight] = _fit_nonnegative_weights(corrections, residuals, [BLEND_PRIOR_MEAN], [BLEND_PRIOR_STDDEV])
    return float(np.clip(weight, MIN_BLEND_WEIGHT, 1))


def fit_review_blend_weights(
    predictor: RatingPredictor, dataset: RatingDataset, rows: np.ndarray, scale: RatingScale
) -> np.ndarray:
    """Return the weights [2] of the network's and the n-gram model's corrections, fitted to the `rows` of `dataset`."""
    correction_chunks = [np.zeros((0, 2))]
    residual_chunks = [np.zeros(0)]
    for chunk in iterate_chunks(rows):
        items = predictor.gather_items(dataset.item_indices[chunk])
        word_ids = dataset.reviews.gather_padded(chunk)
        base_ratings, corrections = predictor.compute_review_corrections(dataset.user_indices[chunk], items, word_ids)
        correction_chunks.append(corrections.numpy())
        residual_chunks.append(scale.normalize(dataset.ratings[chunk]) - base_ratings.numpy())
    return _fit_nonnegative_weights(
        np.concatenate(correction_chunks), np.concatenate(residual_chunks), REVIEW_PRIOR_MEANS, REVIEW_PRIOR_STDDEVS
    )


def _fit_nonnegative_weights(
    corrections: np.ndarray, residuals: np.ndarray, prior_means: Sequence[float], prior_stddevs: Sequence[float]
) -> np.ndarray:
    """Regress `residuals` [row_count] on `corrections` [row_count, n] by non-negative least squares.

    Each Gaussian prior is one more row, so the weights stay near `prior_means` where the data is uninformative.
    """
    noise_stddev = np.sqrt((residuals @ residuals + PRIOR_NOISE_VARIANCE) / (len(residuals) + 1))
    shrinkage = noise_stddev / np.array(prior_stddevs)
    weights, _ = nnls(np.r_[corrections, np.diag(shrinkage)], np.r_[residuals, shrinkage * prior_means])
    return weights
