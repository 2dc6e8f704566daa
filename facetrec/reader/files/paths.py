"""Expanding a source's paths, directories and globs into files."""

import re
from collections.abc import Iterable
from typing import Self

from upath import UPath

from facetrec.buckets import list_bucket_files, translate_bucket_errors
from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.schema.columns import SEQUENCE

_HIDDEN_PATH_COMPONENT = re.compile("/[._]")


class EventLogSource(Source):
    """A file of the shop API's event log, which is read with the default options."""

    @classmethod
    def from_file(cls, file: UPath) -> Self:
        """Return the source for `file`, with `sequence` mapped unless an earlier release wrote it without that."""
        with translate_bucket_errors(file), file.open("rb") as stream:
            has_sequence = f'"{SEQUENCE}":'.encode() in stream.readline()
        return cls(path=str(file), columns={"sequence": SEQUENCE} if has_sequence else {})


def list_files(source: Source) -> list[UPath]:
    """Return the files that `source.path` names, sorted.

    Directories and globs skip names that start with "." or "_", such as `_SUCCESS`.
    """
    paths = [source.path] if isinstance(source.path, str) else source.path
    return sorted({file for path in paths for file in _expand_path(UPath(path))}, key=str)


def list_files_with_sources(source: Source, extra_files: Iterable[UPath]) -> list[tuple[UPath, Source]]:
    """Return each file with the options to read it by: `source` for its own files, the defaults for `extra_files`."""
    source_files = [(file, source) for file in list_files(source)]
    return source_files + [(file, EventLogSource.from_file(file)) for file in extra_files]


def _expand_path(path: UPath) -> list[UPath]:
    file_names = []
    with translate_bucket_errors(path):
        if path.is_file():
            return [path]
        matches = [path.path] if path.is_dir() else path.fs.glob(path.path)
        for match in matches:
            # A directory that the user named may be hidden itself. A name that a glob matched may not.
            checked_from = len(match) if match == path.path else match.rfind("/")
            file_names += [
                name for name in list_bucket_files(path, match) if not _HIDDEN_PATH_COMPONENT.search(name, checked_from)
            ]
    if not file_names:
        raise InputError(f"There is no file at {path}.")
    return [UPath(path.fs.unstrip_protocol(name) if path.protocol else name) for name in file_names]
