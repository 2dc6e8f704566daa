"""Ingestion of events and logins: first into the durable event log, then into the history store."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from facetrec.config.config import Config
from facetrec.reader.files import paths
from facetrec.reader.formats.scanner import peek_table
from facetrec.schema import columns as c
from facetrec.schema.normalization import normalize_behavior
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.schema.visitors import format_session_visitor
from facetrec.serving.shop.schema import Event
from facetrec.serving.shop.storage.erasure import ErasureList
from facetrec.serving.shop.storage.histories.base import HistoryStore, UnconfirmedWriteError, derive_anonymous_key
from facetrec.serving.shop.storage.log_position import LogPosition
from facetrec.serving.shop.storage.replay import LogReplayer
from facetrec.store.io import jsonl
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import DEDUPLICATION_KEY, RECEIVED_FIELD, EventLog, compute_key
from facetrec.store.state.sessions import Login

RECOMMENDATION_FIELD = "recommendation"  # of a stored event: the id of the response that led to it, or ""

_LOGIN_RENEWAL_SECONDS = SECONDS_PER_DAY  # after which a repeated login is stored again, to extend the session
# An event's `sequence` is its timestamp's milliseconds times this, plus its arrival number. A float64 holds it exactly.
_ARRIVAL_NUMBER_LIMIT = 9 * 10**12


class IngestionCounts(NamedTuple):
    stored_count: int
    duplicate_count: int
    erased_count: int  # events of erased users and sessions, which are not stored


class _StoreState(NamedTuple):
    """What the history store knows of one request's keys and sessions."""

    position: LogPosition
    stored_keys: set[str]
    active_logins: dict[str, Login]


