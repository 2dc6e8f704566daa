"""The current catalogue, and the availability of its items after stock overrides."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.reader.tables.catalogue import read_items
from facetrec.schema import columns as c
from facetrec.schema.normalization import normalize_label
from facetrec.serving.shop.storage.file_state import compute_source_key, get_file_state
from facetrec.store.io import jsonl
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout
from facetrec.store.state import stock_overrides
from facetrec.store.state.catalogue import Catalogue
from facetrec.store.state.event_log import EventLog


class ItemIndex(NamedTuple):
    """An immutable snapshot of the catalogue, indexed by item id."""

    rows: pa.Table
    row_indices: dict[str, int]
    titles: dict[str, str]
    unavailable_items: set[str]  # by the catalogue alone; removed items too

    @classmethod
    def load(cls, config: Config) -> Self:
        """Read the config's `items`. A config without them gives an empty index."""
        return cls.from_rows(read_items(config.items).rows if config.items else c.ITEMS.schema.empty_table())

    @classmethod
    def from_rows(cls, rows: pa.Table, removed_items: Iterable[str] = ()) -> Self:
        items = rows[c.ITEM].to_pylist()
        return cls(
            rows=rows.combine_chunks(),
            row_indices={item: row_index for row_index, item in enumerate(items)},
            titles=dict(zip(items, rows[c.TITLE].to_pylist(), strict=True)),
            unavailable_items={*rows[c.ITEM].filter(pc.invert(rows[c.AVAILABLE])).to_pylist(), *removed_items},
        )

    def get_row(self, item: str) -> Record:
        """Return the item's catalogue row, or an empty dict for an unknown id."""
        if item not in self.row_indices:
            return {}
        return self.rows.slice(self.row_indices[item], 1).to_pylist()[0]

    def search_items(self, text: str, max_count: int) -> list[str]:
        """Return the item whose id is `text`, followed by the items whose title contains `text` in any letter case."""
        id_matches = [text] if text in self.row_indices else []
        is_title_match = pc.match_substring(self.rows[c.TITLE], normalize_label(text), ignore_case=True)
        title_matches = self.rows[c.ITEM].filter(is_title_match)[:max_count].to_pylist()
        return list(dict.fromkeys(id_matches + title_matches))[:max_count]


class Inventory:
    """The last valid catalogue with the stock overrides of `PATCH /items/{item}`.

    API processes share the overrides through a file.
    """

    def __init__(self, config: Config) -> None:
        """Load the catalogue, or the last valid one if it is invalid. Raises its error if there is neither."""
        self.item_index: ItemIndex  # set by `_set_catalogue`
        self.overrides: dict[str, bool] = {}  # the availability of each item that an override decides
        self._catalogue: Catalogue
        self._source = config.items
        self._is_complete = bool(config.items and config.items.complete)
        self._layout = RootLayout(config.root)
        self._event_log = EventLog(self._layout)
        self._overrides_file = self._event_log.stock_overrides_file
        self._catalogue_lock = threading.Lock()
        self._catalogue_key: str | None = None
        self._overrides_file_state: tuple[int, ...] | None = None
        try:
            self.refresh()
        except (InputError, OSError):
            last_valid_catalogue = Catalogue.load_last_valid(self._layout)
            if last_valid_catalogue is None:
                raise
            self._set_catalogue(last_valid_catalogue)

    def is_available(self, item: str) -> bool:
        is_available = self.overrides.get(item)
        if is_available is not None:
            return is_available
        if item in self.item_index.unavailable_items:
            return False
        return not self._is_complete or item in self.item_index.row_indices

    def has_stale_overrides(self) -> bool:
        """Return whether the overrides file has changed since it was read."""
        return get_file_state(self._overrides_file) != self._overrides_file_state

    def refresh(self) -> None:
        """Reload the catalogue and the overrides if their files have changed.

        Raises InputError if the catalogue is invalid. The last valid one then stays in use.
        """
        with self._catalogue_lock:
            catalogue_key = compute_source_key(self._source)
            if catalogue_key != self._catalogue_key:
                catalogue = Catalogue.load(self._layout, self._source)
                self._set_catalogue(catalogue)
                stock_overrides.delete_expired_overrides(self._layout, catalogue)
                if self._source:
                    with self._event_log.lock():
                        catalogue.save(self._layout)
                self._catalogue_key = catalogue_key
        self.refresh_overrides()

    def refresh_overrides(self) -> None:
        """Reload the overrides if they are stale. This may wait for the event log's lock."""
        if self.has_stale_overrides():
            with self._event_log.lock():
                self._reload_stale_overrides()

    def override_availability(self, item: str, is_available: bool) -> None:
        """Store an override for `item`, and apply it at once."""
        # An override with the stock level of an outdated catalogue would expire immediately.
        with suppress(InputError, OSError):  # the periodic refresh reports it
            self.refresh()
        with self._event_log.lock():
            self._reload_stale_overrides()
            override = stock_overrides.make_override(self._catalogue, item, is_available)
            jsonl.append_records(self._overrides_file, [override])
            # The dict is replaced and never modified, because requests iterate over it in another thread.
            overrides = self.overrides.copy()
            overrides.pop(item, None)
            self.overrides = overrides | stock_overrides.resolve_overrides(self._catalogue, [override])
            self._overrides_file_state = get_file_state(self._overrides_file)

    def _set_catalogue(self, catalogue: Catalogue) -> None:
        item_index = ItemIndex.from_rows(catalogue.items, catalogue.removed_rows[c.ITEM].to_pylist())
        with self._event_log.lock():
            self._load_overrides(catalogue)
            self.item_index = item_index
            self._catalogue = catalogue

    def _reload_stale_overrides(self) -> None:
        """Read the overrides file if it is stale. The caller holds the event log's lock."""
        if self.has_stale_overrides():
            self._load_overrides(self._catalogue)

    def _load_overrides(self, catalogue: Catalogue) -> None:
        self.overrides = stock_overrides.resolve_overrides(catalogue, stock_overrides.read_overrides(self._layout))
        self._overrides_file_state = get_file_state(self._overrides_file)
