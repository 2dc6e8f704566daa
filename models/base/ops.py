"""Small array operations that the networks, the scorers and the batch builders share."""

import numpy as np
import tensorflow as tf

MASKED_LOGIT = -1e9  # has probability 0 in a softmax


def cast_to_float(values: tf.Tensor) -> tf.Tensor:
    """Cast `values` to float32."""
    return tf.cast(values, tf.float32)


def expand_ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Enumerate the ranges `[starts[i], ends[i])`, and return the range index `i` and the value of each element.

    For example, starts [5, 0] and ends [7, 1] give the range indices [0, 0, 1] and the values [5, 6, 0].
    """
    lengths = ends - starts
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    offsets = ends - np.cumsum(lengths)
    return range_indices, np.arange(len(range_indices)) + np.repeat(offsets, lengths)
