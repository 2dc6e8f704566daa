"""Each scorer, compared with the same sums computed in plain Python."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from scipy import sparse

from facetrec.config.ranker import ScorerSettings
from facetrec.models.base.sparse_ops import UserItemPairs, gather_or_zeros
from facetrec.models.scorers import item_to_item
from facetrec.models.scorers.history import HistoryBatch, Interactions
from facetrec.models.scorers.history_features import HistoryFeatures
from facetrec.models.scorers.item_to_item import ItemToItem, NeighbourFeatures
from facetrec.models.scorers.popularity import Popularity
from facetrec.models.scorers.repurchases import estimate_repurchasable
from facetrec.models.scorers.svd import CollaborativeSvd, ContentSvd
from facetrec.schema.units import SECONDS_PER_DAY

SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
BUY = 0
VIEW = 1


def make_interactions(events):
    """`events` are (user, item, behavior, timestamp) tuples in any order."""
    users, items, behaviors, timestamps = np.array(sorted(events, key=lambda event: (event[0], event[3]))).T
    return Interactions(users, items.astype(np.int32), behaviors, timestamps, np.ones(len(users), np.float32))


def make_history(events, query_times=(0,), max_idle_seconds=np.inf):
    interactions = make_interactions(events)
    return HistoryBatch(
        tf.constant(interactions.user_indices, tf.int32),
        tf.constant(interactions.item_indices, tf.int32),
        tf.constant(interactions.behavior_indices, tf.int32),
        tf.constant(interactions.timestamps, tf.int64),
        tf.constant(query_times, tf.int64),
        max_idle_seconds,
    )


def make_pairs(*pairs):
    users, items = zip(*pairs, strict=True)
    return UserItemPairs(tf.constant(users, tf.int32), tf.constant(items, tf.int32))


def make_consecutive_purchases(user, first_item):
    """Return a user's purchase of `first_item`, and of the next item one second later."""
    return [(user, first_item, BUY, 0), (user, first_item + 1, BUY, 1)]


def split_by_user(interactions, partition_count):
    partition_indices = interactions.user_indices % partition_count
    return [interactions.select(partition_indices == index) for index in range(partition_count)]


def count_item_pairs(sessions, window_size):
    """Return the "next" and "follows" counts of each pair of items. A session is a list of (item, timestamp)."""
    next_counts = Counter()
    follow_counts = Counter()
    for session in sessions:
        for index, (first_item, first_time) in enumerate(session):
            for distance, (second_item, second_time) in enumerate(session[index + 1 : index + 1 + window_size], 1):
                if first_item == second_item:
                    continue
                if second_time > first_time:
                    next_counts[first_item, second_item] += 0.5 ** (distance - 1)
                    follow_counts[first_item, second_item] += distance**-0.5
                else:
                    follow_counts[first_item, second_item] += 0.5 / window_size**0.5
                    follow_counts[second_item, first_item] += 0.5 / window_size**0.5
    return next_counts, follow_counts


def test_history_measures_age_from_last_event_and_clips_idle_time():
    events = [(0, 1, BUY, 100), (0, 2, BUY, 100), (0, 3, BUY, 160), (2, 1, BUY, 50), (2, 1, BUY, 10**9)]
    history = make_history(events, query_times=(10_000, 500, 80), max_idle_seconds=1000)
    assert history.later_step_counts.numpy().tolist() == [1, 1, 0, 1, 0]
    assert history.age_seconds.numpy().tolist() == [60, 60, 0, 30, 0]  # the outlier is clipped to the query time
    assert history.idle_seconds.numpy().tolist() == [1000, 0, 0]
    assert make_history(events, query_times=(0, 0, 0)).idle_seconds.numpy().tolist() == [0, 0, 0]


def test_history_features_cover_the_whole_history():
    purchases = [(0, 7, BUY, week * SECONDS_PER_WEEK) for week in range(4)]
    views = [(0, 100 + index, VIEW, 22 * SECONDS_PER_DAY + index) for index in range(3000)]
    history = make_history([*purchases, *views, (1, 7, VIEW, 5)], query_times=(4 * SECONDS_PER_WEEK, 0))
    history_features = HistoryFeatures(history, behavior_count=2, horizon_seconds=SECONDS_PER_WEEK)
    indices = make_pairs((0, 7), (1, 7), (1, 100)).find_in(history_features.pairs)
    assert gather_or_zeros(history_features.purchase_counts, indices).numpy().tolist() == [4, 0, 0]
    intervals = gather_or_zeros(history_features.purchase_interval_seconds, indices)
    assert intervals.numpy().tolist() == [SECONDS_PER_WEEK, 0, 0]

    features = history_features.compute_item_features(indices).numpy()
    decayed_counts = np.expm1(features[0, -18:]).reshape(9, 2)  # by half-life and behaviour
    ages_in_weeks = np.array([4, 3, 2, 1])
    expected = [4, *(np.sum(0.5 ** (ages_in_weeks / half_life)) for half_life in (0.5, 2, 8))]
    np.testing.assert_allclose(decayed_counts[[0, 4, 5, 6], BUY], expected, rtol=1e-4)
    assert np.expm1(features[0, -19]) == pytest.approx(1)  # one purchase interval has elapsed
    assert not decayed_counts[:, VIEW].any()
    assert not features[2].any()


