"""Run a config's steps up to Transform, and print their total seconds as JSON.

python -m benchmarks.speed.prepared CONFIG [--train | --candidate DIRECTORY]
"""

import argparse
import json
import tempfile
import time
from itertools import islice
from pathlib import Path

import facetrec

# isort: split
import numpy as np
import tensorflow as tf

from facetrec.components.registry import PLUGINS
from facetrec.components.train.job import TrainingJob
from facetrec.components.train.loop import TrainingLoop
from facetrec.components.train.trainer import train_model
from facetrec.pipeline.definition import ModelPipeline, assemble_pipeline
from facetrec.pipeline.local.launcher import launch_pipeline, open_run_session

WARMUP_STEP_COUNT = 4


def prepare_training_job(config: facetrec.Config) -> tuple[TrainingJob, float]:
    """Run the steps up to Transform for the config's only model. Returns its training job and the steps' seconds."""
    [model_name] = config.models
    with open_run_session(config) as progress_handler:
        start_time = time.perf_counter()
        pipeline = assemble_pipeline(config, ModelPipeline(config, model_name).components)
        launch_pipeline(pipeline, config, progress_handler)
    seconds = time.perf_counter() - start_time
    [examples_path] = map(str, Path(config.root).glob("artifacts/*/examples/*"))
    [transform_path] = map(str, Path(config.root).glob("artifacts/*/transform_graph/*"))
    return TrainingJob(config=config, model=model_name, examples=examples_path, transform=transform_path), seconds


def measure_targets_per_second(job: TrainingJob) -> float:
    """Time one epoch of MAINT's network, including reading the examples and building the batches."""
    learner = PLUGINS[job.model].create_learner(job.open_dataset(), job.config)
    rng = np.random.default_rng(0)
    train_step = TrainingLoop(learner, 0, tf.distribute.get_strategy()).train_step
    train_step.run_batches(islice(learner.iterate_batches(rng), WARMUP_STEP_COUNT))
    start_time = time.perf_counter()
    train_step.run_batches(learner.iterate_batches(rng))
    seconds = time.perf_counter() - start_time
    return sum(len(batch["target_items"]) for batch in learner.iterate_batches(rng)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("--train", action="store_true", help="also print MAINT's training targets per second as `rate`")
    parser.add_argument("--candidate", help="also train for two epochs, and export the model to this directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.config.parent) as temp_root:
        config = facetrec.Config.load(arguments.config).model_copy(update={"root": temp_root})
        job, seconds = prepare_training_job(config)
        measurements = {"seconds": seconds}
        if arguments.candidate:
            train_model(job.override_settings({"epochs": 2}), arguments.candidate, None)
        if arguments.train:
            measurements["rate"] = measure_targets_per_second(job)
    print(json.dumps(measurements))


if __name__ == "__main__":
    main()
