"""Selecting the best items of an item table, with one variant of each group."""

import numpy as np
import pyarrow as pa
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from facetrec.models.base.sparse_ops import MASKED_SCORE
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.top_k import select_top_groups
from facetrec.schema import columns as c


def make_item_table(groups):
    rows = [{c.ITEM: str(index), c.GROUP: group, c.AVAILABLE: True} for index, group in enumerate(groups)]
    return ItemTable(pa.Table.from_pylist(rows, c.ITEMS.schema))


@given(st.integers(1, 400), st.integers(1, 50), st.sampled_from([0, 3, 100]), st.sampled_from([2, 10_000]))
def test_top_groups_match_stable_sort(item_count, k, group_count, distinct_score_count):
    rng = np.random.default_rng(item_count)
    groups = [str(number or "") for number in rng.integers(group_count + 1, size=item_count)]
    scores = rng.integers(distinct_score_count, size=(item_count, 3)).astype(np.float32)
    top_items, top_scores = select_top_groups(make_item_table(groups), tf.constant(scores), k)
    for instance in range(3):
        best_item_by_group = {}
        for item in np.argsort(-scores[:, instance], kind="stable"):
            best_item_by_group.setdefault(groups[item] or item, item)
        selected_items = top_items[instance][top_scores[instance] > MASKED_SCORE]
        assert selected_items.numpy().tolist() == list(best_item_by_group.values())[:k]


def test_candidate_count_can_exceed_max_k():
    item_table = make_item_table(["pair"] * 2 + [""] * 2998)
    top_items, _ = select_top_groups(item_table, -tf.range(3000.0)[:, None], 1500)
    assert top_items[0].numpy().tolist() == [0, *range(2, 1501)]
