"""Visitor ids, which keep users and anonymous sessions apart wherever one column or key holds either.

A user's visitor id is the user id. A session's is `SESSION_PREFIX` and the session id.
"""

SESSION_PREFIX = "session:"


def format_session_visitor(session: str) -> str:
    """Return the visitor id of `session`."""
    return SESSION_PREFIX + session


def get_session_id(visitor: str) -> str:
    """Return the session id in `visitor`, or "" if it is a user."""
    return visitor.removeprefix(SESSION_PREFIX) if visitor.startswith(SESSION_PREFIX) else ""
