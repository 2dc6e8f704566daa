"""The IVF index compared with brute force, on generated embeddings."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from facetrec.models.base.sparse_ops import MASKED_SCORE, UserItemPairs
from facetrec.models.retrieval.filters import ItemFilters
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.ivf_index import BLOCK_SIZE, IvfIndex
from facetrec.models.retrieval.top_k import ApproximateTopK, BruteForceTopK, RetrievalQuery
from facetrec.schema import columns as c
from facetrec.schema.padding import build_input_array, get_default_value

ITEM_COUNT = 20_000
NEW_ITEM_COUNT = 100  # the last items, which are not in the index
CATEGORY_COUNT = 50
BATCH_SIZE = 6
PROBE_COUNT = 12

RNG = np.random.default_rng(0)
CATEGORY_CENTROIDS = RNG.normal(size=(CATEGORY_COUNT, 16))
CATEGORY_INDICES = RNG.integers(CATEGORY_COUNT, size=ITEM_COUNT)
EMBEDDINGS = (CATEGORY_CENTROIDS[CATEGORY_INDICES] + RNG.normal(0, 0.3, (ITEM_COUNT, 16))).astype(np.float32)
IS_AVAILABLE = np.arange(ITEM_COUNT) % 10 > 0
QUERY_EMBEDDINGS = tf.constant(CATEGORY_CENTROIDS[:BATCH_SIZE], tf.float32)


@pytest.fixture(scope="module")
def item_table():
    """Each two consecutive items are variants."""
    rows = [
        {
            c.ITEM: f"i{index}",
            c.GROUP: f"g{index // 2}",
            c.CATEGORY: f"c{CATEGORY_INDICES[index]}",
            c.AVAILABLE: bool(IS_AVAILABLE[index]),
        }
        for index in range(ITEM_COUNT)
    ]
    return ItemTable(pa.Table.from_pylist(rows, c.ITEMS.schema))


@pytest.fixture(scope="module")
def ivf_index(item_table):
    return IvfIndex(EMBEDDINGS[:-NEW_ITEM_COUNT], item_table.log_boosts.numpy(), PROBE_COUNT * BLOCK_SIZE)


def search_both_ways(item_table, ivf_index, k, excluded_items=None, **first_instance_filters):
    """Return the approximate and the brute-force result. Only the first instance of the batch has filters."""
    inputs = {}
    for name in ItemFilters._fields:
        values = [get_default_value(name)] * BATCH_SIZE
        values[0] = first_instance_filters.get(name, values[0])
        inputs[name] = tf.constant(build_input_array(name, values))
    if excluded_items is None:
        excluded_items = tf.fill([BATCH_SIZE, 1], -1)
    exclusions = UserItemPairs.from_padded(excluded_items)
    query = RetrievalQuery(QUERY_EMBEDDINGS, tf.fill([BATCH_SIZE], k), exclusions, ItemFilters.from_inputs(inputs))
    item_embeddings = tf.constant(np.c_[EMBEDDINGS, item_table.log_boosts.numpy()])
    approximate = ApproximateTopK(item_table, item_embeddings, ivf_index, query)
    return approximate, BruteForceTopK(item_table, item_embeddings, query)


def test_each_item_is_in_one_block_and_a_query_probes_few(ivf_index):
    blocks = ivf_index.blocks.numpy()
    assert sorted(blocks[blocks > 0]) == list(range(1, ITEM_COUNT - NEW_ITEM_COUNT))
    probed_items = ivf_index.probe(QUERY_EMBEDDINGS, ITEM_COUNT)
    assert probed_items.shape == (BATCH_SIZE, PROBE_COUNT * BLOCK_SIZE + NEW_ITEM_COUNT)


def test_identical_embeddings_fill_several_blocks():
    ivf_index = IvfIndex(np.ones((1000, 4), np.float32), np.zeros(1000), BLOCK_SIZE)
    assert np.count_nonzero(ivf_index.blocks.numpy()) == 999


def test_index_matches_brute_force_with_and_without_exclusions(item_table, ivf_index):
    approximate, exact = search_both_ways(item_table, ivf_index, 50)
    logits = np.where(IS_AVAILABLE, QUERY_EMBEDDINGS.numpy() @ EMBEDDINGS.T, MASKED_SCORE)
    assert approximate.item_indices[:, 0].numpy().tolist() == logits.argmax(1).tolist()
    np.testing.assert_array_equal(approximate.item_indices, exact.item_indices)
    assert np.max(approximate.item_indices) >= ITEM_COUNT - NEW_ITEM_COUNT

    excluded_items = exact.item_indices[:, :30]
    blocked_id = f"i{exact.item_indices[0, 30]}"
    approximate, exact = search_both_ways(item_table, ivf_index, 50, excluded_items, blocked=[blocked_id])
    np.testing.assert_array_equal(approximate.item_indices, exact.item_indices)
    all_pairs = UserItemPairs.from_padded(tf.tile(tf.range(ITEM_COUNT)[None], [BATCH_SIZE, 1]))
    np.testing.assert_array_equal(approximate.is_eligible(all_pairs), exact.is_eligible(all_pairs))
    assert np.count_nonzero(approximate.is_eligible(all_pairs)) == BATCH_SIZE * (IS_AVAILABLE.sum() - 30) - 1


@pytest.mark.parametrize(("k", "filters"), [(20, {"categories": ["c40"]}), (2, {"allowed": ["i1", "i3"]}), (1500, {})])
def test_index_falls_back_to_brute_force_to_fill_list(item_table, ivf_index, k, filters):
    approximate, exact = search_both_ways(item_table, ivf_index, k, **filters)
    assert np.all(approximate.logits > MASKED_SCORE / 2)
    np.testing.assert_array_equal(approximate.item_indices, exact.item_indices)
