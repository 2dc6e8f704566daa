"""Decoding Parquet in blocks of rows. Only the requested columns are read."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate, chain
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.files.batch import RawBatch, ReadPosition, is_blank, to_numpy_mask, to_string_array
from facetrec.schema.normalization import normalize_float_ids

MAX_BLOCK_ROWS = 1 << 16
MAX_BLOCK_BYTES = 64 << 20  # uncompressed, as estimated from the row groups' metadata
_BUFFER_BYTES = 1 << 20
_FLOAT_TYPES = (pa.float32(), pa.float64())
_STRING_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_PANDAS_INDEX_PREFIX = "__index_level_"


def iter_batches(stream: IO[bytes], skip_to: int = 0) -> Iterator[RawBatch]:
    """Yield a batch for the first block of rows, and for each block from index `skip_to` on."""
    file = _ParquetFile(stream)
    names: list[str] = []
    readers: dict[str, _ColumnReader] = {}
    for field in file.schema:
        reader = _ColumnReader(field, file.row_group_starts, partial(file.read_row_group, field))
        names += reader.column_names
        readers |= dict.fromkeys(reader.column_names, reader)

    later_starts = range(max(skip_to, 1) * file.block_rows, file.row_count, file.block_rows)
    for start in chain([0], later_starts):
        row_count = min(file.block_rows, file.row_count - start)
        position = ReadPosition(block_index=start // file.block_rows, next_line=start + row_count + 1)
        yield _build_batch(names, readers, start, row_count, file.size_bytes)._replace(position=position)


def count_blocks(stream: IO[bytes]) -> tuple[int, int]:
    """Return the number of whole blocks in the file, and in its largest row group."""
    row_groups = _get_row_groups(pq.ParquetFile(stream))
    row_counts = [row_group.num_rows for row_group in row_groups]
    block_rows = _compute_block_rows(row_groups)
    return sum(row_counts) // block_rows, max(row_counts, default=0) // block_rows


class _ParquetFile:
    """Reads one column of one row group at a time, in bounded memory.

    Strings are read as dictionaries, so the expanded size of repeated values can be checked before it is allocated.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self.size_bytes = stream.seek(0, os.SEEK_END)
        self._plain_file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES)
        self._row_groups = _get_row_groups(self._plain_file)
        self.row_count = self._plain_file.metadata.num_rows
        self._check_declared_size()

        column_paths = [column.path for column in self._plain_file.schema]
        self._dictionary_file = pq.ParquetFile(stream, read_dictionary=column_paths, buffer_size=_BUFFER_BYTES)
        self.schema = self._dictionary_file.schema_arrow
        self.block_rows = _compute_block_rows(self._row_groups)
        self.row_group_starts = [0, *accumulate(row_group.num_rows for row_group in self._row_groups)]

    def read_row_group(self, field: pa.Field, group_index: int) -> Iterator[pa.Table]:
        """Yield one column of one row group, as tables of up to `block_rows` rows."""
        if self._should_read_plain(field, group_index):
            plain_arrays = _iter_arrays(self._plain_file, field, group_index, self.block_rows)
            arrays: Iterator[pa.Array] = (array.dictionary_encode().cast(field.type) for array in plain_arrays)
        else:
            arrays = _iter_arrays(self._dictionary_file, field, group_index, self.block_rows)
        return (pa.table([array], schema=pa.schema([field])) for array in arrays)

    def _check_declared_size(self) -> None:
        value_count = sum(
            max((row_group.column(index).num_values for index in range(row_group.num_columns)), default=0)
            for row_group in self._row_groups
        )
        uncompressed_bytes = sum(row_group.total_byte_size for row_group in self._row_groups)
        limits.check_expansion(max(self.row_count, value_count, uncompressed_bytes), self.size_bytes)

    def _should_read_plain(self, field: pa.Field, group_index: int) -> bool:
        """Return whether a string column of a large row group is better read without a dictionary, and safe to.

        Arrow's dictionary for each array holds all the row group's earlier strings, which is slow for many and fails
        beyond 2 GiB. The stored dictionary comes with the first row, and its longest string bounds the expansion.
        """
        row_group = self._row_groups[group_index]
        is_string_column = pa.types.is_dictionary(field.type) and field.type.value_type in _STRING_TYPES
        is_large = row_group.total_byte_size > MAX_BLOCK_BYTES and row_group.num_rows > self.block_rows
        if not (is_string_column and is_large):
            return False
        stored_dictionary = next(_iter_arrays(self._dictionary_file, field, group_index, batch_size=1)).dictionary
        max_string_bytes = pc.max(pc.binary_length(stored_dictionary)).as_py() or 0
        return max_string_bytes * self.block_rows <= limits.MAX_EXPANSION_RATIO * self.size_bytes


