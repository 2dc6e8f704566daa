"""The ranker: a small network that estimates each candidate's probability of being in the user's next order."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras as keras

from facetrec.config.ranker import RankerSettings
from facetrec.models.base.ops import MASKED_LOGIT, cast_to_float
from facetrec.models.ranker import batch_keys
from facetrec.models.ranker.features import FeatureSpec
from facetrec.models.scorers.history import HistoryBatch
from facetrec.schema.units import SECONDS_PER_HOUR

INITIAL_LOGIT = -6.0  # of every candidate, before training
DAMPING = 0.3  # scales the paths without a hidden layer, which Adam would otherwise move too fast
LINEAR_L2_RATIO = 0.2  # the penalty on the linear and output layers, relative to that on the hidden layers
SESSION_TIMEOUT_SECONDS = SECONDS_PER_HOUR  # after the user's last event, during which their session may continue

# Queries are calibrated in groups: by whether the session is open, and by how many of these lengths the history has.
CALIBRATION_HISTORY_LENGTHS = (2, 5)
CALIBRATION_GROUP_COUNT = 2 * (1 + len(CALIBRATION_HISTORY_LENGTHS))
CALIBRATION_PIVOT_LOGIT = -2.0  # the logit that a calibration's slope leaves unchanged

RankerBatch = Mapping[str, tf.Tensor]  # see `batch_keys`


def compute_query_features(history: HistoryBatch, user_indices: tf.Tensor) -> dict[str, tf.Tensor]:
    """Return the ranker's `IN_SESSION` and `CALIBRATION_GROUP` inputs for each of `user_indices`."""
    in_session = tf.cast(history.idle_seconds < SESSION_TIMEOUT_SECONDS, tf.int32)
    history_lengths = history.row_splits[1:] - history.row_splits[:-1]
    length_buckets = tf.reduce_sum(tf.cast(history_lengths[:, None] >= CALIBRATION_HISTORY_LENGTHS, tf.int32), 1)
    return {
        batch_keys.IN_SESSION: cast_to_float(tf.gather(in_session, user_indices)),
        batch_keys.CALIBRATION_GROUP: tf.gather(in_session + 2 * length_buckets, user_indices),
    }


