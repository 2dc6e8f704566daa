"""Generation of a commented YAML config from the columns and first rows of data files."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import yaml
from upath import UPath

from facetrec.autoconfig.classifier import classify_file
from facetrec.autoconfig.heuristics import OptionInferrer
from facetrec.autoconfig.input_table import InputTable
from facetrec.autoconfig.profiler import format_counts
from facetrec.autoconfig.sections import assign_sections, check_options_are_used, merge_section_options
from facetrec.autoconfig.source_paths import select_parts, select_paths
from facetrec.config.sources import ItemSource, ReadOptions, ReviewSource, Source
from facetrec.errors import InputError
from facetrec.reader.files.paths import list_files
from facetrec.reader.formats.column_mapping import (
    PURCHASE_BEHAVIORS,
    get_configured_columns,
    index_column_names,
    normalize_name,
)
from facetrec.reader.parsing.converter import read_file, read_rows
from facetrec.reader.parsing.rejects import check_rejected, filter_errors, make_missing_target_error
from facetrec.reader.parsing.values import count_values
from facetrec.reader.tables.catalogue import DATED_ITEMS, detect_catalogue_table, read_items
from facetrec.reader.tables.coverage import check_log_coverage
from facetrec.schema import columns as c
from facetrec.schema.normalization import normalize_behavior

_SAMPLE_ROWS = 1_000_000
_MAX_LISTED_BEHAVIORS = 12
_MAX_LISTED_CHARGES = 8
_SECTION_COMMENTS = {"events": "trains MAINT", "reviews": "trains MAMF", "items": "the catalogue"}
# Matches the title of an order line that is not a product. "Carriage" is a charge, but "baby carriage" is not.
_CHARGE_TITLE_PATTERN = (
    r"^(carriage|delivery|freight|discount|manual|adjustment|tax|tip|(\S+ ){0,2}(postage|shipping|fees?|charges))$"
)


def generate_config(
    paths: Sequence[str],
    options: ReadOptions,
    target: str | None,
    config_directory: UPath,
    scale: tuple[float, float] | None = None,
) -> str:
    """Return the YAML text of a config in `config_directory` for the files, directories and globs in `paths`.

    `options`, `target` and `scale` are the user's; what they leave unset is inferred. Raises InputError if one of them
    applies to no file, or if the files can't be read without a further option.
    """
    files_by_path = {path: list_files(Source(path=path)) for path in paths}
    distinct_files = dict.fromkeys(file for files in files_by_path.values() for file in files)
    all_tables = [table for file in distinct_files for table in classify_file(file, options)]
    _check_source_columns_exist(options, all_tables)
    assignment = assign_sections(all_tables, options, has_target=bool(target))
    check_options_are_used(options, assignment)
    if scale and not assignment.tables_by_spec[c.REVIEWS]:
        raise InputError("--scale was not used: no file was classified as reviews.")
    if target and not assignment.tables_by_spec[c.EVENTS]:
        raise InputError("--target was not used: no file was classified as events.")

    lines = ["version: 1", "root: runs  # models, reports and metadata; paths are relative to this file"]
    logs: list[tuple[Source, c.TableSpec]] = []
    for spec, tables in assignment.tables_by_spec.items():
        if not tables:
            continue
        inferrer = _infer_section_options(spec, tables, options)
        file_format = inferrer.table.file_format
        values = inferrer.table.options.model_dump(exclude_defaults=True)
        parts = select_parts(tables, all_tables)
        if parts is not None:
            values["parts"] = parts
        section_paths = select_paths(tables, files_by_path, config_directory)
        path_value = section_paths[0] if len(section_paths) == 1 else section_paths
        section_lines = [_format_entry("path", path_value, file_format.name), *_format_options(values, inferrer, spec)]

        # The remaining keys are inferred by reading the section's files with the options so far.
        values["path"] = list(dict.fromkeys(str(table.path) for table in tables))
        if spec is c.EVENTS:
            event_source = Source(**values)
            logs.append((event_source, spec))
            section_lines += _generate_target_lines(event_source, target, file_format.behaviors)
        elif spec is c.REVIEWS:
            review_source = ReviewSource(**values, scale=scale or inferrer.infer_rating_scale())
            logs.append((review_source, spec))
            section_lines += _generate_scale_lines(review_source, is_user_scale=bool(scale))
        else:
            item_source = ItemSource(**values, from_log=assignment.is_catalogue_from_log)
            section_lines += _generate_catalogue_lines(item_source, logs)
        lines += ["", f"{spec.name}:  # {_SECTION_COMMENTS[spec.name]}", *(f"  {line}" for line in section_lines)]

    lines += map(_format_unrecognized_table, assignment.unrecognized_tables)
    return "\n".join(lines) + "\n"


def _check_source_columns_exist(options: ReadOptions, tables: list[InputTable]) -> None:
    available_names = {name for table in tables for name in index_column_names(table.column_names, table.file_format)}
    for source_columns in get_configured_columns(options).values():
        for name in source_columns:
            if normalize_name(name) not in available_names:
                raise InputError(f"None of the files has a column {name!r}.")


def _infer_section_options(spec: c.TableSpec, tables: list[InputTable], user_options: ReadOptions) -> OptionInferrer:
    """Return the section's inferrer. Nothing is inferred for a catalogue of item properties or a category tree."""
    inferrer = OptionInferrer(spec, [merge_section_options(tables, user_options), *tables[1:]])
    file_spec = detect_catalogue_table(tables[0].column_names, tables[0].file_format) if spec is c.ITEMS else spec
    if file_spec in (spec, DATED_ITEMS):
        inferrer.infer_options()
    return inferrer


