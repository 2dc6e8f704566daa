"""Grouping of purchases into orders and baskets."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.models.scorers.baskets import MAX_BASKET_GAP_SECONDS, mark_basket_starts
from facetrec.schema import columns as c

BASKET_COLUMN = "basket"


class Orders(NamedTuple):
    """The order of each event, as arrays [event_count].

    Purchases with an order id form one order if they form one basket. Those without must share a timestamp.
    Any other event is an order of its own.
    """

    starts: np.ndarray  # the index of the order's first event, which also identifies the order
    ends: np.ndarray  # one past the index of the order's last event
    is_first_purchase: np.ndarray

    @classmethod
    def from_rows(cls, rows: pa.Table, user_indices: np.ndarray, is_purchase: np.ndarray) -> Self:
        """Group `rows`, which must be sorted by user and time."""
        purchase_indices = np.flatnonzero(is_purchase)
        order_ids = rows[c.ORDER].take(purchase_indices).combine_chunks()
        order_codes = order_ids.dictionary_encode().indices.to_numpy()
        max_gap_seconds = np.where(pc.binary_length(order_ids).to_numpy() > 0, MAX_BASKET_GAP_SECONDS, 0)

        sort_order = np.lexsort((order_codes, user_indices[purchase_indices]))
        purchase_indices = purchase_indices[sort_order]
        is_start = mark_basket_starts(
            user_indices[purchase_indices],
            order_codes[sort_order],
            rows[c.TIMESTAMP].to_numpy()[purchase_indices],
            max_gap_seconds[sort_order],
        )

        event_indices = np.arange(len(rows))
        starts = event_indices.copy()
        starts[purchase_indices] = purchase_indices[is_start][np.cumsum(is_start) - 1]
        ends_by_start = np.zeros(len(rows), np.int64)
        np.maximum.at(ends_by_start, starts, event_indices + 1)
        return cls(starts, ends_by_start[starts], is_purchase & (starts == event_indices))


def assign_baskets(purchases: pa.Table) -> pd.DataFrame:
    """Return `purchases` with a basket number from 1 in `BASKET_COLUMN`, and each item only once in a basket."""
    rows = purchases.select([c.USER, c.ORDER, c.TIMESTAMP, c.ITEM]).to_pandas()
    sort_columns = [c.USER, c.ORDER, c.TIMESTAMP]
    sorted_rows = rows.sort_values(sort_columns)
    is_start = mark_basket_starts(*(sorted_rows[name].to_numpy() for name in sort_columns))
    rows[BASKET_COLUMN] = pd.Series(np.cumsum(is_start), sorted_rows.index)
    return rows.drop_duplicates([BASKET_COLUMN, c.ITEM])
