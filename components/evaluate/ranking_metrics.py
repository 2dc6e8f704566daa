"""Accuracy and beyond-accuracy metrics of top-10 recommendations."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pandas as pd

from facetrec.components.evaluate.result_columns import CATALOGUE_SIZE, COVERAGE, format_metric_column
from facetrec.components.evaluate.tasks import Metric

K = 10
_NDCG = Metric("ndcg", f"NDCG@{K}")
_HIT_RATE = Metric("hr", f"HR@{K}")
_COVERAGE = Metric(COVERAGE, "Catalogue coverage", is_beyond_accuracy=True)
_HEAD_SHARE = Metric("popularity", "Share of head items", is_beyond_accuracy=True)
ACCURACY_METRICS = (_NDCG, _HIT_RATE)
BEYOND_ACCURACY_METRICS = (_COVERAGE, _HEAD_SHARE)

_DISCOUNTS = 1 / np.log2(np.arange(K) + 2)


def compute_ranking_metrics(recommended_items: Sequence[str], relevant_items: Collection[str]) -> dict[str, float]:
    """Return NDCG@10 and hit rate@10 for one ranked list, with binary relevance and at least one relevant item."""
    discounted_items = zip(recommended_items, _DISCOUNTS, strict=False)
    dcg = sum(discount for item, discount in discounted_items if item in relevant_items)
    ideal_dcg = _DISCOUNTS[: len(relevant_items)].sum()
    return {_NDCG.name: dcg / ideal_dcg, _HIT_RATE.name: float(dcg > 0)}


def compute_metric_columns(
    recommendations_by_model: Mapping[str, list[list[str]]],
    relevant_items: Sequence[Collection[str]],
    head_items: set[str],
    catalogue_size: int,
) -> dict[str, Any]:
    """Return the `MODEL/METRIC` result columns of every model, and the catalogue size that coverage is divided by.

    Each model's recommendations and `relevant_items` have one entry for each target.
    """
    columns: dict[str, Any] = {CATALOGUE_SIZE: catalogue_size}
    for model_name, recommendations in recommendations_by_model.items():
        values_by_metric = pd.DataFrame(map(compute_ranking_metrics, recommendations, relevant_items)).to_dict("list")
        values_by_metric[_HEAD_SHARE.name] = [_compute_head_share(items, head_items) for items in recommendations]
        values_by_metric[_COVERAGE.name] = _hash_recommendations(recommendations)
        for metric_name, values in values_by_metric.items():
            columns[format_metric_column(model_name, metric_name)] = values
    return columns


def _compute_head_share(recommended_items: Sequence[str], head_items: set[str]) -> float:
    return len(head_items.intersection(recommended_items)) / max(len(recommended_items), 1)


def _hash_recommendations(recommendations: Sequence[Sequence[str]]) -> list[bytes]:
    """Return each list as the bytes of its items' uint64 hashes."""
    hashes = pd.util.hash_array(np.array(list(chain.from_iterable(recommendations)), object))
    offsets = np.cumsum([0, *map(len, recommendations)])
    return [hashes[start:end].tobytes() for start, end in pairwise(offsets)]
