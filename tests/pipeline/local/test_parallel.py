"""The worker process, in the demo's run and in a pipeline whose steps only record which process ran them."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest
from filelock import FileLock
from tfx.dsl.component.experimental.annotations import Parameter
from tfx.dsl.component.experimental.decorators import component

from facetrec import Config
from facetrec.pipeline.definition import assemble_pipeline
from facetrec.pipeline.local.launcher import launch_pipeline, open_run_session
from facetrec.pipeline.local.parallel import WorkerProcess
from tests.support.servers import wait_until

REPOSITORY = Path(__file__).parents[3]
STEP_IDS = [f"{model}_{step}" for model in ("maint", "mamf") for step in ("ExampleGen", "Trainer", "Refit", "Pusher")]
FAULTY_STEP_ID = "mamf_Refit"


@component
def RecordProcess(file: Parameter[str], main_pid: Parameter[int], worker_fault: Parameter[str]) -> None:
    is_worker = os.getpid() != main_pid
    with FileLock(f"{file}.lock"):
        with open(file, "a") as stream:
            stream.write("worker " if is_worker else "main ")
        if is_worker and worker_fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if is_worker and worker_fault == "hang":
            time.sleep(600)


def run_recording_pipeline(root, worker_fault):
    """Run two chains of RecordProcess steps, with `worker_fault` injected into one step of the worker."""
    config = Config(root=str(root), events={"path": "unread", "target": "buy"}, reviews={"path": "unread"})
    steps = [
        RecordProcess(
            file=f"{root}/{step_id}",
            main_pid=os.getpid(),
            worker_fault=worker_fault if step_id == FAULTY_STEP_ID else "",
        ).with_id(step_id)
        for step_id in STEP_IDS
    ]
    for upstream_step, step in pairwise(steps):
        if not step.id.endswith("ExampleGen"):
            step.add_upstream_node(upstream_step)
    with open_run_session(config) as progress_handler, closing(WorkerProcess()) as worker:
        launch_pipeline(assemble_pipeline(config, steps), config, progress_handler, worker)


def test_main_process_runs_the_steps_that_the_worker_did_not_finish(tmp_path):
    run_recording_pipeline(tmp_path, "kill")
    processes_by_step = {step_id: (tmp_path / step_id).read_text().split() for step_id in STEP_IDS}
    expected = {step_id: ["main"] for step_id in STEP_IDS}
    assert processes_by_step == expected | {"mamf_Trainer": ["worker"], FAULTY_STEP_ID: ["worker", "main"]}


def test_worker_exits_when_the_main_process_is_killed(tmp_path):
    program = f"from {__name__} import run_recording_pipeline; run_recording_pipeline({str(tmp_path)!r}, 'hang')"
    with subprocess.Popen([sys.executable, "-c", program], cwd=REPOSITORY) as main_process:
        wait_until(lambda: (tmp_path / FAULTY_STEP_ID).exists() or main_process.poll() is not None)
        assert main_process.poll() is None
        main_process.kill()
    FileLock(tmp_path / f"{FAULTY_STEP_ID}.lock").acquire(timeout=60)  # the worker holds this until it exits


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="no worker process starts on one core")
def test_demo_runs_and_prints_each_step_once(shop):
    log = shop.layout.log_file.read_text()
    assert "The worker process failed" not in log
    assert len(list((shop.layout.artifacts_directory / "mamf_Refit/model").iterdir())) == 1
    assert shop.output.count("mamf Refit ") == 1
    # Once in the worker, and once as a cache hit in the main process.
    assert log.count("Component mamf_Refit is finished") == 2 or "on the GPU" in shop.output
