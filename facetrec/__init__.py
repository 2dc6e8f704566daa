"""Recommenders from a shop's events, reviews and catalogue, trained and pushed by a TFX pipeline."""

import importlib
import os
from typing import Any

# TFRS needs Keras 2. TensorFlow reads this variable once, when `tf.keras` is first used.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The BFC allocator reuses large buffers. Allocating them from the system costs more than the arithmetic on them.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
# Without this, the first process that uses a GPU reserves nearly all of its memory.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

# Each public name is imported on first use, so that `import facetrec` never loads TensorFlow.
_MODULES_BY_PUBLIC_NAME = {
    "Client": "facetrec.serving.client.client",
    "Config": "facetrec.config.config",
    "InputError": "facetrec.errors",
    "Recommender": "facetrec.serving.client.recommender",
    "run": "facetrec.pipeline.run",
}
__all__ = list(_MODULES_BY_PUBLIC_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_PUBLIC_NAME:
        raise AttributeError(f"module 'facetrec' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_BY_PUBLIC_NAME[name]), name)
