"""Detecting the header of a CSV file or a sheet, and building batches from the rows below it."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.sources import ReadOptions
from facetrec.reader.files.batch import RawBatch, is_blank, to_numpy_mask
from facetrec.reader.formats.column_mapping import (
    COLUMN_ALIASES,
    GUESSED_ALIASES,
    PUBLISHED_FORMATS,
    get_configured_columns,
    normalize_name,
)

HEADER_SEARCH_LINES = 50
_REPEATED_HEADER_COLUMNS = 3  # how many columns are compared to recognise a repeated header
_TOTALS_LABELS = ("total", "totals", "grandtotal")


class Header(NamedTuple):
    names: list[str]
    line_number: int  # 1-based; 0 if the file has no header row
    delimiter: str
    skip_initial_space: bool  # a space follows each delimiter

    @classmethod
    def from_row(cls, row: Sequence[str], line_number: int, delimiter: str = ",", line: str = "") -> Self:
        """Build a header from the fields of `line`, without trailing empty ones."""
        names = [name.strip() for name in row]
        while names and not names[-1]:
            names.pop()
        skip_initial_space = line.count(f"{delimiter} ") >= max(1, len(names) - 1)
        return cls(names, line_number, delimiter, skip_initial_space)


def select_header(candidates: Sequence[Header], options: ReadOptions) -> Header:
    """Return the candidate with the most recognised column names, or the widest if none has any.

    `options.header` applies instead, unless a candidate has more than half as many recognised names as it has names.
    """
    recognised_names = chain(
        *COLUMN_ALIASES.values(),
        *GUESSED_ALIASES.values(),
        *get_configured_columns(options).values(),
        *(file_format.signature_columns for file_format in PUBLISHED_FORMATS),
        options.header,
    )
    normalized_names = set(map(normalize_name, recognised_names))

    def count_recognised_names(header: Header) -> int:
        return len(normalized_names.intersection(map(normalize_name, header.names)))

    best_header = max(candidates, key=count_recognised_names)
    recognised_count = count_recognised_names(best_header)
    if options.header and 2 * recognised_count <= len(options.header):
        # The candidate that is closest in width tells the delimiter.
        closest_header = min(candidates, key=lambda header: abs(len(header.names) - len(options.header)))
        return closest_header._replace(names=options.header, line_number=0)
    return best_header if recognised_count else max(candidates, key=lambda header: len(header.names))


def build_batch(rows: pa.ListArray, line_numbers: np.ndarray, header: Header, is_last: bool) -> RawBatch:
    """Build a batch from `rows`, which are lists of fields. `is_last` says that they may end with a truncated row.

    Empty rows and those down to the header are skipped. Empty fields after the last column are allowed.
    """
    fields = rows.values
    row_offsets = rows.offsets.to_numpy()
    column_count = len(header.names)
    filled_before = np.concatenate([[0], np.cumsum(~is_blank(fields))])  # non-blank fields before each field index
    filled_counts = np.diff(filled_before[row_offsets])
    row_indices = np.flatnonzero((filled_counts > 0) & (line_numbers > header.line_number))
    starts = row_offsets[row_indices]
    ends = row_offsets[row_indices + 1]

    @cache
    def get_strings(name: str) -> pa.Array:
        field_indices = starts + header.names.index(name)
        return fields.take(pa.array(field_indices, mask=field_indices >= ends)).fill_null("")

    # Spreadsheets may omit an empty last field. In a file's last row, that can't be told from truncation.
    min_field_counts = np.full(len(row_indices), column_count - 1 if column_count > 3 else column_count)
    if is_last:
        min_field_counts[-1:] = column_count
    has_too_few_fields = ends - starts < min_field_counts
    has_extra_fields = filled_before[ends] > filled_before[np.minimum(starts + column_count, ends)]

    # A totals row is the last one, has an empty field, and starts with a label such as "Total".
    is_totals_row = np.zeros(len(row_indices), bool)
    if len(row_indices) and filled_counts[row_indices[-1]] < column_count:
        is_totals_row[-1] = normalize_name(fields[starts[-1]].as_py()) in _TOTALS_LABELS

    return RawBatch(
        column_names=header.names,
        get_strings=get_strings,
        get_values=lambda name: get_strings(name).to_pylist(),
        line_numbers=line_numbers[row_indices],
        error_masks={
            "totals row": is_totals_row,
            "wrong number of fields": has_too_few_fields | has_extra_fields,
            "header repeated": _find_repeated_headers(header, get_strings, len(row_indices)),
        },
        get_row_texts=lambda indices: pc.binary_join(rows.take(row_indices[indices]), header.delimiter),
    )


def _find_repeated_headers(header: Header, get_strings: Callable[[str], pa.Array], row_count: int) -> np.ndarray:
    """Return a mask of the rows that repeat the header. With one column, such a row may be data, and counts as that."""
    is_repeated = np.full(row_count, len(header.names) > 1)
    for name in [name for name in header.names if name][:_REPEATED_HEADER_COLUMNS]:
        if is_repeated.any():
            is_repeated &= to_numpy_mask(pc.equal(get_strings(name), name))
    return is_repeated