def _format_options(values: dict[str, Any], inferrer: OptionInferrer, spec: c.TableSpec) -> Iterator[str]:
    """Yield a line for each read option, then comments with the columns matched by alias and the inferrer's notes."""
    reasons = {"each": "a row for each element of this list"} | inferrer.reasons
    for key, value in values.items():
        yield _format_entry(key, value, reasons.get(key, ""))
    aliased_columns = {
        column: source_columns[0]
        for column, source_columns in inferrer.table.map_columns(spec).items()
        if len(source_columns) == 1 and source_columns != [column] and column not in values.get("columns", {})
    }
    if aliased_columns:
        label = "other columns" if "columns" in values else "columns"
        yield f"# {_format_entry(label, aliased_columns, 'found by name')}"
    for note in inferrer.notes:
        yield f"# {note}"


def _generate_target_lines(source: Source, target: str | None, renames: dict[str, str]) -> Iterator[str]:
    """Yield the `target` entry: the user's `target`, or else a known name of a purchase, or the rarest behaviour."""
    if target:
        target = normalize_behavior(target)
        target = renames.get(target, target)
    behavior_counts: Counter[str] = Counter()
    reject_counts: Counter[str] = Counter()
    selected_target = None
    for rows in _read_samples(source, c.EVENTS, reject_counts):
        behavior_counts.update(count_values(rows[c.BEHAVIOR]))
        selected_target = target or _find_purchase_behavior(list(behavior_counts))
        if selected_target in behavior_counts:
            break
    if target and target not in behavior_counts:
        raise make_missing_target_error(target, behavior_counts)

    behaviors = [behavior for behavior, _ in behavior_counts.most_common()]
    is_guess = not selected_target and len(behaviors) > 1
    reason = "A GUESS at the behaviour to predict: the rarest" if is_guess else "the behaviour to predict"
    behavior_list = ", ".join(map(repr, behaviors[:_MAX_LISTED_BEHAVIORS]))
    yield _format_entry("target", selected_target or behaviors[-1], f"{reason}, of {behavior_list}")
    yield from _format_reject_comment(reject_counts)


def _find_purchase_behavior(behaviors: list[str]) -> str | None:
    """Return the one of `behaviors` whose name comes first in PURCHASE_BEHAVIORS, or None if none is there."""
    for purchase_name in PURCHASE_BEHAVIORS:
        for behavior in behaviors:
            if normalize_name(behavior) == purchase_name:
                return behavior
    return None


