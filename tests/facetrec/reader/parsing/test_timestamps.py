from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.schema.columns import MISSING_TIMESTAMP, REVIEWS
from facetrec.schema.units import SECONDS_PER_DAY, SECONDS_PER_HOUR

JANUARY_31 = 1_706_659_200  # midnight UTC, in 2024
FEBRUARY_1 = JANUARY_31 + SECONDS_PER_DAY
TIMESTAMP = JANUARY_31 + 14 * SECONDS_PER_HOUR + 5 * 60


@pytest.fixture(scope="module")
def read_timestamps(read_content):
    """A function that reads events with the given timestamp fields, and returns the timestamps and reject reasons."""

    def read_timestamps(texts, **options):
        lines = "".join(f"u\ta\tbuy\t{text}\n" for text in texts)
        rows, rejects = read_content("user\titem\tevent\ttime\n" + lines, **options)
        return [row[3] for row in rows], [reason for _, reason in rejects]

    return read_timestamps


NOTATIONS_BY_TIMESTAMP = {
    TIMESTAMP: [
        TIMESTAMP, f"{TIMESTAMP}.25", f"{TIMESTAMP},25", TIMESTAMP * 1000, TIMESTAMP * 10**6, TIMESTAMP * 10**9,
        "1.7067099E+09", "20240131140500", "20240131T140500Z", "2024-01-31T14:05:00", " 2024-01-31 14:05 ",
        "2024-01-31T14:05:00.123456789Z", "2024-01-31 14:05:00 UTC", "2024-01-31T19:35:00+05:30",
        "2024-01-31 09:05:00 -0500", "2024-01-31 15:05:00+01", "2024/1/31 14:05", "31.01.2024, 14:05",
        "1/31/2024 2:05 PM", "1/31/24 2:05:00\u202fpm", "Wed, 31 Jan 2024 14:05:00 GMT", "31/Jan/2024:14:05:00 +0000",
    ],
    TIMESTAMP - 5 * 60: ["2024-01-31 14"],
    JANUARY_31: [
        "2024-01-31", "20240131", "31/01/2024", "31-Jan-24", "January 31st, 2024", "01 31, 2024", "2024年1月31日",
        "1/31/2024 12:00 AM",
    ],
}  # fmt: skip


@pytest.mark.parametrize(
    ("text", "expected"), [(text, timestamp) for timestamp, texts in NOTATIONS_BY_TIMESTAMP.items() for text in texts]
)
def test_notation_is_parsed_alone_and_next_to_an_invalid_value(read_timestamps, text, expected):
    assert read_timestamps([text]) == ([expected], [])
    assert read_timestamps([text, "invalid"]) == ([expected], ["unreadable time"])


@given(st.integers(400_000_000, 1_700_000_000), st.integers(-47, 47))
def test_utc_offsets_agree_with_the_standard_library(read_timestamps, seconds, offset_quarter_hours):
    local_time = datetime.fromtimestamp(seconds, timezone(timedelta(minutes=15 * offset_quarter_hours)))
    assert read_timestamps([local_time.isoformat()])[0] == [seconds]
    assert read_timestamps([local_time.isoformat(), local_time.strftime("%d %b %Y %I:%M:%S %p %z")])[0] == [seconds] * 2


def test_ambiguous_dates_require_time_format(read_timestamps):
    with pytest.raises(InputError, match=r"'01/02/2024' can be read more than one way; set `time_format`") as raised:
        read_timestamps(["01/02/2024", "03/03/2024"])
    assert raised.value.config_keys == ("time_format",)
    assert read_timestamps(["01/02/2024", "30/02/2024"], time_format="%d/%m/%Y") == ([FEBRUARY_1], ["unreadable time"])


def test_one_unambiguous_date_fixes_the_order_for_later_blocks(read_timestamps, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_CHARS", 100)
    expected = [JANUARY_31] + [FEBRUARY_1] * 30
    assert read_timestamps(["31/01/2024"] + ["01/02/2024"] * 30)[0] == expected
    assert read_timestamps(["01/31/2024"] + ["02/01/2024"] * 30)[0] == expected


def test_rare_ambiguous_date_only_rejects_its_row(read_timestamps):
    assert read_timestamps([TIMESTAMP] * 200 + ["01/02/2024"]) == ([TIMESTAMP] * 200, ["unreadable time"])


@pytest.mark.parametrize("text", [0, -1, 15122, 45322.5, "1970-01-01", "0001-01-01", "9999-12-31", 2**32, "9" * 400])
def test_out_of_range_timestamp_is_rejected(read_timestamps, text):
    assert read_timestamps([TIMESTAMP, text]) == ([TIMESTAMP], ["time out of range"])


@pytest.mark.parametrize("text", ["2024-02-30", "2024-01-31 25:00", "2024-01-31 14:05 PST", "14:05", "Jan 2024"])
def test_invalid_or_incomplete_timestamp_is_rejected(read_timestamps, text):
    assert read_timestamps([TIMESTAMP, text]) == ([TIMESTAMP], ["unreadable time"])


def test_time_format_enables_serial_dates_and_relative_seconds(read_timestamps):
    assert read_timestamps([45322.5], time_format="spreadsheet")[0] == [JANUARY_31 + 12 * SECONDS_PER_HOUR]
    assert read_timestamps([0, 7], time_format="seconds")[0] == [0, 7]


@pytest.mark.parametrize("time_format", ["%Q", "%d/%d", "DD/MM/YYYY", "%H:%M"])
def test_time_format_must_include_the_date(read_timestamps, time_format):
    with pytest.raises(ValueError, match="strptime pattern"):
        read_timestamps([], time_format=time_format)


def test_review_timestamp_is_optional(read_content):
    rows, rejects = read_content(f"user,item,rating,date\nu,a,3,\nu,b,3,{TIMESTAMP}\n", REVIEWS)
    assert [row[3] for row in rows] == [MISSING_TIMESTAMP, TIMESTAMP]
    assert rejects == []
