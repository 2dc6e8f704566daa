"""Availability after stock overrides and catalogue changes, which the shop API and a refresh must agree on."""

import pytest

from facetrec.components.push.refresh import refresh_models
from facetrec.errors import InputError
from facetrec.reader.tables.catalogue import read_items
from facetrec.serving.shop.recommend.inventory import Inventory
from facetrec.store.io import jsonl
from facetrec.store.state import catalogue_history, stock_overrides
from facetrec.store.state.event_log import EventLog
from facetrec.store.state.snapshot import CurrentData
from tests.support.fake_model_server import ITEMS
from tests.support.servers import wait_until


def write_stock(site, items=ITEMS, **values_by_item):
    """Write a catalogue in which each item's price and stock are "10,2" or its keyword's value. None omits the row."""
    values = dict.fromkeys(items, "10,2") | values_by_item
    rows = [f"{item},{value}\n" for item, value in values.items() if value]
    site.replace_file("items.csv", "item,price,available\n" + "".join(rows))


def assert_availability(site, inventory, item, expected):
    """Assert the item's availability in a running API, in a restarted one and in the data of a refresh."""
    inventory.refresh()
    assert inventory.is_available(item) == expected
    assert Inventory(site.config).is_available(item) == expected
    current_data = CurrentData.load(site.config)
    availability = dict.fromkeys(current_data.known_items["item"].to_pylist(), False)
    availability |= {row["item"]: row["available"] for row in current_data.items.to_pylist()}
    assert availability.get(item, False) == expected


# A step is the price and stock of i1, None for a catalogue without its row, or a bool for an override.
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["10,2", False, "9,2"], False),
        (["10,yes", False, "9,yes"], False),
        (["10,0", True, "9,0"], True),
        (["10,2", False, "10,50"], True),
        (["10,2", False, "10,50", "10,2"], True),
        (["10,yes", False, "10,no", "10,yes"], True),
        (["10,0", True, "10,3", "10,0"], False),
        (["10,2", False, True], True),
        (["10,2", None], False),
        (["10,0", None], False),
        (["10,2", False, None], False),
        (["10,0", True, None], False),
        (["10,2", False, None, "10,2"], False),
        (["10,2", None, False, "10,2"], False),
        (["10,2", None, False, "10,50"], True),
        (["10,2", None, True], True),
        (["10,2", None, True, "10,2", None], False),
        ([None, False, "10,yes"], False),
    ],
    ids=str,
)
def test_override_holds_until_the_catalogue_stock_changes(site, steps, expected):
    write_stock(site, i1=steps[0])
    inventory = Inventory(site.config)
    for step in steps[1:]:
        if isinstance(step, bool):
            inventory.override_availability("i1", step)
        else:
            write_stock(site, i1=step)
            inventory.refresh()
    assert_availability(site, inventory, "i1", expected)


def test_refresh_expires_an_override_while_the_api_is_stopped(site):
    write_stock(site)
    Inventory(site.config).override_availability("i1", False)
    write_stock(site, i1="10,50")
    refresh_models(site.config)
    write_stock(site)
    assert_availability(site, Inventory(site.config), "i1", True)


def test_overrides_in_format_1_still_apply_and_are_migrated(site):
    write_stock(site, i2="10,0", i3="10,0")
    rows = {row["item"]: row for row in read_items(site.config.items).rows.to_pylist()}
    overrides = {"i0": False, "i1": False, "i2": True, "i3": False, "unlisted": False}
    records = [
        {"item": item, "available": is_available, "row": stock_overrides.hash_catalogue_row(rows.get(item, {}))}
        for item, is_available in overrides.items()
    ]
    with EventLog(site.layout).lock():
        jsonl.append_records(EventLog(site.layout).stock_overrides_file, records)
    write_stock(site, i1="9,2", i2="10,0")
    inventory = Inventory(site.config)
    for item, expected in (overrides | {"i3": True}).items():
        assert_availability(site, inventory, item, expected)
    write_stock(site, i0="10,50", i2="9,0")
    assert_availability(site, inventory, "i0", True)
    assert_availability(site, inventory, "i2", True)


def test_api_keeps_the_last_valid_catalogue_while_the_file_is_truncated(site):
    with site.skip_export().run_api() as api:
        api.set_availability("i10", False)
        write_stock(site, ITEMS[:3])
        wait_until(lambda: api.get("/health").get("faults") == ["catalogue"])
        assert api.set_availability("i11", False) == {"item": "i11", "title": "Title i11", "available": False}
    with site.run_api() as api:
        assert api.get_items("/trending?allowed=i10&allowed=i11&allowed=i12") == ["i12"]
        wait_until(lambda: api.get("/health")["status"] == "degraded")
        site.write_catalogue()
        wait_until(lambda: api.get("/health")["status"] == "ok")
        assert api.get_items("/trending?allowed=i10&allowed=i11&allowed=i12") == ["i12"]


def test_api_accepts_removals_once_a_refresh_has_allowed_them(site):
    catalogue_history.record_catalogue(site.layout, read_items(site.config.items).rows)
    write_stock(site, ITEMS[:20])
    inventory = Inventory(site.config)
    assert inventory.is_available("i25")
    with pytest.raises(InputError, match="lacks 10 of the 30 items"):
        inventory.refresh()
    refresh_models(site.config, allow_removals=True)
    assert_availability(site, inventory, "i25", False)
