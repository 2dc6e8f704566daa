"""The preprocessing graph of TensorFlow Transform, which training and serving both apply."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from facetrec.models.base.tf_internals import get_transform_resources


class TransformEncoder:
    """Applies Transform's Keras `layer` to any subset of its inputs.

    An input is a flat array of values, or a ragged tensor where preprocessing needs each value's user. Preprocessing
    receives each input as a sparse tensor, and returns an entry for each of its values.
    """

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        # The SavedModel tracks the layer's lookup tables and files. Tracking the layer would trace it again.
        self.resources = get_transform_resources(layer)

    def __call__(self, features: Mapping[str, Any]) -> dict[str, Any]:
        return self._layer({name: _convert_to_sparse(values) for name, values in features.items()})


def _convert_to_sparse(values: Any) -> tf.SparseTensor:
    """Convert a ragged tensor to a sparse one, or a flat array to a sparse [value_count, 1] tensor."""
    if isinstance(values, tf.RaggedTensor):
        return values.to_sparse()
    values = tf.convert_to_tensor(values)
    row_indices = tf.range(tf.size(values, tf.int64))
    coordinates = tf.stack([row_indices, tf.zeros_like(row_indices)], 1)
    return tf.SparseTensor(coordinates, values, [tf.size(row_indices, tf.int64), 1])
