"""Reads and writes a whole Parquet file, on a local disk or in a bucket."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from facetrec.store.io.stored_model import make_missing_field_error


def read_table(file: UPath, required_columns: Iterable[str] = ()) -> pa.Table:
    """Read `file`. Raises InputError if it lacks one of `required_columns`."""
    with file.open("rb") as stream:
        # An Arrow thread can release a Python file object late, which aborts a process that is exiting.
        table = pq.ParquetFile(stream).read(use_threads=False)
    for column in required_columns:
        if column not in table.column_names:
            raise make_missing_field_error(file, column)
    return table


def write_table(file: UPath, table: pa.Table) -> None:
    with file.open("wb") as stream:
        pq.write_table(table, stream)
