"""Evaluation of MAMF and its baselines on the test ratings, and the examples for the report."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from facetrec.components.evaluate import inference, ranking_metrics
from facetrec.components.evaluate.baselines import Baselines
from facetrec.components.evaluate.tasks import EvaluationTask, Metric
from facetrec.components.ingest.dataset import TEST, TRAIN, Dataset
from facetrec.components.mamf.baselines import BiasBaseline
from facetrec.components.mamf.ratings import get_held_out_mask, get_target_mask
from facetrec.config.config import Config
from facetrec.models.mamf.scale import RatingScale
from facetrec.schema import columns as c
from facetrec.schema import padding
from facetrec.serving.client import reasons
from facetrec.serving.saved_model.loader import LoadedModel

BATCH_SIZE = 64
MIN_LONG_HISTORY_LENGTH = 5  # rated items; a user with fewer is in the slice "short"
NEIGHBOUR_CANDIDATE_COUNT = 20 * ranking_metrics.K  # that the item neighbours baseline ranks before exclusions

REPORT_USER_COUNT = 3
REPORT_PREFERRED_HISTORY_LENGTH = 8
REPORT_MAX_HISTORY_LENGTH = 20
REPORT_RECOMMENDATION_COUNT = 5

HISTORY_SLICE = "slice/history"
ITEM_SLICE = "slice/item"

_ERROR_METRICS = (
    Metric("rmse", "RMSE", higher_is_better=False, is_root_mean=True),
    Metric("mae", "MAE", higher_is_better=False),
)
_RANKING_METRICS = ranking_metrics.ACCURACY_METRICS + ranking_metrics.BEYOND_ACCURACY_METRICS
WITHOUT_REVIEW = EvaluationTask(
    "without_review", "Rating without the review", _ERROR_METRICS, gated=True, per_user=False
)
WITH_REVIEW = EvaluationTask("with_review", "Rating with the review", _ERROR_METRICS, per_user=False)
TOP_K = EvaluationTask("top", "Top-K of high ratings", _RANKING_METRICS, gated=True)
TASKS = (WITHOUT_REVIEW, WITH_REVIEW, TOP_K)

progress_logger = logging.getLogger("facetrec.progress")


def evaluate_models(models: Mapping[str, LoadedModel], dataset: Dataset, config: Config) -> pd.DataFrame:
    """Return the metrics of `models` and the baselines for each target and task, as `Plugin` describes."""
    assert config.reviews
    baseline = BiasBaseline(dataset.iterate_rows(TRAIN), config.reviews.scale)
    table = dataset.sample_rows(TEST)
    rows = table.to_pandas()
    is_held_out = get_held_out_mask(table)
    is_target = get_target_mask(table)
    duplicate_count = (is_held_out & ~is_target).sum()
    progress_logger.info("%d targets; %d duplicate reviews skipped", is_target.sum(), duplicate_count)

    history_items = rows[~is_held_out].groupby(c.USER)[c.ITEM].agg(set)
    history_lengths = rows[c.USER].map(history_items.map(len)).fillna(0)
    rows[HISTORY_SLICE] = np.where(history_lengths < MIN_LONG_HISTORY_LENGTH, "short", "long")
    rows[ITEM_SLICE] = np.where(rows[c.ITEM].isin(dataset.head_items), "head", "tail")

    targets = rows[is_target]
    high_targets = targets[baseline.scale.is_high(targets[c.RATING].to_numpy())]
    results = [
        _evaluate_ratings(WITHOUT_REVIEW, models, baseline, targets.assign(**{c.REVIEW: ""})),
        _evaluate_ratings(WITH_REVIEW, models, baseline, targets[targets[c.REVIEW] != ""]),
        _evaluate_top_k(models, dataset, config, high_targets, history_items, baseline.scale),
    ]
    return pd.concat([result for result in results if len(result)], ignore_index=True)


def build_report_examples(model: LoadedModel, dataset: Dataset, config: Config) -> list[dict]:
    """Return a few test users' histories, recommendations and attention weights, as JSON values."""
    table = next(dataset.iterate_rows(TEST))
    rows = table.to_pandas()
    is_history = ~get_held_out_mask(table)
    history_lengths = pd.Series(is_history).groupby(rows[c.USER]).sum()
    users = (history_lengths - REPORT_PREFERRED_HISTORY_LENGTH).abs().nsmallest(REPORT_USER_COUNT).index
    examples = []
    for user in users:
        history = rows[is_history & (rows[c.USER] == user)].tail(REPORT_MAX_HISTORY_LENGTH)
        example = _build_report_example(model, user, history, dataset.titles)
        if example is not None:
            examples.append(example)
    return examples


def _build_report_example(model: LoadedModel, user: str, history: pd.DataFrame, titles: dict[str, str]) -> dict | None:
    """Return None if the model recommends nothing to `user`."""
    batches = [(np.zeros(1, int), {"user": padding.build_input_array("user", [user])})]
    outputs = inference.predict_recommendations(model, "mamf", "recommend_at", batches, k=REPORT_RECOMMENDATION_COUNT)
    response = {name: values[0] for name, values in outputs.items()}
    items = list(response["items"])
    if not items:
        return None
    explanation = _call_signature(model, "explain", user=[user] * len(items), item=items, review=[""] * len(items))
    return {
        "user": user,
        "history": [
            {"item": item, "title": titles.get(item, ""), "label": f"rated {rating:g}"}
            for item, rating in zip(history[c.ITEM], history[c.RATING], strict=True)
        ],
        "recommendations": reasons.describe_recommendations(response, titles),
        "heat": {
            "title": "Attention weights of each recommended item (rows) over the attributes (columns)",
            "rows": [f"{item}, {rating:.1f}" for item, rating in zip(items, explanation["prediction"], strict=True)],
            "columns": explanation["attributes"][0].tolist(),
            "values": explanation["weights"].tolist(),
        },
        "note": "Each item with its predicted rating. The attention weights sum to 1 for the item and 1 for the user.",
    }


