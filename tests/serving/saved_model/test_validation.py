import pytest
import tensorflow as tf

from facetrec.serving.saved_model.validation import validate_saved_model
from tests.support.toy_recommender import ToyRecommender, save_toy_model


class InvalidRecommender(ToyRecommender):
    """Has one error of each kind that the serving check looks for."""

    def __init__(self):
        super().__init__()
        self.unused = tf.Variable(float("inf"))

    def rank(self, items, behaviors, timestamps, candidates):
        return {"scores": tf.py_function(tf.strings.length, [candidates], tf.int32)}

    def similar(self, item, k):
        return {"scores": tf.function(lambda k: tf.sqrt(tf.cast(-k, tf.float32)), jit_compile=True)(k)}

    def explain(self, items, behaviors, timestamps):
        return {"repeat_share": tf.reduce_max(timestamps)}

    def serving_default(self, examples):
        return self.build_top_k_outputs(self.compute_scores(examples[:, None]), tf.strings.length(examples))


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    return validate_saved_model(str(save_toy_model(tmp_path_factory.mktemp("invalid"), InvalidRecommender())))


@pytest.mark.parametrize(
    "expected_error",
    [
        "no EagerPyFunc op",
        "compiled by XLA",
        "weights unused are not finite",
        "scores of similar is not finite",
        "repeat_share of explain has no batch dimension",
        "serving_default fails: k must be 1 to 1000",
    ],
)
def test_each_error_is_reported(errors, expected_error):
    assert any(expected_error in error for error in errors), errors


def test_valid_model_passes_until_its_checkpoint_is_truncated(tmp_path):
    assert validate_saved_model(str(save_toy_model(tmp_path, ToyRecommender()))) == []
    next(tmp_path.glob("variables/*.data-*")).write_bytes(b"x")
    assert "does not load" in validate_saved_model(str(tmp_path))[0]
