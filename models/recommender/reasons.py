"""The reason for each recommended item: its candidate source, and the event of the history that led to it."""

from typing import NamedTuple

import tensorflow as tf

from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import (
    UserItemPairs,
    find_key_indices,
    find_true_indices,
    gather_or_unknown,
    gather_or_zeros,
    pad_by_user,
)
from facetrec.models.ranker.features import FeatureExtractor
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.scorers.history import HistoryBatch
from facetrec.schema.behaviors import MIN_REPURCHASE_INTERVAL_SECONDS
from facetrec.schema.signatures import CANDIDATE_SOURCES

NETWORK_SOURCE = CANDIDATE_SOURCES.index("network")
HISTORY_SOURCE = CANDIDATE_SOURCES.index("history")
NEIGHBOURS_SOURCE = CANDIDATE_SOURCES.index("neighbours")
TRENDING_SOURCE = CANDIDATE_SOURCES.index("trending")

# An item from the network is attributed to the most similar of this many recent events, if the cosine is high enough.
RECENT_EVENT_COUNT = 20
MIN_SOURCE_COSINE = 0.3
# A purchase interval is reported if there are this many gaps between purchases, the longest is at most this many times
# the shortest, and at most this many intervals have passed since the last purchase.
MIN_GAP_COUNT = 2
MAX_GAP_RATIO = 2
MAX_ELAPSED_INTERVALS = 3


class EventFeedback(NamedTuple):
    """What the behaviours of a batch of histories say about their items. None saves the ops for an empty value."""

    is_purchase: tf.Tensor | None  # [event_count]; None if the target behaviour is not a purchase
    rejected_pairs: UserItemPairs | None  # those with a negative event, such as a low rating; they may repeat


class Reasons(NamedTuple):
    """Every tensor is [batch_size, k]."""

    source_indices: tf.Tensor  # in `CANDIDATE_SOURCES`
    event_indices: tf.Tensor  # in the history batch, or -1
    interval_seconds: tf.Tensor  # the mean time between the user's regular purchases of the item, or 0


def find_reasons(
    history: HistoryBatch,
    feedback: EventFeedback,
    feature_extractor: FeatureExtractor | None,
    item_table: ItemTable,
    unit_embeddings: tf.Variable,
    item_indices: tf.Tensor,
    source_indices: tf.Tensor,
) -> Reasons:
    """Return the reasons for the recommended `item_indices` [batch_size, k], which are padded with -1.

    `source_indices` gives the source that ranked each item highest. `feature_extractor` is None without a ranker.
    No reason names an item that the user has rejected, or one that is not for sale, such as postage.
    """
    pairs = UserItemPairs.from_padded(item_indices)
    pair_coordinates = tf.where(item_indices >= 0)

    def scatter_to_padded(pair_values: tf.Tensor, padding: float) -> tf.Tensor:
        return tf.tensor_scatter_nd_update(tf.fill(tf.shape(item_indices), padding), pair_coordinates, pair_values)

    event_pair_indices = history.pairs.find_in(pairs)
    is_source_event = item_table.contains(history.item_indices) & item_table.is_available(history.item_indices)
    if feedback.rejected_pairs is not None:
        distinct_rejected_pairs, _ = feedback.rejected_pairs.deduplicate()
        is_rejected = history.pairs.find_in(distinct_rejected_pairs) >= 0
        event_pair_indices = tf.where(is_rejected, -1, event_pair_indices)
        is_source_event &= ~is_rejected

    similar_events, cosines = _find_most_similar_events(history, is_source_event, unit_embeddings, item_indices)
    has_similar_event = (item_indices >= 0) & (source_indices == NETWORK_SOURCE) & (cosines >= MIN_SOURCE_COSINE)
    event_indices = tf.where(has_similar_event, similar_events, -1)
    if feature_extractor is not None:
        linked_events = feature_extractor.neighbour_features.find_source_events(pairs, is_source_event)
        event_indices = tf.where(
            source_indices == NEIGHBOURS_SOURCE, scatter_to_padded(linked_events, -1), event_indices
        )
        # For a user without a history, the network returns popular items, most of which are trending too.
        has_empty_history = (history.row_splits[1:] == history.row_splits[:-1])[:, None]
        trending_ranks = find_key_indices(pairs.item_indices, feature_extractor.trending_item_indices)
        is_trending = scatter_to_padded(trending_ranks, -1) >= 0
        source_indices = tf.where(has_empty_history & is_trending, TRENDING_SOURCE, source_indices)

    # An item of the history is attributed to its own last event, whichever source ranked it highest.
    last_events = tf.math.unsorted_segment_max(history.event_indices, event_pair_indices, pairs.pair_count)
    last_events = scatter_to_padded(last_events, -1)
    in_history = last_events >= 0
    if feedback.is_purchase is None:
        intervals = tf.zeros_like(item_indices, tf.float32)
    else:
        purchase_pair_indices = tf.where(feedback.is_purchase, event_pair_indices, -1)
        intervals = scatter_to_padded(_compute_regular_intervals(history, pairs, purchase_pair_indices), 0.0)
    return Reasons(
        source_indices=tf.where(in_history, HISTORY_SOURCE, source_indices),
        event_indices=tf.where(in_history, last_events, event_indices),
        interval_seconds=intervals,
    )


