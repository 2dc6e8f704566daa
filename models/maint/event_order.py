"""The keys that identify and order events. Training and serving both use them."""

import tensorflow as tf

ITEM_KEY_COUNT = 1 << 62
TIE_BREAK_COUNT = 1 << 20


def compute_item_keys(items: tf.Tensor) -> tf.Tensor:
    """Hash raw item ids to int64. Unlike vocabulary indices, the hashes distinguish unknown items."""
    return tf.strings.to_hash_bucket_fast(items, ITEM_KEY_COUNT)


def compute_sort_keys(item_keys: tf.Tensor, behaviors: tf.Tensor, timestamps: tf.Tensor) -> tf.Tensor:
    """Return int64 keys that sort events by `timestamps`, in seconds.

    Events with equal timestamps have no known order, so a hash of the item and the raw behaviour breaks the tie.
    """
    behavior_keys = tf.strings.to_hash_bucket_fast(behaviors, TIE_BREAK_COUNT)
    return timestamps * TIE_BREAK_COUNT + (item_keys + behavior_keys) % TIE_BREAK_COUNT
