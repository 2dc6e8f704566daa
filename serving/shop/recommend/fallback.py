"""Cached trending items, which are served while the model is unavailable or times out.

The cache is stored in `trending.jsonl`, so that it also works after a restart.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, Self

from facetrec.schema import columns as c
from facetrec.schema.normalization import make_category_keys, make_label_key
from facetrec.serving.shop.recommend.inventory import Inventory
from facetrec.serving.shop.recommend.model_client import ModelInputs, ModelOutputs
from facetrec.store.io import jsonl
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import EventLog

_PRICE_DECIMALS = 4  # catalogue prices are float32, so 9.99 must be rounded to equal a request's 9.99
_MAX_ADDITION_COUNT = 100  # the candidates that `select_additions` examines, which bounds a request's work


class _TrendingItem(NamedTuple):
    """A cached item with the attributes that filters read. A missing label is "", and a missing price is 0."""

    item: str
    score: float
    category: str
    category_keys: set[str]
    brand: str
    brand_key: str
    price: float

    @classmethod
    def from_record(cls, record: Record) -> Self:
        category = record["category"] or ""
        brand = record["brand"] or ""
        return cls(
            item=record["item"],
            score=record["score"],
            category=category,
            category_keys=make_category_keys(category),
            brand=brand,
            brand_key=make_label_key(brand),
            price=round(record["price"] or 0, _PRICE_DECIMALS),
        )


class TrendingFallback:
    """The trending items of one model version. `version` is None, and there are no items, before the first `update`."""

    def __init__(self, layout: RootLayout, inventory: Inventory) -> None:
        self.version: int | None = None
        self._items: list[_TrendingItem] = []
        self._inventory = inventory
        self._event_log = EventLog(layout)
        self._file = self._event_log.directory / "trending.jsonl"
        record = next(jsonl.read_records(self._file, ("version", "items")), None)
        if record:
            self._load_record(record)

    def update(self, version: int, outputs: ModelOutputs) -> None:
        """Replace the cache with the `trending` outputs of `version`, and store it."""
        scored_items = zip(outputs["items"], outputs["scores"], strict=True)
        item_records = [self._build_item_record(item, score) for item, score in scored_items if item]
        record = {"version": version, "items": item_records}
        self._load_record(record)
        with self._event_log.lock():
            jsonl.write_records(self._file, [record])

    def recommend(self, inputs: ModelInputs, excluded_products: Iterable[str] = ()) -> ModelOutputs:
        """Return the top `k` cached items that are available and pass the filters of `inputs`. There may be fewer.

        The variants of the items `excluded_products` are left out.
        """
        matching_items = _apply_filters(self._items, inputs)
        excluded_groups = self._find_groups(excluded_products)
        if excluded_groups:
            matching_items = (
                entry for entry in matching_items if not excluded_groups & self._find_groups([entry.item])
            )
        available_items = (entry for entry in matching_items if self._inventory.is_available(entry.item))
        top_items = list(islice(_apply_caps(available_items, inputs), inputs["k"]))
        return {"items": [entry.item for entry in top_items], "scores": [entry.score for entry in top_items]}

    def select_additions(
        self, listed_items: list[str], candidates: list[str], inputs: ModelInputs, excluded_products: Iterable[str]
    ) -> list[str]:
        """Return the `candidates` that can follow `listed_items` under the filters and the caps of `inputs`.

        A variant of an earlier item, or of one of `excluded_products`, is left out.
        """
        if inputs.get("allowed"):
            candidates = sorted(set(candidates).intersection(inputs["allowed"]))
        used_groups = self._find_groups([*listed_items, *excluded_products])
        new_entries = []
        for entry in _apply_filters(map(self._build_unscored_entry, candidates[:_MAX_ADDITION_COUNT]), inputs):
            groups = self._find_groups([entry.item])
            if entry.item not in listed_items and used_groups.isdisjoint(groups):
                used_groups |= groups
                new_entries.append(entry)
        if new_entries and (inputs.get("max_per_category") or inputs.get("max_per_brand")):
            capped_entries = _apply_caps([*map(self._build_unscored_entry, listed_items), *new_entries], inputs)
            new_entries = [entry for entry in capped_entries if entry.item not in listed_items]
        return [entry.item for entry in new_entries]

    def _build_unscored_entry(self, item: str) -> _TrendingItem:
        return _TrendingItem.from_record(self._build_item_record(item, 0.0))

    def _find_groups(self, items: Iterable[str]) -> set[str]:
        item_index = self._inventory.item_index
        row_indices = [item_index.row_indices[item] for item in items if item in item_index.row_indices]
        return set(filter(None, item_index.rows[c.GROUP].take(row_indices).to_pylist())) if row_indices else set()

    def _build_item_record(self, item: str, score: float) -> Record:
        row = self._inventory.item_index.get_row(item)
        return {
            "item": item,
            "score": score,
            "category": row.get(c.CATEGORY),
            "brand": row.get(c.BRAND),
            "price": row.get(c.PRICE),
        }

    def _load_record(self, record: Record) -> None:
        self._items = [_TrendingItem.from_record(item_record) for item_record in record["items"]]
        self.version = record["version"]


def _apply_filters(entries: Iterable[_TrendingItem], inputs: ModelInputs) -> Iterator[_TrendingItem]:
    """Yield the entries that pass the id, label and price filters, by the same rules as the model."""
    blocked_items = set(inputs.get("blocked", ()))
    allowed_items = set(inputs.get("allowed", ()))
    category_keys = set(map(make_label_key, inputs.get("categories", ())))
    brand_keys = set(map(make_label_key, inputs.get("brands", ())))
    min_price = inputs.get("min_price", 0)
    max_price = inputs.get("max_price", 0)
    for entry in entries:
        if entry.item in blocked_items or (allowed_items and entry.item not in allowed_items):
            continue
        if category_keys and category_keys.isdisjoint(entry.category_keys):
            continue
        if brand_keys and entry.brand_key not in brand_keys:
            continue
        if _is_in_price_range(entry.price, min_price, max_price):
            yield entry


def _is_in_price_range(price: float, min_price: float, max_price: float) -> bool:
    """Return whether `price` is within the bounds, where 0 is no bound. A missing price passes no bound."""
    if not min_price and not max_price:
        return True
    return price > 0 and min_price <= price <= (max_price or price)


def _apply_caps(entries: Iterable[_TrendingItem], inputs: ModelInputs) -> Iterator[_TrendingItem]:
    """Yield the entries in order, skipping those that would exceed `max_per_category` or `max_per_brand`.

    As in the model, a cap counts the catalogue's exact labels, and doesn't apply to items without that label.
    """
    max_per_category = inputs.get("max_per_category")
    max_per_brand = inputs.get("max_per_brand")
    category_counts: Counter[str] = Counter()
    brand_counts: Counter[str] = Counter()
    for entry in entries:
        if max_per_category and entry.category and category_counts[entry.category] >= max_per_category:
            continue
        if max_per_brand and entry.brand and brand_counts[entry.brand] >= max_per_brand:
            continue
        category_counts[entry.category] += 1
        brand_counts[entry.brand] += 1
        yield entry
