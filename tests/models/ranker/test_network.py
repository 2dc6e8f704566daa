import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, logsumexp

from facetrec.components.train.step import TrainStep
from facetrec.config.ranker import RankerSettings
from facetrec.models.base.optimizer import LazyAdam
from facetrec.models.ranker import batch_keys as keys
from facetrec.models.ranker.features import FeatureSpec
from facetrec.models.ranker.network import (
    CALIBRATION_GROUP_COUNT,
    CALIBRATION_PIVOT_LOGIT,
    DAMPING,
    INITIAL_LOGIT,
    Ranker,
)

RNG = np.random.default_rng(0)
CANDIDATE_COUNT = 12
FEATURE_COUNT = 5
BATCH = {
    **{
        key: (RNG.random(CANDIDATE_COUNT) < 0.5).astype(np.float32)
        for key in (keys.IN_HISTORY, keys.IN_SESSION, keys.HAS_NETWORK_LOGIT, keys.IN_NEXT_ORDER)
    },
    keys.FEATURES: RNG.normal(0, 2, (CANDIDATE_COUNT, FEATURE_COUNT)).astype(np.float32),
    keys.NETWORK_LOGIT: RNG.normal(size=CANDIDATE_COUNT).astype(np.float32),
    keys.SAMPLING_OFFSET: RNG.random(CANDIDATE_COUNT, np.float32),
    keys.SIGMOID_WEIGHT: RNG.random(CANDIDATE_COUNT, np.float32),
    keys.SOFTMAX_WEIGHT: np.float32([1, 0, 0, 0, 0.5, 0.5, 0, 0, 0, 0, 0, 0]),
    keys.IN_SOFTMAX: np.float32([1, 1, 0] + [1] * 9),
    keys.QUERY_INDEX: np.repeat([0, 1, 2], 4),
}


def build_ranker(layers):
    ranker = Ranker(RankerSettings(layers=layers), FeatureSpec(["buy"], 1.0))
    ranker.build(FEATURE_COUNT)
    return ranker


def apply_dense(layer, inputs):
    return inputs @ layer.kernel.numpy() + layer.bias.numpy()


def convert_to_tensors(batch):
    return {key: tf.constant(values) for key, values in batch.items()}


@pytest.fixture(scope="module")
def ranker():
    """Has random weights. Every feature has mean 0.5, standard deviation 2, and the range -1 to 3."""
    ranker = build_ranker(layers=[4])
    for weight in ranker.trainable_weights:
        weight.assign(RNG.normal(size=weight.shape))
    ranker.feature_statistics.assign(np.array([[0.5], [2], [-1], [3]]) * np.ones(FEATURE_COUNT))
    return ranker


def test_logit_matches_formula(ranker):
    features = (np.clip(BATCH[keys.FEATURES], -1, 3) - 0.5) / 2
    common_terms, history_terms, session_terms = DAMPING * apply_dense(ranker.linear_layer, features).T
    hidden_activations = np.maximum(apply_dense(ranker.hidden_layers.layers[0], features), 0)
    base_logits = apply_dense(ranker.output_layer, hidden_activations)[:, 0]
    base_logits += common_terms + BATCH[keys.IN_HISTORY] * (history_terms + BATCH[keys.IN_SESSION] * session_terms)
    gains, biases = DAMPING * apply_dense(ranker.network_gate, np.c_[DAMPING * features, base_logits]).T
    network_terms = BATCH[keys.HAS_NETWORK_LOGIT] * (gains * BATCH[keys.NETWORK_LOGIT] + biases)
    np.testing.assert_allclose(ranker(BATCH), INITIAL_LOGIT + base_logits + network_terms, rtol=1e-4, atol=1e-5)


