"""A count of the writes to the event log. A history store that has the same count holds all of them."""

import os
import uuid
from pathlib import Path
from typing import NamedTuple, Self

import orjson

from facetrec.store.io.jsonl import RECORD_FORMAT
from facetrec.store.state.event_log import EventLog

_FILE_SIZE = 128  # bytes; the file is overwritten in place, which succeeds on a full disk too


class LogPosition(NamedTuple):
    """A caller holds the event log's lock. The file is not synced, because the API replays the log when it starts."""

    log_id: str  # tells apart the logs of machines that share a Redis
    write_count: int

    @classmethod
    def load(cls, event_log: EventLog) -> Self:
        """Read the position. If its file is missing or corrupt, create one that no history store has."""
        try:
            fields = orjson.loads(_get_file(event_log).read_bytes())
        except (FileNotFoundError, orjson.JSONDecodeError):
            position = cls(uuid.uuid4().hex, 1)  # from 1, so that a write to an emptied store can't reach the count
            position.save(event_log)
            return position
        return cls(fields["id"], fields["writes"])

    def save(self, event_log: EventLog) -> None:
        content = orjson.dumps({"format": RECORD_FORMAT, "id": self.log_id, "writes": self.write_count})
        with open(os.open(_get_file(event_log), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as stream:
            stream.write(content.ljust(_FILE_SIZE))

    @property
    def marker(self) -> str:
        """The name of the history store's marker that holds its count of this log's writes."""
        return f"writes:{self.log_id}"


def _get_file(event_log: EventLog) -> Path:
    return event_log.directory / "position.json"
