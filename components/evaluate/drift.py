"""Detection of data drift against the live model's training data, and of drift that indicates corrupt data.

Two kinds of row counts are compared: by feedback type (a behaviour or a rating), and by row pattern (such as "names
an item that was seen before"; see `ingest.drift_statistics`).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tensorflow_metadata.proto.v0 import anomalies_pb2
from upath import UPath

from facetrec.components.ingest.drift_statistics import KNOWN_USER, RETURN_TO_ITEM, TRAINED_ITEM
from facetrec.reader.tables.time_zone_overlap import MIN_COPY_COUNT, TimeZoneOverlap
from facetrec.schema import columns as c
from facetrec.store.results import DataSummary, WindowStatistics

# In a window with fewer rows or users, a change may be sampling noise.
MIN_WINDOW_ROW_COUNT = 200
MIN_WINDOW_USER_COUNT = 20
# The absence of a feedback type or a pattern is significant only if at least this many rows are expected.
MIN_EXPECTED_ROW_COUNT = 30
MIN_PATTERN_SHARE = 0.02  # patterns that are rarer in the reference are not monitored
MAX_FEEDBACK_SHARE_CHANGE = 0.15  # a larger absolute change in a feedback type's share is reported
# Ratios of a share to its reference share.
MISSING_RATIO = 0.1  # below this, a feedback type or a pattern counts as missing
PATTERN_WARNING_RATIO = 0.75
PATTERN_BLOCKING_RATIO = 0.55

_BLOCKING_SCHEMA_ANOMALIES = {
    anomalies_pb2.AnomalyInfo.UNEXPECTED_DATA_TYPE,
    anomalies_pb2.AnomalyInfo.SCHEMA_MISSING_COLUMN,
    anomalies_pb2.AnomalyInfo.SCHEMA_NEW_COLUMN,
    anomalies_pb2.AnomalyInfo.FLOAT_TYPE_HAS_NAN,
}


class Anomaly(NamedTuple):
    message: str
    is_blocking: bool  # it refuses the candidate, unless `stop_on_drift` is false


def read_schema_anomalies(anomalies_directory: UPath) -> list[Anomaly]:
    """Return the anomalies that ExampleValidator found in the test split.

    New ids and new text values are omitted, because every growing log has them.
    """
    anomalies = []
    for file in anomalies_directory.glob("Split-*/SchemaDiff.pb"):
        for column, anomaly_info in anomalies_pb2.Anomalies.FromString(file.read_bytes()).anomaly_info.items():
            for reason in anomaly_info.reason:
                is_blocking = reason.type in _BLOCKING_SCHEMA_ANOMALIES
                if is_blocking or column == c.BEHAVIOR:
                    anomalies.append(Anomaly(f"Held-out {column}: {reason.description.strip()}", is_blocking))
    return anomalies


def detect_drift(current_data: DataSummary, live_data: DataSummary | None) -> list[Anomaly]:
    """Return the anomalies of this run's data, given the summary of the data that the live model was trained on.

    The rows from the live model's time range are compared with `live_data`. Each later window is compared with the
    log's own earlier windows, up to the first window that has a blocking anomaly. Without a live model,
    `live_data` is None, and only periods that were exported twice are reported.
    """
    anomalies = _describe_time_zone_overlaps(current_data, live_data)
    if live_data is None:
        return anomalies
    live_statistics = WindowStatistics(
        kinds=live_data.kinds, habits=live_data.whole.habits | {TRAINED_ITEM: live_data.rows}
    )
    anomalies += _compare_window(current_data.old, [live_statistics], "earlier rows", "in the live model's data")

    # Windows are numbered from 1 after the end of the live model's data.
    reference_windows = [window for number, window in current_data.windows.items() if number <= 0]
    reference_windows = reference_windows or [WindowStatistics(kinds=live_data.kinds)]
    new_windows = [window for number, window in sorted(current_data.windows.items()) if number > 0]
    for window in new_windows:
        window_anomalies = _compare_window(window, reference_windows, "new rows", "usually")
        anomalies += window_anomalies
        if any(anomaly.is_blocking for anomaly in window_anomalies):
            break

    if current_data.rows < live_data.rows / 2:
        message = f"There are {current_data.rows:,} rows, against {live_data.rows:,} for the live model."
        anomalies.append(Anomaly(message, is_blocking=False))
    return anomalies


def _describe_time_zone_overlaps(current_data: DataSummary, live_data: DataSummary | None) -> list[Anomaly]:
    """Return an anomaly for each overlap. It blocks only if the live model is known to have had fewer of its copies."""
    live_overlaps = live_data.time_zone_overlaps if live_data else None
    live_copy_counts = {
        overlap.offset_seconds: overlap.copy_count for overlap in map(TimeZoneOverlap._make, live_overlaps or [])
    }
    anomalies = []
    for overlap in map(TimeZoneOverlap._make, current_data.time_zone_overlaps or []):
        new_copy_count = overlap.copy_count - live_copy_counts.get(overlap.offset_seconds, 0)
        anomalies.append(Anomaly(overlap.describe(), live_overlaps is not None and new_copy_count >= MIN_COPY_COUNT))
    return anomalies


def _compare_window(
    window: WindowStatistics, references: Sequence[WindowStatistics], window_label: str, reference_label: str
) -> list[Anomaly]:
    """Return the anomalies of `window`. The two labels name the window and the references in messages."""
    if not _is_large_enough(window):
        return []
    return [
        *_compare_feedback_shares(window, references, window_label, reference_label),
        *_compare_pattern_shares(window, references, window_label, reference_label),
    ]


def _compare_feedback_shares(
    window: WindowStatistics, references: Sequence[WindowStatistics], window_label: str, reference_label: str
) -> Iterator[Anomaly]:
    """Yield an anomaly for each feedback type that is new, has shifted or is missing. Only a missing one blocks."""
    row_count = window.row_count
    reference_row_count = sum(reference.row_count for reference in references)
    large_references = list(filter(_is_large_enough, references))
    for feedback in sorted(set(window.kinds).union(*(reference.kinds for reference in references))):
        share = window.kinds.get(feedback, 0) / row_count
        reference_share = sum(reference.kinds.get(feedback, 0) for reference in references) / reference_row_count
        # A feedback type that an earlier window also lacked, for example on a weekend, is not missing.
        window_shares = [reference.kinds.get(feedback, 0) / reference.row_count for reference in large_references]
        min_share = min([reference_share, *window_shares])
        is_missing = share < MISSING_RATIO * min_share and min_share * row_count >= MIN_EXPECTED_ROW_COUNT
        has_shifted = abs(share - reference_share) > MAX_FEEDBACK_SHARE_CHANGE
        is_new = reference_share == 0
        if is_missing or has_shifted or is_new:
            observation = f"{feedback!r} is {share:.1%} of {row_count:,} {window_label}"
            yield Anomaly(f"{observation}, and {reference_share:.1%} {reference_label}.", is_blocking=is_missing)


def _compare_pattern_shares(
    window: WindowStatistics, references: Sequence[WindowStatistics], window_label: str, reference_label: str
) -> Iterator[Anomaly]:
    """Yield an anomaly for each row pattern whose share is well below that of every reference window."""
    large_references = list(filter(_is_large_enough, references))
    for pattern in sorted({pattern for reference in references for pattern in reference.habits}):
        count = window.habits.get(pattern, 0)
        row_count = _count_eligible_rows(window, pattern)
        share = count / row_count
        reference_counts = [reference.habits.get(pattern, 0) for reference in references]
        reference_row_count = sum(_count_eligible_rows(reference, pattern) for reference in references)
        reference_share = sum(reference_counts) / reference_row_count
        window_shares = [
            reference.habits.get(pattern, 0) / _count_eligible_rows(reference, pattern)
            for reference in large_references
        ]
        min_share = min([reference_share, *window_shares])
        is_monitored = reference_share >= MIN_PATTERN_SHARE and reference_share * row_count >= MIN_EXPECTED_ROW_COUNT
        if not is_monitored or share >= PATTERN_WARNING_RATIO * min_share:
            continue

        has_low_share = share < PATTERN_BLOCKING_RATIO * reference_share
        # A product launch lowers a share by adding rows, so the count must be low too, unless the pattern is missing.
        has_low_count = count < PATTERN_BLOCKING_RATIO * np.median(reference_counts)
        is_missing = share < MISSING_RATIO * reference_share
        # Traffic from new users is valid data, so a low share of known users never blocks.
        is_blocking = bool(has_low_share and (has_low_count or is_missing) and pattern != KNOWN_USER)
        observation = f"{share:.0%} of {row_count:,} {window_label} {pattern}"
        yield Anomaly(f"{observation}, and {reference_share:.0%} {reference_label}.", is_blocking)


def _count_eligible_rows(window: WindowStatistics, pattern: str) -> int:
    """Return the number of rows that could match `pattern`, and at least 1. Only a known user can return to an item."""
    row_count = window.habits.get(KNOWN_USER, 0) if pattern == RETURN_TO_ITEM else window.row_count
    return max(row_count, 1)


def _is_large_enough(window: WindowStatistics) -> bool:
    return window.row_count >= MIN_WINDOW_ROW_COUNT and window.users >= MIN_WINDOW_USER_COUNT
