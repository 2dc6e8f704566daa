"""The optimizer that the pipeline trains with."""

from typing import Any

import tensorflow as tf
import tf_keras as keras

from facetrec.models.base.tf_internals import is_compiled


class LazyAdam(keras.optimizers.legacy.Adam):
    """Adam that updates, and applies L2 regularisation to, only the embedding rows that have a gradient.

    Keras's Adam decays the moment estimates of every row at every step, which on a large catalogue costs more than
    the rest of the step. `l2` is λ in the penalty λ‖Θ‖².

    The overridden methods keep the parameter names of Keras's optimizer hooks.
    """

    def __init__(self, learning_rate: float, l2: float = 0.0) -> None:
        super().__init__(learning_rate)
        self.l2 = l2

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable, apply_state: Any = None) -> tf.Operation:
        if self.l2:
            grad = grad + 2 * self.l2 * var
        return super()._resource_apply_dense(grad, var, apply_state)

    def _resource_apply_sparse_duplicate_indices(
        self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor, **kwargs: Any
    ) -> tf.Operation:
        if not is_compiled():
            return super()._resource_apply_sparse_duplicate_indices(grad, var, indices, **kwargs)
        # XLA cannot deduplicate, because the number of distinct indices is not static. So every occurrence of an
        # index gets the summed gradient, and all of them write the same result.
        first_position_by_row = tf.math.unsorted_segment_min(tf.range(tf.size(indices)), indices, var.shape[0])
        first_positions = tf.gather(first_position_by_row, indices)
        sums_by_position = tf.math.unsorted_segment_sum(grad, first_positions, tf.size(indices))
        return self._resource_apply_sparse(tf.gather(sums_by_position, first_positions), var, indices, **kwargs)

    def _resource_apply_sparse(
        self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor, apply_state: Any = None
    ) -> tf.Operation:
        coefficients = apply_state[var.device, var.dtype.base_dtype]
        rows = tf.gather(var, indices)
        if self.l2:
            grad += 2 * self.l2 * rows

        first_moment_slot = self.get_slot(var, "m")
        first_moment = coefficients["beta_1_t"] * tf.gather(first_moment_slot, indices)
        first_moment += coefficients["one_minus_beta_1_t"] * grad
        second_moment_slot = self.get_slot(var, "v")
        second_moment = coefficients["beta_2_t"] * tf.gather(second_moment_slot, indices)
        second_moment += coefficients["one_minus_beta_2_t"] * tf.square(grad)

        update = coefficients["lr"] * first_moment / (tf.sqrt(second_moment) + coefficients["epsilon"])
        return tf.group(
            self._resource_scatter_update(first_moment_slot, indices, first_moment),
            self._resource_scatter_update(second_moment_slot, indices, second_moment),
            self._resource_scatter_update(var, indices, rows - update),
        )

    def _resource_scatter_update(self, x: tf.Variable, i: tf.Tensor, v: tf.Tensor) -> tf.Operation:
        # Keras's implementation reads the whole variable after the update.
        return tf.raw_ops.ResourceScatterUpdate(resource=x.handle, indices=i, updates=v)
