"""Training under tf.distribute. Each test uses new processes, because devices are configured at a process's start."""

import json
import math
import shutil
import subprocess
import sys

import pytest

from facetrec import Config, Recommender
from facetrec.components.train.job import TrainingJob
from facetrec.components.train.warm_start import load_training_history
from tests.support.environment import get_clean_environment
from tests.support.servers import find_free_port

PROCESS_TIMEOUT_SECONDS = 400
CHIEF_PROGRAM = """
import sys, facetrec, tensorflow as tf
from facetrec.components.train import distribute, trainer
from facetrec.components.train.job import TrainingJob
job = TrainingJob.model_validate_json(sys.argv[1])
if job.config.strategy == "mirrored":
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = distribute.get_strategy(job.config.strategy, "CPU")
trainer.train_model(job, sys.argv[2], None)
if job.config.strategy == "multi-worker":
    distribute.stop_workers(strategy)
"""


def run_cluster(commands):
    """Run Python `commands` concurrently and return their exit codes. Several form the workers of one cluster."""
    cluster = {"worker": [f"127.0.0.1:{find_free_port()}" for _ in commands]}
    processes = []
    try:
        for index, command in enumerate(commands):
            environment = get_clean_environment(TF_NUM_INTEROP_THREADS="2")
            if len(commands) > 1:
                environment["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            processes.append(subprocess.Popen([sys.executable, *command], env=environment))
        return [process.wait(PROCESS_TIMEOUT_SECONDS) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.deploy
@pytest.mark.parametrize("strategy", ["mirrored", "multi-worker"])
def test_two_replicas_split_each_epoch_and_export_an_undistributed_model(shop, tmp_path, strategy):
    config_file = tmp_path / "facetrec.yaml"
    config_file.write_text(
        "events: {path: none, target: buy}\n"
        "maint: {epochs: 2, ranker: {moments: 200, epochs: 1}}\n"
        f"device: cpu\nstrategy: {strategy}\n"
    )
    job = TrainingJob(
        config=Config.load(config_file),
        model="maint",
        examples=shop.get_artifact("maint_ExampleGen/examples"),
        transform=shop.get_artifact("maint_Transform/transform_graph"),
    )
    model_directory = tmp_path / "model"
    commands = [["-c", CHIEF_PROGRAM, job.model_dump_json(), model_directory]]
    if strategy == "multi-worker":
        commands.append(["-m", "facetrec", "worker", config_file])
    assert run_cluster(commands) == [0] * len(commands)

    history = load_training_history(model_directory)
    single_replica_history = load_training_history(shop.get_candidate("maint"))
    assert history.device == "CPU × 2"
    assert history.epochs[1].steps == math.ceil(single_replica_history.epochs[1].steps / 2)
    assert history.epochs[2].loss < history.epochs[1].loss
    assert history.best_epoch == 2
    assert len(Recommender(model_directory).recommend([])) == 10


def test_run_with_nothing_to_train_stops_its_workers(shop, tmp_path):
    directory = shutil.copytree(shop.directory, tmp_path / "shop", ignore=shutil.ignore_patterns("artifacts"))
    config_file = directory / "facetrec.yaml"
    config_file.write_text(config_file.read_text() + "strategy: multi-worker\n")
    assert run_cluster([["-m", "facetrec", command, config_file] for command in ("run", "worker")]) == [0, 0]
