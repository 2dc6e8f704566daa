"""Statistics of a log by time window, with which the Evaluator compares new rows against earlier ones."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from facetrec.components.ingest import records
from facetrec.reader.tables import time_zone_overlap
from facetrec.schema import columns as c
from facetrec.store.results import WindowStatistics

# The properties of a row that are counted. Each value is a stored key, and completes the message "40% of rows ...".
KNOWN_ITEM = "name an item that was seen before"
KNOWN_USER = "name a user who was seen before"
RETURN_TO_ITEM = "bring a user back to an item of their earlier days"
REPEATED_ITEM = "repeat an item of the same user"
WITHIN_SESSION = "closely follow another of the same user"
TRAINED_ITEM = "name an item that the live model has seen"

MAX_SESSION_GAP_SECONDS = 1800
MAX_REFERENCE_WINDOW_COUNT = 7  # before the end of the live model's data
MAX_NEW_WINDOW_COUNT = 30  # after it; the last window takes all later rows

# The periods that are not numbered windows.
WHOLE_LOG = "whole"
BEFORE_LIVE_END = "old"

Period = str | int

# The keys of the counters are (_TOPIC, (period, (field, name))), so that they can be added to ExampleGen's others.
_TOPIC = "drift"
_FEEDBACK_TYPES = "feedback_types"
_PROPERTIES = "properties"
_USERS = "users"
_COPIES_TOPIC = "shifted copies"  # its keys are (_COPIES_TOPIC, a key of `time_zone_overlap.CopyCounts`)


class TimeWindows(NamedTuple):
    """Windows of equal length. Window n ends at `live_end + n * length`, inclusive; times are in epoch seconds."""

    live_end: int
    length: int
    first_index: int  # of the earliest window that has enough of the log before it

    @classmethod
    def from_span(cls, start: int, live_end: int, end: int) -> Self:
        """Return windows as long as the span of the new rows, or shorter if the earlier log holds too few such."""
        length = max(min(end - live_end, int((live_end - start) / 2.5)), 1)
        first_index = int(np.ceil((start - live_end) / length + 1.5))
        return cls(live_end, length, max(first_index, 1 - MAX_REFERENCE_WINDOW_COUNT))

    def compute_indices(self, timestamps: np.ndarray) -> np.ndarray:
        return np.minimum(-((self.live_end - timestamps) // self.length), MAX_NEW_WINDOW_COUNT)


def find_item_first_times(rows: pa.Table) -> pd.Series:
    """Return the earliest timestamp of each item, indexed by item id."""
    return pd.Series(rows[c.TIMESTAMP].to_numpy()).groupby(rows[c.ITEM].to_numpy()).min()


def merge_item_first_times(first_times: Iterable[pd.Series]) -> pd.Series:
    return pd.concat([pd.Series(dtype="int64"), *first_times]).groupby(level=0).min()


def count_statistics(
    rows: pa.Table,
    type_column: str,
    windows: TimeWindows | None,
    item_first_times: pd.Series,
    trained_items: Collection[str],
) -> Counter:
    """Return additive counters for `build_window_statistics`. `rows` holds whole users, sorted by user and time.

    `type_column` is the behaviour or the rating. `windows` is None if no model is live, and `trained_items` are the
    items that the live model was trained on.
    """
    timestamps = rows[c.TIMESTAMP].to_numpy()
    user_indices = records.compute_user_indices(rows)
    item_indices, item_ids = pd.factorize(rows[c.ITEM].to_numpy())
    feedback_types = pd.Categorical(rows[type_column].cast(pa.string()).to_numpy())
    pair_keys = user_indices * len(item_ids) + item_indices
    pair_first_times = pd.Series(timestamps).groupby(pair_keys).transform("min").to_numpy()
    is_same_user = np.diff(user_indices, prepend=-1) == 0
    is_short_gap = np.diff(timestamps, prepend=0) <= MAX_SESSION_GAP_SECONDS
    is_within_session = is_same_user & is_short_gap & (timestamps != c.MISSING_TIMESTAMP)
    copy_counts = time_zone_overlap.count_shifted_copies(pair_keys, feedback_types.codes, timestamps)
    counters: Counter = Counter({(_COPIES_TOPIC, key): count for key, count in copy_counts.items()})

    def count_period(period: Period, row_mask: np.ndarray, properties: dict[str, np.ndarray]) -> None:
        for name, count in feedback_types[row_mask].value_counts().items():
            counters[_TOPIC, (period, (_FEEDBACK_TYPES, name))] = int(count)
        for name, has_property in properties.items():
            counters[_TOPIC, (period, (_PROPERTIES, name))] = np.count_nonzero(has_property[row_mask])
        counters[_TOPIC, (period, (_USERS, ""))] = len(np.unique(user_indices[row_mask]))

    log_properties = {WITHIN_SESSION: is_within_session, REPEATED_ITEM: pair_first_times < timestamps}
    count_period(WHOLE_LOG, np.ones(len(rows), bool), log_properties)
    if windows is None:
        return counters

    is_trained_item = pd.Index(item_ids).isin(trained_items)[item_indices]
    count_period(BEFORE_LIVE_END, timestamps <= windows.live_end, log_properties | {TRAINED_ITEM: is_trained_item})
    if not windows.live_end:  # the live model's data has no timestamps
        return counters

    window_indices = windows.compute_indices(timestamps)
    first_times = {
        KNOWN_ITEM: item_first_times.reindex(item_ids).to_numpy()[item_indices],
        KNOWN_USER: timestamps[records.find_user_starts(rows)[user_indices]],
        RETURN_TO_ITEM: pair_first_times,
    }
    window_properties = {name: windows.compute_indices(times) < window_indices for name, times in first_times.items()}
    window_properties[WITHIN_SESSION] = is_within_session
    for window_index in np.unique(window_indices[window_indices >= min(windows.first_index, 1)]):
        count_period(int(window_index), window_indices == window_index, window_properties)
    return counters


def build_window_statistics(counters: Counter) -> dict[Period, WindowStatistics]:
    """Return the statistics of each period from the sum of the results of `count_statistics`."""
    entries = [(key, count) for (topic, key), count in counters.items() if topic == _TOPIC]
    statistics: dict[Period, WindowStatistics] = {}
    for (period, (field, name)), count in sorted(entries, key=str):
        period_statistics = statistics.setdefault(period, WindowStatistics())
        if field == _FEEDBACK_TYPES:
            period_statistics.kinds[name] = count
        elif field == _PROPERTIES:
            period_statistics.habits[name] = count
        else:
            period_statistics.users = count
    return statistics


def find_time_zone_overlaps(counters: Counter) -> list[time_zone_overlap.TimeZoneOverlap]:
    """Return the periods that the log holds twice, from the sum of the results of `count_statistics`."""
    copy_counts = {key: count for (topic, key), count in counters.items() if topic == _COPIES_TOPIC}
    return time_zone_overlap.find_overlaps(copy_counts)
