"""Estimating each item's current price from the lines of a log, some of which have unusual prices."""

import numpy as np
import pandas as pd
import pyarrow as pa

from facetrec.schema.columns import ITEM, PRICE, TIMESTAMP

_MEDIAN_LINE_COUNT = 100  # the price is the median of this many latest lines
_PRICE_CHANGE_LINE_COUNT = 10  # unless this many latest lines have one price, which is then the price


class LogPrices:
    """Collects the latest priced lines of each item. The result doesn't depend on the order of the lines."""

    def __init__(self) -> None:
        self._batches: list[pd.DataFrame] = []

    def add_lines(self, rows: pa.Table, seconds: np.ndarray) -> None:
        """Add `rows`, whose timestamps are `seconds`. Those without a positive price are ignored."""
        lines = rows.select([ITEM, PRICE]).to_pandas().assign(**{TIMESTAMP: seconds})
        lines = lines[lines[PRICE] > 0]
        if len(lines):
            self._batches.append(_select_latest_lines(lines, _MEDIAN_LINE_COUNT))

    def estimate_prices(self) -> pa.Table:
        """Return the columns `item` and `price`, for each item that has a priced line."""
        schema = pa.schema({ITEM: pa.string(), PRICE: pa.float32()})
        if not self._batches:
            return schema.empty_table()
        lines = _select_latest_lines(pd.concat(self._batches, ignore_index=True), _MEDIAN_LINE_COUNT)
        median_prices = lines.groupby(ITEM)[PRICE].quantile(0.5, interpolation="lower")
        latest_prices = _select_latest_lines(lines, _PRICE_CHANGE_LINE_COUNT).groupby(ITEM)[PRICE].agg(["min", "max"])
        prices = latest_prices["min"].where(latest_prices["min"] == latest_prices["max"], median_prices)
        return pa.table([prices.index.to_numpy(), prices.to_numpy(np.float32)], schema=schema)


def _select_latest_lines(lines: pd.DataFrame, line_count: int) -> pd.DataFrame:
    """Return each item's latest `line_count` lines, and those with the same timestamp as the earliest of them."""
    return lines[lines.groupby(ITEM)[TIMESTAMP].rank(method="min", ascending=False) <= line_count]
