"""Responses for a visitor about whom the model has no data."""

import pyarrow as pa

from facetrec.config.config import Config
from facetrec.config.shop import Variant
from facetrec.serving.shop.recommend.model_client import ModelClient
from facetrec.store.io.parquet import write_table
from facetrec.store.version_files import RATERS_FILE


def test_unknown_visitor_is_reported_and_gets_the_trending_list(site):
    with site.skip_export().run_api() as api:
        trending = api.get("/trending?k=3&categories=Odd")
        assert not trending["unknown_user"]
        for path in ("/users/u", "/sessions/s"):
            response = api.get(f"{path}/recommendations?k=3&categories=Odd")
            assert site.model_server.calls[-1].signature == "trending"
            assert (response["unknown_user"], response["fallback"], response["model"]) == (True, False, "maint")
            assert response["items"] == trending["items"]
        assert api.call("POST", "/rank", {"user": "u", "candidates": ["i1"]})["unknown_user"]

        api.post_event("u", "i3")
        assert not api.get("/users/u/recommendations")["unknown_user"]
        assert site.model_server.calls[-1].signature == "recommend_at"


def test_mamf_user_is_unknown_unless_the_version_stores_their_id(site, monkeypatch):
    raters_file = site.layout.get_serving_directory("mamf") / "1" / RATERS_FILE
    raters_file.parent.mkdir(parents=True)
    write_table(raters_file, pa.table({"user": ["ann"]}))
    site.config_file.write_text("reviews: {path: reviews.csv}\n")
    monkeypatch.setattr(ModelClient, "_fetch_version_number", lambda _: 1)  # the fake server has only MAINT
    client = ModelClient(Config.load(site.config_file), site.model_server.url, Variant())
    client.refresh()
    assert not client.is_unknown_user("ann", has_history=False)
    assert client.is_unknown_user("bob", has_history=True)
