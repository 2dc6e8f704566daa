import pyarrow as pa
import pytest

from facetrec.config.sources import ReviewSource, Source
from facetrec.reader.files.paths import list_files
from facetrec.reader.parsing.converter import read_file
from facetrec.reader.tables.catalogue import read_items
from facetrec.schema.columns import BOOST, EVENTS, ITEMS, ORDER, PRICE, QUANTITY, REJECTS_SCHEMA, REVIEWS


@pytest.fixture(scope="session")
def read_content(tmp_path_factory):
    """A function that saves a string or bytes as a file, and reads it with the given source options.

    It returns the rows as tuples, and the rejects as (line number, reason). Unless `all_columns` is set, the rows omit
    order, quantity, price and boost, which have their own tests.
    """
    file = tmp_path_factory.mktemp("reader") / "data"

    def read_content(content, table=EVENTS, all_columns=False, **options):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        source = (ReviewSource if table is REVIEWS else Source)(path=str(file), **options)
        batches = [read_items(source)] if table is ITEMS else list(read_file(*list_files(source), source, table))
        rows = pa.concat_tables([table.schema.empty_table(), *(batch.rows for batch in batches)])
        rejects = pa.concat_tables([REJECTS_SCHEMA.empty_table(), *(batch.rejects for batch in batches)])
        assert not any(column.null_count for column in rows.columns + rejects.columns)
        if not all_columns:
            rows = rows.drop([name for name in (ORDER, QUANTITY, PRICE, BOOST) if name in rows.column_names])
        row_tuples = [tuple(row.values()) for row in rows.to_pylist()]
        return row_tuples, [(reject["row"], reject["reason"]) for reject in rejects.to_pylist()]

    return read_content
