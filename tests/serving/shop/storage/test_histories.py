"""Ingestion, histories and erasure through the API, with each history store."""

import itertools
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import redis
import urllib3

from facetrec.serving.shop.storage.erasure import erase_users
from facetrec.serving.shop.storage.impression_log import ImpressionLog
from facetrec.store.state.event_log import rotate_events
from tests.support.servers import wait_until
from tests.support.shop_site import EVENTS_CSV, find_occurrences, read_training_events, run_shop_command

with_each_store = pytest.mark.parametrize("site", ["sqlite", "redis"], indirect=True)


@with_each_store
def test_event_changes_the_next_recommendations_and_is_deduplicated(site):
    with site.load_export().run_api() as api:
        response = api.get("/users/ann-7f3a/recommendations?k=2")
        assert (response["model"], response["version"], response["fallback"]) == ("maint", 1, False)
        assert response["items"][1] == {
            "item": "i6",
            "title": "Title i6",
            "score": 0.5,
            "reason": "because you viewed Title i4",
        }
        assert api.get_items("/users/a%2Fb%20%C3%A9/recommendations?k=1") == ["i10"]
        assert api.get("/users/new/recommendations")["items"][0]["reason"] == "trending"

        purchase_fields = {"id": "e1", "order": 77, "quantity": 2, "price": 9.5}
        assert api.post_event("ann-7f3a", "i20", " Purchase", **purchase_fields)["stored"] == 1
        assert api.get_items("/users/ann-7f3a/recommendations?k=1") == ["i21"]
        assert api.post_event("ann-7f3a", "i20", "buy", timestamp=1710000000, **purchase_fields)["duplicates"] == 1
        # Each of these is the second of an event that the export already has.
        for timestamp in (1700000060, 1700000060_500, "2023-11-14T23:14:20+01:00"):
            api.post_event("ann-7f3a", "i4", timestamp=timestamp)
        assert api.get_history("ann-7f3a") == ["i1", "i4", "i20"]

        assert api.post_event("ann-7f3a", "i25", "share")["unknown_behaviors"] == ["share"]
        assert api.get_items("/users/ann-7f3a/recommendations?k=1") == ["i21"]
        assert api.get("/shop")["users"] == ["a/b é", "ann-7f3a", "bob-91c2"]
    rows = [(row["item"], row["behavior"], row["order"], row["quantity"]) for row in read_training_events(site.layout)]
    assert rows == [("i20", "buy", "77", 2), ("i4", "view", "", 0), ("i25", "share", "", 0)]


@with_each_store
def test_login_assigns_a_session_to_its_user(site):
    with site.load_export().run_api() as api:
        api.post_event(None, "i11", session="s1", timestamp=1700000100)
        assert api.get_items("/sessions/s1/recommendations?k=1") == ["i12"]
        rotate_events(site.layout)
        api.call("PUT", "/sessions/s1", {"user": "bob-91c2"})
        api.post_event(None, "i12", session="s1", timestamp=1700000200)
        assert api.get_history("bob-91c2") == api.get_session_history("s1") == ["i8", "i11", "i12"]

        api.post_event("cy", "i13", session="s1", timestamp=1700000300)  # a second user logs in to the same session
        api.post_event(None, "i14", session="s1", timestamp=1700000400)
        assert api.get_history("cy") == ["i13", "i14"]
        assert api.get_history("bob-91c2") == ["i8", "i11", "i12"]

        api.call("PUT", "/sessions/ann-7f3a", {"user": "cy"})  # a session id that equals a user id
        assert api.get_history("cy") == ["i13", "i14"]
        assert api.get_history("ann-7f3a") == ["i1", "i4"]
    users_by_item = {row["item"]: row["user"] for row in read_training_events(site.layout)}
    assert users_by_item == {"i11": "bob-91c2", "i12": "bob-91c2", "i13": "cy", "i14": "cy"}


@with_each_store
def test_truncated_history_retains_older_purchases(site):
    site.write_config(history_length=2)
    with site.load_export().run_api() as api:
        for item in ("i10", "i11", "i12"):
            api.post_event("ann-7f3a", item)
        assert api.get_history("ann-7f3a") == ["i1", "i11", "i12"]


@with_each_store
def test_lost_history_store_is_rebuilt_and_a_new_export_replaces_the_old(site):
    with site.load_export().run_api() as api:
        api.post_event(None, "i11", session="s1", timestamp=1700000100)
        rotate_events(site.layout)
        api.post_event("bob-91c2", "i12", session="s1")
    if site.redis_url:
        redis.from_url(site.redis_url).flushall()
    for file in site.layout.local_directory.glob("shop/histories*"):
        file.unlink()
    site.load_export()
    site.replace_file("events.csv", EVENTS_CSV.replace("i8", "i7"))
    with site.load_export().run_api() as api:
        assert api.get_session_history("s1") == ["i7", "i11", "i12"]
        assert api.post_event("bob-91c2", "i11", timestamp=1700000100)["stored"] == 1
        assert api.get_history("bob-91c2") == ["i7", "i11", "i12"]