class _ColumnReader:
    """Reads ranges of one top-level column in ascending order. A struct gives one flat column for each of its fields.

    `row_group_starts` holds the index of each row group's first row, followed by the file's row count.
    """

    def __init__(
        self, field: pa.Field, row_group_starts: list[int], read_row_group: Callable[[int], Iterator[pa.Table]]
    ) -> None:
        self._row_group_starts = row_group_starts
        self._read_row_group = read_row_group
        self._buffer = _flatten_structs(pa.schema([field]).empty_table())
        self.column_names = self._buffer.column_names
        self._seek_row_group(0)

    def read_rows(self, start: int, row_count: int) -> pa.Table:
        """Return `row_count` rows from index `start`, which must not be before that of the previous call."""
        group_index = bisect_right(self._row_group_starts, start) - 1
        if self._row_group_starts[group_index] > self._buffer_start + len(self._buffer):
            self._seek_row_group(group_index)
        while True:
            skipped_count = min(start - self._buffer_start, len(self._buffer))
            self._buffer = self._buffer[skipped_count:]
            self._buffer_start += skipped_count
            if self._buffer_start + len(self._buffer) >= start + row_count:
                return self._buffer[:row_count]
            next_table = next(self._tables, None)
            if next_table is None:
                raise InputError("it has fewer rows than its metadata declares")
            self._buffer = pa.concat_tables([self._buffer, next_table]) if len(self._buffer) else next_table

    def _seek_row_group(self, group_index: int) -> None:
        group_indices = range(group_index, len(self._row_group_starts) - 1)
        self._tables = map(_flatten_structs, chain.from_iterable(map(self._read_row_group, group_indices)))
        self._buffer = self._buffer[:0]
        self._buffer_start: int = self._row_group_starts[group_index]


def _get_row_groups(file: pq.ParquetFile) -> list[pq.RowGroupMetaData]:
    return [file.metadata.row_group(index) for index in range(file.num_row_groups)]


