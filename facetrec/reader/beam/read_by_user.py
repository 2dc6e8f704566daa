"""A Beam transform that reads a log as partitions, each an Arrow table with all the rows of its users."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
from apache_beam.pvalue import AsList, AsSingleton, TaggedOutput
from upath import UPath

from facetrec.config.config import Config
from facetrec.config.sources import Source
from facetrec.reader.beam import file_splits
from facetrec.reader.beam.file_splits import FileSplit, SplitBounds
from facetrec.reader.beam.options import has_one_worker
from facetrec.reader.files.paths import list_files_with_sources
from facetrec.reader.parsing.converter import count_usable_rows, get_raw_table, get_user_id_format, read_file
from facetrec.reader.tables.deduplication import concat_rows, deduplicate
from facetrec.reader.tables.erased_ids import ErasedIds
from facetrec.schema.columns import USER, TableSpec

ROWS_PER_PARTITION = 400_000  # on average, unless the config sets `partitions`

_FileTask = tuple[str, Source]  # a file's path, and the options to read it by


def hash_strings(strings: pa.ChunkedArray, salt: int = 0) -> np.ndarray:
    """Return a uint64 hash of each string, which is the same in every process and release."""
    encoded = strings.combine_chunks().dictionary_encode()
    distinct_strings = encoded.dictionary.to_numpy(zero_copy_only=False)
    hashes = pd.util.hash_array(distinct_strings, hash_key=f"{salt:016d}"[-16:], categorize=False)
    return hashes[encoded.indices.to_numpy()]


class ReadByUser(beam.PTransform):
    """Reads a source, and returns two PCollections: (partition index, rows) pairs, and tables of rejects.

    Each partition's rows are deduplicated, and sorted by user and timestamp. Erased users' rows are dropped. Once the
    transform is applied, `usable_row_count` and `erased_row_count` are PCollections of one count each, taken before
    deduplication.
    """

    def __init__(
        self,
        config: Config,
        source: Source,
        table: TableSpec,
        extra_files: Sequence[UPath] = (),
        *,
        erased_ids: ErasedIds,
        assign_sessions: Callable[[pa.Table], pa.Table] | None = None,
    ) -> None:
        """`extra_files` hold more rows of `table`, and are read with the default options in place of `source`'s.

        `assign_sessions` replaces anonymous sessions by their users in each batch of rows.
        """
        super().__init__()
        self.source = source
        self.table = table
        self._raw_table = get_raw_table(table)
        self._partition_count = config.partitions
        self._tasks = [(str(file), file_source) for file, file_source in list_files_with_sources(source, extra_files)]
        # Each file's first batch is read, so that an invalid header fails here, and not on a worker.
        formats = [get_user_id_format(next(_read_whole_file(task, self._raw_table), None)) for task in self._tasks]
        self._user_id_format = formats[0]
        self._erased_ids = erased_ids
        self._assign_sessions = assign_sessions

    def expand(self, begin: Any) -> tuple[beam.PCollection, beam.PCollection]:
        drop_erased_users = beam.FlatMap(_drop_erased_users, self._erased_ids)
        batches = self._read_batches(begin)
        if self._assign_sessions:
            batches |= beam.Map(_transform_rows, self._assign_sessions)
        outputs = batches | drop_erased_users.with_outputs("rejects", "erased_counts", main="rows")
        row_counts = outputs.rows | "RowCounts" >> beam.Map(count_usable_rows)
        self.usable_row_count = row_counts | "SumRows" >> beam.CombineGlobally(sum)
        self.erased_row_count = outputs.erased_counts | "SumErased" >> beam.CombineGlobally(sum)
        partitions = (
            outputs.rows
            | beam.Map(_convert_user_ids, self._user_id_format)
            | beam.FlatMap(partition_by_user, AsSingleton(self.usable_row_count), self._partition_count)
            | beam.GroupByKey()
            | beam.FlatMap(_merge_partition, self.table)
        )
        return partitions, outputs.rejects

    def _read_batches(self, begin: Any) -> beam.PCollection:
        """Return the ParsedBatches of all files. With several workers, large files are read in splits."""
        splits_by_file: dict[str, list[FileSplit]] = {}
        if not has_one_worker(begin.pipeline.options):
            splits_by_file = {file: file_splits.split_file(UPath(file), source) for file, source in self._tasks}
        whole_file_tasks = [(file, source) for file, source in self._tasks if not splits_by_file.get(file)]
        split_tasks = [(split, source) for file, source in self._tasks for split in splits_by_file.get(file, [])]

        whole_file_batches = begin | beam.Create(whole_file_tasks) | beam.FlatMap(_read_whole_file, self._raw_table)
        if not split_tasks:
            return whole_file_batches
        return (whole_file_batches, *self._read_splits(begin, split_tasks)) | beam.Flatten()

    def _read_splits(
        self, begin: Any, tasks: list[tuple[FileSplit, Source]]
    ) -> tuple[beam.PCollection, beam.PCollection]:
        """Return the batches of the files whose splits are consistent, and those of the others, read sequentially."""
        outputs = (
            begin
            | "Splits" >> beam.Create(tasks)
            | beam.FlatMap(_read_split, self._raw_table).with_outputs("bounds", main="batches")
        )
        file_offsets = outputs.bounds | "GroupByFile" >> beam.GroupByKey() | beam.MapTuple(_compute_file_offsets)
        verified_batches = outputs.batches | beam.FlatMap(_select_verified_batch, AsList(file_offsets))

        source_by_file = {split.file: source for split, source in tasks}
        reread_batches = (
            file_offsets
            | beam.FlatMap(_select_inconsistent_file, source_by_file)
            | "Redistribute" >> beam.Reshuffle()
            | "Reread" >> beam.FlatMap(_read_whole_file, self._raw_table)
        )
        return verified_batches, reread_batches


class SortedRejects:
    """Iterates over non-empty tables of rejects in order of file and line, any number of times.

    The tables may not fit in memory, so they are kept in `spool`, an empty temporary file.
    """

    def __init__(self, rejects: Iterable[pa.Table], spool: IO[bytes]) -> None:
        self._spool = spool
        self._index = []  # each table's first file and line, and its offset in `spool`
        for table in rejects:
            self._index.append((table["source"][0].as_py(), table["row"][0].as_py(), spool.tell()))
            pickle.dump(table, spool)

    def __iter__(self) -> Iterator[pa.Table]:
        for _, _, offset in sorted(self._index):
            self._spool.seek(offset)
            yield pickle.load(self._spool)


def partition_by_user(
    rows: pa.Table, total_row_count: int, partition_count: int | None
) -> Iterator[tuple[int, pa.Table]]:
    """Yield (partition index, rows) pairs, by a hash of the user id.

    The default `partition_count` follows from the log's rows, not its bytes, so a file's format can't change a result.
    """
    partition_count = partition_count or math.ceil(max(total_row_count, 1) / ROWS_PER_PARTITION)
    partition_indices = (hash_strings(rows[USER]) % np.uint64(partition_count)).astype(np.int64)
    for partition_index, row_indices in pd.Series(partition_indices).groupby(partition_indices).indices.items():
        yield int(partition_index), rows.take(row_indices)


# Beam infers coders from a function's annotations, and checks them against the next step. `Any` turns that off.


def _read_whole_file(task: _FileTask, table: TableSpec) -> Iterator[Any]:
    file, source = task
    return read_file(UPath(file), source, table)


def _read_split(task: Any, table: TableSpec) -> Iterator[Any]:
    """Yield a (split, batch) pair for each batch of a (split, source) task, and (file, bounds) to "bounds"."""
    split, source = task
    for result in file_splits.read_split(split, source, table):
        if isinstance(result, SplitBounds):
            yield TaggedOutput("bounds", (split.file, result))
        else:
            yield split, result


def _compute_file_offsets(file: str, all_bounds: Any) -> Any:
    return file, file_splits.compute_line_offsets(all_bounds)


def _select_verified_batch(split_and_batch: Any, file_offsets: Any) -> Iterator[Any]:
    """Yield the batch with corrected line numbers if its file's splits are consistent."""
    split, batch = split_and_batch
    line_offsets = dict(file_offsets)[split.file]
    if line_offsets:
        yield file_splits.shift_line_numbers(batch, line_offsets[split])


