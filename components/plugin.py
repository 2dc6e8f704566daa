"""The interface between a model and the pipeline. Every step uses it, and none branches on the model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd
import tf_keras as keras

from facetrec.components.evaluate.tasks import EvaluationTask
from facetrec.components.ingest.dataset import Dataset
from facetrec.config.config import Config
from facetrec.config.model import ModelSettings
from facetrec.config.training import TrainingSettings
from facetrec.models.ranker.examples import RankingExamples
from facetrec.models.ranker.features import FeatureSpec
from facetrec.models.ranker.network import Ranker
from facetrec.models.recommender.two_stage import TwoStageRecommender
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.store.registry.metadata import ModelMetadata

Batch = Mapping[str, np.ndarray]
EvaluateFn = Callable[[Mapping[str, LoadedModel], Dataset, Config], pd.DataFrame]


class Trainable(Protocol):
    """A built network with its training data. `network.compute_batch_loss(batch, training)` returns the mean loss."""

    @property
    def network(self) -> keras.Model: ...

    @property
    def settings(self) -> TrainingSettings: ...

    def iterate_batches(self, random: np.random.Generator) -> Iterator[Batch]:
        """Yield the batches of one shuffled epoch.

        Only the first dimension of an array may differ between batches. Padding it with zeros must not change the loss.
        """

    def compute_validation_loss(self) -> float:
        """Return the loss on the validation split; lower is better. A refit never calls this."""


class Learner(Trainable, Protocol):
    """Everything that the Trainer needs from a model.

    The network's weights have distinct names, and the set of names depends on the settings but not on the data.
    """

    refits_ranker: bool  # if false, the refit reuses the candidate's ranker

    @property
    def settings(self) -> ModelSettings:
        """The model's settings, with the data-dependent defaults resolved."""

    @property
    def table_ids(self) -> Mapping[str, np.ndarray]:
        """For each embedding table's weight name, the raw id of each row. Warm starts match rows by these ids."""

    def calibrate(self) -> None:
        """Fit the parameters that need held-out rows, after training. A refit reuses the candidate's values."""

    def get_refit_epoch_count(self, best_epoch: int) -> int:
        """Return the number of epochs on all rows, for a candidate that was best after `best_epoch` epochs."""

    def build_feature_spec(self) -> FeatureSpec:
        """Return the feature spec for a new ranker."""

    def build_recommender(self, ranker: Ranker | None) -> TwoStageRecommender:
        """Return a recommender around the trained network. Its scorers are not fitted yet."""

    def fit_scorers(self, recommender: TwoStageRecommender) -> None:
        """Fit the recommender's scorers on all rows that the network was trained on."""

    def iterate_ranking_examples(self, recommender: TwoStageRecommender) -> Iterator[RankingExamples]:
        """Yield the ranker's training examples.

        While a batch is in use, the scorers are fitted without its labels. At the end they are fitted on all rows.
        """

    def get_metadata(self) -> ModelMetadata:
        """Return the model-specific fields of the version's metadata."""

    def build_warmup_inputs(self) -> dict[str, Any]:
        """Return the inputs of one realistic instance, for the warm-up requests."""


@dataclass(frozen=True)
class Plugin:
    """A model's preprocessing, training and evaluation.

    `evaluate_models(models, dataset, config)` evaluates the baselines and each of `models` on the test split. The keys
    of `models` are "model" and, if it has not been trained on that split, "live". The result has a row for each target
    and task, with the columns `user`, `question` (the task's name), `slice/NAME` (a label) and `MODEL_NAME/METRIC`
    (NaN where that model or baseline makes no prediction).

    `build_report_examples(model, dataset, config)` returns a few example users for the report, as JSON values.
    """

    preprocessing_fn: str  # an import path; its `custom_config` holds the `transform_settings`
    transform_settings: frozenset[str]  # the names of the model settings that preprocessing reads
    create_learner: Callable[[Dataset, Config], Learner]
    tasks: tuple[EvaluationTask, ...]
    evaluate_models: EvaluateFn
    build_report_examples: Callable[[LoadedModel, Dataset, Config], list[dict]]
    stores_histories: bool = False  # if true, the SavedModel holds each user's history; otherwise requests carry it
    # For experiments, if the paper's evaluation protocol differs from the gate's.
    paper_tasks: tuple[EvaluationTask, ...] = ()
    evaluate_paper_protocol: EvaluateFn | None = None
