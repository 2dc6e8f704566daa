"""Helpers for paths in object storage, such as s3:// and gs://."""

from collections.abc import Iterator
from contextlib import contextmanager

import fsspec.config
from upath import UPath

from facetrec.errors import InputError

_LOCAL_PROTOCOLS = ("", "file", "local")
_S3_PROTOCOLS = ("s3", "s3a")

# By default fsspec caches each listing forever, and so misses what another process writes or removes.
for _protocol in ("s3", "gs", "abfs"):
    fsspec.config.conf.setdefault(_protocol, {})["use_listings_cache"] = False


def is_in_bucket(path: UPath) -> bool:
    return path.protocol not in _LOCAL_PROTOCOLS


def is_on_s3(path: UPath) -> bool:
    return path.protocol in _S3_PROTOCOLS


def list_bucket_files(path: UPath, search_path: str | None = None) -> list[str]:
    """Return the paths, without protocol, of the files at or under `path`, which may also be local.

    With `search_path`, list that path on the file system of `path` instead.
    """
    entries = path.fs.find(search_path or path.path, detail=True)
    if not is_in_bucket(path):
        return list(entries)
    # Some tools create an empty object for a directory, and some servers list a directory that has been emptied.
    return [name for name, entry in entries.items() if entry["type"] == "file" and not name.endswith("/")]


@contextmanager
def translate_bucket_errors(path: UPath) -> Iterator[None]:
    """Convert any error into an InputError if `path` is in a bucket: a missing library, endpoint or permission."""
    try:
        yield
    except Exception as error:  # each file system has its own exception types
        if isinstance(error, InputError) or not is_in_bucket(path):
            raise
        if not is_on_s3(path):
            raise InputError(f"Can't reach {path}: {error}") from error
        if isinstance(error, ImportError):
            raise InputError(f"{path} needs the `s3` extra: install facetrec[s3].") from error
        raise InputError(
            f"Can't reach {path}: {str(error).rstrip('.')}. Check the bucket's name, AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and, outside AWS, AWS_ENDPOINT_URL."
        ) from error
