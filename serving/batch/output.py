"""A batch job's output, which workers write in parts and which is published only when it is complete."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO
from uuid import uuid4

import orjson
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from upath import UPath

from facetrec.buckets import is_in_bucket, translate_bucket_errors
from facetrec.errors import InputError
from facetrec.reader.parsing.rejects import escape_formulas
from facetrec.store.io.atomic import PARTIAL_PREFIX, remove_path, write_atomically
from facetrec.store.io.parquet import read_table, write_table

_JSONL_BATCH_SIZE = 4096


class OutputWriter:
    """Writes one file in the format of the path's suffix or, for a path without one, a directory of Parquet parts.

    An existing file is replaced, but an existing directory is not.

    Attributes:
        temp_directory: A hidden sibling of `path` that every worker can reach. It exists only within `open`.
        row_count: The number of rows that were published.
    """

    def __init__(
        self, path: str, schema: pa.Schema, supported_suffixes: tuple[str, ...] = (".csv", ".parquet", ".jsonl")
    ) -> None:
        self.path = UPath(path).absolute()
        if self.path.suffix not in ("", *supported_suffixes):
            raise InputError(
                f"The output must end in {', '.join(supported_suffixes)}, or name a new directory; received {path}."
            )
        with translate_bucket_errors(self.path):
            is_irreplaceable = self.path.is_dir() or (not self.path.suffix and self.path.exists())
        if is_irreplaceable:
            raise InputError(f"The output {path} exists already and can't be replaced.")
        self.temp_directory = self.path.with_name(f".facetrec-{uuid4().hex}")
        self.row_count = 0
        self._schema = schema
        self._parts_directory = self.temp_directory / "parts"

    @contextmanager
    def open(self) -> Iterator[None]:
        """Publish the parts that are written within the block, unless it raises an exception."""
        try:
            self.write_part("", self._schema.empty_table())  # so that an output without rows has a schema too
        except OSError as error:
            raise InputError(f"Can't write to {self.path.parent}: {error.strerror or error}.") from error
        try:
            yield
            self._publish()
        finally:
            remove_path(self.temp_directory)

    def write_part(self, part_name: str, rows: pa.Table) -> None:
        """Write one part. Parts are published in the order of their names.

        This is atomic and idempotent, because a Beam runner may retry a task or run it twice concurrently.
        """
        with write_atomically(self._parts_directory / f"part-{part_name}.parquet") as temp_file:
            write_table(temp_file, rows.cast(self._schema))

    def _publish(self) -> None:
        part_files = []
        for file in sorted(self._parts_directory.iterdir(), key=str):
            if file.name.startswith(PARTIAL_PREFIX):  # left by a worker that was killed
                file.unlink(missing_ok=True)
            else:
                part_files.append(file)
        self.row_count = sum(map(_count_rows, part_files))
        if self.path.suffix:
            self._publish_file(part_files)
        else:
            self._publish_directory(part_files)

    def _publish_file(self, part_files: list[UPath]) -> None:
        write_tables = {".csv": _write_csv, ".jsonl": _write_jsonl, ".parquet": _write_parquet}[self.path.suffix]
        merged_file = self.temp_directory / f"merged{self.path.suffix}"
        with merged_file.open("wb") as stream:
            write_tables(map(read_table, part_files), self._schema, stream)
        merged_file.rename(self.path)

    def _publish_directory(self, part_files: list[UPath]) -> None:
        if is_in_bucket(self.path):  # a bucket would rename a directory one file at a time
            destination_paths = [(self.path / file.name).path for file in part_files]
            self.path.fs.copy([file.path for file in part_files], destination_paths)
        else:
            self._parts_directory.rename(self.path)
        (self.path / "_SUCCESS").touch()


def _count_rows(parquet_file: UPath) -> int:
    with parquet_file.open("rb") as stream:
        return pq.read_metadata(stream).num_rows


def _write_jsonl(tables: Iterable[pa.Table], _schema: pa.Schema, stream: IO[bytes]) -> None:
    for table in tables:
        for batch in table.to_batches(_JSONL_BATCH_SIZE):
            stream.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in batch.to_pylist())


def _write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, stream: IO[bytes]) -> None:
    with pq.ParquetWriter(stream, schema) as writer:
        for table in filter(len, tables):
            writer.write_table(table.cast(schema))


def _write_csv(tables: Iterable[pa.Table], schema: pa.Schema, stream: IO[bytes]) -> None:
    """Write CSV in which formulas are escaped, because such a file is often opened in a spreadsheet."""
    with pyarrow.csv.CSVWriter(stream, schema) as writer:
        for table in filter(len, tables):
            columns = table.cast(schema).columns
            escaped_columns = [escape_formulas(column) if column.type == pa.string() else column for column in columns]
            writer.write_table(pa.table(escaped_columns, schema=schema))
