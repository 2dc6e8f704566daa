"""Checking, describing and writing the input rows that were not used.

A rejected row is invalid, and counts towards `max_rejected`. A skipped row, such as a return, is valid but is not an
interaction. Both are listed in tables of REJECTS_SCHEMA, where `reason` tells them apart.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from upath import UPath

from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.schema.columns import ITEMS, REJECTS_SCHEMA, TableSpec

MAX_REJECT_EXAMPLES = 5
_MAX_EXAMPLE_CHARS = 120
_MAX_BEHAVIORS_SHOWN = 10
_FORMULA_PATTERN = r"(^|[;\t\n])(\s*[=+@-])"  # some spreadsheets start a cell at these separators, even inside quotes
_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"

# Reasons for rejecting a row that several modules refer to.
UNREADABLE_TIME = "unreadable time"
TIME_OUT_OF_RANGE = "time out of range"
RATING_OFF_SCALE = "rating off the scale"
ROUNDED_NUMBER = "rounded by a spreadsheet"

# Reasons for skipping a row.
RETURN = "return"
CANCELLED = "cancelled or refunded"
NO_ITEM_EVENT = "not about an item"
ANONYMOUS = "anonymous"
NOT_RATED = "not rated"
SKIP_REASONS = (RETURN, CANCELLED, NO_ITEM_EVENT, ANONYMOUS, NOT_RATED)


class _Hint(NamedTuple):
    text: str
    config_keys: tuple[str, ...] = ()


_HINTS_BY_REASON = {
    UNREADABLE_TIME: _Hint(
        "`time_format` takes a strptime pattern, such as '%d/%m/%Y %H:%M', and "
        "`columns: {timestamp: [date, time]}` joins two columns.",
        ("time_format", "columns"),
    ),
    TIME_OUT_OF_RANGE: _Hint(
        "Timestamps must be between 1980 and a year from now. For other numbers, set `time_format` to `spreadsheet` "
        "(a spreadsheet's serial dates) or `seconds` (counted from any origin).",
        ("time_format",),
    ),
    RATING_OFF_SCALE: _Hint(
        "`scale` takes the lowest and the highest rating, such as [0, 10]. "
        "If 0 means not rated, set `missing: {rating: [0]}`.",
        ("scale", "missing"),
    ),
    ROUNDED_NUMBER: _Hint(
        "A spreadsheet rounded long ids or times, as in 4.00638E+12, and their last digits are lost. Export the "
        "file again and don't save it from a spreadsheet, or import those columns there as text."
    ),
    "no user": _Hint("If rows without a user are expected, set `missing: {user: ['']}`.", ("missing",)),
    "item is a list": _Hint("Set `each` to the list's column to read one row for each of its elements.", ("each",)),
}


def filter_errors(rejects: pa.Table) -> pa.Table:
    """Return the rejected rows, without the skipped ones."""
    return rejects.filter(pc.invert(pc.is_in(rejects["reason"], pa.array(SKIP_REASONS))))


def check_rejected(source: Source, table: TableSpec, row_count: int, rejected_count: int, examples: pa.Table) -> None:
    """Raise InputError if no row is usable, or if more than `source.max_rejected` of the rows were rejected.

    `row_count` counts the usable and the rejected rows, but not the skipped ones. `examples` are some rejected rows.
    """
    # A catalogue may be only a category tree, so `read_items` checks for an empty one itself.
    if not row_count and table.name != ITEMS.name:
        raise make_no_rows_error(source, table)
    is_all_rejected = rejected_count >= max(row_count, 1)
    if not is_all_rejected and rejected_count <= source.max_rejected * row_count:
        return
    example_reasons = examples["reason"][:MAX_REJECT_EXAMPLES].to_pylist()
    hints = [hint for reason, hint in _HINTS_BY_REASON.items() if reason in example_reasons]
    details = "\n".join([*describe_rejects(examples), *(hint.text for hint in hints)])
    raise InputError(
        f"{rejected_count:,} of {row_count:,} rows of {table.name} can't be used, and `max_rejected` allows "
        f"{source.max_rejected:.1%}. For example:\n{details}",
        config_keys=dict.fromkeys(key for hint in hints for key in hint.config_keys),
    )


def make_no_rows_error(source: Source, table: TableSpec) -> InputError:
    """Return the error for a source whose files have no rows."""
    paths = source.path if isinstance(source.path, str) else ", ".join(source.path)
    return InputError(f"There are no rows of {table.name} in {paths}.")


def make_missing_target_error(target: str, behavior_counts: Mapping[str, int]) -> InputError:
    """Return the error for a log without the `target` behaviour. It lists the log's most frequent behaviours."""
    frequent_behaviors = sorted(behavior_counts, key=lambda name: -behavior_counts[name])[:_MAX_BEHAVIORS_SHOWN]
    choices = ", ".join(f"{name!r} ({behavior_counts[name]:,})" for name in frequent_behaviors)
    return InputError(
        f"No event has the target behaviour {target!r}; set `target` to one of {choices}.", config_keys=["target"]
    )


def describe_rejects(rejects: pa.Table) -> list[str]:
    """Return an indented line for each of the first MAX_REJECT_EXAMPLES rows."""
    return [
        f"  {reject['source']}, row {reject['row']}: {reject['reason']}: {reject['text'][:_MAX_EXAMPLE_CHARS]!r}"
        for reject in rejects[:MAX_REJECT_EXAMPLES].to_pylist()
    ]


def escape_formulas(strings: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Insert an apostrophe before anything that a spreadsheet would run as a formula. Numbers are unchanged."""
    escaped_strings = pc.replace_substring_regex(strings, _FORMULA_PATTERN, r"\1'\2")
    return pc.if_else(pc.match_substring_regex(strings, _NUMBER_PATTERN), strings, escaped_strings)


def write_rejects(rejects: Iterable[pa.Table], file: UPath) -> None:
    """Write tables of rejects as one CSV file that is safe to open in a spreadsheet."""
    # Given an empty batch, pyarrow 10 writes the previous batch again.
    batches = (batch for table in rejects for batch in table.to_batches() if len(batch))
    with file.open("wb") as stream, pyarrow.csv.CSVWriter(stream, REJECTS_SCHEMA) as writer:
        for batch in batches:
            arrays = [escape_formulas(array) if array.type == pa.string() else array for array in batch.columns]
            writer.write_table(pa.table(arrays, schema=REJECTS_SCHEMA))
