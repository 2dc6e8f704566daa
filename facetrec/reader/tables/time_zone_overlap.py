"""Detecting a period that a log holds twice, because it was exported again in another time zone."""

from collections import Counter
from collections.abc import Mapping
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd

from facetrec.schema.units import SECONDS_PER_DAY

# Time zones differ by multiples of 15 minutes. Larger offsets would include events that recur daily.
_OFFSET_STEP_SECONDS = 900
_MAX_OFFSET_SECONDS = 14 * 3600
# On a day that was exported twice, half of the rows are copies. By chance, even hourly timestamps give under 15%.
_MIN_DAILY_COPY_FRACTION = 0.3
_MIN_DAILY_COPY_COUNT = 5
MIN_COPY_COUNT = 30

_ALL_ROWS = 0  # in place of an offset, in the key that counts all rows of a day

# Row counts by (days since the epoch, offset in seconds).
CopyCounts = Mapping[tuple[int, int], int]


class TimeZoneOverlap(NamedTuple):
    """Rows that repeat another row's user, item and behaviour exactly `offset_seconds` later."""

    offset_seconds: int
    copy_count: int
    first_day: int  # days since the epoch
    last_day: int

    def describe(self) -> str:
        first_date, last_date = (date(1970, 1, 1) + timedelta(days=day) for day in (self.first_day, self.last_day))
        return (
            f"{self.copy_count:,} rows from {first_date} to {last_date} repeat another row exactly "
            f"{self.offset_seconds / 3600:g} h later, so that period was probably exported again in another time zone. "
            "Remove one copy, or export times with their UTC offset."
        )


def count_shifted_copies(pair_keys: np.ndarray, behavior_indices: np.ndarray, timestamps: np.ndarray) -> Counter:
    """Return additive CopyCounts for the deduplicated rows of whole users, which are sorted by user and time.

    `pair_keys` identifies each row's user and item. All three arguments are non-negative integers [row_count].
    """
    pair_indices, _ = pd.factorize(pair_keys)
    event_keys = pair_indices * (int(behavior_indices.max(initial=0)) + 1) + behavior_indices
    # Rows that may be copies of each other become neighbours, still in time order.
    group_keys = event_keys * _OFFSET_STEP_SECONDS + timestamps % _OFFSET_STEP_SECONDS
    sort_order = np.argsort(group_keys, kind="stable")
    sorted_timestamps = timestamps[sort_order]
    offsets = np.diff(sorted_timestamps)
    is_repeat = (np.diff(group_keys[sort_order]) == 0) & (offsets > 0) & (offsets <= _MAX_OFFSET_SECONDS)
    # A longer series of repeats is a periodic event.
    is_copy = is_repeat & ~np.r_[False, is_repeat][:-1] & ~np.r_[is_repeat, False][1:]

    copy_days = sorted_timestamps[1:][is_copy] // SECONDS_PER_DAY
    counts = Counter(zip(copy_days.tolist(), offsets[is_copy].tolist(), strict=True))
    for day, row_count in pd.Series(timestamps // SECONDS_PER_DAY).value_counts().items():
        counts[int(day), _ALL_ROWS] = int(row_count)
    return counts


def find_overlaps(counts: CopyCounts) -> list[TimeZoneOverlap]:
    """Return one overlap for each offset that has many copies."""
    days_by_offset: dict[int, list[int]] = {}
    for (day, offset), copy_count in sorted(counts.items()):
        min_copy_count = max(_MIN_DAILY_COPY_COUNT, _MIN_DAILY_COPY_FRACTION * counts[day, _ALL_ROWS])
        if offset != _ALL_ROWS and copy_count >= min_copy_count:
            days_by_offset.setdefault(offset, []).append(day)
    overlaps = [
        TimeZoneOverlap(offset, sum(counts[day, offset] for day in days), days[0], days[-1])
        for offset, days in days_by_offset.items()
    ]
    return [overlap for overlap in overlaps if overlap.copy_count >= MIN_COPY_COUNT]
