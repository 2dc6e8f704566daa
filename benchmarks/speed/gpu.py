"""Time the XLA-compiled training steps on a GPU, on generated data of the papers' sizes.

python -m benchmarks.speed.gpu                    with a GPU that TensorFlow sees: time a whole epoch of each
python -m benchmarks.speed.gpu --write DIRECTORY  without one: export the steps for stablehlo.py (TensorFlow 2.21)
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import facetrec

# isort: split
import numpy as np
import tensorflow as tf
import tf_keras as keras

from benchmarks.speed.prepared import prepare_training_job
from benchmarks.speed.workbench import Workbench
from facetrec.components.plugin import Batch, Learner, Trainable
from facetrec.components.registry import PLUGINS
from facetrec.components.train import devices
from facetrec.components.train.job import TrainingJob
from facetrec.components.train.loop import TrainingLoop
from facetrec.components.train.ranker_learner import RankerLearner
from facetrec.components.train.step import TrainStep
from facetrec.config.mamf import MamfSettings
from facetrec.models.ranker.network import Ranker

Variants = dict[str, dict[str, Any]]  # each variant's overrides of the model's settings

MAMF_PAPER_SETTINGS = {name: value for name, value in MamfSettings.PAPER.items() if name != "split"}
VARIANTS_BY_DATASET: dict[str, Variants] = {
    "2.7 M events": {"maint": {}},
    "715 k reviews": {"mamf": {}, "mamf-paper": MAMF_PAPER_SETTINGS},
}
PRECISIONS = ("float32", "mixed_bfloat16")
EXPORTED_BATCH_COUNT = 8
# A weight with more rows than this repeats its first rows, so that the exported file compresses well.
MAX_UNTILED_ROWS = 1000
TILE_ROWS = 61


def create_network_learner(job: TrainingJob, precision: str) -> Learner:
    keras.utils.set_random_seed(0)
    with devices.use_precision_policy(precision):
        learner = PLUGINS[job.model].create_learner(job.open_dataset(), job.config)
    for weight in learner.network.trainable_weights:
        if weight.shape[0] > MAX_UNTILED_ROWS:
            weight.assign(np.resize(weight.numpy()[:TILE_ROWS], weight.shape))
    return learner


def create_ranker_learner(job: TrainingJob) -> RankerLearner:
    """Create it over an untrained network, since a step's cost doesn't depend on the quality of the candidates."""
    learner = create_network_learner(job, "float32")
    recommender = learner.build_recommender(Ranker(learner.settings.ranker, learner.build_feature_spec()))
    return RankerLearner(recommender, learner.iterate_ranking_examples(recommender), seed=0)


def iterate_learner_groups(job: TrainingJob, variants: Variants) -> Iterator[dict[str, Trainable]]:
    """Yield each variant's learners by name, with float32 first. The last group is the ranker, in float32 only."""
    for variant_name, settings in variants.items():
        variant_job = job.override_settings(settings)
        yield {
            f"{variant_name}-{precision}": create_network_learner(variant_job, precision) for precision in PRECISIONS
        }
    yield {f"{job.model}-ranker": create_ranker_learner(job)}


def create_train_step(learner: Trainable, use_xla: bool) -> TrainStep:
    return TrainingLoop(learner, 0, tf.distribute.get_strategy(), use_xla).train_step


def iterate_epoch(learner: Trainable) -> Iterator[Batch]:
    return iter(learner.iterate_batches(np.random.default_rng(0)))


def compute_reference_losses(learner: Trainable) -> list[float]:
    """Return the losses of the step without XLA on the exported batches, and restore the weights."""
    initial_weights = learner.network.get_weights()
    losses = create_train_step(learner, use_xla=False).run_batches(islice(iterate_epoch(learner), EXPORTED_BATCH_COUNT))
    learner.network.set_weights(initial_weights)
    return losses


def time_epoch(learner: Trainable, step_name: str) -> None:
    train_step = create_train_step(learner, use_xla=True)
    train_step.run_batches(iterate_epoch(learner))  # the first epoch includes the compilation
    start_time = time.perf_counter()
    step_count = len(train_step.run_batches(iterate_epoch(learner)))
    print(json.dumps({"step": step_name, "steps": step_count, "epoch_s": time.perf_counter() - start_time}))


def export_step(learner: Trainable, path_stem: Path, reference_losses: list[float]) -> None:
    """Write the step's StableHLO (.mlir), its batches and captured values (.npz), and its metadata (.json)."""
    train_step = create_train_step(learner, use_xla=True)
    start_time = time.perf_counter()
    step_count = sum(1 for _ in train_step.group_batches(iterate_epoch(learner)))
    batching_seconds = time.perf_counter() - start_time
    batches = [batch for [batch] in islice(train_step.group_batches(iterate_epoch(learner)), EXPORTED_BATCH_COUNT)]
    example_batch = tf.nest.map_structure(tf.constant, batches[0])
    step_function = train_step.get_function(example_batch)

    # A captured input is a constant tensor or a variable's resource handle.
    optimizer = train_step.optimizer
    variables = [*train_step.network.weights, *optimizer.weights, *optimizer._hyper.values()]
    variables_by_handle = {id(variable.handle): variable for variable in variables}
    captured_inputs = step_function.get_concrete_function(example_batch).captured_inputs
    captured_values = [variables_by_handle.get(id(tensor), tensor).numpy() for tensor in captured_inputs]
    stacked_inputs = [np.stack(values) for values in zip(*map(tf.nest.flatten, batches), strict=True)]

    stablehlo_text = step_function.experimental_get_compiler_ir(example_batch)(stage="stablehlo")
    path_stem.with_suffix(".mlir").write_text(stablehlo_text)
    np.savez_compressed(path_stem.with_suffix(".npz"), *stacked_inputs, *captured_values)
    metadata = {
        "steps": step_count,
        "batching_s": batching_seconds,
        "cpu_losses": reference_losses,
        "inputs": len(stacked_inputs),
    }
    path_stem.with_suffix(".json").write_text(json.dumps(metadata))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", type=Path)
    output_directory = parser.parse_args().write
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    elif not tf.config.list_physical_devices("GPU"):
        parser.error("TensorFlow sees no GPU; --write exports the steps for a machine that has JAX")
    with tempfile.TemporaryDirectory() as work_directory:
        workbench = Workbench(Path(work_directory), bench_directory=Path())
        for dataset_name, variants in VARIANTS_BY_DATASET.items():
            job, _ = prepare_training_job(facetrec.Config.load(workbench.prepare_config(dataset_name)))
            for learners in iterate_learner_groups(job, variants):
                float32_learner = next(iter(learners.values()))
                reference_losses = compute_reference_losses(float32_learner)  # the reference for every precision
                for step_name, learner in learners.items():
                    if output_directory:
                        export_step(learner, output_directory / step_name, reference_losses)
                    else:
                        time_epoch(learner, step_name)


if __name__ == "__main__":
    main()
