"""A script that runs each scenario with the stub driver, and logs its GPU allocations to a file of its name."""

import multiprocessing
import os
from pathlib import Path

from facetrec import gpu

# isort: split
import tensorflow as tf

from facetrec.components.train import devices
from facetrec.config.config import ComputeSettings
from facetrec.serving.saved_model import warmup
from facetrec.serving.saved_model.loader import LoadedModel


def train_on_gpu():
    assert devices.select_device(ComputeSettings(device="auto")) == "GPU"
    tf.identity([1.0])


def train_on_cpu():
    assert devices.select_device(ComputeSettings(device="cpu")) == "CPU"
    tf.identity([1.0])


def train_without_memory_growth():
    del os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]
    train_on_gpu()


def run_op_without_preloading_cusolver():
    tf.identity([1.0])


def save_model():
    gpu.hide_devices()
    module = tf.Module()
    module.weight = tf.Variable(3.0)
    scale = tf.function(lambda x: {"y": x * module.weight}, autograph=False)
    tf.saved_model.save(module, "model", {"scale": scale.get_concrete_function(tf.TensorSpec([]))})
    Path("model", warmup.WARMUP_DIRECTORY).mkdir()
    Path("model", warmup.WARMUP_FILE).touch()


def load_model():
    gpu.prepare_devices("auto")
    assert tf.config.list_physical_devices("GPU")
    assert not list(warmup.read_requests("model"))
    assert LoadedModel("model").call("scale", {"x": 2}) == {"y": 6}


SCENARIOS = (
    train_on_gpu,
    train_on_cpu,
    train_without_memory_growth,
    run_op_without_preloading_cusolver,
    save_model,
    load_model,
)

if __name__ == "__main__":
    # TensorFlow enumerates GPUs once in a process, so each scenario runs in its own fork.
    for scenario in SCENARIOS:
        os.environ["GPU_LOG"] = scenario.__name__
        process = multiprocessing.get_context("fork").Process(target=scenario)
        process.start()
        process.join()
        assert process.exitcode == 0, scenario.__name__