@pytest.mark.parametrize("partition_count", [1, 3, 12])
def test_neighbour_features_match_formula(partition_count):
    rng = np.random.default_rng(0)
    item_count = 9
    window_size = 3
    sessions = [
        list(zip(rng.integers(1, item_count, 7), np.cumsum(rng.choice([0, 300], 7)), strict=True)) for _ in range(12)
    ]
    events = [(user, item, BUY, timestamp) for user, session in enumerate(sessions) for item, timestamp in session]
    scorer = ItemToItem(ScorerSettings(reach=window_size))
    scorer.fit(split_by_user(make_interactions(events), partition_count), item_count)
    next_counts, follow_counts = count_item_pairs(sessions, window_size)

    history = make_history([(0, 2, BUY, 10), (0, 5, BUY, 20), (0, 99, BUY, 30)])
    candidates = make_pairs(*((0, item) for item in range(item_count)))
    features = NeighbourFeatures(scorer, history).compute_features(candidates).numpy().reshape(item_count, 3, -1)
    for decay_index, decay in enumerate(item_to_item.STEP_DECAYS):
        weights = np.array([decay**2, decay, 1])
        for item in range(item_count):
            counts = [
                [2 * next_counts[source, item], follow_counts[source, item], follow_counts[item, source]]
                for source in (2, 5, 99)
            ]
            expected = np.log1p(weights.sum() ** -0.5 * weights @ np.log1p(counts))
            np.testing.assert_allclose(features[item, decay_index, -3:], expected, rtol=1e-4, atol=1e-6)


def test_neighbour_is_attributed_to_linking_event():
    events = [event for user in range(8) for event in make_consecutive_purchases(user, 1 + 2 * (user % 2))]
    scorer = ItemToItem(ScorerSettings(neighbours=1))
    scorer.fit([make_interactions(events)], item_count=6)
    neighbour_features = NeighbourFeatures(scorer, make_history([(0, 1, BUY, 10), (0, 3, BUY, 20)]))
    candidates = make_pairs((0, 4), (0, 2), (0, 5))
    assert neighbour_features.find_source_events(candidates, tf.constant([True, True])).numpy().tolist() == [1, 0, -1]
    assert neighbour_features.find_source_events(candidates, tf.constant([True, False])).numpy().tolist() == [-1, 0, -1]


def test_pair_limit_keeps_most_frequent_pairs(monkeypatch):
    monkeypatch.setattr(item_to_item, "MAX_PAIR_COUNT", 4)
    frequent_events = [event for user in range(40) for event in make_consecutive_purchases(user, 1 + 2 * (user % 2))]
    rare_events = [event for index in range(10) for event in make_consecutive_purchases(40 + index, 5 + 2 * index)]
    scorer = ItemToItem(ScorerSettings())
    scorer.fit(split_by_user(make_interactions(frequent_events + rare_events), 5), item_count=25)
    assert scorer.neighbour_indices.numpy().tolist() == [2, 1, 4, 3]


def test_recent_sales_rank_first_in_trending():
    old_sales = [(user, 1, BUY, user) for user in range(90)]
    recent_sales = [(user, 2, BUY, 100 + user) for user in range(10)]
    popularity = Popularity(behavior_count=2)
    popularity.fit([make_interactions([*old_sales, *recent_sales, (0, 3, VIEW, 50)])], item_count=5)
    assert popularity.trending_item_indices.numpy().tolist() == [2, 1, 3]
    np.testing.assert_allclose(np.expm1(popularity.sales_features[:, 0]), [0, 90, 10, 0, 0], rtol=1e-5)


def test_repurchasable_items_inherit_category_rate():
    milk, new_milk, fridge, new_fridge = range(1, 5)
    events = [(user, milk, BUY, week * SECONDS_PER_WEEK) for user in range(40) for week in range(3)]
    # Twice within one order, which is no repurchase.
    events += [(user, fridge, BUY, SECONDS_PER_DAY + delay) for user in range(40) for delay in (0, 5)]
    is_repurchasable = estimate_repurchasable(
        [make_interactions(events)], group_ids=np.arange(5), category_ids=np.array([0, 1, 1, 2, 2])
    )
    assert is_repurchasable[[milk, new_milk, fridge, new_fridge]].tolist() == [True, True, False, False]


def test_no_item_is_repurchasable_without_repurchases():
    events = [(user, item, BUY, item * SECONDS_PER_DAY) for user in range(40) for item in (1, 2, 3)]
    assert not estimate_repurchasable([make_interactions(events)], np.arange(5), np.zeros(5, int)).any()


def assert_only_even_items_are_similar(svd):
    """Item 77 is not in the table."""
    history = make_history([(0, 2, BUY, 1), (0, 4, BUY, 2), (0, 77, BUY, 3)])
    similarities = svd.compute_similarities(history, make_pairs((0, 6), (0, 7), (0, 77)))
    np.testing.assert_allclose(similarities, [[1] * 3, [0] * 3, [0] * 3], atol=0.05)


def test_collaborative_svd_separates_items_by_their_users():
    rng = np.random.default_rng(0)
    items_by_parity = [range(2, 21, 2), range(1, 21, 2)]
    events = [(user, item, BUY, 0) for user in range(60) for item in rng.choice(items_by_parity[user % 2], 5)]
    svd = CollaborativeSvd(rank=2)
    svd.fit([make_interactions(events)], item_count=21)
    assert_only_even_items_are_similar(svd)


def test_content_svd_separates_items_by_their_terms_and_embeds_new_items():
    rng = np.random.default_rng(0)
    has_term = (np.arange(21)[:, None] % 2 == np.arange(12) % 2) & (rng.random((21, 12)) < 0.8)
    svd = ContentSvd(2, sparse.csr_matrix(has_term, dtype=float))
    assert_only_even_items_are_similar(svd)
    term_indices = np.where(has_term, np.arange(12), -1)
    np.testing.assert_allclose(svd.embed_items(tf.constant(term_indices[1:], tf.int32)), svd.embeddings[1:], atol=1e-5)
