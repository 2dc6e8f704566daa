"""Ordering a user's events that have the same timestamp."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.sources import ReadOptions
from facetrec.errors import InputError
from facetrec.reader.formats.column_mapping import PURCHASE_BEHAVIORS, normalize_name
from facetrec.reader.parsing.values import match_predicate
from facetrec.schema.columns import BEHAVIOR, ORDER, SEQUENCE, TIMESTAMP, USER
from facetrec.schema.units import SECONDS_PER_DAY

UNORDERED_MESSAGE = "dates alone leave these sessions without an order"

# A log with at least this many unordered users, and this fraction of them, has no sequences to learn from.
_MIN_UNORDERED_USERS = 50
_MIN_UNORDERED_FRACTION = 0.8


def break_ties(rows: pa.Table) -> pa.Table:
    """Move each user's tied events a second apart in the order of `sequence`, and drop that column.

    `rows` must be sorted by user, timestamp and sequence. Events that are equal in all three stay tied.
    """
    user_indices, _ = pd.factorize(rows[USER].to_numpy())
    timestamps = rows[TIMESTAMP].to_numpy()
    sequence_numbers = rows[SEQUENCE].to_numpy()
    starts_step = (np.diff(timestamps, prepend=0) != 0) | (np.diff(sequence_numbers, prepend=0) != 0)
    step_indices = np.cumsum(starts_step)
    # This is new[step] = max(old[step], new[step - 1] + 1) for each user, as a cumulative maximum.
    timestamps = pd.Series(timestamps - step_indices).groupby(user_indices).cummax().to_numpy() + step_indices
    return rows.set_column(rows.column_names.index(TIMESTAMP), TIMESTAMP, pa.array(timestamps)).drop([SEQUENCE])


def count_unordered_users(rows: pa.Table) -> tuple[int, int]:
    """Return the number of users whose several events are all on one date, and of all users with several events.

    Both are 0 unless the log has only dates. Purchases and an order's lines need no ordering, and are not counted.
    """
    seconds_of_day = rows[TIMESTAMP].to_numpy() % SECONDS_PER_DAY
    if not len(rows) or (seconds_of_day != seconds_of_day[0]).any():
        return 0, 0
    is_purchase = match_predicate(
        rows[BEHAVIOR].combine_chunks(), lambda behavior: normalize_name(behavior) in PURCHASE_BEHAVIORS
    )
    events = rows.select([USER, TIMESTAMP]).filter(~is_purchase & ~_has_order(rows[ORDER]).to_numpy())
    user_counts = events.to_pandas().groupby(USER)[TIMESTAMP].agg(["size", "nunique"]).query("size > 1")
    return int((user_counts["nunique"] == 1).sum()), len(user_counts)


def check_order(source: ReadOptions, rows: pa.Table) -> None:
    """Raise InputError if most users' events can't be ordered. `rows` must hold all the rows of their users."""
    if BEHAVIOR not in rows.column_names or SEQUENCE in source.columns:
        return
    unordered_count, user_count = count_unordered_users(rows)
    if unordered_count >= max(_MIN_UNORDERED_USERS, _MIN_UNORDERED_FRACTION * user_count):
        raise InputError(
            f"{unordered_count / user_count:.0%} of users have all their events on one date, and {UNORDERED_MESSAGE}; "
            "map a column that breaks the ties with `columns: {sequence: NAME}`, or set `columns: {sequence: []}` if "
            "there is none.",
            config_keys=["columns"],
        )


def _has_order(orders: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a mask of the rows with an order id. `check` has already reduced the column to that mask."""
    return pc.not_equal(orders, "") if orders.type == pa.string() else orders