def test_changed_export_is_loaded_in_the_background(site):
    with site.skip_export().run_api() as api:
        site.replace_file("events.csv", EVENTS_CSV.replace("i8", "i7"))
        wait_until(lambda: api.get_history("bob-91c2") == ["i7"])


@with_each_store
def test_erasure_removes_every_occurrence_and_blocks_later_writes(site):
    user = "ann-7f3a"
    session = "cookie-55e1"
    other_users = ["bob-91c2", *(f"user-{index}" for index in range(8))]
    # With this poll interval, the API learns of the erasure only through the signal file.
    with site.load_export().run_api(poll_interval_seconds=600) as api:
        api.post_event(None, "i11", session=session)
        api.get(f"/sessions/{session}/recommendations")
        events = [
            {"user": event_user, "item": "i2", "behavior": "view", "timestamp": 1700001000 + offset}
            for offset in range(100)
            for event_user in (user, *other_users)
        ]
        api.call("POST", "/events", events)
        rotate_events(site.layout)
        api.post_event(user, "i12", session=session)
        api.get(f"/users/{user}/recommendations")
        api.get("/users/bob-91c2/recommendations")
        wait_until(lambda: len(list(ImpressionLog(site.layout))) == 3)
        assert len(find_occurrences(site, user)) >= 5
        assert len(find_occurrences(site, session)) >= 5

        site.replace_file("erase.csv", f"user\n{user}\n")
        erase_users(site.config, [user])
        assert find_occurrences(site, user) == find_occurrences(site, session) == []

        api.get(f"/trending?user={user}")
        assert api.post_event(user, "i12", session=session)["erased"] == 1
        assert api.get_items(f"/users/{user}/recommendations?k=1") == ["i0"]
        assert api.get_session_history(session) == []
        assert len(api.get_history("bob-91c2")) == 101
    site.load_export()
    assert find_occurrences(site, user) == find_occurrences(site, session) == []
    assert [impression.user for impression in ImpressionLog(site.layout)] == ["bob-91c2"]
    assert Counter(row["user"] for row in read_training_events(site.layout)) == dict.fromkeys(other_users, 100)


@with_each_store
def test_sigkill_under_load_keeps_each_acknowledged_event_exactly_once(site):
    site.skip_export()
    users = [f"u{index}" for index in range(8)]
    sent_events = []
    acknowledged_events = []
    stop_rotating = threading.Event()

    def post_until_failure(api, user):
        with suppress(urllib3.exceptions.HTTPError):
            for index in itertools.count():
                event = {"user": user, "item": f"{user}-{index}", "behavior": "view", "id": str(index)}
                sent_events.append(event)
                api.call("POST", "/events", [event])
                acknowledged_events.append(event)

    def rotate_until_stopped():
        while not stop_rotating.wait(0.05):
            rotate_events(site.layout)

    with (
        run_shop_command(site.config_file, f"--model-url={site.model_server.url}") as (api, process),
        ThreadPoolExecutor(len(users) + 1) as executor,
    ):
        futures = [executor.submit(rotate_until_stopped)]
        futures += [executor.submit(post_until_failure, api, user) for user in users]
        try:
            wait_until(lambda: len(acknowledged_events) > 300)
        finally:
            os.kill(process.pid, signal.SIGKILL)
            stop_rotating.set()
    for future in futures:
        future.result()

    with site.run_api() as api:
        item_counts = Counter(item for user in users for item in api.get_history(user))
        assert {item_counts[event["item"]] for event in acknowledged_events} == {1}
        assert api.call("POST", "/events", sent_events)["duplicates"] >= len(acknowledged_events)
    training_items = sorted(row["item"] for row in read_training_events(site.layout))
    assert training_items == sorted(event["item"] for event in sent_events)


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_redis_failure_serves_the_fallback_and_acknowledges_no_event(site):
    admin_client = redis.from_url(site.redis_url)
    event = {"user": "u", "item": "i3", "behavior": "view", "id": "1"}
    with site.skip_export().run_api() as api:
        admin_client.execute_command("ACL", "SETUSER", "default", "-zadd", "-zrange")
        try:
            assert api.get("/users/u/recommendations")["fallback"]
            assert api.send("POST", "/events", [event]).status == 503
        finally:
            admin_client.execute_command("ACL", "SETUSER", "default", "+@all")
        api.call("POST", "/events", [event])
        assert api.get_history("u") == ["i3"]
    assert len(read_training_events(site.layout)) == 1
