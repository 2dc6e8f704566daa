"""Reading a file as typed rows of a table, and rejects."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from facetrec.config.sources import ReadOptions, Source
from facetrec.reader.files import limits
from facetrec.reader.files.batch import LIST_SEPARATOR, RawBatch, ReasonMasks, is_blank, to_numpy_mask
from facetrec.reader.files.paths import EventLogSource, list_files
from facetrec.reader.formats.column_mapping import (
    CANCELLED_STATUSES,
    FAILED_STATUSES,
    PURCHASE_BEHAVIORS,
    is_return_behavior,
    normalize_name,
)
from facetrec.reader.formats.scanner import TableStream, open_tables
from facetrec.reader.parsing import rejects, values
from facetrec.reader.parsing.extractor import ID_COLUMNS, SHORT_COLUMNS, ColumnExtractor, ExtractedColumns
from facetrec.reader.parsing.ratings import RatingParser
from facetrec.reader.parsing.timestamps import TimestampParser
from facetrec.schema import columns
from facetrec.schema.columns import MISSING_TIMESTAMP, REJECTS_SCHEMA, TableSpec
from facetrec.schema.normalization import normalize_behavior, normalize_label
from facetrec.schema.user_id_format import UserIdFormat

_TEXT_PARSERS: dict[str, Callable[[str], str]] = {
    columns.CATEGORY: values.parse_category,
    columns.BRAND: normalize_label,
    columns.TITLE: normalize_label,
    columns.DESCRIPTION: values.clean_text,
    columns.REVIEW: values.clean_text,
}
_AMOUNT_PARSERS = {
    columns.PRICE: values.parse_amount,
    columns.QUANTITY: values.parse_amount,
    columns.BOOST: values.parse_boost,
}
# Why a row is skipped if a required column holds a null marker.
_NULL_MARKER_REASONS = {
    columns.USER: rejects.ANONYMOUS,
    columns.ITEM: rejects.NO_ITEM_EVENT,
    columns.RATING: rejects.NOT_RATED,
}
# A spreadsheet writes a long number as 4.00638E+12. R's 1e+05 is exact, so a small lower-case exponent is accepted.
_ROUNDED_ID_PATTERN = r"^\s*\d([.,]\d+)?(E\+\d\d|e\+(1[1-9]|[2-9]\d))\s*$"
_ROUNDED_TIMESTAMP_PATTERN = r"^\s*\d([.,]\d{1,6})?[Ee]\+\d\d\s*$"


class ParsedBatch(NamedTuple):
    rows: pa.Table  # with the schema of `make_empty_rows`, and without nulls
    rejects: pa.Table  # the rejected and the skipped rows, with REJECTS_SCHEMA


def read_file(file: UPath, source: Source, table: TableSpec, display_name: str | None = None) -> Iterator[ParsedBatch]:
    """Stream a file in bounded memory. Every non-empty row of it is in some batch's `rows` or `rejects`.

    With `RAW_EVENTS`, a row that reverses a purchase is in both. `display_name` replaces the file's path in errors and
    rejects.
    """
    with open_tables(file, source, display_name=display_name) as streams:
        for stream in streams:
            yield from map(BatchConverter(stream, source, table).convert, stream.batches)


def read_rows(source: Source, table: TableSpec) -> Iterator[pa.Table]:
    """Stream the usable rows of all the files of a source."""
    return (batch.rows for file in list_files(source) for batch in read_file(file, source, table))


def detect_user_id_format(source: Source, table: TableSpec) -> UserIdFormat:
    """Return the format of the user ids in the first batch of `source`'s first file."""
    return get_user_id_format(next(read_file(list_files(source)[0], source, get_raw_table(table)), None))


def get_user_id_format(first_batch: ParsedBatch | None) -> UserIdFormat:
    """Like `detect_user_id_format`, for a caller that has read that batch. It is None for an empty file."""
    return UserIdFormat.from_ids(first_batch.rows[columns.USER]) if first_batch else UserIdFormat.TEXT


def get_raw_table(table: TableSpec) -> TableSpec:
    """Return the table to read files as, so that `deduplicate` can convert their rows to `table`."""
    return columns.RAW_EVENTS if table == columns.EVENTS else table


