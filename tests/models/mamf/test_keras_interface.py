"""`Mamf` as an ordinary Keras model, without the pipeline."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

from facetrec.models.mamf.features import CategoricalFeature, TextFeature
from facetrec.models.mamf.network import Mamf

USER_COUNT = 20
ITEM_COUNT = 30


def build_model(**overrides):
    """The feature names are not in alphabetical order, and two are not valid TensorFlow names."""
    arguments = {
        "user_count": USER_COUNT,
        "item_count": ITEM_COUNT,
        "item_features": {"tags": CategoricalFeature(6), "product title": TextFeature(10)},
        "user_features": {"país": CategoricalFeature(2)},
        "embedding_dim": 8,
        "filter_count": 4,
        "window_size": 2,
        "prediction_depth": 1,
        "dropout": 0.0,
    }
    return Mamf(**arguments | overrides)


def generate_ratings(row_count, seed):
    """Each of the three features raises the rating by 1 in half of the rows. The ids carry no information."""
    random = np.random.default_rng(seed)
    has_word, has_tag, is_second_country = random.integers(2, size=(3, row_count))
    titles = random.integers(2, 11, (row_count, 4))
    titles[:, 3] = has_word  # word 1, or padding
    features = {
        "user": random.integers(1, USER_COUNT + 1, row_count),
        "item": random.integers(1, ITEM_COUNT + 1, row_count),
        "tags": np.c_[random.integers(2, 7, row_count), has_tag],
        "product title": titles,
        "país": 1 + is_second_country,
    }
    return features, 1.5 + has_word + has_tag + is_second_country


TEST_FEATURES, TEST_RATINGS = generate_ratings(200, seed=1)


@pytest.fixture(scope="module")
def trained_model():
    keras.utils.set_random_seed(0)
    model = build_model()
    model.compile(optimizer=keras.optimizers.Adam(0.02), loss="mse")
    early_stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    features, ratings = generate_ratings(2000, seed=0)
    model.fit(features, ratings, batch_size=50, epochs=8, validation_split=0.1, callbacks=[early_stopping], verbose=0)
    return model


def test_fit_beats_mean_rating_on_planted_pattern(trained_model):
    mean_squared_error = trained_model.evaluate(TEST_FEATURES, TEST_RATINGS, verbose=0)
    # A model that missed one of the three features would have at least a third of the variance.
    assert mean_squared_error < 0.1 * TEST_RATINGS.var()
    predictions = trained_model.predict(TEST_FEATURES, verbose=0)
    assert predictions.shape == (len(TEST_RATINGS), 1)
    assert np.mean((predictions[:, 0] - TEST_RATINGS) ** 2) == pytest.approx(mean_squared_error, rel=1e-4)


def test_outputs_are_equal_after_save_and_load(trained_model, tmp_path):
    trained_model.save(tmp_path / "mamf.keras")
    loaded_model = keras.models.load_model(tmp_path / "mamf.keras")
    assert isinstance(loaded_model, Mamf)
    np.testing.assert_array_equal(loaded_model(TEST_FEATURES), trained_model(TEST_FEATURES))


def test_config_survives_json_with_sorted_keys():
    model = build_model(rating_range=(0, 10), use_attention=False)
    restored_model = Mamf.from_config(json.loads(json.dumps(model.get_config(), sort_keys=True)))
    assert restored_model.get_config() == model.get_config()
    restored_model.set_weights(model.get_weights())
    np.testing.assert_array_equal(restored_model(TEST_FEATURES), model(TEST_FEATURES))


def test_defaults_are_the_papers_sizes_and_summary_works_before_a_call():
    model = Mamf(user_count=3, item_count=3, user_features={"review": TextFeature(9)})
    assert model.encoders["review"].cnn.kernel.shape == (5, 64, 300)
    lines = []
    model.summary(print_fn=lines.append)
    assert "unused" not in "".join(lines)
    assert f"Trainable params: {model.count_params()}" in "".join(lines)


def test_ragged_features_and_column_ids_are_accepted():
    model = build_model()
    ragged_titles = tf.RaggedTensor.from_tensor(TEST_FEATURES["product title"], padding=0)
    features = TEST_FEATURES | {"product title": ragged_titles, "user": TEST_FEATURES["user"][:, None]}
    np.testing.assert_array_equal(model(features), model(TEST_FEATURES))


def test_output_bias_can_start_at_mean_rating():
    model = build_model(rating_range=(0, 10))
    model.initialize_output_bias(8.5)
    np.testing.assert_allclose(model(TEST_FEATURES), 8.5, atol=0.2)


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"user_count": 0}, ValueError, "`user_count` must be an integer of at least 1; received 0"),
        ({"embedding_dim": 8.5}, ValueError, "`embedding_dim`.*received 8.5"),
        ({"dropout": 1}, ValueError, "`dropout`.*received 1"),
        ({"rating_range": (5, 1)}, ValueError, r"`rating_range`.*received \(5, 1\)"),
        ({"rating_range": 5}, ValueError, "`rating_range`.*received 5"),
        ({"item_features": ["brand"]}, TypeError, "`item_features` must be a dict"),
        ({"item_features": {"brand": 300}}, TypeError, r"`item_features\['brand'\]`.*received 300"),
        ({"item_features": {"user": TextFeature(5)}}, ValueError, "`item_features`.*received 'user'"),
        ({"user_features": {"tags": TextFeature(5)}}, ValueError, "`user_features`.*received 'tags'"),
        ({"retrieval_weight": 0.1}, ValueError, "`retrieval_weight` needs `recommender_heads=True`"),
    ],
)
def test_invalid_argument_error_names_parameter_and_value(overrides, error_type, message):
    with pytest.raises(error_type, match=message):
        build_model(**overrides)


def test_feature_rejects_invalid_vocabulary_size():
    with pytest.raises(ValueError, match=r"`vocabulary_size`.*received -1"):
        TextFeature(-1)


@pytest.mark.parametrize(
    ("features", "error_type", "message"),
    [
        (TEST_FEATURES["user"], TypeError, "`inputs` must be a dict"),
        ({"user": [1], "item": [1], "país": [1]}, ValueError, r"lacks the keys \['tags', 'product title'\]"),
        (TEST_FEATURES | {"tags": np.ones((200, 2))}, TypeError, "'tags'.*integer ids; received the dtype float"),
        (TEST_FEATURES | {"product title": np.ones(200, int)}, ValueError, r"'product title'.*\[batch_size, length\]"),
        (TEST_FEATURES | {"item": np.full(200, 31)}, tf.errors.InvalidArgumentError, "item.*ids from 0 to 30"),
    ],
)
def test_invalid_input_error_names_feature(trained_model, features, error_type, message):
    with pytest.raises(error_type, match=message):
        trained_model(features)


def test_rating_outside_rating_range_raises_error(trained_model):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"within `rating_range` \(1.0, 5.0\)"):
        trained_model.evaluate(TEST_FEATURES, 2 * TEST_RATINGS, verbose=0)
