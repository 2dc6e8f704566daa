"""Reconciling one user's exported events with those posted to the shop API, and applying returns.

Training, batch scoring, the shop API's histories and `facetrec impact` all count events with `reconcile_events`.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple, Self

from facetrec.reader.formats.column_mapping import PURCHASE_BEHAVIORS, is_return_behavior, normalize_name
from facetrec.schema import columns as c

MATCH_WINDOW_SECONDS = 300
# Close timestamps are matched first, so that an event doesn't take the copy of its neighbour.
_MATCH_WINDOWS_SECONDS = (0, 10, MATCH_WINDOW_SECONDS)
_QUANTITY_TOLERANCE = 1e-4  # relative; quantities are float32


class LoggedEvent(NamedTuple):
    """An event of one user, from the export or from the shop API."""

    timestamp: float  # epoch seconds
    item: str
    behavior: str
    order: str = ""
    quantity: float = 0.0  # 0 if unknown, and negative for a return
    event_id: str = ""
    reversal: str = ""  # `c.RETURN` or `c.CANCELLATION` if it reverses a purchase
    category: str = ""
    payload: Any = None  # the caller's own data, which is passed through

    @classmethod
    def from_record(cls, record: Mapping[str, Any], payload: Any = None) -> Self:
        """Convert a row of `c.RAW_EVENTS`, or a record of the event log, in which a negative quantity is a return."""
        quantity = record.get(c.QUANTITY) or 0.0
        is_return = quantity < 0 and not is_return_behavior(record[c.BEHAVIOR])
        return cls(
            timestamp=record[c.TIMESTAMP],
            item=record[c.ITEM],
            behavior=record[c.BEHAVIOR],
            order=record.get(c.ORDER) or "",
            quantity=quantity,
            event_id=record.get(c.EVENT_ID) or "",
            reversal=record.get(c.REVERSAL, c.RETURN if is_return else ""),
            category=record.get(c.CATEGORY) or "",
            payload=payload,
        )


# Events by their index in the input. The index keeps the input order among equal timestamps.
_IndexedEvents = dict[int, LoggedEvent]


def reconcile_events(exported: Iterable[LoggedEvent], posted: Iterable[LoggedEvent]) -> list[LoggedEvent]:
    """Return each real event once, without returned or cancelled purchases, sorted stably by timestamp.

    An exported and a posted event of one item and behaviour are the same event if they have the same event id, else
    the same order, else timestamps within `MATCH_WINDOW_SECONDS`. Matches are one-to-one, and keep the posted event's
    timestamp and payload. `exported` must have no duplicates of its own.
    """
    events = list(exported)
    exported_count = len(events)
    events.extend(posted)
    return_behaviors = set(filter(is_return_behavior, {event.behavior for event in events}))
    reversed_items = {event.item for event in events if event.reversal or event.behavior in return_behaviors}
    affected_items = reversed_items | {event.item for event in events[exported_count:]}

    remaining_events: _IndexedEvents = {}
    events_by_item: dict[str, _IndexedEvents] = defaultdict(dict)
    for index, event in enumerate(events):
        (events_by_item[event.item] if event.item in affected_items else remaining_events)[index] = event
    for item, item_events in events_by_item.items():
        if len(item_events) > 1:
            _merge_duplicates(item_events, exported_count)
        if item in reversed_items:
            _apply_reversals(item_events)
        remaining_events |= item_events
    return sorted(map(remaining_events.__getitem__, sorted(remaining_events)), key=attrgetter("timestamp"))


def _merge_duplicates(events: _IndexedEvents, exported_count: int) -> None:
    """Merge the duplicates among one item's `events`, in place. Indices from `exported_count` on are posted events."""
    groups: dict[tuple[str, str], tuple[_IndexedEvents, _IndexedEvents]] = defaultdict(lambda: ({}, {}))
    for index, event in _sort_by_time(events):
        groups[event.behavior, event.reversal][index >= exported_count][index] = event

    for (behavior, reversal), (exported, posted) in groups.items():
        for index in list(_find_repeated_events(posted)):
            del posted[index], events[index]
        for exported_index, posted_index in _match_events(exported, posted):
            events[posted_index] = _merge_events(events.pop(exported_index), events[posted_index])
        # A cancelled row is the exported copy of a purchase, so the posted copy is dropped.
        if not reversal and (behavior, c.CANCELLATION) in groups:
            for _, posted_index in _match_events(dict(groups[behavior, c.CANCELLATION][0]), posted):
                del events[posted_index]


def _find_repeated_events(posted: _IndexedEvents) -> Iterator[int]:
    """Yield the index of each event that repeats an earlier one's event id or, if either has no id, its order."""
    event_ids = set()
    has_id_by_order: dict[str, bool] = {}
    for index, event in posted.items():
        is_order_line = bool(event.order) and not event.reversal  # an order may be returned in several parts
        repeats_order = is_order_line and event.order in has_id_by_order
        if event.event_id in event_ids or (repeats_order and not (event.event_id and has_id_by_order[event.order])):
            yield index
        elif is_order_line:
            has_id_by_order[event.order] = bool(event.event_id)
        if event.event_id:
            event_ids.add(event.event_id)


