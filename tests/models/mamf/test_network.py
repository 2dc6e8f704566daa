"""Each layer against a NumPy reference of its equations, which processes one text or one example at a time."""

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.speed import plain_mamf
from facetrec.config.mamf import MamfSettings
from facetrec.models.mamf.attention import AttributeAttention
from facetrec.models.mamf.cnn import FILTER_BLOCK_SIZE, TextCnn
from facetrec.models.mamf.network import Mamf
from facetrec.models.mamf.packed_batch import ITEM_INDICES, REVIEW_INDICES, USES_OWN_REVIEW

TABLE_SIZES = dict.fromkeys(plain_mamf.TABLE_SIZES, 30)
TEXTS = np.array([[3, 1, 4, 1, 5, 9, 2], [6, 5, 0, 0, 0, 0, 0], [0] * 7, [7, 7, 7, 7, 0, 0, 0]], np.int32)
VARIANTS = {"default": {}, "paper": {"preset": "paper"}, "depth 0": {"depth": 0}}
VARIANTS |= MamfSettings.ABLATIONS | MamfSettings.REFERENCES | MamfSettings().get_input_ablations([])


def randomize_weights(layer):
    random = np.random.default_rng(0)
    for weight in layer.trainable_weights:
        weight.assign(random.normal(0, 0.4, weight.shape))
    return layer


def build_network(**overrides):
    return randomize_weights(Mamf.from_settings(MamfSettings(width=6, filters=4, **overrides), TABLE_SIZES))


def compute_cnn(layer, word_ids):
    table, kernel, bias = (weight.numpy() for weight in (layer.table, layer.kernel, layer.bias))
    embeddings = table[word_ids[word_ids > 0]]
    windows = [embeddings[start : start + len(kernel)] for start in range(len(embeddings))]
    activations = [np.maximum(np.einsum("kd,kdf->f", window, kernel[: len(window)]) + bias, 0) for window in windows]
    return np.mean(activations or [0 * bias], 0)


def compute_attention(layer, tokens):
    query, key, value = (tokens @ kernel.numpy() for kernel in layer.kernels)
    weights = np.exp(query @ key.T / np.sqrt(tokens.shape[1]))
    weights /= weights.sum(1, keepdims=True)
    return weights @ value, weights.mean(0)


def compute_mlp(mlp, values, relu_count):
    for index, (kernel, bias) in enumerate(zip(mlp.weights[::2], mlp.weights[1::2], strict=True)):
        values = values @ kernel.numpy() + bias.numpy()
        if index < relu_count:
            values = np.maximum(values, 0)
    return values


def compute_token(network, name, ids):
    """Return None for a missing feature."""
    encoder = network.encoders[name]
    if not ids.any():
        return None
    if name in ("category", "brand"):
        return encoder.table.numpy()[ids[ids > 0]].mean(0)
    return compute_mlp(encoder.projection, compute_cnn(encoder.cnn, ids), relu_count=0)


def compute_tower(tower, settings, table_index, feature_tokens):
    tokens = [tower.table.numpy()[table_index], *feature_tokens]
    is_present = [token is not None for token in tokens]
    present_tokens = np.array([token for token in tokens if token is not None])
    outputs = np.zeros((len(tokens), settings.width))
    outputs[is_present] = (
        compute_attention(tower.attention, present_tokens)[0] if settings.attention else present_tokens
    )
    return compute_mlp(tower.mlp, outputs.ravel(), settings.tower_depth)


def compute_user_vector(network, settings, batch, example_index):
    tokens = []
    if "review" in settings.attributes:
        review_indices = batch[REVIEW_INDICES][example_index]
        tokens = [compute_token(network, "review", batch["review"][index]) for index in review_indices if index >= 0]
        if not batch[USES_OWN_REVIEW][example_index]:
            tokens = [compute_mlp(network.profile_projection, np.mean(tokens, 0), relu_count=0) if tokens else None]
    return compute_tower(network.user_tower, settings, batch["user"][example_index], tokens)


def compute_item_vector(network, settings, batch, item_index):
    tokens = [compute_token(network, name, batch[name][item_index]) for name in settings.attributes if name != "review"]
    return compute_tower(network.item_tower, settings, batch["item"][item_index], tokens)


@pytest.fixture(scope="module")
def batch():
    return plain_mamf.generate_batches(1, 12, TABLE_SIZES, rating_count=120, max_words=12)[0]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_cnn_matches_reference(jit_compile):
    layer = randomize_weights(TextCnn("text", 10, 6, FILTER_BLOCK_SIZE + 3, 5))
    outputs = tf.function(layer, autograph=False, jit_compile=jit_compile)(TEXTS)
    np.testing.assert_allclose(outputs, [compute_cnn(layer, word_ids) for word_ids in TEXTS], atol=1e-5)
    assert not layer(TEXTS[2:3, :0]).numpy().any()


