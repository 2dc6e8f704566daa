"""The shop API's log of events, logins and stock overrides, as JSON Lines files under the root.

The API appends events to one active file. `rotate_events` moves them into a segment, which a run can hash and read.
"""

import hashlib
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import orjson
from upath import UPath

from facetrec.config.config import Config
from facetrec.schema import columns as c
from facetrec.schema.user_id_format import UserIdFormat
from facetrec.schema.visitors import format_session_visitor
from facetrec.store.io.jsonl import Record, lock_directory, read_records, rewrite_records, write_records
from facetrec.store.layout import RootLayout
from facetrec.store.state.sessions import ERASED_OWNER, Login, LoginsBySession, find_owner

DEDUPLICATION_KEY = "key"  # the field that is equal for an event that is sent twice
RECEIVED_FIELD = "received"  # the field with the time at which the API received the record, in epoch seconds
ANONYMOUS_KEY_PREFIX = "s"  # of the deduplication key of an event that was sent without a user
ERASED_KEYS_FIELD = "keys"  # of an erased user's login: the deduplication keys of their anonymous events
_IDENTITY_FIELDS = (c.USER, c.SESSION)


class EventLog:
    """The paths of the log's files. Code that changes one of them must hold `lock()`."""

    def __init__(self, layout: RootLayout) -> None:
        self.directory = layout.local_directory / "shop"
        self.active_file = self.directory / "open.jsonl"
        self.logins_file = self.directory / "logins.jsonl"
        self.stock_overrides_file = self.directory / "patches.jsonl"
        self.segments_directory = layout.root / "shop" / "events"

    def lock(self) -> AbstractContextManager[None]:
        """Return a context manager that holds the log's lock, which is not reentrant."""
        return lock_directory(self.directory)

    def read_logins(self, user_id_format: UserIdFormat = UserIdFormat.TEXT) -> dict[str, list[Login]]:
        """Return each session's logins, oldest first. A login without a time counts as later than every event."""
        logins: dict[str, list[Login]] = {}
        for record in map(user_id_format.convert_record, read_records(self.logins_file, _IDENTITY_FIELDS)):
            logins.setdefault(record[c.SESSION], []).append(Login(record.get(RECEIVED_FIELD, math.inf), record[c.USER]))
        return logins

    def read_erased_keys(self) -> list[str]:
        """Return the deduplication keys of erased users' anonymous events in sessions that are still in use."""
        return [key for login in read_records(self.logins_file) for key in login.get(ERASED_KEYS_FIELD, ())]

    def migrate_logins(self) -> None:
        """Give the current time to the logins that an earlier release stored without one."""
        time_field = {RECEIVED_FIELD: time.time()}
        rewrite_records(self.logins_file, lambda login: login if RECEIVED_FIELD in login else login | time_field)


def list_api_event_files(config: Config, table: c.TableSpec) -> list[UPath]:
    """Return the files with the rows of `table` that came through the shop API. Only the events table has any."""
    return list_segments(RootLayout(config.root)) if table == c.EVENTS else []


def list_segments(layout: RootLayout) -> list[UPath]:
    """Return the rotated files, which a `Source` with default options can read.

    Only `rotate_events` and an erasure change them.
    """
    directory = EventLog(layout).segments_directory
    return sorted(directory.glob("*.jsonl"), key=str) if directory.exists() else []


def rotate_events(layout: RootLayout) -> None:
    """Move the active file's events to a new segment, and assign anonymous events to users who have since logged in."""
    event_log = EventLog(layout)
    if not event_log.directory.exists():
        return
    with event_log.lock():
        logins = event_log.read_logins()
        _write_segment(event_log)
        event_log.active_file.unlink(missing_ok=True)
    if not logins:
        return
    for segment in list_segments(layout):
        with event_log.lock():
            rewrite_records(segment, lambda event: assign_session_owner(event, logins), _IDENTITY_FIELDS)


def assign_session_owner(event: Record, logins: LoginsBySession) -> Record | None:
    """Return a copy of an anonymous `event` with its owner as the user, or None if the owner has been erased.

    An event that has a user, or no owner yet, is returned as is.
    """
    if event[c.USER] or event[c.SESSION] not in logins:
        return event
    owner = find_owner(logins[event[c.SESSION]], event[RECEIVED_FIELD])
    if owner is None:
        return event
    return None if owner == ERASED_OWNER else event | {c.USER: owner}


def get_visitor(event: Record) -> str:
    """Return the visitor id of an event: its user's, or else its session's."""
    return event[c.USER] or format_session_visitor(event[c.SESSION])


def compute_key(*values: object) -> str:
    """Return a stable hash, of 24 hexadecimal digits, of JSON-serialisable `values`."""
    return hashlib.blake2b(orjson.dumps(values), digest_size=12).hexdigest()


def _write_segment(event_log: EventLog) -> None:
    first_event = next(read_records(event_log.active_file, (RECEIVED_FIELD, DEDUPLICATION_KEY)), None)
    if first_event is None:
        return
    # The name depends only on the first event, so a rotation that is repeated after a kill overwrites its own segment.
    name = f"{int(first_event[RECEIVED_FIELD])}-{first_event[DEDUPLICATION_KEY]}.jsonl"
    # The active file may hold records of an earlier release, which have no `sequence`.
    events = ({c.SEQUENCE: 0} | event for event in read_records(event_log.active_file, (DEDUPLICATION_KEY,)))
    write_records(event_log.segments_directory / name, _deduplicate_events(events))


def _deduplicate_events(events: Iterable[Record]) -> Iterator[Record]:
    seen_keys = set()
    for event in events:
        if event[DEDUPLICATION_KEY] not in seen_keys:
            seen_keys.add(event[DEDUPLICATION_KEY])
            yield event
