"""Precomputed arrays as variables, so that they are saved with the model and a refresh can replace them."""

import numpy as np
import tensorflow as tf


class ArrayModule(tf.Module):
    """A module of array variables. A traced graph reads the values that were stored last, whatever their length."""

    def store_arrays(self, **arrays: np.ndarray) -> None:
        """Assign each array to the variable attribute of that name, creating the variable on first use."""
        for name, values in arrays.items():
            if hasattr(self, name):
                getattr(self, name).assign(_cast_floats(values))
            else:
                setattr(self, name, create_array_variable(values))


def create_array_variable(values: np.ndarray) -> tf.Variable:
    """Return a non-trainable variable whose first dimension may change. Floats are stored as float32.

    Read its rows with `gather_rows`.
    """
    return tf.Variable(_cast_floats(values), trainable=False, shape=[None, *values.shape[1:]])


def gather_rows(array: tf.Variable | tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gather rows of an array variable. Use this in place of `tf.gather(variable, indices)`.

    `tf.gather` reads a variable sparsely. After one sparse read, TensorFlow copies the whole variable at every dense
    read, even a read of its shape, so a request's time would grow with the catalogue. A dense read makes no copy.
    """
    return tf.gather(tf.convert_to_tensor(array), indices)


def _cast_floats(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    return values
