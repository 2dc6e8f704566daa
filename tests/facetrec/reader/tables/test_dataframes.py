from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

from facetrec.errors import InputError
from facetrec.reader.tables.dataframes import write_dataframe
from facetrec.schema.units import SECONDS_PER_DAY

TIMESTAMP = 1_700_000_000
MIDNIGHT = TIMESTAMP - TIMESTAMP % SECONDS_PER_DAY
TOKYO_TIME = datetime.fromtimestamp(TIMESTAMP, timezone(timedelta(hours=9)))


@pytest.fixture
def read_dataframe(read_content, tmp_path):
    def read_dataframe(frame):
        write_dataframe(frame, tmp_path / "frame")
        return read_content((tmp_path / "frame").read_bytes())

    return read_dataframe


@pytest.mark.parametrize(
    ("name", "column", "expected_values"),
    [
        ("user", [7.0, 8.0], ["7", "8"]),
        ("user", pd.Series([7.0, "007"]), ["7", "007"]),
        ("user", pd.Series([2**70, np.float32(3)], dtype=object), [str(2**70), "3"]),
        ("user", pd.Categorical([7.0, "a"]), ["7", "a"]),
        ("user", pd.array([7, 8], "Int64"), ["7", "8"]),
        ("timestamp", pd.to_datetime([TIMESTAMP * 10**9 + 1] * 2, utc=True).tz_convert("Asia/Tokyo"), [TIMESTAMP] * 2),
        ("timestamp", pd.Series([TOKYO_TIME, TOKYO_TIME.astimezone(UTC)], dtype=object), [TIMESTAMP] * 2),
        ("timestamp", pd.Series([date(2023, 11, 14), TOKYO_TIME], dtype=object), [MIDNIGHT, TIMESTAMP]),
        ("category", pd.Series([["a", "b"], "c|d"]), ["a|b", "c|d"]),
        ("category", pd.Series([pd.NA, np.nan]), ["", ""]),
    ],
)
def test_every_dtype_is_converted(read_dataframe, name, column, expected_values):
    event = {"user": "u", "item": "a", "behavior": "buy", "timestamp": TIMESTAMP, "category": ""}
    expected_rows = [tuple((event | {name: value}).values()) for value in expected_values]
    assert read_dataframe(pd.DataFrame(event | {name: column}, range(2))) == (expected_rows, [])


def test_named_index_becomes_a_column_and_unused_columns_may_have_any_type(read_dataframe):
    frame = pd.DataFrame({"User ID": ["u", None], "sku": "a", "event": "buy", "time": TIMESTAMP, 0: [object(), 1j]})
    expected = ([("u", "a", "buy", TIMESTAMP, "")], [(2, "no user")])
    assert read_dataframe(frame.set_index(["User ID", "sku"])) == expected
    assert read_dataframe(frame.set_index("sku", drop=False)) == expected
    with pytest.raises(InputError, match="more than one column called 'sku'"):
        read_dataframe(frame.rename(columns={0: "sku"}))