class Ranker(tfrs.Model):
    """Scores each candidate independently, from its standardized features x and the logit n of the paper's network.

        base  = MLP(x) + (w + in_history · (w' + in_session · w'')) · x
        logit = base + has_network_logit · (g n + b)        g and b are linear in [x, base], and start at zero

    On little data the L2 penalty leaves mostly the linear path, so that path has separate weights for the items of
    the history, and for those during an open session. In training, `has_network_logit` is 1 only for the queries that
    the paper's network didn't train on. They alone fit the gate (g, b), while all queries fit the base.
    """

    def __init__(self, settings: RankerSettings, feature_spec: FeatureSpec) -> None:
        super().__init__(name="ranker")
        self.settings = settings
        self.feature_spec = feature_spec
        self.hidden_layers = keras.Sequential([keras.layers.Dense(units, "relu") for units in settings.layers])
        self.output_layer = keras.layers.Dense(1, kernel_initializer="zeros")
        self.linear_layer = keras.layers.Dense(3, kernel_initializer="zeros")  # w, w' and w''
        self.network_gate = keras.layers.Dense(2, kernel_initializer="zeros")  # g and b
        self.task = tfrs.tasks.Ranking(keras.losses.BinaryCrossentropy(from_logits=True, reduction="sum"))
        # Training sets these two from its data.
        self.l2_penalty = 0.0
        self.max_idle_seconds = np.inf  # a request's idle time is clipped to the longest in training

    def build(self, feature_count: int) -> None:
        # The rows are each feature's mean, standard deviation, minimum and maximum in training.
        self.feature_statistics = self.add_weight("ranges", (4, feature_count), initializer="ones", trainable=False)
        # The slope and the shift that calibrate the logits of each calibration group.
        self.calibration = self.add_weight(
            "corrections", (CALIBRATION_GROUP_COUNT, 2), initializer="zeros", trainable=False
        )
        self.hidden_layers.build([None, feature_count])
        self.output_layer.build([None, self.settings.layers[-1]])
        self.linear_layer.build([None, feature_count])
        self.network_gate.build([None, feature_count + 1])
        self.built = True

    def get_stored_weights(self) -> list[tf.Variable]:
        """Return the weights in the order of the stored formats 1 and 2, which identify a weight by its position."""
        weights = []
        for layer in (*self.hidden_layers.layers, self.output_layer, self.linear_layer, self.network_gate):
            weights += [layer.kernel, layer.bias]
        return [*weights, self.feature_statistics, self.calibration]

    def call(self, batch: RankerBatch, training: bool = False) -> tf.Tensor:
        """Return the uncalibrated [candidate_count] logits."""
        features = self._standardize_features(batch[batch_keys.FEATURES])
        common_terms, history_terms, session_terms = tf.unstack(DAMPING * self.linear_layer(features), axis=1)
        history_terms += batch[batch_keys.IN_SESSION] * session_terms
        mlp_terms = self.output_layer(self.hidden_layers(features))[:, 0]
        base_logits = mlp_terms + common_terms + cast_to_float(batch[batch_keys.IN_HISTORY]) * history_terms

        gate_inputs = tf.concat([DAMPING * features, base_logits[:, None]], 1)
        gains, biases = tf.unstack(DAMPING * self.network_gate(gate_inputs), axis=1)
        network_terms = gains * batch[batch_keys.NETWORK_LOGIT] + biases
        return INITIAL_LOGIT + base_logits + batch[batch_keys.HAS_NETWORK_LOGIT] * network_terms

    def predict_log_probabilities(self, batch: RankerBatch) -> tf.Tensor:
        """Return calibrated log probabilities. A query's candidates share a calibration, which keeps their order."""
        logits = self(batch)
        slopes, shifts = tf.unstack(tf.gather(self.calibration, batch[batch_keys.CALIBRATION_GROUP]), axis=1)
        return tf.math.log_sigmoid(logits + slopes * (logits - CALIBRATION_PIVOT_LOGIT) + shifts)

    def compute_batch_loss(self, batch: RankerBatch, training: bool = False) -> tf.Tensor:
        """Return the sum of a sigmoid loss, a softmax loss and, in training, the L2 penalty.

        The softmax over each query's candidates learns their order, and the sigmoid makes each score a probability.
        The candidates are a sample, and `SAMPLING_OFFSET` makes both losses estimate those of the whole catalogue.
        """
        logits = self(batch)
        labels = batch[batch_keys.IN_NEXT_ORDER][:, None]
        sampled_logits = (logits + batch[batch_keys.SAMPLING_OFFSET])[:, None]
        loss = self.task(labels, sampled_logits, batch[batch_keys.SIGMOID_WEIGHT], compute_metrics=False)
        loss += self._compute_softmax_loss(logits, batch)
        if training:
            loss += self.l2_penalty * _sum_squared_kernels([*self.hidden_layers.layers, self.network_gate])
            loss += self.l2_penalty * LINEAR_L2_RATIO * _sum_squared_kernels([self.output_layer, self.linear_layer])
        return loss

    def compute_loss(self, inputs: RankerBatch, training: bool = False) -> tf.Tensor:
        """Return the loss that `tfrs.Model` minimizes in `fit`."""
        return self.compute_batch_loss(inputs, training)

    def _standardize_features(self, features: tf.Tensor) -> tf.Tensor:
        means, stddevs, minima, maxima = tf.unstack(self.feature_statistics)
        clipped_features = tf.minimum(tf.maximum(cast_to_float(features), minima), maxima)
        return (clipped_features - means) / stddevs

    def _compute_softmax_loss(self, logits: tf.Tensor, batch: RankerBatch) -> tf.Tensor:
        query_indices = batch[batch_keys.QUERY_INDEX]
        max_query_count = self.settings.batch_size
        mask_terms = MASKED_LOGIT * (1 - batch[batch_keys.IN_SOFTMAX])
        scores = tf.math.log_sigmoid(logits) + batch[batch_keys.SAMPLING_OFFSET] + mask_terms
        max_scores = tf.stop_gradient(tf.math.unsorted_segment_max(scores, query_indices, max_query_count))
        scores -= tf.gather(max_scores, query_indices)
        normalizers = tf.math.unsorted_segment_sum(tf.exp(scores), query_indices, max_query_count)
        cross_entropies = tf.math.log(tf.gather(normalizers, query_indices)) - scores
        return tf.reduce_sum(batch[batch_keys.SOFTMAX_WEIGHT] * cross_entropies)


def _sum_squared_kernels(layers: list[keras.layers.Dense]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(tf.square(layer.kernel)) for layer in layers])
