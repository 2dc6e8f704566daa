"""Assignment of classified tables, and of the user's options, to the config's sections."""

from collections import defaultdict
from typing import Any, NamedTuple

from facetrec.autoconfig.input_table import LOG_SECTIONS, InputTable
from facetrec.config.sources import ReadOptions
from facetrec.errors import InputError
from facetrec.reader.formats.column_mapping import get_input_columns, normalize_name
from facetrec.reader.tables.catalogue import DATED_ITEMS
from facetrec.schema import columns as c

_SECTION_SPECS = (c.EVENTS, c.REVIEWS, c.ITEMS)
# Read options that have no effect on a file that doesn't need them, so a section can take them from any of its tables.
_SHAREABLE_KEYS = ("behavior", "time_format", "parts")
_FLAGS_BY_KEY = {
    "header": "--header",
    "behavior": "--behavior",
    "time_format": "--time-format",
    "each": "--each",
    "parts": "--part",
}


class SectionAssignment(NamedTuple):
    """The tables of each section. Each table has only the options that apply in its section."""

    tables_by_spec: dict[c.TableSpec, list[InputTable]]  # events, reviews and items, in that order
    unrecognized_tables: list[InputTable]
    is_catalogue_from_log: bool  # no file is a catalogue, so the tables of items, if any, are event logs


def assign_sections(tables: list[InputTable], options: ReadOptions, has_target: bool) -> SectionAssignment:
    """Group classified tables by section. With a target or a `behavior` and no event log, ratings are events too."""
    groups: dict[str | None, list[InputTable]] = defaultdict(list)
    for table in tables:
        groups[table.section].append(table)
    events = groups[c.EVENTS.name]
    reviews = groups[c.REVIEWS.name]
    items = groups[c.ITEMS.name]
    if not events and not reviews:
        events = groups.pop(None, [])  # reading them raises an error that names the missing columns
    if not events and (has_target or options.behavior):
        events = reviews  # each rating value is a behaviour

    logs = events + reviews
    is_catalogue_from_log = not items
    if is_catalogue_from_log:
        items = _derive_catalogue_tables(events)
    elif logs:
        items = [_match_item_column(catalogue, logs[0]) for catalogue in items]
    tables_by_spec = {
        spec: [_restrict_options(table, spec) for table in section_tables]
        for spec, section_tables in zip(_SECTION_SPECS, (events, reviews, items), strict=True)
    }
    return SectionAssignment(tables_by_spec, groups[None], is_catalogue_from_log)


def check_options_are_used(options: ReadOptions, assignment: SectionAssignment) -> None:
    """Raise InputError if one of the user's `options` applies to no table of any section."""
    used_options = [table.options for tables in assignment.tables_by_spec.values() for table in tables]
    mapped_columns = {column for used in used_options for column in used.columns}
    marked_columns = {column for used in used_options for column in used.missing}
    unused_flags = [f"--column {column}" for column in options.columns if column not in mapped_columns]
    unused_flags += [f"--missing {column}" for column in options.missing if column not in marked_columns]
    for key, flag in _FLAGS_BY_KEY.items():
        if getattr(options, key) and not any(getattr(used, key) for used in used_options):
            unused_flags.append(flag)
    if unused_flags:
        section_names = " and ".join(spec.name for spec, tables in assignment.tables_by_spec.items() if tables)
        raise InputError(
            f"{unused_flags[0]} was not used: the files were classified as {section_names or 'nothing'}, "
            "where it has no effect."
        )


def merge_section_options(tables: list[InputTable], user_options: ReadOptions) -> InputTable:
    """Return a section's first table with options that are valid for all its `tables`.

    It gains the shareable options of the others. It loses its guessed columns, except the item's, that they don't have.
    """
    columns = {
        column: source_columns
        for column, source_columns in tables[0].options.columns.items()
        if column == c.ITEM
        or column in user_options.columns
        or all(table.options.columns.get(column) == source_columns for table in tables)
    }
    shared_options = {
        key: getattr(table.options, key) for table in tables for key in _SHAREABLE_KEYS if getattr(table.options, key)
    }
    return tables[0].with_options(columns=columns, **shared_options)


def _match_item_column(catalogue: InputTable, log: InputTable) -> InputTable:
    """Return `catalogue` keyed by the log's item column if it has that column, such as `sku` instead of `id`."""
    log_item_column = log.map_columns(c.EVENTS).get(c.ITEM) or [""]
    name = log_item_column[0].removeprefix(f"{log.file_format.each}.")
    if name and name in catalogue.column_names and catalogue.map_columns(c.ITEMS).get(c.ITEM) != [name]:
        return catalogue.with_default_columns({c.ITEM: name})
    return catalogue


def _derive_catalogue_tables(events: list[InputTable]) -> list[InputTable]:
    """Return the event logs that have titles or prices and the same options as the first such log, as catalogues."""
    catalogues = [
        table for table in map(_convert_to_catalogue, events) if table.map_columns(c.ITEMS).keys() & {c.TITLE, c.PRICE}
    ]
    return [table for table in catalogues if table.options == catalogues[0].options]


def _convert_to_catalogue(log: InputTable) -> InputTable:
    """Return `log` with the column mapping to read it as a catalogue. An empty list disables a column."""
    event_columns = log.map_columns(c.EVENTS)
    item_columns = log.map_columns(c.ITEMS)
    dated_item_columns = log.map_columns(DATED_ITEMS)
    columns: dict[str, Any] = {}
    for column in (c.ITEM, c.TIMESTAMP):
        source_columns = event_columns.get(column)
        if source_columns is not None and source_columns != dated_item_columns.get(column):
            columns[column] = source_columns[0] if len(source_columns) == 1 else source_columns

    # In a log, `name` may be the customer's, and `description` is an invoice's name for the item.
    has_title = c.TITLE in item_columns
    is_title_ambiguous = has_title and normalize_name(item_columns[c.TITLE][0]) == "name"
    if c.DESCRIPTION in item_columns and (is_title_ambiguous or not has_title):
        columns[c.TITLE] = item_columns[c.DESCRIPTION][0]
    elif is_title_ambiguous:
        columns[c.TITLE] = []

    # Availability at the time of an event is not current availability, and `group` may be that of an A/B test.
    columns |= {column: [] for column in (c.AVAILABLE, c.GROUP) if column in item_columns}
    return log.with_default_columns(columns)


def _restrict_options(table: InputTable, spec: c.TableSpec) -> InputTable:
    """Return `table` without the options that have no effect in the section of `spec`."""
    options = table.options
    input_spec = spec if spec.name in LOG_SECTIONS else DATED_ITEMS
    mapped_columns = table.map_columns(input_spec)
    input_columns = get_input_columns(input_spec)
    overrides: dict[str, Any] = {
        "columns": {column: value for column, value in options.columns.items() if column in input_columns},
        "missing": {column: markers for column, markers in options.missing.items() if column in mapped_columns},
    }
    needs_behavior = spec is c.EVENTS and c.BEHAVIOR not in mapped_columns
    if not needs_behavior:
        overrides["behavior"] = None
    elif c.RATING in options.columns and not options.behavior:
        overrides["columns"][c.BEHAVIOR] = options.columns["rating"]
    if c.TIMESTAMP not in mapped_columns:
        overrides["time_format"] = None
    if not table.entry_name:
        overrides["parts"] = []
    return table._replace(options=options.model_copy(update=overrides))
