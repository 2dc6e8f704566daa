"""`Maint` as a Keras model, on padded features."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from scipy.special import log_softmax

from facetrec.components.train.devices import use_precision_policy
from facetrec.config.maint import MaintSettings
from facetrec.models import Maint

ITEM_COUNT = 30
VIEW = 1
PURCHASE = 2
ITEM_CATEGORIES = np.arange(ITEM_COUNT) % 5 + 1


def create_model(**overrides):
    keras.utils.set_random_seed(0)
    arguments = {"item_categories": ITEM_CATEGORIES, "embedding_dim": 16, "aspect_dim": 8, "max_length": 6}
    return Maint(**{"item_count": ITEM_COUNT, "behavior_count": 2} | arguments | overrides)


def create_randomized_model(**overrides):
    """Return a model whose weights are large enough for every input to change the outputs visibly."""
    model = create_model(**overrides)
    random = np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.3, weight.shape) for weight in model.weights])
    return model


def generate_features(user_count, length=8, seed=0):
    """Return histories of varying length, in which item n is followed by item n + 1 and all are equally popular."""
    random = np.random.default_rng(seed)
    steps = np.arange(length)
    is_event = steps < random.integers(2, length + 1, (user_count, 1))
    items = (random.integers(ITEM_COUNT, size=(user_count, 1)) + steps) % ITEM_COUNT + 1
    behaviors = random.choice([VIEW, PURCHASE], items.shape)
    timestamps = 1_700_000_000 + np.cumsum(random.integers(1, 5000, items.shape), 1)
    return {"items": items * is_event, "behaviors": behaviors * is_event, "timestamps": timestamps * is_event}


def compute_accuracy(model, features):
    last_items = features["items"][np.arange(len(features["items"])), np.count_nonzero(features["items"], 1) - 1]
    return np.mean(model.predict(features, batch_size=256, verbose=0).argmax(1) == last_items % ITEM_COUNT + 1)


@pytest.fixture(scope="module")
def trained_model():
    model = create_model()
    model.compile(keras.optimizers.Adam(0.02), metrics=[keras.metrics.SparseTopKCategoricalAccuracy(1, name="hit")])
    dataset = tf.data.Dataset.from_tensor_slices(generate_features(600)).batch(64)
    early_stopping = keras.callbacks.EarlyStopping("val_loss", patience=2, restore_best_weights=True)
    model.fit(dataset, validation_data=dataset.take(2), epochs=6, callbacks=[early_stopping], verbose=0)
    return model


def test_fit_learns_a_planted_pattern(trained_model):
    history = trained_model.history.history
    test_features = generate_features(200, seed=1)
    assert compute_accuracy(create_model(), test_features) < 0.2
    assert compute_accuracy(trained_model, test_features) > 0.8
    assert history["val_loss"][-1] < history["val_loss"][0]
    # A user's first event has no history, so it cannot be predicted.
    assert 0.6 < trained_model.evaluate(test_features, return_dict=True, verbose=0)["hit"] < 0.9


@pytest.mark.parametrize(
    ("overrides", "jit_compile", "epochs"),
    [({"negative_count": 20, "item_categories": None}, False, 30), ({"max_length": 3}, True, 10)],
    ids=["sampled softmax", "XLA"],
)
def test_fit_learns_with_other_options(overrides, jit_compile, epochs):
    """Chance is 1 in 30. A softmax over 20 sampled negatives needs several times as many steps to converge."""
    model = create_model(**overrides)
    model.compile(keras.optimizers.Adam(0.02), jit_compile=jit_compile)
    model.fit(generate_features(640), batch_size=64, epochs=epochs, verbose=0)
    assert compute_accuracy(model, generate_features(200, seed=1)) > 0.8


def test_loaded_model_has_equal_outputs_and_continues_training(trained_model, tmp_path):
    features = generate_features(20, seed=2)
    trained_model.save(tmp_path / "maint.keras")
    loaded_model = keras.models.load_model(tmp_path / "maint.keras")
    assert isinstance(loaded_model, Maint)
    np.testing.assert_array_equal(loaded_model(features), trained_model(features))
    assert loaded_model.optimizer.iterations == trained_model.optimizer.iterations
    assert np.isfinite(loaded_model.train_on_batch(features, return_dict=True)["hit"])


def test_config_and_weights_reproduce_the_model(tmp_path):
    item_attributes = np.arange(2 * ITEM_COUNT).reshape(-1, 2) % 7 + 6
    model = create_randomized_model(
        item_attributes=item_attributes, item_event_counts=np.arange(ITEM_COUNT), use_shortcut=True, fusion="concat"
    )
    model.save_weights(str(tmp_path / "maint.weights.h5"))
    copy = Maint.from_config(json.loads(json.dumps(model.get_config())))
    copy.load_weights(str(tmp_path / "maint.weights.h5"))
    features = generate_features(5)
    assert copy.get_config() == model.get_config()
    np.testing.assert_array_equal(copy(features), model(features))


def test_summary_lists_the_layers_before_the_first_call():
    lines = []
    create_model().summary(print_fn=lambda line, **_: lines.append(line))
    assert "BehaviorLSTM" in "".join(lines)
    assert "Total params" in "".join(lines)


def test_default_sizes_match_the_paper_preset():
    config = Maint(item_count=3, behavior_count=2).get_config()
    paper = MaintSettings(preset="paper")
    names = ("embedding_dim", "aspect_count", "aspect_dim", "max_length", "dropout", "category_weight")
    expected = [paper.width, paper.aspects, paper.aspect_width, paper.length, paper.dropout, paper.category_weight]
    assert [config[name] for name in names] == expected


def test_predictions_ignore_padding_and_column_order():
    model = create_randomized_model()
    features = generate_features(10)
    column_order = np.random.default_rng(0).permutation(11)
    shuffled = {name: np.pad(values, [(0, 0), (3, 0)])[:, column_order] for name, values in features.items()}
    np.testing.assert_allclose(model(shuffled), model(features), atol=1e-5)


def test_empty_histories_have_finite_logits_and_no_loss():
    model = create_randomized_model()
    features = {name: np.zeros((2, 4), np.int32) for name in ("items", "behaviors", "timestamps")}
    logits = model(features).numpy()
    assert logits.shape == (2, ITEM_COUNT + 1)
    assert np.isfinite(logits).all()
    assert (logits.argmin(1) == 0).all()
    assert model.compute_loss(features) == 0


def test_loss_is_cross_entropy_of_predictions_from_strictly_earlier_events():
    model = create_randomized_model(category_weight=0, support_weight=0)
    features = {
        "items": np.array([[4, 9, 2, 7, 5, 0]]),
        "behaviors": np.array([[PURCHASE, VIEW, PURCHASE, PURCHASE, PURCHASE, 0]]),
        "timestamps": np.array([[10, 20, 20, 20, 900, 0]]),
    }
    losses = []
    for index in np.flatnonzero(features["behaviors"][0] == PURCHASE):
        is_earlier = features["timestamps"] < features["timestamps"][0, index]
        logits = model(features | {"items": features["items"] * is_earlier})
        losses.append(-log_softmax(logits[0])[features["items"][0, index]])
    assert float(model.compute_loss(features)) == pytest.approx(np.mean(losses), rel=1e-5)


def test_mixed_precision_gives_float32_logits():
    with use_precision_policy("mixed_bfloat16"):
        mixed_model = create_randomized_model()
    features = generate_features(5)
    assert mixed_model(features).dtype == tf.float32
    np.testing.assert_allclose(mixed_model(features), create_randomized_model()(features), atol=0.1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"embedding_dim": 0}, r"(?s)embedding_dim.*input_value=0"),
        ({"dropout": 1.5}, r"(?s)dropout.*input_value=1.5"),
        ({"fusion": "sum"}, r"(?s)fusion.*'gated', 'concat' or 'none'.*input_value='sum'"),
        ({"target_behavior": 3}, "`target_behavior` must be between 1 and behavior_count=2; received 3"),
        ({"item_categories": [1, 2]}, r"`item_categories`.*item_count=30.*received shape \(2,\)"),
        ({"item_categories": ["a"] * ITEM_COUNT}, "`item_categories` must hold integers"),
        ({"item_categories": -ITEM_CATEGORIES}, "`item_categories` must not be negative; received -5"),
        ({"attribute_count": 2}, "`attribute_count` must be at least .* 5; received 2"),
        ({"item_event_counts": [0] * ITEM_COUNT}, "`item_event_counts` must have a positive entry"),
    ],
)
def test_invalid_argument_is_named_with_its_value(overrides, message):
    with pytest.raises(ValueError, match=message):
        create_model(**overrides)


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"timestamps": None}, ValueError, r"lacks the keys \['timestamps'\]"),
        ({"timestamps": [[1.0, 2.0]]}, ValueError, "'timestamps'.* must hold integers.*float32"),
        ({"behaviors": [[1]]}, ValueError, r"same shape.*'behaviors': \[1, 1\]"),
        ({"items": [[1, 31]]}, tf.errors.InvalidArgumentError, r"(?s)`items`.*item_count=30.*31"),
        ({"behaviors": [[1, 0]]}, tf.errors.InvalidArgumentError, r"(?s)`behaviors`.*behavior_count=2.*0"),
    ],
)
def test_invalid_feature_is_named(overrides, error_type, message):
    features = {"items": [[1, 2]], "behaviors": [[1, 2]], "timestamps": [[1, 2]]} | overrides
    with pytest.raises(error_type, match=message):
        create_model()({name: tf.constant(values) for name, values in features.items() if values})


def test_loss_and_labels_are_rejected():
    model = create_model()
    with pytest.raises(ValueError, match="`loss` must be None; received 'mse'"):
        model.compile(loss="mse")
    model.compile()
    with pytest.raises(ValueError, match="`y` and `sample_weight` must be None"):
        model.fit(generate_features(4), np.ones(4), verbose=0)
