"""Inference of the read options that depend on a section's values, each with a reason for the config's comments."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.autoconfig.input_table import MAX_INSPECTED_COLUMNS, InputTable
from facetrec.errors import InputError
from facetrec.reader.files.batch import RawBatch, is_blank
from facetrec.reader.formats.column_mapping import (
    COLUMN_ALIASES,
    NULL_MARKERS,
    PURCHASE_BEHAVIORS,
    index_column_names,
    normalize_name,
)
from facetrec.reader.formats.scanner import open_tables
from facetrec.reader.parsing import ratings
from facetrec.reader.parsing.extractor import ColumnExtractor
from facetrec.reader.parsing.timestamps import TimestampParser
from facetrec.reader.parsing.values import count_values, match_predicate, match_regex
from facetrec.reader.tables.tie_breaking import UNORDERED_MESSAGE
from facetrec.schema import columns as c
from facetrec.schema.units import SECONDS_PER_DAY

_MIN_INTENTIONAL_BLANK_FRACTION = 0.02  # above this, blank users or ratings are missing values and not errors
_MIN_TIED_FRACTION = 0.3  # of rows that share a user and a date, above which a sequence column is searched for
_MAX_REMAINING_TIED_FRACTION = 0.1  # of the tied rows, that a sequence column may leave tied

_GUEST_IDS = ("0", "0.0", "-1", "guest", "Guest", "anonymous", "Anonymous", "unknown", "Unknown")
_TEXT_NULL_MARKERS = ["NULL", "\\N"]  # the null markers that are never a real title or text
_NULL_MARKERS_BY_COLUMN = {
    c.USER: NULL_MARKERS,
    c.ITEM: NULL_MARKERS,
    c.CATEGORY: NULL_MARKERS,
    c.BRAND: NULL_MARKERS,
    c.AVAILABLE: NULL_MARKERS,
    c.RATING: NULL_MARKERS,
    c.TITLE: _TEXT_NULL_MARKERS,
    c.DESCRIPTION: _TEXT_NULL_MARKERS,
    c.REVIEW: _TEXT_NULL_MARKERS,
}

# RE2 syntax, in which \pL is any letter.
_LETTER_PATTERN = r"\pL"
_TIME_OF_DAY_PATTERN = r"(?i)^\s*\d\d?:\d\d(:[\d.]+)?\s*([ap]m)?\s*$"
_DATE_PATTERN = r"^[^:]*\d[-/. ][^:]*$"
_INTEGER_PATTERN = r"^\d+$"
_NUMBER_PATTERN = r"^\d+([.,]\d+)?$"


class OptionInferrer:
    """Infers a section's read options from the first batch of its first, middle and last table.

    Attributes:
        table: The section's first table, with the options inferred so far.
        reasons: For each inferred key, the reason for its value.
        notes: Remarks for the user that belong to no key.
    """

    def __init__(self, spec: c.TableSpec, tables: Sequence[InputTable]) -> None:
        self.table = tables[0]
        self.reasons: dict[str, str] = {}
        self.notes: list[str] = []
        self._spec = spec
        self._tables = tables
        self._column_names = _select_inspected_columns(self.table, spec)
        self._common_names = [
            name for name in self._column_names if all(name in table.column_names for table in tables)
        ]
        self._sample, self._row_count = _read_sample(tables, self._column_names)

    def infer_options(self) -> None:
        """Update `table`, `reasons` and `notes`. An option that is already set is never replaced."""
        self._infer_category_options()
        if self._spec is not c.ITEMS:
            self._infer_split_timestamp()
        if self._spec is c.EVENTS:
            self._infer_purchase_options()
        if self._row_count:
            self._infer_null_markers()
            if self._spec is c.EVENTS:
                self._infer_session_prefix()
                self._check_event_order()

    def infer_rating_scale(self) -> tuple[float, float]:
        """Return the lowest and the highest rating. Raises InputError if a rating of 0 may mean "not rated"."""
        rating_strings = self._extract_columns()[c.RATING]
        if ratings.is_zero_ambiguous(ratings.parse_numeric_ratings(rating_strings)):
            message = f"In {self.table.path}, {ratings.AMBIGUOUS_ZERO_MESSAGE}."
            raise InputError(message, config_keys=("missing", "scale"))
        return ratings.infer_scale(rating_strings)

    def _set_default(self, key: str, default: Any, reason: str) -> None:
        """Set the option `key` unless it is set, and record `reason`. A dict is merged entry by entry."""
        previous_value = getattr(self.table.options, key)
        value = default | previous_value if isinstance(default, dict) else previous_value or default
        self.table = self.table.with_options(**{key: value})
        if value != previous_value:
            self.reasons[key] = f"{self.reasons[key]}; {reason}" if key in self.reasons else reason

    def _extract_columns(self) -> dict[str, pa.Array]:
        """Return the sample's strings by column, as the reader extracts them with the current options."""
        line_numbers = np.arange(self._row_count)
        batch = RawBatch(self._column_names, self._sample.__getitem__, lambda _: [], line_numbers, {}, pa.array)
        try:
            return ColumnExtractor(self._spec, self.table.file_format).extract(batch)[0]
        except InputError as error:
            raise InputError(f"Can't read {self.table.path}: {error}.", config_keys=error.config_keys) from error

    def _get_source_strings(self, column: str) -> pa.Array | None:
        """Return the sample of the source column of `column`, or None unless there is exactly one."""
        source_columns = self.table.map_columns(self._spec).get(column, [])
        return self._sample.get(source_columns[0]) if len(source_columns) == 1 else None

    def _find_aliased_columns(self, column: str) -> list[str]:
        """Return the source columns of all tables whose names are aliases of `column`, in order of preference."""
        available_names = index_column_names(self._common_names, self.table.file_format)
        return [available_names[alias] for alias in COLUMN_ALIASES[column] if alias in available_names]

    def _compute_match_rate(self, source_column: str, pattern: str) -> float:
        """Return the fraction of the column's distinct non-blank values that match `pattern`."""
        values = self._sample[source_column].unique()
        values = pc.filter(values, ~is_blank(values))
        return match_regex(values, pattern).mean() if len(values) else 0

    def _infer_category_options(self) -> None:
        """Prefer a column of category names to one of numeric ids, and detect the separator of category paths."""
        source_columns = self.table.map_columns(self._spec).get(c.CATEGORY, [])
        if len(source_columns) != 1:
            return
        candidates = self._find_aliased_columns(c.CATEGORY)
        name_columns = [name for name in candidates if self._compute_match_rate(name, _LETTER_PATTERN) > 0.5]
        if name_columns and self._compute_match_rate(source_columns[0], _LETTER_PATTERN) == 0:
            self._set_default("columns", {c.CATEGORY: name_columns[0]}, "the categories' names, not their ids")
        category_column = self.table.map_columns(self._spec)[c.CATEGORY][0]
        for separator in ".>/\\":
            path_pattern = rf"^[^|]*\pL{re.escape(separator)}\pL[^|]*$"
            if self._compute_match_rate(category_column, path_pattern) > 0.5:
                self._set_default("category_separator", separator, "categories are paths")

    def _infer_split_timestamp(self) -> None:
        """Join a date and a time of day that are in two columns."""
        candidates = self._find_aliased_columns(c.TIMESTAMP)
        time_columns = [name for name in candidates if self._compute_match_rate(name, _TIME_OF_DAY_PATTERN) > 0.9]
        date_columns = [name for name in candidates if self._compute_match_rate(name, _DATE_PATTERN) > 0.9]
        if not time_columns or not date_columns:
            return
        source_columns = [date_columns[0], time_columns[0]]
        if self.table.map_columns(self._spec)[c.TIMESTAMP][0] in source_columns:
            self._set_default("columns", {c.TIMESTAMP: source_columns}, "the date and the time of day")

    def _infer_purchase_options(self) -> None:
        """Read order lines without a behaviour as purchases, and take an exploded row's `id` as its order."""
        mappings = (table.map_columns(c.EVENTS) for table in self._tables if not table.file_format.behavior)
        if not any(c.BEHAVIOR not in mapping and mapping.keys() & {c.ORDER, c.QUANTITY} for mapping in mappings):
            return
        self._set_default("behavior", "buy", "rows with an order or a quantity, and no behaviour, are purchases")
        list_column = self.table.file_format.each
        if not list_column or c.ORDER in self.table.map_columns(c.EVENTS):
            return
        outer_names = [name for name in self._common_names if not name.startswith(f"{list_column}.")]
        id_column = index_column_names(outer_names, self.table.file_format).get("id")
        if id_column:
            self._set_default("columns", {c.ORDER: id_column}, "each row is an order")

    def _infer_null_markers(self) -> None:
        """Set `missing` to the null markers and guest ids that occur in each column."""
        for column, candidate_markers in _NULL_MARKERS_BY_COLUMN.items():
            strings = self._get_source_strings(column)
            is_catalogue_key = column == c.ITEM and self._spec is c.ITEMS
            if strings is None or column in self.table.file_format.missing or is_catalogue_key:
                continue
            value_counts = count_values(strings)
            markers = [marker for marker in candidate_markers if marker in value_counts]
            if column == c.USER:
                markers += _detect_guest_ids(value_counts)
            if column in (c.USER, c.RATING) and self._is_often_blank(column, strings):
                markers.append("")
            if markers:
                description = " or ".join(marker or "an empty value" for marker in markers)
                self._set_default("missing", {column: markers}, f"{description} means no {column} here")

    def _is_often_blank(self, column: str, source_strings: pa.Array) -> bool:
        """Return whether many rows, but not all, have neither a value nor a substitute, such as a session id."""
        is_missing = is_blank(self._extract_columns()[column]) & is_blank(source_strings)
        return _MIN_INTENTIONAL_BLANK_FRACTION < is_missing.mean() < 1

    def _infer_session_prefix(self) -> None:
        """Set `session_prefix` if session ids could collide with user ids."""
        user_ids = self._get_source_strings(c.USER)
        session_ids = self._get_source_strings(c.SESSION)
        if user_ids is None or session_ids is None:
            return
        are_both_numeric = all(match_regex(ids, _INTEGER_PATTERN).any() for ids in (user_ids, session_ids))
        is_user_id = pc.is_in(session_ids, user_ids.unique()).to_numpy(zero_copy_only=False)
        is_missing = is_blank(session_ids) | match_predicate(session_ids, NULL_MARKERS.__contains__)
        if are_both_numeric or (is_user_id & ~is_missing).any():
            self._set_default("session_prefix", "session:", "so that a guest's session id can't equal a user id")

    def _check_event_order(self) -> None:
        """If timestamps are dates and many events tie, raise InputError if a column would order them, or add a note."""
        strings = self._extract_columns()
        behaviors = {normalize_name(name) for name in strings[c.BEHAVIOR].unique().to_pylist()}
        has_only_purchases = behaviors <= set(PURCHASE_BEHAVIORS)  # a user's purchases on one date are one order
        if c.SEQUENCE in self.table.options.columns or has_only_purchases:
            return
        with suppress(InputError):  # reading the file raises it again, with the file's name
            timestamps = TimestampParser(self.table.file_format.time_format).parse(strings[c.TIMESTAMP])
            times_of_day = np.unique(timestamps[~np.isnan(timestamps)] % SECONDS_PER_DAY)
            if len(times_of_day) != 1:
                return
        user_dates = pd.DataFrame({column: strings[column].to_pandas() for column in (c.USER, c.TIMESTAMP)})
        is_tied = user_dates.duplicated(keep=False)
        if is_tied.mean() <= _MIN_TIED_FRACTION:
            return
        for name in self._find_unused_numeric_columns():
            tied_rows = user_dates.assign(sequence=self._sample[name].to_pandas())[is_tied]
            if tied_rows.duplicated().mean() < _MAX_REMAINING_TIED_FRACTION:
                raise InputError(
                    f"In {self.table.path}, {UNORDERED_MESSAGE}. If {name!r} gives it, set "
                    f"`columns: {{sequence: {name}}}`; if no column does, set `columns: {{sequence: []}}`.",
                    config_keys=("columns", "columns.sequence"),
                )
        self.notes.append(
            f"{UNORDERED_MESSAGE.capitalize()}. `columns: {{sequence: NAME}}` names a column that breaks ties."
        )

    def _find_unused_numeric_columns(self) -> list[str]:
        """Return the numeric source columns that are neither mapped nor named like a known column."""
        all_aliases = {alias for aliases in COLUMN_ALIASES.values() for alias in aliases}
        mapped_names = {name for names in self.table.map_columns(c.EVENTS).values() for name in names}
        return [
            name
            for name in self._common_names
            if name
            and name not in mapped_names
            and normalize_name(name) not in all_aliases
            and self._compute_match_rate(name, _NUMBER_PATTERN) > 0.9
        ]


