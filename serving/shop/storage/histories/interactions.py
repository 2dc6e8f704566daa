"""The events of a history: their stored encoding, their order, and the part that is sent to the model."""

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

import orjson

from facetrec.reader.tables.reconciliation import LoggedEvent, reconcile_events
from facetrec.schema import columns as c
from facetrec.store.io.jsonl import Record

# Before its latest events of this number, a history needs only the last event of each item and behaviour.
MAX_HISTORY_LENGTH = 5000

Interaction = LoggedEvent  # `payload` is a posted event's `sequence`
_POSTED_ORDER = attrgetter("timestamp", "payload")


def encode_posted_event(event: Record) -> str:
    """Return the stored row for a record of the event log: a JSON list of the fields of an `Interaction`."""
    return orjson.dumps(tuple(Interaction.from_record(event, event.get(c.SEQUENCE, 0)))).decode()


def encode_exported_history(rows: Iterable[Sequence[Any]]) -> str:
    """Return a JSON list of `rows`, which hold the leading fields of an `Interaction`. No rows give "".

    Trailing fields with their default value are omitted.
    """
    stripped_rows = [row if any(row[3:]) else row[:3] for row in rows]
    return orjson.dumps(stripped_rows).decode() if stripped_rows else ""


def decode_exported_histories(histories: Iterable[str]) -> list[Interaction]:
    return [Interaction(*row) for history in histories for row in orjson.loads(history)]


def decode_posted_events(rows: Iterable[str]) -> list[Interaction]:
    """Return the events of `encode_posted_event`'s rows, in the order of `rows`."""
    return list(map(Interaction._make, orjson.loads(f"[{','.join(rows)}]")))


def merge_events(exported: Sequence[Interaction], posted: Iterable[Interaction]) -> list[Interaction]:
    """Return one visitor's events as training reads them: each once, oldest first, and with ties broken."""
    # Rows that differ only in `sequence` are one event, which was sent again after its deduplication key had expired.
    distinct_posted: dict[tuple[Any, ...], Interaction] = {}
    for event in sorted(posted, key=_POSTED_ORDER):
        distinct_posted.setdefault(event[:-1], event)
    events = reconcile_events(exported, distinct_posted.values())
    return _break_ties(events) if distinct_posted else events


def find_superseded_events(events: Sequence[Interaction]) -> list[Interaction]:
    """Return the events before the latest `MAX_HISTORY_LENGTH` whose item and behaviour occur again later."""
    ordered_events = sorted(events, key=attrgetter("timestamp"))
    last_events = {(event.item, event.behavior): event for event in ordered_events}
    old_events = ordered_events[:-MAX_HISTORY_LENGTH]
    return [event for event in old_events if last_events[event.item, event.behavior] is not event]


def select_model_history(
    events: list[Interaction], recent_count: int, retained_behaviors: Collection[str]
) -> list[Interaction]:
    """Return the latest `recent_count` of `events`, and the earlier ones with one of `retained_behaviors`."""
    retained = [event for event in events[:-recent_count] if event.behavior in retained_behaviors]
    history = retained + events[-recent_count:]
    if len(history) <= MAX_HISTORY_LENGTH:
        return history
    superseded_events = set(find_superseded_events(history))
    return [event for event in history if event not in superseded_events]


def _break_ties(events: list[Interaction]) -> list[Interaction]:
    """Move tied events a second apart in the order of their `sequence`, as `tie_breaking.break_ties` does for a table.

    The model orders events by whole seconds alone.
    """
    separated_events = []
    previous_step = None
    timestamp = 0.0
    for event in events:
        step = (event.timestamp, event.payload or 0)
        if step != previous_step:
            timestamp = max(event.timestamp, timestamp + 1)
            previous_step = step
        separated_events.append(event if timestamp == event.timestamp else event._replace(timestamp=int(timestamp)))
    return separated_events
