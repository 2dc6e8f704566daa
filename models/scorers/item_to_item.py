"""Item-to-item counts: which items follow an item, precede it, and occur close to it in time."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from facetrec.config.ranker import ScorerSettings
from facetrec.models.base.array_module import ArrayModule, gather_rows
from facetrec.models.base.sparse_ops import (
    UserItemPairs,
    compute_clipped_exp,
    expand_ragged_ranges,
    find_true_indices,
    gather_or_unknown,
)
from facetrec.models.scorers.history import SESSION_SECONDS, HistoryBatch, Interactions
from facetrec.models.scorers.sparse_matrices import select_top_per_row
from facetrec.schema.units import SECONDS_PER_DAY

# Each later step multiplies an event's weight by these, which favour the last step, the last few, and all recent ones.
STEP_DECAYS = (0.1, 0.7, 0.97)
MAX_PAIR_COUNT = 16_000_000  # whatever the catalogue's size; this is half a GiB in a served model
_EVENT_COUNT_SMOOTHING = 3

# The count types, which are the rows of `_PairCounts.counts`. Each says how the second item relates to the first.
_NEXT = 0
_FOLLOWS = 1
_SAME_SESSION = 2
_SAME_DAYS = 3
_PRECEDES = 4
_COUNT_TYPE_COUNT = 5


class _PairCounts(NamedTuple):
    keys: np.ndarray  # int64 [pair_count]: first_item_index * item_count + second_item_index
    counts: np.ndarray  # float32 [_COUNT_TYPE_COUNT, pair_count]

    def select(self, indices: np.ndarray) -> "_PairCounts":
        return _PairCounts(self.keys[indices], self.counts[:, indices])


class ItemToItem(ArrayModule):
    """The strongest links from each item to its neighbours, as a sparse matrix."""

    link_ranges: tf.Variable  # [item_count, 2]: the start and the end of each item's links
    neighbour_indices: tf.Variable  # [link_count]
    link_features: tf.Variable  # [link_count, 7]: the first column is the link's strength

    def __init__(self, settings: ScorerSettings) -> None:
        super().__init__()
        self.neighbour_count = settings.neighbours
        self.window_size = settings.reach
        self.recent_event_count = settings.recent

    def fit(self, partitions: Iterable[Interactions], item_count: int) -> None:
        """Count the item pairs of `partitions`, each of which holds all the events of its users."""
        if not self.neighbour_count:
            partitions = ()
        pairs, event_counts = self._count_partitions(partitions, item_count)
        link_features = _compute_link_features(pairs, event_counts)
        selected = select_top_per_row(pairs.keys // item_count, link_features[:, 0], self.neighbour_count)
        first_items, second_items = np.divmod(pairs.keys[selected], item_count)
        row_splits = np.searchsorted(first_items, np.arange(item_count + 1)).astype(np.int32)
        self.store_arrays(
            link_ranges=np.c_[row_splits[:-1], row_splits[1:]],
            neighbour_indices=second_items.astype(np.int32),
            link_features=link_features[selected],
        )

    def _count_partitions(self, partitions: Iterable[Interactions], item_count: int) -> tuple[_PairCounts, np.ndarray]:
        """Return the pair counts of all partitions, and each item's event count."""
        # The first chunk holds the merged counts, and each further chunk those of one partition.
        chunks = [_PairCounts(np.zeros(0, np.int64), np.zeros((_COUNT_TYPE_COUNT, 0), np.float32))]
        event_counts = np.zeros(item_count)
        for interactions in partitions:
            # Merging only once the pairs have doubled keeps time linear in the log, and memory in the catalogue.
            if sum(len(chunk.keys) for chunk in chunks[1:]) > len(chunks[0].keys):
                merged = _limit_pair_count(_merge_chunks(chunks), event_counts)
                if len(merged.keys) > 4 * self.neighbour_count * item_count:
                    strengths = _compute_link_features(merged, event_counts)[:, 0]
                    selected = select_top_per_row(merged.keys // item_count, strengths, 2 * self.neighbour_count)
                    merged = merged.select(selected)
                chunks = [merged]
            event_counts += np.bincount(interactions.item_indices, minlength=item_count)
            chunks.append(_count_pairs(interactions, item_count, self.window_size))
        return _limit_pair_count(_merge_chunks(chunks), event_counts), event_counts


class NeighbourFeatures:
    """The neighbours of the recent events of a batch of histories.

    An *entry* is one recent event with one link of its item. `pairs` are the distinct users and neighbours.
    """

    def __init__(self, item_to_item: ItemToItem, history: HistoryBatch) -> None:
        recent_events = find_true_indices(history.later_event_counts < item_to_item.recent_event_count)
        user_indices = tf.gather(history.user_indices, recent_events)
        step_counts = tf.gather(history.later_step_counts, recent_events)
        weights = compute_clipped_exp(step_counts[:, None] * np.log(STEP_DECAYS).tolist())
        weight_totals = tf.math.unsorted_segment_sum(weights, user_indices, history.batch_size)
        self._recent_weights = weights * tf.math.rsqrt(tf.gather(weight_totals, user_indices))  # [recent_count, 3]

        link_ranges = gather_or_unknown(item_to_item.link_ranges, tf.gather(history.item_indices, recent_events))
        self._entry_recent_indices, link_indices = expand_ragged_ranges(link_ranges[:, 0], link_ranges[:, 1])
        self._entry_event_indices = tf.gather(recent_events, self._entry_recent_indices)
        entry_pairs = UserItemPairs(
            tf.gather(user_indices, self._entry_recent_indices),
            gather_rows(item_to_item.neighbour_indices, link_indices),
        )
        self.pairs, self._entry_pair_indices = entry_pairs.deduplicate()
        self._entry_features = gather_rows(item_to_item.link_features, link_indices)
        entry_weights = tf.gather(tf.reduce_sum(self._recent_weights, 1), self._entry_recent_indices)
        self._entry_strengths = self._entry_features[:, 0] * entry_weights

    def compute_retrieval_scores(self) -> tf.Tensor:
        """Return the weighted sum of the link strengths of each of `pairs`."""
        return tf.math.unsorted_segment_sum(self._entry_strengths, self._entry_pair_indices, self.pairs.pair_count)

    def compute_features(self, candidates: UserItemPairs) -> tf.Tensor:
        """Return log(1 + Σ_event weight · link feature) for distinct `candidates`, for each decay and link feature."""
        entry_indices, candidate_indices = self._match_entries(candidates)
        weights = tf.gather(self._recent_weights, tf.gather(self._entry_recent_indices, entry_indices))
        terms = weights[..., None] * tf.gather(self._entry_features, entry_indices)[:, None]
        terms = tf.reshape(terms, [-1, len(STEP_DECAYS) * self._entry_features.shape[1]])
        return tf.math.log1p(tf.math.unsorted_segment_sum(terms, candidate_indices, candidates.pair_count))

    def find_source_events(self, candidates: UserItemPairs, event_mask: tf.Tensor) -> tf.Tensor:
        """Return the index of the event with the strongest link to each of the distinct `candidates`, or -1.

        Only the events where `event_mask` [event_count] is true are considered.
        """
        entry_indices, candidate_indices = self._match_entries(candidates)
        candidate_count = candidates.pair_count
        event_indices = tf.gather(self._entry_event_indices, entry_indices)
        is_considered = tf.gather(event_mask, event_indices)
        strengths = tf.where(is_considered, tf.gather(self._entry_strengths, entry_indices), -1.0)
        max_strengths = tf.math.unsorted_segment_max(strengths, candidate_indices, candidate_count)
        is_strongest = strengths >= tf.gather(max_strengths, candidate_indices)
        event_indices = tf.where(is_strongest & is_considered, event_indices, -1)
        return tf.maximum(tf.math.unsorted_segment_max(event_indices, candidate_indices, candidate_count), -1)

    def _match_entries(self, candidates: UserItemPairs) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the indices of the entries that link to one of `candidates`, and each one's candidate index."""
        candidate_indices = tf.gather(self.pairs.find_in(candidates), self._entry_pair_indices)
        entry_indices = find_true_indices(candidate_indices >= 0)
        return entry_indices, tf.gather(candidate_indices, entry_indices)


def _count_pairs(interactions: Interactions, item_count: int, window_size: int) -> _PairCounts:
    """Count, in both directions, the pairs of different items at most `window_size` events apart in a history."""
    users = interactions.user_indices
    items = interactions.item_indices
    user_weights = (np.bincount(users)[users] ** -0.5).astype(np.float32)  # a very active user counts for less
    keys_by_distance = []
    counts_by_distance = []
    for distance in range(1, window_size + 1):
        is_pair = (users[distance:] == users[:-distance]) & (items[distance:] != items[:-distance])
        first_events = np.flatnonzero(is_pair)
        second_events = first_events + distance
        gap_seconds = interactions.timestamps[second_events] - interactions.timestamps[first_events]
        counts = _weight_pairs(gap_seconds.astype(np.float32), user_weights[first_events], distance, window_size)
        counts_by_distance.append(counts)
        keys_by_distance.append(items[first_events].astype(np.int64) * item_count + items[second_events])
    forward = _sum_by_key(np.concatenate(keys_by_distance), np.concatenate(counts_by_distance, 1))

    backward_keys = forward.keys % item_count * item_count + forward.keys // item_count
    backward_counts = forward.counts[[_NEXT, _PRECEDES, _SAME_SESSION, _SAME_DAYS, _FOLLOWS]]
    backward_counts[_NEXT] = 0
    return _sum_by_key(np.r_[forward.keys, backward_keys], np.c_[forward.counts, backward_counts])


def _weight_pairs(gap_seconds: np.ndarray, user_weights: np.ndarray, distance: int, window_size: int) -> np.ndarray:
    """Return the [count_type, pair_count] contributions of pairs of events that are `distance` events apart."""
    # Events that share a timestamp have no order: each follows the other with half the weight, and neither is next.
    is_tied = gap_seconds == 0
    next_counts = ~is_tied * np.float32(0.5 ** (distance - 1))
    follow_counts = np.where(is_tied, np.float32(0.5 * window_size**-0.5), np.float32(distance**-0.5))
    same_session_counts = user_weights / (1 + gap_seconds / SESSION_SECONDS)
    same_days_counts = user_weights / np.sqrt(1 + gap_seconds / SECONDS_PER_DAY)
    return np.array([next_counts, follow_counts, same_session_counts, same_days_counts, follow_counts * is_tied])


def _sum_by_key(keys: np.ndarray, counts: np.ndarray) -> _PairCounts:
    key_indices, distinct_keys = pd.factorize(keys)
    sums = [np.bincount(key_indices, type_counts, len(distinct_keys)) for type_counts in counts]
    return _PairCounts(distinct_keys, np.array(sums, np.float32))


def _merge_chunks(chunks: list[_PairCounts]) -> _PairCounts:
    nonempty_chunks = [chunk for chunk in chunks if len(chunk.keys)]
    if not nonempty_chunks:
        return chunks[0]
    if len(nonempty_chunks) == 1:
        return nonempty_chunks[0]
    keys, counts = zip(*nonempty_chunks, strict=True)
    return _sum_by_key(np.concatenate(keys), np.concatenate(counts, 1))


def _limit_pair_count(pairs: _PairCounts, event_counts: np.ndarray) -> _PairCounts:
    """Keep the `MAX_PAIR_COUNT` pairs with the highest counts, relative to the event count of their first item."""
    if len(pairs.keys) <= MAX_PAIR_COUNT:
        return pairs
    totals = pairs.counts[_NEXT] + pairs.counts[_FOLLOWS] + pairs.counts[_PRECEDES]
    scores = totals / np.sqrt(event_counts + _EVENT_COUNT_SMOOTHING)[pairs.keys // len(event_counts)]
    return pairs.select(np.argpartition(-scores, MAX_PAIR_COUNT)[:MAX_PAIR_COUNT])


def _compute_link_features(pairs: _PairCounts, event_counts: np.ndarray) -> np.ndarray:
    """Return [pair_count, 7]: the link's strength, the three similarities whose sum it is, and three log counts.

    Each similarity is scaled to a mean of 1. The logarithms make one strong link count for less than many weak ones.
    """
    counts = pairs.counts
    smoothed_counts = (event_counts + _EVENT_COUNT_SMOOTHING).astype(np.float32)
    first_counts, second_counts = (smoothed_counts[items] for items in np.divmod(pairs.keys, len(event_counts)))
    similarities = [
        (counts[_NEXT] + 0.3 * counts[_FOLLOWS]) / first_counts,
        counts[_SAME_SESSION] / np.sqrt(first_counts * second_counts),
        counts[_SAME_DAYS] / np.sqrt(first_counts * np.sqrt(second_counts)),
    ]
    similarities = [values * (len(values) / (values.sum() or 1)) for values in similarities]
    log_counts = [np.log1p(2 * counts[_NEXT]), np.log1p(counts[_FOLLOWS]), np.log1p(counts[_PRECEDES])]
    return np.stack([sum(similarities), *similarities, *log_counts], 1)
