import numpy as np
import pytest
import tensorflow as tf

from facetrec.models.base.optimizer import LazyAdam


@pytest.mark.parametrize("xla", [False, True])
def test_lazy_adam_updates_only_rows_with_gradients(xla):
    random = np.random.default_rng(0)
    initial_values = random.normal(0, 0.5, (4, 2)).astype(np.float32)
    table = tf.Variable(initial_values)
    optimizer = LazyAdam(0.1, l2=0.5)

    @tf.function(autograph=False, jit_compile=xla)
    def apply_gradient(gradient):
        optimizer.apply_gradients([(gradient, table)])

    expected = initial_values.astype(float)
    first_moments = np.zeros((4, 2))
    second_moments = np.zeros((4, 2))
    for step, rows in enumerate([[0, 2, 2], [2, 1]], 1):
        values = random.normal(0, 0.5, (len(rows), 2)).astype(np.float32)
        apply_gradient(tf.IndexedSlices(tf.constant(values), tf.constant(rows)))
        for row in set(rows):
            gradient = values[np.equal(rows, row)].sum(0) + expected[row]  # the L2 term is 2 * 0.5 * weight
            first_moments[row] = 0.9 * first_moments[row] + 0.1 * gradient
            second_moments[row] = 0.999 * second_moments[row] + 0.001 * gradient**2
            corrected_first_moment = first_moments[row] / (1 - 0.9**step)
            corrected_second_moment = second_moments[row] / (1 - 0.999**step)
            expected[row] -= 0.1 * corrected_first_moment / np.sqrt(corrected_second_moment)

    np.testing.assert_allclose(table, expected, atol=1e-4)
    np.testing.assert_array_equal(table[3], initial_values[3])
