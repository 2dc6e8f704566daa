"""Fault injection: one run is interrupted in every step, and restarted each time."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import facetrec
from facetrec import cli
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Manifest
from facetrec.store.results import RunResult
from tests.support.forkserver import FORKSERVER_CONTEXT

REPOSITORY = Path(__file__).parents[2]
STEPS_BEFORE_PUSHER = [
    "ExampleGen",
    "StatisticsGen",
    "SchemaGen",
    "ExampleValidator",
    "Transform",
    "Trainer",
    "Evaluator",
    "RefitTransform",
    "Refit",
    "ServingCheck",
]
INTERRUPT_IN_EPOCH_3 = "interrupt in epoch 3"
DISK_FULL_IN_CHECKPOINT = "disk full in checkpoint"
DISK_FULL_IN_PUBLISH = "disk full in publish"
KILL_IN_PUBLISH = "kill in publish"


def kill_process(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def save_to_full_disk(*_):
    with open("/dev/full", "wb", buffering=0) as stream:
        np.savez(stream, np.zeros(9))


def patch_interrupt_in_epoch(interrupted_epoch):
    from facetrec.components.train.step import TrainStep

    # A shell's background job, such as `make test &`, inherits SIGINT as ignored, and Python then installs no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run_batches = TrainStep.run_batches
    epoch_numbers = itertools.count(1)

    def run_batches_or_interrupt(*arguments):
        if next(epoch_numbers) == interrupted_epoch:
            signal.raise_signal(signal.SIGINT)
        return run_batches(*arguments)

    TrainStep.run_batches = run_batches_or_interrupt


def patch_kill_after_step(step_name):
    """Kill the process when the step has written its files, before ML Metadata records them."""
    from tfx.orchestration.portable.launcher import Launcher

    publish_execution = Launcher._publish_successful_execution

    def publish_execution_or_kill(launcher, *arguments, **keywords):
        if launcher._pipeline_node.node_info.id.removeprefix("maint_") == step_name:
            kill_process()
        return publish_execution(launcher, *arguments, **keywords)

    Launcher._publish_successful_execution = publish_execution_or_kill


def run_with_fault(config_path, fault):
    """Run `facetrec run` in this process. `fault` is one of the constants above, or the name of a step to kill."""
    from facetrec.components.train.loop import TrainingLoop

    if fault == INTERRUPT_IN_EPOCH_3:
        patch_interrupt_in_epoch(3)
    elif fault == DISK_FULL_IN_CHECKPOINT:
        TrainingLoop._save_checkpoint = save_to_full_disk
    elif fault == DISK_FULL_IN_PUBLISH:
        Manifest.model_dump_json = raise_disk_full  # the manifest is written after the version's other files
    elif fault == KILL_IN_PUBLISH:
        Manifest.model_dump_json = kill_process
    else:
        patch_kill_after_step(fault)
    sys.argv = ["facetrec", "run", config_path]
    cli.main()


def run_in_forked_process(config_file, fault):
    """Return the exit code of `run_with_fault`."""
    process = FORKSERVER_CONTEXT.Process(target=run_with_fault, args=(str(config_file), fault))
    process.start()
    process.join()
    return process.exitcode


def run_in_new_interpreter(config_file, fault):
    """Run `run_with_fault` with the interpreter's shutdown, which a forked process skips."""
    program = f"from {__name__} import run_with_fault; run_with_fault({str(config_file)!r}, {fault!r})"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=REPOSITORY)


def read_published_files(layout):
    files = (file for version in layout.list_versions("maint") for file in version.rglob("*.*"))
    return {file: file.read_bytes() for file in files if file.is_file()}


def test_run_recovers_from_a_fault_in_each_step(shop, tmp_path):
    config_file = tmp_path / "facetrec.yaml"
    config_file.write_text(
        f"events: {{path: {shop.directory}/events.csv, target: buy}}\n"
        f"items: {{path: {shop.directory}/items.csv}}\n"
        "maint: {preset: paper, epochs: 4, width: 16}\n"
    )
    layout = RootLayout(str(tmp_path / "runs"))
    shutil.copytree(shop.layout.get_serving_directory("maint"), layout.get_serving_directory("maint"))
    original_files = read_published_files(layout)

    for step_index, step_name in enumerate(STEPS_BEFORE_PUSHER):
        if step_name == "Trainer":
            process = run_in_new_interpreter(config_file, DISK_FULL_IN_CHECKPOINT)
            assert process.returncode == 1
            assert process.stderr.endswith(f"{layout.log_file}\n")
            assert run_in_forked_process(config_file, INTERRUPT_IN_EPOCH_3) == 130
        assert run_in_forked_process(config_file, step_name) == -signal.SIGKILL
        log = layout.log_file.read_text()
        assert log.count("A cached execution") >= step_index - 1  # the previously killed step runs again
        assert ("after epoch 2" in log) == (step_name == "Trainer")
        assert read_published_files(layout) == original_files
    assert run_in_forked_process(config_file, DISK_FULL_IN_PUBLISH) == 1
    assert run_in_forked_process(config_file, KILL_IN_PUBLISH) == -signal.SIGKILL
    assert read_published_files(layout) == original_files

    assert run_in_forked_process(config_file, "Pusher") == -signal.SIGKILL
    assert facetrec.run(config_file)["maint"].status == "unchanged"
    assert sorted(os.listdir(layout.get_serving_directory("maint"))) == ["1", "2"]
    assert RunResult.load(layout, "maint").version == 2
    history = pd.DataFrame({"user": ["u"], "item": ["0001"], "behavior": ["cart"], "timestamp": [1_705_000_000]})
    with facetrec.Recommender(str(layout.get_live_version("maint"))) as recommender:
        assert len(recommender.recommend(history, k=3)) == 3