def test_packed_and_padded_cnn_have_equal_gradients():
    layer = randomize_weights(TextCnn("text", 10, 6, FILTER_BLOCK_SIZE + 3, 3))

    def compute_gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(layer(TEXTS)))
        return list(map(tf.convert_to_tensor, tape.gradient(loss, layer.weights)))

    padded_gradients = tf.function(compute_gradients, autograph=False, jit_compile=True)()
    for packed_gradient, padded_gradient in zip(compute_gradients(), padded_gradients, strict=True):
        np.testing.assert_allclose(packed_gradient, padded_gradient, atol=1e-4)


def test_attention_masks_missing_attributes():
    layer = randomize_weights(AttributeAttention("attention", 6))
    masks = np.array([[1, 1, 1], [1, 0, 1], [1, 0, 0]], bool)
    tokens = np.random.default_rng(1).normal(size=(3, 3, 6)).astype(np.float32)
    outputs = [tensor.numpy() for tensor in layer(tokens, masks.astype(np.float32))]
    for row, mask in enumerate(masks):
        for actual, expected in zip(outputs, compute_attention(layer, tokens[row, mask]), strict=True):
            np.testing.assert_allclose(actual[row, mask], expected, atol=1e-5)
            assert not actual[row, ~mask].any()


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_predictions_and_loss_match_reference(batch, variant):
    settings = MamfSettings(width=6, filters=4, **VARIANTS[variant])
    network = build_network(**VARIANTS[variant])
    users = np.array([compute_user_vector(network, settings, batch, index) for index in range(len(batch["user"]))])
    items = np.array([compute_item_vector(network, settings, batch, index) for index in batch[ITEM_INDICES]])
    ratings = 1 / (1 + np.exp(-compute_mlp(network.head, np.c_[items, users], settings.depth)[:, 0]))
    np.testing.assert_allclose(network.predict_batch(batch), ratings, atol=1e-5)

    is_positive = (batch["rating"] >= 0.75) & ~batch[USES_OWN_REVIEW]
    queries = users[is_positive] @ network.query_projection.numpy()
    candidates = items[is_positive] @ network.candidate_projection.numpy()
    logits = queries @ candidates.T
    retrieval_loss = np.mean(np.log(1 + np.exp(logits).sum(1)) - np.diag(logits))
    expected_loss = np.mean((ratings - batch["rating"]) ** 2) + settings.retrieval_weight * retrieval_loss
    assert float(network.compute_batch_loss(batch)) == pytest.approx(expected_loss, 1e-4)
    assert len({weight.name for weight in network.weights}) == len(network.weights)


def test_batch_without_high_rating_has_finite_loss_and_gradients(batch):
    network = Mamf.from_settings(MamfSettings(width=6, filters=4), TABLE_SIZES)
    with tf.GradientTape() as tape:
        loss = network.compute_batch_loss(batch | {"rating": 0 * batch["rating"]}, training=True)
    assert np.isfinite(tf.linalg.global_norm([loss, *tape.gradient(loss, network.trainable_weights)]))


def test_plain_features_and_packed_batch_give_equal_predictions(batch):
    network = build_network()
    has_text = batch[REVIEW_INDICES].max(1) >= 0
    features = {name: batch[name][batch[ITEM_INDICES]] for name in ("item", *network.item_feature_names)}
    features |= {"user": batch["user"], "review": batch["review"][batch[REVIEW_INDICES][:, 0]] * has_text[:, None]}
    # Plain features cannot express a profile, so the comparison covers examples with their own review or no text.
    is_comparable = batch[USES_OWN_REVIEW] | ~has_text
    assert set(has_text[is_comparable]) == {True, False}
    expected = network.predict_batch(batch)[is_comparable]
    np.testing.assert_allclose(network(features)[:, 0][is_comparable], expected, atol=1e-6)


def test_weight_order_is_independent_of_trainable():
    network = build_network()
    expected_names = [weight.name for weight in network.weights]
    network.user_tower.attention.trainable = False
    network.encoders["review"].cnn.trainable = False
    network.head.layers[0].trainable = False
    assert [weight.name for weight in network.weights] == expected_names
    network.trainable = False
    assert [weight.name for weight in network.weights] == expected_names


def test_benchmark_reference_model_matches_network(batch):
    network = build_network(preset="paper")
    reference_batch = plain_mamf.repeat_items_per_rating(batch)
    reference_model = plain_mamf.build_reference_model(network, reference_batch)
    np.testing.assert_allclose(reference_model(reference_batch), network.predict_batch(batch), atol=1e-5)
