"""Evaluation of MAINT and its baselines on the held-out purchases, with the default serving options."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from facetrec.components.evaluate import calibration, gate, inference, ranking_metrics
from facetrec.components.evaluate.tasks import EvaluationTask
from facetrec.components.ingest import records
from facetrec.components.ingest.dataset import TEST, TRAIN, Dataset
from facetrec.components.maint.data.ranking_examples import estimate_horizon_seconds
from facetrec.components.maint.evaluation.baselines import MaintBaselines
from facetrec.components.maint.evaluation.test_set import EvaluationCases, HeldOutEvents
from facetrec.config.config import Config
from facetrec.schema import columns as c
from facetrec.schema import padding
from facetrec.schema.arrays import Arrays
from facetrec.serving.saved_model.loader import LoadedModel

TASK_COLUMN = "question"  # the stored name of the column that holds a row's task
MIN_LONG_HISTORY_LENGTH = 10  # events; it separates the slices "short" and "long"
MIN_GATED_HORIZON_COUNT = 4  # the task DAYS_AHEAD is gated only if the log spans this many horizons
BASKET_BATCH_SIZE = 64

_METRICS = ranking_metrics.ACCURACY_METRICS + ranking_metrics.BEYOND_ACCURACY_METRICS
NEXT_ORDER = EvaluationTask("next", "Next purchase", _METRICS, gated=True)
DISCOVERY = EvaluationTask("discovery", "Discovery", _METRICS, gated=True)
DAYS_AHEAD = EvaluationTask("ahead", "The days ahead", _METRICS, gated=True)
BASKET_COMPLETION = EvaluationTask("together", "The rest of an order", _METRICS)
TASKS = (NEXT_ORDER, DISCOVERY, DAYS_AHEAD, BASKET_COMPLETION)


def evaluate_models(
    models: Mapping[str, LoadedModel], dataset: Dataset, config: Config, tasks: Sequence[EvaluationTask] = TASKS
) -> pd.DataFrame:
    """Return a row for each test case of `tasks`, with the columns that `Plugin` describes."""
    evaluator = _TaskEvaluator(models, dataset, config)
    frames = [frame for frame in map(evaluator.evaluate_task, tasks) if frame is not None]
    return pd.concat(frames or [pd.DataFrame(columns=[c.USER, TASK_COLUMN])], ignore_index=True)


def iterate_requests(events: HeldOutEvents, cases: EvaluationCases) -> Iterator[tuple[np.ndarray, Arrays]]:
    """Yield batches of `cases`, each as its case indices and the inputs of a request."""
    batches = padding.iterate_history_batches(events.columns, cases.history_starts, cases.history_ends)
    for case_indices, histories in batches:
        yield case_indices, histories | {"now": cases.query_times[case_indices]}


class _TaskEvaluator:
    """Holds the test split and the fitted baselines, which all tasks share."""

    def __init__(self, models: Mapping[str, LoadedModel], dataset: Dataset, config: Config) -> None:
        assert config.events
        self.models = models
        self.dataset = dataset
        self.has_ranker = config.maint.ranker.enabled
        self.default_exclude = config.events.exclude
        self.events = HeldOutEvents(dataset.sample_rows(TEST), config.events.target)
        self.horizon_seconds = _estimate_horizon_seconds(dataset, config.events.target, config.maint.horizon_days)
        self.baselines = MaintBaselines(dataset, config.events, self.horizon_seconds)

    def evaluate_task(self, task: EvaluationTask) -> pd.DataFrame | None:
        """Return a row for each case of `task`, or `None` if the test split has none."""
        if task is BASKET_COMPLETION:
            return self._evaluate_basket_completion()
        cases = self._build_cases(task)
        if cases is None or not len(cases.user_ids):
            return None
        return self._evaluate_cases(task, cases)

    def _build_cases(self, task: EvaluationTask) -> EvaluationCases | None:
        if task is NEXT_ORDER:
            return self.events.build_next_order_cases()
        if task is DISCOVERY:
            return self.events.build_discovery_cases()
        plan = self.dataset.summary.plan
        if task is DAYS_AHEAD and plan.method == "time":
            return self.events.build_days_ahead_cases(plan.test_from, self.horizon_seconds)
        return None

    def _evaluate_cases(self, task: EvaluationTask, cases: EvaluationCases) -> pd.DataFrame:
        exclude = "seen" if task is DISCOVERY else ""  # "" selects the model's default
        signatures = inference.select_signatures(self.models, self.has_ranker, task is DISCOVERY)
        responses = {
            name: inference.predict_recommendations(
                model, "maint", signature, iterate_requests(self.events, cases), exclude=exclude
            )
            for name, (model, signature) in signatures.items()
        }
        recommendations = {name: response["items"] for name, response in responses.items()}
        recommendations |= self.baselines.recommend(self.events, cases, exclude or self.default_exclude)

        columns: dict[str, Any] = {c.USER: cases.user_ids, TASK_COLUMN: task.name}
        columns |= self._compute_slice_columns(cases)
        columns[gate.GATED_COLUMN] = self._is_gated(task)
        # Discovery cases are selected by their relevant items, so they would bias the calibration.
        if task is not DISCOVERY:
            columns[calibration.SCORES_COLUMN] = responses[gate.MODEL]["scores"]
            columns[calibration.PURCHASED_COLUMN] = [
                [item in order_items for item in recommended_items]
                for recommended_items, order_items in zip(
                    recommendations[gate.MODEL], cases.next_order_items, strict=True
                )
            ]
        return pd.DataFrame(columns | self._compute_metric_columns(recommendations, cases.relevant_items))

    def _evaluate_basket_completion(self) -> pd.DataFrame | None:
        """Query with one item of each held-out basket. The basket's other items are relevant."""
        baskets = self.events.build_baskets()
        if not len(baskets):
            return None
        query_items = baskets[c.ITEM].str[0].to_numpy()
        relevant_items = baskets[c.ITEM].str[1:].tolist()
        batch_count = math.ceil(len(baskets) / BASKET_BATCH_SIZE)
        requests = [
            (indices, {"item": query_items[indices], "given": query_items[indices, None]})
            for indices in np.array_split(np.arange(len(baskets)), batch_count)
        ]

        signatures = {
            name: (model, "together") for name, model in self.models.items() if "together" in model.signatures
        }
        signatures["similar"] = (self.models[gate.MODEL], "similar_filtered")
        recommendations = {
            name: inference.predict_recommendations(model, "maint", signature, requests)["items"]
            for name, (model, signature) in signatures.items()
        }
        recommendations["co-purchase counts"] = self.baselines.recommend_co_purchases(query_items)
        metric_columns = self._compute_metric_columns(recommendations, relevant_items)
        return pd.DataFrame({c.USER: baskets[c.USER], TASK_COLUMN: BASKET_COMPLETION.name, **metric_columns})

    def _is_gated(self, task: EvaluationTask) -> bool:
        log_seconds = self.dataset.summary.last - self.dataset.summary.first
        return task is not DAYS_AHEAD or log_seconds >= MIN_GATED_HORIZON_COUNT * self.horizon_seconds

    def _compute_metric_columns(
        self, recommendations: Mapping[str, list[list[str]]], relevant_items: list[list[str]]
    ) -> dict[str, Any]:
        return ranking_metrics.compute_metric_columns(
            recommendations, relevant_items, self.dataset.head_items, len(self.dataset.catalogue)
        )

    def _compute_slice_columns(self, cases: EvaluationCases) -> dict[str, np.ndarray]:
        """Label each case by the length of its history, and by its first relevant item."""
        first_items = [items[0] for items in cases.relevant_items]
        is_head_item = [item in self.dataset.head_items for item in first_items]
        is_in_history = [
            item in self.events.items[start:end]
            for item, start, end in zip(first_items, cases.history_starts, cases.history_ends, strict=True)
        ]
        history_lengths = cases.history_ends - cases.history_starts
        return {
            "slice/item": np.where(is_head_item, "head", "tail"),
            "slice/history": np.where(history_lengths < MIN_LONG_HISTORY_LENGTH, "short", "long"),
            "slice/target": np.where(is_in_history, "repeat", "new"),
        }


def _estimate_horizon_seconds(dataset: Dataset, target_behavior: str, horizon_days: float | None) -> float:
    """Estimate the horizon from the first training partition."""
    rows = next(dataset.iterate_rows(TRAIN))
    is_purchase = rows[c.BEHAVIOR].to_numpy() == target_behavior
    user_indices = records.compute_user_indices(rows)
    return estimate_horizon_seconds(user_indices, rows[c.TIMESTAMP].to_numpy(), is_purchase, horizon_days)
