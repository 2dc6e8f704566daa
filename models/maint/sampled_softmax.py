"""Softmax cross-entropy over a target and the negatives that a batch shares."""

from collections.abc import Callable

import tensorflow as tf

MAX_LOGIT_MARGIN = 50.0  # by which a negative's logit may exceed the target's; the limit prevents overflow


def compute_sampled_softmax_loss(
    queries: tf.Tensor, target_embeddings: tf.Tensor, negative_embeddings: tf.Tensor, masked_pairs: tf.Tensor
) -> tf.Tensor:
    """Return each target's loss [target_count] in a softmax over that target and all negatives.

        loss_t = log(1 + Σ_r exp(query_t · negative_r - query_t · target_t))

    `queries` and `target_embeddings` are [target_count, dim], and `negative_embeddings` is [negative_count, dim].
    `masked_pairs` [pair_count, 2] lists the index pairs (t, r) to omit from the sums.
    """

    @tf.custom_gradient
    def sum_exponentials(left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tuple[tf.Tensor, ...]]]:
        """Return the row sums of exp(left · rightᵀ). The last column of `right` must be all ones."""
        exponentials = tf.exp(tf.minimum(tf.matmul(left, right, transpose_b=True), MAX_LOGIT_MARGIN))
        exponentials = tf.tensor_scatter_nd_update(exponentials, masked_pairs, tf.zeros(tf.shape(masked_pairs)[:1]))
        weighted_right = tf.matmul(exponentials, right)

        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            # Scaling the two narrow factors avoids several passes over the [target_count, negative_count] matrix.
            left_gradient = weighted_right * upstream[:, None]
            right_gradient = tf.matmul(exponentials, left * upstream[:, None], transpose_a=True)
            return left_gradient, right_gradient

        return weighted_right[:, -1], compute_gradients

    # One extra column on each side subtracts the target's logit within the matmul.
    target_logits = tf.reduce_sum(queries * target_embeddings, 1, keepdims=True)
    extended_queries = tf.concat([queries, -target_logits], 1)
    extended_negatives = tf.pad(negative_embeddings, [[0, 0], [0, 1]], constant_values=1)
    return tf.math.log1p(sum_exponentials(extended_queries, extended_negatives))
