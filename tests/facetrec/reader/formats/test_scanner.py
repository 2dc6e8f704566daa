"""Reading one table from every file format, compression and layout."""

import bz2
import gzip
import io
import json
import lzma
from datetime import UTC, datetime, time
from functools import partial
from itertools import groupby
from urllib.parse import quote

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from upath import UPath

from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.files.paths import list_files
from facetrec.reader.formats import parquet
from facetrec.reader.parsing.converter import read_file
from facetrec.schema.columns import EVENTS, ITEMS, REVIEWS
from tests.support.table_files import (
    encode_csv,
    encode_jsonl,
    encode_parquet,
    encode_workbook,
    encode_zip,
    save_workbook,
)

TIMESTAMP = 1_700_000_000
EVENT_COLUMNS = ("user", "item", "behavior", "timestamp")

ENCODERS = {
    "csv": encode_csv,
    "tsv": partial(encode_csv, delimiter="\t"),
    "jsonl": encode_jsonl,
    "json_array": lambda records: json.dumps(records, indent=1).encode(),
    "parquet": partial(encode_parquet, row_group_size=2),
    "xlsx": lambda records: encode_workbook(log=[list(records[0]), *(list(record.values()) for record in records)]),
}
COMPRESSORS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": partial(lzma.compress, preset=0),
    "zstd": partial(pa.compress, codec="zstd", asbytes=True),
    "zip": lambda content: encode_zip({"export/log": content, "__MACOSX/._log": b"\0", "export/.DS_Store": b"\0"}),
}


# Each layout function returns the records of each file by its path, and the source options that read them.


def make_flat_layout(records, format_name):
    return {"log": records}, {}


def make_recbole_layout(records, format_name):
    return {"log": [{f"{name}:token": value for name, value in record.items()} for record in records]}, {}


def make_partitioned_layout(records, format_name):
    records_by_path = {}
    for record in records:
        path = f"date=2001-01-01/event_type={quote(record['behavior'])}/part-0"
        records_by_path.setdefault(path, []).append({name: record[name] for name in record if name != "behavior"})
    return records_by_path, {}


def make_nested_layout(records, format_name):
    user_records = []
    for user, events in groupby(records, lambda record: record["user"]):
        elements = [{name: event[name] for name in EVENT_COLUMNS[1:]} for event in events]
        is_text_format = format_name in ("csv", "tsv", "xlsx")
        user_records.append({"user": user, "events": json.dumps(elements) if is_text_format else elements})
    return {"log": user_records}, {"each": "events"}


