"""Reading one large file in parallel splits, with the same result as a sequential read.

Reading a block depends on state from earlier ones: an open quote, the order of day and month, the previous row. So
each split first reads the file's first block and the block before its own, which nearly always reproduces the state of
a sequential read. `compute_line_offsets` then verifies that each split's start state is the previous one's stop state.
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import pyarrow.compute as pc
from upath import UPath

from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.files.archives import PARQUET_MAGIC
from facetrec.reader.formats import parquet
from facetrec.reader.formats.scanner import open_tables
from facetrec.reader.parsing.converter import BatchConverter, ParsedBatch
from facetrec.schema.columns import TableSpec

MIN_BLOCKS_PER_SPLIT = 16
_MAX_SPLITS_PER_ROW_GROUP = 8  # each split has to decode a Parquet row group from its start


class FileSplit(NamedTuple):
    """The blocks of `file` with indices in [start_block, stop_block)."""

    file: str
    start_block: int
    stop_block: int


class ReaderState(NamedTuple):
    """A reader's state between two blocks."""

    next_line: int  # as the split counts lines, which omits those of the skipped blocks
    parser_state: object


class SplitBounds(NamedTuple):
    """The reader's state at both ends of a split. Both are None if reading the split failed."""

    split: FileSplit
    start_state: ReaderState | None
    stop_state: ReaderState | None


_INITIAL_STATE = ReaderState(next_line=0, parser_state=None)


def split_file(file: UPath, source: Source) -> list[FileSplit]:
    """Return the splits of a large, uncompressed CSV, JSON Lines or Parquet file, and [] for any other file."""
    with open_tables(file, source) as streams, file.open("rb") as file_stream:
        if file_stream.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC:
            block_count, row_group_blocks = parquet.count_blocks(file_stream)
            blocks_per_split = max(MIN_BLOCKS_PER_SPLIT, row_group_blocks // _MAX_SPLITS_PER_ROW_GROUP)
        else:
            block_count = file.stat().st_size // limits.MAX_LINE_CHARS
            blocks_per_split = MIN_BLOCKS_PER_SPLIT
        if block_count < 2 * blocks_per_split:
            return []
        stream = next(streams, None)
        if stream is None or not stream.can_skip:
            return []
    # The last split takes the remainder too.
    boundaries = [*range(0, block_count - blocks_per_split + 1, blocks_per_split), sys.maxsize]
    return [FileSplit(str(file), start, stop) for start, stop in pairwise(boundaries)]


def read_split(split: FileSplit, source: Source, table: TableSpec) -> Iterator[ParsedBatch | SplitBounds]:
    """Yield a split's batches, then its bounds. The batches are only valid if `compute_line_offsets` accepts those."""
    start_state = _INITIAL_STATE
    stop_state = _INITIAL_STATE
    try:
        with open_tables(UPath(split.file), source, skip_to=split.start_block - 1) as streams:
            stream = next(streams)
            converter = BatchConverter(stream, source, table)
            for batch in stream.batches:
                block_index, next_line, pending_text = batch.position
                if block_index >= split.stop_block:
                    break
                parsed_batch = converter.convert(batch)
                stop_state = ReaderState(next_line, (pending_text, converter.get_state()))
                if block_index >= split.start_block:
                    yield parsed_batch
                else:
                    start_state = stop_state
                    # With this reset, a split never tolerates more ambiguous dates than a sequential read would.
                    converter.timestamp_parser.row_count = 0
                if block_index == split.stop_block - 1:
                    break
    except InputError:
        # The split's starting point may be the cause. If not, the sequential read reports it with the correct line.
        yield SplitBounds(split, None, None)
    else:
        yield SplitBounds(split, start_state, stop_state)


def compute_line_offsets(all_bounds: Iterable[SplitBounds]) -> dict[FileSplit, int]:
    """Return what to add to the line numbers of each split of one file, or {} if it must be read sequentially."""
    line_offsets = {}
    previous_state = _INITIAL_STATE
    for split, start_state, stop_state in sorted(all_bounds, key=lambda bounds: bounds.split):
        if start_state is None or stop_state is None or start_state.parser_state != previous_state.parser_state:
            return {}
        line_offsets[split] = previous_state.next_line - start_state.next_line
        previous_state = stop_state._replace(next_line=stop_state.next_line + line_offsets[split])
    return line_offsets


def shift_line_numbers(batch: ParsedBatch, line_offset: int) -> ParsedBatch:
    """Add `line_offset` to the line numbers of a batch's rejects."""
    line_numbers = pc.add(batch.rejects["row"], line_offset)
    column_index = batch.rejects.column_names.index("row")
    return ParsedBatch(batch.rows, batch.rejects.set_column(column_index, "row", line_numbers))
