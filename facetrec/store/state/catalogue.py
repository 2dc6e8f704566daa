"""The validated catalogue with the items that were removed from it, and the shop API's copy of the last valid one."""

import time
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from facetrec.config.sources import ItemSource
from facetrec.reader.parsing.rejects import check_rejected, filter_errors
from facetrec.reader.tables.catalogue import STOCK_COUNT, read_items_with_stock_counts
from facetrec.schema import columns as c
from facetrec.store.io.atomic import write_atomically
from facetrec.store.io.parquet import read_table, write_table
from facetrec.store.layout import RootLayout
from facetrec.store.state.catalogue_history import check_not_truncated, exclude_items, read_known_items
from facetrec.store.state.event_log import EventLog

_IS_REMOVED = "removed"
_ROW_SCHEMA = c.ITEMS.schema.append(pa.field(STOCK_COUNT, pa.float64()))
_STORED_SCHEMA = _ROW_SCHEMA.append(pa.field(_IS_REMOVED, pa.bool_())).with_metadata({"format": "1"})


class Catalogue(NamedTuple):
    """Both tables have the columns of ITEMS and STOCK_COUNT. A null count means that the row's values are unknown."""

    rows: pa.Table
    removed_rows: pa.Table  # the last row of each item that an earlier catalogue had and this one lacks
    read_time: float  # when the read of the files began, in epoch seconds

    @classmethod
    def load(cls, layout: RootLayout, source: ItemSource | None, allow_removals: bool = False) -> Self:
        """Read and validate `source`. None gives an empty catalogue.

        Raises InputError if too many rows are rejected or, unless `allow_removals` is set, if it looks truncated.
        """
        read_time = time.time()
        if source is None:
            return cls.create_empty()
        rows, rejects = read_items_with_stock_counts(source)
        errors = filter_errors(rejects)
        check_rejected(source, c.ITEMS, len(rows) + len(errors), len(errors), errors)
        published_items = read_known_items(layout)
        stored_rows = _read_stored_rows(layout)
        if not allow_removals:
            check_not_truncated(published_items if len(published_items) else _select_current(stored_rows), rows)
        return cls(rows, _find_removed_rows(rows, stored_rows, published_items), read_time)

    @classmethod
    def from_rows(cls, layout: RootLayout, rows: pa.Table, read_time: float) -> Self:
        """Add the root's removed items to `rows` from `read_items_with_stock_counts`. Nothing is validated."""
        return cls(rows, _find_removed_rows(rows, _read_stored_rows(layout), read_known_items(layout)), read_time)

    @classmethod
    def create_empty(cls) -> Self:
        return cls(_ROW_SCHEMA.empty_table(), _ROW_SCHEMA.empty_table(), time.time())

    @classmethod
    def load_last_valid(cls, layout: RootLayout) -> Self | None:
        """Return the catalogue that was last saved, else the ids and availability of the last published one."""
        rows = _select_current(_read_stored_rows(layout))
        if not len(rows):
            rows = _expand_known_items(read_known_items(layout))
        return cls.from_rows(layout, rows, time.time()) if len(rows) else None

    @property
    def items(self) -> pa.Table:
        """The current rows, with the schema of ITEMS."""
        return self.rows.select(c.ITEMS.schema.names)

    def save(self, layout: RootLayout) -> None:
        """Store this catalogue, without descriptions, as the last valid one. The caller holds the event log's lock."""
        tables = []
        for rows, is_removed in ((self.rows, False), (self.removed_rows, True)):
            columns = dict(zip(rows.column_names, rows.columns, strict=True))
            columns[c.DESCRIPTION] = pa.repeat("", len(rows))
            columns[_IS_REMOVED] = pa.repeat(is_removed, len(rows))
            tables.append(pa.table(columns, schema=_STORED_SCHEMA))
        with write_atomically(_get_stored_file(layout)) as staged_file:
            write_table(staged_file, pa.concat_tables(tables))


def _get_stored_file(layout: RootLayout) -> UPath:
    return UPath(EventLog(layout).directory / "catalogue.parquet")


def _read_stored_rows(layout: RootLayout) -> pa.Table:
    file = _get_stored_file(layout)
    if not file.exists():
        return _STORED_SCHEMA.empty_table()
    return read_table(file, required_columns=_STORED_SCHEMA.names).replace_schema_metadata()


def _select_current(stored_rows: pa.Table) -> pa.Table:
    return stored_rows.filter(pc.invert(stored_rows[_IS_REMOVED])).select(_ROW_SCHEMA.names)


def _find_removed_rows(rows: pa.Table, stored_rows: pa.Table, published_items: pa.Table) -> pa.Table:
    """Return a row for each item that `rows` lacks, and that the shop API has seen or a refresh has published."""
    removed_rows = exclude_items(stored_rows, rows).select(_ROW_SCHEMA.names)
    other_removed_items = exclude_items(exclude_items(published_items, rows), removed_rows)
    return pa.concat_tables([removed_rows, _expand_known_items(other_removed_items)])


def _expand_known_items(known_items: pa.Table) -> pa.Table:
    """Convert the result of `read_known_items` to rows with blank attributes and a null stock count."""
    row_count = len(known_items)
    columns = {
        field.name: pa.repeat(pa.scalar("" if field.type == pa.string() else 0, field.type), row_count)
        for field in c.ITEMS.schema
        if field.name != c.AVAILABLE
    }
    columns[c.ITEM] = known_items[c.ITEM]
    columns[c.AVAILABLE] = known_items[c.AVAILABLE]
    columns[STOCK_COUNT] = pa.nulls(row_count, pa.float64())
    return pa.table(columns, schema=_ROW_SCHEMA)
