"""The rule that assigns a session's anonymous events to the users who logged in to it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from facetrec.schema.units import SECONDS_PER_DAY

SESSION_LIFETIME_SECONDS = 90 * SECONDS_PER_DAY  # from a login until the session is anonymous again
ERASED_OWNER = ""  # replaces an erased user in the logins of a session that another user has taken over


class Login(NamedTuple):
    time: float  # epoch seconds
    user: str

    def has_expired(self, timestamp: float) -> bool:
        """Return whether the session is anonymous again at `timestamp`."""
        return timestamp >= self.time + SESSION_LIFETIME_SECONDS


LoginsBySession = Mapping[str, Sequence[Login]]  # each session's logins, oldest first


def find_owner(logins: Sequence[Login], timestamp: float) -> str | None:
    """Return the user who was logged in at `timestamp`, else the next one to log in, else None.

    `logins` are those of one session, oldest first. The result is `ERASED_OWNER` if that user has been erased.
    """
    owner = None
    for login in logins:
        if login.time > timestamp:
            return login.user if owner is None else owner
        owner = None if login.has_expired(timestamp) else login.user
    return owner
