"""Each layer is compared with its equations, computed in NumPy for one target at a time."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax

from facetrec.models.maint.attention import RefinementAttention
from facetrec.models.maint.fusion import GatedFusion
from facetrec.models.maint.item_embedding import ItemEmbedding
from facetrec.models.maint.lstm import BehaviorLSTM
from facetrec.models.maint.sampled_softmax import compute_sampled_softmax_loss

RANDOM = np.random.default_rng(0)


def sample_normal(*shape):
    return RANDOM.normal(0, 0.5, shape).astype(np.float32)


def randomize_weights(layer):
    layer.set_weights([sample_normal(*weight.shape) for weight in layer.weights])
    return layer


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("side_dim", "xla"), [(0, False), (2, False), (2, True)])
def test_lstm_feeds_side_inputs_only_to_gates_and_resets_at_separators(side_dim, xla):
    layer = randomize_weights(BehaviorLSTM(input_dim=3, side_dim=side_dim, units=4, name="lstm"))
    inputs = sample_normal(5, 2, 3)
    side_inputs = sample_normal(5, 2, side_dim)
    is_separator = np.array([[1, 0, 0, 1, 0], [0, 0, 0, 0, 0]], bool).T
    states = tf.function(layer, autograph=False, jit_compile=xla)([inputs, side_inputs], is_separator).numpy()

    w_i, w_f, w_c, w_o = np.split(layer.kernel.numpy(), 4, -1)
    b_i, b_f, b_c, b_o = np.split(layer.bias.numpy(), 4)
    w_c = np.delete(w_c, range(3, 3 + side_dim), 0)
    for row in range(2):
        state = np.zeros(4)
        cell = np.zeros(4)
        for step in range(5):
            gate_inputs = np.r_[inputs[step, row], side_inputs[step, row], state]
            cell_input = np.tanh(np.r_[inputs[step, row], state] @ w_c + b_c)
            cell = expit(gate_inputs @ w_f + b_f) * cell + expit(gate_inputs @ w_i + b_i) * cell_input
            state = expit(gate_inputs @ w_o + b_o) * np.tanh(cell)
            if is_separator[step, row]:
                state = np.zeros(4)
                cell = np.zeros(4)
            assert_close(states[step, row], state)


def test_lstm_gradients_match_finite_differences():
    layer = randomize_weights(BehaviorLSTM(input_dim=2, side_dim=1, units=2, name="lstm"))
    is_separator = np.array([[0], [0], [1], [0], [0]], bool)

    def compute_states(inputs, kernel, bias):
        vars(layer).update(kernel=kernel, bias=bias)
        return layer.call([inputs], is_separator)

    arguments = [tf.constant(values) for values in (sample_normal(5, 1, 3), *layer.get_weights())]
    analytic_jacobians, numeric_jacobians = tf.test.compute_gradient(compute_states, arguments, delta=0.01)
    for analytic, numeric in zip(analytic_jacobians, numeric_jacobians, strict=True):
        np.testing.assert_allclose(analytic, numeric, atol=1e-3)


@pytest.mark.parametrize("use_preferences", [True, False])
def test_attention_reads_only_the_listed_states(use_preferences):
    layer = RefinementAttention(state_dim=4, aspect_count=3, aspect_dim=2, use_preferences=use_preferences)
    randomize_weights(layer)
    preferences = sample_normal(4, 3, 2)
    states = sample_normal(2, 5, 4)
    query_rows = [0, 1, 1, 0]
    history_lengths = [5, 2, 1, 0]
    is_in_history = np.arange(5) < np.c_[history_lengths]
    state_indices = np.where(is_in_history, np.arange(10).reshape(2, 5)[query_rows], -1).astype(np.int32)
    intents, attention_weights = layer(preferences, states.reshape(10, 4), state_indices)

    key_kernels = np.split(layer.key_kernel.numpy(), 3, 1)
    biases = np.split(layer.bias.numpy(), 3)
    for query in range(3):
        history = states[query_rows[query], : history_lengths[query]]
        for aspect in range(3):
            query_term = preferences[query, aspect] @ layer.query_kernel[aspect].numpy() if use_preferences else 0
            hidden = np.tanh(query_term + history @ key_kernels[aspect] + biases[aspect])
            weights = softmax(hidden @ layer.score_vectors[aspect].numpy())
            assert_close(attention_weights[query, aspect], np.pad(weights, (0, 5 - len(history))))
            assert_close(intents[query, aspect], weights @ (history @ layer.value_kernel[aspect].numpy()))
    assert not np.any(intents[3])
    assert not np.any(attention_weights[3])


def test_gated_fusion_interpolates_each_aspect():
    layer = randomize_weights(GatedFusion(output_dim=4, aspect_count=3, aspect_dim=2, use_gates=True))
    preferences = sample_normal(1, 3, 2)
    intents = sample_normal(1, 3, 2)
    user_embeddings, gates = layer(preferences, intents)

    w, b, kernel = layer.get_weights()
    beta = [expit(w[j] @ np.r_[preferences[0, j], intents[0, j]] + b[j]) for j in range(3)]
    fused = np.concatenate([(1 - beta[j]) * preferences[0, j] + beta[j] * intents[0, j] for j in range(3)])
    assert_close(user_embeddings[0], fused @ kernel)
    assert_close(gates[0], beta)


def test_fusion_without_gates_concatenates():
    layer = randomize_weights(GatedFusion(output_dim=4, aspect_count=2, aspect_dim=2, use_gates=False))
    preferences = sample_normal(1, 2, 2)
    intents = sample_normal(1, 2, 2)
    user_embeddings, _ = layer(preferences, intents)
    concatenated = np.r_[preferences[0, 0], intents[0, 0], preferences[0, 1], intents[0, 1]]
    assert_close(user_embeddings[0], concatenated @ layer.kernel.numpy())


def test_tied_output_embedding_is_input_embedding_with_biases():
    layer = ItemEmbedding(
        attribute_ids=np.array([[0, 0], [1, 2], [2, 0], [0, 0]]),
        attribute_count=3,
        event_counts=np.array([0, 7, 0, 3]),
        embedding_dim=4,
        tie_embeddings=True,
    )
    randomize_weights(layer)
    outputs = layer.embed_outputs(tf.constant([1, 2]), tf.constant([1.0, 0.0]))

    ids = layer.id_embedding.table.numpy()
    attributes = layer.attribute_embedding.table.numpy()
    biases = layer.biases.table.numpy()
    log_popularity = np.log(np.array([4, 7, 4, 3]) / 5)  # 4 is the lower quartile of the counts, and 5 their mean
    pooled_attributes = (attributes[1] + attributes[2]) / 2**0.5
    assert_close(outputs[0], np.r_[ids[1] + pooled_attributes, biases[1] + [log_popularity[1] + 1, 0]])
    assert_close(outputs[1], np.r_[ids[2] + attributes[2], biases[2] + [log_popularity[2], 0]])


def test_sampled_softmax_loss_and_gradients_match_log_softmax():
    inputs = [tf.constant(sample_normal(row_count, 4)) for row_count in (3, 3, 5)]
    queries, targets, negatives = inputs
    masked_pairs = np.array([[0, 1], [0, 4], [2, 0]], np.int32)
    weights = [1, 2, 3]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        actual = compute_sampled_softmax_loss(queries, targets, negatives, masked_pairs) * weights
        target_logits = tf.reduce_sum(queries * targets, 1, keepdims=True)
        mask = tf.scatter_nd(masked_pairs, [-1e9] * 3, [3, 5])
        negative_logits = tf.matmul(queries, negatives, transpose_b=True) + mask
        expected = -tf.nn.log_softmax(tf.concat([target_logits, negative_logits], 1))[:, 0] * weights

    assert_close(actual, expected)
    for gradients in zip(tape.gradient(actual, inputs), tape.gradient(expected, inputs), strict=True):
        assert_close(*gradients)
    assert np.isfinite(compute_sampled_softmax_loss(1000 * queries, targets, negatives, masked_pairs)).all()
