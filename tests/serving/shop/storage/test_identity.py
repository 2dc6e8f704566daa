"""Which user an event belongs to, and the order and extent of a history, through the API."""

import time

import pytest

from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.serving.batch.history_export import export_histories
from facetrec.serving.batch.inputs import read_user_rows
from facetrec.serving.shop.storage.erasure import erase_users
from facetrec.store.io import jsonl
from facetrec.store.state.event_log import EventLog, compute_key, rotate_events
from facetrec.store.state.sessions import Login, find_owner
from tests.support.shop_site import EVENTS_CSV

with_each_store = pytest.mark.parametrize("site", ["sqlite", "redis"], indirect=True)


def read_training_history(site, user, column="item"):
    """Rotate the event log, and return a column of the rows that the reader gives `user`."""
    rotate_events(site.layout)
    rows, _ = read_user_rows(site.config, "maint", user)
    return rows[column].to_pylist()


def get_last_instance(site):
    return site.model_server.calls[-1].instances[0]


@pytest.mark.parametrize(("day", "expected_owner"), [(0, "ann"), (15, "ann"), (25, "bob"), (150, "cy"), (300, None)])
def test_anonymous_event_belongs_to_the_active_login_or_else_the_next(day, expected_owner):
    logins = [
        Login(10 * SECONDS_PER_DAY, "ann"),
        Login(20 * SECONDS_PER_DAY, "bob"),
        Login(200 * SECONDS_PER_DAY, "cy"),
    ]
    assert find_owner(logins, day * SECONDS_PER_DAY) == expected_owner


def test_session_and_user_with_one_id_have_separate_histories(site):
    with site.skip_export().run_api() as api:
        api.post_event("7", "i1", timestamp=1700000000)
        assert api.post_event(None, "i1", session="7", timestamp=1700000000)["stored"] == 1
        api.post_event(None, "i2", session="7")
        assert api.get_history("7") == ["i1"]
        assert api.get_session_history("7") == ["i1", "i2"]
        api.call("POST", "/rank", {"session": "7", "candidates": ["i3"]})
        assert get_last_instance(site)["items"] == ["i1", "i2"]
        assert api.send("GET", "/users/session:7/history").status == 422
        assert api.send("PUT", "/sessions/s", {"user": "session:7"}).status == 422
    assert read_training_history(site, "7") == ["i1"]
    assert read_training_history(site, "session:7") == ["i1", "i2"]


def test_retry_does_not_repeat_its_login(site):
    with site.skip_export().run_api() as api:
        api.post_event("ada", "i2", session="kiosk", id="e1")
        api.call("PUT", "/sessions/kiosk", {"user": "ben"})
        assert api.post_event("ada", "i2", session="kiosk", id="e1")["duplicates"] == 1
        api.post_event(None, "i9", "buy", session="kiosk")
        assert api.get_history("ben") == api.get_session_history("kiosk") == ["i9"]


@with_each_store
def test_login_takes_the_exported_rows_of_its_own_time(site):
    header = "user,session,item,behavior,timestamp\nann,,i1,buy,1700000000\n,ann,i2,view,1700000001\n"
    site.replace_file("events.csv", header)
    with site.load_export().run_api(poll_interval_seconds=600) as api:
        assert api.get_session_history("ann") == ["i2"]
        api.call("PUT", "/sessions/ann", {"user": "bob"})
        assert api.get_history("bob") == api.get_session_history("ann") == ["i2"]
        api.call("PUT", "/sessions/ann", {"user": "cy"})
        site.replace_file("events.csv", f"{header},ann,i3,view,{int(time.time())}\n")
        site.load_export()
        for user, expected_items in {"ann": ["i1"], "bob": ["i2"], "cy": ["i3"]}.items():
            assert api.get_history(user) == read_training_history(site, user) == expected_items


def test_beam_reader_gives_exported_sessions_to_their_users(site):
    site.replace_file("events.csv", "user,item,behavior,timestamp\nsession:s,i1,view,1700000000\n")
    with site.skip_export().run_api() as api:
        api.post_event("bob", "i2", session="s")
    rotate_events(site.layout)
    output_file = site.directory / "histories.jsonl"
    export_histories(site.config, str(output_file), 10)
    assert [(record["user"], record["items"]) for record in jsonl.read_records(output_file)] == [("bob", ["i1", "i2"])]


