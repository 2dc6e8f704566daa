"""MAINT's fusion of preferences and intents."""

import tensorflow as tf
import tf_keras as keras


class GatedFusion(keras.layers.Layer):
    """Interpolates between the long-term preference hS_j and the current intent hD_j, with a gate for each aspect.

        β_j = σ(w_jᵀ [hS_j, hD_j] + b_j)
        hF  = WF [(1 - β_j) hS_j + β_j hD_j]_{j=1..J}

    With `use_gates=False`, hF = WF [hS_j, hD_j]_{j=1..J} and β is reported as 0.5.
    """

    def __init__(self, output_dim: int, aspect_count: int, aspect_dim: int, use_gates: bool) -> None:
        super().__init__(name="fusion")
        self.use_gates = use_gates
        if use_gates:
            self.gate_kernel = self.add_weight("fusion/gate", (aspect_count, 2 * aspect_dim))
            self.gate_bias = self.add_weight("fusion/bias", (aspect_count,), initializer="zeros")
        fused_aspect_dim = aspect_dim if use_gates else 2 * aspect_dim
        self.kernel = self.add_weight("fusion/kernel", (aspect_count * fused_aspect_dim, output_dim))
        self.built = True

    def call(self, preferences: tf.Tensor, intents: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return hF [query_count, output_dim] and β [query_count, aspect_count].

        Both inputs are [query_count, aspect_count, aspect_dim].
        """
        concatenated = tf.concat([preferences, intents], -1)
        if self.use_gates:
            gates = tf.sigmoid(tf.reduce_sum(concatenated * self.gate_kernel, -1) + self.gate_bias)
            fused = preferences + gates[..., None] * (intents - preferences)
        else:
            gates = tf.fill(tf.shape(intents)[:2], 0.5)
            fused = concatenated
        return tf.matmul(tf.reshape(fused, [-1, self.kernel.shape[0]]), self.kernel), gates
