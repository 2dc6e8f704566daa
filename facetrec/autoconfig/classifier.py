"""Classification of input tables as events, reviews or items, by their column names."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from upath import UPath

from facetrec.autoconfig.input_table import LOG_SECTIONS, MAX_INSPECTED_COLUMNS, InputTable
from facetrec.config.sources import ReadOptions
from facetrec.reader.files.batch import RawBatch
from facetrec.reader.formats.column_mapping import (
    GUESSED_ALIASES,
    FileFormat,
    get_configured_columns,
    index_column_names,
    normalize_name,
)
from facetrec.reader.formats.explode import explode_batch, find_list_column
from facetrec.reader.formats.scanner import open_tables
from facetrec.reader.tables.catalogue import CATEGORY_TREE, detect_catalogue_table
from facetrec.schema import columns as c

_LIST_DETECTION_ROWS = 1000  # values inspected to decide whether a column holds lists
_BASKET_COLUMN_NAMES = ("items", "products", "skus", "itemids", "productids", "basket", "lines")


def classify_file(path: UPath, options: ReadOptions) -> list[InputTable]:
    """Return the file's tables, each with its section. An empty file gives one table without columns.

    `options.header` is applied only if the file's first row names no item column, and `options.each` only to the
    tables that have that list.
    """
    base_options = options.model_copy(update={"header": [], "each": None})
    tables = list(_classify_tables(path, base_options, options.each))
    if options.header and not any(c.ITEM in table.with_options(columns={}).map_columns(c.ITEMS) for table in tables):
        tables = list(_classify_tables(path, options.model_copy(update={"each": None}), options.each))
    return tables or [InputTable(path, "", base_options, FileFormat(), [])]


def _classify_tables(path: UPath, options: ReadOptions, list_column: str | None) -> Iterator[InputTable]:
    with open_tables(path, options) as streams:
        for stream in streams:
            batch = stream.first_batch
            table = InputTable(path, stream.entry_name, options, stream.file_format, list(batch.column_names))
            if not stream.file_format.each:
                table = _apply_list_column(table, batch, list_column)
            table = _classify_table(table)
            # A README may have the word "item" between two commas, but its other lines have other field counts.
            if table.section == c.ITEMS.name and _is_mostly_malformed(batch):
                table = table._replace(section=None)
            yield table


def _is_mostly_malformed(batch: RawBatch) -> bool:
    has_error = np.any([np.zeros(len(batch.line_numbers), bool), *batch.error_masks.values()], axis=0)
    return 2 * has_error.sum() > has_error.size


def _apply_list_column(table: InputTable, batch: RawBatch, list_column: str | None) -> InputTable:
    """Return `table` with `each` set, if it has the user's `list_column` or is a log whose items are in a list."""
    if list_column:
        has_list_column = find_list_column(table.column_names, list_column)
        return _explode_table(table, batch, list_column) if has_list_column else table

    flat_table = _classify_table(table)
    item_columns = flat_table.map_columns(c.EVENTS).get(c.ITEM)
    searched_names = item_columns if item_columns and flat_table.section in LOG_SECTIONS else table.column_names
    for name in _find_list_columns(batch, searched_names):
        exploded_table = _explode_table(table, batch, name)
        classified_table = _classify_table(exploded_table)
        item_column = classified_table.map_columns(c.EVENTS).get(c.ITEM, [""])[0]
        has_basket_name = [name] == item_columns or normalize_name(name.rpartition(".")[2]) in _BASKET_COLUMN_NAMES
        holds_item_ids = item_column == name and has_basket_name
        holds_item_records = item_column.startswith(f"{name}.")
        if classified_table.section in LOG_SECTIONS and (holds_item_ids or holds_item_records):
            return exploded_table
    return table


def _explode_table(table: InputTable, batch: RawBatch, list_column: str) -> InputTable:
    column_names = list(explode_batch(batch, list_column).column_names)
    return table.with_options(each=list_column)._replace(column_names=column_names)


def _find_list_columns(batch: RawBatch, column_names: list[str], max_depth: int = 2) -> Iterator[str]:
    """Yield those of `column_names` that hold lists, each after the list columns that are nested in it."""
    for name in column_names[:MAX_INSPECTED_COLUMNS]:
        if name not in batch.column_names or not any(map(_is_list, batch.get_values(name)[:_LIST_DETECTION_ROWS])):
            continue
        if max_depth > 1:
            exploded_batch = explode_batch(batch, name)
            nested_names = [nested for nested in exploded_batch.column_names if nested.startswith(f"{name}.")]
            yield from _find_list_columns(exploded_batch, nested_names, max_depth - 1)
        yield name


