"""What the API reads about a served model version from its directory under the root."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from upath import UPath

from facetrec.errors import InputError
from facetrec.store.registry.manifest import Manifest
from facetrec.store.registry.metadata import ModelMetadata, read_stored_users


@dataclass
class VersionInfo:
    """A field keeps its default if the version's files are not available. Times are epoch seconds."""

    behaviors: list[str] = field(default_factory=list)  # the vocabulary
    push_time: float | None = None  # of its weights, by a run or a rollback; a refresh doesn't change it
    last_training_row_time: int | None = None
    users: set[str] | None = None  # the stored ids, for a model that identifies users by id

    @classmethod
    def load(cls, version: UPath) -> Self:
        """Read the files in the directory `version`."""
        info = cls()
        with suppress(FileNotFoundError, InputError):
            info.behaviors = ModelMetadata.load(version).behaviors
        with suppress(FileNotFoundError, InputError):
            manifest = Manifest.load(version)
            info.push_time = manifest.created.timestamp()
            info.last_training_row_time = manifest.trained_until or None
        with suppress(FileNotFoundError, InputError):
            info.users = read_stored_users(version) or None
        return info
