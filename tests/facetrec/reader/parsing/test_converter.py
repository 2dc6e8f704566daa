import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from facetrec.schema.columns import ITEMS
from tests.support.table_files import encode_csv, encode_jsonl, encode_parquet

TIMESTAMP = 1_700_000_000
ENCODERS = {
    "csv": encode_csv,
    "jsonl": encode_jsonl,
    "parquet": encode_parquet,
    "python_literals": lambda records: "\n".join(map(repr, records)),
    "json_array": json.dumps,
    "indented_json": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
}
ID_CHARACTERS = st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff")
IDS = st.text(ID_CHARACTERS, max_size=8).filter(str.strip)
EVENT_TUPLES = st.tuples(IDS, IDS, st.sampled_from(["view", "buy"]), st.integers(TIMESTAMP // 2, TIMESTAMP))
EDGE_CASE_IDS = ["007", "1e5", "NA", "null", "12345678901234567890", "1.0", "商品", "e\u0301", " 7", "a,b", '"', "=1"]


@pytest.mark.parametrize("format_name", ENCODERS)
@given(st.lists(EVENT_TUPLES, min_size=1, max_size=6))
@example([(edge_case_id, edge_case_id, "buy", TIMESTAMP) for edge_case_id in EDGE_CASE_IDS])
def test_events_round_trip_exactly(read_content, format_name, events):
    records = [dict(zip(("user", "item", "behavior", "timestamp"), event, strict=True)) for event in events]
    assert read_content(ENCODERS[format_name](records)) == ([(*event, "") for event in events], [])


@pytest.mark.parametrize("encode", [encode_jsonl, encode_parquet])
def test_nested_objects_become_dotted_columns(read_content, encode):
    record = {"user": {"id": "u"}, "context": {"thing": {"code": "a"}, "x": 1}, "event": "buy", "time": TIMESTAMP}
    result = read_content(encode([record]), columns={"item": "context.thing.code"})
    assert result == ([("u", "a", "buy", TIMESTAMP, "")], [])


def test_session_substitutes_for_a_missing_user(read_content):
    lines = "".join(f"{ids},a,buy,{TIMESTAMP}\n" for ids in ("u,s1", ",s2", ","))
    rows, rejects = read_content("user,session_id,item,event,time\n" + lines)
    assert [row[0] for row in rows] == ["u", "session:s2"]
    assert rejects == [(4, "no user")]

    rows, _ = read_content(f"session,item,event,time\ns,a,buy,{TIMESTAMP}\n")
    assert rows[0][0] == "s"


@pytest.mark.parametrize(
    ("column", "value", "options", "expected"),
    [
        ("action", " Add To Cart ", {}, "add to cart"),
        ("action", "Order", {"behaviors": {"ORDER": "Buy"}}, "buy"),
        ("rating", "5.0", {}, "5"),
        ("rating", "4.5", {"behaviors": {4.5: "like"}}, "like"),
        ("rating", "3", {"behavior": "buy"}, "buy"),
    ],
)
def test_behaviors_are_normalized_and_renamed(read_content, column, value, options, expected):
    rows, _ = read_content(f"user,item,time,{column}\nu,a,{TIMESTAMP},{value}\n", **options)
    assert rows[0][2] == expected


def test_events_keep_their_order_id_and_quantity(read_content):
    content = f"user,item,event,time,InvoiceNo,Qty\nu,a,buy,{TIMESTAMP},007,12\nu,a,view,{TIMESTAMP},,\n"
    rows, _ = read_content(content, all_columns=True)
    assert [row[-2:] for row in rows] == [("007", 12), ("", 0)]


@pytest.mark.parametrize("category", ["Home|Lamps", " Home | Lamps |", "Home > Lamps", "['Home', 'Lamps']"])
def test_category_paths_are_normalized(read_content, category):
    rows, _ = read_content(encode_csv([{"item": "a", "category": category}]), ITEMS)
    assert rows[0][3] == "Home|Lamps"
