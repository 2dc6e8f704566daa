"""Estimates which items are bought repeatedly, such as milk, and which once, such as a fridge."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from facetrec.models.scorers.history import Interactions

SAME_ORDER_SECONDS = 600  # a second purchase within this time is not a repurchase
# An item is repurchasable if its repurchase rate reaches both of these.
MIN_REPURCHASE_RATE = 0.02
MIN_FRACTION_OF_GLOBAL_RATE = 0.15


def estimate_repurchasable(
    partitions: Iterable[Interactions], group_ids: np.ndarray, category_ids: np.ndarray
) -> np.ndarray:
    """Return a [item_count] mask of the items that may be recommended to a user who has already bought them.

    An item's repurchase rate is the fraction who bought it again, among its buyers who later ordered anything. It is
    shrunk towards its category's rate, and that towards the global rate, each prior weighing as much as one
    repurchase. Variants count as one item: `group_ids` is the index of each item's first variant. Index 0 of the
    result applies to unknown items.
    """
    repeat_buyer_counts, returning_buyer_counts = _count_buyers(partitions, group_ids)
    global_rate = repeat_buyer_counts.sum() / max(returning_buyer_counts.sum(), 1)

    def estimate_rates(prior_rates: np.ndarray | float, label_ids: np.ndarray) -> np.ndarray:
        """Return the shrunk rate of each item's label. An item with label 0 keeps its prior rate."""
        observed_counts = np.bincount(label_ids, repeat_buyer_counts)[label_ids]
        expected_counts = np.bincount(label_ids, returning_buyer_counts * prior_rates)[label_ids]
        return prior_rates * np.where(label_ids > 0, (observed_counts + 1) / (expected_counts + 1), 1)

    category_rates = estimate_rates(global_rate, category_ids)
    item_rates = estimate_rates(category_rates, group_ids)
    return item_rates >= max(MIN_REPURCHASE_RATE, MIN_FRACTION_OF_GLOBAL_RATE * global_rate)


def _count_buyers(partitions: Iterable[Interactions], group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, by group id, how many of its buyers later bought it again, and how many later bought anything."""
    item_count = len(group_ids)
    repeat_buyer_counts = np.zeros(item_count)
    returning_buyer_counts = np.zeros(item_count)
    for interactions in partitions:
        purchases = interactions.select(interactions.is_target)
        frame = pd.DataFrame(
            {"user": purchases.user_indices, "group": group_ids[purchases.item_indices], "time": purchases.timestamps}
        )
        frame["user_last_time"] = frame.groupby("user")["time"].transform("max")
        pairs = frame.groupby(["user", "group"]).agg(
            first_time=("time", "min"), last_time=("time", "max"), user_last_time=("user_last_time", "max")
        )
        pair_groups = pairs.index.get_level_values("group")
        has_repurchased = pairs["last_time"] - pairs["first_time"] > SAME_ORDER_SECONDS
        has_returned = pairs["user_last_time"] - pairs["first_time"] > SAME_ORDER_SECONDS
        repeat_buyer_counts += np.bincount(pair_groups, has_repurchased, item_count)
        returning_buyer_counts += np.bincount(pair_groups, has_returned, item_count)
    return repeat_buyer_counts, returning_buyer_counts
