"""Detecting a file's published format, and mapping its columns to a table's. formats.yaml holds the data for both.

Throughout, a `column` is one of a table's (such as "user"), and a `name` is one of a file's (such as "Customer ID").
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from importlib import resources
from itertools import chain

import yaml
from pydantic import Field

from facetrec.config.sources import ColumnName, ReadOptions
from facetrec.errors import InputError
from facetrec.schema import columns
from facetrec.schema.columns import TableSpec

# A placeholder for the item column in a batch where every list that `each` names is empty, so its keys are unknown.
EMPTY_LIST_COLUMN = "(empty list)"
_UPDATED_AT = "updated"  # the key of a catalogue timestamp's aliases in formats.yaml
_MAX_NAMES_SHOWN = 30
_MAX_NAME_CHARS_SHOWN = 40

ColumnMapping = dict[str, list[str]]  # for each column, the names whose values are joined to make it


class MissingColumnError(InputError):
    """A file lacks a column that the table or the config requires."""


class FileFormat(ReadOptions):
    """The options to read one file by: those of its published format, overridden by the config's.

    formats.yaml describes the fields that a published format sets.
    """

    name: str = ""
    line_pattern: str = ""
    signature_columns: list[str] = Field(default_factory=list)
    encoding: str = "utf-8"
    default_columns: dict[str, str | list[str]] = Field(default_factory=dict)  # the published format's `columns`
    flag_columns: list[str] = Field(default_factory=list)
    inherited_columns: list[str] = Field(default_factory=list)
    unavailable_pattern: str = ""
    partition_columns: list[str] = Field(default_factory=list)  # from `name=value` directories in the file's path


@lru_cache(maxsize=1 << 12)
def normalize_name(name: str) -> str:
    """Return a name without letter case, spaces, punctuation and RecBole's `:type` suffix, for comparison."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def _normalize_names(names: Iterable[str]) -> list[str]:
    return [normalize_name(name) for name in names]


_DEFINITIONS = yaml.safe_load(resources.files(__package__).joinpath("formats.yaml").read_bytes())
COLUMN_ALIASES = {column: _normalize_names(names) for column, names in _DEFINITIONS["aliases"].items()}
GUESSED_ALIASES = {column: _normalize_names(names) for column, names in _DEFINITIONS["guessed_aliases"].items()}
PURCHASE_BEHAVIORS = _normalize_names(_DEFINITIONS["purchase_behaviors"])
CANCELLED_STATUSES = _normalize_names(_DEFINITIONS["cancelled_statuses"])
FAILED_STATUSES = _normalize_names(_DEFINITIONS["failed_statuses"])
RETURN_BEHAVIORS = _normalize_names(_DEFINITIONS["return_behaviors"])
NULL_MARKERS: list[str] = _DEFINITIONS["markers"]
PUBLISHED_FORMATS = [FileFormat(default_columns=entry.pop("columns", {}), **entry) for entry in _DEFINITIONS["formats"]]


def is_return_behavior(behavior: str) -> bool:
    """Return whether `behavior`, such as "refund", names a return."""
    return normalize_name(behavior) in RETURN_BEHAVIORS


def detect_format(head_lines: Sequence[str], names: Sequence[str], options: ReadOptions) -> FileFormat:
    """Return the format of a file with these first lines and column names, overridden by the config's `options`."""
    normalized_names = set(_normalize_names(names))

    def is_match(candidate: FileFormat) -> bool:
        has_variants = candidate.inherited_columns and columns.GROUP in candidate.default_columns
        if has_variants and columns.ITEM in options.columns:
            return False  # with another item column, the rows are not the variants that the format describes
        if candidate.signature_columns:
            return normalized_names.issuperset(_normalize_names(candidate.signature_columns))
        match_count = sum(bool(re.search(candidate.line_pattern, line)) for line in head_lines)
        return 2 * match_count >= len(head_lines) > 0

    file_format = next(filter(is_match, PUBLISHED_FORMATS), FileFormat())
    overrides = options.model_dump(include=set(ReadOptions.model_fields), exclude_defaults=True)
    return file_format.model_copy(update=overrides | {"missing": file_format.missing | options.missing})


