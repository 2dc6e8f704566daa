"""Detection of a history store that has lost data, and its repair from the event log."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

from upath import UPath

from facetrec.schema import columns as c
from facetrec.schema.visitors import format_session_visitor
from facetrec.serving.shop.storage.erasure import ErasureList
from facetrec.serving.shop.storage.histories.base import REPLAYED_MARKER, HistoryStore
from facetrec.serving.shop.storage.log_position import LogPosition
from facetrec.store.io import jsonl
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import (
    DEDUPLICATION_KEY,
    RECEIVED_FIELD,
    EventLog,
    assign_session_owner,
    get_visitor,
    list_segments,
)
from facetrec.store.state.sessions import ERASED_OWNER, Login, LoginsBySession

T = TypeVar("T")

_BATCH_SIZE = 2000
_EVENT_FIELDS = (c.USER, c.SESSION, c.ITEM, c.BEHAVIOR, c.TIMESTAMP, RECEIVED_FIELD, DEDUPLICATION_KEY)


class LogReplayer:
    """Keeps the history store level with the event log. It calls `report_data_loss` before it repairs the store."""

    def __init__(
        self,
        layout: RootLayout,
        history_store: HistoryStore,
        erasure_list: ErasureList,
        report_data_loss: Callable[[], None],
    ) -> None:
        self._layout = layout
        self._event_log = EventLog(layout)
        self._history_store = history_store
        self._erasure_list = erasure_list
        self._report_data_loss = report_data_loss
        self._user_id_format = history_store.user_id_format
        self._repair_lock = threading.Lock()

    def has_all_writes(self, position: LogPosition) -> bool:
        """Return whether the store holds the log up to `position`. The caller holds the event log's lock."""
        return self._history_store.get_marker(position.marker) == str(position.write_count)

    def repair_store(self) -> None:
        """Replay the log if the store lacks a write: after a crash, or if it came back empty or from a snapshot.

        The store serves no history meanwhile.
        """
        with self._repair_lock:
            with self._event_log.lock():
                position = LogPosition.load(self._event_log)
                if self.has_all_writes(position) and self._history_store.get_marker(REPLAYED_MARKER):
                    return
                self._report_data_loss()
                self._history_store.set_marker(REPLAYED_MARKER, "")
            self.replay_log()

    def replay_log(self) -> None:
        """Add the log's records that the store lacks. Raise ConnectionError if it is emptied meanwhile."""
        generation = self._history_store.get_generation()
        self.replay_segments()
        with self._event_log.lock():
            self._event_log.migrate_logins()
            logins = self._event_log.read_logins(self._user_id_format)
            for sessions in _iterate_batches(logins):
                self._history_store.add_records([], self._select_active_logins(sessions, logins))
            self._history_store.add_keys(self._event_log.read_erased_keys())
            # A segment may have been rotated or rewritten since `replay_segments`.
            files: list[Path | UPath] = [*self._find_changed_segments(), self._event_log.active_file]
            for file in files:
                for events in _iterate_event_batches(file):
                    self._add_events(events, logins)
            position = LogPosition.load(self._event_log)
            self._check_generation(generation)
            self._history_store.set_marker(position.marker, str(position.write_count))
            self._history_store.set_marker(REPLAYED_MARKER, "yes")

    def replay_segments(self) -> None:
        """Add the segments that are new or have been rewritten. The log's lock is released between batches."""
        generation = self._history_store.get_generation()
        changed_segments = self._find_changed_segments()
        logins = self._event_log.read_logins(self._user_id_format) if changed_segments else {}
        for segment, size in changed_segments.items():
            for events in _iterate_event_batches(segment):
                sessions = {event[c.SESSION] for event in events if not event[c.USER]}
                with self._event_log.lock():
                    self._add_events(events, add_recent_logins(self._history_store, sessions, logins))
            self._check_generation(generation)
            self._history_store.set_marker(segment.name, size)

    def _find_changed_segments(self) -> dict[UPath, str]:
        """Return the segments whose marker differs from their size, which a login or an erasure changes."""
        markers = self._history_store.get_markers()
        sizes = {segment: str(segment.stat().st_size) for segment in list_segments(self._layout)}
        return {segment: size for segment, size in sizes.items() if markers.get(segment.name) != size}

    def _check_generation(self, generation: str) -> None:
        if self._history_store.get_generation() != generation:
            raise ConnectionError("The history store was emptied while the event log was replayed.")

    def _add_events(self, events: list[Record], logins: LoginsBySession) -> None:
        erased_ids = self._erasure_list.get_current_users()
        converted_events = map(self._user_id_format.convert_record, events)
        owned_events = filter(None, (assign_session_owner(event, logins) for event in converted_events))
        self._history_store.add_records([event for event in owned_events if get_visitor(event) not in erased_ids], {})

    def _select_active_logins(self, sessions: list[str], logins: LoginsBySession) -> LoginsBySession:
        """Return the logins of `sessions` that have not expired.

        A listed user's last login stays until the erasure takes its session, so that the session isn't anonymous.
        """
        erased_ids = self._erasure_list.get_current_users()
        now = time.time()
        active_logins = {}
        for session in sessions:
            *earlier_logins, last_login = logins[session]
            if last_login.has_expired(now) or format_session_visitor(session) in erased_ids:
                continue
            active_logins[session] = [
                login._replace(user=ERASED_OWNER) if login.user in erased_ids else login
                for login in earlier_logins
                if not login.has_expired(now)
            ] + [last_login]
        return active_logins


def add_recent_logins(
    history_store: HistoryStore, sessions: Collection[str], logins: LoginsBySession
) -> dict[str, list[Login]]:
    """Return the `logins` of `sessions`, which were read earlier, and those that the store has received since."""
    merged_logins = {session: list(logins.get(session, ())) for session in sessions}
    for session, login in history_store.get_active_logins(sessions).items():
        if all(earlier_login.time < login.time for earlier_login in merged_logins[session]):
            merged_logins[session].append(login)
    return merged_logins


def _iterate_event_batches(file: Path | UPath) -> Iterator[list[Record]]:
    return _iterate_batches(jsonl.read_records(file, _EVENT_FIELDS))


def _iterate_batches(values: Iterable[T]) -> Iterator[list[T]]:
    iterator = iter(values)
    while batch := list(islice(iterator, _BATCH_SIZE)):
        yield batch