def drop_reversals(rows: pa.Table) -> pa.Table:
    """Return the usable rows: `rows` without those that reverse a purchase, which are counted as skipped."""
    if columns.REVERSAL not in rows.column_names:
        return rows
    is_usable = pc.equal(rows[columns.REVERSAL], "")
    return rows if pc.all(is_usable).as_py() else rows.filter(is_usable)


def count_usable_rows(rows: pa.Table) -> int:
    return len(drop_reversals(rows))


def make_empty_rows(source: ReadOptions, table: TableSpec) -> pa.Table:
    """Return an empty table with the schema of `read_file`'s rows: the table's, and `sequence` if it is mapped."""
    if table in (columns.EVENTS, columns.RAW_EVENTS) and source.columns.get("sequence"):
        return table.schema.append(pa.field(columns.SEQUENCE, pa.float64())).empty_table()
    return table.schema.empty_table()


class BatchConverter:
    """Converts the consecutive batches of one table stream.

    It keeps what earlier batches have established: the column mapping, the order of day and month, and the scale.
    """

    def __init__(self, stream: TableStream, source: Source, table: TableSpec) -> None:
        self._display_name = stream.display_name
        self._format = stream.file_format
        self._table = table
        self._schema = make_empty_rows(source, table).schema
        self._target_behavior = getattr(source, "target", None)
        self._is_posted = isinstance(source, EventLogSource)
        self._rating_parser = RatingParser(getattr(source, "scale", None))
        self.timestamp_parser = TimestampParser(stream.file_format.time_format)
        self.extractor = ColumnExtractor(table, stream.file_format)

    def get_state(self) -> object:
        """Return a comparable value. Converters with equal states convert every later batch identically."""
        return (
            list(self.timestamp_parser.date_orders),
            self._rating_parser.scale,
            self._rating_parser.uses_words,
            self.extractor.get_state(),
        )

    def convert(self, batch: RawBatch) -> ParsedBatch:
        """Convert the stream's next batch."""
        extracted = self.extractor.extract(batch)
        blank_masks = {
            column: is_blank(extracted.strings[column])
            for column in self._table.required
            if column in extracted.strings
        }
        arrays, error_masks = self._parse_columns(extracted.strings, blank_masks, len(batch.line_numbers))
        error_masks = _add_rounded_ids(error_masks, extracted.original_ids)
        skip_masks = self._find_skipped_rows(arrays, extracted, blank_masks)
        reason_masks = batch.error_masks | skip_masks | error_masks
        if columns.REVERSAL in arrays:
            arrays[columns.REVERSAL] = _classify_reversals(reason_masks, extracted, len(batch.line_numbers))
        return self._separate_rejects(batch, pa.table(arrays, schema=self._schema), reason_masks)

    def _parse_columns(
        self, strings_by_column: dict[str, pa.Array], blank_masks: dict[str, np.ndarray], row_count: int
    ) -> tuple[dict[str, pa.Array], ReasonMasks]:
        """Return the values of every column of the schema, and the rows with an invalid value."""
        arrays = {}
        error_masks: ReasonMasks = {}
        for field in self._schema:
            column = field.name
            if column not in strings_by_column:  # the file lacks it, so each row has the value of an empty string
                default_values, _ = self._parse_column(field, pa.array([""]))
                arrays[column] = pa.repeat(default_values[0], row_count)
                continue
            strings = strings_by_column[column]
            if column in blank_masks:
                error_masks[f"no {column}"] = blank_masks[column]
            max_bytes = limits.MAX_ID_BYTES if column in SHORT_COLUMNS else limits.MAX_TEXT_BYTES
            is_too_long = pc.binary_length(strings).to_numpy() > max_bytes
            error_masks[f"{column} too long"] = is_too_long
            if is_too_long.any():
                strings = pc.if_else(is_too_long, "", strings)
            arrays[column], column_error_masks = self._parse_column(field, strings)
            error_masks |= column_error_masks
        return arrays, error_masks

    def _parse_column(self, field: pa.Field, strings: pa.Array) -> tuple[pa.Array, ReasonMasks]:
        """Return one column's values, and the rows in which it is invalid."""
        column = field.name
        if column in ID_COLUMNS:
            return strings, _find_list_values(column, strings)
        if column == columns.IS_POSTED:
            return pa.repeat(self._is_posted, len(strings)), {}
        if column == columns.TIMESTAMP and field.type == pa.int64():
            return self._parse_timestamps(strings)
        if column == columns.RATING:
            ratings, is_unreadable, is_off_scale = self._rating_parser.parse(strings)
            return ratings, {"unreadable rating": is_unreadable, rejects.RATING_OFF_SCALE: is_off_scale}
        if column == columns.BEHAVIOR:
            return values.map_distinct(strings, self._parse_behavior, pa.string()), {}
        if column in _AMOUNT_PARSERS:
            return values.map_distinct(strings, _AMOUNT_PARSERS[column], pa.float32()), {}
        if column == columns.SEQUENCE:
            numbers = values.parse_plain_numbers(pc.utf8_trim_whitespace(strings))
            return pa.array(np.nan_to_num(numbers)), {"unreadable sequence": np.isnan(numbers) & ~is_blank(strings)}
        if column == columns.AVAILABLE:
            return self._parse_availability(strings)
        return self._parse_text(column, strings), {}

    def _parse_timestamps(self, strings: pa.Array) -> tuple[pa.Array, ReasonMasks]:
        seconds = self.timestamp_parser.parse(strings)
        is_unreadable = np.isnan(seconds)
        is_out_of_range = self.timestamp_parser.is_out_of_range(seconds)
        if columns.TIMESTAMP in self._table.required:
            must_be_valid = np.ones(len(strings), bool)
        else:
            must_be_valid = ~is_blank(strings) & (seconds != MISSING_TIMESTAMP)

        error_masks = {}
        if not self._format.time_format and (values.may_contain(strings, "E+") or values.may_contain(strings, "e+")):
            error_masks[rejects.ROUNDED_NUMBER] = values.match_regex(strings, _ROUNDED_TIMESTAMP_PATTERN)
        error_masks[rejects.UNREADABLE_TIME] = is_unreadable & must_be_valid
        error_masks[rejects.TIME_OUT_OF_RANGE] = is_out_of_range & must_be_valid
        timestamps = np.where(is_unreadable | is_out_of_range, MISSING_TIMESTAMP, seconds).astype(np.int64)
        return pa.array(timestamps), error_masks

    def _parse_behavior(self, text: str) -> str:
        behavior = normalize_behavior(text)
        return self._format.behaviors.get(behavior, behavior)

    def _parse_availability(self, strings: pa.Array) -> tuple[pa.Array, ReasonMasks]:
        if self._format.unavailable_pattern and columns.AVAILABLE not in self._format.columns:
            return pa.array(~values.match_regex(strings, self._format.unavailable_pattern)), {}
        is_available = values.map_distinct(strings, values.parse_availability, pa.bool_())
        return is_available, {"unreadable availability": to_numpy_mask(is_available.is_null())}

    def _parse_text(self, column: str, strings: pa.Array) -> pa.Array:
        if self._format.html:
            strings = values.strip_html(strings)
        if column == columns.CATEGORY and self._format.category_separator:
            strings = pc.replace_substring(strings, self._format.category_separator, columns.CATEGORY_SEPARATOR)
        if column in _TEXT_PARSERS:
            return values.map_distinct(strings, _TEXT_PARSERS[column], pa.string())
        return strings

    def _find_skipped_rows(
        self, arrays: dict[str, pa.Array], extracted: ExtractedColumns, blank_masks: dict[str, np.ndarray]
    ) -> ReasonMasks:
        """Return the rows with a null marker in a required column and, for events, those that aren't interactions."""
        skip_masks = {
            reason: extracted.null_masks[column] & blank_masks[column]
            for column, reason in _NULL_MARKER_REASONS.items()
            if column in extracted.null_masks and column in blank_masks
        }
        if columns.BEHAVIOR not in arrays:
            return skip_masks

        reversal_masks = {rejects.RETURN: arrays[columns.QUANTITY].to_numpy() < 0}
        if columns.STATUS in extracted.strings:
            reversal_masks[rejects.CANCELLED] = _match_statuses(extracted, CANCELLED_STATUSES + FAILED_STATUSES)
        if not any(mask.any() for mask in (*reversal_masks.values(), blank_masks[columns.ITEM])):
            return skip_masks

        # Only a purchase can be reversed, and only a purchase must have an item.
        is_purchase = values.match_predicate(arrays[columns.BEHAVIOR], self._is_purchase)
        is_itemless_event = blank_masks[columns.ITEM] & ~is_purchase & ~blank_masks[columns.BEHAVIOR]
        is_itemless_event |= skip_masks.pop(rejects.NO_ITEM_EVENT, False)
        reversed_purchase_masks = {reason: mask & is_purchase for reason, mask in reversal_masks.items()}
        return {rejects.NO_ITEM_EVENT: is_itemless_event} | reversed_purchase_masks | skip_masks

    def _is_purchase(self, behavior: str) -> bool:
        if self._is_posted:  # the API has validated its events, and accepts a negative quantity only as a return
            return not is_return_behavior(behavior)
        is_configured = behavior in (self._target_behavior, self._format.behavior)
        return is_configured or normalize_name(behavior) in PURCHASE_BEHAVIORS

    def _separate_rejects(self, batch: RawBatch, rows: pa.Table, reason_masks: ReasonMasks) -> ParsedBatch:
        """Move the rows that have a reason to the rejects. A row with several gets the first in `reason_masks`."""
        reasons = [reason for reason, mask in reason_masks.items() if mask.any()]
        if not reasons:
            return ParsedBatch(rows, REJECTS_SCHEMA.empty_table())
        masks = np.stack([reason_masks[reason] for reason in reasons])  # [reason_count, row_count]
        is_unused = masks.any(axis=0)
        unused_indices = np.flatnonzero(is_unused)
        reason_indices = masks[:, unused_indices].argmax(axis=0)

        # Skipped rows may be most of a file, so only the rejected ones keep their text.
        is_error = ~np.isin(reasons, rejects.SKIP_REASONS)[reason_indices]
        error_texts = pc.utf8_slice_codeunits(batch.get_row_texts(unused_indices[is_error]), 0, limits.MAX_REJECT_CHARS)
        reject_columns = {
            "source": pa.repeat(self._display_name, len(unused_indices)),
            "row": batch.line_numbers[unused_indices],
            "reason": pa.array(reasons).take(reason_indices),
            "text": error_texts.take(pa.array(np.cumsum(is_error) - 1, mask=~is_error)).fill_null(""),
        }
        is_kept = ~is_unused
        if columns.REVERSAL in rows.column_names:
            is_kept |= pc.not_equal(rows[columns.REVERSAL], "").to_numpy()
        return ParsedBatch(rows.filter(is_kept), pa.table(reject_columns, schema=REJECTS_SCHEMA))


