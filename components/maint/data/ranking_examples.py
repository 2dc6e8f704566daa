"""Sampling of the queries on which MAINT's ranker is trained."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np

from facetrec.components.maint.data.sampling import compute_user_weights, subsample_by_weight
from facetrec.components.maint.data.sequences import EventSequences, search_events
from facetrec.config.maint import MaintSettings
from facetrec.models.base.ops import expand_ranges
from facetrec.models.ranker.examples import RankingExamples
from facetrec.reader.beam.read_by_user import hash_strings
from facetrec.schema import columns as c
from facetrec.schema import padding
from facetrec.schema.units import SECONDS_PER_DAY


class QueryType(Enum):
    NEXT_ORDER = auto()  # directly before an order, whose items are relevant
    SHORT_HISTORY = auto()  # the same, with only the last few events, as for a visitor who has not logged in
    DAYS_AHEAD = auto()  # at a fixed time; the purchases within the horizon are relevant
    DISCOVERY = auto()  # directly before a user's first event with an item, which is relevant


# Each type's fraction of the queries, if there are enough of it.
QUERY_FRACTIONS = {
    QueryType.NEXT_ORDER: 0.4,
    QueryType.SHORT_HISTORY: 0.1,
    QueryType.DAYS_AHEAD: 0.25,
    QueryType.DISCOVERY: 0.25,
}
LOSS_WEIGHTS = {
    QueryType.NEXT_ORDER: 1.0,
    QueryType.SHORT_HISTORY: 0.4,
    QueryType.DAYS_AHEAD: 1.0,
    QueryType.DISCOVERY: 0.7,
}
MAX_DISCOVERY_QUERIES_PER_ORDER = 3  # most of them say little about purchases, and must not dominate the loss
RARE_ITEM_EVENT_COUNT = 30  # below this, one user's events can determine an item's neighbours
ORDER_TIME_QUERY_FRACTION = 0.2  # of the queries before an order are at its time; the others follow the history
SHORT_HISTORY_STOP_PROBABILITY = 0.45  # the length of a short history is geometric, with this parameter
MAX_BATCH_QUERIES = 128
MAX_BATCH_EVENTS = 1 << 15  # including padding

MIN_ORDER_GAP_SECONDS = SECONDS_PER_DAY / 2  # shorter gaps between purchases are ignored when estimating the horizon
MIN_HORIZONS_PER_LOG = 16


class ExampleRanges(NamedTuple):
    """Queries as index ranges of events: the history, and the range that contains the relevant items."""

    history_starts: np.ndarray
    history_ends: np.ndarray
    label_starts: np.ndarray
    label_ends: np.ndarray
    query_times: np.ndarray  # epoch seconds; 0 means directly after the history

    @property
    def query_count(self) -> int:
        return len(self.query_times)

    def select(self, indices_or_mask: np.ndarray) -> Self:
        return type(self)(*(values[indices_or_mask] for values in self))


def estimate_horizon_seconds(
    user_indices: np.ndarray, timestamps: np.ndarray, is_purchase: np.ndarray, horizon_days: float | None
) -> float:
    """Return the period for which a batch recommendation must stay valid. The arrays are sorted by user and time.

    Without `horizon_days` it is the median time between a user's orders, limited to 1/16 of the log's duration, and
    at least one day.
    """
    if horizon_days:
        return horizon_days * SECONDS_PER_DAY
    is_same_user = np.diff(user_indices[is_purchase]) == 0
    purchase_gaps = np.diff(timestamps[is_purchase])[is_same_user]
    order_gaps = purchase_gaps[purchase_gaps > MIN_ORDER_GAP_SECONDS]
    median_gap = np.median(order_gaps) if len(order_gaps) else SECONDS_PER_DAY
    log_start, log_end = np.quantile(timestamps, [0.01, 0.99])
    return float(max(min(median_gap, (log_end - log_start) / MIN_HORIZONS_PER_LOG), SECONDS_PER_DAY))


class ExampleSampler:
    """Samples a mixture of the query types from users' events."""

    def __init__(self, settings: MaintSettings, horizon_seconds: float, random: np.random.Generator) -> None:
        self.settings = settings
        self.horizon_seconds = horizon_seconds
        self.random = random

    def iterate_examples(
        self, events: EventSequences, mask: np.ndarray, cutoff_time: int | None, max_count: float, is_held_out: bool
    ) -> Iterator[RankingExamples]:
        """Yield batches with about `max_count` queries in total, whose labels start at the events within `mask`.

        Queries of the type DAYS_AHEAD are at `cutoff_time` instead. If that is `None`, there are none.
        """
        ranges_by_type = self._find_queries(events, mask, cutoff_time)
        order_count = ranges_by_type[QueryType.NEXT_ORDER].query_count
        activity_weights, mean_activity_weight = self._compute_activity_weights(events)

        # The scarcest type comes first, so that the others get the quota that it leaves unused.
        query_types = sorted(QueryType, key=lambda name: ranges_by_type[name].query_count / QUERY_FRACTIONS[name])
        remaining_count = max_count
        remaining_fraction = 1.0
        for query_type in query_types:
            ranges = ranges_by_type[query_type]
            quota = max(int(remaining_count * QUERY_FRACTIONS[query_type] / remaining_fraction), 1)
            remaining_fraction -= QUERY_FRACTIONS[query_type]

            # An active user counts for less, whether they are active within `mask` or in the whole log.
            query_users = events.user_indices[ranges.label_starts]
            weights = np.minimum(
                activity_weights[query_users], compute_user_weights(query_users, self.settings.balance)
            )
            loss_weight = LOSS_WEIGHTS[query_type]
            if query_type is QueryType.NEXT_ORDER and len(weights):
                loss_weight *= weights.mean() / mean_activity_weight
            if query_type is QueryType.DISCOVERY:
                quota = min(quota, MAX_DISCOVERY_QUERIES_PER_ORDER * order_count + 1)
                weights *= np.where(events.leads_to_purchase[ranges.label_starts], 1, self.settings.support_weight)
            if not weights.any():
                continue

            query_indices = np.flatnonzero(weights)
            query_indices, weights = subsample_by_weight(query_indices, weights[query_indices], quota, self.random)
            remaining_count -= len(query_indices)
            if len(query_indices):
                weights = loss_weight * weights / weights.mean()
                yield from _iterate_batches(events, ranges.select(query_indices), weights, query_type, is_held_out)

    def _compute_activity_weights(self, events: EventSequences) -> tuple[np.ndarray, float]:
        """Return each user's weight, which falls with their number of orders, and its mean over all orders."""
        order_users = events.user_indices[events.orders.is_first_purchase]
        order_counts = np.bincount(order_users, minlength=events.user_indices.max(initial=0) + 1)
        weights = np.maximum(order_counts, 1) ** -self.settings.balance
        return weights, weights[order_users].mean() if len(order_users) else 1

    def _find_queries(
        self, events: EventSequences, mask: np.ndarray, cutoff_time: int | None
    ) -> dict[QueryType, ExampleRanges]:
        order_starts = np.flatnonzero(mask & events.orders.is_first_purchase)
        return {
            QueryType.NEXT_ORDER: self._find_next_order_queries(events, order_starts),
            QueryType.SHORT_HISTORY: self._find_short_history_queries(events, order_starts, mask),
            QueryType.DAYS_AHEAD: self._find_days_ahead_queries(events, cutoff_time),
            QueryType.DISCOVERY: _find_discovery_queries(events, mask),
        }

    def _find_next_order_queries(self, events: EventSequences, order_starts: np.ndarray) -> ExampleRanges:
        is_at_order_time = self.random.random(len(order_starts)) < ORDER_TIME_QUERY_FRACTION
        return ExampleRanges(
            history_starts=events.history_starts[order_starts],
            history_ends=events.history_ends[order_starts],
            label_starts=order_starts,
            label_ends=events.orders.ends[order_starts],
            query_times=np.where(is_at_order_time, events.timestamps[order_starts], 0),
        )

    def _find_short_history_queries(
        self, events: EventSequences, order_starts: np.ndarray, mask: np.ndarray
    ) -> ExampleRanges:
        history_lengths = events.history_ends[order_starts] - events.history_starts[order_starts]
        order_starts = order_starts[history_lengths > 1]
        ranges = self._find_next_order_queries(events, order_starts)
        short_lengths = self.random.geometric(SHORT_HISTORY_STOP_PROBABILITY, len(order_starts))
        ranges = ranges._replace(history_starts=np.maximum(ranges.history_starts, ranges.history_ends - short_lengths))

        # The scorers have counted the part of this user's history that the query hides. That could link a rare item in
        # the short history to the relevant item, which would not happen for a real visitor. Such queries are dropped.
        is_counted = ~mask[events.first_occurrences]
        is_rare = np.bincount(events.item_indices)[events.item_indices] < RARE_ITEM_EVENT_COUNT
        rare_counted_before = np.r_[0, np.cumsum(is_counted & is_rare)]
        has_rare_item = rare_counted_before[ranges.history_ends] > rare_counted_before[ranges.history_starts]
        return ranges.select(~(is_counted[order_starts] & has_rare_item))

    def _find_days_ahead_queries(self, events: EventSequences, cutoff_time: int | None) -> ExampleRanges:
        """Return a query for each user who has events before `cutoff_time` and orders within the horizon after it."""
        start_time = cutoff_time or 0
        end_time = 0 if cutoff_time is None else cutoff_time + int(self.horizon_seconds)
        is_within_horizon = (events.timestamps >= start_time) & (events.timestamps < end_time)
        order_starts = np.flatnonzero(events.orders.is_first_purchase & is_within_horizon)
        users, first_indices = np.unique(events.user_indices[order_starts], return_index=True)
        first_orders = order_starts[first_indices]
        ranges = ExampleRanges(
            history_starts=events.history_starts[first_orders],
            history_ends=search_events(events.user_indices, events.timestamps, users, start_time),
            label_starts=first_orders,
            label_ends=search_events(events.user_indices, events.timestamps, users, end_time),
            query_times=np.full(len(users), start_time),
        )
        return ranges.select(ranges.history_ends > ranges.history_starts)


