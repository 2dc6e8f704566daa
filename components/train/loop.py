"""The training loop: epochs, early stopping, a checkpoint after each epoch, and TensorBoard logs."""

import logging
import math
import time

import numpy as np
import tensorflow as tf
from upath import UPath

from facetrec.components.plugin import Trainable
from facetrec.components.train.step import TrainStep
from facetrec.models.base.optimizer import LazyAdam
from facetrec.models.base.tf_internals import create_slots
from facetrec.store.io.atomic import write_atomically
from facetrec.store.results import EpochRecord, TrainingHistory

logger = logging.getLogger("facetrec.progress")

_HISTORY_KEY = "training"  # in a checkpoint; its other arrays are positional


class TrainingLoop:
    """Trains a learner's network. The learner must have been created in the scope of `strategy`."""

    def __init__(self, learner: Trainable, seed: int, strategy: tf.distribute.Strategy, xla: bool = False) -> None:
        self.learner = learner
        self.network = learner.network
        self.settings = learner.settings
        self.seed = seed
        self.strategy = strategy
        with strategy.scope():
            self.optimizer = LazyAdam(self.settings.learning_rate, self.settings.l2)
            # Restoring a checkpoint needs the slots before the first step.
            create_slots(self.optimizer, self.network.trainable_weights)
        self.train_step = TrainStep(self.network, self.optimizer, strategy, xla)
        self.best_weights = self.network.get_weights()

    def run(
        self,
        history: TrainingHistory,
        epoch_count: int | None,
        checkpoint_file: UPath,
        log_directory: str | None,
        is_chief: bool,
    ) -> None:
        """Train for `epoch_count` epochs or, if that is `None`, until the validation loss stops improving.

        The network is left with the weights of the best epoch, and each epoch is appended to `history`, in which
        epoch 0 is the state before training. Training resumes from `checkpoint_file` if that exists. Only the chief
        writes checkpoints and logs.
        """
        validate = epoch_count is None
        max_epoch = self.settings.epochs if epoch_count is None else epoch_count
        if checkpoint_file.exists():
            self._restore_checkpoint(checkpoint_file, history)
        else:
            history.epochs = [self._build_record(0, None, validate, time.perf_counter())]

        writer = tf.summary.create_noop_writer()
        if log_directory and is_chief:
            writer = tf.summary.create_file_writer(log_directory)
        for epoch in range(len(history.epochs), max_epoch + 1):
            epochs_without_improvement = epoch - 1 - history.best_epoch
            if epochs_without_improvement >= self.settings.patience:
                break
            start_time = time.perf_counter()
            batches = self.learner.iterate_batches(np.random.default_rng([self.seed, epoch]))
            losses = self.train_step.run_batches(batches)
            mean_loss = float(np.mean(losses))
            record = self._build_record(history.epochs[-1].steps + len(losses), mean_loss, validate, start_time)
            history.epochs.append(record)

            self._finish_epoch(history, validate)
            if is_chief:
                self._save_checkpoint(checkpoint_file, history)
            with writer.as_default(epoch):
                for name, value in record.model_dump(exclude_none=True).items():
                    tf.summary.scalar(name, value)
            logger.info("epoch %d on the %s, loss %.3f", epoch, history.device, mean_loss)
        writer.close()
        self.network.set_weights(self.best_weights)

    def _finish_epoch(self, history: TrainingHistory, validate: bool) -> None:
        """Keep the weights if the last epoch of `history` is the best, and set the next epoch's learning rate."""
        epoch = len(history.epochs) - 1
        record = history.epochs[epoch]
        learning_rate = self.optimizer.learning_rate
        # After a cold start, epoch 0 has random weights and can never be the best.
        is_first_trained_epoch = epoch == 1 and not history.warm
        has_improved = _has_improved(record, history.epochs[history.best_epoch], self.settings.min_gain)
        if not validate or is_first_trained_epoch or has_improved:
            history.best_epoch = epoch
            self.best_weights = self.network.get_weights()
        elif self.settings.plateau and (epoch - history.best_epoch) % self.settings.plateau == 0:
            learning_rate.assign(record.learning_rate / 2)
        learning_rate.assign(learning_rate * self.settings.decay)

    def _build_record(self, step_count: int, loss: float | None, validate: bool, start_time: float) -> EpochRecord:
        validation_loss = self._compute_validation_loss() if validate else None
        return EpochRecord(
            steps=step_count,
            loss=_discard_non_finite(loss),
            validation_loss=_discard_non_finite(validation_loss),
            learning_rate=float(self.optimizer.learning_rate.numpy()),
            seconds=time.perf_counter() - start_time,
        )

    def _compute_validation_loss(self) -> float:
        """Return the mean over the workers, so that all of them stop after the same epoch."""
        local_loss = tf.constant(self.learner.compute_validation_loss(), tf.float32)
        return float(self.strategy.reduce("MEAN", self.strategy.run(tf.identity, (local_loss,)), axis=None))

    def _get_state_variables(self) -> list[tf.Variable]:
        return [*self.network.weights, *self.optimizer.weights, self.optimizer.learning_rate]

    def _save_checkpoint(self, checkpoint_file: UPath, history: TrainingHistory) -> None:
        """Write the state variables, followed by the best weights. Only the same job and code read the file."""
        state = [variable.numpy() for variable in self._get_state_variables()]
        with write_atomically(checkpoint_file) as temp_file, temp_file.open("wb") as stream:
            np.savez(stream, *state, *self.best_weights, **{_HISTORY_KEY: np.array(history.model_dump_json())})

    def _restore_checkpoint(self, checkpoint_file: UPath, history: TrainingHistory) -> None:
        with checkpoint_file.open("rb") as stream, np.load(stream) as archive:
            arrays = (archive[f"arr_{index}"] for index in range(len(archive.files) - 1))
            for variable in self._get_state_variables():
                variable.assign(next(arrays))
            self.best_weights = list(arrays)
            saved_history = TrainingHistory.model_validate_json(str(archive[_HISTORY_KEY]))
        history.epochs = saved_history.epochs
        history.best_epoch = saved_history.best_epoch
        logger.info("resuming after epoch %d", len(history.epochs) - 1)


def _has_improved(record: EpochRecord, best_record: EpochRecord, min_delta: float) -> bool:
    """Return whether the validation loss fell by more than `min_delta`. Any finite loss improves on a missing one."""
    if record.validation_loss is None:
        return False
    if best_record.validation_loss is None:
        return True
    return record.validation_loss < best_record.validation_loss - min_delta


def _discard_non_finite(value: float | None) -> float | None:
    """Return `None` in place of NaN or infinity, which JSON cannot store."""
    return value if value is not None and math.isfinite(value) else None
