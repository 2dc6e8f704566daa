"""Conditional writes that fail with the errors that s3fs raises. The bucket is in memory."""

import time

import pytest
from botocore.exceptions import ClientError
from fsspec.implementations.memory import MemoryFileSystem
from s3fs.errors import translate_boto_error

from facetrec.store.io.atomic import create_if_absent
from facetrec.store.io.lock import lock_root
from tests.support.memory_bucket import publish_and_prune

CONFLICT = (409, "ConditionalRequestConflict")
ACCESS_DENIED = (403, "AccessDenied")


@pytest.fixture
def pending_errors(monkeypatch):
    """A list of (HTTP status, error code). Each conditional write removes the first, and fails with it."""
    errors = []
    pipe_file = MemoryFileSystem.pipe_file

    def pipe_file_or_fail(file_system, path, content, mode="overwrite", **options):
        if mode == "create" and errors:
            status, code = errors.pop(0)
            response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise translate_boto_error(ClientError(response, "PutObject"))
        pipe_file(file_system, path, content, mode=mode, **options)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", pipe_file_or_fail)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    return errors


def test_lease_and_publish_succeed_after_conflicts(bucket_layout, pending_errors):
    pending_errors += [CONFLICT] * 3
    with lock_root(bucket_layout):
        assert not pending_errors
        pending_errors += [CONFLICT] * 3
        publish_and_prune(bucket_layout, "a")
    assert bucket_layout.get_live_version("maint").name == "1"


def test_retry_does_not_overwrite_the_concurrent_write(bucket_layout, pending_errors, monkeypatch):
    file = bucket_layout.root / "claim"
    pending_errors.append(CONFLICT)
    monkeypatch.setattr(time, "sleep", lambda _: file.write_bytes(b"first"))
    assert not create_if_absent(file, b"second")
    assert file.read_bytes() == b"first"


@pytest.mark.parametrize(("error", "expected_attempt_count"), [(CONFLICT, 7), (ACCESS_DENIED, 1)])
def test_only_conflicts_are_retried_and_retries_are_limited(
    bucket_layout, pending_errors, error, expected_attempt_count
):
    pending_errors += [error] * 10
    with pytest.raises(OSError):
        create_if_absent(bucket_layout.root / "claim", b"")
    assert 10 - len(pending_errors) == expected_attempt_count
