"""The log of served recommendations: one JSON Lines file for each UTC day, under `shop/answers/`."""

import time
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Self

from facetrec.schema.visitors import format_session_visitor
from facetrec.store.io import jsonl
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import EventLog

_RECORD_FORMAT = 2  # in format 1, `user` is a user id or a session id without its prefix
_STORED_FIELDS = ("id", "model", "version", "variant", "placement", "fallback", "time", "user", "split", "items")


class Impression(NamedTuple):
    """One recommendation response, as it was served. `to_record` and `from_record` define the stored fields."""

    response_id: str
    model_name: str  # maint, mamf or trending
    version: int | None
    variant: str
    placement: str
    is_fallback: bool
    timestamp: float  # epoch seconds
    user: str  # a visitor id, or "" if the request had none
    split_id: str
    items: list[str]

    def to_record(self) -> Record:
        return {
            "format": _RECORD_FORMAT,
            "id": self.response_id,
            "model": self.model_name,
            "version": self.version,
            "variant": self.variant,
            "placement": self.placement,
            "fallback": self.is_fallback,
            "time": self.timestamp,
            "user": self.user,
            "split": self.split_id,
            "items": self.items,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(
            response_id=record["id"],
            model_name=record["model"],
            version=record["version"],
            variant=record["variant"],
            placement=record["placement"],
            is_fallback=record["fallback"],
            timestamp=record["time"],
            user=record["user"],
            split_id=record["split"],
            items=record["items"],
        )


class ImpressionLog:
    """A writer must hold `lock()`. That lock is separate from the event log's, so that it never delays an event."""

    def __init__(self, layout: RootLayout) -> None:
        self.directory = EventLog(layout).directory / "answers"

    def lock(self) -> AbstractContextManager[None]:
        return jsonl.lock_directory(self.directory)

    def list_files(self) -> list[Path]:
        """Return the daily files, oldest first."""
        return sorted(self.directory.glob("*.jsonl"))

    def append(self, impressions: Iterable[Impression]) -> None:
        """Append `impressions` to the current day's file."""
        file = self.directory / time.strftime("%Y-%m-%d.jsonl", time.gmtime())
        jsonl.append_records(file, [impression.to_record() for impression in impressions])

    def __iter__(self) -> Iterator[Impression]:
        return self.iterate_impressions(())

    def iterate_impressions(self, sessions: Container[str]) -> Iterator[Impression]:
        """Yield the impressions, oldest first. In format 1, the ids among `sessions` are taken to be sessions."""
        for file in self.list_files():
            for record in jsonl.read_records(file, ("format", *_STORED_FIELDS)):
                if record["format"] < _RECORD_FORMAT and record["user"] in sessions:
                    record["user"] = format_session_visitor(record["user"])
                yield Impression.from_record(record)