def _detect_guest_ids(row_counts: dict[str, int]) -> list[str]:
    """Return the user ids that stand for any guest: a known word, or a known number with far more rows than a user."""
    non_user_ids = {*_GUEST_IDS, *NULL_MARKERS, ""}
    max_user_rows = max((row_count for user, row_count in row_counts.items() if user not in non_user_ids), default=0)
    numeric_id_threshold = max(10, 3 * max_user_rows)
    return [user for user in _GUEST_IDS if row_counts.get(user, 0) > (0 if user.isalpha() else numeric_id_threshold)]


def _select_inspected_columns(table: InputTable, spec: c.TableSpec) -> list[str]:
    """Return the table's first MAX_INSPECTED_COLUMNS column names, and any later ones that are mapped."""
    mapped_names = {name for names in table.map_columns(spec).values() for name in names}
    return [
        name for index, name in enumerate(table.column_names) if index < MAX_INSPECTED_COLUMNS or name in mapped_names
    ]


def _read_sample(tables: Sequence[InputTable], column_names: list[str]) -> tuple[dict[str, pa.Array], int]:
    """Return the first batches of the first, middle and last table as strings by column, and their row count."""
    chunks: dict[str, list[pa.Array]] = {name: [] for name in column_names}
    total_row_count = 0
    for index in sorted({0, len(tables) // 2, len(tables) - 1}):
        strings = _read_first_batch(tables[index], column_names)
        row_count = len(next(iter(strings.values()), []))
        total_row_count += row_count
        for name, column_chunks in chunks.items():
            column_chunks.append(strings.get(name, pa.repeat("", row_count)))
    return {name: pa.concat_arrays(column_chunks) for name, column_chunks in chunks.items()}, total_row_count


def _read_first_batch(table: InputTable, column_names: list[str]) -> dict[str, pa.Array]:
    """Return the strings of those of `column_names` that the table has and that can be converted to strings."""
    options = table.options.model_copy(update={"parts": [table.entry_name] if table.entry_name else []})
    strings = {}
    with open_tables(table.path, options) as streams:
        for stream in streams:
            for name in set(column_names).intersection(stream.first_batch.column_names):
                with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # such as a column of images
                    strings[name] = stream.first_batch.get_strings(name)
    return strings