def _call_signature(model: LoadedModel, signature: str, **inputs: Sequence) -> dict[str, np.ndarray]:
    outputs = model.call(signature, {name: padding.build_input_array(name, values) for name, values in inputs.items()})
    return {name: padding.decode_strings(values) for name, values in outputs.items()}


def _predict_ratings(model: LoadedModel, targets: pd.DataFrame) -> list[float]:
    inputs = targets[[c.USER, c.ITEM, c.REVIEW]]
    predictions: list[float] = []
    for start in range(0, len(inputs), BATCH_SIZE):
        batch = inputs.iloc[start : start + BATCH_SIZE].to_dict("list")
        predictions.extend(_call_signature(model, "rate", **batch)["prediction"])
    return predictions


def _evaluate_ratings(
    task: EvaluationTask, models: Mapping[str, LoadedModel], baseline: BiasBaseline, targets: pd.DataFrame
) -> pd.DataFrame:
    """Return a row for each target, with the squared and the absolute error of each model and baseline."""
    results = targets[[c.USER, HISTORY_SLICE, ITEM_SLICE]].assign(question=task.name)
    model_predictions = {model_name: _predict_ratings(model, targets) for model_name, model in models.items()}
    baseline_predictions = {"mean": baseline.mean, "bias": baseline.predict_ratings(targets)}
    for model_name, predictions in (model_predictions | baseline_predictions).items():
        errors = targets[c.RATING].to_numpy(float) - predictions
        results[f"{model_name}/rmse"] = errors**2
        results[f"{model_name}/mae"] = np.abs(errors)
    return results


def _evaluate_top_k(
    models: Mapping[str, LoadedModel],
    dataset: Dataset,
    config: Config,
    high_targets: pd.DataFrame,
    history_items: pd.Series,
    scale: RatingScale,
) -> pd.DataFrame:
    """Return a row of ranking metrics for each user in `high_targets`.

    Every model and baseline excludes the user's `history_items` and their variants, even those it was not trained on.
    """
    if not len(high_targets):
        return pd.DataFrame()
    queries = high_targets.groupby([c.USER, HISTORY_SLICE])[c.ITEM].agg(set).reset_index()
    users = queries[c.USER]
    columns = [c.USER, c.ITEM, c.TIMESTAMP, c.RATING]
    training_frames = [table.select(columns).to_pandas() for table in dataset.iterate_rows(TRAIN)]
    labelled_frames = (rows.assign(target=scale.is_high(rows[c.RATING].to_numpy())) for rows in training_frames)
    baselines = Baselines(labelled_frames, dataset.catalogue)
    excluded_items = [baselines.expand_to_variants(history_items.get(user, [])) for user in users]

    recommendations = _recommend_with_models(models, config, users, excluded_items)
    recommendations |= _recommend_with_baselines(baselines, training_frames, users, excluded_items)
    metric_columns = ranking_metrics.compute_metric_columns(
        recommendations, queries[c.ITEM], dataset.head_items, len(dataset.catalogue)
    )
    return queries[[c.USER, HISTORY_SLICE]].assign(question=TOP_K.name, **metric_columns)


def _recommend_with_models(
    models: Mapping[str, LoadedModel], config: Config, users: pd.Series, excluded_items: Sequence[Collection[str]]
) -> dict[str, list[list[str]]]:
    batches = []
    for indices in np.array_split(np.arange(len(users)), math.ceil(len(users) / BATCH_SIZE)):
        blocked = padding.build_input_array("blocked", [excluded_items[index] for index in indices])
        batches.append((indices, {"user": users.to_numpy()[indices], "blocked": blocked}))
    signatures = inference.select_signatures(models, config.mamf.ranker.enabled, True)
    return {
        model_name: inference.predict_recommendations(model, "mamf", signature, batches)["items"]
        for model_name, (model, signature) in signatures.items()
    }


def _recommend_with_baselines(
    baselines: Baselines,
    training_frames: Sequence[pd.DataFrame],
    users: pd.Series,
    excluded_items: Sequence[Collection[str]],
) -> dict[str, list[list[str]]]:
    # The models know a user only by the training rows, so the item neighbours baseline gets the same history.
    training_rows = pd.concat(rows[rows[c.USER].isin(users)] for rows in training_frames)
    training_items = training_rows.groupby(c.USER)[c.ITEM].agg(list)
    histories = [training_items.get(user, []) for user in users]
    rankings = {
        "popular": [baselines.popular_items] * len(users),
        "trending": [baselines.trending_items] * len(users),
        "item neighbours": baselines.rank_by_item_similarity(histories, NEIGHBOUR_CANDIDATE_COUNT),
    }
    return {
        baseline_name: [
            baselines.select_top_k(ranking, ranking_metrics.K, excluded)
            for ranking, excluded in zip(user_rankings, excluded_items, strict=True)
        ]
        for baseline_name, user_rankings in rankings.items()
    }
