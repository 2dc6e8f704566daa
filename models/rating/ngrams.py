"""A linear model of the rating given its review, which complements the CNN on small data.

rating = σ(b + w · tfidf(unigrams and bigrams) + b_u + b_i)
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sparse
import tensorflow as tf
from scipy.optimize import minimize
from scipy.special import expit, logit

from facetrec.models.base.array_module import create_array_variable, gather_rows

# The values of the one-hot user and item features. A smaller value regularizes the biases more strongly.
USER_FEATURE_SCALE = 0.35
ITEM_FEATURE_SCALE = 0.15
L2 = 0.35  # in units of the variance of the ratings
MAX_ITERATION_COUNT = 40

# A unigram's key is its word id, and a bigram's is first_id * WORD_ID_LIMIT + second_id.
WORD_ID_LIMIT = 1 << 20  # larger than any vocabulary
NGRAM_KEY_LIMIT = WORD_ID_LIMIT * WORD_ID_LIMIT


class NgramCounts(NamedTuple):
    """One entry for each distinct pair of a review and an n-gram."""

    review_indices: tf.Tensor
    keys: tf.Tensor
    counts: tf.Tensor


class NgramModel(tf.Module):
    """The model, fitted by regularized least squares to `ratings` from 0 to 1.

    `word_ids` is [review_count, length], padded with 0, and `shape` is (user_count, item_count). N-grams that occur in
    only one review are dropped.
    """

    def __init__(
        self,
        word_ids: tf.Tensor,
        user_indices: np.ndarray,
        item_indices: np.ndarray,
        ratings: np.ndarray,
        shape: tuple[int, int],
    ) -> None:
        super().__init__()
        user_count, item_count = shape
        review_count = len(ratings)
        ngram_counts = _count_ngrams(word_ids)
        keys, document_frequencies = np.unique(ngram_counts.keys, return_counts=True)
        is_repeated = document_frequencies > 1
        idf = np.sqrt(1 + np.log((1 + review_count) / (1 + document_frequencies[is_repeated])))
        # A sentinel that is larger than every key keeps the result of each binary search in bounds.
        keys = np.r_[keys[is_repeated], NGRAM_KEY_LIMIT]
        self.keys = create_array_variable(keys)
        self.idf = create_array_variable(np.r_[idf, 0])

        column_indices, tfidf = self._compute_tfidf(ngram_counts, review_count)
        coordinates = (ngram_counts.review_indices.numpy(), column_indices.numpy())
        feature_blocks = [
            sparse.csr_matrix((tfidf.numpy(), coordinates), (review_count, len(keys))),
            _encode_one_hot(user_indices, user_count, USER_FEATURE_SCALE),
            _encode_one_hot(item_indices, item_count, ITEM_FEATURE_SCALE),
        ]
        self.intercept = float(logit(np.clip(ratings.mean(), 0.01, 0.99)))
        weights = _fit_weights(sparse.hstack(feature_blocks, "csr"), self.intercept, ratings)
        ngram_weights, user_weights, item_weights = np.split(weights, [len(keys), len(keys) + user_count])
        self.weights = create_array_variable(ngram_weights)
        self.user_biases = create_array_variable(USER_FEATURE_SCALE * user_weights)
        self.item_biases = create_array_variable(ITEM_FEATURE_SCALE * item_weights)

    def __call__(self, word_ids: tf.Tensor, user_indices: tf.Tensor, item_indices: tf.Tensor) -> tf.Tensor:
        """Return the ratings [batch_size], from 0 to 1, for the reviews `word_ids` [batch_size, length]."""
        review_count = tf.size(user_indices)
        ngram_counts = _count_ngrams(word_ids)
        column_indices, tfidf = self._compute_tfidf(ngram_counts, review_count)
        terms = tfidf * gather_rows(self.weights, column_indices)
        text_logits = tf.math.unsorted_segment_sum(terms, ngram_counts.review_indices, review_count)
        user_biases = gather_rows(self.user_biases, user_indices)
        item_biases = gather_rows(self.item_biases, item_indices)
        return tf.sigmoid(self.intercept + text_logits + user_biases + item_biases)

    def _compute_tfidf(self, ngram_counts: NgramCounts, review_count: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the column index and the TF-IDF value of each entry.

        Each review's values have unit L2 norm, and an unknown n-gram has the value 0.
        """
        review_indices, keys, counts = ngram_counts
        column_indices = tf.searchsorted(self.keys, keys)
        tfidf = (1 + tf.math.log(tf.cast(counts, tf.float32))) * gather_rows(self.idf, column_indices)
        tfidf = tf.where(gather_rows(self.keys, column_indices) == keys, tfidf, 0)
        norms = tf.sqrt(tf.math.unsorted_segment_sum(tf.square(tfidf), review_indices, review_count))
        return column_indices, tf.math.divide_no_nan(tfidf, tf.gather(norms, review_indices))


def _count_ngrams(word_ids: tf.Tensor) -> NgramCounts:
    """Count the unigrams and bigrams in each row of `word_ids` [review_count, length], which is padded with 0."""
    coordinates = tf.where(word_ids > 0)
    review_indices = coordinates[:, 0]
    flat_ids = tf.cast(tf.gather_nd(word_ids, coordinates), tf.int64)
    # The review index goes into the high bits, so that one `unique` counts all reviews.
    unigrams = review_indices * NGRAM_KEY_LIMIT + flat_ids
    is_same_review = review_indices[1:] == review_indices[:-1]
    bigrams = tf.gather(unigrams[1:] + WORD_ID_LIMIT * flat_ids[:-1], tf.where(is_same_review)[:, 0])
    unique_ngrams, _, counts = tf.unique_with_counts(tf.concat([unigrams, bigrams], 0))
    return NgramCounts(unique_ngrams // NGRAM_KEY_LIMIT, unique_ngrams % NGRAM_KEY_LIMIT, counts)


def _encode_one_hot(indices: np.ndarray, column_count: int, value: float) -> sparse.spmatrix:
    row_count = len(indices)
    return sparse.csr_matrix((np.full(row_count, value), indices, np.arange(row_count + 1)), (row_count, column_count))


def _fit_weights(features: sparse.spmatrix, intercept: float, ratings: np.ndarray) -> np.ndarray:
    """Minimize the squared error of σ(intercept + features · weights), with an L2 penalty, by L-BFGS."""
    l2 = L2 * max(float(ratings.var()), 0.01)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        predictions = expit(intercept + features @ weights)
        errors = predictions - ratings
        gradient = features.T @ (2 * errors * predictions * (1 - predictions)) + l2 * weights
        return errors @ errors + l2 / 2 * weights @ weights, gradient

    initial_weights = np.zeros(features.shape[1])
    options = {"maxiter": MAX_ITERATION_COUNT, "maxcor": 5}
    return minimize(compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B", options=options).x
