"""The interface of a history store, and the logic that its implementations share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from facetrec.schema import columns as c
from facetrec.schema.user_id_format import UserIdFormat
from facetrec.schema.visitors import get_session_id
from facetrec.serving.shop.storage.histories.interactions import (
    MAX_HISTORY_LENGTH,
    Interaction,
    decode_exported_histories,
    decode_posted_events,
    find_superseded_events,
    merge_events,
)
from facetrec.store.io.jsonl import Record
from facetrec.store.state.event_log import ANONYMOUS_KEY_PREFIX, DEDUPLICATION_KEY
from facetrec.store.state.sessions import Login, LoginsBySession

STORE_FORMAT = 2  # in the name of the SQLite file, and in the prefix of the Redis keys
EXPORT_MARKER = "export"  # holds the key of the loaded export
REPLAYED_MARKER = "replayed"  # non-empty while the store holds the whole event log
_GENERATION_MARKER = "generation"
_MIN_COMPACTED_EVENT_COUNT = 1000


class UnconfirmedWriteError(ConnectionError):
    """The store didn't answer, so it may or may not have applied a write."""


class ExportedHistory(NamedTuple):
    """The part of the export's rows of one user or session that belongs to `visitor`."""

    visitor: str
    origin: str  # a hash of the visitor id that the rows have in the export
    rows: str  # from `encode_exported_history`; "" deletes the part


class StoredVisitor(NamedTuple):
    exported_histories: list[str]
    posted_rows: list[str]
    markers: list[str | None]  # the values of the store's required markers


class HistoryStore(ABC):
    """Each visitor's events, from the export and from the API, by visitor id.

    An instance is thread-safe. An unusable store raises ConnectionError. A writer holds the event log's lock.
    """

    def __init__(self, required_markers: Sequence[str], user_id_format: UserIdFormat) -> None:
        """A store that lacks one of `required_markers` is new or has lost data, and returns no history.

        Writers convert user ids to `user_id_format`.
        """
        self.required_markers = required_markers
        self.user_id_format = user_id_format

    def get_history(self, visitor: str) -> tuple[str, list[Interaction]]:
        """Return the resolved id of `visitor`, and that id's events, oldest first.

        A session resolves to the user who is logged in to it, and a user id to its spelling in `user_id_format`.
        """
        visitor = self.user_id_format.convert_id(visitor)
        session = get_session_id(visitor)
        if session and (login := self.get_active_logins([session]).get(session)):
            visitor = login.user
        stored = self._read_visitor(visitor)
        if not all(stored.markers):
            raise ConnectionError("The history store has lost data, and is being rebuilt.")
        posted = decode_posted_events(stored.posted_rows)
        if len(posted) >= MAX_HISTORY_LENGTH + _MIN_COMPACTED_EVENT_COUNT:
            self._compact_events(visitor, dict(zip(posted, stored.posted_rows, strict=True)))
        return visitor, merge_events(decode_exported_histories(stored.exported_histories), posted)

    def get_active_logins(self, sessions: Collection[str]) -> dict[str, Login]:
        """Return the last login of each of `sessions`. Sessions without one, or with an expired one, are omitted."""
        logins = self._read_logins(sessions) if sessions else {}
        return {session: login for session, login in logins.items() if not login.has_expired(time.time())}

    def get_generation(self) -> str:
        """Return an id that changes when the store is emptied. A long load compares it before and after."""
        if not self.get_marker(_GENERATION_MARKER):
            self.set_marker(_GENERATION_MARKER, uuid.uuid4().hex)
        return self.get_marker(_GENERATION_MARKER) or uuid.uuid4().hex

    def _compact_events(self, visitor: str, rows_by_event: Mapping[Interaction, str]) -> None:
        """Bound the cost of reading `visitor`. Events with an order or a quantity stay, as returns depend on them."""
        superseded_events = find_superseded_events(list(rows_by_event))
        rows = [rows_by_event[event] for event in superseded_events if not (event.order or event.quantity)]
        if len(rows) >= _MIN_COMPACTED_EVENT_COUNT:
            self._delete_posted_rows(visitor, rows)

    @abstractmethod
    def _read_visitor(self, visitor: str) -> StoredVisitor:
        """Return the rows of `visitor`. The markers must not be read before them."""

    @abstractmethod
    def _read_logins(self, sessions: Collection[str]) -> dict[str, Login]:
        """Return the last login of those of `sessions` that have one."""

    @abstractmethod
    def _delete_posted_rows(self, visitor: str, rows: Collection[str]) -> None:
        """Delete `rows`, which come from `_read_visitor`."""

    @abstractmethod
    def check_settings(self) -> None:
        """Raise InputError if the server is configured in a way that breaks the store."""

    @abstractmethod
    def find_stored_keys(self, keys: Collection[str]) -> set[str]:
        """Return the deduplication `keys` whose events have already been added."""

    @abstractmethod
    def add_keys(self, keys: Collection[str]) -> None:
        """Add the deduplication `keys` of events that have been erased."""

    @abstractmethod
    def add_records(self, events: Sequence[Record], logins: LoginsBySession, counter_marker: str = "") -> None:
        """Atomically add `events` of the event log, then `logins`, and increment `counter_marker` if it is given.

        A session's anonymous events, exported or posted, move to the first of its `logins`, or are deleted if that is
        `ERASED_OWNER`. The last becomes its login. Adding a record twice has no further effect.
        """

    @abstractmethod
    def put_exported_histories(self, histories: Collection[ExportedHistory]) -> None:
        """Replace the rows of each visitor and origin."""

    @abstractmethod
    def list_users(self, max_count: int) -> list[str]:
        """Return up to `max_count` users who have an exported history, sorted by id."""

    @abstractmethod
    def list_visitors(self) -> Iterator[str]:
        """Yield each visitor id that has events or a login, possibly more than once."""

    @abstractmethod
    def erase_users(self, users: Collection[str], sessions: Collection[str]) -> None:
        """Delete the events and logins of the visitor ids `users` and of `sessions`, and stores of earlier formats."""

    @abstractmethod
    def delete_earlier_formats(self) -> None:
        """Delete the stores of earlier releases, which no erasure would reach."""

    @abstractmethod
    def get_marker(self, name: str) -> str | None:
        """Return one marker, or None if it is not set."""

    @abstractmethod
    def get_markers(self) -> dict[str, str]:
        """Return the markers, which record what has been loaded into the store."""

    @abstractmethod
    def set_marker(self, name: str, value: str) -> None:
        """Create or replace one marker."""


def derive_anonymous_key(key: str) -> str:
    """Return the deduplication key of an anonymous event, given the key that a user with the session's id would get."""
    return ANONYMOUS_KEY_PREFIX + key


def list_deduplication_keys(event: Record) -> list[str]:
    """Return the keys by which a retry of a logged `event` is recognised.

    A record without `event_id` is from an earlier release, whose keys didn't tell a session from a user.
    """
    key = event[DEDUPLICATION_KEY]
    return [key, derive_anonymous_key(key)] if event[c.SESSION] and c.EVENT_ID not in event else [key]
