"""MAINT's behaviour-aware LSTM, over packed sequences."""

import numpy as np
import tensorflow as tf
import tf_keras as keras

from facetrec.models.base.tf_internals import is_compiled

CLOSED_GATE_LOGIT = -1e4  # added to the input and forget gates at a separator, which resets the state


class BehaviorLSTM(keras.layers.Layer):
    """An LSTM with side inputs that enter only the gates. With `side_dim=0` it is a plain LSTM.

        g_n = σ(W_g [x_n, side_n, h_{n-1}] + b_g)    for g in i, f, o
        c_n = f_n ⊙ c_{n-1} + i_n ⊙ tanh(W_c [x_n, h_{n-1}] + b_c)
        h_n = o_n ⊙ tanh(c_n)

    The state is zero at each separator step, so several short sequences can share one row instead of each being padded.
    """

    def __init__(self, input_dim: int, side_dim: int, units: int, name: str) -> None:
        super().__init__(name=name)
        self.units = units
        # The kernel's rows are in the order x, side, h. Its columns are in the order i, f, c, o.
        self.kernel = self.add_weight(f"{name}/kernel", (input_dim + side_dim + units, 4 * units))
        unit_forget_bias = keras.initializers.Constant(np.repeat([0.0, 1.0, 0.0, 0.0], units))
        self.bias = self.add_weight(f"{name}/bias", (4 * units,), initializer=unit_forget_bias)
        # The mask disconnects the side inputs from c.
        self.kernel_mask = np.ones(self.kernel.shape, np.float32)
        self.kernel_mask[input_dim : input_dim + side_dim, 2 * units : 3 * units] = 0
        self.built = True

    def call(self, inputs: list[tf.Tensor], is_separator: tf.Tensor) -> tf.Tensor:
        """Return the states h [step_count, row_count, units].

        `inputs` are time-major tensors [step_count, row_count, ...], which concatenate to x followed by the side
        inputs. `is_separator` is [step_count, row_count].
        """
        dtype = self.compute_dtype
        # The separator flag is one more input feature, with a fixed kernel row.
        features = tf.concat([tf.cast(is_separator, dtype)[..., None], *inputs], -1)
        separator_row = tf.constant(np.repeat([[CLOSED_GATE_LOGIT, CLOSED_GATE_LOGIT, 0, 0]], self.units, 1), dtype)
        kernel = tf.concat([separator_row, self.kernel * tf.cast(self.kernel_mask, dtype)], 0)
        initial_state = tf.zeros([tf.shape(features)[1], self.units], dtype)
        if is_compiled() or dtype != "float32":
            return self._run_unrolled(features, kernel, initial_state)
        return self._run_fused(features, kernel, initial_state)

    def _run_fused(self, features: tf.Tensor, kernel: tf.Tensor, initial_state: tf.Tensor) -> tf.Tensor:
        """Run the loop as one op, which is faster to trace and to execute, but supports neither XLA nor bfloat16."""
        unused_peephole = tf.zeros([self.units])
        # BlockLSTMV2 takes the columns in the order i, f, c, o, but its registered gradient swaps f and c.
        return tf.raw_ops.BlockLSTM(
            w=_reorder_to_icfo(kernel),
            b=_reorder_to_icfo(self.bias),
            seq_len_max=tf.shape(features, tf.int64)[0],
            x=features,
            cs_prev=initial_state,
            h_prev=initial_state,
            wci=unused_peephole,
            wcf=unused_peephole,
            wco=unused_peephole,
            forget_bias=0,
            cell_clip=-1,
        ).h

    def _run_unrolled(self, features: tf.Tensor, kernel: tf.Tensor, initial_state: tf.Tensor) -> tf.Tensor:
        """Run the loop step by step. The number of steps must be static."""
        input_kernel = kernel[: -self.units]
        recurrent_kernel = kernel[-self.units :]
        state = initial_state
        cell = initial_state
        states = []
        for projected_input in tf.unstack(tf.tensordot(features, input_kernel, 1) + self.bias):
            logits = projected_input + tf.matmul(state, recurrent_kernel)
            input_gate, forget_gate, cell_input, output_gate = tf.split(logits, 4, 1)
            cell = tf.sigmoid(forget_gate) * cell + tf.sigmoid(input_gate) * tf.tanh(cell_input)
            state = tf.sigmoid(output_gate) * tf.tanh(cell)
            states.append(state)
        return tf.stack(states)


def _reorder_to_icfo(weights: tf.Tensor) -> tf.Tensor:
    """Reorder the last axis of `weights` from i, f, c, o to the order that BlockLSTM expects."""
    input_gate, forget_gate, cell_input, output_gate = tf.split(weights, 4, -1)
    return tf.concat([input_gate, cell_input, forget_gate, output_gate], -1)