def get_configured_columns(options: ReadOptions) -> ColumnMapping:
    """Return the config's `columns`, with a list of names for each."""
    return _to_column_mapping(options.columns)


def get_input_columns(table: TableSpec) -> list[str]:
    """Return the columns that the reader looks for. For events, four of them are not in the table's schema."""
    if columns.BEHAVIOR in table.schema.names:
        names = [name for name in table.schema.names if name not in (columns.EVENT_ID, *columns.DERIVED_COLUMNS)]
        return [*names, columns.SESSION, columns.STATUS, columns.SEQUENCE, columns.EVENT_ID]
    return table.schema.names


def index_column_names(names: Sequence[str], options: ReadOptions) -> dict[str, str]:
    """Map the normalized and the exact form of each of a file's names to that name.

    If several share a form, one inside the list `options.each` wins, then an exact match, then the first.
    """
    name_index = {normalize_name(name): name for name in reversed(names)} | {name: name for name in names}
    prefix = ""
    for key in options.each.split(".") if options.each else []:
        prefix += f"{key}."
        inner_names = [name for name in reversed(names) if name.startswith(prefix)]
        name_index |= {normalize_name(name.removeprefix(prefix)): name for name in inner_names}
    return name_index


def find_columns(names: Sequence[str], table: TableSpec, file_format: FileFormat) -> ColumnMapping:
    """Return the mapping of those of the table's columns that a file with these `names` has.

    The config's `columns` take precedence over the published format's, and those over the aliases.
    """
    input_columns = get_input_columns(table)
    name_index = index_column_names(names, file_format)
    explicit_mapping = _resolve_explicit_mapping(names, name_index, file_format)
    reserved_names = set(chain.from_iterable(explicit_mapping.values()))
    # JSON in which a guest's `user` is null has both that key and `user.id`.
    reserved_names |= {name.removesuffix(".id") for name in names if name.endswith(".id")}

    mapping = {}
    for column in input_columns:
        if column in explicit_mapping:
            mapping[column] = explicit_mapping[column]
            continue
        aliases = _get_aliases(column, input_columns, file_format)
        candidates = [name_index[alias] for alias in aliases if alias in name_index]
        if column == columns.ITEM and file_format.each:
            list_names = (f"{file_format.each}.id", file_format.each, EMPTY_LIST_COLUMN)
            candidates += [name for name in list_names if name in names]
        if column != columns.BEHAVIOR:
            # Partition columns come last, since a directory's date is coarser than a row's.
            candidates.sort(key=lambda name: name in file_format.partition_columns)
        elif file_format.behavior:
            candidates = [name for name in candidates if name not in file_format.partition_columns]
        mapping[column] = [name for name in candidates if name not in reserved_names][:1]

    # `user_pseudo_id` is an alias of both.
    if mapping.get(columns.SESSION) == mapping.get(columns.USER) and columns.USER not in explicit_mapping:
        mapping.pop(columns.USER, None)
    return {column: mapped_names for column, mapped_names in mapping.items() if mapped_names}


def filter_relevant_names(names: Sequence[str], table: TableSpec, file_format: FileFormat) -> list[str]:
    """Return `names` without those that can't affect the result of `find_columns`."""
    searched_names = chain(
        *COLUMN_ALIASES.values(),
        get_input_columns(table),
        *_to_column_mapping(file_format.default_columns).values(),
        *get_configured_columns(file_format).values(),
        [EMPTY_LIST_COLUMN],
    )
    normalized_names = set(_normalize_names(searched_names))
    outer_list_name = (file_format.each or "").partition(".")[0]

    def is_relevant(name: str) -> bool:
        may_be_in_list = bool(outer_list_name) and outer_list_name in name
        return normalize_name(name) in normalized_names or name.endswith(".id") or may_be_in_list

    return list(filter(is_relevant, names))