def test_export_without_users_has_the_sessions_of_the_api(site):
    site.replace_file("events.csv", "session,item,behavior,timestamp\ns,i1,view,1700000000\n")
    with site.load_export().run_api() as api:
        api.post_event(None, "i2", session="s")
        assert api.get_session_history("s") == read_training_history(site, "s") == ["i1", "i2"]
        api.call("PUT", "/sessions/s", {"user": "bob"})
        assert api.get_history("bob") == read_training_history(site, "bob") == ["i1", "i2"]


def test_erasure_gives_a_shared_session_to_no_other_user(site):
    site.replace_file("events.csv", EVENTS_CSV + "session:s2,i5,view,1700000000\n")
    with site.skip_export().run_api() as api:
        api.post_event(None, "i0", session="s1")
        api.post_event("alice", "i1", session="s1")
        api.post_event("bob", "i2", session="s1")
        api.call("PUT", "/sessions/s2", {"user": "bob"})
        api.post_event("cy", "i3", session="s2")
    site.replace_file("erase.csv", "user\nbob\n")
    erase_users(site.config, ["bob"])
    with site.load_export().run_api() as api:
        assert api.get_session_history("s1") == []
        api.post_event(None, "i4", session="s1")
        assert api.get_history("alice") == read_training_history(site, "alice") == ["i0", "i1"]
        assert api.get_session_history("s2") == read_training_history(site, "cy") == ["i3"]


def test_ties_are_broken_by_milliseconds_and_then_by_request_order(site):
    start = 1700000000
    events = [("i1", "view", 200), ("i1", "cart", 200), ("i1", "buy", 200), ("i2", "buy", 200), ("i3", "view", 100)]
    body = [
        {"user": "kim", "item": item, "behavior": behavior, "timestamp": 1000 * start + milliseconds}
        for item, behavior, milliseconds in events
    ]
    with site.skip_export().run_api() as api:
        api.call("POST", "/events", body)
        api.get("/users/kim/recommendations")
    instance = get_last_instance(site)
    expected_timestamps = [start, start + 1, start + 2, start + 3, start + 3]
    assert instance["timestamps"] == read_training_history(site, "kim", "timestamp") == expected_timestamps
    assert instance["items"] == read_training_history(site, "kim") == ["i3", "i1", "i1", "i1", "i2"]
    assert instance["behaviors"] == ["view", "view", "cart", "buy", "buy"]


@with_each_store
def test_exclusions_cover_the_whole_history(site):
    site.write_config(history_length=1)
    with site.load_export().run_api() as api:
        api.post_event("bob-91c2", "i2", "buy", timestamp=1700000001)
        api.post_event("bob-91c2", "i3", timestamp=1700000002)
        for start in range(1700001000, 1700008000, 1000):
            views = [
                {"user": "bob-91c2", "item": "i0", "behavior": "view", "timestamp": start + n} for n in range(1000)
            ]
            api.call("POST", "/events", views)
        for _ in range(2):  # the first read compacts the history
            items = api.get_items("/users/bob-91c2/recommendations?k=30&exclude=seen")
            assert {"i0", "i2", "i3", "i8"}.isdisjoint(items)
            assert get_last_instance(site)["items"] == ["i2", "i0"]
        assert "i3" in api.get_items("/users/bob-91c2/recommendations?k=30&exclude=bought")


def test_exclude_seen_covers_exported_events_before_the_history_length(site):
    site.write_config(history_length=1)
    site.replace_file("events.csv", EVENTS_CSV + "bob-91c2,i20,view,1700000001\n")
    with site.load_export().run_api() as api:
        assert api.get_items("/users/bob-91c2/recommendations?allowed=i8&exclude=seen") == []
        assert api.get_items("/users/bob-91c2/recommendations?allowed=i8&exclude=none") == ["i8"]


def test_events_and_logins_of_an_earlier_release_still_count(site):
    event_log = EventLog(site.layout)
    event = {"user": "", "session": "s", "item": "i1", "behavior": "view", "timestamp": 1700000000}
    with event_log.lock():
        jsonl.append_records(event_log.logins_file, [{"session": "s", "user": "ann"}, {"session": "s", "user": "bob"}])
        stored_fields = {"received": 1700000000.5, "key": compute_key("s", "i1", "view", "e1")}
        jsonl.append_records(event_log.active_file, [event | stored_fields])
    with site.skip_export().run_api() as api:
        assert api.post_event(None, "i1", session="s", id="e1")["duplicates"] == 1
        api.post_event(None, "i2", session="s")
        for user, expected_items in {"ann": ["i1"], "bob": ["i2"]}.items():
            assert api.get_history(user) == read_training_history(site, user) == expected_items
