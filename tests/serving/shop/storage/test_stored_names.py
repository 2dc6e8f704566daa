"""The names and hashes in the shop's stored state, on which the data of earlier releases depends."""

import re

import pytest
import redis

from facetrec.config.shop import ShopSettings
from facetrec.serving.shop.recommend.traffic_split import TrafficSplit
from facetrec.store.io import jsonl


def read_first_record(site, pattern):
    (file,) = (site.layout.local_directory / "shop").glob(pattern)
    return next(jsonl.read_records(file))


def test_json_lines_files_keep_their_field_names(site):
    with site.skip_export().run_api() as api:
        api.post_event("u", "i1", session="s")
        api.set_availability("i2", False)
        api.get("/trending")
    expected_fields = {
        "open.jsonl": (
            "user session item behavior timestamp sequence event_id order quantity price recommendation received key"
        ),
        "logins.jsonl": "session user received",
        "patches.jsonl": "item available stock removed received",
        "splits.jsonl": "id experiment variants",
        "trending.jsonl": "version items",
        "answers/*.jsonl": "id model version variant placement fallback time user split items",
    }
    for pattern, fields in expected_fields.items():
        assert list(read_first_record(site, pattern)) == ["format", *fields.split()]
    variant = read_first_record(site, "splits.jsonl")["variants"]["live"]
    assert list(variant) == ["share", "label", "version", "trending"]
    trending_item = read_first_record(site, "trending.jsonl")["items"][0]
    assert list(trending_item) == ["item", "score", "category", "brand", "price"]


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_redis_keeps_its_keys_and_event_encoding(site):
    with site.load_export().run_api() as api:
        api.post_event("u", "i1", session="s", timestamp=1700000000)
        api.post_event(None, "i2", session="t")
    client = redis.from_url(site.redis_url, decode_responses=True)
    prefix = f"facetrec:shop:2:{site.config.name}:"
    keys = {key.removeprefix(prefix) for key in client.scan_iter()}
    deduplication_keys = {key for key in keys if key.startswith("key:")}
    assert len(deduplication_keys) == 2
    expiring_keys = {"login:s", "posted:session:t", *deduplication_keys}
    permanent_keys = {"markers", "users", "posted:u", "exported:ann-7f3a", "exported:bob-91c2", "exported:a/b é"}
    assert keys == expiring_keys | permanent_keys
    assert {key for key in keys if client.ttl(prefix + key) > 0} == expiring_keys
    (row,) = client.zrange(f"{prefix}posted:u", 0, -1)
    assert re.fullmatch(r'\[1700000000,"i1","view","",0.0,"","","",\d+]', row)
    assert client.hvals(f"{prefix}exported:bob-91c2") == ['[[1700000000,"i8","view"]]']


def test_split_ids_and_variant_assignments_equal_those_of_earlier_releases():
    assert TrafficSplit.from_settings(ShopSettings()).id == "bd0ea47a"
    variants = {"s": {"label": "stable", "share": 2}, "v": {"version": 3, "share": 1}, "t": {"trending": True}}
    split = TrafficSplit.from_settings(ShopSettings(experiment="spring", variants=variants))
    assert split.id == "d03e01eb"
    assert "".join(split.assign_variant(f"u{index}") for index in range(20)) == "ttttvvvsstttsvsssstt"
    assert TrafficSplit.from_record(split.to_record()) == split
