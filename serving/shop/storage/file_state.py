"""Detection of changed files from their metadata, without reading them."""

import os
from pathlib import Path

from facetrec.config.sources import Source
from facetrec.reader.files import paths
from facetrec.store.state.event_log import compute_key


def get_file_state(file: Path) -> tuple[int, ...]:
    """Return a local file's inode, size and modification time, or an empty tuple if it doesn't exist."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def compute_source_key(source: Source | None) -> str:
    """Return a hash of the source's read options and of its files' names, sizes and modification times."""
    if source is None:
        return ""
    files = paths.list_files(source)
    file_states = [(file.name, file.fs.size(file.path), str(file.fs.modified(file.path))) for file in files]
    return compute_key(source.model_dump(exclude={"path"}, exclude_defaults=True), file_states)
