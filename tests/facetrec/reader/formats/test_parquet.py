import io
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from facetrec.reader.formats import parquet
from facetrec.schema.columns import MISSING_TIMESTAMP, REVIEWS
from facetrec.schema.units import SECONDS_PER_DAY
from tests.support.table_files import encode_parquet

TIMESTAMP = 1_700_000_000


@pytest.mark.parametrize(
    ("name", "array", "expected"),
    [
        ("user", pa.array([2**64 - 1], pa.uint64()), str(2**64 - 1)),
        ("user", pa.array([12345678901234.0]), "12345678901234"),
        ("user", pa.array([Decimal(10**20)]), str(10**20)),
        ("user", pa.array(["007"]).dictionary_encode(), "007"),
        ("user", pa.array(["007"], pa.large_string()), "007"),
        ("user", pa.array([b"007"]), "007"),
        ("user", pa.array([b"\xff" * 16], pa.binary(16)), "ff" * 16),
        ("behavior", pa.array([4.5], pa.float32()), "4.5"),
        ("timestamp", pa.array([datetime.fromtimestamp(TIMESTAMP, UTC)], pa.timestamp("ms", "Asia/Tokyo")), TIMESTAMP),
        ("timestamp", pa.array([TIMESTAMP * 10**6 + 7], pa.timestamp("us")), TIMESTAMP),
        ("timestamp", pa.array([date(2023, 11, 14)]), TIMESTAMP - TIMESTAMP % SECONDS_PER_DAY),
        ("timestamp", pa.array([TIMESTAMP + 0.5]), TIMESTAMP),
        ("category", pa.array([["a", " b"]]), "a|b"),
        ("category", pa.array([[["a", "b"], ["c"]]]), "a|b"),
        ("category", pa.array([None]), ""),
    ],
)
def test_every_column_type_is_converted(read_content, name, array, expected):
    event = {"user": "u", "item": "a", "behavior": "buy", "timestamp": TIMESTAMP, "category": ""}
    rows, _ = read_content(encode_parquet({column: [value] for column, value in event.items()} | {name: array}))
    assert rows == [tuple((event | {name: expected}).values())]


def test_null_and_nan_ids_are_rejected(read_content):
    columns = {"user": [1.0, float("nan"), None, 2.0], "item": ["a", "b", "c", None], "rating": [3] * 4}
    rows, rejects = read_content(encode_parquet(columns), REVIEWS)
    assert rows == [("1", "a", 3, MISSING_TIMESTAMP, "")]
    assert rejects == [(2, "no user"), (3, "no user"), (4, "no item")]


@pytest.mark.parametrize(
    "title_type", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())]
)
def test_long_rows_are_read_in_small_blocks(monkeypatch, title_type):
    monkeypatch.setattr(parquet, "MAX_BLOCK_BYTES", 1000)
    titles = [f"{index}é" * (index % 9 * 5) for index in range(50)]
    columns = {
        "item": [f"i{index * 7 % 50:02}" for index in range(50)],
        "title": pa.array([title or None for title in titles], title_type),
        "price": pa.array(range(50)).dictionary_encode(),
    }
    content = encode_parquet(columns, row_group_size=45, dictionary_pagesize_limit=100, write_batch_size=2)

    array_sizes = []
    convert_to_strings = parquet._convert_to_strings

    def record_array_size(array):
        array_sizes.append(array.nbytes)
        return convert_to_strings(array)

    monkeypatch.setattr(parquet, "_convert_to_strings", record_array_size)
    read_titles = []
    for batch in parquet.iter_batches(io.BytesIO(content)):
        read_titles += batch.get_strings("title").to_pylist()
        batch.get_strings("price")
    assert read_titles == titles
    assert pa.types.is_dictionary(title_type) or max(array_sizes) < 1500
