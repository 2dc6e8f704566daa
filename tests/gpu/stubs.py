"""Stubs of CUDA's libraries, with which the real TensorFlow finds a GPU."""

import os
import subprocess
from pathlib import Path

from tests.support.environment import get_clean_environment

CUSOLVER_FILE = "site/nvidia/cusolver/lib/libcusolver.so.11"  # where the `gpu` extra puts it, off the library path
DRIVER_ALIASES = (
    "libnvidia-ml.so.1",
    "libcudart.so.12",
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcufft.so.11",
    "libcusparse.so.12",
    "libcudnn.so.8",
    "libcudnn.so.9",
)


def build_libraries(directory):
    """Compile the stubs into `directory`, and return the environment in which a process loads them."""
    cusolver_file = directory / CUSOLVER_FILE
    cusolver_file.parent.mkdir(parents=True)
    soname_option = f"-Wl,-soname,{cusolver_file.name}"
    subprocess.run(["g++", "-shared", "-xc++", os.devnull, soname_option, "-o", cusolver_file], check=True)
    driver_file = directory / "libcuda.so.1"
    subprocess.run(["g++", "-shared", "-fPIC", Path(__file__).with_name("cuda.cc"), "-o", driver_file], check=True)
    for name in DRIVER_ALIASES:
        (directory / name).symlink_to(driver_file)
    environment = get_clean_environment(LD_LIBRARY_PATH=str(directory), PYTHONPATH=str(directory / "site"))
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return environment


def read_allocated_bytes(log_file):
    """Return the total GPU memory allocated according to a $GPU_LOG file, or None if no process opened the GPU."""
    return sum(map(int, log_file.read_text().split())) if log_file.exists() else None
