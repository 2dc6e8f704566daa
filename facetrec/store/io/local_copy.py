"""Local copies of directories on S3, for which TensorFlow has no file system."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from upath import UPath

from facetrec.buckets import is_on_s3, list_bucket_files

DirectoryPath = str | os.PathLike[str] | UPath


@contextmanager
def open_for_reading(directory: DirectoryPath) -> Iterator[str]:
    """Yield a path at which TensorFlow can read `directory`: a temporary copy on S3, and otherwise its own path."""
    if not is_on_s3(UPath(directory)):
        yield str(directory)
        return
    with create_temp_directory() as temp_directory:
        download_directory(UPath(directory), temp_directory)
        yield str(temp_directory)


@contextmanager
def open_for_writing(directory: DirectoryPath) -> Iterator[str]:
    """Yield a path at which TensorFlow can write `directory`.

    On S3 that is a temporary directory, which is uploaded on exit unless the block raises. Otherwise it is `directory`.
    """
    if not is_on_s3(UPath(directory)):
        yield str(directory)
        return
    with create_temp_directory() as temp_directory:
        yield str(temp_directory)
        upload_directory(temp_directory, UPath(directory))


@contextmanager
def create_temp_directory() -> Iterator[UPath]:
    """Yield a new local directory, and delete it on exit."""
    with tempfile.TemporaryDirectory(prefix="facetrec-") as directory:
        yield UPath(directory)


def list_relative_paths(directory: UPath) -> list[str]:
    """Return the path, relative to `directory`, of every file under it at any depth."""
    directory = directory.absolute()
    return [path.removeprefix(directory.path).lstrip("/") for path in list_bucket_files(directory)]


def download_directory(source: UPath, target: UPath) -> None:
    """Copy every file under `source` into the local directory `target`."""
    for relative_path in list_relative_paths(source):
        if ".." in Path(relative_path).parts:  # an object's key can be any string
            raise OSError(f"{source} contains a file named {relative_path}, whose copy would be outside {target}.")
        target_file = target / relative_path
        target_file.parent.mkdir(parents=True, exist_ok=True)
        source.fs.get_file((source / relative_path).path, target_file.path)


def upload_directory(source: UPath, target: UPath, last: Sequence[str] = ()) -> None:
    """Upload every file under the local directory `source` to `target`. Each file appears atomically.

    The relative paths in `last` are uploaded after all the others, in that order.
    """
    positions = {relative_path: index for index, relative_path in enumerate(last)}
    for relative_path in sorted(list_relative_paths(source), key=lambda path: positions.get(path, -1)):
        target.fs.put_file((source / relative_path).path, (target / relative_path).path)
