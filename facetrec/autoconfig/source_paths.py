"""The `path` and `parts` keys of a generated section."""

import os
import re
from fnmatch import fnmatch

from upath import UPath

from facetrec.autoconfig.input_table import InputTable


def select_paths(tables: list[InputTable], files_by_path: dict[str, list[UPath]], config_directory: UPath) -> list[str]:
    """Return the `path` entries for a section's `tables`, relative to `config_directory` where they are under it.

    `files_by_path` has the files that each of the user's paths matched. A directory or glob whose files all belong to
    the section is kept as it is, so that files added later are read too.
    """
    section_files = {table.path for table in tables}
    paths = []
    for path, files in files_by_path.items():
        if not section_files.issuperset(files):
            paths += [str(file) for file in files if file in section_files]
        elif _contains_root(path, config_directory):
            paths += [_replace_partition_with_glob(os.path.relpath(str(file))) for file in files]
        else:
            paths.append(path)
    return list(dict.fromkeys(_make_relative(path, config_directory) for path in paths))


def select_parts(tables: list[InputTable], all_tables: list[InputTable]) -> list[str] | None:
    """Return the sheets or archive entries of a section's `tables`, or None if their files hold no other table."""
    section_entries = {(table.path, table.entry_name) for table in tables}
    section_files = {table.path for table in tables}
    if all((table.path, table.entry_name) in section_entries for table in all_tables if table.path in section_files):
        return None
    return list(dict.fromkeys(table.entry_name for table in tables if table.entry_name))


def _contains_root(path: str, config_directory: UPath) -> bool:
    """Return whether a directory or glob would also match the config and its root, `runs`."""
    return "://" not in path and fnmatch(f"{config_directory}/runs/", f"{os.path.abspath(path).rstrip('/')}/*")


def _replace_partition_with_glob(file_path: str) -> str:
    """Turn "log/day=1/0.csv" into "log/day=*", so that later partitions match too. Other paths are unchanged."""
    return re.sub(r"(^|/)([^/=]+=)[^/]*/.*", r"\1\2*", file_path)


def _make_relative(path: str, config_directory: UPath) -> str:
    """Return a local path relative to `config_directory` if it is under it, or else absolute. A URL is unchanged."""
    if "://" in path:
        return path
    relative_path = os.path.relpath(path, str(config_directory))
    return os.path.abspath(path) if relative_path.startswith("..") or config_directory.protocol else relative_path
