"""Choosing how the rows are split, and assigning each row to the training, validation or test split."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from facetrec.components.ingest import records
from facetrec.components.ingest.feedback import Feedback
from facetrec.config.model import SplitSettings
from facetrec.errors import InputError
from facetrec.reader.beam.read_by_user import hash_strings
from facetrec.reader.tables.log_end import compute_window_start
from facetrec.schema import columns as c
from facetrec.store.results import SplitPlan

# In a split by time, an outlier that is later than the end of the log gets index 3, and is in none of these.
TRAIN_INDEX = 0
VALIDATION_INDEX = 1
TEST_INDEX = 2

MIN_RELIABLE_USER_COUNT = 50  # in each held-out split, for the gate's result to be reliable
MIN_USER_COUNT = 3  # in each split; with fewer, the run fails
SAMPLE_SIZE = 200_000
HOLDOUT_SCALE_FACTORS = (1, 1.5, 2)  # tried in order, until the held-out splits have enough users

_SAMPLE_KEY = "sample_key"


class TimeCutoffs(NamedTuple):
    """The first timestamps of the validation split and the test split."""

    validation_from: int
    test_from: int


def sample_targets(targets: pa.Table) -> pd.DataFrame:
    """Return the user hashes and timestamps of at most SAMPLE_SIZE `targets`.

    The sample is the rows with the smallest hashes, so the result of `merge_samples` does not depend on partitioning.
    """
    timestamps = targets[c.TIMESTAMP].to_numpy()
    sample_keys = pd.util.hash_array(_hash_pairs(targets) + timestamps.astype(np.uint64))
    sample = pd.DataFrame({_SAMPLE_KEY: sample_keys, c.USER: hash_strings(targets[c.USER]), c.TIMESTAMP: timestamps})
    return merge_samples([sample])


def merge_samples(samples: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(samples, ignore_index=True).nsmallest(SAMPLE_SIZE, _SAMPLE_KEY)


def plan_split(
    targets: pd.DataFrame,
    settings: SplitSettings,
    feedback: Feedback,
    log_end: int,
    window_days: float | None,
    live_end: int,
) -> SplitPlan:
    """Choose the split method and its cutoffs from a sample of the targets.

    `log_end` is the end of the log, and `live_end` the end of the live model's data or 0, both in epoch seconds.
    """
    timestamps = targets[c.TIMESTAMP]
    has_timestamps = ((timestamps != c.MISSING_TIMESTAMP) & (timestamps <= log_end)).any()
    since = compute_window_start(timestamps.to_numpy(), log_end, window_days)
    targets = targets[timestamps.between(since or c.MISSING_TIMESTAMP, log_end)]

    def plan_time_split(cutoffs: TimeCutoffs, is_fresh: bool = False, note: str = "") -> SplitPlan:
        return SplitPlan(
            method="time",
            since=since,
            until=log_end,
            validation_from=cutoffs.validation_from,
            test_from=cutoffs.test_from,
            fresh=is_fresh,
            note=note,
        )

    method = feedback.fallback_split_method if settings.method in ("auto", "time") else settings.method
    if settings.method in ("auto", "time"):
        cutoffs = _find_fresh_cutoffs(targets, settings, live_end) if live_end else None
        if cutoffs:
            return plan_time_split(cutoffs, is_fresh=True)
        cutoffs = _find_cutoffs(targets, settings, MIN_RELIABLE_USER_COUNT)
        if cutoffs:
            return plan_time_split(cutoffs)
        if settings.method == "auto" and _estimate_min_user_count(targets, settings, method) >= MIN_RELIABLE_USER_COUNT:
            note = f"Too few users have late {feedback.target_noun} for a split by time." if has_timestamps else ""
            return SplitPlan(method=method, since=since, until=log_end, note=note)
        cutoffs = _find_cutoffs(targets, settings, MIN_USER_COUNT)
        if cutoffs:
            note = f"Fewer than {MIN_RELIABLE_USER_COUNT} users are in one of the splits, so the metrics are imprecise."
            return plan_time_split(cutoffs, note=note)
    if settings.method != "time" and _estimate_min_user_count(targets, settings, method) >= MIN_USER_COUNT:
        return SplitPlan(method=method, since=since, until=log_end)
    raise InputError(
        f"Too little data: found {len(targets)} {feedback.target_noun} by {targets[c.USER].nunique()} users. The "
        f"training, validation and test splits each need {feedback.target_noun} of at least {MIN_USER_COUNT} users "
        f"(about {10 * MIN_USER_COUNT} users in total, at different times)."
    )


def assign_splits(
    rows: pa.Table, is_target: np.ndarray, plan: SplitPlan, settings: SplitSettings, seed: int
) -> np.ndarray:
    """Return the split index of each of `rows`, which are sorted by user.

    With the methods "time" and "leave-one-out", rows with the same user and timestamp are in the same split.
    """
    timestamps = rows[c.TIMESTAMP].to_numpy()
    if plan.method == "time":
        return np.digitize(timestamps, [plan.validation_from, plan.test_from, plan.until + 1])
    if plan.method == "leave-one-out":
        user_starts = records.find_user_starts(rows)
        test_times = _find_latest_times(timestamps, is_target, user_starts)
        validation_times = _find_latest_times(timestamps, is_target & (timestamps < test_times), user_starts)
        conditions = [timestamps >= test_times, timestamps >= validation_times]
        return np.select(conditions, [TEST_INDEX, VALIDATION_INDEX], TRAIN_INDEX)
    salt = 1 + seed if plan.method == "random" else 0
    uniform_values = pd.util.hash_array(_hash_pairs(rows, salt)) / 2.0**64
    return np.digitize(uniform_values, [1 - settings.validation - settings.test, 1 - settings.test])


def find_leaking_rows(rows: pa.Table, is_target: np.ndarray, split_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that have the user and the item of a held-out target, other than those targets."""
    is_held_out_target = is_target & np.isin(split_indices, (VALIDATION_INDEX, TEST_INDEX))
    pair_hashes = _hash_pairs(rows)
    return np.isin(pair_hashes, pair_hashes[is_held_out_target]) & ~is_held_out_target


