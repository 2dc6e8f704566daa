"""The XLA-compiled step that a GPU runs, compiled here for the CPU, is compared with the plain step."""

from itertools import islice

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from upath import UPath

from facetrec import Config
from facetrec.components.registry import PLUGINS
from facetrec.components.train.devices import use_precision_policy
from facetrec.components.train.job import TrainingJob
from facetrec.components.train.step import TrainStep
from facetrec.components.train.trainer import train_model
from facetrec.components.train.warm_start import load_training_history
from facetrec.config.ranker import RankerSettings
from facetrec.models.base.optimizer import LazyAdam
from facetrec.models.base.tf_internals import create_slots
from facetrec.serving.saved_model.validation import validate_saved_model

SMALL_SETTINGS = {
    "maint": {"width": 8, "aspect_width": 4, "length": 4, "negatives": 50, "batch_size": 200},
    "mamf": {"width": 8, "filters": 4, "id_dropout": 0},
}


@pytest.fixture(scope="module", params=SMALL_SETTINGS)
def job(shop, request):
    model_name = request.param
    job = TrainingJob(
        config=Config.load(shop.config_file),
        model=model_name,
        examples=shop.get_artifact(f"{model_name}_ExampleGen/examples"),
        transform=shop.get_artifact(f"{model_name}_Transform/transform_graph"),
    )
    return job.override_settings(SMALL_SETTINGS[model_name] | {"dropout": 0})


def run_three_steps(job, xla, precision="float32"):
    """Return the `TrainStep`, its losses, and the change of all weights as one vector."""
    keras.utils.set_random_seed(0)
    with use_precision_policy(precision):
        learner = PLUGINS[job.model].create_learner(job.open_dataset(), job.config)
    network = learner.network
    for weight in network.trainable_weights:
        weight.assign(np.random.default_rng(1).normal(0, 0.3, weight.shape))
    initial_weights = network.get_weights()

    optimizer = LazyAdam(0.1)
    optimizer.epsilon = 0.1  # otherwise Adam scales a rounding error up to a full-sized update
    create_slots(optimizer, network.trainable_weights)
    step = TrainStep(network, optimizer, tf.distribute.get_strategy(), xla)
    losses = step.run_batches(islice(learner.iterate_batches(np.random.default_rng(0)), 3))
    deltas = [(final - initial).ravel() for final, initial in zip(network.get_weights(), initial_weights, strict=True)]
    return step, losses, np.concatenate(deltas)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("mixed_bfloat16", 0.05)])
def test_compiled_step_has_static_shapes_and_matches_the_plain_step(job, precision, tolerance):
    _, expected_losses, expected_deltas = run_three_steps(job, xla=False)
    step, losses, deltas = run_three_steps(job, xla=True, precision=precision)
    np.testing.assert_allclose(losses, expected_losses, rtol=tolerance / 10)
    assert np.linalg.norm(deltas - expected_deltas) < tolerance * np.linalg.norm(expected_deltas)

    [concrete_function] = step._function._list_all_concrete_functions()
    operations = concrete_function.graph.get_operations()
    dtypes = {tensor.dtype for operation in operations for tensor in operation.outputs}
    assert all(tensor.shape.is_fully_defined() for tensor in concrete_function.inputs)
    assert not {operation.type for operation in operations} & {"Where", "Unique", "BlockLSTM"}
    assert tf.string not in dtypes
    assert (tf.bfloat16 in dtypes) == (precision != "float32")


@pytest.mark.deploy
def test_mirrored_mixed_precision_training_exports_a_valid_float32_model(job, tmp_path):
    job = job.override_settings(
        {"epochs": 2, "ranker": RankerSettings(enabled=False)},
        xla=True,
        precision="mixed_bfloat16",
        strategy="mirrored",
        root=str(tmp_path),
    )
    output_directory = tmp_path / "model"
    train_model(job, str(output_directory), None)

    epochs = load_training_history(UPath(output_directory)).epochs
    assert epochs[2].loss < epochs[1].loss
    assert validate_saved_model(str(output_directory)) == []
    checkpoint = tf.train.load_checkpoint(str(output_directory / "variables/variables"))
    assert tf.bfloat16 not in checkpoint.get_variable_to_dtype_map().values()
