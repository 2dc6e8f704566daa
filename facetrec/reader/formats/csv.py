"""Decoding CSV and other delimited text.

A quote that spans lines is either a text with line breaks, or an unbalanced quote that would merge the following rows
into one field. The `multiline` option decides; without it, the lines are compared with the shape of a row.
"""

import csv
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.sources import ReadOptions
from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.files.batch import RawBatch, ReadPosition
from facetrec.reader.formats.header import HEADER_SEARCH_LINES, Header, build_batch, select_header
from facetrec.reader.formats.line_blocks import LineBlock

_DELIMITERS = (",", "\t", ";", "|")
_MAX_ROW_SIMILARITY = 2  # of quoted lines that are accepted as one text; see `_score_row_similarity`

# Raise the module's limit, so that the limits in `limits` apply first.
csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.MAX_LINE_CHARS))


class _SplitRows(NamedTuple):
    rows: pa.ListArray  # the fields of each row
    line_indices: np.ndarray  # [row_count]: the 0-based line of the text on which each row starts
    pending_text: str  # the lines of a last row whose quote is still open


def iter_batches(options: ReadOptions, blocks: Iterator[LineBlock]) -> Iterator[RawBatch]:
    """Yield a batch for each block, from the first that is not blank."""
    first_block = next((block for block in blocks if block.text.strip()), None)
    if first_block is None:
        return
    header = _detect_header(first_block.text, options)
    line_number = 1
    pending_text = ""
    for block in chain([first_block], blocks):
        text = block.text if block.follows_seek else pending_text + block.text
        rows, line_indices, pending_text = _split_rows(text, header, options.multiline, line_number, block.is_last)
        batch = build_batch(rows, line_number + line_indices, header, block.is_last)
        line_number += text.count("\n") + 1 - pending_text.count("\n")
        yield batch._replace(position=ReadPosition(block.block_index, line_number, pending_text))
        if len(pending_text) > limits.MAX_LINE_CHARS:
            raise InputError(
                f"a quote on line {line_number} is not closed within the limit of {limits.MAX_LINE_CHARS:,} "
                "characters; if each line is a row, set `multiline` to false",
                config_keys=["multiline"],
            )


def _detect_header(text: str, options: ReadOptions) -> Header:
    """Select the header and the delimiter among all splits of the first lines of `text`."""
    lines = text[: limits.MAX_TEXT_BYTES].split("\n", HEADER_SEARCH_LINES)[:HEADER_SEARCH_LINES]
    candidates = []
    for delimiter in [options.delimiter] if options.delimiter else _DELIMITERS:
        trial_header = Header(names=[], line_number=0, delimiter=delimiter, skip_initial_space=True)
        rows, line_indices, _ = _split_rows("\n".join(lines), trial_header, multiline=True)
        for row, line_index in zip(rows.to_pylist(), line_indices.tolist(), strict=True):
            candidates.append(Header.from_row(row, line_index + 1, delimiter, lines[line_index]))
    return select_header(candidates, options)


def _split_rows(
    text: str, header: Header, multiline: bool | None, first_line_number: int = 1, is_last: bool = True
) -> _SplitRows:
    """Split `text` into rows of fields. Unless `is_last`, a row with an open quote is left for the next block."""
    # Arrow splits unquoted text much faster, and the csv module only takes a one-character delimiter.
    needs_csv_parser = header.skip_initial_space or '"' in text
    if len(header.delimiter) > 1 or not needs_csv_parser:
        rows = pc.split_pattern(pc.split_pattern(pa.array([text]), "\n").flatten(), header.delimiter)
        return _SplitRows(rows, np.arange(len(rows)), "")
    return _parse_quoted_rows([f"{line}\n" for line in text.split("\n")], header, multiline, first_line_number, is_last)


