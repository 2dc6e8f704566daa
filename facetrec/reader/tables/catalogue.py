"""Merging any mix of item tables, dated snapshots, property logs and category trees into one row per item."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.files.batch import ReasonMasks, is_blank
from facetrec.reader.files.paths import list_files
from facetrec.reader.formats.column_mapping import (
    COLUMN_ALIASES,
    FileFormat,
    find_columns,
    find_missing_columns,
    normalize_name,
)
from facetrec.reader.formats.scanner import TableStream, open_tables
from facetrec.reader.parsing import values
from facetrec.reader.parsing.converter import BatchConverter, ParsedBatch
from facetrec.reader.parsing.rejects import make_no_rows_error
from facetrec.reader.parsing.timestamps import TimestampParser
from facetrec.reader.tables import large_strings
from facetrec.reader.tables.deduplication import select_last_per_key, sort_rows
from facetrec.reader.tables.log_prices import LogPrices
from facetrec.schema.columns import (
    AVAILABLE,
    BOOST,
    BRAND,
    CATEGORY,
    CATEGORY_SEPARATOR,
    DESCRIPTION,
    ITEM,
    ITEMS,
    PRICE,
    REJECTS_SCHEMA,
    TIMESTAMP,
    TITLE,
    TableSpec,
)

STOCK_COUNT = "stock_count"  # the number in the file's `available` column, or 0 if it has a word or nothing
_STOCK_COUNT_FIELD = pa.field(STOCK_COUNT, pa.float64())
_COUNTED_ITEMS_SCHEMA = ITEMS.schema.append(_STOCK_COUNT_FIELD)

_PROPERTY = "property"
_VALUE = "value"
_PARENT = "parent"

ITEM_PROPERTIES = TableSpec(
    "item properties",
    pa.schema({ITEM: pa.string(), _PROPERTY: pa.string(), TIMESTAMP: pa.int64(), _VALUE: pa.string()}),
    required=(ITEM, _PROPERTY),
)
CATEGORY_TREE = TableSpec(
    "category tree", pa.schema({CATEGORY: pa.string(), _PARENT: pa.string()}), required=(CATEGORY,)
)
# The timestamp stays a string, so that an unreadable one doesn't reject the item.
DATED_ITEMS = TableSpec(ITEMS.name, ITEMS.schema.append(pa.field(TIMESTAMP, pa.string())), ITEMS.required)

_ATTRIBUTES = [column for column in _COUNTED_ITEMS_SCHEMA.names if column != ITEM]
_ATTRIBUTE_BY_ALIAS = {alias: column for column in _ATTRIBUTES for alias in COLUMN_ALIASES.get(column, ())}
_TEXT_ATTRIBUTES = (TITLE, DESCRIPTION, CATEGORY, BRAND)  # in dated rows, an empty one doesn't replace an earlier one
# Of an item's conflicting values, the one with the highest priority is kept. For a string, that is its length.
_PRIORITY_FUNCTIONS = {AVAILABLE: pc.invert, PRICE: pc.abs, BOOST: pc.abs, STOCK_COUNT: pc.abs}
_UNPRICED_OFFSET_SECONDS = 1e12  # larger than any timestamp


def detect_catalogue_table(names: Sequence[str], file_format: FileFormat) -> TableSpec:
    """Return what a catalogue file with these column names holds: ITEMS, DATED_ITEMS, ITEM_PROPERTIES or a tree."""
    if {ITEM, _PROPERTY, _VALUE} <= find_columns(names, ITEM_PROPERTIES, file_format).keys():
        return ITEM_PROPERTIES
    has_item_column = not find_missing_columns(find_columns(names, ITEMS, FileFormat()), ITEMS, file_format)
    if {CATEGORY, _PARENT} <= find_columns(names, CATEGORY_TREE, file_format).keys() and not has_item_column:
        return CATEGORY_TREE
    return DATED_ITEMS if TIMESTAMP in find_columns(names, DATED_ITEMS, file_format) else ITEMS


def read_items(source: Source) -> ParsedBatch:
    """Read a whole catalogue, with one row per item, sorted by id.

    Of an item's dated rows, only the latest are used. Where the remaining rows conflict, the item gets the longest
    strings and the highest price, and it is unavailable if any row says so. With `from_log`, `LogPrices` gives
    the price.
    """
    rows, rejects = read_items_with_stock_counts(source)
    return ParsedBatch(rows.select(ITEMS.schema.names), rejects)


def read_items_with_stock_counts(source: Source) -> ParsedBatch:
    """Return the result of `read_items`, with the additional column STOCK_COUNT."""
    builder = _CatalogueBuilder(source)
    for file in list_files(source):
        with open_tables(file, source) as streams:
            for stream in streams:
                builder.add_stream(stream)
    return builder.build()


class _ItemConverter(BatchConverter):
    """Converts rows of items, and adds the column STOCK_COUNT."""

    def __init__(self, stream: TableStream, source: Source, table: TableSpec) -> None:
        super().__init__(stream, source, table)
        self._schema = self._schema.append(_STOCK_COUNT_FIELD)

    def _parse_columns(
        self, strings_by_column: dict[str, pa.Array], blank_masks: dict[str, np.ndarray], row_count: int
    ) -> tuple[dict[str, pa.Array], ReasonMasks]:
        arrays, error_masks = super()._parse_columns(strings_by_column, blank_masks, row_count)
        if AVAILABLE in strings_by_column:
            arrays[STOCK_COUNT] = values.map_distinct(strings_by_column[AVAILABLE], _parse_stock_count, pa.float64())
        else:
            arrays[STOCK_COUNT] = pa.repeat(0.0, row_count)
        return arrays, error_masks


class _CatalogueBuilder:
    """Collects the rows of a catalogue's files by their kind, and merges them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._is_log = getattr(source, "from_log", False)
        self._undated_rows = {table: [table.schema.empty_table()] for table in (ITEM_PROPERTIES, CATEGORY_TREE)}
        self._undated_rows[ITEMS] = [_COUNTED_ITEMS_SCHEMA.empty_table()]
        self._log_prices = LogPrices() if self._is_log else None
        self._history = _AttributeHistory(self._log_prices)
        self._rejects = [REJECTS_SCHEMA.empty_table()]

    def add_stream(self, stream: TableStream) -> None:
        table = detect_catalogue_table(stream.first_batch.column_names, stream.file_format)
        converter_class = _ItemConverter if table in (ITEMS, DATED_ITEMS) else BatchConverter
        converter = converter_class(stream, self._source, table)
        timestamp_parser = TimestampParser(stream.file_format.time_format)
        for rows, rejects in map(converter.convert, stream.batches):
            if table is DATED_ITEMS:
                mapped_columns = list(converter.extractor.column_mapping)
                if AVAILABLE in mapped_columns:
                    mapped_columns.append(STOCK_COUNT)
                self._history.add_rows(rows, mapped_columns, timestamp_parser, stream.display_name)
            else:
                self._undated_rows[table].append(_map_property_names(rows) if table is ITEM_PROPERTIES else rows)
            if table is ITEMS and self._log_prices:
                self._log_prices.add_lines(rows, np.zeros(len(rows)))
            if not self._is_log:  # a log's rejects are counted in its own section
                self._rejects.append(rejects)

    def build(self) -> ParsedBatch:
        items = pa.concat_tables(self._undated_rows[ITEMS])
        properties = pa.concat_tables(self._undated_rows[ITEM_PROPERTIES])
        tree = pa.concat_tables(self._undated_rows[CATEGORY_TREE])
        rejects = pa.concat_tables(self._rejects)
        if not any(map(len, (items, properties, tree, rejects, *self._history.default_rows))):
            raise make_no_rows_error(self._source, ITEMS)

        items = pa.concat_tables([items, _convert_properties_to_items(properties), *self._history.default_rows])
        items = _merge_item_rows(items, self._history.select_latest_values())
        _check_total_id_bytes(items)
        if self._log_prices:
            items = _replace_prices(items, self._log_prices.estimate_prices())
        items = _mark_unavailable(items, getattr(self._source, "not_for_sale", []))
        return ParsedBatch(_expand_category_paths(items, tree) if len(tree) else items, rejects)


