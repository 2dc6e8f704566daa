"""Hashes the data, settings and code that a model is trained from."""

import hashlib
import importlib.util
from functools import cache
from pathlib import Path

from upath import UPath

from facetrec.config.config import MODEL_SECTIONS, Config
from facetrec.config.sources import Source
from facetrec.reader.files.paths import list_files
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Fingerprint
from facetrec.store.state.event_log import list_api_event_files

# In a checkout these are separate directories.
_PACKAGES = ("facetrec", "facetrec.pipeline", "facetrec.components", "facetrec.serving", "facetrec.models")


def compute_fingerprint(config: Config, model: str) -> Fingerprint:
    return Fingerprint(data=hash_data(config, model), settings=hash_settings(config, model), code=hash_code())


def compute_digest(*values: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `repr(values)`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def list_input_files(config: Config, model: str) -> list[list[UPath]]:
    """Return three lists of files: the model's events or reviews, the catalogue, and the erasure list and record."""
    source, table = config.get_source(model)
    interaction_files = list_files(source) + list_api_event_files(config, table)
    catalogue_files = list_files(config.items) if config.items else []
    erasure_files = list_files(Source(path=config.erase)) if config.erase else []
    record_file = RootLayout(config.root).erasure_record_file
    if record_file.exists():
        erasure_files.append(record_file)
    return [interaction_files, catalogue_files, erasure_files]


def hash_data(config: Config, model: str) -> str:
    """Hash the names and contents of the model's input files. Moving them to another directory changes nothing."""
    file_groups = list_input_files(config, model)
    return compute_digest(
        [[(_get_partitioned_name(file), _hash_file(file)) for file in files] for files in file_groups]
    )


def hash_settings(config: Config, model: str) -> str:
    """Hash the settings that affect the model, which excludes paths and how the work is distributed."""
    source_section = MODEL_SECTIONS[model]
    keys = {model, source_section, "items", "window_days", "seed", "precision", "warm_start", "stop_on_drift"}
    return compute_digest(config.model_dump_json(include=keys, exclude={source_section: {"path"}, "items": {"path"}}))


@cache
def hash_code() -> str:
    """Hash the contents of every source and data file of the installed package."""
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    directories = [Path(str(spec.origin)).parent for spec in specs]
    files = {file for directory in directories for file in directory.rglob("*.*") if "__pycache__" not in file.parts}
    return compute_digest(sorted(_hash_file(UPath(file)) for file in files))


def _get_partitioned_name(file: UPath) -> str:
    """Return the file's name after its Hive partition directories, `column=value`, which are part of the data."""
    partitions = [directory for directory in file.parts[:-1] if "=" in directory]
    return "/".join([*partitions, file.name])


def _hash_file(file: UPath) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
