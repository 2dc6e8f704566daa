from typing import NamedTuple

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from facetrec.components.maint.evaluation.test_set import HeldOutEvents

HELD_OUT_FROM = 6
HORIZON = 3


class Event(NamedTuple):
    user: str
    timestamp: int
    item: str
    behavior: str


EVENT_LISTS = st.lists(
    st.builds(
        Event, st.sampled_from("ab"), st.integers(1, 12), st.sampled_from("wxyz"), st.sampled_from(["view", "buy"])
    ),
    min_size=1,
    max_size=20,
    unique=True,
).map(sorted)


def build_held_out_events(events, order_ids=None):
    columns = {name: [getattr(event, name) for event in events] for name in Event._fields}
    columns["order"] = order_ids or [""] * len(events)
    columns["held_out"] = [int(event.timestamp >= HELD_OUT_FROM) for event in events]
    return HeldOutEvents(pa.table(columns), "buy")


def convert_cases(events, cases):
    """Return `cases` as sorted tuples of the user, the history and the relevant items."""
    histories = [events[start:end] for start, end in zip(cases.history_starts, cases.history_ends, strict=True)]
    return sorted(zip(cases.user_ids, histories, map(sorted, cases.relevant_items), strict=True))


def build_expected_cases(events, relevant_events):
    """Return the same tuples, with one case for each user and timestamp in `relevant_events`."""
    cases = []
    for user, timestamp in {(event.user, event.timestamp) for event in relevant_events}:
        history = [event for event in events if event.user == user and event.timestamp < timestamp]
        items = {event.item for event in relevant_events if (event.user, event.timestamp) == (user, timestamp)}
        cases.append((user, history, sorted(items)))
    return sorted(cases)


@given(EVENT_LISTS)
def test_each_task_has_the_expected_histories_and_relevant_items(events):
    held_out = build_held_out_events(events)
    purchases = [event for event in events if event.behavior == "buy" and event.timestamp >= HELD_OUT_FROM]
    assert convert_cases(events, held_out.build_next_order_cases()) == build_expected_cases(events, purchases)

    first_events = [
        min(event for event in events if (event.user, event.item) == (purchase.user, purchase.item))
        for purchase in purchases
    ]
    discoveries = [event for event in first_events if event.timestamp >= HELD_OUT_FROM]
    assert convert_cases(events, held_out.build_discovery_cases()) == build_expected_cases(events, discoveries)

    upcoming_purchases = [
        event._replace(timestamp=HELD_OUT_FROM) for event in purchases if event.timestamp < HELD_OUT_FROM + HORIZON
    ]
    expected = [
        (user, history, items) for user, history, items in build_expected_cases(events, upcoming_purchases) if history
    ]
    assert convert_cases(events, held_out.build_days_ahead_cases(HELD_OUT_FROM, HORIZON)) == expected


def test_order_id_groups_purchases_with_different_timestamps():
    events = [
        Event("a", 1, "w", "view"),
        Event("a", 7, "x", "buy"),
        Event("a", 8, "y", "buy"),
        Event("a", 9, "z", "buy"),
        Event("a", 9000, "w", "buy"),  # more than an hour later, so it starts a new order
    ]
    held_out = build_held_out_events(events, order_ids=["", "1", "2", "1", "1"])
    next_order_cases = held_out.build_next_order_cases()
    assert next_order_cases.relevant_items == [["x", "z"], ["y"], ["w"]]
    assert next_order_cases.history_ends.tolist() == [1, 2, 4]
    days_ahead_cases = held_out.build_days_ahead_cases(HELD_OUT_FROM, np.inf)
    assert days_ahead_cases.relevant_items == [["x", "y", "z", "w"]]
    assert days_ahead_cases.next_order_items == [["x", "z"]]