class _AttributeHistory:
    """Reduces dated rows to the distinct values of each item's attributes, each with its latest timestamp."""

    def __init__(self, log_prices: LogPrices | None) -> None:
        self.default_rows: list[pa.Table] = []  # of ITEMS: the dated items' ids, with default attributes
        self._log_prices = log_prices  # None unless the rows are the lines of a log
        self._values_by_attribute: dict[str, list[pa.Table]] = defaultdict(list)
        self._timestamp_error: InputError | None = None

    def add_rows(
        self, rows: pa.Table, mapped_columns: Sequence[str], timestamp_parser: TimestampParser, display_name: str
    ) -> None:
        """Add rows of DATED_ITEMS. Only the attributes among `mapped_columns`, which the file has, are recorded."""
        if not len(rows):
            return
        try:
            seconds = _parse_row_timestamps(rows[TIMESTAMP].combine_chunks(), timestamp_parser)
        except InputError as error:  # deferred, since it only matters if an item's rows differ
            seconds = np.zeros(len(rows))
            self._timestamp_error = InputError(f"Can't read {display_name}: {error}.", config_keys=error.config_keys)
        if self._log_prices:
            self._log_prices.add_lines(rows, seconds)
            # A line without a price is a note, such as "damaged", and any sale takes precedence.
            seconds = np.where(rows[PRICE].to_numpy() > 0, seconds, seconds - _UNPRICED_OFFSET_SECONDS)

        self.default_rows.append(_make_default_rows(rows[ITEM].unique()))
        for attribute in set(mapped_columns).intersection(_ATTRIBUTES):
            attribute_rows = rows.select([ITEM, attribute]).append_column(TIMESTAMP, pa.array(seconds))
            if attribute in _TEXT_ATTRIBUTES:
                attribute_rows = attribute_rows.filter(pc.not_equal(attribute_rows[attribute], ""))
            if len(attribute_rows):
                self._values_by_attribute[attribute].append(_aggregate_max_timestamp(attribute_rows, [ITEM, attribute]))

    def select_latest_values(self) -> dict[str, pa.Table]:
        """Return, for each attribute, a table of items and the values that they have at their latest timestamp."""
        latest_values = {}
        for attribute, tables in self._values_by_attribute.items():
            rows = _aggregate_max_timestamp(pa.concat_tables(tables), [ITEM, attribute])
            item_timestamps = _aggregate_max_timestamp(rows, [ITEM])
            if self._timestamp_error and len(item_timestamps) < len(rows):
                raise self._timestamp_error
            item_indices = pc.index_in(rows[ITEM], item_timestamps[ITEM].combine_chunks())
            is_latest = pc.equal(rows[TIMESTAMP], item_timestamps[TIMESTAMP].take(item_indices))
            latest_values[attribute] = rows.filter(is_latest).select([ITEM, attribute])
        return latest_values


