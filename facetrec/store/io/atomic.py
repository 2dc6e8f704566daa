"""Writes and removals that never leave a partial file or version visible, even if the process is killed."""

import os
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from upath import UPath

from facetrec.buckets import is_in_bucket, list_bucket_files
from facetrec.store.io import local_copy
from facetrec.store.version_files import GRAPH_FILE, MANIFEST_FILE

PARTIAL_PREFIX = ".partial-"  # starts the name of a file or directory that is being written or removed
_CONFLICT_BACKOFF_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # the longest delay before each retry


@contextmanager
def write_atomically(path: UPath) -> Iterator[UPath]:
    """Yield a local staging path, and move it to `path` on exit unless the block raises.

    In a bucket the block must create a file. On a local disk it may create a directory instead, if `path` is new.
    """
    if is_in_bucket(path):
        with local_copy.create_temp_directory() as temp_directory:
            staged_path = temp_directory / path.name
            yield staged_path
            path.fs.put_file(staged_path.path, path.path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    staged_path = _make_partial_path(path)
    try:
        yield staged_path
        os.replace(staged_path.path, path.path)
    finally:
        remove_path(staged_path)


def create_if_absent(file: UPath, content: bytes) -> bool:
    """Create `file` in a bucket with a conditional write. Returns False if it exists; one concurrent writer wins.

    S3 responds with HTTP 409 while another write to the key is in progress, which may yet fail. That is retried.
    """
    for max_delay_seconds in _CONFLICT_BACKOFF_SECONDS:
        try:
            return _try_create(file, content)
        except OSError as error:
            if _get_s3_status(error) != HTTPStatus.CONFLICT:
                raise
        time.sleep(random.SystemRandom().uniform(0, max_delay_seconds))  # the global generator may be seeded
    return _try_create(file, content)


def _get_s3_status(error: OSError) -> int | None:
    """Return the HTTP status of the botocore error that s3fs translated into `error`, or None for any other error."""
    response = getattr(error.__cause__, "response", None)
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None


def _try_create(file: UPath, content: bytes) -> bool:
    try:
        file.fs.pipe_file(file.path, content, mode="create")
    except OSError as error:  # servers differ in the error that they return for an existing object
        if isinstance(error, FileExistsError) or file.exists():
            return False
        raise
    return True


def remove_path(path: UPath) -> None:
    """Remove a file or a directory tree, if it exists. An interrupted removal leaves nothing that looks complete."""
    if is_in_bucket(path):
        _remove_from_bucket(path)
    elif path.exists():
        partial_path = _make_partial_path(path)
        os.rename(path.path, partial_path.path)
        path.fs.rm(partial_path.path, recursive=True)


def _remove_from_bucket(path: UPath) -> None:
    """Remove the objects under `path`, starting with the two that make a version visible."""
    files = list_bucket_files(path)
    for relative_path in (MANIFEST_FILE, GRAPH_FILE):
        file = (path / relative_path).path
        if file in files:
            path.fs.rm_file(file)
            files.remove(file)
    if files:
        path.fs.rm(files)
        if list_bucket_files(path):  # a bulk delete on S3 raises no error for objects that it may not delete
            raise PermissionError(f"Can't delete all of {path}.")


def _make_partial_path(path: UPath) -> UPath:
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}")
