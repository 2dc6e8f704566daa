import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from facetrec.components.evaluate.baselines import Baselines

CATALOGUE = pa.table(
    {
        "item": ["old", "unavailable", "red", "blue", "new", "pen", "ink"],
        "available": [True, False, *[True] * 5],
        "group": ["", "", "mug", "mug", "", "", ""],
    }
)
PURCHASE_COUNTS = {"unavailable": 30, "old": 20, "red": 12, "blue": 11, "new": 10}  # in time order


@pytest.fixture
def baselines():
    items = [item for item, count in PURCHASE_COUNTS.items() for _ in range(count)]
    purchases = pd.DataFrame({"user": range(len(items)), "item": items, "timestamp": range(len(items)), "target": True})
    views = pd.DataFrame({"user": [-1, -1, -2, -2], "item": ["pen", "ink"] * 2, "timestamp": 0, "target": False})
    return Baselines([pd.concat([views, purchases], ignore_index=True)], CATALOGUE)


def test_top_k_applies_availability_groups_and_exclusions(baselines):
    assert baselines.select_top_k(baselines.popular_items, 4) == ["old", "red", "new", "pen"]
    assert baselines.select_top_k(baselines.trending_items, 2) == ["new", "blue"]
    selected_items = baselines.select_top_k(["unavailable", "unknown", "red"], 4, excluded_items={"new"})
    assert selected_items == ["unknown", "red", "old", "pen"]


def test_item_similarity_ranks_only_co_occurring_items(baselines):
    assert baselines.rank_by_item_similarity([["unknown", "pen"], [], ["old"]], 5) == [["ink"], [], []]


@pytest.mark.parametrize(("half_life", "expected"), [(100, ["a", "b", "c"]), (1, ["b", "c", "a"])])
def test_history_items_are_ranked_by_decayed_purchase_count(baselines, half_life, expected):
    timestamps = np.array([0, 0, 9, 9])
    is_target = np.array([True, True, True, False])
    assert baselines.rank_history_items(["a", "a", "b", "c"], timestamps, is_target, half_life) == expected
