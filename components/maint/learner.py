"""MAINT's `Learner`: the network, the scorers and the ranker's examples, for one dataset."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc
import tensorflow as tf

from facetrec.components.ingest import records
from facetrec.components.ingest.dataset import ALL, VALIDATION, Dataset
from facetrec.components.maint.data.batches import BatchBuilder
from facetrec.components.maint.data.item_features import ItemFeatures
from facetrec.components.maint.data.ranking_examples import ExampleSampler, estimate_horizon_seconds
from facetrec.components.maint.data.sequences import EventSequences
from facetrec.components.maint.evaluation.validation import ValidationSet
from facetrec.components.maint.preprocessing import BEHAVIORS
from facetrec.components.plugin import Batch
from facetrec.config.config import Config
from facetrec.config.maint import MaintSettings
from facetrec.errors import InputError
from facetrec.models.base.embedding import get_table_vocabularies
from facetrec.models.maint.network import Maint
from facetrec.models.ranker.examples import RankingExamples
from facetrec.models.ranker.features import FeatureSpec, Scorers
from facetrec.models.ranker.network import Ranker
from facetrec.models.recommender.maint import BehaviorSpec, MaintRecommender
from facetrec.models.recommender.two_stage import RankingStage, TwoStageRecommender
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.scorers.history import Interactions
from facetrec.models.scorers.repurchases import estimate_repurchasable
from facetrec.schema import columns as c
from facetrec.schema.signatures import DEFAULT_K
from facetrec.store.registry.metadata import ModelMetadata

# Users are partitioned by a hash, so the first partitions are an unbiased sample. This many stay in memory.
SAMPLED_PARTITION_COUNT = 3
# The ranker's training periods start at these quantiles of the purchase times. A period's features come from scorers
# that are fitted on the events before it. A log is large if it has at least `SAMPLED_PARTITION_COUNT` partitions.
PERIOD_QUANTILES = np.linspace(0.04, 0.94, 12)
LARGE_LOG_PERIOD_QUANTILES = (0.7, 0.8, 0.9)
PERIODS_PER_SCORER_FIT = 3
REFIT_EPOCH_DIVISOR = 3


class MaintLearner:
    """Implements the `Learner` protocol, which documents the public methods."""

    refits_ranker = True

    def __init__(self, dataset: Dataset, config: Config) -> None:
        assert config.events
        self.dataset = dataset
        self.source = config.events
        self.seed = config.seed
        self.settings = config.maint.resolve_batch_size(pc.sum(dataset.catalogue[records.COUNT]).as_py())
        self.item_features = ItemFeatures.from_dataset(dataset, leaf_category_only=not self.settings.attributes)

        # A target behaviour that is too rare for the vocabulary gets the index after it.
        vocabulary = [name.decode() for name in dataset.read_vocabulary(BEHAVIORS)]
        self.behaviors = list(dict.fromkeys([*vocabulary, self.source.target]))
        self.input_behaviors = [name for name in self.behaviors if name not in self.settings.ignore_behaviors]

        self.network = create_network(self.settings, self.item_features, self.behaviors, self.source.target)
        self.batch_builder = BatchBuilder(self.settings, self.item_features.event_counts)
        ids_by_vocabulary = {
            "items": self.item_features.item_ids,
            "attributes": self.item_features.attribute_names,
            "behaviors": np.array(self.behaviors, object),
        }
        self.table_ids = {
            table_name: ids_by_vocabulary[vocabulary_name]
            for table_name, vocabulary_name in get_table_vocabularies(self.network).items()
        }

    def iterate_batches(self, random: np.random.Generator) -> Iterator[Batch]:
        has_batches = False
        for events in self._read_partitions(self.dataset.training_split, random):
            for batch in self.batch_builder.iterate_batches(events, random):
                has_batches = True
                yield batch
        if not has_batches:
            raise InputError("Too little data: no training target is left after the held-out events are removed.")

    def compute_validation_loss(self) -> float:
        return self._validation_set.compute_loss()

    def calibrate(self) -> None:
        """Do nothing, because only the ranker's scores are calibrated."""

    def get_refit_epoch_count(self, best_epoch: int) -> int:
        return max(math.ceil(best_epoch / REFIT_EPOCH_DIVISOR), 1)

    def build_feature_spec(self) -> FeatureSpec:
        events = self._sampled_partitions[0]
        horizon_seconds = estimate_horizon_seconds(
            events.user_indices, events.timestamps, events.is_purchase, self.settings.horizon_days
        )
        return FeatureSpec(self._get_behaviors_target_first(), horizon_seconds)

    def build_recommender(self, ranker: Ranker | None) -> MaintRecommender:
        item_table = ItemTable(self.dataset.select_items(self.item_features.item_ids), self.dataset.summary.complete)
        category_ids = item_table.category_ids.numpy()
        is_repurchasable = estimate_repurchasable(
            self._iterate_interactions([self.source.target]), item_table.first_variant_indices.numpy(), category_ids
        )

        ranking_stage = None
        input_behaviors = self.input_behaviors
        if ranker is not None:
            scorers = Scorers(self.settings.scorers, ranker.feature_spec, self.item_features.attribute_counts)
            ranking_stage = RankingStage(scorers, ranker)
            # A refit's ranker may have been trained before one of the log's behaviours first occurred.
            input_behaviors = [name for name in input_behaviors if name in ranker.feature_spec.behaviors]

        recommender = MaintRecommender(
            self.network,
            ranking_stage,
            self.dataset.encoder,
            self.item_features.attribute_encoder,
            item_table,
            is_repurchasable,
            self.source,
            BehaviorSpec(self._build_behavior_aliases(), input_behaviors),
            self.settings.ranker,
        )
        behaviors = self._get_behaviors_target_first()
        orders = (
            (events.build_interactions(behaviors), events.get_order_numbers())
            for events in self._iterate_training_partitions()
        )
        recommender.co_purchase.fit(orders, category_ids, self.item_features.attribute_counts)
        return recommender

    def fit_scorers(self, recommender: TwoStageRecommender, end_time: float = np.inf) -> None:
        """Fit the ranker's scorers on the training events before `end_time`."""
        behaviors = recommender.ranking_stage.ranker.feature_spec.behaviors
        recommender.ranking_stage.scorers.fit(partial(self._iterate_interactions, behaviors, end_time))

    def iterate_ranking_examples(self, recommender: TwoStageRecommender) -> Iterator[RankingExamples]:
        """Yield examples from the training split and, unless this is a refit, as many from the validation split."""
        horizon_seconds = recommender.ranking_stage.ranker.feature_spec.horizon
        sampler = ExampleSampler(self.settings, horizon_seconds, np.random.default_rng(self.seed))
        is_refit = self.dataset.training_split == ALL
        count_per_split = self.settings.ranker.moments if is_refit else self.settings.ranker.moments / 2
        yield from self._iterate_training_examples(recommender, sampler, count_per_split)
        self.fit_scorers(recommender)
        if not is_refit:
            yield from self._iterate_validation_examples(sampler, count_per_split)

    def get_metadata(self) -> ModelMetadata:
        return ModelMetadata(behaviors=list(self._build_behavior_aliases()))

    def build_warmup_inputs(self) -> dict[str, Any]:
        """Return inputs that are made from the catalogue, so that no user's history is stored."""
        items = self.dataset.catalogue[c.ITEM][: self.settings.length].to_pylist()
        behaviors = [self.source.target] * len(items)
        start_time = self.dataset.summary.last
        timestamps = list(range(start_time, start_time + len(items)))
        example = tf.train.Example()
        example.features.feature["items"].bytes_list.value.extend(map(str.encode, items))
        example.features.feature["behaviors"].bytes_list.value.extend(map(str.encode, behaviors))
        example.features.feature["timestamps"].int64_list.value.extend(timestamps)
        return {
            "items": items,
            "behaviors": behaviors,
            "timestamps": timestamps,
            "k": DEFAULT_K,
            "item": items[0],
            "candidates": items,
            "examples": example.SerializeToString(),
            "exclude": "none",
            "blocked": items[:1],
            "given": items[:2],
        }

    def _iterate_training_examples(
        self, recommender: TwoStageRecommender, sampler: ExampleSampler, max_count: float
    ) -> Iterator[RankingExamples]:
        """Yield the examples of each period of the training split, while the scorers know only the earlier events."""
        partitions = self._sampled_partitions
        behaviors = recommender.ranking_stage.ranker.feature_spec.behaviors
        period_starts = self._compute_period_starts()
        for period_index, (start_time, end_time) in enumerate(pairwise([*period_starts, np.inf])):
            if period_index % PERIODS_PER_SCORER_FIT == 0:
                self.fit_scorers(recommender, start_time)
            else:
                # Popularity is cheap to fit, and is the first scorer to become stale.
                interactions = self._iterate_interactions(behaviors, start_time)
                recommender.ranking_stage.scorers.popularity.fit(interactions, len(self.item_features.item_ids))

            # Later periods are more like the time of serving, so the weights rise from 0.5 to 1.5.
            period_weight = 0.5 + (period_index + 0.5) / len(period_starts)
            count = max_count / len(period_starts) / len(partitions)
            for events in partitions:
                in_period = (events.timestamps >= start_time) & (events.timestamps < end_time)
                for examples in sampler.iterate_examples(events, in_period, int(start_time), count, is_held_out=False):
                    yield examples._replace(weights=examples.weights * period_weight)

    def _iterate_validation_examples(self, sampler: ExampleSampler, max_count: float) -> Iterator[RankingExamples]:
        plan = self.dataset.summary.plan
        cutoff_time = plan.validation_from if plan.method == "time" else None
        partitions = list(islice(self._read_partitions(VALIDATION), SAMPLED_PARTITION_COUNT))
        for events in partitions:
            count = max_count / len(partitions)
            yield from sampler.iterate_examples(events, events.is_held_out, cutoff_time, count, is_held_out=True)

    def _compute_period_starts(self) -> np.ndarray:
        """Return the distinct start times of the ranker's training periods, in ascending order."""
        partitions = self._sampled_partitions
        purchase_times = np.concatenate([events.timestamps[events.is_purchase] for events in partitions])
        if not len(purchase_times):
            return purchase_times
        quantiles = PERIOD_QUANTILES if len(partitions) < SAMPLED_PARTITION_COUNT else LARGE_LOG_PERIOD_QUANTILES
        return np.unique(np.quantile(purchase_times, quantiles, method="lower"))

    def _get_behaviors_target_first(self) -> list[str]:
        """Return the behaviours in the order in which the scorers index them."""
        return list(dict.fromkeys([self.source.target, *self.behaviors]))

    def _build_behavior_aliases(self) -> dict[str, str]:
        """Map every behaviour name in the log or the config to its canonical name."""
        summary = self.dataset.summary
        canonical_names = [
            *summary.kinds,
            self.source.target,
            *self.source.exclude_behaviors,
            *self.settings.ignore_behaviors,
            *summary.renames.values(),
        ]
        # The reader's output names map to themselves, so that a row that it has read is not renamed twice.
        return summary.renames | {name: name for name in canonical_names}

    @cached_property
    def _validation_set(self) -> ValidationSet:
        return ValidationSet(self.network, self.batch_builder, self._read_partitions(VALIDATION))

    @cached_property
    def _sampled_partitions(self) -> list[EventSequences]:
        return list(islice(self._read_partitions(self.dataset.training_split), SAMPLED_PARTITION_COUNT))

    def _read_partitions(
        self, split: str, random: np.random.Generator | None = None, skip_count: int = 0
    ) -> Iterator[EventSequences]:
        """Yield the encoded partitions of `split` after the first `skip_count`. `random` shuffles their order."""
        for rows in islice(self.dataset.iterate_rows(split, random), skip_count, None):
            yield EventSequences(rows, self.dataset.encoder, self.source.target, self.input_behaviors)

    def _iterate_training_partitions(self) -> Iterator[EventSequences]:
        """Yield all partitions of the training split, without encoding the cached ones again."""
        yield from self._sampled_partitions
        if len(self._sampled_partitions) == SAMPLED_PARTITION_COUNT:
            yield from self._read_partitions(self.dataset.training_split, skip_count=SAMPLED_PARTITION_COUNT)

    def _iterate_interactions(self, behaviors: list[str], end_time: float = np.inf) -> Iterator[Interactions]:
        for events in self._iterate_training_partitions():
            interactions = events.build_interactions(behaviors)
            yield interactions.select(interactions.timestamps < end_time)


def create_network(
    settings: MaintSettings, item_features: ItemFeatures, behaviors: list[str], target_behavior: str
) -> Maint:
    """Create the network for the config's `settings`. `Maint`'s counts and arrays omit the unknown item's row 0."""
    return Maint(
        item_count=len(item_features.item_ids) - 1,
        behavior_count=len(behaviors),
        item_categories=item_features.attribute_ids[1:, 0],
        item_attributes=item_features.attribute_ids[1:, 1:],
        attribute_count=len(item_features.attribute_names) - 1,
        item_event_counts=item_features.event_counts[1:],
        target_behavior=behaviors.index(target_behavior) + 1,
        embedding_dim=settings.width,
        aspect_count=settings.aspects,
        aspect_dim=settings.aspect_width,
        max_length=settings.length,
        dropout=settings.dropout,
        category_weight=settings.category_weight,
        support_weight=settings.support_weight,
        negative_count=settings.negatives,
        attention=settings.attention,
        fusion=settings.fusion,
        use_projection=settings.projection,
        use_behavior_gates=settings.behavior_gates,
        use_input_dropout=settings.input_dropout,
        use_shortcut=settings.shortcut,
        tie_embeddings=settings.tied,
    )