def _find_discovery_queries(events: EventSequences, mask: np.ndarray) -> ExampleRanges:
    """Return a query before each event that is the user's first with a known item, unless it is a purchase."""
    is_first_interaction = ~events.is_purchase & (events.previous_occurrences < 0) & (events.item_indices > 0)
    has_history = events.history_ends > events.history_starts
    event_indices = np.flatnonzero(mask & is_first_interaction & has_history)
    return ExampleRanges(
        history_starts=events.history_starts[event_indices],
        history_ends=events.history_ends[event_indices],
        label_starts=event_indices,
        label_ends=event_indices + 1,
        query_times=np.zeros_like(event_indices),
    )


def _iterate_batches(
    events: EventSequences, ranges: ExampleRanges, weights: np.ndarray, query_type: QueryType, is_held_out: bool
) -> Iterator[RankingExamples]:
    """Yield the queries in `ranges` as padded batches of raw values."""
    label_queries, label_events = expand_ranges(ranges.label_starts, ranges.label_ends)
    in_next_order = events.orders.starts[label_events] == events.orders.starts[ranges.label_starts[label_queries]]
    if query_type is QueryType.DAYS_AHEAD:
        is_relevant = events.is_purchase[label_events]
    elif query_type is QueryType.DISCOVERY:
        is_relevant = np.ones(len(label_events), bool)
    else:
        is_relevant = in_next_order
    row_splits = np.searchsorted(label_queries[is_relevant], np.arange(ranges.query_count + 1))
    relevant_items = events.rows[c.ITEM].take(label_events[is_relevant]).to_numpy()
    in_next_order = in_next_order[is_relevant]
    user_hashes = hash_strings(events.rows[c.USER].take(ranges.label_starts), salt=1)

    history_batches = padding.iterate_history_batches(
        events.history_columns, ranges.history_starts, ranges.history_ends, MAX_BATCH_QUERIES, MAX_BATCH_EVENTS
    )
    for query_indices, histories in history_batches:
        label_starts = row_splits[query_indices]
        label_ends = row_splits[query_indices + 1]
        yield RankingExamples(
            user_inputs=list(histories.values()),
            query_times=ranges.query_times[query_indices],
            relevant_items=padding.pad_slices(relevant_items, label_starts, label_ends),
            in_next_order=padding.pad_slices(in_next_order, label_starts, label_ends),
            weights=weights[query_indices],
            is_discovery=np.full(len(query_indices), query_type is QueryType.DISCOVERY),
            user_hashes=user_hashes[query_indices],
            is_held_out=is_held_out,
        )
