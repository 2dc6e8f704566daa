"""Durable JSON Lines files. Each line is a JSON object with a `format` field."""

import fcntl
import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import orjson
from upath import UPath

from facetrec.errors import InputError
from facetrec.store.io.atomic import PARTIAL_PREFIX, write_atomically
from facetrec.store.io.stored_model import make_missing_field_error

RECORD_FORMAT = 1
Record = dict[str, Any]


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Block until this thread has the directory's exclusive lock. The system releases that of a killed process."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


def read_records(file: Path | UPath, required_fields: Collection[str] = ()) -> Iterator[Record]:
    """Yield the records of `file`, or none if it doesn't exist.

    A last line without a newline is an interrupted write that was never acknowledged, and is skipped.
    Raises InputError for any other line that is not valid JSON or lacks one of `required_fields`.
    """
    with suppress(FileNotFoundError), file.open("rb") as stream:
        # Without the BufferedReader, a bucket's stream copies a block of many megabytes for each line.
        for line_number, line in enumerate(io.BufferedReader(stream), 1):  # type: ignore[type-var]
            if not line.endswith(b"\n"):
                return
            try:
                record = orjson.loads(line)
            except orjson.JSONDecodeError as error:
                raise InputError(f"Line {line_number} of {file} is not valid JSON; repair or delete it.") from error
            for field_name in required_fields:
                if field_name not in record:
                    raise make_missing_field_error(f"Line {line_number} of {file}", field_name)
            yield record


def append_records(file: Path, records: Collection[Record]) -> None:
    """Append all of `records` and sync them to disk, or append none. An incomplete last line is removed first."""
    with append_provisionally(file, records):
        pass


@contextmanager
def append_provisionally(file: Path, records: Collection[Record]) -> Iterator[None]:
    """Append `records` as `append_records` does, and remove them again if the block raises an exception."""
    if not records:
        yield
        return
    initial_size = _remove_incomplete_line(file)
    try:
        with file.open("ab") as stream:
            _write_and_sync(stream, records)
        if not initial_size:
            _sync_directory(file.parent)
        yield
    except Exception:
        with file.open("r+b") as stream:
            stream.truncate(initial_size)
            os.fsync(stream.fileno())
        raise


def write_records(file: Path | UPath, records: Iterable[Record]) -> None:
    """Atomically replace `file` with `records`, and sync it to disk."""
    path = UPath(file)
    with write_atomically(path) as staged_file, staged_file.open("wb") as stream:
        _write_and_sync(stream, records)
    if not path.protocol:
        _sync_directory(Path(path.path).parent)


def rewrite_records(
    file: Path | UPath, transform: Callable[[Record], Record | None], required_fields: Collection[str] = ()
) -> None:
    """Replace each record with `transform(record)`, and drop it if that is None.

    `transform` must return the same object for an unchanged record, and is called up to three times for each. The file
    is not touched if no record changes, and is deleted if none remains.
    """
    if all(transform(record) is record for record in read_records(file, required_fields)):
        return
    if any(map(transform, read_records(file, required_fields))):
        write_records(file, filter(None, map(transform, read_records(file, required_fields))))
    else:
        file.unlink()


def remove_partial_files(directory: Path | UPath) -> None:
    """Remove the staging files that an interrupted `write_records` left in `directory`."""
    if not directory.exists():
        return
    for file in list(UPath(directory).glob(f"{PARTIAL_PREFIX}*")):
        file.unlink()


def _remove_incomplete_line(file: Path) -> int:
    """Create `file` or truncate it after its last newline, and return its size."""
    with file.open("a+b") as stream:
        size = stream.tell()
        if size and os.pread(stream.fileno(), 1, size - 1) != b"\n":
            stream.seek(0)
            size = stream.truncate(sum(len(line) for line in stream if line.endswith(b"\n")))
    return size


def _write_and_sync(stream: IO[bytes], records: Iterable[Record]) -> None:
    stream.writelines(orjson.dumps({"format": RECORD_FORMAT} | record) + b"\n" for record in records)
    stream.flush()
    os.fsync(stream.fileno())


def _sync_directory(directory: Path) -> None:
    """Sync the directory's entries, so that a new or renamed file survives a power failure."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
