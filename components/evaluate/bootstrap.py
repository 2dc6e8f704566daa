"""Aggregation of per-target results by user, and bootstrap resampling of users."""

from typing import Any

import numpy as np
import pandas as pd

from facetrec.components.evaluate.result_columns import get_averaged_columns
from facetrec.components.evaluate.tasks import EvaluationTask, Metric
from facetrec.schema import columns as c

RESAMPLE_COUNT = 1000
_MAX_DRAWS_IN_MEMORY = 1 << 20  # sampled user indices


def aggregate_by_user(results: pd.DataFrame, task: EvaluationTask) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return each user's mean and weight in each `MODEL/METRIC` column except coverage.

    Both frames are [user_count, column_count]. The weight is the user's number of targets, or at most 1 if
    `task.per_user`. Where the model made no prediction for the user, the mean and the weight are 0.
    """
    groups = results.groupby(c.USER)[get_averaged_columns(results)]
    target_counts = groups.count()
    weights = target_counts.clip(upper=1) if task.per_user else target_counts
    return groups.mean().fillna(0), weights


def resample_means(means: pd.DataFrame, weights: pd.DataFrame) -> pd.DataFrame:
    """Return each column's weighted mean in bootstrap samples of the users, as [RESAMPLE_COUNT, column_count].

    A row uses the same sample in every column, so differences between columns are paired. The mean is NaN where the
    sample's total weight is 0. The seed is fixed.
    """
    generator = np.random.default_rng(0)
    user_count = len(means)
    summands = np.hstack([(means * weights).to_numpy(float), weights.to_numpy(float)])
    chunk_count = min(RESAMPLE_COUNT, 1 + RESAMPLE_COUNT * user_count // _MAX_DRAWS_IN_MEMORY)

    chunk_sums = []
    for chunk in np.array_split(np.arange(RESAMPLE_COUNT), chunk_count):
        samples = generator.integers(user_count, size=(len(chunk), user_count))
        draw_counts = [np.bincount(sample, minlength=user_count) for sample in samples]
        chunk_sums.append(np.array(draw_counts, float) @ summands)

    weighted_sums, total_weights = np.hsplit(np.vstack(chunk_sums), 2)
    sample_means = np.full_like(weighted_sums, np.nan)
    np.divide(weighted_sums, total_weights, out=sample_means, where=total_weights > 0)
    return pd.DataFrame(sample_means, columns=means.columns)


def to_metric_value(mean: Any, metric: Metric) -> Any:
    """Convert a mean over targets, or an array or frame of such means, to the value that `metric` reports."""
    return np.sqrt(mean) if metric.is_root_mean else mean
