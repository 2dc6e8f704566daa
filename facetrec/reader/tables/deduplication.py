"""Concatenating, sorting and deduplicating the rows of a log."""

from itertools import groupby

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.reader.formats.column_mapping import is_return_behavior
from facetrec.reader.parsing.values import match_predicate
from facetrec.reader.tables.large_strings import take_rows
from facetrec.reader.tables.reconciliation import LoggedEvent, reconcile_events
from facetrec.reader.tables.tie_breaking import break_ties
from facetrec.schema.columns import (
    BEHAVIOR,
    CATEGORY,
    EVENT_ID,
    IS_POSTED,
    ITEM,
    ORDER,
    QUANTITY,
    RATING,
    REVERSAL,
    SEQUENCE,
    TIMESTAMP,
    USER,
    TableSpec,
)

_EVENT_KEYS = (USER, TIMESTAMP, SEQUENCE, ITEM, BEHAVIOR, REVERSAL)
_RECORDS_PER_BATCH = 10_000


def deduplicate(rows: pa.Table, table: TableSpec) -> pa.Table:
    """Remove duplicates from `rows`, which must hold all the rows of their users, and sort them.

    Events are duplicates if their user, timestamp, sequence, item and behaviour are equal. Of a user's ratings of an
    item, the latest is kept. The sort keys are user, timestamp and then every other column, so the result doesn't
    depend on the input order. A `sequence` column is applied to the timestamps and dropped.

    If `rows` are `RAW_EVENTS` and `table` is `EVENTS`, each user's rows also go through `reconcile_events`.
    """
    if RATING in table.schema.names:
        sort_keys = list(dict.fromkeys([USER, TIMESTAMP, *table.schema.names]))
        latest_ratings = select_last_per_key(sort_rows(rows, [ITEM, *sort_keys]), [ITEM, USER])
        return sort_rows(latest_ratings, sort_keys)
    if REVERSAL in rows.column_names and REVERSAL not in table.schema.names:
        rows = _reconcile_rows(rows).drop([EVENT_ID, REVERSAL, IS_POSTED])
    events = _drop_duplicate_events(rows)
    return break_ties(events) if SEQUENCE in rows.column_names else events


def select_last_per_key(rows: pa.Table, keys: list[str]) -> pa.Table:
    """Return the last row of each run of consecutive rows with equal `keys`."""
    if len(rows) < 2:
        return rows
    differs_from_next = [pc.not_equal(rows[key][:-1], rows[key][1:]).to_numpy() for key in keys]
    return rows.filter(np.append(np.any(differs_from_next, axis=0), True))


def sort_rows(rows: pa.Table, keys: list[str]) -> pa.Table:
    """Sort stably by `keys`, ascending. String columns may exceed 2 GiB."""
    return take_rows(rows, pc.sort_indices(rows, [(key, "ascending") for key in dict.fromkeys(keys)]))


def concat_rows(tables: list[pa.Table]) -> pa.Table:
    """Concatenate the rows of several files. If only some have a `sequence` column, the others get 0 for it."""
    schema = max((table.schema for table in tables), key=len)

    def get_column(table: pa.Table, field: pa.Field) -> pa.Array | pa.ChunkedArray:
        return table[field.name] if field.name in table.column_names else pa.repeat(0, len(table)).cast(field.type)

    return pa.concat_tables(pa.table([get_column(table, field) for field in schema], schema=schema) for table in tables)


def _drop_duplicate_events(rows: pa.Table) -> pa.Table:
    event_keys = [column for column in _EVENT_KEYS if column in rows.column_names]
    return select_last_per_key(sort_rows(rows, [*event_keys, *rows.column_names]), event_keys)


def _reconcile_rows(rows: pa.Table) -> pa.Table:
    """Apply `reconcile_events` to rows of `RAW_EVENTS`, and return the remaining ones in no particular order."""
    is_affected = _find_affected_rows(rows)
    if not is_affected.any():
        return rows
    affected_rows = rows.filter(is_affected)
    exported_rows = _drop_duplicate_events(affected_rows.filter(pc.invert(affected_rows[IS_POSTED])))
    affected_rows = pa.concat_tables([exported_rows, affected_rows.filter(affected_rows[IS_POSTED])])
    sort_keys = [column for column in (*_EVENT_KEYS, *rows.column_names) if column in rows.column_names]
    affected_rows = sort_rows(affected_rows, sort_keys)

    records = (record for batch in affected_rows.to_batches(_RECORDS_PER_BATCH) for record in batch.to_pylist())
    events = []
    for _, user_records in groupby(enumerate(records), lambda entry: entry[1][USER]):
        exported: list[LoggedEvent] = []
        posted: list[LoggedEvent] = []
        for row_index, record in user_records:
            (posted if record[IS_POSTED] else exported).append(LoggedEvent.from_record(record, row_index))
        events += reconcile_events(exported, posted)

    remaining_rows = affected_rows.take(pa.array([event.payload for event in events], pa.int64()))
    merged_columns = {
        CATEGORY: [event.category for event in events],
        ORDER: [event.order for event in events],
        QUANTITY: [event.quantity for event in events],
    }
    for column, values in merged_columns.items():
        field = rows.schema.field(column)
        column_index = rows.column_names.index(column)
        remaining_rows = remaining_rows.set_column(column_index, field, pa.array(values, field.type))
    return pa.concat_tables([rows.filter(~is_affected), remaining_rows])


def _find_affected_rows(rows: pa.Table) -> np.ndarray:
    """Return a mask of the rows that `reconcile_events` may change: reversals, and rows that it compares."""
    is_reversal = pc.not_equal(rows[REVERSAL], "").to_numpy()
    is_return_event = match_predicate(rows[BEHAVIOR].combine_chunks(), is_return_behavior)
    needs_comparison = is_reversal | rows[IS_POSTED].to_numpy() | is_return_event
    if not needs_comparison.any():
        return needs_comparison
    user_indices, item_indices = (pc.index_in(rows[key], rows[key].unique()).to_numpy() for key in (USER, ITEM))
    pair_indices, _ = pd.factorize(user_indices.astype(np.int64) << 32 | item_indices)
    is_compared_pair = (np.bincount(pair_indices) > 1) & (np.bincount(pair_indices, needs_comparison) > 0)
    return is_reversal | is_compared_pair[pair_indices]