class EventIngestor:
    """Writes events and logins, from one thread. The event log is the source of truth, and the store is its cache."""

    def __init__(
        self, config: Config, history_store: HistoryStore, erasure_list: ErasureList, replayer: LogReplayer
    ) -> None:
        self.behavior_renames = _read_behavior_renames(config)
        self._target_behavior = config.events.target if config.events else "buy"
        self._event_log = EventLog(RootLayout(config.root))
        self._history_store = history_store
        self._erasure_list = erasure_list
        self._replayer = replayer
        self._user_id_format = history_store.user_id_format
        self._arrival_number = 0  # increases, and is at least the epoch milliseconds, so that a restart keeps the order

    def resolve_behavior(self, event: Event) -> str:
        """Return the event's behaviour as training reads it: normalized, and then renamed."""
        behavior = normalize_behavior(event.behavior)
        return self.behavior_renames.get(behavior, behavior)

    def ingest_events(self, events: Sequence[Event]) -> IngestionCounts:
        """Store all events that are neither duplicates nor of an erased visitor, or none. They are then on disk."""
        records = self._build_records(events)
        keys = {record[DEDUPLICATION_KEY] for record in records}
        new_records = []
        logins = []
        duplicate_count = 0
        with self._lock_store(keys, {record[c.SESSION] for record in records} - {""}) as state:
            for original_record in records:
                record = self._resolve_visitor(original_record, state.active_logins)
                if record is None:
                    continue
                if record[DEDUPLICATION_KEY] in state.stored_keys:
                    duplicate_count += 1
                    continue
                state.stored_keys.add(record[DEDUPLICATION_KEY])
                record[RECEIVED_FIELD] = time.time()  # under the lock, so that it orders events and logins
                new_records.append(record)
                if original_record[c.USER]:
                    logins += _apply_login(record, state.active_logins)
            self._write_records(new_records, logins, state.position)
        return IngestionCounts(len(new_records), duplicate_count, len(records) - len(new_records) - duplicate_count)

    def ingest_login(self, session: str, user: str) -> None:
        """Assign the anonymous events of `session`, past and future, to `user`."""
        with self._lock_store((), [session]) as state:
            record = {c.SESSION: session, c.USER: self._user_id_format.convert_id(user), RECEIVED_FIELD: time.time()}
            if login := self._resolve_visitor(record, state.active_logins):
                self._write_records([], _apply_login(login, state.active_logins), state.position)

    def _build_records(self, events: Sequence[Event]) -> list[Record]:
        """Return the events as records. Consecutive purchases are the lines of an order, and stay tied."""
        received_time = time.time()
        self._arrival_number = max(self._arrival_number, int(1000 * received_time))
        records = []
        follows_purchase = False
        for event in events:
            is_purchase = self.resolve_behavior(event) == self._target_behavior
            if not (is_purchase and follows_purchase):
                self._arrival_number += 1
            follows_purchase = is_purchase
            records.append(self._build_record(event, received_time))
        return records

    def _build_record(self, event: Event, received_time: float) -> Record:
        behavior = self.resolve_behavior(event)
        user = self._user_id_format.convert_id(event.user or "")
        event_time = event.timestamp.timestamp() if event.timestamp else received_time
        timestamp, milliseconds = divmod(round(event_time * 1_000_000) // 1000, 1000)
        return {
            c.USER: user,
            c.SESSION: event.session or "",
            c.ITEM: event.item,
            c.BEHAVIOR: behavior,
            c.TIMESTAMP: timestamp,
            c.SEQUENCE: milliseconds * _ARRIVAL_NUMBER_LIMIT + self._arrival_number,
            c.EVENT_ID: event.id or "",
            c.ORDER: event.order or "",
            c.QUANTITY: event.quantity,
            c.PRICE: event.price,
            RECOMMENDATION_FIELD: event.recommendation or "",
            RECEIVED_FIELD: received_time,
            DEDUPLICATION_KEY: _compute_deduplication_key(event, user, behavior, timestamp),
        }

    @contextmanager
    def _lock_store(self, keys: Collection[str], sessions: Collection[str]) -> Iterator[_StoreState]:
        """Hold the event log's lock, and yield the state of a store that holds the whole log."""
        for is_repaired in (False, True):
            if is_repaired:
                self._replayer.repair_store()
            with self._event_log.lock():
                state = _StoreState(
                    LogPosition.load(self._event_log),
                    self._history_store.find_stored_keys(keys),
                    self._history_store.get_active_logins(sessions),
                )
                if self._replayer.has_all_writes(state.position):  # last, so that it vouches for the other reads
                    yield state
                    return
        raise ConnectionError("The history store has lost data, and is being rebuilt.")

    def _resolve_visitor(self, record: Record, active_logins: Mapping[str, Login]) -> Record | None:
        """Return `record` with the logged-in user if it has none, and without an erased session's id.

        Returns None for a record of an erased visitor.
        """
        erased_ids = self._erasure_list.get_current_users()
        session = record[c.SESSION]
        if session and format_session_visitor(session) in erased_ids:
            record = record | {c.SESSION: ""}
        elif not record[c.USER] and session in active_logins:
            record = record | {c.USER: active_logins[session].user}
        is_erased = record[c.USER] in erased_ids if record[c.USER] else not record[c.SESSION]
        return None if is_erased else record

    def _write_records(self, events: list[Record], login_records: list[Record], position: LogPosition) -> None:
        """Write to the log and to the store. If either refuses, the log is rolled back.

        The position advances first, so that a crash at any later point leaves the store detectably behind.
        """
        if not events and not login_records:
            return
        logins: dict[str, list[Login]] = {}
        for record in login_records:
            logins.setdefault(record[c.SESSION], []).append(Login(record[RECEIVED_FIELD], record[c.USER]))
        position._replace(write_count=position.write_count + 1).save(self._event_log)
        unconfirmed_error = None
        try:
            with (
                jsonl.append_provisionally(self._event_log.logins_file, login_records),
                jsonl.append_provisionally(self._event_log.active_file, events),
            ):
                try:
                    self._history_store.add_records(events, logins, position.marker)
                except UnconfirmedWriteError as error:
                    unconfirmed_error = error  # the store may have the keys, so the log must keep the events
        except OSError:
            position.save(self._event_log)
            raise
        if unconfirmed_error:
            raise unconfirmed_error


def _compute_deduplication_key(event: Event, user: str, behavior: str, timestamp: int) -> str:
    """Return a hash of the fields that identify `event`: its id, or else its second and its order."""
    values = [user or event.session, event.item, behavior, event.id or timestamp]
    if event.order and not event.id:
        values.append(event.order)
    if event.quantity and event.quantity < 0:
        values.append(c.RETURN)
    key = compute_key(*values)
    return key if user else derive_anonymous_key(key)


def _apply_login(record: Record, active_logins: dict[str, Login]) -> list[Record]:
    """Update `active_logins` with the user and session of `record`, and return the login to store, if there is one."""
    session = record[c.SESSION]
    login = Login(record[RECEIVED_FIELD], record[c.USER])
    previous = active_logins.get(session)
    is_repeated = previous and previous.user == login.user and login.time < previous.time + _LOGIN_RENEWAL_SECONDS
    if not session or is_repeated:
        return []
    active_logins[session] = login
    return [{c.SESSION: session, c.USER: login.user, RECEIVED_FIELD: login.time}]


def _read_behavior_renames(config: Config) -> dict[str, str]:
    """Return the config's renames of behaviours, with those of the published format that the event files have."""
    if not config.events:
        return {}
    first_file = paths.list_files(config.events)[0]
    read_options = peek_table(first_file, config.events)[0]
    return read_options.behaviors
