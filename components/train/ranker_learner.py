"""The ranker's `Trainable`: its batches, validation loss and calibration."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize
from scipy.special import expit

from facetrec.components.train.candidate_sampling import CandidateSampler
from facetrec.config.ranker import RankerSettings
from facetrec.models.base.ops import expand_ranges
from facetrec.models.ranker import batch_keys
from facetrec.models.ranker.examples import RankingExamples
from facetrec.models.ranker.network import CALIBRATION_GROUP_COUNT, CALIBRATION_PIVOT_LOGIT
from facetrec.models.recommender.two_stage import TwoStageRecommender

VALIDATION_USER_MODULUS = 8  # one user in this many is in the validation set
MIN_STEPS_PER_EPOCH = 100  # an epoch repeats a small training set to reach this many
MAX_PASSES_PER_EPOCH = 4
MAX_STATISTICS_ROW_COUNT = 100_000  # the features' statistics come from a sample of at most this size

MIN_CALIBRATION_LOGIT = -4.0  # candidates with lower logits are rarely recommended, so calibration ignores them
CALIBRATION_L2 = 5.0
CALIBRATION_SLOPE_BOUNDS = (-0.7, 1)
PREDICTION_BATCH_SIZE = 1 << 15  # candidates


class RankerLearner:
    """The ranker of `recommender`, with the sampled candidates of `examples` in memory.

    Iterating `examples` may refit the recommender's scorers, so each batch is sampled before the next is requested.
    The constructor also builds the ranker, and sets its feature statistics, L2 penalty and maximum idle time.
    """

    def __init__(
        self, recommender: TwoStageRecommender, examples: Iterable[RankingExamples], seed: int, validate: bool = True
    ) -> None:
        self.network = recommender.ranking_stage.ranker
        self.settings: RankerSettings = self.network.settings

        self.network.max_idle_seconds = np.inf  # the limit from an earlier training must not clip these features
        sampler = CandidateSampler(recommender)
        samples = [sampler.sample_candidates(batch, [seed, index]) for index, batch in enumerate(examples)]
        self.network.max_idle_seconds = float(np.concatenate([sample.idle_seconds for sample in samples]).max())
        # Popping frees each array once it has been copied.
        self.rows = {
            name: np.concatenate([sample.rows.pop(name) for sample in samples]) for name in list(samples[0].rows)
        }
        self.row_splits = np.r_[0, np.cumsum(np.concatenate([sample.candidate_counts for sample in samples]))]
        user_hashes = np.concatenate([sample.user_hashes for sample in samples])
        self.training_queries, self.validation_queries = _split_queries(user_hashes, validate)

        self._balance_losses(query_count=len(user_hashes))
        self._fit_feature_statistics()
        self._loss_function = tf.function(self.network.compute_batch_loss, autograph=False, reduce_retracing=True)

    def iterate_batches(self, random: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
        required_passes = math.ceil(MIN_STEPS_PER_EPOCH * self.settings.batch_size / len(self.training_queries))
        pass_count = min(required_passes, MAX_PASSES_PER_EPOCH)
        query_indices = np.concatenate([random.permutation(self.training_queries) for _ in range(pass_count)])
        return self._iterate_query_batches(query_indices)

    def compute_validation_loss(self) -> float:
        batches = self._iterate_query_batches(self.validation_queries)
        return float(np.mean([self._loss_function(batch) for batch in batches]))

    def calibrate(self) -> None:
        """Fit a slope and a shift of the logits for each calibration group.

        The loss alone leaves the scores of small groups, such as short histories, miscalibrated.
        """
        logits = self._predict_logits()
        is_eligible = (self.rows[batch_keys.SIGMOID_WEIGHT] > 0) & (logits > MIN_CALIBRATION_LOGIT)
        corrections = []
        for group in range(CALIBRATION_GROUP_COUNT):
            indices = np.flatnonzero(is_eligible & (self.rows[batch_keys.CALIBRATION_GROUP] == group))
            sampling_offsets = self.rows[batch_keys.SAMPLING_OFFSET][indices]
            labels = self.rows[batch_keys.IN_NEXT_ORDER][indices]
            corrections.append(_fit_calibration(logits[indices], sampling_offsets, labels))
        self.network.calibration.assign(corrections)

    def _predict_logits(self) -> np.ndarray:
        logits = []
        for start in range(0, len(self.rows[batch_keys.FEATURES]), PREDICTION_BATCH_SIZE):
            batch = {name: values[start : start + PREDICTION_BATCH_SIZE] for name, values in self.rows.items()}
            logits.append(self.network(batch))
        return np.concatenate(logits)

    def _iterate_query_batches(self, query_indices: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        """Yield all candidates of at most `batch_size` queries at a time, weighted so that the loss is their mean."""
        batch_count = math.ceil(len(query_indices) / self.settings.batch_size)
        for queries in np.array_split(query_indices, batch_count):
            batch_query_indices, row_indices = expand_ranges(self.row_splits[queries], self.row_splits[queries + 1])
            batch = {name: values.take(row_indices, axis=0) for name, values in self.rows.items()}
            batch[batch_keys.SOFTMAX_WEIGHT] /= len(queries)
            batch[batch_keys.SIGMOID_WEIGHT] /= len(queries)
            batch[batch_keys.QUERY_INDEX] = batch_query_indices
            yield batch

    def _balance_losses(self, query_count: int) -> None:
        """Scale the sigmoid loss and the L2 penalty to the number of positive labels."""
        positive_count = max(self.rows[batch_keys.IN_NEXT_ORDER].sum(), query_count)
        # Where orders have many items, the sigmoid loss would otherwise dominate the softmax.
        self.rows[batch_keys.SIGMOID_WEIGHT] /= (positive_count / query_count) ** 0.5
        self.network.l2_penalty = (self.settings.shrinkage / positive_count) ** 1.5

    def _fit_feature_statistics(self) -> None:
        """Set each feature's mean, standard deviation, minimum and maximum, and build the ranker if it is new."""
        features = self.rows[batch_keys.FEATURES]
        stride = len(features) // MAX_STATISTICS_ROW_COUNT + 1
        sample = features[::stride].astype(np.float32)
        if self.network.built:
            # Trained weights are valid only for the scale that they were trained with.
            means, stddevs = self.network.feature_statistics.numpy()[:2]
        else:
            means = sample.mean(0)
            # No feature is scaled up, because a rare one would then be regularised too little.
            stddevs = np.maximum(sample.std(0), 1)
            self.network.build(features.shape[1])
        self.network.feature_statistics.assign([means, stddevs, sample.min(0), sample.max(0)])


