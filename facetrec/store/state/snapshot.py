"""The data that a version serves and that changes without training: the catalogue, ratings and erased users."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from upath import UPath

from facetrec.config.config import MODEL_SECTIONS, Config
from facetrec.reader.tables.coverage import make_id_mismatch_error
from facetrec.reader.tables.deduplication import deduplicate
from facetrec.reader.tables.erased_ids import ErasedIds
from facetrec.schema import columns as c
from facetrec.store.layout import RootLayout
from facetrec.store.registry.metadata import ModelMetadata, read_stored_users, read_version_catalogue
from facetrec.store.state.catalogue import Catalogue
from facetrec.store.state.catalogue_history import exclude_items
from facetrec.store.state.erasure_record import load_erased_ids
from facetrec.store.state.ratings import RATINGS_TABLE, read_validated_ratings, select_window
from facetrec.store.state.stock_overrides import apply_overrides

_TEXT_COLUMNS = [c.TITLE, c.DESCRIPTION]
_INHERITED_COLUMNS = [c.CATEGORY, c.BRAND, c.GROUP, c.PRICE]


class ServingSnapshot(NamedTuple):
    """The content for one version's tables."""

    catalogue: pa.Table  # one row for each item index: the trained items in their order, then those added since
    is_complete: bool  # whether an item that `catalogue` lacks is unavailable
    ratings: pa.Table | None  # None keeps the version's ratings
    erased_users: set[str]  # the erased users that the version still contains

    @property
    def content_hash(self) -> str:
        """A hash of all fields but `erased_users`. The manifest stores it, so that a refresh can skip a version."""
        tables = [self.catalogue] if self.ratings is None else [self.catalogue, self.ratings]
        digest = hashlib.sha256(bytes(self.is_complete))
        for table in tables:
            row_hashes = pd.util.hash_pandas_object(table.to_pandas(), index=False)
            digest.update(row_hashes.to_numpy().tobytes())
        return digest.hexdigest()[:16]


@dataclass
class CurrentData:
    """The current content of a config's files, from which each version's ServingSnapshot is built."""

    items: pa.Table | None = None  # the catalogue with the stock overrides; None keeps the version's catalogue
    known_items: pa.Table = field(default_factory=c.ITEMS.schema.empty_table)  # removed unless in `items`
    is_complete: bool | None = None  # None uses the value that was inferred at the version's training
    erased_users: ErasedIds = field(default_factory=ErasedIds)
    ratings: pa.Table | None = None
    catalogue: Catalogue | None = None  # without the stock overrides; None if the config has no `items`

    @classmethod
    def load(cls, config: Config, allow_removals: bool = False) -> Self:
        """Read the config's catalogue and erased users.

        Raises InputError for a catalogue that looks truncated, unless `allow_removals` is set.
        """
        layout = RootLayout(config.root)
        erased_users = load_erased_ids(config)
        catalogue = Catalogue.load(layout, config.items, allow_removals)
        overridden_items = apply_overrides(layout, catalogue)
        if not config.items:
            return cls(items=overridden_items, is_complete=False, erased_users=erased_users)
        return cls(
            items=overridden_items,
            known_items=catalogue.removed_rows,
            is_complete=config.items.complete,
            erased_users=erased_users,
            catalogue=catalogue,
        )

    @property
    def source_items(self) -> pa.Table | None:
        """The catalogue's items without the stock overrides."""
        return self.catalogue.items if self.catalogue else None

    def with_ratings(self, config: Config, model: str) -> Self:
        """Return a copy with the ratings of the config's reviews if `model` stores ratings, and otherwise `self`.

        Raises InputError for reviews that training would refuse.
        """
        if MODEL_SECTIONS[model] != c.REVIEWS.name or not config.reviews:
            return self
        ratings = read_validated_ratings(config.reviews)
        is_erased = self.erased_users.compute_mask(ratings[c.USER])
        ratings = deduplicate(ratings.filter(~is_erased), RATINGS_TABLE)
        return replace(self, ratings=select_window(ratings, config.window_days))

    def build_snapshot(self, version: UPath) -> ServingSnapshot:
        """Align this data with the item indices of the version in the directory `version`."""
        metadata = ModelMetadata.load(version)
        catalogue = read_version_catalogue(version)
        is_complete = metadata.complete if self.is_complete is None else self.is_complete
        if self.items is not None:
            trained_items = catalogue[: metadata.rows]
            self._check_ids_overlap(trained_items)
            catalogue = self._merge_catalogue(trained_items, self.items, is_complete)
        return ServingSnapshot(catalogue, is_complete, self.ratings, self.find_erased_users(version))

    def find_erased_users(self, version: UPath) -> set[str]:
        """Return the erased users whose ids the version still contains."""
        return self.erased_users.select(read_stored_users(version)) if self.erased_users else set()

    def _check_ids_overlap(self, trained_items: pa.Table) -> None:
        """Raise InputError if the catalogue has rows and none of them is a trained item."""
        if self.source_items is None or len(self.source_items) == 0:
            return
        if len(exclude_items(self.source_items, trained_items)) == len(self.source_items):
            trained_ids = trained_items[c.ITEM][1:].to_pylist()  # row 0 is the unknown item
            raise make_id_mismatch_error(trained_ids, self.source_items[c.ITEM].to_pylist())

    def _merge_catalogue(self, trained_items: pa.Table, current_items: pa.Table, is_complete: bool) -> pa.Table:
        """Return the current values of the trained items, in their order, followed by the untrained items."""
        untrained_ids = exclude_items(current_items, trained_items)[c.ITEM].to_pylist()
        if not is_complete:
            # An item without a row counts as available, so a user's history could bring a removed one back.
            removed_items = exclude_items(self.known_items, current_items)
            untrained_ids += exclude_items(removed_items, trained_items)[c.ITEM].to_pylist()
        trained_rows = trained_items.to_pandas().set_index(c.ITEM)
        rows = current_items.to_pandas().set_index(c.ITEM).reindex([*trained_rows.index, *untrained_ids])

        was_listed = rows.index.isin(self.known_items[c.ITEM].to_numpy())
        is_unknown_item = rows.index == ""
        is_unavailable_if_missing = is_complete | was_listed | is_unknown_item
        is_missing = rows[c.AVAILABLE].isna()
        rows[c.AVAILABLE] = np.where(is_missing, ~is_unavailable_if_missing, rows[c.AVAILABLE]).astype(bool)

        # Missing values keep those from training: a removed item's attributes still describe the histories that
        # contain it, and a category may have come from the event log.
        rows[c.CATEGORY] = rows[c.CATEGORY].mask(rows[c.CATEGORY] == "")
        rows = rows.fillna(trained_rows[_INHERITED_COLUMNS])
        rows.loc[trained_rows.index, _TEXT_COLUMNS] = ""  # only untrained items are embedded from their texts
        return convert_to_item_table(rows)


def convert_to_item_table(rows: pd.DataFrame) -> pa.Table:
    """Convert a DataFrame indexed by item id to the items schema. Missing values become "", 0 or unavailable."""
    rows = rows.fillna({column.name: "" if column.type == pa.string() else 0 for column in c.ITEMS.schema})
    rows = rows.astype({c.AVAILABLE: bool}).rename_axis(c.ITEM).reset_index()
    return pa.Table.from_pandas(rows, c.ITEMS.schema, preserve_index=False).replace_schema_metadata()
