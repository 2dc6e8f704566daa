"""Opening a file of any supported format as a sequence of tables."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import IO, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from upath import UPath

from facetrec.config.sources import ReadOptions
from facetrec.errors import InputError
from facetrec.reader.files import archives
from facetrec.reader.files.archives import ArchiveEntry, WorkbookEntry
from facetrec.reader.files.batch import RawBatch
from facetrec.reader.formats import csv, excel, jsonl, line_blocks, parquet
from facetrec.reader.formats.column_mapping import FileFormat, MissingColumnError, detect_format
from facetrec.reader.formats.explode import explode_batch

_HEAD_CHARS = 1 << 20
_HEAD_LINE_COUNT = 20  # the lines by which a published format is detected
_MAX_ENTRY_NAMES_SHOWN = 30
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_CORRUPT_FILE_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


class TableStream(NamedTuple):
    """One table of a file: the whole file, a member of an archive, or a sheet of a workbook."""

    display_name: str  # the file and the entry, for messages and rejects
    entry_name: str  # the member or sheet; "" for a whole file
    file_format: FileFormat
    first_batch: RawBatch
    batches: Iterator[RawBatch]  # including the first
    can_skip: bool  # whether `skip_to` of `open_tables` is supported


@contextmanager
def open_tables(
    file: UPath, options: ReadOptions, skip_to: int = 0, display_name: str | None = None
) -> Iterator[Iterator[TableStream]]:
    """Open a file, and give an iterator over its non-empty tables, which must be read in order.

    After its first batch, a table that `can_skip` continues with the block at index `skip_to`. An error that is raised
    inside the context becomes an InputError that names the table. `display_name` replaces the file's path there.
    """
    scanner = _FileScanner(file, options, skip_to, display_name or str(file))
    try:
        with file.open("rb") as stream:
            yield scanner.iter_tables(stream)
    except UnicodeError as error:
        raise InputError(
            f"Can't read {scanner.display_name}: it is neither Parquet, a workbook nor {options.encoding or 'utf-8'} "
            "text; save it as CSV or JSON Lines, or set its `encoding`, such as cp1252 or utf-16.",
            config_keys=["encoding"],
        ) from error
    except (InputError, *_CORRUPT_FILE_ERRORS) as error:
        cause = " ".join((getattr(error, "strerror", None) or str(error)).split()).rstrip(".")
        config_keys = list(error.config_keys) if isinstance(error, InputError) else []
        if isinstance(error, MissingColumnError) and scanner.entry_name and not options.parts:
            cause += "; `parts` selects the sheets or members to read"
            config_keys.append("parts")
        raise InputError(f"Can't read {scanner.display_name}: {cause}.", config_keys=config_keys) from error


def peek_table(file: UPath, options: ReadOptions) -> tuple[FileFormat, list[str]]:
    """Return the format and the column names of a file's first table. An empty file has no column names."""
    with open_tables(file, options) as tables:
        table = next(tables, None)
        if table is None:
            return detect_format([], [], options), []
        return table.file_format, list(table.first_batch.column_names)


class _DecodedEntry(NamedTuple):
    batches: Iterator[RawBatch]
    head_lines: list[str]  # empty unless the entry is text
    can_skip: bool