def find_missing_columns(mapping: Mapping[str, list[str]], table: TableSpec, options: ReadOptions) -> list[str]:
    """Return the table's required columns that `mapping` lacks and that nothing substitutes for."""
    covered_columns = set(mapping)
    if columns.SESSION in mapping or columns.ORDER in mapping:
        covered_columns.add(columns.USER)
    if options.behavior:
        covered_columns.add(columns.BEHAVIOR)
    return [column for column in table.required if column not in covered_columns]


def require_columns(names: Sequence[str], table: TableSpec, file_format: FileFormat) -> ColumnMapping:
    """Return the result of `find_columns`, or raise InputError if a needed column is missing or ambiguous."""
    mapping = find_columns(names, table, file_format)
    for name in chain.from_iterable(mapping.values()):
        may_be_in_empty_list = EMPTY_LIST_COLUMN in names and name.startswith(f"{file_format.each}.")
        if name not in names and not may_be_in_empty_list:
            raise MissingColumnError(f"it has no column {name!r}, only {format_names(names)}")
        if names.count(name) > 1:
            raise InputError(f"it has more than one column called {name!r}")

    missing_columns = find_missing_columns(mapping, table, file_format)
    if not missing_columns:
        return mapping
    if missing_columns == [columns.BEHAVIOR]:
        alternative_key = "behavior"
        condition = "all rows have the same behaviour"
    elif columns.ITEM in missing_columns and mapping:
        alternative_key = "each"
        condition = "each row holds a list of items"
    else:
        alternative_key = "header"
        condition = "the file has no header row"
    raise MissingColumnError(
        f"it has no column for {' or '.join(missing_columns)} among {format_names(names)}; map it with "
        f"`columns: {{{missing_columns[0]}: NAME}}`, or set `{alternative_key}` if {condition}",
        config_keys=["columns", alternative_key],
    )


def format_names(names: Sequence[str]) -> str:
    """Return the first few of a file's column names, quoted and truncated, for an error message."""
    return ", ".join(repr(name[:_MAX_NAME_CHARS_SHOWN]) for name in names[:_MAX_NAMES_SHOWN])


def _resolve_explicit_mapping(
    names: Sequence[str], name_index: Mapping[str, str], file_format: FileFormat
) -> ColumnMapping:
    """Return the published format's and the config's `columns`, in the file's spelling.

    A name that the file lacks is dropped if the format gave it. If the config did, it stays, to be reported.
    """

    def resolve_name(name: str) -> str:
        return name if name in names else name_index.get(normalize_name(name), name)

    mapping = {}
    for column, default_names in _to_column_mapping(file_format.default_columns).items():
        present_names = [name for name in map(resolve_name, default_names) if name in names]
        if present_names:
            mapping[column] = present_names
    for column, configured_names in get_configured_columns(file_format).items():
        mapping[column] = list(map(resolve_name, configured_names))
    return mapping


def _get_aliases(column: str, input_columns: Sequence[str], options: ReadOptions) -> list[str]:
    """Return the normalized aliases of `column` in a table with `input_columns`, in order of preference."""
    aliases = COLUMN_ALIASES.get(column, [normalize_name(column)])
    if column == columns.BEHAVIOR and not options.behavior:
        return aliases + COLUMN_ALIASES[columns.RATING]
    if column == columns.ITEM and columns.USER in input_columns:
        return [alias for alias in aliases if alias != "id"]  # in a log, `id` identifies the row
    if column == columns.TIMESTAMP and columns.TITLE in input_columns:
        return COLUMN_ALIASES[_UPDATED_AT] + aliases
    return aliases


def _to_column_mapping(mapping: Mapping[str, str | list[str]] | Mapping[ColumnName, str | list[str]]) -> ColumnMapping:
    return {column: [names] if isinstance(names, str) else names for column, names in mapping.items()}
