"""Conversion of `Maint`'s padded features to the packed batch format, in TensorFlow ops."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.xla import select_active_indices
from facetrec.models.maint.hyperparameters import MaintHyperparameters
from facetrec.models.maint.sequence_batch import (
    INTERVAL_BOUNDARIES_SECONDS,
    SEPARATOR_ITEM,
    SequenceBatch,
    SoftmaxTargets,
)

FEATURE_NAMES = ("items", "behaviors", "timestamps")


class PaddedEvents(NamedTuple):
    """Each user's events in time order, followed by padding. All tensors are [batch_size, length]."""

    items: tf.Tensor  # 0 for padding
    behaviors: tf.Tensor  # indices from 0
    intervals: tf.Tensor  # bucket indices
    is_purchase: tf.Tensor
    history_ends: tf.Tensor  # the number of events with a strictly earlier timestamp


def parse_features(features: Any, hyperparameters: MaintHyperparameters) -> PaddedEvents:
    """Validate `features`, sort each row by timestamp, and move its padding to the end."""
    items, behaviors, timestamps = _validate_features(features)
    is_event = items != 0
    range_checks = [
        _assert_in_range("items", items, is_event, "item_count", hyperparameters.item_count),
        _assert_in_range("behaviors", behaviors, is_event, "behavior_count", hyperparameters.behavior_count),
    ]
    with tf.control_dependencies(range_checks):
        timestamps = tf.where(is_event, timestamps, tf.reduce_max(timestamps) + 1)
        behaviors = tf.where(is_event, behaviors, 1)

    order = tf.argsort(timestamps, stable=True)
    items = tf.cast(tf.gather(items, order, batch_dims=1), tf.int32)
    behaviors = tf.cast(tf.gather(behaviors, order, batch_dims=1), tf.int32)
    timestamps = tf.gather(timestamps, order, batch_dims=1)
    return PaddedEvents(
        items=items,
        behaviors=behaviors - 1,
        intervals=_bucketize_intervals(timestamps),
        is_purchase=(items > 0) & (behaviors == hyperparameters.target_behavior),
        history_ends=tf.searchsorted(timestamps, timestamps, side="left"),
    )


def build_prediction_batch(events: PaddedEvents, max_length: int) -> SequenceBatch:
    """Return a batch with one target for each user, after their last event."""
    lengths = tf.reduce_sum(tf.cast(events.items > 0, tf.int32), 1)
    user_indices = tf.range(tf.size(lengths))
    return _build_sequence_batch(events, user_indices, lengths, user_indices, lengths, max_length)


def build_training_batch(
    events: PaddedEvents, hyperparameters: MaintHyperparameters
) -> tuple[SequenceBatch, SoftmaxTargets]:
    """Return a batch in which the events are the targets, with weights that sum to 1.

    A purchase has the relative weight 1. Any other event has `support_weight`, unless its history is empty. A row
    that is longer than `max_length` is split into several windows, as the pipeline splits a long history.
    """
    max_length = hyperparameters.max_length
    batch_size, length = tf.unstack(tf.shape(events.items))
    has_history = (events.items > 0) & (events.history_ends > 0)
    weights = tf.where(events.is_purchase, 1.0, hyperparameters.support_weight * cast_to_float(has_history))
    target_indices = select_active_indices(weights > 0)

    def gather_targets(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(values, [-1]), target_indices)

    history_ends = gather_targets(tf.where(weights > 0, events.history_ends, 0))
    windows_per_user = (length + max_length - 1) // max_length
    window_count = batch_size * windows_per_user
    window_users = tf.range(window_count) // windows_per_user
    target_windows = target_indices // length * windows_per_user + tf.maximum(history_ends - 1, 0) // max_length
    # A window ends with the history of its last target.
    window_ends = tf.maximum(tf.math.unsorted_segment_max(history_ends, target_windows, window_count), 0)
    sequences = _build_sequence_batch(events, window_users, window_ends, target_windows, history_ends, max_length)

    target_items = gather_targets(events.items)
    negative_items, log_probability = _sample_negatives(hyperparameters.item_count, hyperparameters.negative_count)
    return sequences, SoftmaxTargets(
        target_items=target_items,
        target_weights=tf.math.divide_no_nan(gather_targets(weights), tf.reduce_sum(weights)),
        is_purchase=cast_to_float(gather_targets(events.is_purchase)),
        negative_items=negative_items,
        negative_log_probabilities=tf.fill(tf.shape(negative_items), log_probability),
        masked_pairs=_find_accidental_hits(target_items, negative_items, hyperparameters.item_count),
    )


def _validate_features(features: Any) -> list[tf.Tensor]:
    """Return the tensors for `FEATURE_NAMES` as int64, or raise a `ValueError` for a wrong key, dtype or shape."""
    if not isinstance(features, Mapping):
        raise ValueError(
            f"`features` must be a dict with the keys {list(FEATURE_NAMES)}; received a {type(features).__name__}."
        )
    missing_names = [name for name in FEATURE_NAMES if name not in features]
    if missing_names:
        raise ValueError(f"`features` lacks the keys {missing_names}; received the keys {list(features)}.")

    tensors = {}
    for name in FEATURE_NAMES:
        if isinstance(features[name], tf.RaggedTensor):
            raise ValueError(f"`features[{name!r}]` must be padded with 0; received a RaggedTensor. Call to_tensor().")
        tensor = tf.convert_to_tensor(features[name])
        if not tensor.dtype.is_integer or tensor.shape.rank != 2:
            raise ValueError(
                f"`features[{name!r}]` must hold integers of shape [batch_size, length]; "
                f"received dtype {tensor.dtype.name} and shape {tensor.shape}."
            )
        tensors[name] = tf.cast(tensor, tf.int64)
    if not all(tensor.shape.is_compatible_with(tensors["items"].shape) for tensor in tensors.values()):
        shapes = {name: tensor.shape.as_list() for name, tensor in tensors.items()}
        raise ValueError(f"All features must have the same shape; received {shapes}.")
    return list(tensors.values())


