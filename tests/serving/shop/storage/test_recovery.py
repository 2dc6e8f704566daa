"""A full disk, a history store that has lost its data, and Redis settings that would lose data."""

import resource

import pytest
import redis

from facetrec.errors import InputError
from facetrec.serving.shop import processes
from facetrec.serving.shop.storage.erasure import erase_users
from facetrec.serving.shop.storage.histories import open_history_store
from facetrec.store.state.event_log import EventLog, rotate_events
from tests.support.history_store import FinishedProcess, clear_history_store, snapshot_history_store
from tests.support.servers import wait_until
from tests.support.shop_site import read_training_events

with_each_store = pytest.mark.parametrize("site", ["sqlite", "redis"], indirect=True)
with_redis = pytest.mark.parametrize("site", ["redis"], indirect=True)


@pytest.mark.parametrize("event_count", [60, 1], ids=["in the log", "in the store"])
def test_request_that_fills_the_disk_stores_nothing(site, event_count):
    events = [{"user": "u", "session": "s", "item": f"i{index}", "behavior": "view"} for index in range(event_count)]
    with site.skip_export().run_api(poll_interval_seconds=600) as api:
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, original_limits[1]))
        try:
            response = api.send("POST", "/events", events)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        assert response.status == 503
        health = api.get("/health")
        assert (health["status"], health["faults"]) == ("degraded", ["writes"])
        api.post_event("other", "i1")
        assert api.get("/health")["status"] == "ok"
        assert api.get_history("u") == []
    assert EventLog(site.layout).read_logins() == {}
    assert [row["user"] for row in read_training_events(site.layout)] == ["other"]


@with_each_store
def test_emptied_store_is_rebuilt_before_the_next_write(site, monkeypatch):
    monkeypatch.setattr(processes, "start_process", lambda *_: FinishedProcess())
    with site.skip_export().run_api() as api:
        api.call("PUT", "/sessions/pc", {"user": "ann"})
        api.call("PUT", "/sessions/pc", {"user": "ben"})
        api.post_event("ann", "i1", "buy", id="e1")
        rotate_events(site.layout)
        clear_history_store(site)

        assert api.post_event("ann", "i1", "buy", id="e1")["duplicates"] == 1
        api.post_event(None, "i9", "buy", session="pc")
        assert api.get("/health")["faults"] == ["history store"]
        assert api.get("/users/ann-7f3a/recommendations")["fallback"]
        assert api.send("GET", "/users/ann-7f3a/history").status == 503

        site.load_export()
        wait_until(lambda: api.get("/health")["status"] == "ok")
        assert [api.get_history(user) for user in ("ann", "ben", "ann-7f3a")] == [["i1"], ["i9"], ["i1", "i4"]]


@with_each_store
def test_old_snapshot_gives_an_erased_users_anonymous_events_to_nobody(site):
    with site.skip_export().run_api(poll_interval_seconds=600) as api:
        api.post_event(None, "i1", session="pc")
        restore_snapshot = snapshot_history_store(site)
        api.post_event("ann", "i2", session="pc")
        api.post_event(None, "i5", session="pc", id="e1")
        api.post_event("ben", "i3", session="pc")
        erase_users(site.config, ["ann"])
        restore_snapshot()
        assert api.post_event(None, "i5", session="pc", id="e1")["duplicates"] == 1
        api.post_event(None, "i4", session="pc")
        assert api.get_history("ben") == ["i3", "i4"]


@with_redis
def test_evicting_redis_is_refused(site):
    admin_client = redis.from_url(site.redis_url)
    admin_client.config_set("maxmemory-policy", "allkeys-lru")
    try:
        with pytest.raises(InputError, match="maxmemory-policy allkeys-lru"), site.run_api():
            pass
    finally:
        admin_client.config_set("maxmemory-policy", "noeviction")


@with_redis
def test_redis_in_cluster_mode_is_refused(site, monkeypatch):
    monkeypatch.setattr(redis.Redis, "info", lambda _: {"cluster_enabled": 1})
    with pytest.raises(InputError, match="cluster mode"):
        open_history_store(site.config).check_settings()


@with_redis
def test_full_redis_serves_histories_and_refuses_events(site):
    admin_client = redis.from_url(site.redis_url)
    admin_client.mset({f"facetrec:shop:1:{site.config.name}:{key}": "earlier format" for key in ("marks", "user:u")})
    with site.skip_export().run_api() as api:
        assert admin_client.keys("facetrec:shop:1:*") == []
        api.post_event("u", "i1")
        admin_client.config_set("maxmemory", 1)
        try:
            assert api.send("POST", "/events", [{"user": "u", "item": "i2", "behavior": "view"}]).status == 503
            assert api.get_history("u") == ["i1"]
        finally:
            admin_client.config_set("maxmemory", 0)
    assert [row["item"] for row in read_training_events(site.layout)] == ["i1"]
