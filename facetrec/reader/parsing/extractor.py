"""Extracting a table's columns, as strings, from the columns of a file."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.reader.files.batch import LIST_SEPARATOR, RawBatch, is_blank, to_numpy_mask
from facetrec.reader.formats.column_mapping import (
    EMPTY_LIST_COLUMN,
    NULL_MARKERS,
    ColumnMapping,
    FileFormat,
    filter_relevant_names,
    require_columns,
)
from facetrec.reader.parsing.values import match_predicate, parse_number
from facetrec.schema import columns
from facetrec.schema.columns import TableSpec
from facetrec.schema.visitors import SESSION_PREFIX

ID_COLUMNS = (columns.USER, columns.ITEM, columns.GROUP, columns.SESSION, columns.ORDER)
# These are limited to MAX_ID_BYTES, and a space joins their file columns, such as a date and a time of day.
SHORT_COLUMNS = (
    columns.USER,
    columns.ITEM,
    columns.GROUP,
    columns.BEHAVIOR,
    columns.TIMESTAMP,
    columns.RATING,
    columns.AVAILABLE,
)
GUEST_PREFIX = "order:"  # before an order id that substitutes for a user id, since the two may collide
_NULL_ORDER_MARKERS = [*NULL_MARKERS, "0", "-1", "-"]


class ExtractedColumns(NamedTuple):
    """One batch's columns, keyed by the table's column names. Only those that the file has are present."""

    strings: dict[str, pa.Array]
    null_masks: dict[str, np.ndarray]  # the rows that held a null marker, and so lack the value on purpose
    original_ids: dict[str, pa.Array]  # the id columns, before guests were given a user id


class ColumnExtractor:
    """Extracts the columns from the consecutive batches of one file.

    It fills an order's later lines from its first, joins columns, blanks null markers, and gives guests a user id.
    """

    def __init__(self, table: TableSpec, file_format: FileFormat) -> None:
        self._table = table
        self._format = file_format
        self._seen_names: list[str] = []
        self._previous_row: dict[str, pa.Array] = {}  # the inheritable values of the previous batch's last row
        self.column_mapping: ColumnMapping = {}

    def extract(self, batch: RawBatch) -> ExtractedColumns:
        """Return the columns of the file's next batch. Raises InputError if a required one is missing."""
        if batch.column_names != self._seen_names:  # in JSON, a key may first appear in a late batch
            self._update_column_mapping(batch)
        file_strings = {name: batch.get_strings(name) for name in chain.from_iterable(self.column_mapping.values())}
        file_strings |= self._fill_inherited_values(file_strings)

        strings = {}
        null_masks = {}
        for column, names in self.column_mapping.items():
            strings[column] = self._join_columns(column, {name: file_strings[name] for name in names})
            markers = self._get_null_markers(column)
            if markers:
                null_masks[column] = _match_markers(strings[column], markers, column)
                if null_masks[column].any():
                    strings[column] = pc.if_else(null_masks[column], "", strings[column])

        original_ids = {column: strings[column] for column in ID_COLUMNS if column in strings}
        if columns.BEHAVIOR in self._table.required:
            strings.setdefault(columns.BEHAVIOR, pa.repeat(self._format.behavior or "", len(batch.line_numbers)))
            strings[columns.USER] = self._fill_guest_users(strings)
        return ExtractedColumns(strings, null_masks, original_ids)

    def get_state(self) -> object:
        """Return a comparable value that holds everything from earlier batches that can affect a later one."""
        previous_row = {name: value.to_pylist() for name, value in self._previous_row.items()}
        relevant_names = filter_relevant_names(self._seen_names, self._table, self._format)
        return dict(self.column_mapping), relevant_names, previous_row

    def _update_column_mapping(self, batch: RawBatch) -> None:
        """Map the columns that this batch adds. A column that is already mapped keeps its names."""
        earlier_names = [name for name in self._seen_names if name != EMPTY_LIST_COLUMN]
        self._seen_names = list(dict.fromkeys([*earlier_names, *batch.column_names]))
        # The first batch's own list still has any duplicate names, which `require_columns` reports.
        names = self._seen_names if self.column_mapping else batch.column_names
        earlier_mapping = {
            column: mapped_names
            for column, mapped_names in self.column_mapping.items()
            if mapped_names != [EMPTY_LIST_COLUMN]
        }
        self.column_mapping = require_columns(names, self._table, self._format) | earlier_mapping

    def _join_columns(self, column: str, file_strings: dict[str, pa.Array]) -> pa.Array:
        """Join the file's columns that make up `column`. A flag column gives its name in the rows where it is 1."""
        arrays = [
            pc.if_else(pc.equal(strings, "1"), name, "") if name in self._format.flag_columns else strings
            for name, strings in file_strings.items()
        ]
        if len(arrays) == 1:
            return arrays[0]
        return pc.binary_join_element_wise(*arrays, " " if column in SHORT_COLUMNS else LIST_SEPARATOR)

    def _get_null_markers(self, column: str) -> list[str]:
        """Return the strings that mean a missing value in `column`.

        By default "NA" is a valid value, except where that would merge unrelated sessions, orders, groups or guests.
        """
        has_guest_ids = columns.SESSION in self.column_mapping or columns.ORDER in self.column_mapping
        default_markers = {
            columns.USER: NULL_MARKERS if has_guest_ids else [],
            columns.SESSION: NULL_MARKERS,
            columns.ORDER: _NULL_ORDER_MARKERS,
            columns.GROUP: NULL_MARKERS,
        }
        return self._format.missing.get(column, default_markers.get(column, []))  # type: ignore[call-overload]

    def _fill_guest_users(self, strings: dict[str, pa.Array]) -> pa.Array:
        """Return the user ids, with the session id or else the order id in place of a blank one."""
        users = strings.get(columns.USER, pa.repeat("", len(strings[columns.ITEM])))
        # In a file without users, a session id can't collide with one.
        session_prefix = self._format.session_prefix or (SESSION_PREFIX if columns.USER in strings else "")
        for column, prefix in ((columns.SESSION, session_prefix), (columns.ORDER, GUEST_PREFIX)):
            if column not in strings:
                continue
            is_guest = is_blank(users) & ~is_blank(strings[column])
            if is_guest.any():
                users = pc.if_else(is_guest, pc.binary_join_element_wise(prefix, strings[column], ""), users)
        return users

    def _fill_inherited_values(self, file_strings: dict[str, pa.Array]) -> dict[str, pa.Array]:
        """Return the file's columns that exports only fill in the first row of an order or a product, filled down."""
        mapping = self.column_mapping
        if columns.ORDER in mapping and columns.TIMESTAMP in mapping:
            key_name = mapping[columns.ORDER][0]
            time_name = mapping[columns.TIMESTAMP][0]
            order_columns = (columns.USER, columns.TIMESTAMP, columns.STATUS)
            inherited_names = [name for column in order_columns for name in mapping.get(column, [])]
        elif columns.GROUP in mapping and self._format.inherited_columns:
            key_name = mapping[columns.GROUP][0]
            time_name = None
            inherited_names = [name for name in self._format.inherited_columns if name in file_strings]
        else:
            return {}

        # Each of these arrays is [1 + row_count], and starts with the previous batch's last row.
        extended = {
            name: pa.concat_arrays([self._previous_row.get(name, pa.array([""])), file_strings[name]])
            for name in (key_name, *inherited_names)
        }
        is_continuation = _find_continuation_rows(extended[key_name], extended[time_name] if time_name else None)
        if is_continuation.any():
            for name in inherited_names:
                extended[name] = _fill_down(extended[name], is_continuation & is_blank(file_strings[name]))
        self._previous_row = {name: strings.take([len(strings) - 1]) for name, strings in extended.items()}
        return {name: extended[name][1:] for name in inherited_names}


