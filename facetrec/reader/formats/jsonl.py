"""Decoding JSON Lines, JSON arrays, and lines of Python literals."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.files.batch import NO_BLOCK_INDEX, RawBatch, ReadPosition, to_string_array
from facetrec.reader.formats.line_blocks import LineBlock
from facetrec.schema.normalization import normalize_float_literal

Record = dict[str, Any]

# Numbers stay strings, so that a long id keeps its digits.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=normalize_float_literal, parse_constant=lambda _: None, strict=False
)
_MULTILINE_START_PATTERN = r'(\[[\s[]*\{|\{\s*\n)\s*"'  # an array of objects, or an indented object
_LINES_START_PATTERN = r"""((//|#|```).*\s+)?\{\s*["']"""  # an object, after an optional comment line
_NON_BRACKET_PATTERN = r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|[^][{}"']+"""  # a string, or text without brackets
_OBJECT_SEPARATOR = re.compile(r"[][\s,]*")
_MAX_FLATTENED_KEY_CHARS = 100  # an object under a longer key is not flattened


def detect_decoder(head: str) -> Callable[[Iterator[LineBlock]], Iterator[RawBatch]] | None:
    """Return the function that decodes a file that starts with `head`, or None if the file is not JSON."""
    if re.match(_MULTILINE_START_PATTERN, head):
        return lambda blocks: _iter_batches(_convert_to_json_lines(blocks))
    return _iter_batches if re.match(_LINES_START_PATTERN, head) else None


def parse_list(text: str) -> list[Any] | None:
    """Parse a list written as JSON or as a Python literal. Returns None if `text` is anything else."""
    if text.count("[") + text.count("{") > limits.MAX_NESTING_DEPTH:
        _check_nesting_depth(pa.array([text]))
    value = _parse_value(text.strip())
    return value if isinstance(value, list) else None


def flatten_record(record: Record, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the keys, after `prefix`, and values of `record`. The keys of a nested object become `outer.inner`."""
    for key, value in record.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and len(name) <= _MAX_FLATTENED_KEY_CHARS:
            yield from flatten_record(value, f"{name}.")
        else:
            yield name, value


def _iter_batches(blocks: Iterator[LineBlock]) -> Iterator[RawBatch]:
    """Yield a batch for each block of JSON Lines. Its columns are the first batch's, then its own other keys."""
    line_number = 1
    first_batch_names: list[str] = []
    for block in blocks:
        all_lines = pc.utf8_trim(pc.split_pattern(pa.array([block.text]), "\n").flatten(), " \t,")
        line_indices = np.flatnonzero(pc.binary_length(all_lines).to_numpy())
        lines = all_lines.take(line_indices)
        line_numbers = line_number + line_indices
        line_number += len(all_lines)

        _check_nesting_depth(lines)
        records = list(map(_parse_record, lines.to_numpy(zero_copy_only=False)))
        names = list(dict.fromkeys(chain(first_batch_names, *filter(None, records))))
        if names:
            first_batch_names = first_batch_names or names
            batch = _build_batch(names, records, line_numbers, lines)
            yield batch._replace(position=ReadPosition(block.block_index, line_number))
        elif records:
            raise InputError(f"line {line_numbers[0]} and those after it are not JSON objects")


def _build_batch(names: list[str], records: list[Record | None], line_numbers: np.ndarray, lines: pa.Array) -> RawBatch:
    """Build a batch from the `records` of `lines`, without the empty ones. None marks a malformed line."""
    row_indices = np.array([index for index, record in enumerate(records) if not _is_empty_record(record)], int)
    records = [records[index] for index in row_indices]
    is_malformed = np.array([record is None for record in records], bool)
    rows = [record or {} for record in records]

    def get_values(name: str) -> list[Any]:
        return [row.get(name) for row in rows]

    return RawBatch(
        column_names=names,
        get_strings=lambda name: to_string_array(get_values(name)),
        get_values=get_values,
        line_numbers=line_numbers[row_indices],
        error_masks={"not a JSON object": is_malformed},
        get_row_texts=lines.take(row_indices).take,
    )


def _is_empty_record(record: Record | None) -> bool:
    # `any` is the fast test, which settles nearly every record.
    return record is not None and not any(record.values()) and all(value in (None, "") for value in record.values())


def _convert_to_json_lines(blocks: Iterator[LineBlock]) -> Iterator[LineBlock]:
    """Rewrite an array of objects, or a sequence of indented objects, with one object per line."""
    pending_text = ""
    for block in blocks:
        text = f"{pending_text} {block.text}".replace("\n", " ")
        object_texts = []
        end = 0
        with suppress(ValueError, RecursionError):  # raised at the end of the text, or in an incomplete object
            while True:
                start = _OBJECT_SEPARATOR.match(text, end).end()  # type: ignore[union-attr]
                _, end = _DECODER.raw_decode(text, start)
                object_texts.append(text[start:end])
        if object_texts:
            yield block._replace(block_index=NO_BLOCK_INDEX, text="\n".join(object_texts))
        pending_text = text[start:]
        _check_nesting_depth(pa.array([pending_text]))
        if len(pending_text) > limits.MAX_LINE_CHARS:
            break
    if pending_text:
        raise InputError(
            f"the object at {pending_text[:60]!r} is not valid JSON or is over {limits.MAX_LINE_CHARS:,} "
            "characters long"
        )


def _parse_record(line: str) -> Record | None:
    record = _parse_value(line)
    if not isinstance(record, dict):
        return None
    return dict(flatten_record(record, "")) if line.count("{") > 1 else record


def _parse_value(text: str) -> Any:
    """Parse JSON or, failing that, a Python literal. Returns None if `text` is neither."""
    try:
        value, end = _DECODER.raw_decode(text)
    except ValueError:
        return _parse_python_literal(text)
    return value if end == len(text) else None


def _parse_python_literal(text: str) -> Any:
    if not text.startswith(("{", "[")) or len(text) > limits.MAX_LITERAL_CHARS:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # invalid escape sequences
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return {str(key): inner_value for key, inner_value in value.items()} if isinstance(value, dict) else value


def _check_nesting_depth(lines: pa.Array) -> None:
    """Raise InputError if the brackets of a line, outside its strings, nest deeper than the limit."""
    opening_counts = sum(pc.count_substring(lines, bracket).to_numpy() for bracket in "[{")
    candidate_lines = pc.filter(lines, opening_counts > limits.MAX_NESTING_DEPTH)
    for brackets in pc.replace_substring_regex(candidate_lines, _NON_BRACKET_PATTERN, "").to_pylist():
        depths = accumulate((bracket in "[{") - (bracket in "]}") for bracket in brackets)
        if max(depths, default=0) > limits.MAX_NESTING_DEPTH:
            raise InputError(f"a line nests deeper than the limit of {limits.MAX_NESTING_DEPTH} levels")
