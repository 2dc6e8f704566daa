from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sparse

from facetrec.models.rating.als import AlsEntity, AlsModel, fit_biases
from facetrec.models.rating.ngrams import NgramModel
from facetrec.models.rating.residual_knn import ResidualKnn


def test_conjugate_gradients_reach_ridge_solution():
    random = np.random.default_rng(0)
    entity = AlsEntity(np.arange(8), 10, [sparse.csr_matrix(random.integers(0, 3, (10, 4)))])
    features = entity.features[:8].toarray()
    targets = random.normal(size=(10, 2))
    expected = np.linalg.solve(features.T @ features + 3 * np.eye(4), features.T @ targets[:8])
    np.testing.assert_allclose(entity.fit_ridge(targets, np.zeros((4, 2)), 3.0), expected, atol=1e-8)


@pytest.mark.parametrize("bias_stddev", [0.3, 1.0])
def test_bias_shrinkage_matches_posterior_mean(bias_stddev):
    random = np.random.default_rng(0)
    users = np.repeat(np.arange(3000), 5)
    items = random.integers(50, size=15_000)
    ratings = random.normal(0, bias_stddev, 3000)[users] + random.normal(size=len(users))
    (user_biases, _), _, noise_variance = fit_biases([AlsEntity(users, 3000), AlsEntity(items, 50)], ratings)
    posterior_means = np.bincount(users, ratings) / (5 + 1 / bias_stddev**2)  # given the true variances
    assert noise_variance == pytest.approx(1, abs=0.05)
    assert user_biases @ posterior_means / (posterior_means @ posterior_means) == pytest.approx(1, abs=0.1)


def test_factors_recover_low_rank_ratings_that_biases_cannot():
    random = np.random.default_rng(0)
    ratings = 0.5 + 0.1 * random.normal(size=(150, 2)) @ random.normal(size=(2, 100))
    is_observed = random.random(ratings.shape) < 0.3
    test_users, test_items = np.nonzero(~is_observed)

    def compute_error(rank):
        model = AlsModel(*np.nonzero(is_observed), ratings[is_observed], ratings.shape, {}, rank)
        return np.std(model(test_users, model.item_factors.numpy()[test_items]) - ratings[~is_observed])

    assert compute_error(rank=8) < 0.6 * compute_error(rank=0)


def test_residual_knn_matches_its_formula():
    random = np.random.default_rng(0)
    is_rated = random.random((30, 12)) < 0.5
    is_rated[0] = False  # the unknown user
    is_rated[:, 0] = False  # the unknown item
    residuals = random.normal(size=is_rated.shape) * is_rated
    item_vectors = is_rated / np.sqrt(np.maximum(is_rated.sum(0), 1))
    similarities = (item_vectors.T @ item_vectors) ** 4 * (1 - np.eye(12))
    expected = residuals @ similarities / (is_rated @ similarities + 0.15)

    model = ResidualKnn(*np.nonzero(is_rated), residuals[is_rated], is_rated.shape)
    users, items = np.indices(is_rated.shape).reshape(2, -1)
    np.testing.assert_allclose(model(users, items), expected.ravel(), atol=1e-5)


def count_ngrams(word_ids):
    words = word_ids[word_ids > 0]
    return Counter([*words, *(first * 2**20 + second for first, second in pairwise(words))])


def test_ngram_model_matches_its_formula_and_uses_word_order():
    good, bad, no = range(1, 4)
    reviews = np.array([[good, 0, 0], [no, good, 0], [bad, 0, 0], [no, bad, 0]] * 20 + [[4, 5, 5]], np.int32)
    ratings = np.array([0.9, 0.1, 0.1, 0.9] * 20 + [0.5])
    ids = np.zeros(81, np.int32)
    model = NgramModel(reviews, ids, ids, ratings, (1, 1))
    np.testing.assert_allclose(model(reviews, ids, ids), ratings, atol=0.1)

    document_frequencies = Counter(ngram for review in reviews for ngram in count_ngrams(review))
    weights = dict(zip(model.keys.numpy(), model.weights.numpy(), strict=True))
    new_review = np.array([no, good, good, 5, 9])
    tfidf = {
        ngram: (1 + np.log(count)) * np.sqrt(1 + np.log(82 / (1 + document_frequencies[ngram])))
        for ngram, count in count_ngrams(new_review).items()
        if document_frequencies[ngram] > 1
    }
    logit = sum(weights[ngram] * value for ngram, value in tfidf.items()) / np.linalg.norm(list(tfidf.values()))
    logit += model.intercept + model.user_biases[0] + model.item_biases[0]
    np.testing.assert_allclose(model(new_review[None], ids[:1], ids[:1]), 1 / (1 + np.exp(-logit)), rtol=1e-5)
