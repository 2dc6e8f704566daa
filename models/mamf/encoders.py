"""The layers that encode one feature as one attention token."""

import tensorflow as tf
import tf_keras as keras

from facetrec.models.mamf.cnn import TextCnn
from facetrec.models.mamf.mlp import build_mlp
from facetrec.models.mamf.ops import average_embeddings


class TextEncoder(keras.layers.Layer):
    """Encodes word ids [batch_size, length] with a CNN, and projects its output to [batch_size, embedding_dim]."""

    def __init__(self, name: str, table_size: int, embedding_dim: int, filter_count: int, window_size: int) -> None:
        super().__init__(name=name)
        self.cnn = TextCnn(name, table_size, embedding_dim, filter_count, window_size)
        self.projection = build_mlp(f"{name}/projection", filter_count, [embedding_dim], linear_output=True)
        self.built = True

    @property
    def table(self) -> tf.Variable:
        return self.cnn.table

    def call(self, word_ids: tf.Tensor) -> tf.Tensor:
        return self.projection(self.cnn(word_ids))


class LabelEmbedding(keras.layers.Layer):
    """Encodes label ids [batch_size, label_count], padded with 0, as the mean of their embeddings."""

    def __init__(self, name: str, table_size: int, embedding_dim: int) -> None:
        super().__init__(name=name)
        self.table = self.add_weight(f"{name}/table", (table_size, embedding_dim), initializer="uniform")
        self.built = True

    def call(self, label_ids: tf.Tensor) -> tf.Tensor:
        return average_embeddings(self.table, label_ids, label_ids > 0)
