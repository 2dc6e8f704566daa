"""MAINT's input and output embeddings of items."""

import numpy as np
import tensorflow as tf
import tf_keras as keras

from facetrec.models.base.embedding import IdEmbedding
from facetrec.models.base.ops import cast_to_float

INITIAL_STDDEV = 0.05
COLD_ITEM_QUANTILE = 0.25


class ItemEmbedding(keras.layers.Layer):
    """Embeds items as the inputs of the LSTMs and as the outputs of the softmax.

    Index 0 stands for padding and unknown items, and `item_count` includes it. `attribute_ids` [item_count, slot_count]
    holds indices into attribute tables of `attribute_count` rows, with the leaf category first and 0 for none.
    `event_counts` [item_count] counts each item's training events. An item without any is represented by its
    attributes alone. With `tie_embeddings`, an item's output embedding is the sum of its input embeddings.
    """

    def __init__(
        self,
        attribute_ids: np.ndarray,
        attribute_count: int,
        event_counts: np.ndarray,
        embedding_dim: int,
        tie_embeddings: bool,
    ) -> None:
        super().__init__(name="items")
        self.item_count = len(event_counts)
        self.attribute_count = attribute_count
        self.event_counts = event_counts
        self.tie_embeddings = tie_embeddings
        self.attribute_ids = tf.constant(attribute_ids, tf.int32)
        self.has_attributes = bool(attribute_ids.any())
        self.log_popularity = cast_to_float(_compute_log_popularity(event_counts))

        # The category softmax covers only leaf categories, although its table has a row for every attribute.
        leaf_category_ids = np.setdiff1d(attribute_ids[:, 0], 0)
        self.leaf_category_ids = tf.constant(leaf_category_ids, tf.int32)
        self.has_categories = len(leaf_category_ids) > 1

        is_trained_item = event_counts > 0
        is_trained_attribute = np.isin(np.arange(attribute_count), attribute_ids[is_trained_item])
        self.id_embedding = _create_table("items/own", "items", is_trained_item, embedding_dim)
        # Column 0 is the bias for any interaction, and column 1 is added to it for a purchase.
        self.biases = _create_table("items/biases", "items", is_trained_item, 2, stddev=0)
        self.attribute_embedding = _create_table("attributes/shared", "attributes", is_trained_attribute, embedding_dim)
        self.category_embedding = _create_table(
            "attributes/categories", "attributes", is_trained_attribute, embedding_dim
        )
        if not tie_embeddings:
            self.output_embedding = _create_table("items/outputs", "items", is_trained_item, embedding_dim)
        self.built = True

    def embed_inputs(self, item_indices: tf.Tensor, attribute_ids: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Return the paper's p and q: the embedding of the item id and, if any item has attributes, of those.

        Each is [*item_indices.shape, embedding_dim]. An item that was added after training is passed as index 0
        together with its `attribute_ids` [*item_indices.shape, slot_count].
        """
        id_embeddings = self.id_embedding.lookup(item_indices)
        if not self.has_attributes:
            return [id_embeddings]
        if attribute_ids is None:
            attribute_ids = tf.gather(self.attribute_ids, item_indices)
        mask = tf.cast(attribute_ids > 0, id_embeddings.dtype)
        weights = mask * tf.math.rsqrt(tf.maximum(tf.reduce_sum(mask, -1, keepdims=True), 1))
        attribute_embeddings = tf.reduce_sum(self.attribute_embedding.lookup(attribute_ids) * weights[..., None], -2)
        return [id_embeddings, attribute_embeddings]

    def embed_outputs(
        self, item_indices: tf.Tensor, bias_offsets: tf.Tensor, attribute_ids: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Return [n, embedding_dim + 2] for `item_indices` [n]: the embedding, the bias and the extra purchase bias.

        `bias_offsets` [n] is added to the bias. Untied embeddings have no learned biases.
        """
        if not self.tie_embeddings:
            return tf.concat([self.output_embedding.lookup(item_indices), _pad_to_bias_columns(bias_offsets)], 1)
        bias_offsets += tf.gather(self.log_popularity, item_indices)
        biases = self.biases.lookup(item_indices) + _pad_to_bias_columns(bias_offsets)
        return tf.concat([tf.add_n(self.embed_inputs(item_indices, attribute_ids)), biases], 1)

    def get_leaf_categories(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Return the attribute id of each item's leaf category, or 0 if it has none."""
        return tf.gather(self.attribute_ids, item_indices)[..., 0]

    def compute_category_logits(self, user_embeddings: tf.Tensor) -> tf.Tensor:
        """Return the logits [n, leaf_category_count] for `user_embeddings` [n, embedding_dim]."""
        return tf.matmul(user_embeddings, self.category_embedding.lookup(self.leaf_category_ids), transpose_b=True)

    def get_category_labels(self, leaf_categories: tf.Tensor) -> tf.Tensor:
        """Return the column of `compute_category_logits` for each attribute id in `leaf_categories`."""
        return tf.searchsorted(self.leaf_category_ids, leaf_categories)


def _compute_log_popularity(event_counts: np.ndarray) -> np.ndarray:
    """Return the logarithm of each item's event count, relative to the mean count of the items that have events.

    An item without events gets the lower quartile, so that its attributes can still rank it highly.
    """
    has_events = event_counts > 0
    imputed_counts = np.where(has_events, event_counts, np.quantile(event_counts[has_events], COLD_ITEM_QUANTILE))
    return np.log(imputed_counts / event_counts.sum() * np.count_nonzero(event_counts))


def _create_table(
    name: str, vocabulary: str, is_trained: np.ndarray, column_count: int, stddev: float = INITIAL_STDDEV
) -> IdEmbedding:
    """Create a table of normally distributed rows. A row that no event will train starts, and stays, at zero."""
    initial_values = np.random.normal(0, stddev, (len(is_trained), column_count)).astype(np.float32)
    initial_values *= is_trained[:, None]
    return IdEmbedding(name, initial_values.shape, vocabulary, initializer=lambda *_, **__: initial_values)


def _pad_to_bias_columns(bias_offsets: tf.Tensor) -> tf.Tensor:
    """Return [n, 2] with `bias_offsets` [n] in the first column and zeros in the second."""
    return tf.pad(bias_offsets[:, None], [[0, 0], [0, 1]])