def _match_statuses(extracted: ExtractedColumns, statuses: list[str]) -> np.ndarray:
    return values.match_predicate(extracted.strings[columns.STATUS], lambda status: normalize_name(status) in statuses)


def _classify_reversals(reason_masks: ReasonMasks, extracted: ExtractedColumns, row_count: int) -> pa.Array:
    """Return the `reversal` column. A row that is unusable for another reason too reverses nothing."""
    reversals = pa.repeat("", row_count)
    if rejects.RETURN not in reason_masks:
        return reversals
    other_masks = [mask for reason, mask in reason_masks.items() if reason not in (rejects.RETURN, rejects.CANCELLED)]
    is_valid = ~np.any(other_masks, axis=0)
    if rejects.CANCELLED in reason_masks:
        is_cancelled = reason_masks[rejects.CANCELLED] & _match_statuses(extracted, CANCELLED_STATUSES)
        reversals = pc.if_else(is_valid & is_cancelled, columns.CANCELLATION, reversals)
    return pc.if_else(is_valid & reason_masks[rejects.RETURN], columns.RETURN, reversals)


def _find_list_values(column: str, strings: pa.Array) -> ReasonMasks:
    """Return the rows in which an id column holds a list of several values."""
    if not values.may_contain(strings, LIST_SEPARATOR):
        return {}
    return {f"{column} is a list": to_numpy_mask(pc.match_substring(strings, LIST_SEPARATOR))}


def _add_rounded_ids(error_masks: ReasonMasks, ids_by_column: dict[str, pa.Array]) -> ReasonMasks:
    """Return `error_masks` with the rows in which a spreadsheet rounded an id. That reason then comes first."""
    rounded_masks = [
        values.match_regex(ids, _ROUNDED_ID_PATTERN) for ids in ids_by_column.values() if values.may_contain(ids, "+")
    ]
    if not rounded_masks:
        return error_masks
    other_masks = dict(error_masks)
    is_rounded = np.any(rounded_masks, axis=0) | other_masks.pop(rejects.ROUNDED_NUMBER, False)
    return {rejects.ROUNDED_NUMBER: is_rounded} | other_masks