def test_loss_is_sigmoid_plus_softmax_and_ignores_padding(ranker):
    logits = ranker(BATCH).numpy().astype(float)
    sampled_logits = logits + BATCH[keys.SAMPLING_OFFSET]
    sigmoid_losses = np.logaddexp(0, sampled_logits) - BATCH[keys.IN_NEXT_ORDER] * sampled_logits
    scores = np.log(expit(logits)) + BATCH[keys.SAMPLING_OFFSET]
    softmax_loss = logsumexp(scores[[0, 1, 3]]) - scores[0] + logsumexp(scores[4:8]) - scores[4:6].mean()
    expected = pytest.approx(BATCH[keys.SIGMOID_WEIGHT] @ sigmoid_losses + softmax_loss, rel=1e-4)

    assert float(ranker.compute_batch_loss(convert_to_tensors(BATCH))) == expected
    assert float(ranker.compute_loss(convert_to_tensors(BATCH))) == expected
    padded_batch = {key: tf.concat([values, 0 * values[:3]], 0) for key, values in BATCH.items()}
    assert float(ranker.compute_batch_loss(padded_batch)) == expected


def test_gate_gets_no_gradient_without_network_logits(ranker):
    batch = convert_to_tensors(BATCH | {keys.HAS_NETWORK_LOGIT: np.zeros(CANDIDATE_COUNT, np.float32)})
    with tf.GradientTape() as tape:
        loss = ranker.compute_batch_loss(batch)
    gate_gradient, output_gradient = tape.gradient(loss, [ranker.network_gate.kernel, ranker.output_layer.kernel])
    assert not gate_gradient.numpy().any()
    assert output_gradient.numpy().any()


def test_calibration_affects_only_its_group(ranker):
    # Group 0 gets a slope of -0.5, and group 1 a shift of 1.
    ranker.calibration.assign(np.eye(CALIBRATION_GROUP_COUNT, 2, dtype=np.float32) * [-0.5, 1])
    logits = ranker(BATCH).numpy()
    groups = BATCH[keys.QUERY_INDEX]
    expected = np.select([groups == 0, groups == 1], [(logits + CALIBRATION_PIVOT_LOGIT) / 2, logits + 1], logits)
    log_probabilities = ranker.predict_log_probabilities(BATCH | {keys.CALIBRATION_GROUP: groups})
    np.testing.assert_allclose(np.exp(log_probabilities), expit(expected), rtol=1e-4)


@pytest.mark.parametrize("is_gate_trainable", [True, False])
def test_stored_weight_order_is_that_of_formats_1_and_2(is_gate_trainable):
    ranker = build_ranker(layers=[8, 7])
    ranker.network_gate.trainable = is_gate_trainable
    weights = ranker.get_stored_weights()
    assert [tuple(weight.shape) for weight in weights] == [
        *[(5, 8), (8,), (8, 7), (7,)],  # the hidden layers
        *[(7, 1), (1,)],  # the output layer
        *[(5, 3), (3,)],  # the linear layer
        *[(6, 2), (2,)],  # the network gate
        (4, 5),  # the feature statistics
        (6, 2),  # the calibration
    ]
    assert weights[-1] is ranker.calibration
    assert {weight.ref() for weight in weights} == {weight.ref() for weight in ranker.weights}


def test_xla_step_matches_plain_step(ranker):
    """The batches have two sizes, and the dtypes in which training keeps its rows."""
    batch = BATCH | {
        keys.FEATURES: BATCH[keys.FEATURES].astype(np.float16),
        keys.IN_HISTORY: BATCH[keys.IN_HISTORY] > 0,
    }
    batches = [batch, {key: values[:8] for key, values in batch.items()}]
    initial_weights = ranker.get_weights()
    results = []
    for use_xla in (False, True):
        optimizer = LazyAdam(0.1)
        optimizer.epsilon = 0.1  # or else Adam would scale rounding errors up to whole steps
        step = TrainStep(ranker, optimizer, tf.distribute.get_strategy(), use_xla)
        losses = step.run_batches(batches)
        results.append(np.r_[losses, np.concatenate([weight.ravel() for weight in ranker.get_weights()])])
        ranker.set_weights(initial_weights)
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-4)
    assert step.padded_sizes[keys.FEATURES] == 64
