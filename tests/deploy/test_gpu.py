"""Whole commands on a machine with a stub GPU driver. None of facetrec's commands here may open the GPU."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from facetrec import demo
from tests.gpu import stubs
from tests.support.servers import run_model_server

pytestmark = pytest.mark.deploy


class CpuRun(NamedTuple):
    config_file: Path  # rewritten after the run, so that it doesn't set `device`
    allocated_bytes: int | None


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The stubs' environment with cuSOLVER on the library path too, so that any TensorFlow op would find the GPU."""
    directory = tmp_path_factory.mktemp("cuda")
    environment = stubs.build_libraries(directory)
    shutil.copy(directory / stubs.CUSOLVER_FILE, directory)
    return environment


@pytest.fixture(scope="module")
def measure_gpu_bytes(environment, tmp_path_factory):
    """A function that runs `python ARGUMENTS...` and returns `read_allocated_bytes` for it and its children."""

    def run_python(*arguments):
        log_file = tmp_path_factory.mktemp("gpu") / "log"
        subprocess.run([sys.executable, *arguments], env=environment | {"GPU_LOG": str(log_file)}, check=True)
        return stubs.read_allocated_bytes(log_file)

    return run_python


@pytest.fixture(scope="module")
def cpu_run(measure_gpu_bytes, tmp_path_factory):
    """A run with `device: cpu`."""
    config_file = demo.write_shop(tmp_path_factory.mktemp("shop"), user_count=200, item_count=60)
    settings = "events: {path: events.csv, target: buy}\nitems: {path: items.csv}\nmaint: {preset: paper, epochs: 1}\n"
    config_file.write_text(f"{settings}device: cpu\n")
    allocated_bytes = measure_gpu_bytes("-m", "facetrec", "run", config_file)
    config_file.write_text(settings)
    return CpuRun(config_file, allocated_bytes)


def test_plain_tensorflow_opens_gpu(measure_gpu_bytes):
    assert measure_gpu_bytes("-c", "import tensorflow as tf; tf.identity([1.0])")


def test_gpu_can_be_hidden_after_importing_pipeline(measure_gpu_bytes):
    script = "import facetrec.pipeline.local_runner, facetrec.gpu, tensorflow as tf"
    script += "; facetrec.gpu.hide_devices(); tf.identity([1.0])"
    assert measure_gpu_bytes("-c", script) is None


def test_run_with_device_cpu_does_not_open_gpu(cpu_run):
    assert cpu_run.allocated_bytes is None


def test_refresh_does_not_open_gpu(measure_gpu_bytes, cpu_run):
    items_file = cpu_run.config_file.with_name("items.csv")
    items_file.write_text(items_file.read_text().replace("True", "False", 1))
    assert measure_gpu_bytes("-m", "facetrec", "refresh", cpu_run.config_file) is None
    assert (cpu_run.config_file.parent / "runs/serving/maint/2").exists()


def test_recommender_does_not_open_gpu(measure_gpu_bytes, cpu_run):
    script = "import sys, facetrec; assert facetrec.Recommender(sys.argv[1]).similar('0007', k=3)"
    assert measure_gpu_bytes("-c", script, cpu_run.config_file) is None


def test_embedded_server_does_not_open_gpu(environment, cpu_run, monkeypatch, tmp_path):
    log_file = tmp_path / "log"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in (environment | {"GPU_LOG": str(log_file)}).items():
        monkeypatch.setenv(name, value)
    with run_model_server(cpu_run.config_file):
        assert stubs.read_allocated_bytes(log_file) is None
