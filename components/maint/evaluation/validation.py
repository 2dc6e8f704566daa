"""MAINT's validation loss, on held-out targets with the histories that requests would have."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from facetrec.components.maint.data.batches import BatchBuilder
from facetrec.components.maint.data.sampling import compute_user_weights, subsample_by_weight
from facetrec.components.maint.data.sequences import EventSequences
from facetrec.models.base.ops import cast_to_float
from facetrec.models.maint.network import Maint
from facetrec.models.maint.sequence_batch import SequenceBatch

MAX_TARGETS_PER_PARTITION = 3000
MIN_TARGET_COUNT = MAX_TARGETS_PER_PARTITION // 2  # no further partition is read once there are more than this
MAX_LOGITS_PER_CHUNK = 1 << 23
LOGIT_TOLERANCE = 1e-4  # for the rounding difference between two computations of one logit


class _ValidationBatch(NamedTuple):
    sequences: SequenceBatch
    # [target_count]
    target_items: np.ndarray
    weights: np.ndarray
    is_purchase: np.ndarray
    # The items in the targets' recent histories, as pairs of a target index and an item.
    recent_targets: np.ndarray
    recent_items: np.ndarray


class ValidationSet:
    """A fixed sample of the held-out targets in `partitions`, each with a window of its own."""

    def __init__(self, network: Maint, batch_builder: BatchBuilder, partitions: Iterable[EventSequences]) -> None:
        self.network = network
        self.batches: list[_ValidationBatch] = []
        random = np.random.default_rng(0)
        for events in partitions:
            target_indices, weights = batch_builder.select_targets(events, events.is_held_out)
            if len(target_indices):
                # With the training weights the exponents sum to 1, so every user counts equally, as in the gate.
                weights *= compute_user_weights(events.user_indices[target_indices], 1 - batch_builder.settings.balance)
                target_indices, weights = subsample_by_weight(
                    target_indices, weights, MAX_TARGETS_PER_PARTITION, random
                )
                self.batches.append(_build_batch(batch_builder, events, target_indices, weights))
            # Users are partitioned by a hash, so the first partitions are an unbiased sample.
            if sum(len(batch.target_items) for batch in self.batches) > MIN_TARGET_COUNT:
                break

    def compute_loss(self) -> float:
        """Return minus the logarithm of NDCG without a cutoff, after subtracting the gain of the last rank.

        Cross-entropy would stop training too early: it starts to rise while this loss still falls.
        """
        item_embeddings = self.network.compute_item_embeddings()
        min_gain = 1 / np.log2(2 + len(item_embeddings))
        total_gain = 0.0
        total_weight = 0.0
        for batch in self.batches:
            user_embeddings = self.network.encode_sequences(batch.sequences).user_embeddings
            queries = self.network.build_queries(user_embeddings, cast_to_float(batch.is_purchase))
            ranks = len(item_embeddings) - _count_lower_ranked_items(item_embeddings, queries, batch)
            total_gain += batch.weights @ (1 / np.log2(1 + ranks) - min_gain)
            total_weight += batch.weights.sum()
        return float(-np.log(total_gain / total_weight)) if total_weight else 0.0


def _build_batch(
    batch_builder: BatchBuilder, events: EventSequences, target_indices: np.ndarray, weights: np.ndarray
) -> _ValidationBatch:
    recent_targets, recent_items = events.get_recent_items(target_indices, batch_builder.recent_event_count)
    return _ValidationBatch(
        sequences=batch_builder.build_sequence_batch(events, target_indices, np.arange(len(target_indices))),
        target_items=events.item_indices[target_indices],
        weights=weights,
        is_purchase=batch_builder.get_purchase_labels(events)[target_indices],
        recent_targets=recent_targets,
        recent_items=recent_items,
    )


def _count_lower_ranked_items(item_embeddings: tf.Tensor, queries: tf.Tensor, batch: _ValidationBatch) -> np.ndarray:
    """Return, for each target, the number of items that have a lower logit or are in its recent history.

    One pass over `item_embeddings`, in chunks, serves all targets.
    """
    thresholds = np.sum(tf.gather(item_embeddings, batch.target_items) * queries, 1) - LOGIT_TOLERANCE
    counts = np.zeros(len(thresholds), np.int64)
    chunk_size = max(MAX_LOGITS_PER_CHUNK // len(thresholds), 1)
    for start in range(0, len(item_embeddings), chunk_size):
        end = start + chunk_size
        logits = tf.matmul(queries, item_embeddings[start:end], transpose_b=True)
        is_lower = (logits < thresholds[:, None]).numpy()
        is_in_chunk = (batch.recent_items >= start) & (batch.recent_items < end)
        is_lower[batch.recent_targets[is_in_chunk], batch.recent_items[is_in_chunk] - start] = True
        counts += [np.count_nonzero(row) for row in is_lower]
    return counts
