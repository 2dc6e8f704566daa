"""The network that encodes a user or an item."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
import tf_keras as keras

from facetrec.models.mamf.attention import AttributeAttention
from facetrec.models.mamf.mlp import build_mlp


class Token(NamedTuple):
    """One encoded feature of a batch of users or items."""

    embeddings: tf.Tensor  # [batch_size, embedding_dim]
    is_present: tf.Tensor  # [batch_size]


class Tower(keras.layers.Layer):
    """The user side or the item side of MAMF: MLP(attention([id, feature, ...])).

    `table_size` includes id 0, which stands for an unknown user or item. Training replaces each id by 0 with
    probability `id_dropout`.
    """

    def __init__(
        self,
        name: str,
        *,
        table_size: int,
        feature_count: int,
        embedding_dim: int,
        depth: int,
        use_attention: bool,
        dropout: float,
        id_dropout: float,
    ) -> None:
        super().__init__(name=name)
        self.id_dropout = id_dropout
        self.table = self.add_weight(f"{name}/table", (table_size, embedding_dim), initializer="uniform")
        self.attention = AttributeAttention(f"{name}/attention", embedding_dim) if use_attention else None
        input_dim = (1 + feature_count) * embedding_dim
        self.mlp = build_mlp(f"{name}/mlp", input_dim, [embedding_dim] * depth, dropout)
        self.output_dim = embedding_dim if depth else input_dim
        self.built = True

    def call(
        self, ids: tf.Tensor, feature_tokens: Sequence[Token], training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the vectors [batch_size, output_dim] and the attention weights [batch_size, 1 + feature_count].

        Without attention, the tokens go directly to the MLP, and those that are present are given equal weights.
        """
        if training and self.id_dropout:
            ids = tf.where(tf.random.uniform(tf.shape(ids)) < self.id_dropout, 0, ids)
        tokens = [Token(tf.gather(self.table, ids), tf.ones_like(ids, tf.bool)), *feature_tokens]
        embeddings = tf.stack([token.embeddings for token in tokens], 1)
        mask = tf.cast(tf.stack([token.is_present for token in tokens], 1), self.compute_dtype)
        if self.attention:
            embeddings, attention_weights = self.attention(embeddings, mask)
        else:
            embeddings = embeddings * mask[..., None]
            attention_weights = mask / tf.reduce_sum(mask, 1, keepdims=True)
        flat_embeddings = tf.reshape(embeddings, [-1, embeddings.shape[1] * embeddings.shape[2]])
        return self.mlp(flat_embeddings, training=training), attention_weights
