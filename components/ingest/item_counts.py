"""Row counts by item, and a split's catalogue: the items file joined with the items that the split's rows name."""

from collections.abc import Collection, Iterable

import pandas as pd
import pyarrow as pa

from facetrec.components.ingest.records import CATALOGUE_SCHEMA, COUNT
from facetrec.schema import columns as c

_KEY_COLUMNS = [c.ITEM, c.CATEGORY]


def count_item_rows(rows: pa.Table) -> pd.DataFrame:
    """Count `rows` by item and category. If `rows` has no category column, the category is the empty string."""
    if not len(rows):  # pyarrow 10's group_by returns a buffer of invalid size for no rows
        return pd.DataFrame(columns=[*_KEY_COLUMNS, COUNT]).astype({COUNT: "int64"})
    key_columns = [name for name in _KEY_COLUMNS if name in rows.column_names]
    counts = rows.select(key_columns).group_by(key_columns).aggregate([(c.ITEM, "count")]).to_pandas()
    return counts.rename(columns={"item_count": COUNT}).reindex(columns=[*_KEY_COLUMNS, COUNT], fill_value="")


def merge_item_counts(partial_counts: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Sum results of `count_item_rows`."""
    frames = list(partial_counts) or [count_item_rows(c.EVENTS.schema.empty_table())]
    if len(frames) == 1:
        return frames[0]
    return pd.concat(frames).groupby(_KEY_COLUMNS, as_index=False, sort=False)[COUNT].sum()


def select_frequent_items(counts: pd.DataFrame, min_count: int) -> list[str]:
    totals = counts.groupby(c.ITEM)[COUNT].sum()
    return list(totals.index[totals >= min_count])


def build_catalogue(counts: pd.DataFrame, file_items: pa.Table, removed_items: Collection[str] = ()) -> pa.Table:
    """Return one row for each item in `counts` or `file_items`, in descending order of count.

    An item that is not in `file_items` is available unless it is in `removed_items`. An item without a category in
    `file_items` gets the most frequent category of its rows.
    """
    totals = counts.groupby(c.ITEM, sort=False)[COUNT].sum()
    items = file_items.to_pandas().set_index(c.ITEM).join(totals, how="outer").rename_axis(c.ITEM)
    is_available_by_default = pd.Series(~items.index.isin(removed_items), items.index)
    items[c.AVAILABLE] = items[c.AVAILABLE].fillna(is_available_by_default)

    category_counts = counts[counts[c.CATEGORY] != ""].sort_values([COUNT, c.CATEGORY])
    row_categories = category_counts.drop_duplicates(c.ITEM, keep="last").set_index(c.ITEM)[c.CATEGORY]
    file_categories = items[c.CATEGORY].fillna("")
    items[c.CATEGORY] = file_categories.where(file_categories != "", row_categories.reindex(items.index))

    items = items.fillna({COUNT: 0, c.PRICE: 0, c.BOOST: 0}).fillna("").astype({COUNT: "int64", c.AVAILABLE: bool})
    items = items.reset_index().sort_values([COUNT, c.ITEM], ascending=[False, True])
    return pa.Table.from_pandas(items, CATALOGUE_SCHEMA, preserve_index=False)