def _match_events(exported: _IndexedEvents, posted: _IndexedEvents) -> list[tuple[int, int]]:
    """Return (exported index, posted index) pairs, and remove them from both arguments, which are in time order."""
    pairs: list[tuple[int, int]] = []
    for get_key in (attrgetter("event_id"), attrgetter("order")):
        if exported and posted:
            pairs += _match_by_key(exported, posted, get_key)
    for window_seconds in _MATCH_WINDOWS_SECONDS:
        if exported and posted:
            pairs += _match_by_time(exported, posted, window_seconds)
    return pairs


def _match_by_key(
    exported: _IndexedEvents, posted: _IndexedEvents, get_key: Callable[[LoggedEvent], str]
) -> Iterator[tuple[int, int]]:
    posted_indices_by_key = defaultdict(list)
    for index, event in reversed(posted.items()):
        posted_indices_by_key[get_key(event)].append(index)
    for exported_index, event in list(exported.items()):
        key = get_key(event)
        if key and posted_indices_by_key[key]:
            posted_index = posted_indices_by_key[key].pop()
            del exported[exported_index], posted[posted_index]
            yield exported_index, posted_index


def _match_by_time(exported: _IndexedEvents, posted: _IndexedEvents, window_seconds: int) -> Iterator[tuple[int, int]]:
    """Match each exported event with the earliest compatible posted event within `window_seconds`."""
    candidates = [(int(event.timestamp), index) for index, event in posted.items()]
    for exported_index, event in list(exported.items()):
        start = bisect_left(candidates, (int(event.timestamp) - window_seconds,))
        stop = bisect_left(candidates, (int(event.timestamp) + window_seconds + 1,))
        for position in range(start, stop):
            _, posted_index = candidates[position]
            # Within one second, different ids are more likely two systems' ids for one event than two events.
            if window_seconds == 0 or not _have_different_ids(event, posted[posted_index]):
                del candidates[position], exported[exported_index], posted[posted_index]
                yield exported_index, posted_index
                break


def _have_different_ids(first: LoggedEvent, second: LoggedEvent) -> bool:
    """Return whether event ids or orders tell two events apart. A return may name its credit note or its order."""
    has_other_event_id = first.event_id and second.event_id and first.event_id != second.event_id
    has_other_order = first.order and second.order and first.order != second.order
    return bool(has_other_event_id or (has_other_order and first.reversal != c.RETURN))


def _merge_events(exported: LoggedEvent, posted: LoggedEvent) -> LoggedEvent:
    return posted._replace(
        order=exported.order or posted.order,
        quantity=exported.quantity or posted.quantity,
        category=exported.category,
    )


def _apply_reversals(events: _IndexedEvents) -> None:
    """Subtract the returns and cancellations among one item's `events` from its purchases, and drop them, in place.

    An event with a behaviour such as "refund" is subtracted too, but stays, as the model learns from every behaviour.
    """
    # Cancellations come first, so that no return is subtracted from a cancelled order.
    for index, event in sorted(_sort_by_time(events), key=lambda entry: entry[1].reversal != c.CANCELLATION):
        if event.reversal:
            del events[index]
        elif not is_return_behavior(event.behavior):
            continue
        _subtract_quantity(events, _find_reversed_purchases(events, event), abs(event.quantity))


def _find_reversed_purchases(events: _IndexedEvents, reversal: LoggedEvent) -> list[int]:
    """Return the indices of the purchases of `reversal`'s order or else, for a return, of the earlier purchases.

    The latest comes first.
    """

    def is_purchase(event: LoggedEvent) -> bool:
        if reversal.reversal:
            return event.behavior == reversal.behavior and not event.reversal
        return normalize_name(event.behavior) in PURCHASE_BEHAVIORS and not event.reversal

    purchases = [(index, event) for index, event in reversed(_sort_by_time(events)) if is_purchase(event)]
    order_indices = [index for index, event in purchases if event.order and event.order == reversal.order]
    if order_indices or reversal.reversal == c.CANCELLATION:
        return order_indices
    return [index for index, event in purchases if int(event.timestamp) <= reversal.timestamp]


def _subtract_quantity(events: _IndexedEvents, purchase_indices: list[int], quantity: float) -> None:
    """Subtract `quantity` from the purchases in turn, in place. An unknown quantity, 0, drops the first purchase."""
    for index in purchase_indices:
        purchased_quantity = events[index].quantity or 1.0
        if 0 < quantity < purchased_quantity * (1 - _QUANTITY_TOLERANCE):
            events[index] = events[index]._replace(quantity=purchased_quantity - quantity)
            return
        del events[index]
        quantity -= purchased_quantity
        if quantity <= purchased_quantity * _QUANTITY_TOLERANCE:
            return


def _sort_by_time(events: _IndexedEvents) -> list[tuple[int, LoggedEvent]]:
    return sorted(events.items(), key=lambda entry: (entry[1].timestamp, entry[0]))
