"""The assignment of users to the variants of an A/B test, and the stored settings of every split."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Self

from facetrec.config.shop import ShopSettings, Variant
from facetrec.schema.visitors import get_session_id
from facetrec.store.io import jsonl
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import EventLog, compute_key

_ID_LENGTH = 8  # hexadecimal digits
_USER_HASH_LENGTH = 12  # hexadecimal digits


@dataclass(frozen=True)
class TrafficSplit:
    """An experiment's name and its variants. The order of `variants` affects the assignment of users."""

    experiment: str
    variants: dict[str, Variant]

    @classmethod
    def from_settings(cls, settings: ShopSettings) -> Self:
        """Build the split with its variants sorted by name, so that reordering the config reassigns no user."""
        return cls(settings.experiment, dict(sorted(settings.variants.items())))

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(record["experiment"], {name: _parse_variant(fields) for name, fields in record["variants"].items()})

    def to_record(self) -> Record:
        variants = {name: _serialize_variant(variant) for name, variant in self.variants.items()}
        return {"id": self.id, "experiment": self.experiment, "variants": variants}

    @cached_property
    def id(self) -> str:
        """A hash of the settings that differ from their defaults. Impressions of different splits are not compared."""
        defaults = _serialize_variant(Variant())
        variants = {
            name: {field: value for field, value in _serialize_variant(variant).items() if value != defaults[field]}
            for name, variant in self.variants.items()
        }
        return compute_key({"experiment": self.experiment, "variants": variants})[:_ID_LENGTH]

    @cached_property
    def default_variant(self) -> str:
        """The variant for a request without a user: the one with the largest share, preferring a model to trending."""
        return max(self.variants, key=lambda name: (not self.variants[name].trending, self.variants[name].share))

    @property
    def control_variant(self) -> str:
        """The variant that the others are compared with: trending, or else the oldest model."""

        def get_sort_key(name: str) -> tuple[bool, bool, float]:
            variant = self.variants[name]
            return not variant.trending, variant.label != "stable", variant.version or math.inf

        return min(self.variants, key=get_sort_key)

    def assign_variant(self, user: str) -> str:
        """Return the variant of `user`, or the default one for "". It is the same in every process and release."""
        if not user:
            return self.default_variant
        cumulative_shares = list(accumulate(variant.share for variant in self.variants.values()))
        user_hash = compute_key(self.experiment, get_session_id(user) or user)[:_USER_HASH_LENGTH]
        uniform_value = int(user_hash, 16) / 16**_USER_HASH_LENGTH  # in [0, 1)
        variant_index = bisect_right(cumulative_shares[:-1], uniform_value * cumulative_shares[-1])
        return list(self.variants)[variant_index]

    def save(self, layout: RootLayout) -> None:
        """Append this split to the root's `splits.jsonl`, unless it is already there."""
        with EventLog(layout).lock():
            if self.id not in load_traffic_splits(layout):
                jsonl.append_records(_get_splits_file(layout), [self.to_record()])


def load_traffic_splits(layout: RootLayout) -> dict[str, TrafficSplit]:
    """Return every split that the API has run with, by id, including those that are no longer in the config."""
    records = jsonl.read_records(_get_splits_file(layout), ("id", "experiment", "variants"))
    return {record["id"]: TrafficSplit.from_record(record) for record in records}


def _serialize_variant(variant: Variant) -> Record:
    """Return a variant's stored fields. Their names and their order are hashed into the split's id."""
    return {"share": variant.share, "label": variant.label, "version": variant.version, "trending": variant.trending}


def _parse_variant(fields: Record) -> Variant:
    return Variant(share=fields["share"], label=fields["label"], version=fields["version"], trending=fields["trending"])


def _get_splits_file(layout: RootLayout) -> Path:
    return EventLog(layout).directory / "splits.jsonl"
