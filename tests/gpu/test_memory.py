"""The GPU memory that a process allocates. The driver is a stub, so no GPU is needed."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import stubs

MIB = 2**20
GIB = 2**30


@pytest.fixture(scope="module")
def get_allocated_bytes(tmp_path_factory):
    """A function from the name of a function in scenarios.py to its bytes, or to None if it didn't open the GPU."""
    directory = tmp_path_factory.mktemp("cuda")
    command = [sys.executable, Path(__file__).with_name("scenarios.py")]
    environment = stubs.build_libraries(directory)
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return lambda scenario: stubs.read_allocated_bytes(directory / scenario)


def test_training_finds_gpu_by_preloading_cusolver(get_allocated_bytes):
    assert get_allocated_bytes("train_on_gpu")
    assert get_allocated_bytes("run_op_without_preloading_cusolver") is None


def test_training_allocates_memory_on_demand(get_allocated_bytes):
    assert get_allocated_bytes("train_on_gpu") < 16 * MIB
    assert get_allocated_bytes("train_without_memory_growth") > 14 * GIB


@pytest.mark.parametrize("scenario", ["train_on_cpu", "load_model"])
def test_cpu_training_and_model_loading_do_not_open_gpu(get_allocated_bytes, scenario):
    assert get_allocated_bytes(scenario) is None
