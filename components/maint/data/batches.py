"""Building MAINT's packed training batches from users' events."""

import math
from collections.abc import Iterator

import numpy as np

from facetrec.components.maint.data.packing import PackedSequences
from facetrec.components.maint.data.sampling import compute_user_weights
from facetrec.components.maint.data.sequences import EventSequences
from facetrec.config.maint import MaintSettings
from facetrec.models.maint.sequence_batch import SEPARATOR_ITEM, SequenceBatch, SoftmaxTargets

NEGATIVE_SAMPLING_EXPONENT = 0.75  # an item is sampled in proportion to its event count to this power


class BatchBuilder:
    """Selects targets, packs their histories and samples negatives. `event_counts` is indexed by item."""

    def __init__(self, settings: MaintSettings, event_counts: np.ndarray) -> None:
        self.settings = settings
        self.item_count = len(event_counts)
        # The ranker scores the items of this many latest events, so the network need not learn them.
        self.recent_event_count = settings.memory if settings.ranker.enabled else 0

        self.active_items = np.flatnonzero(event_counts).astype(np.int32)
        sampling_weights = event_counts[self.active_items] ** NEGATIVE_SAMPLING_EXPONENT
        self.cumulative_probabilities = np.cumsum(sampling_weights) / sampling_weights.sum()
        # The log probability of being among a batch's negatives, for the logQ correction.
        self.log_probabilities = np.zeros(self.item_count, np.float32)
        self.negative_count = None  # the full softmax
        if settings.negatives and len(self.active_items) > settings.negatives:
            self.negative_count = settings.negatives
            log_miss_probabilities = -self.negative_count * sampling_weights / sampling_weights.sum()
            self.log_probabilities[self.active_items] = np.log(-np.expm1(log_miss_probabilities))

    def iterate_batches(self, events: EventSequences, random: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
        """Yield every target once, in batches for `Maint.compute_batch_loss`.

        Windows are shuffled, but the targets of one window stay adjacent, so that the LSTMs run once for all of them.
        """
        assert self.settings.batch_size
        target_indices, weights = self.select_targets(events)
        if not len(target_indices):
            return
        window_ids = self._assign_windows(events, target_indices, random)
        sort_order = np.argsort(window_ids, kind="stable")
        batch_count = math.ceil(len(sort_order) / self.settings.batch_size)
        mean_weight = weights.mean()
        for batch_indices in np.array_split(sort_order, batch_count):
            batch_targets = target_indices[batch_indices]
            batch_weights = weights[batch_indices] / (mean_weight * len(batch_indices))
            sequences = self.build_sequence_batch(events, batch_targets, window_ids[batch_indices])
            softmax_targets = self._build_softmax_targets(events, batch_targets, batch_weights, random)
            yield sequences._asdict() | softmax_targets._asdict()

    def select_targets(self, events: EventSequences, mask: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the events within `mask` that the softmax is trained on, and their weights.

        With a ranker, these are only the events whose item is not in the recent history.
        """
        has_history = events.history_ends > events.history_starts
        support_weights = np.float32(self.settings.support_weight) * has_history
        weights = np.where(self.get_purchase_labels(events), np.float32(1), support_weights)
        weights *= (events.item_indices > 0) & mask
        if self.recent_event_count:
            weights *= events.is_new_item(self.recent_event_count)
        target_indices = np.flatnonzero(weights)
        user_weights = compute_user_weights(events.user_indices[target_indices], self.settings.balance)
        return target_indices, weights[target_indices] * user_weights

    def get_purchase_labels(self, events: EventSequences) -> np.ndarray:
        """Return whether each event counts as a purchase. With a ranker, an event that leads to a purchase does too."""
        return events.leads_to_purchase if self.settings.ranker.enabled else events.is_purchase

    def build_sequence_batch(
        self, events: EventSequences, target_indices: np.ndarray, window_ids: np.ndarray
    ) -> SequenceBatch:
        """Pack the histories of the events at `target_indices`, as NumPy arrays.

        Targets with the same window id must be adjacent and in time order. Their window ends with the history of the
        last of them.
        """
        max_length = self.settings.length
        history_ends = events.history_ends[target_indices]
        is_first_in_window = np.diff(window_ids, prepend=-1) != 0
        is_last_in_window = np.roll(is_first_in_window, -1)
        user_starts = events.history_starts[target_indices][is_last_in_window]
        window_ends = history_ends[is_last_in_window]
        windows = PackedSequences(np.maximum(user_starts, window_ends - max_length), window_ends, max_length)

        purchase_ends = events.purchases_before[window_ends]
        purchase_starts = np.maximum(events.purchases_before[user_starts], purchase_ends - max_length)
        purchase_windows = PackedSequences(purchase_starts, purchase_ends, max_length)

        is_first_in_query = is_first_in_window | (np.diff(history_ends, prepend=-1) != 0)
        query_windows = (np.cumsum(is_first_in_window) - 1)[is_first_in_query]
        query_ends = history_ends[is_first_in_query]
        purchase_lengths = np.maximum(events.purchases_before[query_ends] - purchase_starts[query_windows], 0)
        sequences = SequenceBatch(
            items=windows.pack_values(events.item_indices, SEPARATOR_ITEM),
            behaviors=windows.pack_values(events.behavior_indices),
            intervals=windows.pack_values(events.intervals),
            purchases=purchase_windows.pack_values(events.purchased_items, SEPARATOR_ITEM),
            query_rows=windows.rows[query_windows],
            separator_steps=windows.separator_steps[query_windows],
            history_lengths=np.maximum(query_ends - windows.starts[query_windows], 0),
            purchase_rows=purchase_windows.rows[query_windows],
            last_purchase_steps=purchase_windows.separator_steps[query_windows] + purchase_lengths,
            target_queries=np.cumsum(is_first_in_query) - 1,
        )
        return SequenceBatch(*(values.astype(np.int32) for values in sequences))

    def _assign_windows(
        self, events: EventSequences, target_indices: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """Return a window id for each target. The ids are in random order.

        A long history is split at a random offset in each epoch, so that a target is seen with more and less history.
        """
        max_length = self.settings.length
        user_lengths = np.bincount(events.user_indices)
        user_offsets = np.where(user_lengths > max_length, random.integers(max_length, size=len(user_lengths)), 0)
        last_history_positions = np.maximum(events.history_ends - 1 - events.history_starts, 0)
        window_numbers = (last_history_positions + user_offsets[events.user_indices]) // max_length
        window_keys = events.history_starts + window_numbers
        _, window_ids = np.unique(window_keys[target_indices], return_inverse=True)
        return random.permutation(window_ids.max() + 1)[window_ids]

    def _sample_negatives(self, random: np.random.Generator) -> np.ndarray:
        """Return item 0, which is padding, followed by the batch's distinct negatives."""
        negative_items = self.active_items
        if self.negative_count:
            sampled_indices = np.searchsorted(self.cumulative_probabilities, random.random(self.negative_count))
            negative_items = self.active_items[np.unique(np.minimum(sampled_indices, len(self.active_items) - 1))]
        return np.r_[np.int32(0), negative_items]

    def _build_softmax_targets(
        self, events: EventSequences, target_indices: np.ndarray, weights: np.ndarray, random: np.random.Generator
    ) -> SoftmaxTargets:
        target_items = events.item_indices[target_indices]
        negative_items = self._sample_negatives(random)

        # Neither a target's own item nor an item in its recent history is one of its negatives.
        recent_targets, recent_items = events.get_recent_items(target_indices, self.recent_event_count)
        negative_index_by_item = np.zeros(self.item_count, np.int32)
        negative_index_by_item[negative_items] = np.arange(len(negative_items))
        masked_targets = np.r_[np.arange(len(target_indices)), recent_targets]
        masked_negatives = negative_index_by_item[np.r_[target_items, recent_items]]
        masked_pairs = np.stack([masked_targets, masked_negatives], 1, dtype=np.int32)
        return SoftmaxTargets(
            target_items=target_items,
            target_weights=weights,
            is_purchase=self.get_purchase_labels(events)[target_indices].astype(np.float32),
            negative_items=negative_items,
            negative_log_probabilities=self.log_probabilities[negative_items],
            masked_pairs=masked_pairs.compress(masked_negatives > 0, axis=0),
        )
