"""The first stage of a training job: the paper's network."""

import logging
from contextlib import nullcontext

import tensorflow as tf
import tf_keras as keras
from upath import UPath

from facetrec.components.ingest.dataset import Dataset
from facetrec.components.plugin import Learner
from facetrec.components.registry import PLUGINS
from facetrec.components.train import devices, distribute
from facetrec.components.train.job import TrainingJob, compute_training_hash, get_checkpoint_path
from facetrec.components.train.loop import TrainingLoop
from facetrec.components.train.network_weights import transfer_weights
from facetrec.components.train.warm_start import load_training_history
from facetrec.store.layout import RootLayout
from facetrec.store.results import TrainingHistory

logger = logging.getLogger("facetrec.progress")


def train_network(
    job: TrainingJob, dataset: Dataset, log_directory: str | None, is_chief: bool = True
) -> tuple[Learner, TrainingHistory]:
    """Create the job's learner and train its network, with the config's device, strategy and precision."""
    config = job.config
    device = devices.select_device(config)
    strategy = distribute.get_strategy(config.strategy, device)
    if config.strategy == "multi-worker" and is_chief:
        distribute.broadcast_job(strategy, RootLayout(config.root), job.model_dump_json())

    replica_count = strategy.num_replicas_in_sync
    history = TrainingHistory(
        device=f"{device} × {replica_count}" if replica_count > 1 else device,
        warm=job.start is not None,
        epochs=[],
        plan=dataset.summary.plan,
        recipe=compute_training_hash(job),
    )
    logger.info("training on the %s", history.device)

    keras.utils.set_random_seed(config.seed)
    pin_to_cpu = config.device == "cpu" and config.strategy == "none"
    with tf.device("CPU") if pin_to_cpu else nullcontext():
        with strategy.scope(), devices.use_precision_policy(config.precision):
            learner = PLUGINS[job.model].create_learner(dataset, config)
        if job.start:
            transfer_weights(UPath(job.start), learner)
        loop = TrainingLoop(learner, config.seed, strategy, devices.should_use_xla(config))
        epoch_count = None
        if job.candidate:
            best_epoch = job.candidate.best_epoch
            epoch_count = learner.get_refit_epoch_count(best_epoch)
            loop.optimizer.learning_rate.assign(job.candidate.epochs[best_epoch].learning_rate)
        loop.run(history, epoch_count, get_checkpoint_path(job, "network"), log_directory, is_chief)
    return learner, history


def reuse_network(job: TrainingJob, dataset: Dataset) -> tuple[Learner, TrainingHistory]:
    """Create the job's learner with the weights of `job.start`, without training."""
    assert job.start
    logger.info("reusing the previous candidate's weights")
    learner = PLUGINS[job.model].create_learner(dataset, job.config)
    transfer_weights(UPath(job.start), learner)
    return learner, load_training_history(UPath(job.start)).model_copy(update={"kept": True})


def copy_to_plain_learner(job: TrainingJob, dataset: Dataset, learner: Learner) -> Learner:
    """Return a learner with the same weights in plain float32 variables, which a SavedModel needs.

    That is `learner` itself, unless the job uses a distribution strategy or mixed precision.
    """
    if job.config.strategy == "none" and job.config.precision == "float32":
        return learner
    plain_learner = PLUGINS[job.model].create_learner(dataset, job.config)
    plain_learner.network.set_weights(learner.network.get_weights())
    return plain_learner
