"""Self-attention over the id and the features of a user or an item."""

import tensorflow as tf
import tf_keras as keras


class AttributeAttention(keras.layers.Layer):
    """Single-head self-attention in which each attribute is one token.

        A = softmax(X WQ (X WK)ᵀ / √d),   output = A X WV

    A missing attribute receives no attention, and its output is zero.
    """

    def __init__(self, name: str, embedding_dim: int) -> None:
        super().__init__(name=name)
        self.embedding_dim = embedding_dim
        shape = (embedding_dim, embedding_dim)
        self.kernels = [self.add_weight(f"{name}/{role}", shape) for role in ("query", "key", "value")]
        self.built = True

    def call(self, tokens: tf.Tensor, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Attend over `tokens` [batch_size, token_count, embedding_dim].

        `mask` [batch_size, token_count] is 1.0 for a token that is present and 0.0 for a missing one. Returns the
        outputs, in the shape of `tokens`, and the mean attention weight that each token receives, in that of `mask`.
        """
        flat_tokens = tf.reshape(tokens, [-1, self.embedding_dim])
        shape = [-1, *tokens.shape[1:]]
        query, key, value = (tf.reshape(tf.matmul(flat_tokens, kernel), shape) for kernel in self.kernels)
        logits = tf.matmul(query, key, transpose_b=True) * self.embedding_dim**-0.5
        logits = tf.where(mask[:, None] > 0, logits, logits.dtype.min)
        # The Softmax op is avoided because Grappler logs a warning for it at the first call of each signature.
        weights = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, 2, keepdims=True)))
        weights *= mask[..., None] / tf.reduce_sum(weights, 2, keepdims=True)
        outputs = tf.matmul(weights, value)
        mean_weights = tf.reduce_sum(weights, 1) / tf.reduce_sum(mask, 1, keepdims=True)
        return outputs, mean_weights
