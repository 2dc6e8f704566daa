"""Every item id of every accepted catalogue, which distinguishes a removed item from one that was never listed."""

from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from facetrec.errors import InputError
from facetrec.reader.tables.coverage import make_id_mismatch_error
from facetrec.schema import columns as c
from facetrec.store.io.atomic import write_atomically
from facetrec.store.io.parquet import read_table, write_table
from facetrec.store.layout import RootLayout

_SCHEMA = pa.schema({c.ITEM: pa.string(), c.AVAILABLE: pa.bool_()}, {"format": "1"})
_MAX_REMOVED_FRACTION = 0.1  # of the available items
_MIN_REMOVAL_LIMIT = 5  # a small catalogue may lose this many items, as long as that is at most half of them


class CatalogueChanges(NamedTuple):
    """The counts of a catalogue's items, and of its differences from the last published one."""

    item_count: int
    unavailable_count: int
    new_count: int  # items that no earlier catalogue had
    removed_count: int  # items that were available and now have no row

    @classmethod
    def from_tables(cls, known_items: pa.Table, catalogue: pa.Table) -> Self:
        return cls(
            item_count=len(catalogue),
            unavailable_count=pc.sum(pc.invert(catalogue[c.AVAILABLE]), min_count=0).as_py(),
            new_count=len(exclude_items(catalogue.select([c.ITEM]), known_items)),
            removed_count=len(exclude_items(known_items.filter(known_items[c.AVAILABLE]), catalogue)),
        )


def read_known_items(layout: RootLayout) -> pa.Table:
    """Return the columns `item` and `available`. An item that the latest accepted catalogue lacks is unavailable."""
    if not layout.catalogue_history_file.exists():
        return _SCHEMA.empty_table()
    return read_table(layout.catalogue_history_file, required_columns=_SCHEMA.names)


def exclude_items(rows: pa.Table, excluded_rows: pa.Table) -> pa.Table:
    """Return the `rows` whose item is not in `excluded_rows`."""
    return rows.filter(pc.invert(pc.is_in(rows[c.ITEM], excluded_rows[c.ITEM].combine_chunks())))


def check_not_truncated(known_items: pa.Table, catalogue: pa.Table) -> None:
    """Raise InputError if `catalogue` lacks too many of the available `known_items`."""
    available_items = known_items.filter(known_items[c.AVAILABLE])
    removed_items = exclude_items(available_items, catalogue)
    small_catalogue_limit = min(_MIN_REMOVAL_LIMIT, len(available_items) / 2)
    if len(removed_items) <= max(_MAX_REMOVED_FRACTION * len(available_items), small_catalogue_limit):
        return
    message = (
        f"The catalogue lacks {len(removed_items):,} of the {len(available_items):,} items that were available, "
        "which suggests a truncated export. If the removals are intended, run `facetrec refresh --allow-removals`."
    )
    if len(removed_items) == len(available_items):
        mismatch_error = make_id_mismatch_error(removed_items[c.ITEM].to_pylist(), catalogue[c.ITEM].to_pylist())
        message += f" {mismatch_error}"
    raise InputError(message)


def record_catalogue(layout: RootLayout, catalogue: pa.Table) -> None:
    """Add the items of an accepted `catalogue` to the history, and mark those that it lacks as unavailable."""
    known_items = read_known_items(layout)
    removed_ids = exclude_items(known_items, catalogue)[c.ITEM]
    removed_items = pa.table([removed_ids, pa.repeat(False, len(removed_ids))], _SCHEMA.names)
    current_items = catalogue.select(_SCHEMA.names)
    updated_items = pa.concat_tables([current_items.cast(_SCHEMA), removed_items.cast(_SCHEMA)]).sort_by(c.ITEM)
    if not updated_items.equals(known_items):
        with write_atomically(layout.catalogue_history_file) as staged_file:
            write_table(staged_file, updated_items)
