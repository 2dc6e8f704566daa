"""Checking how well a catalogue covers the items of a log."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.errors import InputError
from facetrec.schema.columns import ITEM, TIMESTAMP

RECENT_ROW_FRACTION = 0.1
MIN_COMPLETE_COVERAGE = 0.9  # the fraction of the recent rows whose item a complete catalogue contains
MIN_SAMPLE_ROWS = 1_000_000  # a log of over twice as many rows is subsampled evenly
_PROBE_ROWS = 1000  # checked for a shared id before a whole table is


def select_recent_items(rows: pa.Table) -> pa.ChunkedArray:
    """Return the item of each of a log's most recent rows. Older rows include items that are no longer sold."""
    timestamps = rows[TIMESTAMP].to_numpy()
    return rows[ITEM].filter(timestamps >= np.quantile(timestamps, 1 - RECENT_ROW_FRACTION, method="lower"))


def is_complete(covered_count: int, row_count: int) -> bool:
    """Return whether a catalogue with the items of `covered_count` of `row_count` recent rows has all that is sold."""
    return covered_count >= MIN_COMPLETE_COVERAGE * row_count


def check_log_coverage(log: Iterable[pa.Table], catalogue_ids: pa.ChunkedArray) -> bool:
    """Return whether the catalogue is complete for the log. Raises InputError if the two share no id."""
    ids = catalogue_ids.combine_chunks()
    samples = []
    stride = 1
    has_shared_id = False
    for rows in log:
        has_shared_id = has_shared_id or _has_any_item(rows[:_PROBE_ROWS], ids) or _has_any_item(rows, ids)
        samples.append(_subsample_rows(rows.select([ITEM, TIMESTAMP]), stride))
        if sum(map(len, samples)) > 2 * MIN_SAMPLE_ROWS:
            samples = [_subsample_rows(pa.concat_tables(samples), 2)]
            stride *= 2
    if not len(ids) or not sum(map(len, samples)):  # only a category tree, or an empty log, which has its own error
        return False
    sample = pa.concat_tables(samples)
    if not has_shared_id:
        raise make_id_mismatch_error(sample[ITEM].unique().to_pylist(), ids.to_pylist())
    recent_items = select_recent_items(sample)
    return is_complete(pc.sum(pc.is_in(recent_items, ids)).as_py(), len(recent_items))


def make_id_mismatch_error(log_ids: Sequence[str], catalogue_ids: Sequence[str]) -> InputError:
    """Return the error for a catalogue that shares no id with the log. It says if they only differ in formatting."""
    message_start = "The catalogue holds none of the log's items"
    catalogue_id_by_key = {_strip_id_formatting(item): item for item in catalogue_ids}
    for log_id in log_ids:
        catalogue_id = catalogue_id_by_key.get(_strip_id_formatting(log_id))
        if catalogue_id is not None:
            return InputError(
                f"{message_start}: the log writes {log_id!r} where it writes {catalogue_id!r}; export the ids of both "
                "in the same format."
            )
    return InputError(
        f"{message_start}: the log has ids like {log_ids[0]!r} and it has ids like {next(iter(catalogue_ids), '')!r}; "
        "map the catalogue's column that holds the log's ids with `columns: {item: NAME}`.",
        config_keys=["columns"],
    )


def _has_any_item(rows: pa.Table, ids: pa.Array) -> bool:
    return bool(pc.any(pc.is_in(rows[ITEM], ids)).as_py())


def _subsample_rows(rows: pa.Table, stride: int) -> pa.Table:
    return rows if stride == 1 else rows.take(np.arange(0, len(rows), stride))


def _strip_id_formatting(item: str) -> str:
    """Remove what exports tend to change: surrounding spaces, letter case, leading zeros and a zero fraction."""
    return re.sub(r"^0+(?=.)|\.0+$", "", item.strip().lower())
