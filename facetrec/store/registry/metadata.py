"""Reads a version's metadata, catalogue and ids without TensorFlow."""

import base64
import json
from typing import Any, Literal, NoReturn, Self

import numpy as np
import pyarrow as pa
from pydantic import Field
from upath import UPath

from facetrec.schema import columns as c
from facetrec.schema.user_id_format import UserIdFormat
from facetrec.store.io.parquet import read_table
from facetrec.store.io.stored_model import StoredModel, make_missing_field_error
from facetrec.store.registry.manifest import Manifest
from facetrec.store.version_files import (
    CATALOGUE_FILE,
    MANIFEST_FILE,
    METADATA_FILE,
    RATERS_FILE,
    USER_VOCABULARY_FILE,
    WEIGHTS_FILE,
)

WEIGHTS_METADATA_KEY = "about"  # the entry of the weights file that contains JSON instead of a weight
_USER_SAMPLE_SIZE = 1000


class ModelMetadata(StoredModel):
    """The content of a version's `about.json`."""

    format: Literal[1] = 1
    rows: int = 0  # the row count of its item tables at training time, including row 0 for the unknown item
    complete: bool = False  # whether, by its training data, an item that the catalogue lacks is unavailable
    behaviors: list[str] = Field(default_factory=list)  # the behaviour names that a history may use
    least_liked: float | None = None  # the lowest rating that counts as positive, if the model stores ratings

    @classmethod
    def load(cls, version: UPath) -> Self:
        """Read the metadata in the directory `version`. Format 1 has no such file, so its manifest is used."""
        if (version / METADATA_FILE).exists():
            return cls.read(version / METADATA_FILE)
        if not (version / MANIFEST_FILE).exists():
            return cls()
        return cls(behaviors=list(Manifest.load(version).data.get("kinds", {})))

    @property
    def is_refreshable(self) -> bool:
        """Whether the version's tables can be replaced. In format 1 the catalogue is a constant of the graph."""
        return self.rows > 0


class _WeightsMetadata(dict[str, Any]):
    """A dict for which a missing key raises an InputError that names the weights file."""

    def __init__(self, fields: dict[str, Any], file: UPath) -> None:
        super().__init__(fields)
        self._file = file

    def __missing__(self, field_name: str) -> NoReturn:
        raise make_missing_field_error(self._file, f"{WEIGHTS_METADATA_KEY}.{field_name}")


def read_weights_metadata(version: UPath) -> dict[str, Any]:
    """Return the JSON entry of the version's weights file. Indexing it with a field that it lacks raises InputError.

    The fields are `format`; `settings`, a hash of the model's settings; `items`, the ids that occur in the training
    data; `ids`, lists of raw ids in row order; and `tables`, which maps each embedding's name to an index into `ids`.
    """
    file = version / WEIGHTS_FILE
    with file.open("rb") as stream, np.load(stream) as arrays:
        if WEIGHTS_METADATA_KEY not in arrays:
            raise make_missing_field_error(file, WEIGHTS_METADATA_KEY)
        return _WeightsMetadata(json.loads(arrays[WEIGHTS_METADATA_KEY].tobytes()), file)


def read_version_catalogue(version: UPath) -> pa.Table:
    """Return the version's catalogue, with one row for each item index. Only items added after training have texts."""
    return read_table(version / CATALOGUE_FILE, required_columns=[c.ITEM, c.AVAILABLE])


def read_trained_items(version: UPath) -> list[str]:
    """Return the ids of the items that have a trained embedding, in row order from row 1."""
    metadata = read_weights_metadata(version)
    for weight_name, ids_index in metadata["tables"].items():
        if weight_name.startswith(c.ITEM):
            return metadata["ids"][ids_index][1:]  # row 0 is the unknown item
    raise make_missing_field_error(version / WEIGHTS_FILE, f"{WEIGHTS_METADATA_KEY}.tables.{c.ITEM}*")


def read_trained_users(version: UPath, max_count: int | None = None) -> list[str]:
    """Return the ids of the users who have a trained embedding, in row order from row 1. MAINT has none."""
    vocabulary_file = version / USER_VOCABULARY_FILE
    if not vocabulary_file.exists():
        return []
    lines = vocabulary_file.read_bytes().split()[:max_count]
    return [base64.urlsafe_b64decode(line + b"==").decode() for line in lines]


def has_float_user_ids(version: UPath) -> bool:
    """Return whether the version has numeric user ids, and spells all of them as floats."""
    return all(
        UserIdFormat.from_ids(pa.array(read_trained_users(version, max_count), pa.string())) is UserIdFormat.FLOAT
        for max_count in (_USER_SAMPLE_SIZE, None)  # for most versions, the sample decides
    )


def read_stored_users(version: UPath) -> set[str]:
    """Return every user id that the version contains: those with an embedding, and those with stored ratings."""
    users = set(read_trained_users(version))
    raters_file = version / RATERS_FILE
    if raters_file.exists():
        users.update(read_table(raters_file, required_columns=[c.USER])[c.USER].to_pylist())
    return users
