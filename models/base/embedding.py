"""Embedding tables whose rows belong to the ids of a named vocabulary."""

from typing import Any

import tensorflow as tf
import tf_keras as keras


class IdEmbedding(keras.layers.Layer):
    """An embedding table with one row for each id of `vocabulary`. A warm start transfers its rows by those ids.

    `name` is also the name of the variable, which is part of the stored format.
    """

    def __init__(self, name: str, shape: tuple[int, ...], vocabulary: str, initializer: Any = "uniform") -> None:
        super().__init__(name=name)
        self.vocabulary = vocabulary
        self.table = self.add_weight(name, shape, initializer=initializer)
        self.built = True

    def lookup(self, indices: tf.Tensor) -> tf.Tensor:
        """Return the table's rows at `indices`.

        This is not `call`, so that under mixed precision the rows have the dtype of the layer or loss that reads them.
        """
        return tf.gather(self.table, indices)


def get_table_vocabularies(network: keras.Model) -> dict[str, str]:
    """Return the vocabulary name of each `IdEmbedding` in `network`, keyed by the name of its variable."""
    return {layer.table.name: layer.vocabulary for layer in network.submodules if isinstance(layer, IdEmbedding)}