ID_CHARACTERS = st.characters(exclude_categories=["Cc", "Cs", "Cn"], exclude_characters="\ufeff")
IDS = st.text(ID_CHARACTERS, max_size=6).filter(str.strip)
EVENT_TUPLES = st.tuples(IDS, IDS, st.sampled_from(["add to cart", "buy"]), st.integers(TIMESTAMP // 2, TIMESTAMP))


@pytest.mark.parametrize(
    "make_layout", [make_flat_layout, make_recbole_layout, make_partitioned_layout, make_nested_layout]
)
@pytest.mark.parametrize("format_name", ENCODERS)
@settings(max_examples=3)
@given(st.lists(EVENT_TUPLES, min_size=1, max_size=6))
@example([(user, item, "buy", TIMESTAMP) for user in ("007", "NA") for item in ("1e5", " 7", 'a,"b', "=1", "商品")])
def test_events_round_trip_in_every_format_and_compression(tmp_path_factory, format_name, make_layout, events):
    records = [dict(zip(EVENT_COLUMNS, event, strict=True)) for event in events]
    records_by_path, options = make_layout(records, format_name)
    content_by_path = {path: ENCODERS[format_name](file_records) for path, file_records in records_by_path.items()}
    root = tmp_path_factory.mktemp("formats")
    for compression, compress in ({"uncompressed": bytes} | COMPRESSORS).items():
        directory = root / compression
        for path, content in content_by_path.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_bytes(compress(content))
        source = Source(path=str(directory), **options)
        batches = [batch for file in list_files(source) for batch in read_file(file, source, EVENTS)]
        rows = [tuple(row.values()) for batch in batches for row in batch.rows.select(EVENT_COLUMNS).to_pylist()]
        assert sorted(rows) == sorted(events), compression
        assert not any(len(batch.rejects) for batch in batches), compression


FIELD_CHARACTERS = st.characters(exclude_categories=["Cc", "Cs", "Cn"]) | st.sampled_from('",\t\n\\')
SPECIAL_FIELDS = st.sampled_from(["", "NA", "-1", "buy", str(TIMESTAMP), "1.2E+12", "refunded"])
FIELDS = st.text(FIELD_CHARACTERS, max_size=8) | SPECIAL_FIELDS


@pytest.mark.parametrize("format_name", ENCODERS)
@settings(max_examples=20)
@given(st.lists(st.tuples(*[FIELDS] * 7), min_size=1, max_size=8))
def test_every_row_is_returned_or_rejected_for_any_text(read_content, format_name, input_rows):
    names = (*EVENT_COLUMNS, "order", "quantity", "status")
    records = [{"row": f"r{index}"} | dict(zip(names, row, strict=True)) for index, row in enumerate(input_rows)]
    rows, rejects = read_content(ENCODERS[format_name](records), time_format="seconds")
    assert len(rows) + len(rejects) == len(records)


def test_workbook_with_title_hidden_sheet_and_number_formats(read_content):
    date = datetime(2023, 11, 14)
    time_of_day = time(22, 13, 20)
    sheet_rows = [
        ["Sales"],
        [],
        [None, "user", "item", "event", "date", "time"],
        [None, 17850.0, 4006381333931, "buy", date, time_of_day, "note"],
        [],
        [None, "u", 12345678901234567890, "buy", date, time_of_day],
        [None, "u", 42, "buy", date, time_of_day],
    ]
    workbook = openpyxl.load_workbook(io.BytesIO(encode_workbook(log=sheet_rows, lookup=[["x"], [1]])))
    workbook["lookup"].sheet_state = "hidden"
    workbook["log"]["C7"].number_format = "00000"
    rows, rejects = read_content(save_workbook(workbook), columns={"timestamp": ["date", "time"]})
    assert rows == [("17850", "4006381333931", "buy", TIMESTAMP, ""), ("u", "00042", "buy", TIMESTAMP, "")]
    assert rejects == [(6, "rounded by a spreadsheet")]


def test_all_sheets_or_members_are_read_unless_parts_selects_some(read_content):
    event_time = datetime.fromtimestamp(TIMESTAMP, UTC).replace(tzinfo=None)
    tables = {
        "y1": [EVENT_COLUMNS, ["u", "a", "buy", event_time]],
        "y2": [EVENT_COLUMNS, ["u", "b", "buy", event_time]],
        "notes": [["x"]],
    }
    members = {name: "\n".join(",".join(map(str, row)) for row in rows) for name, rows in tables.items()}
    for content in (encode_workbook(**tables), encode_zip(members)):
        with pytest.raises(InputError, match=r"\(notes\): it has no column.*`parts`") as raised:
            read_content(content)
        assert raised.value.config_keys == ("columns", "header", "parts")
        with pytest.raises(InputError, match=r"`parts` matches none of .*'y1'") as raised:
            read_content(content, parts=["y3"])
        assert raised.value.config_keys == ("parts",)
        expected_rows = [("u", "a", "buy", TIMESTAMP, ""), ("u", "b", "buy", TIMESTAMP, "")]
        assert read_content(content, parts=["y*"]) == (expected_rows, [])


def test_display_name_replaces_the_path_in_errors_and_rejects(tmp_path):
    file = UPath(tmp_path / "reviews.csv")
    file.write_text("user,item,rating\nu,a,\n")
    source = Source(path=str(file))
    (batch,) = read_file(file, source, REVIEWS, display_name="the DataFrame")
    assert batch.rejects["source"].to_pylist() == ["the DataFrame"]
    with pytest.raises(InputError, match=r"^Can't read the DataFrame: it has no column for timestamp"):
        list(read_file(file, source, EVENTS, display_name="the DataFrame"))


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("format_name", ["csv", "xlsx"])
def test_truncated_compressed_file_raises(read_content, format_name, compression):
    records = [dict(zip(EVENT_COLUMNS, (index, index, "buy", TIMESTAMP), strict=True)) for index in range(50)]
    content = COMPRESSORS[compression](ENCODERS[format_name](records))
    with pytest.raises(InputError, match="Can't read"):
        read_content(content[:-30])


@pytest.mark.parametrize("format_name", ENCODERS)
def test_empty_rows_are_ignored_and_rows_without_an_id_are_rejected(read_content, monkeypatch, format_name):
    monkeypatch.setattr(parquet, "MAX_BLOCK_ROWS", 3)
    input_rows = [("", "", ""), ("a", "Mug", ""), (None, None, None), ("b", "Cap", ""), ("", "", "x")]
    records = [dict(zip(("item", "title", "other"), row, strict=True)) for row in input_rows]
    rows, rejects = read_content(ENCODERS[format_name](records), ITEMS)
    assert [row[:2] for row in rows] == [("a", "Mug"), ("b", "Cap")]
    assert [reason for _, reason in rejects] == ["no item"]


@pytest.mark.parametrize("format_name", ["jsonl", "parquet"])
def test_exploded_lists_may_be_empty_for_whole_blocks(read_content, monkeypatch, format_name):
    monkeypatch.setattr(limits, "MAX_LINE_CHARS", 200)
    monkeypatch.setattr(parquet, "MAX_BLOCK_ROWS", 3)
    view = {"event_name": "page_view", "event_timestamp": TIMESTAMP * 10**6, "user_pseudo_id": "1.2", "items": []}
    purchase = view | {"event_name": "purchase", "items": [{"item_id": "a", "item_category": "(not set)"}]}
    rows, rejects = read_content(ENCODERS[format_name]([*[view] * 7, purchase, *[view] * 7]))
    assert rows == [("1.2", "a", "purchase", TIMESTAMP, "")]
    assert [reason for _, reason in rejects] == ["not about an item"] * 14
