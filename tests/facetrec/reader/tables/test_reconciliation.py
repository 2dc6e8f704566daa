"""Counting an event once across the export and the shop API, and applying returns."""

import json
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from facetrec import Config
from facetrec.reader.tables.reconciliation import MATCH_WINDOW_SECONDS, LoggedEvent, reconcile_events
from facetrec.schema import columns as c
from facetrec.serving.batch.history_export import export_histories
from facetrec.serving.batch.inputs import read_user_rows
from facetrec.serving.client.dataframes import read_events
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import EventLog

START = 1_700_000_000


def make_purchase(timestamp, **fields):
    return LoggedEvent(timestamp, "a", "buy")._replace(**fields)


def make_return(timestamp, quantity=-1, **fields):
    return make_purchase(timestamp, quantity=quantity, reversal=c.RETURN, **fields)


def make_cancellation(timestamp, **fields):
    return make_purchase(timestamp, reversal=c.CANCELLATION, **fields)


@pytest.mark.parametrize(
    ("exported", "posted", "expected_timestamps"),
    [
        ([make_purchase(1)], [make_purchase(0)], [0]),
        ([make_purchase(MATCH_WINDOW_SECONDS + 1)], [make_purchase(0)], [0, MATCH_WINDOW_SECONDS + 1]),
        ([make_purchase(9000, order="o")], [make_purchase(0, order="o")], [0]),
        ([make_purchase(9000, event_id="e")], [make_purchase(0, event_id="e")], [0]),
        ([make_purchase(1, order="p")], [make_purchase(0, order="o")], [0, 1]),
        ([make_purchase(1, event_id="f")], [make_purchase(0, event_id="e")], [0, 1]),
        ([make_purchase(1, item="b"), make_purchase(2, behavior="view")], [make_purchase(0)], [0, 1, 2]),
        ([make_purchase(0), make_purchase(100)], [make_purchase(101)], [0, 101]),
        ([make_purchase(200), make_purchase(500)], [make_purchase(0), make_purchase(300)], [0, 300]),
        ([make_purchase(0), make_purchase(1)], [], [0, 1]),
        ([], [make_purchase(0), make_purchase(1)], [0, 1]),
        ([], [make_purchase(0, order="o"), make_purchase(60, order="o")], [0]),
        ([], [make_purchase(0, order="o", event_id="e"), make_purchase(1, order="o", event_id="f")], [0, 1]),
    ],
)
def test_events_match_by_event_id_then_order_then_time(exported, posted, expected_timestamps):
    assert [event.timestamp for event in reconcile_events(exported, posted)] == expected_timestamps


@pytest.mark.parametrize(
    ("exported", "posted", "expected_purchases"),
    [
        ([make_purchase(0), make_return(0)], [], []),
        ([make_purchase(0, quantity=3), make_return(5)], [], [(0, 2)]),
        ([make_purchase(0), make_purchase(1), make_purchase(9), make_return(5)], [], [(0, 0), (9, 0)]),
        ([make_purchase(0, quantity=2), make_purchase(1, quantity=2), make_return(5, -3)], [], [(0, 1)]),
        ([make_purchase(0, order="o"), make_purchase(1, order="p"), make_return(5, order="o")], [], [(1, 0)]),
        ([make_purchase(0)], [make_return(5)], []),
        ([make_purchase(1), make_return(9000)], [make_purchase(0)], []),
        ([make_purchase(0, quantity=2), make_return(901, order="credit")], [make_return(900, order="o")], [(0, 1)]),
        ([make_purchase(0, order="o"), make_cancellation(0, order="o")], [], []),
        ([make_purchase(0, order="o"), make_cancellation(0, order="p")], [], [(0, 0)]),
        ([make_purchase(0), make_cancellation(901)], [make_purchase(900)], [(0, 0)]),
        ([make_purchase(0), make_purchase(5, behavior="refund")], [], []),
    ],
)
def test_return_is_subtracted_from_its_purchase(exported, posted, expected_purchases):
    events = reconcile_events(exported, posted)
    assert [(event.timestamp, event.quantity) for event in events if event.behavior == "buy"] == expected_purchases


@settings(derandomize=True, max_examples=50)
@given(st.sets(st.tuples(st.integers(0, 2000), st.sampled_from("ab"))), st.integers(-5, 5), st.randoms())
def test_posting_any_subset_of_the_export_adds_no_event(timestamps_and_items, clock_offset, random):
    exported = [LoggedEvent(timestamp, item, "view") for timestamp, item in timestamps_and_items]
    posted = [event._replace(timestamp=event.timestamp + clock_offset) for event in exported if random.random() < 0.7]
    events = reconcile_events(exported, posted)
    assert Counter(event.item for event in events) == Counter(event.item for event in exported)


def test_beam_and_direct_reads_reconcile_the_export_with_the_event_log(tmp_path):
    (tmp_path / "events.csv").write_text(
        "user,item,behavior,timestamp,order,quantity,status,event_id,category\n"
        f"u,posted too,buy,{START + 1},o1,2,,,Pans\n"
        f"u,same id,view,{START + 9000},,,,e1,\n"
        f"u,returned,buy,{START + 20},o2,1,,,\n"
        f"u,returned,buy,{START + 30},c1,-1,,,\n"
        f"u,return posted,buy,{START + 40},o3,1,,,\n"
        f"u,refunded,buy,{START + 50},o4,1,paid,,\n"
        f"u,refunded,buy,{START + 50},o4,1,refunded,,\n"
        f"u,paid later,buy,{START + 60},o5,1,failed,,\n"
        f"u,paid later,buy,{START + 60},o5,1,paid,,\n"
        "u,paid later,buy,unreadable,o5,-1,,,\n"
        f"v,paid later,buy,{START + 70},c2,-1,,,\n"
    )
    config = Config(root=str(tmp_path / "runs"), events={"path": str(tmp_path / "events.csv"), "target": "buy"})
    posted_events = [
        {"item": "posted too", "behavior": "buy", "timestamp": START},
        {"item": "same id", "behavior": "view", "timestamp": START + 10, "event_id": "e1"},
        {"item": "return posted", "behavior": "buy", "timestamp": START + 80, "quantity": -1},
    ]
    segments_directory = EventLog(RootLayout(config.root)).segments_directory
    segments_directory.mkdir(parents=True)
    (segments_directory / "1.jsonl").write_text("\n".join(json.dumps({"user": "u"} | event) for event in posted_events))

    rows, _ = read_user_rows(config, "maint", "u")
    assert [tuple(row.values()) for row in rows.to_pylist()] == [
        ("u", "posted too", "buy", START, "Pans", "o1", 2),
        ("u", "same id", "view", START + 10, "", "", 0),
        ("u", "paid later", "buy", START + 60, "", "o5", 1),
    ]
    output_file = tmp_path / "histories.jsonl"
    export_histories(config, str(output_file), 10)
    assert json.loads(output_file.read_text())["items"] == rows[c.ITEM].to_pylist()


def test_return_in_a_dataframe_cancels_its_purchase():
    columns = {"user": "u", "item": ["a", "b", "a"], "behavior": "buy", "timestamp": START, "quantity": [1, 1, -1]}
    assert read_events(pd.DataFrame(columns), None)[c.ITEM].to_pylist() == ["b"]
