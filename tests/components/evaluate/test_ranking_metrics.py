import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facetrec.components.evaluate.ranking_metrics import compute_ranking_metrics


@given(st.permutations("abcdefghijkl"), st.sampled_from("abcdefghijkl"))
def test_hit_rate_and_ndcg_match_their_definitions(ranking, relevant_item):
    gains = [(item == relevant_item) / np.log2(index + 2) for index, item in enumerate(ranking[:10])]
    metrics = compute_ranking_metrics(ranking[:10], [relevant_item])
    assert metrics["ndcg"] == pytest.approx(sum(gains))
    assert metrics["hr"] == (sum(gains) > 0)


def test_ndcg_is_normalized_for_several_relevant_items():
    metrics = compute_ranking_metrics(["a", "b", "c"], {"a", "c", "z"})
    assert metrics == pytest.approx({"ndcg": 1.5 / 2.13093, "hr": 1}, 1e-5)
