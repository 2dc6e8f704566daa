"""The format of ExampleGen's output: Parquet files with one record per user, and a file with one record per item.

Every column is a list, as TFX expects. A user's record holds the user id and, for each other column of the table, a
list in time order; `held_out` marks the rows that the split holds out. An item's record holds the `catalogue_` columns.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from upath import UPath

from facetrec.reader.tables import large_strings
from facetrec.schema import columns as c

HELD_OUT = "held_out"
COUNT = "count"  # the number of rows of the split that name the item
CATALOGUE_PREFIX = "catalogue_"
CATALOGUE_SCHEMA = c.ITEMS.schema.append(pa.field(COUNT, pa.int64()))

_STORED_TYPES = {pa.string(): pa.large_binary(), pa.bool_(): pa.int64()}


def make_record_schema(table_spec: c.TableSpec) -> pa.Schema:
    """Return the schema that the user records and the item records share."""
    value_types = {field.name: field.type for field in table_spec.schema if field.name != c.CATEGORY}
    value_types[HELD_OUT] = pa.bool_()
    value_types |= {CATALOGUE_PREFIX + field.name: field.type for field in CATALOGUE_SCHEMA}
    return pa.schema(
        [(name, pa.large_list(_STORED_TYPES.get(value_type, value_type))) for name, value_type in value_types.items()]
    )


def find_user_starts(rows: pa.Table) -> np.ndarray:
    """Return the index of each user's first row, followed by the row count. `rows` is sorted by user."""
    if len(rows) <= 1:
        return np.arange(len(rows) + 1)
    users = rows[c.USER]
    is_new_user = pc.not_equal(users[1:], users[:-1]).to_numpy()
    return np.r_[0, np.flatnonzero(is_new_user) + 1, len(rows)]


def compute_user_indices(rows: pa.Table) -> np.ndarray:
    """Return the zero-based index of each row's user. `rows` is sorted by user."""
    row_counts = np.diff(find_user_starts(rows))
    return np.repeat(np.arange(len(row_counts)), row_counts)


def make_user_records(rows: pa.Table, table_spec: c.TableSpec) -> pa.Table:
    """Group `rows`, which are sorted by user, into one record per user."""
    user_starts = find_user_starts(rows)
    columns = {name: _make_lists(user_starts, rows[name]) for name in rows.column_names}
    columns[c.USER] = _make_singleton_lists(rows[c.USER].take(user_starts[:-1]))
    return _make_records(columns, table_spec)


def make_item_records(catalogue: pa.Table, table_spec: c.TableSpec) -> pa.Table:
    """Return one record per row of `catalogue`, in which the category is a list of its parts."""
    columns = {CATALOGUE_PREFIX + name: _make_singleton_lists(catalogue[name]) for name in catalogue.column_names}
    categories = pc.split_pattern(large_strings.to_large_array(catalogue[c.CATEGORY]), c.CATEGORY_SEPARATOR)
    category_values = pa.chunked_array([categories.values])
    columns[CATALOGUE_PREFIX + c.CATEGORY] = _make_lists(categories.offsets.to_numpy(), category_values)
    return _make_records(columns, table_spec)


def read_records(file: UPath) -> pa.Table:
    """Read `file` by row group, because Arrow cannot read more than 2 GiB of strings in lists at once."""
    with file.open("rb") as stream:
        parquet_file = pq.ParquetFile(stream)
        row_groups = [
            parquet_file.read_row_group(index, use_threads=False) for index in range(parquet_file.num_row_groups)
        ]
        return pa.concat_tables(row_groups or [parquet_file.schema_arrow.empty_table()]).combine_chunks()


def decode_rows(records: pa.Table) -> pa.Table:
    """Flatten user records to one row per event or review, in the same order."""
    record_indices = pc.list_parent_indices(records[c.ITEM].combine_chunks())
    columns = {c.USER: pc.list_flatten(records[c.USER]).take(record_indices)}
    for name in records.column_names:
        if name != c.USER and not name.startswith(CATALOGUE_PREFIX):
            columns[name] = pc.list_flatten(records[name])
    return _decode_strings(columns)


def decode_catalogue(records: pa.Table) -> pa.Table:
    """Flatten item records to one row per item, in CATALOGUE_SCHEMA."""
    columns = {name: pc.list_flatten(records[CATALOGUE_PREFIX + name]) for name in CATALOGUE_SCHEMA.names}
    categories = records[CATALOGUE_PREFIX + c.CATEGORY].cast(pa.large_list(pa.large_string()))
    columns[c.CATEGORY] = pc.binary_join(categories, pa.scalar(c.CATEGORY_SEPARATOR, pa.large_string()))
    return _decode_strings(columns).cast(CATALOGUE_SCHEMA)


def _decode_strings(columns: dict[str, pa.ChunkedArray]) -> pa.Table:
    """Return a table in which the large binary and large string columns have the type string."""
    large_types = (pa.large_binary(), pa.large_string())
    return pa.table(
        {
            name: large_strings.to_chunked_strings(values) if values.type in large_types else values
            for name, values in columns.items()
        }
    )


def _make_lists(offsets: np.ndarray, values: pa.ChunkedArray) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets.astype(np.int64), large_strings.to_large_array(values))


def _make_singleton_lists(values: pa.ChunkedArray) -> pa.Array:
    return _make_lists(np.arange(len(values) + 1), values)


def _make_records(columns: dict[str, pa.Array], table_spec: c.TableSpec) -> pa.Table:
    """Cast `columns` to the record schema. Its other columns are null."""
    schema = make_record_schema(table_spec)
    record_count = len(next(iter(columns.values())))
    arrays = [
        columns[field.name].cast(field.type) if field.name in columns else pa.nulls(record_count, field.type)
        for field in schema
    ]
    return pa.table(arrays, schema=schema)
