"""The history store in a local SQLite file, which is the default."""

import sqlite3
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import orjson

from facetrec.schema.user_id_format import UserIdFormat
from facetrec.schema.visitors import SESSION_PREFIX, format_session_visitor, get_session_id
from facetrec.serving.shop.storage.file_state import get_file_state
from facetrec.serving.shop.storage.histories.base import (
    STORE_FORMAT,
    ExportedHistory,
    HistoryStore,
    StoredVisitor,
    list_deduplication_keys,
)
from facetrec.serving.shop.storage.histories.interactions import encode_posted_event
from facetrec.store.io.jsonl import Record
from facetrec.store.state.event_log import get_visitor
from facetrec.store.state.sessions import ERASED_OWNER, Login, LoginsBySession

# Only the event log must survive a power failure, so a commit here doesn't wait for fsync.
_SETUP_SCRIPT = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS exported (visitor TEXT, origin TEXT, events TEXT, PRIMARY KEY (visitor, origin));
CREATE TABLE IF NOT EXISTS posted (visitor TEXT, event TEXT, PRIMARY KEY (visitor, event)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS logins (session TEXT PRIMARY KEY, time REAL, user TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS deduplication_keys (key TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS markers (name TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
"""
_INSERT_KEY = "INSERT OR IGNORE INTO deduplication_keys (key) VALUES (?)"
_EVENT_TABLES = ("exported", "posted")
_VACUUM_MARKER = "vacuum"  # non-empty from a deletion until the file has been vacuumed
_BUSY_TIMEOUT_SECONDS = 60


class SqliteHistoryStore(HistoryStore):
    """A file in `directory`. Each thread has its own connection."""

    def __init__(self, directory: Path, required_markers: Sequence[str], user_id_format: UserIdFormat) -> None:
        super().__init__(required_markers, user_id_format)
        directory.mkdir(parents=True, exist_ok=True)
        self._file = directory / f"histories-{STORE_FORMAT}.sqlite"
        self._thread_state = threading.local()

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield this thread's connection, and commit on exit. Any database error becomes ConnectionError."""
        try:
            with self._get_connection() as connection:
                yield connection
        except sqlite3.DatabaseError as error:
            raise ConnectionError(f"Can't use {self._file}: {error}.") from error

    def _get_connection(self) -> sqlite3.Connection:
        """Return this thread's connection, or a new one if its file has been deleted or replaced."""
        if getattr(self._thread_state, "inode", None) != get_file_state(self._file)[:1]:
            vars(self._thread_state).clear()
            connection = sqlite3.connect(self._file, timeout=_BUSY_TIMEOUT_SECONDS)
            inode = get_file_state(self._file)[:1]
            connection.executescript(_SETUP_SCRIPT)
            self._thread_state.connection = connection
            self._thread_state.inode = inode
        return self._thread_state.connection

    def _read_visitor(self, visitor: str) -> StoredVisitor:
        with self._open_transaction() as connection:
            connection.execute("BEGIN")  # so that the statements read one snapshot
            exported = connection.execute("SELECT events FROM exported WHERE visitor = ?", [visitor]).fetchall()
            posted = connection.execute("SELECT event FROM posted WHERE visitor = ?", [visitor]).fetchall()
            markers = [_read_marker(connection, name) for name in self.required_markers]
        return StoredVisitor([history for (history,) in exported], [row for (row,) in posted], markers)

    def _read_logins(self, sessions: Collection[str]) -> dict[str, Login]:
        with self._open_transaction() as connection:
            rows = _execute_where_in(connection, "SELECT session, time, user FROM logins", "session", sessions)
            return {session: Login(login_time, user) for session, login_time, user in rows}

    def _delete_posted_rows(self, visitor: str, rows: Collection[str]) -> None:
        with self._open_transaction() as connection:
            parameters = [(visitor, row) for row in rows]
            connection.executemany("DELETE FROM posted WHERE visitor = ? AND event = ?", parameters)

    def check_settings(self) -> None:
        """SQLite has no server."""

    def find_stored_keys(self, keys: Collection[str]) -> set[str]:
        with self._open_transaction() as connection:
            return {key for (key,) in _execute_where_in(connection, "SELECT key FROM deduplication_keys", "key", keys)}

    def add_keys(self, keys: Collection[str]) -> None:
        with self._open_transaction() as connection:
            connection.executemany(_INSERT_KEY, [(key,) for key in keys])

    def add_records(self, events: Sequence[Record], logins: LoginsBySession, counter_marker: str = "") -> None:
        event_rows = [(get_visitor(event), encode_posted_event(event)) for event in events]
        key_rows = [(key,) for event in events for key in list_deduplication_keys(event)]
        login_rows = [(session, *logins[session][-1]) for session in logins]
        moves = [(logins[session][0].user, format_session_visitor(session)) for session in logins]
        with self._open_transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO posted (visitor, event) VALUES (?, ?)", event_rows)
            connection.executemany(_INSERT_KEY, key_rows)
            connection.executemany("REPLACE INTO logins (session, time, user) VALUES (?, ?, ?)", login_rows)
            for table in _EVENT_TABLES:
                connection.executemany(f"UPDATE OR REPLACE {table} SET visitor = ? WHERE visitor = ?", moves)
                connection.execute(f"DELETE FROM {table} WHERE visitor = ?", [ERASED_OWNER])
            connection.execute("UPDATE markers SET value = value + 1 WHERE name = ?", [counter_marker])

    def put_exported_histories(self, histories: Collection[ExportedHistory]) -> None:
        empty_parts = [(history.visitor, history.origin) for history in histories if not history.rows]
        parts = [history for history in histories if history.rows]
        with self._open_transaction() as connection:
            connection.executemany("DELETE FROM exported WHERE visitor = ? AND origin = ?", empty_parts)
            connection.executemany("REPLACE INTO exported (visitor, origin, events) VALUES (?, ?, ?)", parts)

    def list_users(self, max_count: int) -> list[str]:
        statement = "SELECT DISTINCT visitor FROM exported WHERE visitor NOT GLOB ? ORDER BY visitor LIMIT ?"
        with self._open_transaction() as connection:
            return [user for (user,) in connection.execute(statement, [f"{SESSION_PREFIX}*", max_count])]

    def list_visitors(self) -> Iterator[str]:
        queries = [f"SELECT DISTINCT visitor FROM {table}" for table in _EVENT_TABLES]
        statement = " UNION ALL ".join([*queries, "SELECT user FROM logins", "SELECT ? || session FROM logins"])
        with self._open_transaction() as connection:
            yield from (visitor for (visitor,) in connection.execute(statement, [SESSION_PREFIX]))

    def erase_users(self, users: Collection[str], sessions: Collection[str]) -> None:
        self.delete_earlier_formats()
        visitors = [*users, *map(format_session_visitor, sessions)]
        with self._open_transaction() as connection:
            initial_change_count = connection.total_changes
            for table in _EVENT_TABLES:
                _execute_where_in(connection, f"DELETE FROM {table}", "visitor", visitors)
            _execute_where_in(connection, "DELETE FROM logins", "user", users)
            _execute_where_in(connection, "DELETE FROM logins", "session", list(map(get_session_id, visitors)))
            if connection.total_changes > initial_change_count:
                # In the same transaction, so that the rerun of an interrupted erasure still vacuums.
                _write_marker(connection, _VACUUM_MARKER, "due")
        if self.get_marker(_VACUUM_MARKER):
            self._purge_deleted_rows()
            self.set_marker(_VACUUM_MARKER, "")

    def _purge_deleted_rows(self) -> None:
        """Remove the copies of deleted rows from the free space of split pages and from the write-ahead log."""
        with self._open_transaction() as connection:
            connection.execute("VACUUM")
            is_blocked, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            if is_blocked:
                raise ConnectionError(f"Another program is reading {self._file}; close it and erase again.")

    def delete_earlier_formats(self) -> None:
        for store_format in range(1, STORE_FORMAT):
            for file in list(self._file.parent.glob(f"histories-{store_format}.sqlite*")):
                file.unlink(missing_ok=True)

    def get_marker(self, name: str) -> str | None:
        with self._open_transaction() as connection:
            return _read_marker(connection, name)

    def get_markers(self) -> dict[str, str]:
        with self._open_transaction() as connection:
            return dict(connection.execute("SELECT name, value FROM markers"))

    def set_marker(self, name: str, value: str) -> None:
        with self._open_transaction() as connection:
            _write_marker(connection, name, value)


def _read_marker(connection: sqlite3.Connection, name: str) -> str | None:
    return connection.execute("SELECT (SELECT value FROM markers WHERE name = ?)", [name]).fetchall()[0][0]


def _write_marker(connection: sqlite3.Connection, name: str, value: str) -> None:
    connection.execute("REPLACE INTO markers (name, value) VALUES (?, ?)", [name, value])


def _execute_where_in(
    connection: sqlite3.Connection, statement: str, column: str, values: Collection[str]
) -> sqlite3.Cursor:
    """Execute `statement` on the rows whose `column` is in `values`.

    The values are bound as one JSON array, so SQLite's limit on the number of parameters doesn't apply.
    """
    json_array = orjson.dumps(list(values)).decode()
    return connection.execute(f"{statement} WHERE {column} IN (SELECT value FROM json_each(?))", [json_array])