def _compute_block_rows(row_groups: list[pq.RowGroupMetaData]) -> int:
    """Return the number of rows in a block, so that one of the widest rows stays within MAX_BLOCK_BYTES."""
    # A small row group's size is mostly overhead, and says little about its rows.
    large_groups = [row_group for row_group in row_groups if row_group.total_byte_size > MAX_BLOCK_BYTES // 64]
    row_limits = [MAX_BLOCK_BYTES * row_group.num_rows // row_group.total_byte_size for row_group in large_groups]
    return max(1, min([MAX_BLOCK_ROWS, *row_limits]))


def _iter_arrays(file: pq.ParquetFile, field: pa.Field, group_index: int, batch_size: int) -> Iterator[pa.Array]:
    batches = file.iter_batches(batch_size, row_groups=[group_index], columns=[field.name], use_threads=False)
    return (batch[field.name] for batch in batches)


def _build_batch(
    names: list[str], readers: dict[str, _ColumnReader], start: int, row_count: int, file_bytes: int
) -> RawBatch:
    """Build a batch of the non-empty rows among `row_count` rows from index `start`."""
    strings_by_name: dict[str, pa.Array] = {}

    @cache
    def read_chunks(name: str) -> list[pa.Array]:
        chunks = readers[name].read_rows(start, row_count)[name].chunks
        limits.check_expansion(sum(map(_measure_expanded_bytes, chunks)), file_bytes)
        return chunks

    def map_chunks(name: str, function: Callable[[pa.Array], pa.Array], result_type: pa.DataType) -> pa.Array:
        return pa.concat_arrays([pa.array([], result_type), *map(function, read_chunks(name))])

    is_empty_row = np.ones(row_count, bool)
    for name in names:
        if is_empty_row.any() and not name.startswith(_PANDAS_INDEX_PREFIX):
            is_empty_row &= to_numpy_mask(map_chunks(name, _is_empty, pa.bool_()))
    row_indices = np.flatnonzero(~is_empty_row)

    def get_strings(name: str) -> pa.Array:
        if name not in strings_by_name:
            strings = map_chunks(name, _convert_to_strings, pa.string())
            strings_by_name[name] = strings.take(row_indices) if is_empty_row.any() else strings
        return strings_by_name[name]

    def get_values(name: str) -> list[Any]:
        values = [value for chunk in read_chunks(name) for value in chunk.to_pylist()]
        return [values[index] for index in row_indices]

    def get_row_texts(indices: np.ndarray) -> pa.Array:
        """Join the columns that have been read, since a Parquet row has no text of its own."""
        fields = [strings.take(indices) for strings in strings_by_name.values()] or [pa.repeat("", len(indices))]
        return pc.binary_join_element_wise(*fields, ",")

    return RawBatch(names, get_strings, get_values, start + 1 + row_indices, {}, get_row_texts)


def _flatten_structs(table: pa.Table) -> pa.Table:
    """Replace each struct column by its fields, named `outer.inner`."""
    for _ in range(limits.MAX_NESTING_DEPTH):
        if not any(map(pa.types.is_struct, table.schema.types)):
            return table
        table = table.flatten()
    raise InputError(f"a column nests deeper than the limit of {limits.MAX_NESTING_DEPTH} levels")


def _measure_expanded_bytes(array: pa.Array) -> int:
    """Return the bytes that the dictionary-encoded strings in `array` would take once decoded."""
    if isinstance(array, (pa.ListArray, pa.LargeListArray)):
        return _measure_expanded_bytes(array.values)
    if isinstance(array, pa.StructArray):
        return sum(map(_measure_expanded_bytes, array.flatten()))
    if isinstance(array, pa.DictionaryArray) and array.dictionary.type in (pa.string(), pa.binary()):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return 0


def _is_empty(array: pa.Array) -> pa.Array:
    """Return a mask of the values that are null, NaN or a blank string."""
    if isinstance(array, pa.DictionaryArray):
        return _is_empty(array.dictionary).take(array.indices).fill_null(True)
    if array.type in (pa.string(), pa.large_string()):
        return pa.array(is_blank(array.fill_null("")))
    return array.is_null(nan_is_null=array.type in _FLOAT_TYPES)


def _convert_to_strings(array: pa.Array) -> pa.Array:
    """Convert an array of any type to strings without nulls. Dates and timestamps become epoch seconds."""
    data_type = array.type
    if pa.types.is_dictionary(data_type):
        return _convert_to_strings(array.dictionary).take(array.indices).fill_null("")
    if pa.types.is_fixed_size_binary(data_type):  # UUIDs
        return to_string_array([value and value.hex() for value in array.to_pylist()])
    if pa.types.is_nested(data_type) or pa.types.is_decimal(data_type) or isinstance(data_type, pa.BaseExtensionType):
        return to_string_array(array.to_pylist())
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        array = array.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
    elif data_type in _FLOAT_TYPES:
        array = normalize_float_ids(array)
    return array.cast(pa.string()).fill_null("")
