"""Decoding .xlsx workbooks, streaming one row at a time."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from itertools import chain, islice
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import pyarrow as pa

from facetrec.config.sources import ReadOptions
from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.files.archives import WorkbookEntry, join_entry_names
from facetrec.reader.files.batch import RawBatch, format_value
from facetrec.reader.files.limits import DecompressionLimiter
from facetrec.reader.formats.header import HEADER_SEARCH_LINES, Header, build_batch, select_header

_MAX_SHEET_ROWS = 1 << 20  # Excel's own limit
_CELL_OVERHEAD_BYTES = 16  # counted for each cell, even an empty one that the file omits
_MIN_ROUNDED_NUMBER = 1e15  # Excel keeps 15 significant digits
_UNREAD_MEMBER_PATTERN = "calcChain|pivot|drawing|media|external|comments"
_XML_CHUNK_BYTES = 1 << 18

RowBlock = list[list[str]]


class Sheet(NamedTuple):
    name: str  # the sheet's title, after the workbook's entry name if that is inside an archive
    row_blocks: Iterator[RowBlock]


def iter_sheets(entry: WorkbookEntry) -> Iterator[Sheet]:
    """Yield the workbook's visible sheets."""
    import openpyxl  # slow to import, and most files don't need it

    _check_member_sizes(entry.archive)
    with _translate_parser_errors():
        workbook = openpyxl.load_workbook(entry.stream, read_only=True, data_only=True, keep_links=False)
    with closing(workbook):
        for worksheet in workbook.worksheets:
            if worksheet.sheet_state == "visible":
                worksheet.reset_dimensions()  # many programs store wrong dimensions
                row_blocks = _iter_row_blocks(worksheet.iter_rows(), entry.limiter)
                yield Sheet(join_entry_names(entry.name, worksheet.title), row_blocks)


def iter_batches(options: ReadOptions, row_blocks: Iterator[RowBlock]) -> Iterator[RawBatch]:
    """Yield a batch for each block of a sheet's rows, or nothing if the first block is empty."""
    first_block = next(row_blocks, [])
    if not any(map(any, first_block)):
        return
    candidates = [Header.from_row(row, number) for number, row in enumerate(first_block[:HEADER_SEARCH_LINES], start=1)]
    header = select_header(candidates, options)
    column_count = len(header.names)
    line_number = 1
    for block in chain([first_block], row_blocks):
        # Every cell has an explicit column, so a short row or a note beside the table is not an error.
        rows = pa.array([(row + [""] * column_count)[:column_count] for row in block], pa.list_(pa.string()))
        yield build_batch(rows, line_number + np.arange(len(block)), header, is_last=False)
        line_number += len(block)


def _check_member_sizes(archive: ZipFile) -> None:
    """Bound what openpyxl holds in memory: all the shared strings, all the styles, and one row."""
    for member in archive.infolist():
        if "sharedStrings" in member.filename and member.file_size > limits.MAX_SHARED_STRINGS_BYTES:
            raise InputError(
                f"its shared strings take over {limits.MAX_SHARED_STRINGS_BYTES >> 20} MiB, which is the limit"
            )
        if re.search(_UNREAD_MEMBER_PATTERN, member.filename):
            continue
        with archive.open(member) as stream:
            tag_count = 0  # since the end of the last row or shared string
            while chunk := stream.read(_XML_CHUNK_BYTES):
                tag_count = 0 if b"row>" in chunk or b"si>" in chunk else tag_count + chunk.count(b"<")
                if tag_count > limits.MAX_XML_TAGS:
                    raise InputError(f"a row or its styles have over {limits.MAX_XML_TAGS:,} tags, which is the limit")


def _iter_row_blocks(rows: Iterator[Any], limiter: DecompressionLimiter) -> Iterator[RowBlock]:
    """Yield a sheet's rows as strings, in blocks of about MAX_LINE_CHARS."""
    allowed_rows = islice(rows, _MAX_SHEET_ROWS)
    while True:
        block = []
        block_bytes = 0
        with _translate_parser_errors():
            for row in allowed_rows:
                fields = [_format_cell(cell) for cell in row]
                block.append(fields)
                block_bytes += _CELL_OVERHEAD_BYTES * (1 + len(fields)) + sum(map(len, fields))
                if block_bytes > limits.MAX_LINE_CHARS:
                    break
            if not block and next(rows, None) is not None:
                raise InputError(f"a sheet has more than {_MAX_SHEET_ROWS:,} rows, which is the limit")
        if not block:
            return
        limiter.add(block_bytes)  # a long string may be stored once and used in every cell
        yield block


def _format_cell(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if type(value) in (int, float):  # excludes bool
        if abs(value) >= _MIN_ROUNDED_NUMBER:
            return f"{value:.14E}"  # the notation by which the converter recognises a rounded id
        if set(cell.number_format) == {"0"}:  # displayed with leading zeros
            return format_value(value).zfill(len(cell.number_format))
    return format_value(value)


@contextmanager
def _translate_parser_errors() -> Iterator[None]:
    """Raise what openpyxl raises on a corrupt workbook as an InputError, and silence its warnings."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # unsupported styles and extensions, which don't affect the values
            yield
    except InputError:
        raise
    except (SyntaxError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"the workbook is corrupt ({str(error)[:100]})") from error