def _parse_stock_count(text: str) -> float:
    """Parse the number at the end of `text`, which may join several columns. Returns 0 if there is none."""
    stock_count = values.parse_number(text.strip().rpartition(" ")[2])
    return 0.0 if math.isnan(stock_count) else stock_count


def _parse_row_timestamps(strings: pa.Array, parser: TimestampParser) -> np.ndarray:
    """Return epoch seconds, with 0 for an unreadable timestamp. Raises InputError if most are unreadable."""
    seconds = parser.parse(strings)
    is_unreadable = np.isnan(seconds) & ~is_blank(strings)
    if 2 * is_unreadable.sum() > len(strings):
        example = strings[is_unreadable.argmax()].as_py()[:40]
        raise InputError(
            f"an item's rows differ, and the latest is unknown because {example!r} is not a timestamp; "
            "set `time_format`, or `columns: {timestamp: []}` to merge the rows",
            config_keys=["time_format", "columns"],
        )
    return np.nan_to_num(seconds)


def _aggregate_max_timestamp(rows: pa.Table, keys: list[str]) -> pa.Table:
    """Return the distinct values of `keys`, each with its latest timestamp."""
    if rows.nbytes > large_strings.CHUNK_BYTES:  # `group_by` is faster, but puts each key column into one array
        return select_last_per_key(sort_rows(rows, [*keys, TIMESTAMP]), keys).select([*keys, TIMESTAMP])
    groups = rows.group_by(keys).aggregate([(TIMESTAMP, "max")])
    return groups.select([*keys, f"{TIMESTAMP}_max"]).rename_columns([*keys, TIMESTAMP])


def _make_default_rows(ids: pa.Array) -> pa.Table:
    """Return rows of ITEMS that have these ids and no other information."""
    default_values = {pa.string(): "", pa.bool_(): True, pa.float32(): 0, pa.float64(): 0}
    arrays = {ITEM: ids}
    for attribute in _ATTRIBUTES:
        data_type = _COUNTED_ITEMS_SCHEMA.field(attribute).type
        arrays[attribute] = pa.repeat(pa.scalar(default_values[data_type], data_type), len(ids))
    return pa.table(arrays)


