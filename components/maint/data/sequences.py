"""Users' events as encoded arrays, with the history from which each event may be predicted."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from facetrec.components.ingest import records
from facetrec.components.maint.data.orders import Orders
from facetrec.components.maint.preprocessing import INTERVAL
from facetrec.models.base.ops import expand_ranges
from facetrec.models.maint.event_order import compute_item_keys, compute_sort_keys
from facetrec.models.recommender.encoder import TransformEncoder
from facetrec.models.scorers.history import Interactions
from facetrec.schema import columns as c
from facetrec.schema.padding import HISTORY_COLUMNS

_TIMESTAMP_LIMIT_SECONDS = 2**38  # above every timestamp, so that a user and a timestamp fit in one int64 key


class EventSequences:
    """The events of whole users, as arrays [event_count] that are sorted by user and time.

    The history of event i is the range `[history_starts[i], history_ends[i])`: the same user's events with strictly
    earlier timestamps. Events whose behaviour is not in `behaviors` are dropped. An event of `target_behavior` is
    called a purchase.
    """

    def __init__(self, rows: pa.Table, encoder: TransformEncoder, target_behavior: str, behaviors: list[str]) -> None:
        rows = rows.filter(pc.is_in(rows[c.BEHAVIOR], pa.array(behaviors, pa.string())))
        user_starts = records.find_user_starts(rows)
        self.user_indices = records.compute_user_indices(rows)
        self.timestamps = rows[c.TIMESTAMP].to_numpy()
        self.history_starts = user_starts[self.user_indices]
        self.history_ends = _find_run_starts(self.user_indices, self.timestamps)

        raw_items = tf.constant(rows[c.ITEM].to_numpy(), tf.string)
        raw_behaviors = tf.constant(rows[c.BEHAVIOR].to_numpy(), tf.string)
        timestamps_by_user = tf.RaggedTensor.from_row_splits(self.timestamps, user_starts, validate=False)
        encoded = encoder({c.ITEM: raw_items, c.BEHAVIOR: raw_behaviors, c.TIMESTAMP: timestamps_by_user})
        self.intervals = encoded[INTERVAL].numpy()

        # This order differs from that of `rows` only among events with one timestamp, so the arrays above stay valid.
        item_keys = compute_item_keys(raw_items)
        sort_keys = compute_sort_keys(item_keys, raw_behaviors, self.timestamps).numpy()
        sort_order = np.lexsort((sort_keys, self.user_indices))
        self._unsorted_rows = rows
        self._sort_order = sort_order
        self.item_keys = item_keys.numpy()[sort_order]
        self.item_indices = encoded[c.ITEM].numpy()[sort_order].astype(np.int32)
        self.behavior_indices = encoded[c.BEHAVIOR].numpy()[sort_order].astype(np.int32)
        self.is_purchase = pc.equal(rows[c.BEHAVIOR], target_behavior).to_numpy()[sort_order]
        self.is_held_out = rows[records.HELD_OUT].to_numpy()[sort_order] > 0

        # `purchased_items[:purchases_before[i]]` are the purchases before index i, which may equal the event count.
        self.purchases_before = np.r_[0, np.cumsum(self.is_purchase)]
        self.purchased_items = self.item_indices[self.is_purchase]

    def __len__(self) -> int:
        return len(self.timestamps)

    @cached_property
    def rows(self) -> pa.Table:
        """The raw rows, in the order of the arrays."""
        return self._unsorted_rows.take(self._sort_order)

    @cached_property
    def history_columns(self) -> dict[str, np.ndarray]:
        """The raw columns that a request's history consists of."""
        return {name: self.rows[name].to_numpy() for name in HISTORY_COLUMNS.values()}

    @cached_property
    def orders(self) -> Orders:
        return Orders.from_rows(self.rows, self.user_indices, self.is_purchase)

    @cached_property
    def previous_occurrences(self) -> np.ndarray:
        """The index of the latest event with the same item in each event's history, or -1."""
        sort_order = self._order_by_item
        user_indices = self.user_indices[sort_order]
        item_keys = self.item_keys[sort_order]
        predecessors = _find_run_starts(user_indices, item_keys, self.timestamps[sort_order]) - 1
        is_same_item = predecessors >= _find_run_starts(user_indices, item_keys)
        occurrences = np.empty(len(self), np.int64)
        occurrences[sort_order] = np.where(is_same_item, sort_order[predecessors], -1)
        return occurrences

    @cached_property
    def first_occurrences(self) -> np.ndarray:
        """The index of the user's first event with the same item."""
        sort_order = self._order_by_item
        run_starts = _find_run_starts(self.user_indices[sort_order], self.item_keys[sort_order])
        occurrences = np.empty(len(self), np.int64)
        occurrences[sort_order] = sort_order[run_starts]
        return occurrences

    @cached_property
    def leads_to_purchase(self) -> np.ndarray:
        """Whether the user purchases the event's item at the event's timestamp or later."""
        sort_order = self._order_by_item
        pair_ids = _find_run_starts(self.user_indices[sort_order], self.item_keys[sort_order])
        is_purchase = self.is_purchase[sort_order]
        history_ends = self.history_ends[sort_order]
        # Where an index repeats, the last assignment wins, and that is the latest purchase.
        last_purchase_by_pair = np.full(len(self), -1)
        last_purchase_by_pair[pair_ids[is_purchase]] = history_ends[is_purchase]
        is_purchased = np.empty(len(self), bool)
        is_purchased[sort_order] = history_ends <= last_purchase_by_pair[pair_ids]
        return is_purchased

    def build_interactions(self, behaviors: list[str]) -> Interactions:
        """Return the events of known items and of `behaviors`, with behaviour indices into that list."""
        behavior_column = pc.index_in(self._unsorted_rows[c.BEHAVIOR], pa.array(behaviors)).fill_null(-1)
        behavior_indices = behavior_column.to_numpy()[self._sort_order]
        quantities = self._unsorted_rows[c.QUANTITY].to_numpy()[self._sort_order]
        interactions = Interactions(self.user_indices, self.item_indices, behavior_indices, self.timestamps, quantities)
        return interactions.select((self.item_indices > 0) & (behavior_indices >= 0))

    def get_order_numbers(self) -> np.ndarray:
        """Return, for each event of a known item, a number that identifies its order, or -1 if it has no order id."""
        has_order_id = pc.not_equal(self.rows[c.ORDER], "").to_numpy()
        return np.where(has_order_id, self.orders.starts, -1)[self.item_indices > 0]

    def is_new_item(self, recent_event_count: int) -> np.ndarray:
        """Return whether each event's item is absent from the last `recent_event_count` events of its history."""
        return self.previous_occurrences < np.maximum(self.history_ends - recent_event_count, 0)

    def get_recent_items(self, event_indices: np.ndarray, recent_event_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the last `recent_event_count` events of each history, as indices into `event_indices` and items."""
        ends = self.history_ends[event_indices]
        starts = np.maximum(self.history_starts[event_indices], ends - recent_event_count)
        owner_indices, recent_events = expand_ranges(starts, ends)
        return owner_indices, self.item_indices[recent_events]

    @cached_property
    def _order_by_item(self) -> np.ndarray:
        """The event indices, sorted by user, item and time."""
        return np.lexsort((self.item_keys, self.user_indices))


def search_events(
    user_keys: np.ndarray, timestamps: np.ndarray, query_users: np.ndarray, query_times: np.ndarray | int
) -> np.ndarray:
    """Return the index of each query user's first event at or after the query time, or else the end of their events.

    `user_keys` and `timestamps` are integer arrays [event_count], sorted by user and time.
    """
    event_keys = user_keys * _TIMESTAMP_LIMIT_SECONDS + timestamps
    return np.searchsorted(event_keys, query_users * _TIMESTAMP_LIMIT_SECONDS + query_times)


def _find_run_starts(*keys: np.ndarray) -> np.ndarray:
    """Return, for each element, the index at which its run of equal `keys` starts."""
    is_start = np.zeros(len(keys[0]), bool)
    for key in keys:
        is_start[1:] |= key[1:] != key[:-1]
    return np.maximum.accumulate(np.where(is_start, np.arange(len(is_start)), 0))