def _assert_in_range(name: str, ids: tf.Tensor, is_event: tf.Tensor, limit_name: str, limit: int) -> tf.Operation:
    """Return an op that fails unless the `ids` of all events are between 1 and `limit`. XLA drops assertions."""
    is_invalid = is_event & ((ids < 1) | (ids > limit))
    first_invalid_id = tf.gather(tf.reshape(ids, [-1]), tf.argmax(tf.cast(tf.reshape(is_invalid, [-1]), tf.int32)))
    message = f"`{name}` must be between 1 and {limit_name}={limit}, except in padding; received"
    return tf.debugging.Assert(~tf.reduce_any(is_invalid), [message, first_invalid_id])


def _bucketize_intervals(timestamps: tf.Tensor) -> tf.Tensor:
    """Return the bucket of the time since each event's predecessor. A row's first event gets the last bucket."""
    intervals = cast_to_float(timestamps[:, 1:] - timestamps[:, :-1])
    intervals = tf.pad(intervals, [[0, 0], [1, 0]], constant_values=INTERVAL_BOUNDARIES_SECONDS[-1])
    return tf.reduce_sum(tf.cast(intervals[..., None] >= INTERVAL_BOUNDARIES_SECONDS, tf.int32), -1)


def _build_sequence_batch(
    events: PaddedEvents,
    window_users: tf.Tensor,
    window_ends: tf.Tensor,
    query_windows: tf.Tensor,
    history_ends: tf.Tensor,
    max_length: int,
) -> SequenceBatch:
    """Return a batch with one row for each window and one target for each query.

    Window i holds the last `max_length` events, and the last `max_length` purchases, before the index `window_ends[i]`
    in the row `window_users[i]`. Query j reads the events of `query_windows[j]` before the index `history_ends[j]`.
    """
    window_starts = tf.maximum(window_ends - max_length, 0)
    purchases_first = tf.argsort(tf.cast(~events.is_purchase, tf.int32), stable=True)
    purchased_items = tf.gather(events.items, purchases_first, batch_dims=1)
    purchases_before = tf.pad(tf.cumsum(tf.cast(events.is_purchase, tf.int32), 1), [[0, 0], [1, 0]])
    purchase_ends = tf.gather_nd(purchases_before, tf.stack([window_users, window_ends], 1))
    purchase_starts = tf.maximum(purchase_ends - max_length, 0)
    query_users = tf.gather(window_users, query_windows)
    query_purchase_ends = tf.gather_nd(purchases_before, tf.stack([query_users, history_ends], 1))

    def gather_windows(values: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor, fill_value: int = 0) -> tf.Tensor:
        """Return [window_count, 1 + max_length]: a separator, the values in `[starts, ends)`, and padding."""
        indices = starts[:, None] + tf.range(max_length)
        is_in_window = indices < ends[:, None]
        window_values = tf.gather(tf.gather(values, window_users), tf.where(is_in_window, indices, 0), batch_dims=1)
        return tf.pad(tf.where(is_in_window, window_values, fill_value), [[0, 0], [1, 0]], constant_values=fill_value)

    return SequenceBatch(
        items=gather_windows(events.items, window_starts, window_ends, SEPARATOR_ITEM),
        behaviors=gather_windows(events.behaviors, window_starts, window_ends),
        intervals=gather_windows(events.intervals, window_starts, window_ends),
        purchases=gather_windows(purchased_items, purchase_starts, purchase_ends, SEPARATOR_ITEM),
        query_rows=query_windows,
        separator_steps=tf.zeros_like(query_windows),
        history_lengths=tf.maximum(history_ends - tf.gather(window_starts, query_windows), 0),
        purchase_rows=query_windows,
        last_purchase_steps=tf.maximum(query_purchase_ends - tf.gather(purchase_starts, query_windows), 0),
        target_queries=tf.range(tf.size(query_windows)),
    )


def _sample_negatives(item_count: int, negative_count: int | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Return item 0 followed by distinct, uniformly sampled items, and the log probability of an item being sampled."""
    items = tf.range(1, item_count + 1)
    if negative_count is None or negative_count >= item_count:
        return tf.pad(items, [[1, 0]]), tf.constant(0.0)
    sampled_items = tf.random.shuffle(items)[:negative_count]
    return tf.pad(sampled_items, [[1, 0]]), tf.math.log(negative_count / item_count)


def _find_accidental_hits(target_items: tf.Tensor, negative_items: tf.Tensor, item_count: int) -> tf.Tensor:
    """Return [target_count, 2]: each target's index, and the index of its item among the negatives or else 0."""
    negative_index_by_item = tf.scatter_nd(negative_items[:, None], tf.range(tf.size(negative_items)), [item_count + 1])
    return tf.stack([tf.range(tf.size(target_items)), tf.gather(negative_index_by_item, target_items)], 1)