class _FileScanner:
    """Iterates over the tables of one file, and tracks the entry that is being read, for error messages."""

    def __init__(self, file: UPath, options: ReadOptions, skip_to: int, file_name: str) -> None:
        self._file = file
        self._options = options
        self._skip_to = skip_to
        self._file_name = file_name
        self.entry_name = ""

    @property
    def display_name(self) -> str:
        return f"{self._file_name} ({self.entry_name})" if self.entry_name else self._file_name

    def iter_tables(self, stream: IO[bytes]) -> Iterator[TableStream]:
        unselected_names = []
        has_selected_entry = False
        for entry in _iter_table_entries(stream):
            if not self._is_selected(entry.name):
                unselected_names.append(entry.name)
                continue
            has_selected_entry = True
            self.entry_name = entry.name
            table = self._open_table(self._decode_entry(entry, stream))
            if table:
                yield table
            self.entry_name = ""
        if unselected_names and not has_selected_entry:
            shown_names = ", ".join(map(repr, unselected_names[:_MAX_ENTRY_NAMES_SHOWN]))
            raise InputError(f"`parts` matches none of {shown_names}", config_keys=["parts"])

    def _is_selected(self, entry_name: str) -> bool:
        if not entry_name or not self._options.parts:
            return True
        return any(entry_name == pattern or fnmatchcase(entry_name, pattern) for pattern in self._options.parts)

    def _decode_entry(self, entry: ArchiveEntry | excel.Sheet, file_stream: IO[bytes]) -> _DecodedEntry:
        if isinstance(entry, excel.Sheet):
            return _DecodedEntry(excel.iter_batches(self._options, entry.row_blocks), [], can_skip=False)
        is_uncompressed = entry.stream is file_stream
        if entry.head.startswith(archives.PARQUET_MAGIC):
            return _DecodedEntry(parquet.iter_batches(entry.stream, self._skip_to), [], can_skip=is_uncompressed)

        head = entry.head.decode(self._options.encoding or "utf-8", "replace").lstrip("\ufeff \t\r\n")
        if "\0" in head[:8]:  # binary data, or UTF-16 without a byte-order mark
            raise UnicodeError
        head_lines = [line for line in head[:_HEAD_CHARS].splitlines()[:_HEAD_LINE_COUNT] if line.strip()]
        file_format = detect_format(head_lines, [], self._options)
        decode_blocks = jsonl.detect_decoder(head) or partial(csv.iter_batches, file_format)
        batches = decode_blocks(line_blocks.iter_line_blocks(entry.stream, file_format.encoding, self._skip_to))
        can_skip = is_uncompressed and line_blocks.can_skip_blocks(entry.head, file_format.encoding)
        return _DecodedEntry(batches, head_lines, can_skip)

    def _open_table(self, entry: _DecodedEntry) -> TableStream | None:
        """Read the first batch, detect the format by its columns too, and apply partitions and `each`."""
        first_batch = next(entry.batches, None)
        if first_batch is None:
            return None
        path = f"{self._file.path}/{self.entry_name}" if self.entry_name else self._file.path
        partitions = {
            name: value for name, value in _parse_partitions(path).items() if name not in first_batch.column_names
        }
        file_format = detect_format(entry.head_lines, [*first_batch.column_names, *partitions], self._options)
        file_format = file_format.model_copy(update={"partition_columns": list(partitions)})

        def expand_batch(batch: RawBatch) -> RawBatch:
            if partitions:
                batch = _add_partition_columns(batch, partitions)
            return explode_batch(batch, file_format.each) if file_format.each else batch

        first_batch = expand_batch(first_batch)
        return TableStream(
            display_name=self.display_name,
            entry_name=self.entry_name,
            file_format=file_format,
            first_batch=first_batch,
            batches=chain([first_batch], map(expand_batch, entry.batches)),
            can_skip=entry.can_skip and first_batch.position.block_index == 0,
        )


def _iter_table_entries(stream: IO[bytes]) -> Iterator[ArchiveEntry | excel.Sheet]:
    """Yield a file's entries, with each workbook replaced by its sheets."""
    for entry in archives.iter_entries(stream):
        if isinstance(entry, WorkbookEntry):
            yield from excel.iter_sheets(entry)
        else:
            yield entry


def _parse_partitions(path: str) -> dict[str, str]:
    """Return the names and values of a path's Hive-style directories, such as `event_type=view`."""
    pairs = re.findall(r"([^/=]+)=([^/]*)(?=/)", path)
    return {unquote(name): unquote(value).replace(_HIVE_NULL, "") for name, value in pairs}


def _add_partition_columns(batch: RawBatch, partitions: dict[str, str]) -> RawBatch:
    """Return `batch` with a constant column for each of `partitions`."""
    row_count = len(batch.line_numbers)
    return batch._replace(
        column_names=list(dict.fromkeys([*batch.column_names, *partitions])),
        get_strings=lambda name: (
            pa.repeat(partitions[name], row_count) if name in partitions else batch.get_strings(name)
        ),
        get_values=lambda name: [partitions[name]] * row_count if name in partitions else batch.get_values(name),
    )
