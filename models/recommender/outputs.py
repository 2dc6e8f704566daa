"""Validating a request's options, and building a signature's padded outputs."""

import tensorflow as tf

from facetrec.models.base.sparse_ops import MASKED_SCORE
from facetrec.schema.signatures import EXCLUDE_MODES, MAX_K

Outputs = dict[str, tf.Tensor]


def validate_k(k: tf.Tensor) -> tf.Tensor:
    """Return `k` [batch_size]. A value outside 1 to `MAX_K` fails the request."""
    is_valid = tf.reduce_all((k >= 1) & (k <= MAX_K))
    with tf.control_dependencies([tf.Assert(is_valid, [f"k must be 1 to {MAX_K}"])]):
        return tf.identity(k)


def get_max_k(k: tf.Tensor) -> tf.Tensor:
    """Return the highest validated `k` of a batch, or 1 for an empty batch."""
    return tf.maximum(tf.reduce_max(validate_k(k)), 1)


def resolve_exclude_modes(exclude_modes: tf.Tensor, default_mode: str) -> tf.Tensor:
    """Return `exclude_modes` [batch_size] with "" replaced by `default_mode`. An unknown mode fails the request."""
    exclude_modes = tf.where(exclude_modes == "", default_mode, exclude_modes)
    is_valid = tf.reduce_all(tf.reduce_any(exclude_modes[:, None] == list(EXCLUDE_MODES), 1))
    with tf.control_dependencies([tf.Assert(is_valid, ["exclude must be auto, none, bought or seen"])]):
        return tf.identity(exclude_modes)


def build_ranked_outputs(item_ids: tf.Tensor, scores: tf.Tensor, k: tf.Tensor | None = None) -> Outputs:
    """Return the `items` and `scores` outputs: each instance's `k` best (by default all), padded with "" and 0."""
    columns, top_scores, is_padding = sort_top_k(scores, k)
    return {
        "items": tf.where(is_padding, "", tf.gather(item_ids, columns, batch_dims=1)),
        "scores": tf.where(is_padding, 0.0, top_scores),
    }


def sort_top_k(scores: tf.Tensor, k: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the columns and the values of the highest `scores` [batch_size, n], best first, and a padding mask.

    An entry is padding if its score is masked, or if it is past its instance's `k`.
    """
    length = tf.shape(scores)[1]
    if k is not None:
        length = tf.minimum(get_max_k(k), length)
    top_scores, columns = tf.math.top_k(scores, length)
    # This is not `~is_unmasked(...)`, so that a NaN stays in the output, where the model's validation finds it.
    is_padding = top_scores <= MASKED_SCORE / 2
    if k is not None:
        is_padding |= tf.range(length) >= k[:, None]
    return columns, top_scores, is_padding
