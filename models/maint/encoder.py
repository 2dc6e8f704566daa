"""MAINT's encoder: from windows of events to user embeddings."""

from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras as keras

from facetrec.models.base.embedding import IdEmbedding
from facetrec.models.base.ops import cast_to_float
from facetrec.models.maint.attention import RefinementAttention
from facetrec.models.maint.fusion import GatedFusion
from facetrec.models.maint.hyperparameters import MaintHyperparameters
from facetrec.models.maint.item_embedding import ItemEmbedding
from facetrec.models.maint.lstm import BehaviorLSTM
from facetrec.models.maint.sequence_batch import INTERVAL_BOUNDARIES_SECONDS, SequenceBatch

SIDE_DIM_DIVISOR = 4  # behaviour and interval embeddings have `embedding_dim` divided by this
POOLING_DECAY = 0.8  # per step, of an event's weight in the shortcut


class MaintOutput(NamedTuple):
    """The encoder's result for each target."""

    user_embeddings: tf.Tensor  # [target_count, embedding_dim]: the paper's hF, in float32
    attention_weights: tf.Tensor  # [target_count, aspect_count, step_count - 1]: α, from the window's first event
    gates: tf.Tensor  # [target_count, aspect_count]: β


class MaintEncoder(keras.Model):
    """Encodes a `SequenceBatch`. Both LSTMs run once over each window, and every query reads the states before it.

    The order in which the weights are created determines their initial values for a given seed.
    """

    def __init__(self, item_embedding: ItemEmbedding, hyperparameters: MaintHyperparameters) -> None:
        super().__init__(name="encoder")
        self.hyperparameters = hyperparameters
        self.item_embedding = item_embedding

        embedding_dim = hyperparameters.embedding_dim
        input_dim = 2 * embedding_dim if item_embedding.has_attributes else embedding_dim
        side_dim = max(embedding_dim // SIDE_DIM_DIVISOR, 1)
        gate_input_dim = 2 * side_dim if hyperparameters.use_behavior_gates else 0
        self.aspect_count = hyperparameters.aspect_count if hyperparameters.use_projection else 1
        self.aspect_dim = hyperparameters.aspect_dim if hyperparameters.use_projection else embedding_dim
        behavior_count = hyperparameters.behavior_count
        interval_count = len(INTERVAL_BOUNDARIES_SECONDS) + 1

        self.preference_lstm = BehaviorLSTM(input_dim, 0, embedding_dim, "preference")
        self.intent_lstm = BehaviorLSTM(input_dim, gate_input_dim, embedding_dim, "intent")
        self.behavior_embedding = IdEmbedding("behaviors/embedding", (behavior_count, side_dim), "behaviors")
        self.interval_embeddings = self.add_weight("intervals", (interval_count, side_dim), initializer="uniform")
        self.projection_kernel = self.add_weight("projection", (embedding_dim, self.aspect_count * self.aspect_dim))
        self.attention = RefinementAttention(
            embedding_dim, self.aspect_count, self.aspect_dim, use_preferences=hyperparameters.attention == "refinement"
        )
        self.fusion = GatedFusion(
            embedding_dim, self.aspect_count, self.aspect_dim, use_gates=hyperparameters.fusion == "gated"
        )
        self.pooling_weights = IdEmbedding("behaviors/pool", (behavior_count,), "behaviors", initializer="ones")
        self.built = True

    def call(
        self, sequences: SequenceBatch, training: bool = False, attribute_ids: tf.Tensor | None = None
    ) -> MaintOutput:
        """Encode each target's history.

        `attribute_ids` [n, slot_count] replaces the attributes from training. It may have further rows, for items that
        were added after training.
        """
        hyperparameters = self.hyperparameters
        # The LSTMs are time-major.
        items = tf.transpose(sequences.items)
        behaviors = tf.transpose(sequences.behaviors)
        intervals = tf.transpose(sequences.intervals)
        purchases = tf.transpose(sequences.purchases)

        item_inputs = self._embed_items(items, training, attribute_ids)
        side_inputs = []
        if hyperparameters.use_behavior_gates:
            side_inputs = [self.behavior_embedding.lookup(behaviors), tf.gather(self.interval_embeddings, intervals)]
        intent_states = self.intent_lstm(item_inputs + side_inputs, items < 0)
        preference_states = self.preference_lstm(self._embed_items(purchases, training, attribute_ids), purchases < 0)

        preferences = _gather_steps(preference_states, sequences.last_purchase_steps, sequences.purchase_rows)
        if hyperparameters.use_projection:
            preferences = tf.matmul(preferences, self.projection_kernel)
        preferences = tf.reshape(preferences, [-1, self.aspect_count, self.aspect_dim])
        flat_intent_states = tf.reshape(intent_states, [-1, hyperparameters.embedding_dim])
        intents, attention_weights = self.attention(preferences, flat_intent_states, _find_history_states(sequences))

        user_embeddings, gates = self.fusion(preferences, intents)
        if hyperparameters.fusion == "none":
            last_steps = sequences.separator_steps + sequences.history_lengths
            user_embeddings = _gather_steps(intent_states, last_steps, sequences.query_rows)
        user_embeddings = cast_to_float(user_embeddings)
        if hyperparameters.use_shortcut:
            weighted_inputs = tf.add_n(item_inputs) * self.pooling_weights.lookup(behaviors)[..., None]
            user_embeddings += _pool_history(cast_to_float(weighted_inputs), sequences)

        return MaintOutput(
            user_embeddings=self._apply_dropout(tf.gather(user_embeddings, sequences.target_queries), training),
            attention_weights=tf.gather(attention_weights, sequences.target_queries),
            gates=tf.gather(gates, sequences.target_queries),
        )

    def get_config(self) -> dict[str, Any]:
        """Return only the name. `Maint` recreates its encoder from its own config."""
        return {"name": self.name}

    def _embed_items(self, items: tf.Tensor, training: bool, attribute_ids: tf.Tensor | None) -> list[tf.Tensor]:
        """Return the input embeddings of `items`. Separators and items added after training use the id embedding 0."""
        item_indices = tf.maximum(items, 0)
        if attribute_ids is not None:
            attribute_ids = tf.gather(attribute_ids, item_indices)
            item_indices = tf.where(item_indices < self.item_embedding.item_count, item_indices, 0)
        embeddings = self.item_embedding.embed_inputs(item_indices, attribute_ids)
        if not self.hyperparameters.use_input_dropout:
            return embeddings
        return [self._apply_dropout(values, training) for values in embeddings]

    def _apply_dropout(self, values: tf.Tensor, training: bool) -> tf.Tensor:
        if training and self.hyperparameters.dropout:
            return tf.nn.dropout(values, self.hyperparameters.dropout)
        return values


def _gather_steps(values: tf.Tensor, steps: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Return `values[steps[i], rows[i]]` for each i, where `values` is [step_count, row_count, dim]."""
    flat_values = tf.reshape(values, [-1, values.shape[-1]])
    return tf.gather(flat_values, steps * tf.shape(values)[1] + rows)


def _find_history_states(sequences: SequenceBatch) -> tf.Tensor:
    """Return the indices [query_count, step_count - 1] of each query's history into the flattened time-major states.

    The rows are padded with -1.
    """
    row_count, step_count = tf.unstack(tf.shape(sequences.items))
    offsets = tf.range(1, step_count)
    state_indices = (sequences.separator_steps[:, None] + offsets) * row_count + sequences.query_rows[:, None]
    return tf.where(offsets <= sequences.history_lengths[:, None], state_indices, -1)


def _pool_history(embeddings: tf.Tensor, sequences: SequenceBatch) -> tf.Tensor:
    """Return the weighted sum [query_count, dim] of each query's history in `embeddings` [step_count, row_count, dim].

    The weights decay exponentially from the latest event, and have an L2 norm of 1.
    """
    step_count = tf.shape(embeddings)[0]
    steps = tf.range(step_count)
    step_distances = cast_to_float(tf.abs(steps[:, None] - steps))
    decay_matrix = tf.linalg.band_part(POOLING_DECAY**step_distances, -1, 0)
    running_sums = tf.matmul(decay_matrix, tf.reshape(embeddings, [step_count, -1]))
    running_sums = tf.reshape(running_sums, [step_count, -1, embeddings.shape[-1]])

    # A running sum covers its whole row, so the contribution of earlier windows is subtracted.
    total_decay = POOLING_DECAY ** cast_to_float(sequences.history_lengths)[:, None]
    last_steps = sequences.separator_steps + sequences.history_lengths
    sums_at_query = _gather_steps(running_sums, last_steps, sequences.query_rows)
    sums_at_separator = _gather_steps(running_sums, sequences.separator_steps, sequences.query_rows)
    history_sums = sums_at_query - total_decay * sums_at_separator
    squared_norms = (1 - tf.square(total_decay)) / (1 - POOLING_DECAY**2)
    return history_sums * tf.math.rsqrt(tf.maximum(squared_norms, 1))
