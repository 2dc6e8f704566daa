"""The manifest of a published version: what it was trained from, and how it relates to the other versions."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field
from upath import UPath

from facetrec.store.io.stored_model import StoredModel
from facetrec.store.version_files import MANIFEST_FILE


class Fingerprint(StoredModel, frozen=True):
    """Hashes of everything that determines a model. Training with an equal fingerprint would give the same model."""

    data: str
    settings: str
    code: str


class Manifest(StoredModel):
    format: Literal[1, 2] = 2
    model: str
    created: datetime
    fingerprint: Fingerprint
    trained_until: int  # the timestamp of the last training row, in epoch seconds, ignoring outliers
    data: dict[str, Any]  # a serialised DataSummary
    metrics: dict[str, float]  # "task/metric" -> the value of the candidate that passed the gate, before the refit
    restores: int | None = None  # the number of the version that this one republishes, if it is a rollback
    rejected: list[Fingerprint] = Field(default_factory=list)  # rolled-back trainings, which are never pushed again
    training: int = 0  # the version number under which these weights were first published
    facts: str = ""  # the `content_hash` of the ServingSnapshot that its tables contain

    @classmethod
    def load(cls, version: UPath) -> Self:
        """Read the manifest in the directory `version`."""
        manifest = cls.read(version / MANIFEST_FILE)
        manifest.training = manifest.training or manifest.restores or int(version.name)  # format 1 doesn't store it
        return manifest

    def get_optional_fields(self) -> tuple[str, ...]:
        return ("training", "facts") if self.format == 1 else ()