def _split_queries(user_hashes: np.ndarray, validate: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training and the validation queries, split by user.

    Both are all queries if `validate` is false, or if either set would be empty.
    """
    is_validation = user_hashes % VALIDATION_USER_MODULUS == 0
    if validate and is_validation.any() and not is_validation.all():
        return np.flatnonzero(~is_validation), np.flatnonzero(is_validation)
    all_queries = np.arange(len(user_hashes))
    return all_queries, all_queries


def _fit_calibration(logits: np.ndarray, sampling_offsets: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the slope and the shift that maximise the likelihood of `labels`, with an L2 penalty towards zero."""
    design_matrix = np.c_[logits - CALIBRATION_PIVOT_LOGIT, np.ones(len(logits))]

    def compute_loss_and_gradient(correction: np.ndarray) -> tuple[float, np.ndarray]:
        sampled_logits = logits + sampling_offsets + design_matrix @ correction
        cross_entropy = np.sum(np.logaddexp(0, sampled_logits) - labels * sampled_logits)
        loss = cross_entropy + CALIBRATION_L2 * correction @ correction
        gradient = (expit(sampled_logits) - labels) @ design_matrix + 2 * CALIBRATION_L2 * correction
        return loss, gradient

    bounds = [CALIBRATION_SLOPE_BOUNDS, (None, None)]
    return minimize(compute_loss_and_gradient, np.zeros(2), jac=True, bounds=bounds).x
