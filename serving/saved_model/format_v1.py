"""Support for versions in format 1.

Their catalogue is a constant in the graph, so a refresh can't edit it. Each request carries the changes instead.
"""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from upath import UPath

from facetrec.reader.tables.coverage import is_complete
from facetrec.reader.tables.erased_ids import ErasedIds
from facetrec.schema import columns as c
from facetrec.schema import padding
from facetrec.schema.arrays import Arrays
from facetrec.store.registry.metadata import read_trained_items
from facetrec.store.state.catalogue_history import exclude_items
from facetrec.store.state.snapshot import CurrentData


def migrate_weight_name(name: str) -> str:
    """Return the current name of a weight: `head/kernel0:0` becomes `head/dense0/kernel:0`."""
    return re.sub(r"/(kernel|bias)(\d+):0$", r"/dense\2/\1:0", name)


@dataclass
class RequestOverrides:
    """The changes since a version was trained, which `apply` writes into a request."""

    erased_users: ErasedIds
    unavailable_items: list[str]  # sold out, or removed from the catalogue
    catalogue_items: frozenset[str] | None  # None unless the catalogue is complete
    rated_items: dict[str, list[str]]  # by user

    @classmethod
    def from_version(cls, version: UPath, current_data: CurrentData) -> Self:
        """Compare the items that `version` was trained on with `current_data`."""
        items = current_data.items
        assert items is not None
        trained_items = pa.table({c.ITEM: pa.array(read_trained_items(version), pa.string())})
        unlisted_items = exclude_items(trained_items, items)
        is_catalogue_complete = current_data.is_complete
        if is_catalogue_complete is None:
            is_catalogue_complete = is_complete(len(trained_items) - len(unlisted_items), len(trained_items))
        removed_items = unlisted_items if is_catalogue_complete else exclude_items(current_data.known_items, items)

        item_ids = items[c.ITEM].to_numpy()
        sold_out_items = item_ids[~items[c.AVAILABLE].to_numpy()]
        rated_items = {}
        if current_data.ratings is not None:
            rated_items = current_data.ratings.to_pandas().groupby(c.USER)[c.ITEM].agg(list).to_dict()
        return cls(
            erased_users=current_data.erased_users,
            unavailable_items=[*removed_items[c.ITEM].to_pylist(), *sold_out_items],
            catalogue_items=frozenset(item_ids) if is_catalogue_complete else None,
            rated_items=rated_items,
        )

    def apply(self, inputs: Arrays) -> Arrays:
        """Return `inputs` with erased users made unknown, and with the items to exclude added to `blocked`."""
        inputs = dict(inputs)
        if "user" in inputs and self.erased_users:
            inputs["user"] = np.array(["" if user in self.erased_users else user for user in inputs["user"]], object)

        has_exclusions = self.unavailable_items or self.catalogue_items is not None or self.rated_items
        if "blocked" in inputs and has_exclusions:
            batch_size = len(inputs["k"])
            exclusions = [self._get_instance_exclusions(inputs, index) for index in range(batch_size)]
            blocked_per_instance = padding.build_input_array("blocked", exclusions)
            unavailable_items = padding.build_input_array("blocked", [self.unavailable_items])
            blocked_for_all = padding.repeat_instance(unavailable_items, batch_size)
            inputs["blocked"] = np.concatenate([inputs["blocked"], blocked_per_instance, blocked_for_all], axis=1)
        return inputs

    def _get_instance_exclusions(self, inputs: Arrays, index: int) -> list[str]:
        """Return the history items that the catalogue lacks (MAINT), or the items that the user has rated (MAMF)."""
        if "items" in inputs and self.catalogue_items is not None:
            return list(set(inputs["items"][index]) - self.catalogue_items)
        if "user" in inputs and inputs["exclude"][index] != "none":
            return self.rated_items.get(inputs["user"][index], [])
        return []