def _hash_pairs(rows: pa.Table, salt: int = 0) -> np.ndarray:
    """Return a uint64 hash of each row's user and item."""
    return hash_strings(rows[c.USER], salt) * np.uint64(31) + hash_strings(rows[c.ITEM], salt)


def _find_latest_times(timestamps: np.ndarray, mask: np.ndarray, user_starts: np.ndarray) -> np.ndarray:
    """Return, for each row, its user's latest timestamp where `mask` is true, or infinity if there is none."""
    latest_times = np.maximum.reduceat(np.where(mask, timestamps, -np.inf), user_starts[:-1])
    return np.repeat(np.where(np.isinf(latest_times), np.inf, latest_times), np.diff(user_starts))


def _compute_cutoffs(
    targets: pd.DataFrame, validation_fraction: float, test_fraction: float, min_user_count: int
) -> TimeCutoffs | None:
    """Return the cutoffs that hold out the latest fractions of `targets`, or None if either has too few users."""
    timestamps = np.sort(targets[c.TIMESTAMP].to_numpy())
    if not len(timestamps):
        return None
    quantiles = (max(1 - validation_fraction - test_fraction, 0), max(1 - test_fraction, 0))
    cutoffs = TimeCutoffs(*(int(timestamps[int(len(timestamps) * quantile)]) for quantile in quantiles))
    split_indices = np.digitize(targets[c.TIMESTAMP], cutoffs)
    user_counts = [targets[c.USER][split_indices == index].nunique() for index in (VALIDATION_INDEX, TEST_INDEX)]
    return cutoffs if min(user_counts) >= min_user_count else None


def _find_cutoffs(targets: pd.DataFrame, settings: SplitSettings, min_user_count: int) -> TimeCutoffs | None:
    """Enlarge the held-out splits, up to twice their configured size, until every split has `min_user_count` users."""
    for factor in HOLDOUT_SCALE_FACTORS:
        cutoffs = _compute_cutoffs(targets, settings.validation * factor, settings.test * factor, min_user_count)
        if cutoffs and _count_training_users(targets, cutoffs) >= min_user_count:
            return cutoffs
    return None


def _find_fresh_cutoffs(targets: pd.DataFrame, settings: SplitSettings, live_end: int) -> TimeCutoffs | None:
    """Return cutoffs that hold out only targets later than `live_end`.

    If the default cutoffs are earlier, half of the later targets are held out, or all of them if half is too few.
    """
    default_cutoffs = _find_cutoffs(targets, settings, MIN_RELIABLE_USER_COUNT)
    if default_cutoffs and default_cutoffs.validation_from > live_end:
        return default_cutoffs
    fresh_targets = targets[targets[c.TIMESTAMP] > live_end]
    for fraction in (0.25, 0.5):
        cutoffs = _compute_cutoffs(fresh_targets, fraction, fraction, MIN_RELIABLE_USER_COUNT)
        if cutoffs:
            return cutoffs if _count_training_users(targets, cutoffs) >= MIN_RELIABLE_USER_COUNT else None
    return None


def _count_training_users(targets: pd.DataFrame, cutoffs: TimeCutoffs) -> int:
    return targets[c.USER][targets[c.TIMESTAMP] < cutoffs.validation_from].nunique()


def _estimate_min_user_count(targets: pd.DataFrame, settings: SplitSettings, method: str) -> float:
    """Return the expected number of users in the smallest split, for a method other than "time"."""
    if method == "leave-one-out":
        # The smallest is the training split, which needs a third distinct timestamp.
        return (targets.groupby(c.USER)[c.TIMESTAMP].nunique() >= 3).sum()
    target_counts = targets.groupby(c.USER).size()
    return min((1 - (1 - fraction) ** target_counts).sum() for fraction in (settings.validation, settings.test))
