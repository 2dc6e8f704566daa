"""Operations on sparse user-item data, in stock ops. Their cost follows the entry count, not the catalogue size."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from facetrec.models.base.array_module import gather_rows

MASKED_SCORE = -1e30  # the score of an item that must not be returned
_USER_KEY_STRIDE = 1 << 32
_MIN_DECAY_EXPONENT = -30.0  # keeps decayed weights clear of denormal numbers, which are slow


class UserItemPairs(NamedTuple):
    """Pairs of a user's index in the batch and an item index, or another non-negative id such as a category's."""

    user_indices: tf.Tensor  # int32 [pair_count]
    item_indices: tf.Tensor  # int32 [pair_count]

    @classmethod
    def from_padded(cls, item_indices: tf.Tensor) -> Self:
        """Return the entries of `item_indices` [batch_size, n] that are not -1, in row-major order."""
        coordinates = tf.where(item_indices >= 0)
        return cls(tf.cast(coordinates[:, 0], tf.int32), tf.gather_nd(item_indices, coordinates))

    @classmethod
    def concat(cls, pair_lists: Iterable["UserItemPairs"]) -> Self:
        user_indices, item_indices = zip(*pair_lists, strict=True)
        return cls(tf.concat(user_indices, 0), tf.concat(item_indices, 0))

    @property
    def pair_count(self) -> tf.Tensor:
        return tf.size(self.user_indices)

    def to_keys(self) -> tf.Tensor:
        """Return one int64 for each pair that identifies it."""
        return tf.cast(self.user_indices, tf.int64) * _USER_KEY_STRIDE + tf.cast(self.item_indices, tf.int64)

    def deduplicate(self) -> tuple["UserItemPairs", tf.Tensor]:
        """Return the distinct pairs in order of first appearance, and each original pair's index among them."""
        keys, inverse_indices = tf.unique(self.to_keys())
        user_indices = tf.cast(keys // _USER_KEY_STRIDE, tf.int32)
        item_indices = tf.cast(keys % _USER_KEY_STRIDE, tf.int32)
        return UserItemPairs(user_indices, item_indices), inverse_indices

    def gather(self, indices: tf.Tensor) -> "UserItemPairs":
        return UserItemPairs(tf.gather(self.user_indices, indices), tf.gather(self.item_indices, indices))

    def select(self, mask: tf.Tensor) -> "UserItemPairs":
        """Return the pairs where the boolean `mask` [pair_count] is true."""
        return self.gather(find_true_indices(mask))

    def find_in(self, distinct_pairs: "UserItemPairs") -> tf.Tensor:
        """Return each pair's index in `distinct_pairs`, or -1."""
        return find_key_indices(self.to_keys(), distinct_pairs.to_keys())


def is_unmasked(scores: tf.Tensor) -> tf.Tensor:
    """Return whether each score is a real one. A masked score may have had a logit or a boost added to it."""
    return scores > MASKED_SCORE / 2


def gather_or_unknown(array: tf.Variable, item_indices: tf.Tensor) -> tf.Tensor:
    """Gather the rows of `array` [item_count, ...]. An index past its end gives row 0, which is the unknown item's."""
    return gather_rows(array, tf.where(item_indices < tf.shape(array)[0], item_indices, 0))


def gather_or_zeros(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gather `values` [row_count, ...] at `indices`. Index -1 gives zeros."""
    paddings = [[1, 0]] + [[0, 0]] * (values.shape.rank - 1)
    return tf.gather(tf.pad(values, paddings), indices + 1)


def gather_pair_scores(scores: tf.Tensor, pairs: UserItemPairs) -> tf.Tensor:
    """Gather the entries of `scores` [item_count, batch_size] at `pairs`, whose two tensors may broadcast."""
    user_indices = tf.cast(pairs.user_indices, tf.int64)
    item_indices = tf.cast(pairs.item_indices, tf.int64)
    batch_size = tf.shape(scores, tf.int64)[1]
    return tf.gather(tf.reshape(scores, [-1]), item_indices * batch_size + user_indices)


def find_key_indices(keys: tf.Tensor, distinct_keys: tf.Tensor) -> tf.Tensor:
    """Return each key's index in `distinct_keys`, or -1. Both tensors have one dimension."""
    indices = tf.unique(tf.concat([distinct_keys, keys], 0)).idx[tf.size(distinct_keys) :]
    return tf.where(indices < tf.size(distinct_keys), indices, -1)


def find_true_indices(mask: tf.Tensor) -> tf.Tensor:
    """Return the int32 indices at which a boolean vector is true."""
    return tf.cast(tf.where(mask)[:, 0], tf.int32)


def expand_ragged_ranges(starts: tf.Tensor, ends: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the range index and the value of every integer in each range `[start, end)`, as two flat tensors."""
    row_splits, values = tf.raw_ops.RaggedRange(starts=starts, limits=ends, deltas=1, Tsplits=tf.int32)
    # How many ranges end just before each value. Empty ranges make this more than one.
    end_counts = tf.math.unsorted_segment_sum(tf.ones_like(row_splits[1:]), row_splits[1:], tf.size(values) + 1)
    return tf.cumsum(end_counts[:-1]), values


def count_by_user(user_indices: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
    """Return the number of entries of each user, [batch_size]."""
    return tf.math.unsorted_segment_sum(tf.ones_like(user_indices), user_indices, batch_size)


def compute_row_splits(user_indices: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
    """Return [batch_size + 1] offsets: where each user starts in the sorted `user_indices`, and then its length."""
    return tf.pad(tf.cumsum(count_by_user(user_indices, batch_size)), [[1, 0]])


def pad_by_user(values: tf.Tensor, user_indices: tf.Tensor, batch_size: tf.Tensor, padding: float | str) -> tf.Tensor:
    """Arrange flat `values` as [batch_size, n], padded on the right, with n ≥ 1. `user_indices` must be sorted."""
    row_splits = compute_row_splits(user_indices, batch_size)
    max_length = tf.maximum(tf.reduce_max(row_splits[1:] - row_splits[:-1]), 1)
    indices = row_splits[:-1, None] + tf.range(max_length)
    indices = tf.where(indices < row_splits[1:, None], indices, tf.size(values))
    return tf.gather(tf.concat([values, [padding]], 0), indices)


def select_top_items(pairs: UserItemPairs, scores: tf.Tensor, batch_size: tf.Tensor, k: int) -> tf.Tensor:
    """Return the indices of each user's `k` best items as [batch_size, n], best first and padded with -1.

    `pairs` must be sorted by user, and `scores` is [pair_count]. A pair with `MASKED_SCORE` is never selected.
    """
    padded_scores = pad_by_user(scores, pairs.user_indices, batch_size, MASKED_SCORE)
    top_scores, columns = tf.math.top_k(padded_scores, tf.minimum(k, tf.shape(padded_scores)[1]))
    row_starts = compute_row_splits(pairs.user_indices, batch_size)[:-1, None]
    pair_indices = tf.where(is_unmasked(top_scores), columns + row_starts, -1)
    return gather_or_zeros(pairs.item_indices + 1, pair_indices) - 1


def compute_decay(ages: tf.Tensor, half_lives: tuple[float, ...]) -> tf.Tensor:
    """Return 0.5 ** (age / half_life) as [age_count, half_life_count]. Both must be in the same unit."""
    return compute_clipped_exp(ages[:, None] * [-np.log(2) / half_life for half_life in half_lives])


def compute_clipped_exp(exponents: tf.Tensor) -> tf.Tensor:
    """Return exp(max(exponent, -30))."""
    return tf.exp(tf.maximum(exponents, _MIN_DECAY_EXPONENT))