def _select_inconsistent_file(file_and_offsets: Any, source_by_file: Any) -> Iterator[Any]:
    """Yield the task of reading the file sequentially if its splits are inconsistent."""
    file, line_offsets = file_and_offsets
    if not line_offsets:
        yield file, source_by_file[file]


def _transform_rows(batch: Any, transform: Any) -> Any:
    return batch._replace(rows=transform(batch.rows))


def _drop_erased_users(batch: Any, erased_ids: ErasedIds) -> Iterator[Any]:
    """Yield a ParsedBatch's remaining rows, the number dropped to "erased_counts", and its rejects to "rejects"."""
    rows, rejects = batch
    if erased_ids:
        remaining_rows = rows.filter(~erased_ids.compute_mask(rows[USER]))
        yield TaggedOutput("erased_counts", count_usable_rows(rows) - count_usable_rows(remaining_rows))
        rows = remaining_rows
    if len(rows):
        yield rows
    if len(rejects):
        yield TaggedOutput("rejects", erased_ids.redact_rejects(rejects))


def _convert_user_ids(rows: Any, user_id_format: Any) -> Any:
    return user_id_format.convert_rows(rows)


def _merge_partition(index_and_tables: Any, table: TableSpec) -> Iterator[tuple[int, pa.Table]]:
    partition_index, tables = index_and_tables
    rows = deduplicate(concat_rows(list(tables)), table)
    if len(rows):  # returns may have cancelled all rows
        yield partition_index, rows
