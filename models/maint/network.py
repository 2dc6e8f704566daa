"""MAINT as a Keras model."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras as keras
from numpy.typing import ArrayLike

from facetrec.models.base.ops import MASKED_LOGIT, cast_to_float
from facetrec.models.base.xla import select_active_indices
from facetrec.models.maint.encoder import MaintEncoder, MaintOutput
from facetrec.models.maint.hyperparameters import MaintHyperparameters, validate_item_array
from facetrec.models.maint.item_embedding import ItemEmbedding
from facetrec.models.maint.padded_features import build_prediction_batch, build_training_batch, parse_features
from facetrec.models.maint.sampled_softmax import compute_sampled_softmax_loss
from facetrec.models.maint.sequence_batch import SequenceBatch, SoftmaxTargets

Features = Mapping[str, tf.Tensor]


@keras.saving.register_keras_serializable(package="facetrec")
class Maint(tfrs.Model):
    """Predicts a user's next purchase from a sequence of events with several behaviours.

    Liu et al., "Modeling Multi-aspect Preferences and Intents for Multi-behavioral Sequential Recommendation", 2023.
    The default sizes are the paper's.

    The input is a dict of integer tensors [batch_size, length] with one row for each user: "items" from 1 to
    `item_count`, "behaviors" from 1 to `behavior_count`, and "timestamps" in seconds. Item 0 marks padding.
    `fit` and `evaluate` take no labels, because each event is a target for the events with earlier timestamps.
    `predict` returns the logits [batch_size, item_count + 1] of the next purchase, indexed by item id.

    Args:
        item_categories: [item_count] category ids, from item 1 on. 0 means none.
        item_attributes: [item_count, n] ids of further attributes, such as brands or words, padded with 0. They share
            one embedding table with the categories, so their ids must differ from the category ids.
        attribute_count: The largest category or attribute id. The default is the largest in the two arrays.
        item_event_counts: [item_count] numbers of training events. Tied embeddings use them as a popularity prior,
            and an item without events is represented by its attributes alone. By default all items count alike.
        target_behavior: The behaviour to predict, called a purchase here. The default is `behavior_count`.
        max_length: The number of latest events, and of latest purchases, that the LSTMs read.
        category_weight: The weight γ of the loss for predicting a purchase's category.
        support_weight: The weight of an event other than a purchase, as a target. A purchase has the weight 1.
        negative_count: The number of negatives that `fit` and `evaluate` sample uniformly for each batch. `None` gives
            the full softmax.
        attention: "plain" is the paper's ablation in which the preferences do not guide the attention.
        fusion: "concat" is the paper's ablation without gates. "none" uses only the intent LSTM's last state.
        use_projection: `False` is the paper's ablation with a single aspect.
        use_behavior_gates: `False` is the paper's ablation whose LSTM reads no behaviours or intervals.
        use_input_dropout: Whether `dropout` applies to the item embeddings as well as to the user embedding.
        use_shortcut: Whether a weighted sum of the history's item embeddings is added to the user embedding.
        tie_embeddings: Whether items are scored by their input embeddings and biases, and not by a separate table.
    """

    def __init__(
        self,
        item_count: int,
        behavior_count: int,
        item_categories: ArrayLike | None = None,
        *,
        item_attributes: ArrayLike | None = None,
        attribute_count: int | None = None,
        item_event_counts: ArrayLike | None = None,
        target_behavior: int | None = None,
        embedding_dim: int = 64,
        aspect_count: int = 3,
        aspect_dim: int = 64,
        max_length: int = 20,
        dropout: float = 0.2,
        category_weight: float = 1.0,
        support_weight: float = 1.0,
        negative_count: int | None = None,
        attention: Literal["refinement", "plain"] = "refinement",
        fusion: Literal["gated", "concat", "none"] = "gated",
        use_projection: bool = True,
        use_behavior_gates: bool = True,
        use_input_dropout: bool = False,
        use_shortcut: bool = False,
        tie_embeddings: bool = True,
        name: str = "maint",
    ) -> None:
        # Logits and losses are float32 under any policy. The encoder follows the global policy.
        super().__init__(name=name, dtype="float32")
        self.hyperparameters = MaintHyperparameters(
            item_count=item_count,
            behavior_count=behavior_count,
            target_behavior=behavior_count if target_behavior is None else target_behavior,
            embedding_dim=embedding_dim,
            aspect_count=aspect_count,
            aspect_dim=aspect_dim,
            max_length=max_length,
            dropout=dropout,
            category_weight=category_weight,
            support_weight=support_weight,
            negative_count=negative_count,
            attention=attention,
            fusion=fusion,
            use_projection=use_projection,
            use_behavior_gates=use_behavior_gates,
            use_input_dropout=use_input_dropout,
            use_shortcut=use_shortcut,
            tie_embeddings=tie_embeddings,
        )
        item_embedding = _create_item_embedding(
            self.hyperparameters, item_categories, item_attributes, attribute_count, item_event_counts
        )
        self.encoder = MaintEncoder(item_embedding, self.hyperparameters)
        # Transforms the user embedding when the query is for a purchase, and not for any interaction.
        self.purchase_kernel = self.add_weight("purchase_shift", (embedding_dim, embedding_dim), initializer="zeros")
        category_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum")
        self.category_task = tfrs.tasks.Ranking(category_loss, name="category_task")
        self.built = True

    @property
    def item_embedding(self) -> ItemEmbedding:
        return self.encoder.item_embedding

    @property
    def max_length(self) -> int:
        return self.hyperparameters.max_length

    # No branch here depends on a tensor's value, and AutoGraph would add seconds to each trace.
    @tf.autograph.experimental.do_not_convert
    def call(self, features: Features, training: bool = False) -> tf.Tensor:
        """Return the logits [batch_size, item_count + 1] of each user's next purchase. Column 0 is `MASKED_LOGIT`."""
        return self._compute_purchase_logits(self.encode_users(features, training).user_embeddings)

    def encode_users(self, features: Features, training: bool = False) -> MaintOutput:
        """Return each user's embedding after their last event, with the attention weights and gates behind it."""
        events = parse_features(features, self.hyperparameters)
        return self.encoder(build_prediction_batch(events, self.max_length), training=training)

    def encode_sequences(self, sequences: SequenceBatch, attribute_ids: tf.Tensor | None = None) -> MaintOutput:
        """Encode the targets of a packed batch for inference. See `MaintEncoder.call`."""
        return self.encoder(sequences, training=False, attribute_ids=attribute_ids)

    def build_queries(self, user_embeddings: tf.Tensor, is_purchase: tf.Tensor) -> tf.Tensor:
        """Return queries [n, embedding_dim + 2], whose dot products with `compute_item_embeddings()` are logits.

        `is_purchase` [n] is 1.0 to predict a purchase, and 0.0 to predict any interaction.
        """
        is_purchase = is_purchase[:, None]
        if self.hyperparameters.support_weight:
            user_embeddings += is_purchase * tf.matmul(user_embeddings, self.purchase_kernel)
        return tf.concat([user_embeddings, tf.ones_like(is_purchase), is_purchase], 1)

    def compute_item_embeddings(self) -> tf.Tensor:
        """Return the output embeddings [item_count + 1, embedding_dim + 2]. The bias of index 0 is `MASKED_LOGIT`."""
        item_indices = tf.range(self.item_embedding.item_count)
        return self.item_embedding.embed_outputs(item_indices, MASKED_LOGIT * cast_to_float(item_indices == 0))

    def compute_batch_loss(self, batch: Mapping[str, tf.Tensor], training: bool = False) -> tf.Tensor:
        """Return the loss of a packed batch, which holds the fields of `SequenceBatch` and `SoftmaxTargets`."""
        sequences = SequenceBatch(*(batch[name] for name in SequenceBatch._fields))
        targets = SoftmaxTargets(*(batch[name] for name in SoftmaxTargets._fields))
        return self._compute_target_loss(self.encoder(sequences, training=training).user_embeddings, targets)

    @tf.autograph.experimental.do_not_convert
    def compute_loss(self, features: Features, training: bool = False) -> tf.Tensor:
        """Return the mean loss over the events of `features`, and update the compiled metrics on the purchases."""
        events = parse_features(features, self.hyperparameters)
        sequences, targets = build_training_batch(events, self.hyperparameters)
        user_embeddings = self.encoder(sequences, training=training).user_embeddings
        # Metrics need the logits of all items, which a sampled softmax otherwise avoids.
        if getattr(self, "has_metrics", False):
            logits = self._compute_purchase_logits(user_embeddings)
            self.compiled_metrics.update_state(targets.target_items, logits, sample_weight=targets.is_purchase)
        return self._compute_target_loss(user_embeddings, targets)

    def compile(
        self,
        optimizer: Any = "adam",
        loss: None = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        **kwargs: Any,
    ) -> None:
        """Configure training. Each metric receives the purchased item ids and the logits of all items."""
        if loss is not None:
            raise ValueError(f"Maint computes its own loss, so `loss` must be None; received {loss!r}.")
        # All metrics are weighted, because the weights select the purchases.
        all_metrics = [metric for metric in tf.nest.flatten([metrics, weighted_metrics]) if metric is not None]
        super().compile(optimizer=optimizer, weighted_metrics=all_metrics, **kwargs)
        self.has_metrics = bool(all_metrics)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Restore the optimizer and the metrics when loading. Keras skips this for a model that overrides `compile`."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if isinstance(self.optimizer, keras.optimizers.Optimizer):  # legacy optimizers have no `build`
            self.optimizer.build(self.trainable_weights)

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = self._compute_total_loss(data, training=True)
        # Zero gradients for the weights of disabled parts keep the optimizer's variables the same after loading.
        gradients = tape.gradient(loss, self.trainable_weights, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return self.get_metrics_result()

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        self._compute_total_loss(data, training=False)
        return self.get_metrics_result()

    def build(self, input_shape: Any) -> None:
        """Do nothing, because the constructor creates the weights. Keras would call the model on float inputs."""

    def summary(self, *args: Any, expand_nested: bool = True, **kwargs: Any) -> None:
        """Print the summary, by default with the encoder's layers."""
        super().summary(*args, expand_nested=expand_nested, **kwargs)

    def get_config(self) -> dict[str, Any]:
        attribute_ids = self.item_embedding.attribute_ids.numpy()[1:]
        return {
            **self.hyperparameters.model_dump(),
            "item_categories": attribute_ids[:, 0].tolist(),
            "item_attributes": attribute_ids[:, 1:].tolist() if attribute_ids.shape[1] > 1 else None,
            "attribute_count": self.item_embedding.attribute_count - 1,
            "item_event_counts": self.item_embedding.event_counts[1:].tolist(),
            "name": self.name,
        }

    def _compute_total_loss(self, data: Any, training: bool) -> tf.Tensor:
        """Return a step's loss with any regularisation, scaled for the number of replicas, and record it as "loss"."""
        features, labels, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if labels is not None or sample_weight is not None:
            raise ValueError(
                "Maint takes its targets from the features, so `y` and `sample_weight` must be None; "
                f"received y={labels!r} and sample_weight={sample_weight!r}."
            )
        loss = self.compute_loss(features, training=training)
        return self.compiled_loss(None, loss, regularization_losses=[loss, *self.losses])

    def _compute_purchase_logits(self, user_embeddings: tf.Tensor) -> tf.Tensor:
        queries = self.build_queries(user_embeddings, tf.ones_like(user_embeddings[:, 0]))
        return tf.matmul(queries, self.compute_item_embeddings(), transpose_b=True)

    def _compute_target_loss(self, user_embeddings: tf.Tensor, targets: SoftmaxTargets) -> tf.Tensor:
        """Return the weighted sum of the item and category cross-entropies."""
        # The other targets of the batch are not used as negatives, because those of one window are correlated.
        target_embeddings = self.item_embedding.embed_outputs(targets.target_items, tf.zeros_like(targets.is_purchase))
        negative_offsets = tf.where(targets.negative_items > 0, -targets.negative_log_probabilities, MASKED_LOGIT)
        negative_embeddings = self.item_embedding.embed_outputs(targets.negative_items, negative_offsets)
        queries = self.build_queries(user_embeddings, targets.is_purchase)
        item_losses = compute_sampled_softmax_loss(
            queries, target_embeddings, negative_embeddings, targets.masked_pairs
        )
        loss = tf.reduce_sum(targets.target_weights * item_losses)
        if self.hyperparameters.category_weight and self.item_embedding.has_categories:
            loss += self._compute_category_loss(user_embeddings, targets)
        return loss

    def _compute_category_loss(self, user_embeddings: tf.Tensor, targets: SoftmaxTargets) -> tf.Tensor:
        """Return the weighted cross-entropy of the leaf categories of the purchases that have one."""
        categories = self.item_embedding.get_leaf_categories(targets.target_items)
        weights = self.hyperparameters.category_weight * targets.target_weights * targets.is_purchase
        weights *= cast_to_float(categories > 0)
        active_indices = select_active_indices(weights > 0)
        logits = self.item_embedding.compute_category_logits(tf.gather(user_embeddings, active_indices))
        labels = self.item_embedding.get_category_labels(tf.gather(categories, active_indices))
        return self.category_task(labels, logits, tf.gather(weights, active_indices), compute_metrics=False)


def _create_item_embedding(
    hyperparameters: MaintHyperparameters,
    item_categories: ArrayLike | None,
    item_attributes: ArrayLike | None,
    attribute_count: int | None,
    item_event_counts: ArrayLike | None,
) -> ItemEmbedding:
    """Validate `Maint`'s array arguments, and create the embedding with an additional row 0 for padding."""
    item_count = hyperparameters.item_count
    attribute_ids = np.zeros((item_count, 1), np.int32)
    if item_categories is not None:
        attribute_ids = validate_item_array("item_categories", item_categories, item_count)[:, None]
    if item_attributes is not None:
        further_ids = validate_item_array("item_attributes", item_attributes, item_count, rank=2)
        attribute_ids = np.concatenate([attribute_ids, further_ids], 1)

    max_attribute_id = int(attribute_ids.max())
    if attribute_count is None:
        attribute_count = max_attribute_id
    if attribute_count < max_attribute_id:
        raise ValueError(
            f"`attribute_count` must be at least the largest category or attribute id, {max_attribute_id}; "
            f"received {attribute_count}."
        )

    event_counts = np.ones(item_count, np.int64)
    if item_event_counts is not None:
        event_counts = validate_item_array("item_event_counts", item_event_counts, item_count)
    if not event_counts.any():
        raise ValueError("`item_event_counts` must have a positive entry; received only zeros.")

    return ItemEmbedding(
        attribute_ids=np.pad(attribute_ids, [(1, 0), (0, 0)]),
        attribute_count=attribute_count + 1,
        event_counts=np.pad(event_counts, (1, 0)),
        embedding_dim=hyperparameters.embedding_dim,
        tie_embeddings=hyperparameters.tie_embeddings,
    )
