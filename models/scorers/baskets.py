"""The definition of a basket, which the co-purchase scorer, the training data and the evaluation share."""

import numpy as np

from facetrec.schema.units import SECONDS_PER_HOUR

# A longer gap starts a new basket even under one order id, because a log may use a placeholder id for many orders.
MAX_BASKET_GAP_SECONDS = SECONDS_PER_HOUR


def mark_basket_starts(
    user_ids: np.ndarray,
    order_ids: np.ndarray,
    timestamps: np.ndarray,
    max_gap_seconds: int | np.ndarray = MAX_BASKET_GAP_SECONDS,
) -> np.ndarray:
    """Return a boolean mask of the purchases that start a basket.

    A basket is a run of one user's purchases that share an order id, each at most `max_gap_seconds` after the
    previous one. The arrays are [purchase_count] and sorted by user, order id and timestamp. Ids may be numbers or
    strings, and purchases without an order id must share one placeholder. `max_gap_seconds` is a scalar, or has a
    value for each purchase. `np.cumsum(mask) - 1` is each purchase's basket index.
    """
    gap_seconds = np.diff(timestamps, prepend=timestamps[:1])
    is_start = gap_seconds > max_gap_seconds
    is_start[1:] |= (user_ids[1:] != user_ids[:-1]) | (order_ids[1:] != order_ids[:-1])
    is_start[:1] = True
    return is_start
