"""What an erasure does to each record of the shop API's logs."""

from collections.abc import Callable

from facetrec.schema import columns as c
from facetrec.schema.visitors import format_session_visitor, get_session_id
from facetrec.store.io.jsonl import Record
from facetrec.store.state.event_log import (
    ANONYMOUS_KEY_PREFIX,
    DEDUPLICATION_KEY,
    ERASED_KEYS_FIELD,
    assign_session_owner,
    get_visitor,
)
from facetrec.store.state.sessions import ERASED_OWNER, LoginsBySession


class LogRedaction:
    """Transforms for `jsonl.rewrite_records`. `is_erased` takes a visitor id.

    A session is erased along with the user who logged in to it last, so it never falls to an earlier user. Those users
    keep their own events, without the session's id.

    Attributes:
        erased_sessions: The sessions with a login that are erased, by their own id or along with their last user.
    """

    def __init__(self, logins: LoginsBySession, is_erased: Callable[[str], bool]) -> None:
        self._logins = logins
        self._is_erased = is_erased
        self._sessions_of_erased_users = {session for session in logins if is_erased(logins[session][-1].user)}
        self._erased_keys_by_session: dict[str, set[str]] = {}
        self.erased_sessions = set(filter(self._is_session_erased, logins))

    def redact_event(self, event: Record) -> Record | None:
        """Return None for an erased visitor's event, and another user's event without an erased session's id."""
        session = event[c.SESSION]
        owned_event = assign_session_owner(event, self._logins)
        if owned_event is None or self._is_erased(get_visitor(owned_event)):
            if event.get(DEDUPLICATION_KEY, "").startswith(ANONYMOUS_KEY_PREFIX):
                self._erased_keys_by_session.setdefault(session, set()).add(event[DEDUPLICATION_KEY])
            return None
        return owned_event | {c.SESSION: ""} if session and self._is_session_erased(session) else event

    def redact_login(self, login: Record) -> Record | None:
        """Return None for an erased session's login.

        An erased user's login to another session stays without the user, so that what the export holds from that time
        never goes to the session's other users. Nor does a retry: the login keeps the deduplication keys of the
        anonymous events that `redact_event` has dropped, which are hashes without the user's id.
        """
        if self._is_session_erased(login[c.SESSION]):
            return None
        if not (login[c.USER] and self._is_erased(login[c.USER])):
            return login
        erased_keys = sorted(self._erased_keys_by_session.get(login[c.SESSION], ()))
        return login | {c.USER: ERASED_OWNER, ERASED_KEYS_FIELD: erased_keys}

    def redact_impression(self, impression: Record) -> Record | None:
        """Return None for an impression of an erased visitor, or of a session that an erased user has logged in to."""
        visitor = impression[c.USER]
        session = visitor if impression["format"] == 1 else get_session_id(visitor)  # format 1 has no prefixes
        has_erased_login = any(self._is_erased(login.user) for login in self._logins.get(session, ()))
        return None if self._is_erased(visitor) or has_erased_login else impression

    def _is_session_erased(self, session: str) -> bool:
        return session in self._sessions_of_erased_users or self._is_erased(format_session_visitor(session))