def _find_most_similar_events(
    history: HistoryBatch, event_mask: tf.Tensor, unit_embeddings: tf.Variable, item_indices: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return, for each of `item_indices`, the user's recent event with the most similar item, and that cosine.

    Only the events where `event_mask` [event_count] is true are considered.
    """
    recent_events = find_true_indices(event_mask & (history.later_event_counts < RECENT_EVENT_COUNT))
    padded_events = pad_by_user(recent_events, tf.gather(history.user_indices, recent_events), history.batch_size, -1)
    event_embeddings = gather_or_unknown(unit_embeddings, gather_or_zeros(history.item_indices, padded_events))
    item_embeddings = gather_or_unknown(unit_embeddings, tf.maximum(item_indices, 0))
    cosines = tf.matmul(item_embeddings, event_embeddings, transpose_b=True)  # [batch_size, k, recent_event_count]
    cosines = tf.where(padded_events[:, None] >= 0, cosines, -1.0)
    return tf.gather(padded_events, tf.argmax(cosines, 2, tf.int32), batch_dims=1), tf.reduce_max(cosines, 2)


def _compute_regular_intervals(history: HistoryBatch, pairs: UserItemPairs, pair_indices: tf.Tensor) -> tf.Tensor:
    """Return the mean gap in seconds between the purchases of each of `pairs` that is still bought regularly, or 0.

    `pair_indices` [event_count] is each purchase's index in `pairs`, and -1 for every other event.
    """
    purchases = find_true_indices(pair_indices >= 0)
    # `top_k` is stable, so each pair's purchases stay in time order.
    order = tf.math.top_k(-tf.gather(pair_indices, purchases), tf.size(purchases)).indices
    purchases = tf.gather(purchases, order)
    purchase_pair_indices = tf.gather(pair_indices, purchases)
    ages = tf.gather(history.age_seconds, purchases)

    gaps = ages[:-1] - ages[1:]
    is_gap = (purchase_pair_indices[:-1] == purchase_pair_indices[1:]) & (gaps >= MIN_REPURCHASE_INTERVAL_SECONDS)
    gap_pair_indices = tf.where(is_gap, purchase_pair_indices[1:], -1)
    pair_count = pairs.pair_count
    gap_counts = tf.math.unsorted_segment_sum(cast_to_float(is_gap), gap_pair_indices, pair_count)
    intervals = tf.math.divide_no_nan(tf.math.unsorted_segment_sum(gaps, gap_pair_indices, pair_count), gap_counts)
    min_gaps = tf.math.unsorted_segment_min(gaps, gap_pair_indices, pair_count)
    max_gaps = tf.math.unsorted_segment_max(gaps, gap_pair_indices, pair_count)
    is_regular = (gap_counts >= MIN_GAP_COUNT) & (max_gaps / MAX_GAP_RATIO <= min_gaps)

    last_ages = tf.math.unsorted_segment_min(ages, purchase_pair_indices, pair_count)
    elapsed_seconds = last_ages + tf.gather(history.unclipped_idle_seconds, pairs.user_indices)
    return tf.where(is_regular & (elapsed_seconds <= MAX_ELAPSED_INTERVALS * intervals), intervals, 0.0)
