"""Biases and a matrix factorization, fitted by alternating least squares (ALS).

    rating = mean + b_u + b_i + p_u · q_i

A user's bias and vector are shrunk towards a linear function of the items that the user rated. An item's are shrunk
towards a linear function of its raters and its attributes, so an item without ratings is predicted from its attributes.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy.sparse as sparse
import tensorflow as tf

from facetrec.models.base.array_module import create_array_variable, gather_rows
from facetrec.models.mamf.ops import sum_embeddings
from facetrec.models.rating.residual_knn import ResidualKnn

BIAS_ITERATION_COUNT = 15
BIAS_FEATURE_L2 = 16.0
INITIAL_BIAS_L2 = 5.0
BIAS_L2_RANGE = (0.5, 1000)

FACTOR_ITERATION_COUNT = 8
FACTOR_FEATURE_L2 = 2.5
# These two are in units of the residual variance of the biases.
FACTOR_L2 = 7.0
FACTOR_L2_PER_RATING = 0.16
MIN_NOISE_VARIANCE = 0.01

_EPSILON = 1e-30  # prevents a division by zero once conjugate gradients have converged


class AlsEntity:
    """One side of the factorization: the users or the items.

    `indices` [rating_count] holds the user or item of each rating. Each of `feature_counts` is a matrix
    [entity_count, feature_count], and the prior of an entity's parameters is linear in these features.
    """

    def __init__(self, indices: np.ndarray, entity_count: int, feature_counts: Sequence[sparse.spmatrix] = ()) -> None:
        self.indices = indices
        self.entity_count = entity_count
        self.rating_counts = np.bincount(indices, minlength=entity_count)
        no_features = sparse.csr_matrix((entity_count, 0))
        self.features = sparse.hstack([no_features, *map(_normalize_rows, feature_counts)], "csr")
        self._rated_indices = np.flatnonzero(self.rating_counts)
        self._rated_features = self.features[self._rated_indices]

    def fit_ridge(self, targets: np.ndarray, weights: np.ndarray, l2: float, step_count: int = 4) -> np.ndarray:
        """Return `weights` after `step_count` conjugate-gradient steps of ridge regression from the features.

        `targets` is [entity_count] or [entity_count, column_count], and each column is a separate regression. Only
        entities with ratings are used.
        """
        features = self._rated_features
        residual = features.T @ (targets[self._rated_indices] - features @ weights) - l2 * weights
        direction = residual
        squared_norm = np.sum(residual**2, 0) + _EPSILON
        for _ in range(step_count):
            hessian_product = features.T @ (features @ direction) + l2 * direction
            step_size = squared_norm / (np.sum(direction * hessian_product, 0) + _EPSILON)
            weights = weights + step_size * direction
            residual = residual - step_size * hessian_product
            previous_squared_norm = squared_norm
            squared_norm = np.sum(residual**2, 0) + _EPSILON
            direction = residual + squared_norm / previous_squared_norm * direction
        return weights


def fit_biases(entities: Sequence[AlsEntity], ratings: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray], float]:
    """Fit the biases of the two `entities` to centred `ratings`.

    Returns each side's biases, each side's feature weights, and the residual variance. The L2 penalty of each side is
    estimated from the ratings by MacKay's evidence updates.
    """
    biases = [np.zeros(entity.entity_count) for entity in entities]
    feature_weights = [np.zeros(entity.features.shape[1]) for entity in entities]
    penalties = [INITIAL_BIAS_L2, INITIAL_BIAS_L2]
    for _ in range(BIAS_ITERATION_COUNT):
        for side, entity in enumerate(entities):
            other_side = 1 - side
            residuals = ratings - biases[other_side][entities[other_side].indices]
            residual_sums = np.bincount(entity.indices, residuals, entity.entity_count)
            prior = entity.features @ feature_weights[side]
            biases[side] = (residual_sums + penalties[side] * prior) / (entity.rating_counts + penalties[side])
            feature_weights[side] = entity.fit_ridge(biases[side], feature_weights[side], BIAS_FEATURE_L2)

            degrees_of_freedom = list(map(_compute_degrees_of_freedom, entities, penalties))
            squared_error = np.sum((residuals - biases[side][entity.indices]) ** 2)
            noise_variance = squared_error / max(len(ratings) - sum(degrees_of_freedom), 1)
            squared_norm = np.sum((biases[side] - prior) ** 2) + BIAS_FEATURE_L2 * np.sum(feature_weights[side] ** 2)
            penalty = noise_variance * degrees_of_freedom[side] / (squared_norm + 1e-9)
            penalties[side] = np.clip(penalty, *BIAS_L2_RANGE)
    return biases, feature_weights, noise_variance


def fit_vectors(
    entities: Sequence[AlsEntity], residuals: np.ndarray, rank: int, noise_variance: float
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Factorize `residuals`. Returns each side's vectors [entity_count, rank] and each side's feature weights."""
    random = np.random.default_rng(0)
    users, items = entities
    shape = (users.entity_count, items.entity_count)
    vectors = [random.normal(0, 0.1, (entity_count, rank)).astype(np.float32) for entity_count in shape]
    feature_weights = [np.zeros((entity.features.shape[1], rank)) for entity in entities]
    indicator_matrix = _build_matrix(1, users.indices, items.indices, shape)
    residual_matrix = _build_matrix(residuals, users.indices, items.indices, shape)
    for _ in range(FACTOR_ITERATION_COUNT):
        for side, entity in enumerate(entities):
            fixed_vectors = vectors[1 - side]
            relative_l2 = FACTOR_L2 + FACTOR_L2_PER_RATING * entity.rating_counts[:, None]
            l2 = max(noise_variance, MIN_NOISE_VARIANCE) * relative_l2

            # The normal equations of all entities of this side.
            outer_products = fixed_vectors[:, :, None] * fixed_vectors[:, None]
            gram_matrices = indicator_matrix @ outer_products.reshape(len(fixed_vectors), rank * rank)
            gram_matrices = gram_matrices.reshape(entity.entity_count, rank, rank)
            gram_matrices[:, range(rank), range(rank)] += l2
            prior = entity.features @ feature_weights[side]
            right_hand_sides = (residual_matrix @ fixed_vectors + l2 * prior).astype(np.float32)

            vectors[side] = np.linalg.solve(gram_matrices, right_hand_sides[..., None])[..., 0]
            feature_weights[side] = entity.fit_ridge(vectors[side], feature_weights[side], FACTOR_FEATURE_L2)
            indicator_matrix = indicator_matrix.T
            residual_matrix = residual_matrix.T
    return vectors, feature_weights


