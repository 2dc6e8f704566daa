"""Test cases for MAINT's evaluation tasks, from the held-out purchases."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from facetrec.components.ingest import records
from facetrec.components.maint.data.orders import BASKET_COLUMN, Orders, assign_baskets
from facetrec.components.maint.data.sequences import search_events
from facetrec.schema import columns as c

MAX_CASES_PER_USER = 10  # in each task


class EvaluationCases(NamedTuple):
    """Requests with their relevant items. A request's history is the rows `[history_start, history_end)`."""

    user_ids: np.ndarray
    history_starts: np.ndarray
    history_ends: np.ndarray
    query_times: np.ndarray  # epoch seconds; 0 means directly after the history
    relevant_items: list[list[str]]
    next_order_items: list[list[str]]  # the relevant items that are in the user's next order


class HeldOutEvents:
    """The test split. `rows` holds whole users' events, sorted by user and time, with the held-out ones marked."""

    def __init__(self, rows: pa.Table, target_behavior: str) -> None:
        self.rows = rows
        self.columns = {name: rows[name].to_numpy() for name in (c.USER, c.ITEM, c.BEHAVIOR, c.TIMESTAMP)}
        self.items = self.columns[c.ITEM]
        self.behaviors = self.columns[c.BEHAVIOR]
        self.timestamps = self.columns[c.TIMESTAMP]
        row_splits = records.find_user_starts(rows)
        # For each event, the index of its user's first event, which also identifies the user.
        self.user_starts = np.repeat(row_splits[:-1], np.diff(row_splits))
        self.is_purchase = self.behaviors == target_behavior
        self.is_held_out = rows[records.HELD_OUT].to_numpy() > 0
        self.orders = Orders.from_rows(rows, self.user_starts, self.is_purchase)
        self.target_indices = np.flatnonzero(self.is_purchase & self.is_held_out)

    def build_next_order_cases(self) -> EvaluationCases:
        """Return a case directly before each held-out order."""
        return self._build_cases(self.target_indices, self.orders.starts[self.target_indices])

    def build_discovery_cases(self) -> EvaluationCases:
        """Return a case directly before a user's first event with a purchased item, if that event is held out too."""
        events_by_user_and_item = pd.Series(np.arange(len(self.items))).groupby([self.user_starts, self.items])
        first_occurrences = events_by_user_and_item.transform("min").to_numpy()
        first_events = np.unique(first_occurrences[self.target_indices])
        first_events = first_events[self.is_held_out[first_events]]
        return self._build_cases(first_events, self._find_history_ends(first_events, self.timestamps[first_events]))

    def build_days_ahead_cases(self, query_time: int, horizon_seconds: float) -> EvaluationCases:
        """Return a case at `query_time` for each user who has earlier events and purchases within the horizon."""
        target_times = self.timestamps[self.target_indices]
        is_within_horizon = (target_times >= query_time) & (target_times < query_time + horizon_seconds)
        target_indices = self.target_indices[is_within_horizon]
        history_ends = self._find_history_ends(target_indices, query_time)
        has_history = history_ends > self.user_starts[target_indices]
        return self._build_cases(target_indices[has_history], history_ends[has_history], query_time)

    def build_baskets(self) -> pd.DataFrame:
        """Return the held-out baskets of several items, as the columns `user` and `item` (a list in random order)."""
        purchases = assign_baskets(self.rows.take(self.target_indices)).sample(frac=1, random_state=0)
        baskets = purchases.groupby(BASKET_COLUMN).agg({c.USER: "first", c.ITEM: list})
        baskets = baskets[baskets[c.ITEM].map(len) > 1]
        return baskets.groupby(c.USER).head(MAX_CASES_PER_USER).reset_index(drop=True)

    def _find_history_ends(self, event_indices: np.ndarray, query_times: np.ndarray | int) -> np.ndarray:
        """Return the end of the history at `query_times`, for the user of each of `event_indices`."""
        return search_events(self.user_starts, self.timestamps, self.user_starts[event_indices], query_times)

    def _build_cases(
        self, relevant_events: np.ndarray, anchor_events: np.ndarray, query_time: int = 0
    ) -> EvaluationCases:
        """Return a case for each distinct anchor event, with the history before that event's timestamp.

        `relevant_events[i]` belongs to the case of `anchor_events[i]`. A user's cases are sampled if they are too many.
        """
        cases = pd.Series(relevant_events).groupby(anchor_events).agg(list).sample(frac=1, random_state=0)
        cases = cases.groupby(self.user_starts[cases.index]).head(MAX_CASES_PER_USER).sort_index()
        anchors = cases.index.to_numpy(np.int64)
        return EvaluationCases(
            user_ids=self.columns[c.USER][anchors],
            history_starts=self.user_starts[anchors],
            history_ends=self._find_history_ends(anchors, self.timestamps[anchors]),
            query_times=np.full(len(anchors), query_time),
            relevant_items=[list(dict.fromkeys(self.items[events])) for events in cases],
            next_order_items=[self._get_first_order_items(events) for events in cases],
        )

    def _get_first_order_items(self, event_indices: list[int]) -> list[str]:
        """Return the items of those events that are in the same order as the first."""
        first_order = self.orders.starts[event_indices[0]]
        return [self.items[index] for index in event_indices if self.orders.starts[index] == first_order]