def _parse_quoted_rows(
    lines: list[str], header: Header, multiline: bool | None, first_line_number: int, is_last: bool
) -> _SplitRows:
    """Parse `lines` strictly. Lines with invalid quoting are parsed one by one, and strict parsing then resumes."""
    rows = []
    line_indices = []
    start = 0  # the current row is lines[start:end]
    while start < len(lines):
        reader_start = start
        remaining_lines = map(lines.__getitem__, range(start, len(lines)))  # a slice would make restarts quadratic
        reader = csv.reader(
            remaining_lines, delimiter=header.delimiter, skipinitialspace=header.skip_initial_space, strict=True
        )
        try:
            for row in reader:
                end = reader_start + reader.line_num
                if end > start + 1 and _is_merged_row(
                    row, lines[start:end], header, multiline, first_line_number + start
                ):
                    break
                rows.append(row)
                line_indices.append(start)
                start = end
        except csv.Error:
            end = reader_start + reader.line_num
            if not is_last and end == len(lines) and _may_be_multiline_row(lines[start:end], header, multiline):
                break
            end = max(start + 1, end - 1)  # the line on which parsing failed may start a valid row
        rows += [_parse_single_line(line, header) for line in lines[start:end]]
        line_indices += range(start, end)
        start = end
    return _SplitRows(pa.array(rows, pa.list_(pa.string())), np.array(line_indices, np.int64), "".join(lines[start:]))


def _parse_single_line(line: str, header: Header) -> list[str]:
    """Parse one line as one row, tolerating unbalanced and backslash-escaped quotes."""
    line = line.removesuffix("\n")
    escape_char = "\\" if '\\"' in line else None
    reader = csv.reader(
        [line], delimiter=header.delimiter, skipinitialspace=header.skip_initial_space, escapechar=escape_char
    )
    row = next(reader)
    return line.split("\t") if header.delimiter == "\t" and len(row) < len(header.names) else row


def _may_be_multiline_row(lines: list[str], header: Header, multiline: bool | None) -> bool:
    """Return whether `lines`, whose quote is still open, may be the start of one row."""
    if multiline is not None:
        return multiline
    return header.delimiter != "\t" or _score_row_similarity(lines, header) == 0


def _is_merged_row(row: list[str], lines: list[str], header: Header, multiline: bool | None, line_number: int) -> bool:
    """Return whether `row`, which was parsed from several `lines`, is several rows that an unbalanced quote merged.

    Raises InputError if both readings are plausible.
    """
    if multiline is not None:
        return not multiline
    column_count = len(header.names)
    if len(row) < column_count - 1 or any(row[column_count:]):
        return True
    similarity = _score_row_similarity(lines, header)
    if header.delimiter == "\t":  # such files are seldom quoted, and texts seldom contain tabs
        return similarity > 0
    if similarity > _MAX_ROW_SIMILARITY:
        raise InputError(
            f"the quote on line {line_number} spans {len(lines) - 1:,} more lines that look like rows; "
            "set `multiline` to false if they are rows, or to true if they are one text",
            config_keys=["multiline"],
        )
    return False


def _score_row_similarity(lines: list[str], header: Header) -> int:
    """Return how strongly the lines after the first resemble rows: the similar lines times the fields compared.

    A line is similar if it has the header's width, and most compared fields have the same shape as the first line's.
    The score is 0 unless most of the lines are similar.
    """
    first_row, *later_rows = (line.removesuffix("\n").split(header.delimiter) for line in lines if line.strip())
    # The fields before the one that opens the quote are compared or, if that is the first, the fields after it.
    leading_fields = _parse_single_line(lines[0], header)[:-1]
    compared_fields = enumerate(leading_fields) if leading_fields else enumerate(first_row[1:], start=1)
    shapes = {index: _get_field_shape(field, header) for index, field in compared_fields}
    if not shapes or max(shapes) >= len(header.names):
        return 0

    def is_similar(row: list[str]) -> bool:
        match_count = sum(_get_field_shape(row[index], header) == shape for index, shape in shapes.items())
        return 2 * match_count > len(shapes)

    similar_count = sum(is_similar(row) for row in later_rows if len(row) == len(header.names))
    return similar_count * len(shapes) if 2 * similar_count > len(later_rows) else 0


def _get_field_shape(field: str, header: Header) -> tuple[bool, ...]:
    """Return the features by which fields are compared. Prose contains commas but not tabs, so tabs need fewer."""
    if header.delimiter == "\t":
        return (bool(field),)
    return (bool(field), " " in field, any(map(str.isdigit, field)))
