"""Estimating when a log ends, ignoring outliers with late timestamps."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from facetrec.schema.columns import MISSING_TIMESTAMP, TIMESTAMP
from facetrec.schema.units import SECONDS_PER_DAY, SECONDS_PER_HOUR

_MAX_OUTLIER_FRACTION = 0.01  # of the log's rows
_MAX_OUTLIER_RATE_RATIO = 0.05  # the outliers' rows per second, relative to the log's typical rate
_MIN_GAP_SECONDS = SECONDS_PER_DAY // 4  # the least that is assumed for a shop's regular gap between rows
_GAP_WINDOW_SECONDS = 28 * SECONDS_PER_DAY  # the period before the end in which gaps are measured
_GAP_TOLERANCE = 1.5  # a tail is dropped if it lasts longer than this many regular gaps


class HourlyCounts(NamedTuple):
    """A histogram of a log's timestamps over its non-empty hours, ascending. `merge_hourly_counts` combines them."""

    last_timestamps: np.ndarray  # int64 [hour_count]: the latest timestamp within each hour
    row_counts: np.ndarray  # [hour_count]

    @classmethod
    def from_rows(cls, rows: pa.Table) -> Self:
        """Count the rows that have a timestamp."""
        timestamps = rows[TIMESTAMP].to_numpy()
        timestamps = timestamps[timestamps != MISSING_TIMESTAMP]
        return cls(*_group_by_hour(timestamps, np.ones(len(timestamps))))

    def compute_quantile(self, fraction: float) -> int:
        """Return the last timestamp of the hour that holds the `fraction` quantile, or 0 for an empty log."""
        cumulative_counts = np.cumsum(self.row_counts)
        if not len(cumulative_counts):
            return 0
        return int(self.last_timestamps[np.searchsorted(cumulative_counts, fraction * cumulative_counts[-1])])

    def estimate_end(self) -> int:
        """Return the last timestamp that is not an outlier, or 0 for an empty log.

        Outliers are a sparse tail of rows that lasts longer than the shop's regular gaps, such as nights or Sundays.
        """
        if not len(self.last_timestamps):
            return 0
        tail_start = self._find_sparse_tail_start()
        last_timestamp = self.last_timestamps[-1]
        is_outlier_tail = last_timestamp - tail_start > _GAP_TOLERANCE * self._measure_regular_gap(tail_start)
        return int(tail_start if is_outlier_tail else last_timestamp)

    def _find_sparse_tail_start(self) -> int:
        """Return the earliest timestamp such that every interval starting there is below the outlier rate."""
        timestamps = self.last_timestamps
        cumulative_counts = np.cumsum(self.row_counts)
        earliest_start = self.compute_quantile(1 - _MAX_OUTLIER_FRACTION)
        second_half_seconds = max(earliest_start - self.compute_quantile(0.5), SECONDS_PER_DAY)
        typical_rate = cumulative_counts[-1] / 2 / second_half_seconds
        # The rows in excess of the outlier rate peak at that timestamp.
        excess_counts = cumulative_counts - _MAX_OUTLIER_RATE_RATIO * typical_rate * (timestamps - earliest_start)
        return timestamps[np.argmax(np.where(timestamps >= earliest_start, excess_counts, -np.inf))]

    def _measure_regular_gap(self, end: int) -> int:
        """Return the second longest gap in seconds before `end`, so a weekly closing counts and one holiday doesn't."""
        is_in_window = (self.last_timestamps > end - _GAP_WINDOW_SECONDS) & (self.last_timestamps <= end)
        gaps = np.sort(np.concatenate([[0, 0], np.diff(self.last_timestamps[is_in_window])]))
        return max(gaps[-2], _MIN_GAP_SECONDS)


def merge_hourly_counts(histograms: Iterable[HourlyCounts]) -> HourlyCounts:
    """Combine the histograms of any number of partitions of a log."""
    histograms = [HourlyCounts(np.zeros(0, np.int64), np.zeros(0)), *histograms]
    timestamps = np.concatenate([histogram.last_timestamps for histogram in histograms])
    row_counts = np.concatenate([histogram.row_counts for histogram in histograms])
    return HourlyCounts(*_group_by_hour(timestamps, row_counts))


def compute_window_start(timestamps: np.ndarray, log_end: int, window_days: float | None) -> int | None:
    """Return the time `window_days` before the last of `timestamps` up to `log_end`, or None if either is missing."""
    valid_timestamps = timestamps[(timestamps != MISSING_TIMESTAMP) & (timestamps <= log_end)]
    if not window_days or not len(valid_timestamps):
        return None
    return int(valid_timestamps.max() - window_days * SECONDS_PER_DAY)


def _group_by_hour(timestamps: np.ndarray, row_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the maximum of `timestamps` and the sum of `row_counts` for each non-empty hour."""
    hours, hour_indices = np.unique(timestamps // SECONDS_PER_HOUR, return_inverse=True)
    last_timestamps = np.zeros(len(hours), np.int64)
    np.maximum.at(last_timestamps, hour_indices, timestamps)
    return last_timestamps, np.bincount(hour_indices, weights=row_counts, minlength=len(hours))
