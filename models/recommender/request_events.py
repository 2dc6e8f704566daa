"""Converts the raw histories of a request to the events and the sequences that MAINT reads."""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from facetrec.models.base.assertions import assert_all_known
from facetrec.models.base.normalization import convert_to_seconds, normalize_behaviors
from facetrec.models.base.sparse_ops import (
    compute_row_splits,
    count_by_user,
    find_key_indices,
    find_true_indices,
    pad_by_user,
)
from facetrec.models.maint.event_order import compute_item_keys, compute_sort_keys
from facetrec.models.maint.sequence_batch import SequenceBatch
from facetrec.models.recommender.encoder import TransformEncoder
from facetrec.schema import columns as c

_MAX_BEHAVIORS_IN_ERROR = 50


class RequestEvents(NamedTuple):
    """A batch's events as the file reader would give them: [event_count], sorted by user and time, and distinct."""

    user_indices: tf.Tensor
    items: tf.Tensor  # ids, unless a caller has replaced them by indices
    behaviors: tf.Tensor  # names
    timestamps: tf.Tensor  # seconds

    @classmethod
    def from_padded(
        cls, items: tf.Tensor, behaviors: tf.Tensor, timestamps: tf.Tensor, behavior_aliases: Mapping[str, str]
    ) -> "RequestEvents":
        """Read three [batch_size, length] inputs. Events may be in any order, and one whose item is "" is padding.

        `behavior_aliases` maps each accepted name of a behaviour to its canonical name. Any other fails the request.
        """
        shape = tf.shape(items)
        batch_size = shape[0]
        length = shape[1]
        has_same_shape = tf.reduce_all((shape == tf.shape(behaviors)) & (shape == tf.shape(timestamps)))
        shape_assertion = tf.Assert(has_same_shape, ["items, behaviors and timestamps must have the same length"])
        with tf.control_dependencies([shape_assertion]):
            alias_indices = tf.reshape(_find_alias_indices(behaviors, list(behavior_aliases)), shape)

        choices = ", ".join(sorted(behavior_aliases)[:_MAX_BEHAVIORS_IN_ERROR])
        is_known = (alias_indices >= 0) | (items == "")
        behavior_assertion = assert_all_known(
            behaviors, is_known, "Unknown behaviour: ", f". It must be one of: {choices}"
        )
        with tf.control_dependencies([behavior_assertion]):
            behaviors = tf.gather(["", *behavior_aliases.values()], alias_indices + 1)
            timestamps = convert_to_seconds(timestamps)

        sort_keys = compute_sort_keys(compute_item_keys(items), behaviors, timestamps)
        sorted_columns = tf.math.top_k(-sort_keys, length).indices
        flat_indices = tf.reshape(sorted_columns + length * tf.range(batch_size)[:, None], [-1])
        sorted_fields = [tf.gather(tf.reshape(field, [-1]), flat_indices) for field in (items, behaviors, timestamps)]
        events = cls(flat_indices // tf.maximum(length, 1), *sorted_fields)

        equals_previous = tf.reduce_all([field[1:] == field[:-1] for field in events], 0)
        is_duplicate = tf.pad(equals_previous, [[1, 0]])[: tf.size(flat_indices)]
        return events.select((events.items != "") & ~is_duplicate)

    def select(self, mask: tf.Tensor) -> "RequestEvents":
        """Return the events where the boolean `mask` is true."""
        indices = find_true_indices(mask)
        return RequestEvents(*(tf.gather(field, indices) for field in self))

    def select_latest(self, count: int, batch_size: tf.Tensor) -> "RequestEvents":
        """Return the last `count` events of each user."""
        user_ends = tf.gather(compute_row_splits(self.user_indices, batch_size)[1:], self.user_indices)
        return self.select(user_ends - tf.range(tf.size(self.user_indices)) <= count)

    def has_behavior(self, behaviors: list[str]) -> tf.Tensor:
        """Return whether each event has one of these canonical `behaviors`."""
        return tf.reduce_any(self.behaviors[:, None] == tf.constant(behaviors, tf.string), 1)


def build_sequence_batch(
    events: RequestEvents, batch_size: tf.Tensor, max_length: int, encoder: TransformEncoder, target_behavior: str
) -> SequenceBatch:
    """Return the network's input: each user's last `max_length` events, and their last `max_length` purchases.

    `events.items` must be item indices.
    """
    # One more event than the network reads gives the first one that it reads an interval.
    recent = events.select_latest(max_length + 1, batch_size)
    row_splits = tf.cast(compute_row_splits(recent.user_indices, batch_size), tf.int64)
    ragged_timestamps = tf.RaggedTensor.from_row_splits(recent.timestamps, row_splits, validate=False)
    encoded = encoder({c.BEHAVIOR: recent.behaviors, c.TIMESTAMP: ragged_timestamps})
    # From here, `behaviors` holds behaviour indices, and `timestamps` holds encoded intervals.
    sequences = recent._replace(
        behaviors=tf.cast(encoded[c.BEHAVIOR], tf.int32), timestamps=tf.cast(encoded["interval"], tf.int32)
    ).select_latest(max_length, batch_size)
    purchases = events.select(events.has_behavior([target_behavior])).select_latest(max_length, batch_size)

    return SequenceBatch.from_padded(
        items=pad_by_user(sequences.items, sequences.user_indices, batch_size, 0),
        behaviors=pad_by_user(sequences.behaviors, sequences.user_indices, batch_size, 0),
        intervals=pad_by_user(sequences.timestamps, sequences.user_indices, batch_size, 0),
        purchases=pad_by_user(purchases.items, purchases.user_indices, batch_size, 0),
        lengths=count_by_user(sequences.user_indices, batch_size),
        purchase_lengths=count_by_user(purchases.user_indices, batch_size),
    )


def _find_alias_indices(behaviors: tf.Tensor, aliases: list[str]) -> tf.Tensor:
    """Return each of the flattened `behaviors`' index in `aliases`, or -1. Each distinct name is normalized once."""
    distinct_names, name_indices = tf.unique(tf.reshape(behaviors, [-1]))
    return tf.gather(find_key_indices(normalize_behaviors(distinct_names), tf.constant(aliases)), name_indices)
