"""Overrides of an item's availability, from the shop API's `PATCH /items/{item}`.

An override stores the item's stock level: its availability and stock count in the catalogue. It holds until the next
override of that item, or until the catalogue has another stock level for it. A missing row expires no override,
because the file may be only partly written.
"""

import time
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from facetrec.reader.tables.catalogue import STOCK_COUNT
from facetrec.reader.tables.deduplication import sort_rows
from facetrec.schema import columns as c
from facetrec.store.io.jsonl import Record, read_records, write_records
from facetrec.store.layout import RootLayout
from facetrec.store.state.catalogue import Catalogue
from facetrec.store.state.event_log import EventLog, compute_key

_OVERRIDE_FORMAT = 2
_STOCK_LEVEL = "stock"  # [available, stock count], or null if unknown; the item's next row then provides it
_IS_REMOVED = "removed"  # whether the item's row has been missing ever since the override
_RECEIVED_AT = "received"  # in epoch seconds
_ROW_HASH = "row"  # format 1 has `hash_catalogue_row` of the item's row instead of _STOCK_LEVEL and _IS_REMOVED
_REQUIRED_FIELDS = (c.ITEM, c.AVAILABLE)
_UNLISTED_ROW = {c.AVAILABLE: True, STOCK_COUNT: 0.0}  # stands for an item that no catalogue has had


def make_override(catalogue: Catalogue, item: str, is_available: bool) -> Record:
    """Return the record that makes `item` available or unavailable from now on."""
    row = _get_rows(catalogue.rows, [item]).get(item)
    removed_row = _get_rows(catalogue.removed_rows, [item]).get(item)
    return {
        "format": _OVERRIDE_FORMAT,
        c.ITEM: item,
        c.AVAILABLE: is_available,
        _STOCK_LEVEL: _get_stock_level(row or removed_row or _UNLISTED_ROW),
        _IS_REMOVED: removed_row is not None,
        _RECEIVED_AT: time.time(),
    }


def resolve_overrides(catalogue: Catalogue, overrides: Collection[Record]) -> dict[str, bool]:
    """Return the availability of each item that one of `overrides`, oldest first, decides instead of the catalogue.

    The shop API, training, `refresh` and `score` all use this. An override can't make an item available that no
    catalogue has had, or whose row was removed after the override.
    """
    active_overrides = _select_active_overrides(catalogue, overrides)
    listed_items = set(catalogue.rows[c.ITEM].filter(_match_items(catalogue.rows, active_overrides)).to_pylist())
    return {
        item: override[c.AVAILABLE]
        for item, override in active_overrides.items()
        if item in listed_items or override.get(_IS_REMOVED) or not override[c.AVAILABLE]
    }


def read_overrides(layout: RootLayout) -> list[Record]:
    return list(read_records(EventLog(layout).stock_overrides_file, _REQUIRED_FIELDS))


def delete_expired_overrides(layout: RootLayout, catalogue: Catalogue) -> None:
    """Keep only the active overrides, so that no other applies again when a stock level changes back.

    It also migrates those in format 1. `catalogue` must be valid, and the caller must not hold the event log's lock.
    """
    event_log = EventLog(layout)
    if not event_log.stock_overrides_file.exists():
        return
    with event_log.lock():
        overrides = read_overrides(layout)
        active_overrides = list(_select_active_overrides(catalogue, overrides).values())
        if active_overrides != overrides:
            write_records(event_log.stock_overrides_file, active_overrides)


def apply_overrides(layout: RootLayout, catalogue: Catalogue) -> pa.Table:
    """Return the catalogue's items, with the root's overrides applied to `available`.

    An overridden item that the catalogue lacks gets a row whose other attributes are null.
    """
    items = catalogue.items
    availability = resolve_overrides(catalogue, read_overrides(layout))
    if not availability:
        return items
    available_items = [item for item, is_available in availability.items() if is_available]
    is_overridden = _match_items(items, availability)
    is_available = pc.if_else(is_overridden, _match_items(items, available_items), items[c.AVAILABLE])
    updated_items = items.set_column(items.column_names.index(c.AVAILABLE), c.AVAILABLE, is_available)

    unlisted_items = availability.keys() - set(items[c.ITEM].filter(is_overridden).to_pylist())
    added_rows = [{c.ITEM: item, c.AVAILABLE: availability[item]} for item in unlisted_items]
    return sort_rows(pa.concat_tables([updated_items, pa.Table.from_pylist(added_rows, items.schema)]), [c.ITEM])


def hash_catalogue_row(row: Record) -> str:
    """Return the hash that an override in format 1 stores: that of the non-empty values of a row of ITEMS."""
    return compute_key(sorted((column, value) for column, value in row.items() if value and column != STOCK_COUNT))


def _select_active_overrides(catalogue: Catalogue, overrides: Collection[Record]) -> dict[str, Record]:
    """Map each item to its latest override, updated for `catalogue`, unless that has expired."""
    latest_overrides = {override[c.ITEM]: override for override in overrides}
    for item, row in _get_rows(catalogue.rows, latest_overrides).items():
        override = latest_overrides[item]
        stock_level = _get_stock_level(row)
        # Another process may have based a later override on a newer catalogue than this one.
        if stock_level is None or override.get(_RECEIVED_AT, 0) >= catalogue.read_time:
            continue
        if _is_expired(override, row):
            del latest_overrides[item]
            continue
        fields = {name: value for name, value in override.items() if name != _ROW_HASH}
        latest_overrides[item] = fields | {"format": _OVERRIDE_FORMAT, _STOCK_LEVEL: stock_level, _IS_REMOVED: False}
    return latest_overrides


def _is_expired(override: Record, row: Record) -> bool:
    if _ROW_HASH not in override:
        return override.get(_STOCK_LEVEL) not in (None, _get_stock_level(row))
    # A hash doesn't show which value has changed. In doubt, an item stays unavailable.
    if override[c.AVAILABLE]:
        return override[_ROW_HASH] != hash_catalogue_row(row)
    return override[_ROW_HASH] == hash_catalogue_row(row | {c.AVAILABLE: not row[c.AVAILABLE]})


def _get_stock_level(row: Record) -> list[bool | float] | None:
    return None if row[STOCK_COUNT] is None else [row[c.AVAILABLE], row[STOCK_COUNT]]


def _get_rows(rows: pa.Table, items: Collection[str]) -> dict[str, Record]:
    """Map each of `items` that is in `rows` to its row."""
    return {row[c.ITEM]: row for row in rows.filter(_match_items(rows, items)).to_pylist()}


def _match_items(rows: pa.Table, items: Collection[str]) -> pa.ChunkedArray:
    """Return a boolean mask of the `rows` whose item is in `items`."""
    return pc.is_in(rows[c.ITEM], pa.array(list(items), pa.string()))
