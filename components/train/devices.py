"""Selection of the device, the compiler and the precision for training."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf
import tf_keras as keras

from facetrec import gpu
from facetrec.config.config import ComputeSettings
from facetrec.errors import InputError


def select_device(compute: ComputeSettings) -> str:
    """Return the device type to train on: "CPU" or "GPU"."""
    gpu.prepare_devices(compute.device)
    gpus = tf.config.list_physical_devices("GPU")
    if compute.device == "gpu" and not gpus:
        raise InputError(
            "The config says `device: gpu`, but TensorFlow sees no GPU; the `gpu` extra installs CUDA.",
            config_keys=("device",),
        )
    return "GPU" if gpus and compute.device != "cpu" else "CPU"


def should_use_xla(compute: ComputeSettings) -> bool:
    """Return whether XLA compiles the training steps. By default it does on a GPU, because on a CPU it is slower."""
    if compute.xla is None:
        return select_device(compute) == "GPU"
    return compute.xla


@contextmanager
def use_precision_policy(policy: str) -> Iterator[None]:
    """Set Keras's global mixed-precision policy within the context. Layers that are created in it keep the policy."""
    previous_policy = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(policy)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(previous_policy)