class AlsModel(tf.Module):
    """The fitted factorization, with a `ResidualKnn` for its residuals.

    `shape` is (user_count, item_count), and each of `attribute_counts` is [item_count, vocabulary_size]. A row of
    `user_factors`, `item_factors` or `attribute_effects` holds a bias followed by a vector of length `rank`.
    """

    def __init__(
        self,
        user_indices: np.ndarray,
        item_indices: np.ndarray,
        ratings: np.ndarray,
        shape: tuple[int, int],
        attribute_counts: Mapping[str, sparse.spmatrix],
        rank: int,
    ) -> None:
        super().__init__()
        user_count, item_count = shape
        indicator_matrix = _build_matrix(1, user_indices, item_indices, shape)
        users = AlsEntity(user_indices, user_count, [indicator_matrix])
        items = AlsEntity(item_indices, item_count, [*attribute_counts.values(), indicator_matrix.T])
        self.mean = float(ratings.mean())
        self.standard_deviation = float(ratings.std()) or 1.0
        standardized_ratings = (ratings - self.mean) / self.standard_deviation

        (user_biases, item_biases), (_, bias_effects), noise_variance = fit_biases([users, items], standardized_ratings)
        bias_residuals = standardized_ratings - user_biases[user_indices] - item_biases[item_indices]
        vectors, (_, vector_effects) = fit_vectors([users, items], bias_residuals, rank, noise_variance)
        user_vectors, item_vectors = vectors

        dot_products = np.sum(user_vectors[user_indices] * item_vectors[item_indices], 1)
        predictions = user_biases[user_indices] + item_biases[item_indices] + dot_products
        residuals = self.standard_deviation * (standardized_ratings - predictions)
        self.residual_knn = ResidualKnn(user_indices, item_indices, residuals, shape)

        feature_effects = np.c_[bias_effects, vector_effects]
        has_ratings = items.rating_counts[:, None] > 0
        item_factors = np.where(has_ratings, np.c_[item_biases, item_vectors], items.features @ feature_effects)
        self.user_factors = create_array_variable(np.c_[user_biases, user_vectors])
        self.item_factors = create_array_variable(item_factors)
        self.attribute_effects = {}
        start = 0
        for name, counts in attribute_counts.items():
            end = start + counts.shape[1]
            self.attribute_effects[name] = create_array_variable(feature_effects[start:end])
            start = end

    def compute_prior_factors(self, attributes: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Return the `item_factors` rows of items without ratings, given each attribute's ids padded with 0."""
        factors = self.item_factors[:1] * 0
        for name, effects in self.attribute_effects.items():
            # `value()` makes this a dense read, as in `gather_rows`.
            sums, counts = sum_embeddings(effects.value(), attributes[name], attributes[name] > 0)
            factors += sums * tf.math.rsqrt(counts)
        return factors

    def __call__(self, user_indices: tf.Tensor, item_factors: tf.Tensor) -> tf.Tensor:
        """Return the ratings [batch_size] of `user_indices` for items with `item_factors` [batch_size, 1 + rank]."""
        user_factors = gather_rows(self.user_factors, user_indices)
        biases = user_factors[:, 0] + item_factors[:, 0]
        dot_products = tf.reduce_sum(user_factors[:, 1:] * item_factors[:, 1:], axis=1)
        return self.mean + self.standard_deviation * (biases + dot_products)


def _compute_degrees_of_freedom(entity: AlsEntity, l2: float) -> float:
    """Return the effective number of biases that the ratings determine under the penalty `l2`."""
    return np.sum(entity.rating_counts / (entity.rating_counts + l2))


def _build_matrix(
    values: np.ndarray | int, row_indices: np.ndarray, column_indices: np.ndarray, shape: tuple[int, int]
) -> sparse.spmatrix:
    return sparse.csr_matrix((np.full(len(row_indices), values, np.float32), (row_indices, column_indices)), shape)


def _normalize_rows(counts: sparse.spmatrix) -> sparse.spmatrix:
    """Divide each row by the square root of its sum."""
    row_sums = counts @ np.ones(counts.shape[1])
    return sparse.diags(np.maximum(row_sums, 1) ** -0.5) @ counts
