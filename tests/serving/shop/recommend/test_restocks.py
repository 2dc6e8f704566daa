"""Restocks of items that the served version masks."""

import shutil
import sys

import pyarrow as pa
import pytest

from facetrec.config.config import Config
from facetrec.serving.shop.recommend import restocks
from facetrec.serving.shop.recommend.inventory import Inventory
from facetrec.store.io.parquet import write_table
from facetrec.store.layout import RootLayout
from facetrec.store.registry.metadata import read_version_catalogue
from facetrec.store.version_files import CATALOGUE_FILE
from tests.support import fake_model_server
from tests.support.fake_model_server import ITEMS
from tests.support.servers import wait_until
from tests.support.shop_site import get_item_ids

MASKED_ITEM = ITEMS[-1]


@pytest.fixture
def masking_site(site, monkeypatch):
    """A site whose version 1 masks `MASKED_ITEM`, which an override has made unavailable, and whose refresh fails."""
    monkeypatch.setattr(fake_model_server, "ITEMS", ITEMS[:-1])
    monkeypatch.setattr(restocks, "_REFRESH_COMMAND", [sys.executable, "-c", "raise SystemExit(1)"])
    catalogue = pa.table({"item": ITEMS, "available": [item != MASKED_ITEM for item in ITEMS]})
    write_table(site.layout.get_serving_directory("maint") / "1" / CATALOGUE_FILE, catalogue)
    Inventory(site.config).override_availability(MASKED_ITEM, False)
    return site.skip_export()


def test_restocked_item_is_listed_at_once_where_it_passes_the_filters(masking_site):
    allowed = f"allowed=i1&allowed={MASKED_ITEM}"
    with masking_site.run_api(poll_interval_seconds=600) as api:
        assert api.get_items(f"/trending?{allowed}") == ["i1"]
        api.set_availability(MASKED_ITEM, True)
        for path in ("/trending", "/users/u/recommendations", "/items/i3/similar", "/items/i3/together"):
            assert api.get_items(f"{path}?{allowed}") == ["i1", MASKED_ITEM]
        assert get_item_ids(api.call("POST", "/rank", {"candidates": [MASKED_ITEM, "i1"]})) == ["i1", MASKED_ITEM]

        for restriction in ("k=1", f"blocked={MASKED_ITEM}", "max_per_category=1"):
            assert api.get_items(f"/trending?{allowed}&{restriction}") == ["i1"]
        assert MASKED_ITEM not in api.get_items("/trending?k=100&categories=Even")
        assert api.get_items(f"/items/{MASKED_ITEM}/similar?{allowed}") == ["i1"]
        api.post_event("u", MASKED_ITEM, "buy")
        assert api.get_items(f"/users/u/recommendations?{allowed}&exclude=bought") == ["i1"]


def test_health_reports_a_failed_refresh_until_no_restock_is_pending(masking_site):
    with masking_site.run_api() as api:
        api.set_availability(MASKED_ITEM, True)
        wait_until(lambda: api.get("/health").get("faults") == ["restocks"])
        api.set_availability(MASKED_ITEM, False)
        wait_until(lambda: api.get("/health")["status"] == "ok")


def test_item_that_an_edited_config_masks_is_not_restocked(masking_site):
    Inventory(masking_site.config).override_availability(MASKED_ITEM, True)
    config_file = masking_site.config_file
    config_file.write_text(config_file.read_text().replace("items:\n", f"items:\n  not_for_sale: [{MASKED_ITEM}]\n"))
    with masking_site.run_api(poll_interval_seconds=600) as api:
        assert api.get_items(f"/trending?allowed={MASKED_ITEM}") == []
        assert api.get("/health")["faults"] == ["restocks"]


def test_restock_publishes_a_version_without_the_mask(shop, tmp_path):
    directory = shutil.copytree(shop.directory, tmp_path / "shop", ignore=shutil.ignore_patterns("artifacts"))
    config = Config.load(directory / "facetrec.yaml").model_copy(update={"reviews": None})
    inventory = Inventory(config)
    sold_out_item = min(inventory.item_index.unavailable_items)
    tracker = restocks.Restocks(config, inventory)
    tracker.update_masks([1])
    assert tracker.list_items(1) == []

    inventory.override_availability(sold_out_item, True)
    assert tracker.list_items(1) == [sold_out_item]
    tracker.refresh_root()
    assert tracker._process.wait() == 0
    catalogue = read_version_catalogue(RootLayout(config.root).get_live_version("maint"))
    assert catalogue.to_pandas().set_index("item")["available"][sold_out_item]
    tracker.update_masks([2])
    tracker.refresh_root()
    assert tracker.list_items(2) == []
