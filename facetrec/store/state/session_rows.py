"""Assigning the rows of anonymous sessions, as the reader returns them, to the users who logged in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.config import Config
from facetrec.config.sources import Source
from facetrec.reader.files.paths import list_files
from facetrec.reader.formats.column_mapping import find_columns
from facetrec.reader.formats.scanner import peek_table
from facetrec.schema import columns as c
from facetrec.schema.visitors import SESSION_PREFIX, get_session_id
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import EventLog
from facetrec.store.state.sessions import ERASED_OWNER, Login, LoginsBySession, find_owner


def find_session_prefix(source: Source) -> str:
    """Return what the reader puts before the session ids of `source`. It is "" if the files have only sessions."""
    file_format, names = peek_table(list_files(source)[0], source)
    mapping = find_columns(names, c.EVENTS, file_format)
    has_only_sessions = c.SESSION in mapping and c.USER not in mapping
    return file_format.session_prefix or ("" if has_only_sessions else SESSION_PREFIX)


@dataclass(frozen=True)
class SessionAssigner:
    """A picklable transform of event rows. The default instance changes nothing."""

    logins: LoginsBySession | None = None
    session_prefix: str = SESSION_PREFIX  # of the export

    @classmethod
    def from_config(cls, config: Config, table: c.TableSpec) -> Self:
        """Return the transform for the rows of `table`. Only events have sessions."""
        if table.name != c.EVENTS.name or not config.events:
            return cls()
        return cls(EventLog(RootLayout(config.root)).read_logins(), find_session_prefix(config.events))

    def __call__(self, rows: pa.Table) -> pa.Table:
        """Replace each session by its owner, if it has one, and drop the rows of an erased owner."""
        if self.session_prefix != SESSION_PREFIX and c.IS_POSTED in rows.column_names:
            rows = self._convert_posted_prefix(rows)
        if not self.logins or not len(rows):
            return rows
        users = rows[c.USER].combine_chunks()
        visitors = pc.filter(users, pc.starts_with(users, self.session_prefix)).unique().to_pylist()
        logins_by_visitor = {
            visitor: self.logins[session]
            for visitor in visitors
            if (session := visitor.removeprefix(self.session_prefix)) in self.logins
        }
        if not logins_by_visitor:
            return rows
        has_login = pc.is_in(users, pa.array(list(logins_by_visitor)))
        session_rows = rows.filter(has_login)
        owners = []
        for visitor, timestamp in zip(*session_rows.select([c.USER, c.TIMESTAMP]).to_pydict().values(), strict=True):
            owner = find_row_owner(logins_by_visitor[visitor], timestamp)
            owners.append(visitor if owner is None else owner)
        users = pc.replace_with_mask(users, has_login, pa.array(owners, pa.string()))
        return _replace_users(rows, users).filter(pc.not_equal(users, ERASED_OWNER))

    def format_export_id(self, visitor: str) -> str:
        """Return the id that the rows of `visitor` have in the export."""
        session = get_session_id(visitor)
        return self.session_prefix + session if session else visitor

    def _convert_posted_prefix(self, rows: pa.Table) -> pa.Table:
        """Give the API's sessions the export's prefix, so that a session's rows from both have one id."""
        is_posted_session = pc.and_(rows[c.IS_POSTED], pc.starts_with(rows[c.USER], SESSION_PREFIX))
        if not pc.any(is_posted_session).as_py():
            return rows
        converted_ids = pc.utf8_replace_slice(rows[c.USER], 0, len(SESSION_PREFIX), self.session_prefix)
        return _replace_users(rows, pc.if_else(is_posted_session, converted_ids, rows[c.USER]))


def find_row_owner(logins: Sequence[Login], timestamp: int) -> str | None:
    """Return `find_owner` for a row with a `timestamp` in whole seconds, which follows the logins within its second."""
    return find_owner(logins, math.nextafter(timestamp + 1, 0))


def _replace_users(rows: pa.Table, users: pa.Array | pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.column_names.index(c.USER), c.USER, users)
