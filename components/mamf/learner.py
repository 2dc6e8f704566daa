"""MAMF's training data, and the construction of its recommender from the trained network."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import sparse
from scipy.stats import rankdata

from facetrec.components.ingest import records
from facetrec.components.ingest.dataset import VALIDATION, Dataset
from facetrec.components.mamf.batches import INFERENCE_BATCH_SIZE, BatchBuilder, iterate_chunks, shuffle_user_groups
from facetrec.components.mamf.blending import fit_blend_weight, fit_review_blend_weights
from facetrec.components.mamf.preprocessing import INPUT_KEYS, VOCABULARY_NAMES
from facetrec.components.mamf.ranking_examples import ExampleSampler, partition_interactions
from facetrec.components.mamf.ratings import RaggedArray, RatingDataset, encode_item_attribute
from facetrec.components.plugin import Batch
from facetrec.config.config import Config
from facetrec.models.mamf.network import Mamf
from facetrec.models.mamf.scale import RatingScale
from facetrec.models.ranker.examples import RankingExamples
from facetrec.models.ranker.features import FeatureSpec, Scorers
from facetrec.models.ranker.network import Ranker
from facetrec.models.rating.als import AlsModel
from facetrec.models.rating.ngrams import NgramModel
from facetrec.models.rating.predictor import RatingPredictor
from facetrec.models.recommender.mamf import RATING_BEHAVIORS, MamfRecommender, build_warmup_inputs
from facetrec.models.recommender.rating_history import RatingHistory, build_rating_interactions
from facetrec.models.recommender.two_stage import RankingStage, TwoStageRecommender
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.scorers.history import TARGET_BEHAVIOR_INDEX, Interactions
from facetrec.schema import columns as c
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.store.registry.metadata import ModelMetadata

MIN_KNOWN_USER_TARGETS = 50  # for the validation loss to use known users only
# The n-gram model is fitted in memory, so it uses a bounded sample of the reviews.
MAX_NGRAM_REVIEWS = 200_000
MAX_NGRAM_WORDS = 6_000_000
DECAY_HORIZON_SECONDS = 30.0 * SECONDS_PER_DAY  # the time scale on which the ranker's features discount a rating
# The ranker's examples come from at most MAX_USED_FOLD_COUNT of FOLD_COUNT random folds of the ratings.
FOLD_COUNT = 8
MAX_USED_FOLD_COUNT = 4


class MamfLearner:
    """MAMF's implementation of the `Learner` protocol."""

    refits_ranker = False  # only the candidate has later ratings for the ranker to learn from

    def __init__(self, dataset: Dataset, config: Config) -> None:
        assert config.reviews
        self.dataset = dataset
        self.settings = config.mamf
        self.seed = config.seed
        self.raw_ids = _read_raw_ids(dataset)
        self.table_sizes = {name: len(ids) for name, ids in self.raw_ids.items()}
        self.network = Mamf.from_settings(self.settings, self.table_sizes)
        layers = {c.USER: self.network.user_tower, c.ITEM: self.network.item_tower, **self.network.encoders}
        self.table_ids: Mapping[str, np.ndarray] = {
            layer.table.name: self.raw_ids[name] for name, layer in layers.items()
        }

        self.training_data = self._read_split(dataset.training_split)
        self.scale = RatingScale.from_ratings(self.training_data.ratings, config.reviews.scale)
        self.network.initialize_output_bias(self.scale.normalize(self.training_data.ratings).mean())
        item_attributes = {name: self._encode_catalogue_column(name, name) for name in self.network.item_feature_names}
        item_has_ratings = np.r_[0, dataset.catalogue[records.COUNT].to_numpy()] > 0
        self.batch_builder = BatchBuilder(item_attributes, item_has_ratings, self.scale, self.settings.profiles)

    @cached_property
    def validation_data(self) -> RatingDataset:
        return self._read_split(VALIDATION)

    @cached_property
    def predictor(self) -> RatingPredictor:
        """The rating predictor. It caches the network's vectors, so it must not be read before training ends."""
        data = self.training_data
        has_reviews = bool(data.has_review.any())
        als = self._fit_als() if self.settings.linear else None
        ngrams = self._fit_ngrams() if self.settings.linear and has_reviews else None
        item_chunks = iterate_chunks(np.arange(self.table_sizes[c.ITEM]))
        item_batches = map(self.batch_builder.build_item_inputs, item_chunks)
        profile_chunks = iterate_chunks(np.flatnonzero(data.is_in_profile & self.settings.profiles))
        review_batches = ((data.user_indices[rows], data.reviews.gather_padded(rows)) for rows in profile_chunks)
        return RatingPredictor(self.network, item_batches, review_batches, has_reviews, als, ngrams)

    def iterate_batches(self, random: np.random.Generator) -> Iterator[Batch]:
        data = self.training_data
        order = shuffle_user_groups(data, random) if self.settings.profiles else random.permutation(len(data))
        batch_size = min(self.settings.batch_size, math.ceil(len(data) / self.settings.min_steps))
        return self.batch_builder.iterate_batches(data, order, np.arange(len(data)), batch_size)

    def iterate_validation_batches(self) -> Iterator[Batch]:
        """Yield only known users' targets if there are enough, as training barely changes the other users' errors."""
        data = self.validation_data
        is_selected = data.is_target & (data.user_indices > 0)
        if is_selected.sum() < MIN_KNOWN_USER_TARGETS:
            is_selected = data.is_target
        order = np.arange(len(data))
        return self.batch_builder.iterate_batches(data, order, np.flatnonzero(is_selected), INFERENCE_BATCH_SIZE)

    def compute_validation_loss(self) -> float:
        loss_sum = 0
        example_count = 0
        for batch in self.iterate_validation_batches():
            batch_size = len(batch[c.RATING])
            loss_sum += self._loss_function(batch) * batch_size
            example_count += batch_size
        return float(loss_sum / max(example_count, 1))

    def calibrate(self) -> None:
        """Fit the network's blend weights on the validation targets."""
        if not self.settings.linear:
            return
        data = self.validation_data
        is_known_user = data.user_indices > 0
        is_known_item = self.batch_builder.item_has_ratings[data.item_indices]
        rows = np.flatnonzero(data.is_target & is_known_user & is_known_item)
        self.network.blend_weight.assign(fit_blend_weight(self.predictor, data, rows, self.scale))

        review_weights = []
        for user_mask in (~is_known_user, is_known_user):
            rows = np.flatnonzero(data.is_target & data.has_review & user_mask)
            review_weights.append(fit_review_blend_weights(self.predictor, data, rows, self.scale))
        self.network.review_blend_weights.assign(review_weights)

    def get_refit_epoch_count(self, best_epoch: int) -> int:
        """Return enough epochs to learn the new users and items, and too few to overfit the others."""
        return max(1, math.ceil(best_epoch / 2))

    def build_feature_spec(self) -> FeatureSpec:
        return FeatureSpec(RATING_BEHAVIORS, DECAY_HORIZON_SECONDS)

    def build_recommender(self, ranker: Ranker | None) -> MamfRecommender:
        """Return the recommender. The ranker's scorers are fitted later, by `fit_scorers`."""
        item_table = ItemTable(self.dataset.select_items(self.raw_ids[c.ITEM]), self.dataset.summary.complete)
        rating_history = RatingHistory(self.raw_ids[c.USER])
        rating_history.fit(self._interactions)
        content_counts = self._count_content_terms()
        predictor = self.predictor
        ranking_stage = None
        if ranker is not None:
            ranking_stage = RankingStage(Scorers(self.settings.scorers, ranker.feature_spec, content_counts), ranker)
        recommender = MamfRecommender(
            predictor,
            ranking_stage,
            self.dataset.encoder,
            INPUT_KEYS,
            item_table,
            rating_history,
            self._compute_popularity(),
            self.table_sizes[c.DESCRIPTION],
            self.scale,
            self.settings,
        )
        # Reviews have no order ids, which -1 stands for.
        partitions = (
            (partition, np.full(len(partition.user_indices), -1))
            for partition in partition_interactions(self._interactions)
        )
        recommender.co_purchase.fit(partitions, item_table.category_ids.numpy(), content_counts)
        return recommender

    def fit_scorers(self, recommender: TwoStageRecommender) -> None:
        _fit_scorers(recommender, self._interactions)

    def iterate_ranking_examples(self, recommender: TwoStageRecommender) -> Iterator[RankingExamples]:
        """Yield the high ratings of each used fold, with the scorers fitted on the other folds.

        Then yield the high ratings of the validation split, with the scorers fitted on all training ratings.
        """
        interactions = self._interactions
        random = np.random.default_rng(self.seed)
        sampler = ExampleSampler(self.raw_ids[c.USER], self.raw_ids[c.ITEM], random)
        max_example_count = self.settings.ranker.moments
        folds = random.integers(FOLD_COUNT, size=len(interactions.user_indices))
        users_per_fold = max(len(np.unique(interactions.user_indices[folds == 0])), 1)
        used_fold_count = min(math.ceil(max_example_count / users_per_fold), MAX_USED_FOLD_COUNT)
        for fold in range(used_fold_count):
            _fit_scorers(recommender, interactions.select(folds != fold))
            targets = interactions.select((folds == fold) & (interactions.behavior_indices == TARGET_BEHAVIOR_INDEX))
            yield from sampler.sample_examples(
                targets.user_indices, targets.user_indices, targets.item_indices, max_example_count // used_fold_count
            )

        self.fit_scorers(recommender)
        data = self.validation_data
        rows = np.flatnonzero(data.is_target & (data.item_indices > 0) & self.scale.is_high(data.ratings))
        yield from sampler.sample_examples(
            data.user_starts[rows], data.user_indices[rows], data.item_indices[rows], max_example_count // 4
        )

    def get_metadata(self) -> ModelMetadata:
        return ModelMetadata(least_liked=self.scale.min_high_rating)

    def build_warmup_inputs(self) -> dict[str, Any]:
        return build_warmup_inputs(self.raw_ids[c.ITEM][1])

    @cached_property
    def _interactions(self) -> Interactions:
        data = self.training_data
        is_high = self.scale.is_high(data.ratings)
        return build_rating_interactions(data.user_indices, data.item_indices, is_high, data.timestamps)

    @cached_property
    def _loss_function(self) -> tf.types.experimental.GenericFunction:
        return tf.function(self.network.compute_batch_loss, autograph=False, reduce_retracing=True)

    def _read_split(self, split: str) -> RatingDataset:
        max_words = self.settings.max_words if self.network.has_user_features else 0
        tables = self.dataset.iterate_rows(split)
        return RatingDataset.from_tables(tables, self.dataset.encoder, self.dataset.catalogue, max_words)

    def _encode_catalogue_column(self, column: str, attribute: str) -> RaggedArray:
        """Encode the catalogue's `column` with the preprocessing of `attribute`."""
        strings = self.dataset.catalogue[column]
        return encode_item_attribute(self.dataset.encoder, attribute, strings, self.settings.max_words)

    def _count_attribute_terms(self) -> dict[str, sparse.spmatrix]:
        """Return the counts [item_count, table_size] of each item attribute's words or labels."""
        attributes = self.batch_builder.item_attributes
        return {name: values.count_values(self.table_sizes[name]) for name, values in attributes.items()}

    def _count_content_terms(self) -> sparse.spmatrix:
        """Return the counts [item_count, term_count]: the words of title and description, then each kind of label."""
        titles = self._encode_catalogue_column(c.TITLE, c.DESCRIPTION)
        counts = self._count_attribute_terms()
        word_counts = titles.count_values(self.table_sizes[c.DESCRIPTION]) + counts.pop(c.DESCRIPTION, 0)
        return sparse.hstack([word_counts, *counts.values()], "csr")

    def _compute_popularity(self) -> np.ndarray:
        """Return each item's count of high ratings, with exponential decay.

        The decay is over the ranks of the timestamps, so that `half_life` suits any time span, and data without times.
        """
        data = self.training_data
        recency_weights = 2 ** (rankdata(data.timestamps) / len(data) / self.settings.half_life)
        weights = self.scale.is_high(data.ratings) * recency_weights / recency_weights.mean()
        return np.bincount(data.item_indices, weights, self.table_sizes[c.ITEM])

    def _fit_als(self) -> AlsModel:
        data = self.training_data
        return AlsModel(
            data.user_indices,
            data.item_indices,
            self.scale.normalize(data.ratings),
            (self.table_sizes[c.USER], self.table_sizes[c.ITEM]),
            self._count_attribute_terms(),
            rank=self.settings.factors,
        )

    def _fit_ngrams(self) -> NgramModel:
        data = self.training_data
        rows = np.random.default_rng(0).permutation(np.flatnonzero(data.has_review))[:MAX_NGRAM_REVIEWS]
        rows = rows[np.cumsum(data.reviews.row_lengths[rows]) <= MAX_NGRAM_WORDS]
        return NgramModel(
            data.reviews.gather_padded(rows),
            data.user_indices[rows],
            data.item_indices[rows],
            self.scale.normalize(data.ratings[rows]),
            (self.table_sizes[c.USER], self.table_sizes[c.ITEM]),
        )


def _read_raw_ids(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the raw id of each table row, by feature name. Row 0 is the unknown id, or padding.

    Features with the same vocabulary share one array, so that the weights file stores its ids once.
    """
    vocabularies = {name: np.insert(dataset.read_vocabulary(name), 0, b"") for name in set(VOCABULARY_NAMES.values())}
    raw_ids = {name: vocabularies[vocabulary_name] for name, vocabulary_name in VOCABULARY_NAMES.items()}
    raw_ids[c.ITEM] = np.insert(dataset.catalogue[c.ITEM].to_numpy(), 0, "")
    return raw_ids


def _fit_scorers(recommender: TwoStageRecommender, interactions: Interactions) -> None:
    assert isinstance(recommender, MamfRecommender)
    recommender.ranking_stage.scorers.fit(lambda: partition_interactions(interactions))
    recommender.rating_history.fit(interactions)
