"""GPU visibility. TensorFlow enumerates devices once, so these functions must be called before its first op."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path


def hide_devices() -> None:
    """Hide all GPUs from this process and its child processes."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


def prepare_devices(device: str) -> None:
    """Make the GPUs usable by TensorFlow, or hide them if `device`, the config's key, is "cpu"."""
    if device == "cpu":
        hide_devices()
    else:
        _load_cusolver()


@cache
def _load_cusolver() -> None:
    # TensorFlow 2.21 locates every library of the `gpu` extra except cuSOLVER. Without it, it silently uses no GPU.
    for directory in sys.path:
        for library_file in Path(directory).glob("nvidia/cusolver/lib/libcusolver.so.11"):
            ctypes.CDLL(str(library_file))