def _find_continuation_rows(keys: pa.Array, timestamps: pa.Array | None) -> np.ndarray:
    """Return a mask of the rows after the first that have the previous row's key, and no conflicting timestamp."""
    has_key = ~_match_markers(keys[1:], ["", *_NULL_ORDER_MARKERS], columns.ORDER)
    is_continuation = has_key & to_numpy_mask(pc.equal(keys[1:], keys[:-1]))
    if timestamps is not None and is_continuation.any():
        has_same_timestamp = to_numpy_mask(pc.equal(timestamps[1:], timestamps[:-1]))
        is_continuation &= has_same_timestamp | is_blank(timestamps[1:]) | is_blank(timestamps[:-1])
    return is_continuation


def _fill_down(strings: pa.Array, should_fill: np.ndarray) -> pa.Array:
    """Copy the previous value into each row that `should_fill` selects. It has no entry for the first row."""
    if not should_fill.any():
        return strings
    source_indices = np.concatenate([[0], np.where(should_fill, 0, np.arange(1, len(strings)))])
    return strings.take(np.maximum.accumulate(source_indices))


def _match_markers(strings: pa.Array, markers: list[str], column: str) -> np.ndarray:
    """Return a mask of the strings among `markers`. The marker "" matches whitespace too."""
    if column == columns.RATING:  # compared as numbers too, so that the marker "0" matches "0.0"
        return match_predicate(strings, lambda text: text.strip() in markers or f"{parse_number(text):g}" in markers)
    is_marker = to_numpy_mask(pc.is_in(strings, pa.array(markers, pa.string())))
    return is_marker | is_blank(strings) if "" in markers else is_marker
