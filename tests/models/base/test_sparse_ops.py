import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from facetrec.models.base.sparse_ops import MASKED_SCORE, UserItemPairs, expand_ragged_ranges, select_top_items


@given(st.lists(st.lists(st.integers(-3, 3), max_size=6), min_size=1, max_size=4), st.integers(0, 7))
def test_top_items_match_stable_sort(scores_by_user, k):
    """A score of 0 stands for a masked one."""
    user_indices = tf.constant([user for user, scores in enumerate(scores_by_user) for _ in scores], tf.int32)
    item_indices = tf.constant([item for scores in scores_by_user for item in range(len(scores))], tf.int32)
    flat_scores = tf.constant([score or MASKED_SCORE for scores in scores_by_user for score in scores], tf.float32)
    top_items = select_top_items(UserItemPairs(user_indices, item_indices), flat_scores, len(scores_by_user), k)
    for row, scores in zip(top_items.numpy(), scores_by_user, strict=True):
        expected = [item for item in np.argsort(np.negative(scores), kind="stable") if scores[item]][:k]
        assert row[row >= 0].tolist() == expected


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)).map(sorted), max_size=6))
def test_expanded_ranges_match_python_ranges(ranges):
    starts = tf.constant([start for start, _ in ranges], tf.int32)
    ends = tf.constant([end for _, end in ranges], tf.int32)
    expected = [[index, value] for index, (start, end) in enumerate(ranges) for value in range(start, end)]
    assert np.transpose(expand_ragged_ranges(starts, ends)).tolist() == expected
