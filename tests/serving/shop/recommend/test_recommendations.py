"""The recommendation routes, against the fake model server."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

from facetrec.serving.shop.storage.impression_log import ImpressionLog
from facetrec.store.state.snapshot import CurrentData
from tests.support.fake_model_server import ITEMS
from tests.support.servers import wait_until
from tests.support.shop_site import get_item_ids

RECOMMENDATION_PATHS = ["/users/u/recommendations", "/items/i29/similar", "/items/i2/together", "/trending"]


def rank_items(api, candidates, **fields):
    return get_item_ids(api.call("POST", "/rank", {"candidates": candidates} | fields))


def get_last_model_inputs(site):
    return site.model_server.calls[-1].instances[0]


def list_unavailable_items(site):
    """Return the items that the next run or refresh would mark unavailable."""
    catalogue = CurrentData.load(site.config).items
    return [row["item"] for row in catalogue.to_pylist() if not row["available"]]


def test_every_route_passes_its_inputs_and_filters_to_the_model(site):
    with site.skip_export().run_api() as api:
        assert api.get_items("/items/i3/similar?k=2&blocked=i4") == ["i5", "i6"]
        assert api.get_items("/items/i3/together?k=2&also=i9") == ["i8", "i7"]
        assert get_last_model_inputs(site)["given"] == ["i3", "i9"]
        assert api.get_items("/trending?k=2&categories=Odd") == ["i1", "i3"]
        api.post_event("u", "i6")
        assert rank_items(api, ["i2", "i9", "i7"], user="u") == ["i7", "i9", "i2"]
        assert rank_items(api, ["i2", "i9", "i7"], k=1) == ["i2"]

        filters = {
            "exclude": "seen",
            "brands": ["Elm"],
            "allowed": ["i1"],
            "min_price": 2,
            "max_price": 30,
            "max_per_category": 3,
            "max_per_brand": 4,
        }
        api.get(f"/users/u/recommendations?{urlencode(filters, doseq=True)}")
        assert get_last_model_inputs(site).items() >= filters.items()
        response = api.send("GET", "/trending?categories=Unknown")
        assert (response.status, response.json()) == (400, {"error": "Unknown category."})


def test_stock_override_applies_to_every_route_until_the_catalogue_stock_changes(site):
    with site.skip_export().run_api() as api, site.run_api() as replica:
        assert all("i1" in api.get_items(f"{path}?k=3") for path in RECOMMENDATION_PATHS)
        api.set_availability("i1", False)
        for client in (api, replica):
            rankings = [client.get_items(f"{path}?k=3") for path in RECOMMENDATION_PATHS]
            assert rankings == [["i0", "i2", "i3"], ["i0", "i2", "i3"], ["i0", "i29", "i28"], ["i0", "i2", "i3"]]
            assert rank_items(client, ["i1", "i2"]) == ["i2"]
    site.write_catalogue(i1=11)
    with site.run_api() as api:
        assert api.get_items("/trending?k=2") == ["i0", "i2"]
        assert list_unavailable_items(site) == ["i1"]
        site.replace_file("items.csv", "item,available\n" + "".join(f"{item},5\n" for item in ITEMS))
        wait_until(lambda: api.get_items("/trending?k=2") == ["i0", "i1"])
        site.write_catalogue()  # the expired override must not apply again to the original row
        assert list_unavailable_items(site) == []

        for item in ITEMS[:25]:
            api.set_availability(item, False)
        assert api.get_items("/trending?k=2") == ["i25", "i26"]
        api.set_availability("i3", True)
        assert api.get_items("/trending?k=2") == ["i3", "i25"]


def test_unavailable_or_slow_model_falls_back_to_cached_trending_items(site):
    with site.skip_export().run_api() as api:
        api.post_event("u", "i20")
        api.set_availability("i1", False)
    site.model_server.is_down = True
    site.write_config(timeout=0.2)
    with site.run_api() as api:
        response = api.get("/users/u/recommendations?k=2")
        assert (response["fallback"], response["model"], response["version"]) == (True, "trending", 1)
        assert get_item_ids(response) == ["i0", "i2"]
        assert [entry["reason"] for entry in response["items"]] == ["trending", "trending"]
        assert api.get_items("/items/i3/similar?k=2&categories=odd&blocked=i5&max_price=10") == ["i7", "i9"]
        assert api.get_items("/items/i3/similar?k=1&categories=Shop+%3E+Odd") == ["i5"]
        assert api.get_items("/trending?max_per_category=1") == ["i0", "i3"]
        assert api.get_items("/trending?min_price=11") == []
        assert rank_items(api, ["new", "i9", "i1", "i2"]) == ["i2", "i9", "new"]
        assert api.get("/health") == {
            "status": "degraded",
            "versions": {"live": None},
            "faults": ["model"],
            "model_age_seconds": {"live": None},
            "data_age_seconds": {"live": None},
            "last_run": None,
        }

        site.model_server.is_down = False
        wait_until(lambda: api.get_items("/users/u/recommendations?k=1") == ["i21"])
        wait_until(lambda: api.get("/health")["status"] == "ok")
        site.model_server.unblocked.clear()
        assert api.get("/users/u/recommendations")["fallback"]
        assert 'facetrec_answers_total{fallback="true",kind="trending",variant="live"} 2.0' in api.get_metrics()


def test_concurrent_requests_are_batched_and_an_invalid_one_fails_alone(site):
    invalid_index = 7
    paths = [f"/items/i{index}/similar?k={index + 1}" for index in range(12)]
    paths[invalid_index] += "&categories=Unknown"
    with site.skip_export().run_api() as api, ThreadPoolExecutor(12) as executor:
        site.model_server.unblocked.clear()
        futures = [executor.submit(api.send, "GET", path) for path in paths]
        wait_until(lambda: "facetrec_requests_waiting 12.0" in api.get_metrics())
        site.model_server.unblocked.set()
        for index, future in enumerate(futures):
            response = future.result()
            if index == invalid_index:
                assert response.status == 400
            else:
                assert response.status == 200
                assert get_item_ids(response.json()) == ITEMS[index + 1 : 2 * index + 2]
        assert max(len(call.instances) for call in site.model_server.calls) > 2


def test_request_is_retried_on_a_new_version_before_the_next_poll(site):
    with site.skip_export().run_api(poll_interval_seconds=600) as api:
        site.model_server.versions_by_label = {"canary": 2}
        response = api.get("/trending")
        assert (response["version"], response["fallback"]) == (2, False)


def test_variant_assignment_is_stable_and_every_response_is_logged(site):
    site.model_server.versions_by_label = {"stable": 1, "canary": 2}
    site.write_config(variants={"old": {"label": "stable"}, "new": {"share": 2}, "control": {"trending": True}})
    users = [f"u{index}" for index in range(120)]
    with site.skip_export().run_api() as api:
        responses = [api.get(f"/items/i3/similar?k=1&user={user}&placement=pdp") for user in users]
        assert api.get("/trending")["variant"] == "new"

    assert {
        (response["variant"], response["model"], response["version"], *get_item_ids(response)) for response in responses
    } == {("old", "maint", 1, "i4"), ("new", "maint", 2, "i4"), ("control", "trending", 2, "i0")}
    variants = [response["variant"] for response in responses]
    user_counts = Counter(variants)
    assert 45 <= user_counts["new"] <= 75
    assert 18 <= user_counts["old"] <= 42
    call_counts = Counter(call.version for call in site.model_server.calls if call.signature == "similar_filtered")
    assert call_counts == {1: user_counts["old"], 2: user_counts["new"]}

    *impressions, _ = ImpressionLog(site.layout)  # the last is the anonymous request's
    for impression, user, response in zip(impressions, users, responses, strict=True):
        assert (impression.response_id, impression.user, impression.placement) == (response["id"], user, "pdp")
        assert (impression.variant, impression.version) == (response["variant"], response["version"])

    with site.run_api() as api:
        assert [api.get(f"/trending?user={user}")["variant"] for user in users[:20]] == variants[:20]
