"""A flattened SavedModel must compute what TensorFlow's nested one does."""

import shutil
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from facetrec.serving.saved_model.flat_graph import CALL_OPS, read_flat_saved_model
from facetrec.serving.saved_model.loader import LoadedModel

INPUTS = {"words": np.array(["b", "a", "z"], object), "k": np.int32([2])}


class NestedModule(tf.Module):
    """Two signatures that share a function with an asset, a variable, a branch, a loop and an unused assertion."""

    def __init__(self, vocabulary_file, weights):
        super().__init__()
        initializer = tf.lookup.TextFileInitializer(vocabulary_file, tf.string, -2, tf.int64, -1)
        self.table = tf.lookup.StaticHashTable(initializer, default_value=2)
        self.weights = tf.Variable(weights)

    @tf.function(autograph=False)
    def compute_scores(self, words, k):
        tf.debugging.Assert(k[0] > 0, ["k must be positive"])
        scores = tf.gather(self.weights, self.table.lookup(words))
        scores = tf.cond(k[0] > 1, lambda: tf.math.cumsum(scores), lambda: scores)
        return tf.while_loop(lambda step, _: step < k[0], lambda step, total: (step + 1, 2 * total), (0, scores))[1]

    def top(self, words, k):
        scores, indices = tf.math.top_k(self.compute_scores(words, k), k[0])
        return {"scores": scores, "indices": indices, "same_scores": scores, "k": k}

    def split(self, words, k):
        first, _, last = tf.split(self.compute_scores(words, k), 3)
        return {"difference": last - first, "constant": tf.constant([7])}


def save_nested_model(directory, weights):
    directory.mkdir()
    (directory / "vocabulary").write_text("a\nb\n")
    module = NestedModule(str(directory / "vocabulary"), weights)
    specs = (tf.TensorSpec([None], tf.string, "words"), tf.TensorSpec([None], tf.int32, "k"))
    signatures = {
        name: tf.function(getattr(module, name), autograph=False).get_concrete_function(*specs)
        for name in ("top", "split")
    }
    tf.saved_model.save(module, str(directory / "model"), signatures)
    return str(directory / "model")


def save_flat_copy(nested_directory, output_directory):
    shutil.copytree(nested_directory, output_directory)
    (output_directory / "saved_model.pb").write_bytes(read_flat_saved_model(nested_directory).SerializeToString())
    return str(output_directory)


def call_eagerly(loaded, signature):
    outputs = loaded.signatures[signature](**{name: tf.constant(values) for name, values in INPUTS.items()})
    return {name: values.numpy() for name, values in outputs.items()}


@pytest.fixture(scope="module")
def nested_directory(tmp_path_factory):
    return save_nested_model(tmp_path_factory.mktemp("flat") / "nested", [1.0, 10.0, 100.0])


@pytest.mark.parametrize("signature", ["top", "split"])
def test_outputs_equal_those_of_the_nested_graph(nested_directory, tmp_path, signature):
    expected = call_eagerly(tf.saved_model.load(nested_directory), signature)
    flat_directory = save_flat_copy(nested_directory, tmp_path / "flat")
    np.testing.assert_equal(LoadedModel(nested_directory).call(signature, INPUTS), expected)
    np.testing.assert_equal(LoadedModel(flat_directory).call(signature, INPUTS), expected)
    np.testing.assert_equal(call_eagerly(tf.saved_model.load(flat_directory), signature), expected)


def test_two_loaded_models_share_no_variables(nested_directory, tmp_path):
    other_directory = save_nested_model(tmp_path / "other", [-1.0, -10.0, -100.0])
    first = tf.saved_model.load(save_flat_copy(nested_directory, tmp_path / "first"))
    second = tf.saved_model.load(save_flat_copy(other_directory, tmp_path / "second"))
    assert call_eagerly(first, "split")["difference"] == [404]
    assert call_eagerly(second, "split")["difference"] == [-404]


def test_assertion_runs_although_no_output_depends_on_it(nested_directory):
    with pytest.raises(tf.errors.InvalidArgumentError, match="k must be positive"):
        LoadedModel(nested_directory).call("split", INPUTS | {"k": np.int32([0])})


def test_signatures_share_their_common_body(nested_directory):
    nodes = read_flat_saved_model(nested_directory).meta_graphs[0].graph_def.node
    op_counts = Counter(node.op for node in nodes if node.name.startswith(("top/", "split/")))
    assert op_counts["LookupTableFindV2"] == 1
    assert not CALL_OPS & op_counts.keys()


@pytest.mark.parametrize("model_name", ["maint", "mamf"])
def test_pushed_models_are_stored_flat(shop, model_name):
    version = shop.layout.get_live_version(model_name)
    saved_model = read_flat_saved_model(str(version))
    assert type(saved_model).FromString((version / "saved_model.pb").read_bytes()) == saved_model
