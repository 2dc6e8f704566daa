"""Erasure of users from all state of the shop API, and the list that keeps them from being stored again."""

import threading
import uuid
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from upath import UPath

from facetrec.buckets import is_in_bucket, translate_bucket_errors
from facetrec.config.config import Config
from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.tables.erased_ids import ErasedIds
from facetrec.reader.tables.erasure_list import read_erasure_list
from facetrec.schema import columns as c
from facetrec.serving.shop.storage.file_state import compute_source_key, get_file_state
from facetrec.serving.shop.storage.histories import open_history_store
from facetrec.serving.shop.storage.impression_log import ImpressionLog
from facetrec.serving.shop.storage.store_registry import delete_former_stores
from facetrec.store.io import jsonl
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout
from facetrec.store.state.erasure_record import ErasureRecord
from facetrec.store.state.event_log import EventLog, list_segments
from facetrec.store.state.log_redaction import LogRedaction

_IDENTITY_FIELDS = (c.USER, c.SESSION)  # of events and logins


def erase_users(config: Config, users: Iterable[str] = ()) -> None:
    """Add `users` to the root's ErasureRecord, and remove all recorded ids from the logs and the history stores.

    The API may be running. `users` may include session ids. The sessions of erased users are recorded too. A file that
    contains no erased id is not rewritten.
    """
    layout = RootLayout(config.root)
    event_log = EventLog(layout)
    with ErasureRecord.edit(layout) as record:
        record.add_listed_ids([user for user in users if user])
    # A bucket may hold the events of an API on another machine, which left no local directory here.
    if not record.ids or not (event_log.directory.exists() or is_in_bucket(layout.root)):
        return

    with event_log.lock():
        erased_ids = _record_sessions(layout)
        _get_signal_file(layout).write_text(uuid.uuid4().hex)
    matched_visitors = _redact_logs(layout, erased_ids)
    try:
        with event_log.lock():
            matched_visitors |= _erase_histories(config, erased_ids)
    finally:
        with ErasureRecord.edit(layout) as record:
            record.mark_matched(erased_ids, matched_visitors)
        delete_former_stores(config)


def _record_sessions(layout: RootLayout) -> ErasedIds:
    """Record each session whose last user is erased, and return all erased ids. The caller holds the log's lock."""
    last_users = {session: logins[-1].user for session, logins in EventLog(layout).read_logins().items()}
    with ErasureRecord.edit(layout) as record:
        erased_users = record.build_erased_ids().select(last_users.values())
        record.add_sessions({session: user for session, user in last_users.items() if user in erased_users})
    return record.build_erased_ids()


def _redact_logs(layout: RootLayout, erased_ids: ErasedIds) -> set[str]:
    """Remove `erased_ids` from the events, the impressions and the logins. Returns the visitors that were in them."""
    matched_visitors = set()

    @cache
    def match_visitor(visitor: str) -> bool:
        if visitor in erased_ids:
            matched_visitors.add(visitor)
        return visitor in matched_visitors

    event_log = EventLog(layout)
    redaction = LogRedaction(event_log.read_logins(), match_visitor)
    event_files: list[Path | UPath] = [event_log.active_file, *list_segments(layout)]
    for file in event_files:
        with event_log.lock():
            jsonl.rewrite_records(file, redaction.redact_event, _IDENTITY_FIELDS)
    _rewrite_impressions(ImpressionLog(layout), redaction.redact_impression)
    # The logins are erased last, so that the rerun of an interrupted erasure still finds the owners of shared sessions.
    with event_log.lock():
        jsonl.rewrite_records(event_log.logins_file, redaction.redact_login)
        jsonl.remove_partial_files(event_log.directory)
        jsonl.remove_partial_files(event_log.segments_directory)
    return matched_visitors


def _erase_histories(config: Config, erased_ids: ErasedIds) -> set[str]:
    """Remove `erased_ids` from the config's history store. Returns the visitors that were in it."""
    try:
        history_store = open_history_store(config)
        visitors = erased_ids.select(history_store.list_visitors())
        history_store.erase_users(visitors, ())
    except ConnectionError as error:
        raise InputError(f"Can't erase users from the history store. {error}") from error
    return visitors


def _rewrite_impressions(impression_log: ImpressionLog, redact: Callable[[Record], Record | None]) -> None:
    """Apply `redact` to every record. The lock is released between files, so that the API can keep logging."""
    with impression_log.lock():
        jsonl.remove_partial_files(impression_log.directory)
        files = impression_log.list_files()
    for file in files:
        with impression_log.lock():
            jsonl.rewrite_records(file, redact, (c.USER,))


class ErasureList:
    """The ids of the root's ErasureRecord and the config's `erase` list. `users` has them as of the last `refresh`."""

    def __init__(self, config: Config) -> None:
        self.users = ErasedIds()
        self._config = config
        self._layout = RootLayout(config.root)
        self._source_key = ""
        self._lock = threading.Lock()
        self._signal_file = _get_signal_file(self._layout)
        self._signal_state = get_file_state(self._signal_file)
        self.refresh()

    def refresh(self, is_forced: bool = False) -> None:
        """Read the record and the list again if `is_forced` or their files have changed."""
        record_file = self._layout.erasure_record_file
        with self._lock, translate_bucket_errors(record_file):
            paths = [self._config.erase, str(record_file) if record_file.exists() else None]
            source_key = compute_source_key(Source(path=list(filter(None, paths))))
            if is_forced or source_key != self._source_key:
                # The list is read first, so that an id that moves from the list to the record is in one of them.
                listed_ids = read_erasure_list(self._config.erase)
                self.users = ErasureRecord.load(self._layout).build_erased_ids(listed_ids)
                self._source_key = source_key

    def get_current_users(self) -> ErasedIds:
        """Return the erased visitors, including those of any erasure that has started since the latest `refresh`.

        A writer calls this while it holds its log's lock, so that it can't store a user who has just been erased.
        """
        signal_state = get_file_state(self._signal_file)
        if signal_state != self._signal_state:
            self.refresh(is_forced=True)
            self._signal_state = signal_state
        return self.users


def _get_signal_file(layout: RootLayout) -> Path:
    """Return the file that each erasure rewrites first, to make running API processes read the erased ids again."""
    return EventLog(layout).directory / "erasure"
