"""Responses while the model server is down, or while one of its replicas loads a version."""

import threading
from itertools import cycle

import pytest

from tests.support.fake_model_server import FakeModelServer
from tests.support.shop_site import ShopSite, get_item_ids


class LoadBalancedServer(FakeModelServer):
    """Assigns connections to `replicas` in turn, as a Kubernetes Service does. Each is a dict of versions by label."""

    def __init__(self, replicas):
        self.replicas = replicas
        self._replica_indices = cycle(range(len(replicas)))
        self._connection_state = threading.local()  # each connection has its own thread
        super().__init__()

    def finish_request(self, *arguments):
        self._connection_state.replica_index = next(self._replica_indices)
        super().finish_request(*arguments)

    @property
    def versions_by_label(self):
        return self.replicas[self._connection_state.replica_index]

    @versions_by_label.setter
    def versions_by_label(self, _):
        """Ignore the base class's default."""


def test_fallback_obeys_exclude(site):
    site.replace_file("items.csv", "item,title,group\ni0,A,lamp\ni1,B,\ni2,C,lamp\ni3,D,\ni4,E,\n")
    site.write_config(history_length=1)
    with site.skip_export().run_api(poll_interval_seconds=600) as api:
        api.post_event("u", "i0", "buy", timestamp=1700000000)
        api.post_event("u", "i1", timestamp=1700000100)
        api.post_event("u", "i4", timestamp=1700000200)
        site.model_server.is_down = True
        expected_by_query = {
            "exclude=none": ["i0", "i1"],
            "exclude=bought": ["i1", "i2"],
            "exclude=seen": ["i2", "i3"],
            "exclude=auto": ["i1", "i3"],  # i2 is a variant of the purchase
            "blocked=i1": ["i3", "i4"],
        }
        for query, expected_items in expected_by_query.items():
            response = api.get(f"/users/u/recommendations?k=2&{query}")
            assert (response["fallback"], get_item_ids(response)) == (True, expected_items), query
        assert api.get_items("/trending?k=2&user=u") == ["i0", "i1"]


def test_trending_variant_obeys_exclude(site):
    site.write_config(variants={"control": {"trending": True}})
    with site.skip_export().run_api() as api:
        api.post_event("u", "i0", "buy")
        api.post_event("u", "i1")
        assert api.get_items("/users/u/recommendations?k=1&exclude=seen") == ["i2"]
        assert api.get_items("/users/u/recommendations?k=1&exclude=bought") == ["i1"]
        assert api.get_items("/users/u/recommendations?k=1") == ["i0"]


@pytest.mark.parametrize("variant", [{}, {"label": "canary"}, {"version": 2}])
def test_replica_without_the_version_causes_no_fallback_and_no_error(tmp_path, variant):
    with LoadBalancedServer([{"canary": 1}, {"stable": 1, "canary": 2}, {"canary": 1}]) as server:
        site = ShopSite(tmp_path, server)
        site.write_config(variants={"live": variant})
        with site.skip_export().run_api(poll_interval_seconds=600) as api:
            assert api.get("/health")["status"] == "ok"
            for _ in range(3):  # the connections that succeeded now reach a replica that is behind
                response = api.get("/items/i3/similar?k=1&categories=Odd")
                assert (response["fallback"], get_item_ids(response)) == (False, ["i5"])
                assert response["version"] == server.calls[-1].version
                server.replicas = [*server.replicas[1:], server.replicas[0]]
        server.shutdown()


def test_version_that_no_replica_serves_gives_the_fallback_even_with_a_filter(site):
    site.write_config(variants={"live": {"version": 1}})
    with site.skip_export().run_api(poll_interval_seconds=600) as api:
        site.model_server.versions_by_label = {"canary": 2}
        response = api.get("/trending?k=1&categories=Odd")
        assert (response["fallback"], get_item_ids(response)) == (True, ["i1"])
