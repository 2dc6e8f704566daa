"""MAINT's refinement attention."""

import tensorflow as tf
import tf_keras as keras

from facetrec.models.base.ops import MASKED_LOGIT
from facetrec.models.base.xla import select_active_indices


class RefinementAttention(keras.layers.Layer):
    """Additive attention over the intent LSTM's states h_n, with one head for each preference aspect hS_j.

        α_jn = softmax_n(v_jᵀ tanh(WQ_j hS_j + WK_j h_n + b_j))
        hD_j = Σ_n α_jn WV_j h_n

    With `use_preferences=False` the term in hS is omitted, which is the paper's "plain attention" ablation.
    """

    def __init__(self, state_dim: int, aspect_count: int, aspect_dim: int, use_preferences: bool) -> None:
        super().__init__(name="attention")
        self.aspect_count = aspect_count
        self.aspect_dim = aspect_dim
        self.query_kernel = None
        if use_preferences:
            self.query_kernel = self.add_weight("attention/query", (aspect_count, aspect_dim, aspect_dim))
        self.key_kernel = self.add_weight("attention/key", (state_dim, aspect_count * aspect_dim))
        self.bias = self.add_weight("attention/bias", (aspect_count * aspect_dim,), initializer="zeros")
        self.score_vectors = self.add_weight("attention/score", (aspect_count, aspect_dim))
        self.value_kernel = self.add_weight("attention/value", (aspect_count, state_dim, aspect_dim))
        self.built = True

    def call(self, preferences: tf.Tensor, states: tf.Tensor, state_indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the intents hD, shaped like `preferences`, and the weights α [query_count, aspect_count, step_count].

        `preferences` is [query_count, aspect_count, aspect_dim] and `states` is [state_count, state_dim].
        `state_indices` [query_count, step_count] lists the states that each query attends to, padded with -1.
        Both results are zero for a query without states.
        """
        aspect_count = self.aspect_count
        aspect_dim = self.aspect_dim
        query_count, step_count = tf.unstack(tf.shape(state_indices))
        # The computation runs over a flat list of (query, step) pairs, which omits the padding.
        pair_indices = select_active_indices(state_indices >= 0)
        pair_queries = pair_indices // step_count
        pair_states = tf.maximum(tf.gather(tf.reshape(state_indices, [-1]), pair_indices), 0)

        pair_logits = self._compute_pair_logits(preferences, states, pair_queries, pair_states)
        logits = tf.math.unsorted_segment_sum(pair_logits, pair_indices, query_count * step_count)
        logits = tf.reshape(logits, [query_count, step_count, aspect_count])
        mask = tf.cast(state_indices >= 0, states.dtype)[:, None, :]
        weights = tf.nn.softmax(tf.transpose(logits, [0, 2, 1]) + MASKED_LOGIT * (1 - mask)) * mask

        value_kernel = tf.reshape(tf.transpose(self.value_kernel, [1, 0, 2]), [-1, aspect_count * aspect_dim])
        values = tf.matmul(states, value_kernel)
        pair_weights = tf.gather(tf.reshape(tf.transpose(weights, [0, 2, 1]), [-1, aspect_count]), pair_indices)
        pair_values = tf.reshape(tf.gather(values, pair_states), [-1, aspect_dim])
        weighted_values = tf.reshape(pair_values * tf.reshape(pair_weights, [-1, 1]), [-1, aspect_count, aspect_dim])
        return tf.math.unsorted_segment_sum(weighted_values, pair_queries, query_count), weights

    def _compute_pair_logits(
        self, preferences: tf.Tensor, states: tf.Tensor, pair_queries: tf.Tensor, pair_states: tf.Tensor
    ) -> tf.Tensor:
        """Return the attention logits [pair_count, aspect_count] of the given (query, state) pairs."""
        total_dim = self.aspect_count * self.aspect_dim
        keys = tf.nn.bias_add(tf.matmul(states, self.key_kernel), self.bias)
        hidden = tf.gather(keys, pair_states)
        if self.query_kernel is not None:
            queries = tf.reshape(_multiply_per_aspect(preferences, self.query_kernel), [-1, total_dim])
            hidden += tf.gather(queries, pair_queries)
        # The vectors v_j form one block-diagonal matrix, so that all aspects share one matmul.
        score_kernel = self.score_vectors[:, :, None] * tf.eye(self.aspect_count, dtype=states.dtype)[:, None, :]
        return tf.matmul(tf.tanh(hidden), tf.reshape(score_kernel, [total_dim, self.aspect_count]))


def _multiply_per_aspect(vectors: tf.Tensor, matrices: tf.Tensor) -> tf.Tensor:
    """Multiply `vectors` [query_count, aspect_count, m] by each aspect's matrix in `matrices` [aspect_count, m, n]."""
    return tf.transpose(tf.matmul(tf.transpose(vectors, [1, 0, 2]), matrices), [1, 0, 2])
