"""Writes DataFrames as Parquet files with a config, for `facetrec.run(events=...)`."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import yaml
from upath import UPath

from facetrec.autoconfig.generator import generate_config
from facetrec.config.sources import ReadOptions
from facetrec.errors import InputError
from facetrec.reader.tables.dataframes import write_dataframe

# The first line of a generated config. Existing directories are recognised by this exact text.
_CONFIG_HEADER = "# Written by facetrec.run, which replaces it and its tables when it is given this folder again.\n"


def write_project(
    tables: Mapping[str, pd.DataFrame],
    directory: str | os.PathLike[str] | None,
    target: str | None,
    settings: Mapping[str, Any],
) -> UPath:
    """Write each table, and the config that `facetrec init` would generate plus `settings`. Returns the config's path.

    `tables` is keyed by config section. `directory` defaults to a new temporary one.
    """
    project_directory = UPath(directory or tempfile.mkdtemp(prefix="facetrec-")).absolute()
    config_file = project_directory / "facetrec.yaml"
    table_files = {name: project_directory / f"{name}.parquet" for name in tables}
    _check_can_overwrite(config_file, table_files.values())
    project_directory.mkdir(parents=True, exist_ok=True)
    config_file.write_text(_CONFIG_HEADER, encoding="utf-8")  # first, so that a retry after an error is allowed
    for name, table in tables.items():
        if not isinstance(table, pd.DataFrame):
            raise InputError(f"`{name}` must be a DataFrame, not {type(table).__name__}.")
        write_dataframe(table, table_files[name])

    table_paths = [str(file) for file in table_files.values()]
    generated_yaml = generate_config(table_paths, ReadOptions(), target and str(target), project_directory)
    generated_config = yaml.safe_load(generated_yaml)
    for name, file in table_files.items():
        if file.name not in str(generated_config.get(name, {}).get("path")):
            column_names = ", ".join(map(str, tables[name].columns))
            raise InputError(f"The columns of `{name}` don't match a table of {name}; received {column_names}.")
    config_yaml = yaml.safe_dump(generated_config | dict(settings), sort_keys=False)
    config_file.write_text(_CONFIG_HEADER + config_yaml, encoding="utf-8")
    return config_file


def _check_can_overwrite(config_file: UPath, table_files: Iterable[UPath]) -> None:
    """Raise InputError if one of the files exists and the config was not written by `write_project`."""
    if config_file.exists() and config_file.read_text(encoding="utf-8").startswith(_CONFIG_HEADER):
        return
    for file in (config_file, *table_files):
        if file.exists():
            raise InputError(f"{file} exists and was not written by facetrec.run; name another `folder`.")
