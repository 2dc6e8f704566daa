"""The fallback's filters and the item search compare labels by the rules of `schema.normalization`."""

import pytest

from facetrec.serving.shop.recommend.fallback import TrendingFallback
from facetrec.serving.shop.recommend.inventory import Inventory

CATALOGUE_CSV = """\
item,title,category,brand
desk,Café  lamp,Home > Lamps > Desk,Straße
floor,Floor lamp,Home|Lamps,Elm | Oak
rug,Rug,Home > Rugs,Straße
lantern,Lantern,Garden > Lamps,
plain,Plain,,
"""


@pytest.fixture
def inventory(site):
    site.replace_file("items.csv", CATALOGUE_CSV)
    return Inventory(site.config)


@pytest.mark.parametrize(
    ("filters", "expected_items"),
    [
        ({"categories": ["Home > Lamps"]}, ["desk", "floor"]),
        ({"categories": ["HOME | lamps"]}, ["desk", "floor"]),
        ({"categories": ["Home|Lamps > Desk", "garden"]}, ["desk", "lantern"]),
        ({"categories": ["lamps"]}, ["desk", "floor", "lantern"]),
        ({"categories": ["Lamps > Desk"]}, []),  # a path must start at the top level
        ({"brands": ["STRASSE"]}, ["desk", "rug"]),
        ({"brands": ["elm|oak"]}, ["floor"]),
        ({"brands": ["Elm"]}, []),  # a brand has no levels
        ({"max_per_brand": 1}, ["desk", "floor", "lantern", "plain", "uncatalogued"]),
    ],
)
def test_fallback_matches_labels_by_their_keys(site, inventory, filters, expected_items):
    items = ["desk", "floor", "rug", "lantern", "plain", "uncatalogued"]
    fallback = TrendingFallback(site.layout, inventory)
    fallback.update(1, {"items": items, "scores": [1.0] * len(items)})
    reloaded_fallback = TrendingFallback(site.layout, inventory)
    assert fallback.recommend({"k": 10} | filters)["items"] == expected_items
    assert reloaded_fallback.recommend({"k": 10} | filters)["items"] == expected_items


def test_search_normalizes_its_text_like_a_title(inventory):
    assert inventory.item_index.search_items("cafe\u0301  LAMP", 10) == ["desk"]
