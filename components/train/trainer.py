"""The entry points of training: TFX's Trainer, the refit and a worker. Each job ends with an exported model."""

from contextlib import nullcontext

import pyarrow.compute as pc
from tfx.components.trainer.fn_args_utils import FnArgs
from upath import UPath

from facetrec.components.ingest import records
from facetrec.components.ingest.dataset import Dataset
from facetrec.components.plugin import Learner
from facetrec.components.train import devices, distribute
from facetrec.components.train.job import TrainingJob, compute_settings_hash, get_checkpoint_path
from facetrec.components.train.network_training import copy_to_plain_learner, reuse_network, train_network
from facetrec.components.train.network_weights import save_network_weights
from facetrec.components.train.ranker_training import build_recommender
from facetrec.components.train.ranker_weights import save_ranker
from facetrec.components.train.warm_start import load_training_history, select_initial_weights
from facetrec.config.config import Config
from facetrec.models.recommender.two_stage import TwoStageRecommender
from facetrec.schema import columns as c
from facetrec.serving.saved_model.export import export_recommender
from facetrec.store.io import local_copy
from facetrec.store.io.atomic import remove_path
from facetrec.store.io.parquet import write_table
from facetrec.store.layout import RootLayout
from facetrec.store.results import TrainingHistory
from facetrec.store.version_files import CATALOGUE_FILE, METADATA_FILE, TRAINING_HISTORY_FILE


def run_fn(fn_args: FnArgs) -> None:
    """Train a candidate on the training split. TFX's Trainer calls this."""
    job = select_initial_weights(TrainingJob.from_fn_args(fn_args))
    train_model(job, fn_args.serving_model_dir, fn_args.model_run_dir)


def refit_model(
    config: Config,
    model_name: str,
    examples_uri: str,
    transform_uri: str,
    candidate_uri: str,
    output_uri: str,
    log_uri: str,
) -> None:
    """Continue the training of the candidate at `candidate_uri` on all rows, and export it to `output_uri`."""
    job = TrainingJob(
        config=config,
        model=model_name,
        examples=examples_uri,
        transform=transform_uri,
        start=candidate_uri,
        candidate=load_training_history(UPath(candidate_uri)),
    )
    train_model(job, output_uri, log_uri)


def run_worker(config: Config) -> None:
    """Take part in the network training of each job that the chief broadcasts, until its run ends."""
    strategy = distribute.get_strategy(config.strategy, devices.select_device(config))
    for job_json in distribute.receive_jobs(strategy, RootLayout(config.root)):
        job = TrainingJob.model_validate_json(job_json)
        train_network(job, job.open_dataset(), None, is_chief=False)


def train_model(job: TrainingJob, output_uri: str, log_uri: str | None) -> None:
    """Run `job`, write the model to `output_uri` and TensorBoard logs to `log_uri`, and delete its checkpoints."""
    with (
        local_copy.open_for_writing(output_uri) as output_directory,
        local_copy.open_for_writing(log_uri) if log_uri else nullcontext() as log_directory,
    ):
        dataset = job.open_dataset()
        if job.skip_training:
            learner, history = reuse_network(job, dataset)
        else:
            learner, history = train_network(job, dataset, log_directory)
            learner = copy_to_plain_learner(job, dataset, learner)
        if not job.is_refit:
            learner.calibrate()
        recommender = build_recommender(job, learner, history, log_directory)
        _write_model(job, dataset, learner, recommender, history, UPath(output_directory))
    remove_path(get_checkpoint_path(job, "network"))
    remove_path(get_checkpoint_path(job, "ranker"))


def _write_model(
    job: TrainingJob,
    dataset: Dataset,
    learner: Learner,
    recommender: TwoStageRecommender,
    history: TrainingHistory,
    directory: UPath,
) -> None:
    """Write the SavedModel, and beside it the files that refresh, erasure and later training jobs read."""
    recommender.trace_shared_functions()
    export_recommender(recommender, job.model, str(directory), learner.build_warmup_inputs())
    if recommender.has_ranker:
        save_ranker(recommender.ranking_stage.ranker, directory)
    has_events = pc.greater(dataset.catalogue[records.COUNT], 0)
    known_items = dataset.catalogue.filter(has_events)[c.ITEM].to_pylist()
    save_network_weights(learner, directory, compute_settings_hash(job), known_items)

    catalogue = dataset.select_items(recommender.item_table.item_ids.numpy())
    write_table(directory / CATALOGUE_FILE, catalogue)
    metadata = learner.get_metadata().model_copy(update={"rows": len(catalogue), "complete": dataset.summary.complete})
    (directory / METADATA_FILE).write_text(metadata.model_dump_json())
    # This file is last, because it marks the candidate as complete.
    (directory / TRAINING_HISTORY_FILE).write_text(history.model_dump_json())