def _map_property_names(rows: pa.Table) -> pa.Table:
    """Rename each row's property to the attribute that it is an alias of, and drop the rows of other properties."""
    attributes = values.map_distinct(
        rows[_PROPERTY], lambda name: _ATTRIBUTE_BY_ALIAS.get(normalize_name(name)), pa.string()
    )
    return rows.set_column(rows.column_names.index(_PROPERTY), _PROPERTY, attributes).drop_null()


def _convert_properties_to_items(properties: pa.Table) -> pa.Table:
    """Return a row of ITEMS for the latest value of each property of each item."""
    latest_rows = select_last_per_key(sort_rows(properties, properties.column_names), [ITEM, _PROPERTY])
    arrays = {
        attribute: pc.if_else(pc.equal(latest_rows[_PROPERTY], attribute), latest_rows[_VALUE], "")
        for attribute in _ATTRIBUTES
    }
    arrays[CATEGORY] = values.map_distinct(arrays[CATEGORY], values.parse_category, pa.string())
    arrays[STOCK_COUNT] = values.map_distinct(arrays[AVAILABLE], _parse_stock_count, pa.float64())
    arrays[AVAILABLE] = values.map_distinct(arrays[AVAILABLE], values.parse_availability, pa.bool_()).fill_null(True)
    arrays[PRICE] = values.map_distinct(arrays[PRICE], values.parse_amount, pa.float32())
    arrays[BOOST] = values.map_distinct(arrays[BOOST], values.parse_boost, pa.float32())
    return pa.table({ITEM: latest_rows[ITEM]} | arrays, schema=_COUNTED_ITEMS_SCHEMA)


def _merge_item_rows(items: pa.Table, extra_values: dict[str, pa.Table]) -> pa.Table:
    """Merge the rows of each item. `extra_values` holds more (item, value) rows for some attributes."""
    if not extra_values and pc.count_distinct(items[ITEM].cast(pa.large_string())).as_py() == len(items):
        return sort_rows(items, [ITEM])
    arrays = {}
    for attribute in _ATTRIBUTES:
        rows = items.select([ITEM, attribute])
        if attribute in extra_values:
            rows = pa.concat_tables([rows, extra_values[attribute]])
        compute_priority = _PRIORITY_FUNCTIONS.get(attribute, pc.utf8_length)
        rows = rows.append_column("priority", compute_priority(rows[attribute]))
        best_rows = select_last_per_key(sort_rows(rows, [ITEM, "priority", attribute]), [ITEM])
        arrays[ITEM] = best_rows[ITEM]  # the same for every attribute
        arrays[attribute] = best_rows[attribute]
    return pa.table(arrays, schema=_COUNTED_ITEMS_SCHEMA)


def _check_total_id_bytes(items: pa.Table) -> None:
    if pc.sum(pc.binary_length(items[ITEM]), min_count=0).as_py() > limits.MAX_CATALOGUE_ID_BYTES:
        raise InputError(
            f"The catalogue's ids take over {limits.MAX_CATALOGUE_ID_BYTES:,} bytes together, which is the limit."
        )


def _replace_prices(items: pa.Table, prices: pa.Table) -> pa.Table:
    """Return `items` with the price of each item that is in `prices`."""
    new_prices = prices[PRICE].take(pc.index_in(items[ITEM], prices[ITEM].combine_chunks()))
    return items.set_column(items.column_names.index(PRICE), PRICE, pc.coalesce(new_prices, items[PRICE]))


def _mark_unavailable(items: pa.Table, ids: Sequence[str]) -> pa.Table:
    if not ids:
        return items
    is_available = pc.and_not(items[AVAILABLE], pc.is_in(items[ITEM], pa.array(ids)))
    return items.set_column(items.column_names.index(AVAILABLE), AVAILABLE, is_available)


def _expand_category_paths(items: pa.Table, tree: pa.Table) -> pa.Table:
    """Replace each item's category by its path from the root of `tree`. A path stops before it would form a cycle."""
    tree = sort_rows(tree, [CATEGORY, _PARENT])
    parents = dict(zip(tree[CATEGORY].to_pylist(), map(values.parse_category, tree[_PARENT].to_pylist()), strict=True))

    def build_path(category: str) -> str:
        levels = [category]
        while len(levels) < limits.MAX_NESTING_DEPTH:
            parent = parents.get(levels[0])
            if not parent or parent in levels:
                break
            levels.insert(0, parent)
        return CATEGORY_SEPARATOR.join(levels)

    paths = values.map_distinct(items[CATEGORY], build_path, pa.string())
    return items.set_column(items.column_names.index(CATEGORY), CATEGORY, paths)