def _generate_scale_lines(source: ReviewSource, is_user_scale: bool) -> Iterator[str]:
    """Yield the `scale` entry. An inferred scale that isn't binary starts at 1, or at the lowest rating below that."""
    assert source.scale
    min_rating, max_rating = source.scale
    is_binary = max_rating == 1
    reject_counts: Counter[str] = Counter()
    rows = next(_read_samples(source, c.REVIEWS, reject_counts))
    if not is_user_scale and not is_binary:
        min_rating = min(1, rows[c.RATING].to_numpy().min())
    scale = [int(rating) if rating == int(rating) else float(rating) for rating in (min_rating, max_rating)]
    reason = "no is the lowest, and yes the highest" if is_binary else "ratings outside it are rejected"
    yield _format_entry("scale", scale, reason)
    yield from _format_reject_comment(reject_counts)


def _generate_catalogue_lines(source: ItemSource, logs: list[tuple[Source, c.TableSpec]]) -> Iterator[str]:
    """Yield the entries `from_log`, `complete` and `not_for_sale`, where they apply."""
    items = read_items(source).rows
    if source.from_log:
        yield _format_entry("from_log", True, "no file is a catalogue, so titles and prices come from the latest rows")
        yield _format_entry("complete", False, "a log lacks the items that have not sold yet")
    elif logs:
        # Every log is checked, because each raises InputError if it shares no id with the catalogue.
        is_covered = [check_log_coverage(read_rows(log_source, spec), items[c.ITEM]) for log_source, spec in logs]
        if all(is_covered):
            yield _format_entry("complete", True, "it has the items of the latest rows, so any other id is unavailable")
        else:
            yield _format_entry("complete", False, "the latest rows have items that it lacks, so those stay available")

    charges = items.filter(pc.match_substring_regex(items[c.TITLE], _CHARGE_TITLE_PATTERN, ignore_case=True))
    if len(charges):
        titles = ", ".join(map(repr, charges[c.TITLE].unique()[:_MAX_LISTED_CHARGES].to_pylist()))
        yield _format_entry("not_for_sale", charges[c.ITEM].to_pylist(), f"these look like charges: {titles}")


def _read_samples(source: Source, spec: c.TableSpec, reject_counts: Counter[str]) -> Iterator[pa.Table]:
    """Yield the behaviours or ratings of the usable rows, in tables of about _SAMPLE_ROWS rows.

    The other rows are added to `reject_counts`, by reason. Raises InputError if no row is usable.
    """
    column_names = [name for name in spec.schema.names if name in (c.BEHAVIOR, c.RATING)]
    chunks = []
    example_errors = c.REJECTS_SCHEMA.empty_table()
    usable_row_count = 0
    error_count = 0
    for file in list_files(source):
        for rows, rejects in read_file(file, source, spec):
            errors = filter_errors(rejects)
            if not len(example_errors):
                example_errors = errors
            usable_row_count += len(rows)
            error_count += len(errors)
            reject_counts.update(count_values(rejects["reason"]))
            chunks.append(rows.select(column_names))
            if sum(map(len, chunks)) >= _SAMPLE_ROWS:
                yield pa.concat_tables(chunks)
                chunks = []
    if not usable_row_count:
        if reject_counts and not error_count:
            raise InputError(f"No row of {spec.name} can be used. Skipped: {format_counts(reject_counts)}.")
        check_rejected(source, spec, error_count, error_count, example_errors)
    if chunks:
        yield pa.concat_tables(chunks)


def _format_reject_comment(reject_counts: Counter[str]) -> Iterator[str]:
    if reject_counts:
        yield f"# Rejected or skipped in the rows read: {format_counts(reject_counts)}"


def _format_unrecognized_table(table: InputTable) -> str:
    entry_suffix = f" {table.entry_name!r}" if table.entry_name else ""
    return f"# Skipped, because its columns were not recognised: {str(table.path)!r}{entry_suffix}"


def _format_entry(key: str, value: Any, comment: str = "") -> str:
    """Return `key: value  # comment` as one line of YAML."""
    # Only the double-quoted style escapes line breaks and control characters.
    style = '"' if re.search(r"\\[nrxu]", repr(value)) else None
    # Inside a flow sequence, a scalar is dumped on one line and without a document end marker.
    sequence_text = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, sort_keys=False, width=math.inf
    )
    entry = f"{key}: {sequence_text.strip()[1:-1]}"
    return f"{entry}  # {comment}" if comment else entry