def _is_list(value: Any) -> bool:
    """Return whether `value` is a list, or a string in square brackets."""
    return isinstance(value, list) or (isinstance(value, str) and value.startswith("[") and value.endswith("]"))


def _classify_table(table: InputTable) -> InputTable:
    """Return `table` with its section and the guessed columns that the section needs."""
    table = _drop_absent_columns(table)
    event_columns = table.map_columns(c.EVENTS)
    mapped_columns = table.map_columns(c.ITEMS) | event_columns
    guessed_columns = _guess_columns(table, event_columns, mapped_columns)

    guessed_table = table.with_default_columns(guessed_columns)
    section = _infer_section(guessed_table)
    is_user_guessed = c.USER in guessed_columns
    if section in LOG_SECTIONS and (not is_user_guessed or _has_event_columns(guessed_table, mapped_columns)):
        return guessed_table._replace(section=section)
    if section is None and is_user_guessed:
        return guessed_table

    catalogue_columns = {
        column: source_column
        for column, source_column in guessed_columns.items()
        if column in (c.ITEM, c.TITLE) and column not in mapped_columns
    }
    table = table.with_default_columns(catalogue_columns)
    return table._replace(section=_infer_section(table))


def _drop_absent_columns(table: InputTable) -> InputTable:
    """Return `table` without the entries of its `columns` option that name a source column that it lacks."""
    available_names = index_column_names(table.column_names, table.file_format)
    configured_columns = get_configured_columns(table.options)
    columns = {
        column: value
        for column, value in table.options.columns.items()
        if all(normalize_name(source_column) in available_names for source_column in configured_columns[column])
    }
    return table.with_options(columns=columns)


def _guess_columns(
    table: InputTable, event_columns: dict[str, list[str]], mapped_columns: dict[str, list[str]]
) -> dict[str, str]:
    """Return a source column, matched by an ambiguous alias, for each column that has none."""
    available_names = index_column_names(table.column_names, table.file_format)
    guessed_columns = {}
    for column, aliases in GUESSED_ALIASES.items():
        # A catalogue's `id` is its item, but a log's is not, so the item is guessed unless it is mapped for a log.
        is_mapped = column in (event_columns if column == c.ITEM else mapped_columns)
        source_columns = [available_names[alias] for alias in aliases if alias in available_names]
        if source_columns and not is_mapped:
            guessed_columns[column] = source_columns[0]
    return guessed_columns


def _has_event_columns(table: InputTable, mapped_columns: dict[str, list[str]]) -> bool:
    """Return whether a table whose user column is only a guess has other signs of being a log."""
    event_columns = table.map_columns(c.EVENTS)
    has_action = bool(
        event_columns.keys() & {c.BEHAVIOR, c.ORDER, c.QUANTITY} or table.options.behavior or table.file_format.each
    )
    return has_action and (c.TIMESTAMP in event_columns or c.TITLE not in mapped_columns)


def _infer_section(table: InputTable) -> str | None:
    event_columns = table.map_columns(c.EVENTS)
    review_columns = table.map_columns(c.REVIEWS)
    item_columns = table.map_columns(c.ITEMS)

    def has_unambiguous(column: str, ambiguous_name: str) -> bool:
        # `type`, `order` and `rating` are columns of catalogues too.
        return (
            column in event_columns
            and event_columns[column] != review_columns.get(c.RATING)
            and normalize_name(event_columns[column][0]) != ambiguous_name
        )

    has_behavior = has_unambiguous(c.BEHAVIOR, "type")
    has_order = has_unambiguous(c.ORDER, "order")
    has_timestamp = c.TIMESTAMP in event_columns
    has_user_or_session = c.USER in event_columns or c.SESSION in event_columns
    descriptive_columns = item_columns.keys() & {c.TITLE, c.DESCRIPTION, c.CATEGORY}

    if c.RATING in table.options.columns:
        return c.REVIEWS.name
    if has_behavior and has_timestamp:
        return c.EVENTS.name
    if c.RATING in review_columns and (c.USER in review_columns or not descriptive_columns):
        return c.REVIEWS.name
    if c.ITEM in event_columns and (has_user_or_session or (has_order and has_timestamp)):
        return c.EVENTS.name
    if c.ITEM not in event_columns:  # its `id` and `name` may be those of users or orders
        if has_order or re.search("(?i)user|customer", table.entry_name or table.path.name):
            return None
        has_only_name = descriptive_columns == {c.TITLE} and normalize_name(item_columns[c.TITLE][0]) == "name"
        if c.USER in event_columns and (has_only_name or not descriptive_columns):
            return None
    if c.ITEM in item_columns or detect_catalogue_table(table.column_names, table.file_format) is CATEGORY_TREE:
        return c.ITEMS.name
    return None
