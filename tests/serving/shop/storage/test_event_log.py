"""Rotation of the event log, on records as the API writes them."""

import pytest

from facetrec.errors import InputError
from facetrec.store.io import jsonl
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import EventLog, list_segments, rotate_events
from tests.support.shop_site import read_training_events


@pytest.fixture
def layout(tmp_path):
    return RootLayout(str(tmp_path / "runs"))


def append_events(layout, *events):
    """Append (user, session, item) triples. The item is also the deduplication key."""
    event_log = EventLog(layout)
    common_fields = {"behavior": "view", "timestamp": 1700000000, "received": 1700000000.5}
    records = [
        common_fields | {"user": user, "session": session, "item": item, "key": item} for user, session, item in events
    ]
    with event_log.lock():
        jsonl.append_records(event_log.active_file, records)


def read_user_item_pairs(layout):
    return sorted((row["user"], row["item"]) for row in read_training_events(layout))


def get_modification_times(layout):
    return [(segment, segment.stat().st_mtime_ns) for segment in list_segments(layout)]


def test_rotation_creates_nothing_in_a_root_without_the_api(layout):
    assert read_user_item_pairs(layout) == []
    assert not layout.root.exists()


def test_login_updates_rotated_events_and_repeated_rotation_changes_no_file(layout):
    append_events(layout, ("007", "", "a"), ("", "s", "b"), ("007", "", "a"))
    assert read_user_item_pairs(layout) == [("007", "a"), ("session:s", "b")]
    logins = [{"session": "s", "user": "ann"}, {"session": "s", "user": "bob"}]
    jsonl.append_records(EventLog(layout).logins_file, logins)
    assert read_user_item_pairs(layout) == [("007", "a"), ("ann", "b")]
    modification_times = get_modification_times(layout)
    rotate_events(layout)
    assert get_modification_times(layout) == modification_times


def test_interrupted_append_and_rotation_neither_lose_nor_duplicate_events(layout):
    active_file = EventLog(layout).active_file
    append_events(layout, ("u", "", "a"))
    line = active_file.read_bytes()
    rotate_events(layout)
    active_file.write_bytes(line + line[:20])  # as if it had not been deleted, and a later append had been truncated
    append_events(layout, ("u", "", "b"))
    assert read_user_item_pairs(layout) == [("u", "a"), ("u", "b")]


def test_corrupt_line_is_reported_by_number(layout):
    active_file = EventLog(layout).active_file
    append_events(layout, ("u", "", "a"))
    active_file.write_bytes(active_file.read_bytes() + b"{\n")
    with pytest.raises(InputError, match="Line 2 of"):
        rotate_events(layout)
