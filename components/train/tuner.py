"""The entry point of TFX's Tuner: a random search over a model's settings, by validation loss."""

import logging

import keras_tuner
from keras_tuner.engine.base_tuner import BaseTuner
from tfx.components.trainer.fn_args_utils import FnArgs
from tfx.components.tuner.component import TunerFnResult
from upath import UPath

from facetrec.buckets import is_on_s3
from facetrec.components.train.job import TrainingJob
from facetrec.components.train.network_training import train_network
from facetrec.config.model import ModelSettings
from facetrec.store.io.atomic import write_atomically
from facetrec.store.layout import RootLayout

logger = logging.getLogger("facetrec.progress")


def tuner_fn(fn_args: FnArgs) -> TunerFnResult:
    """Create the tuner. TFX's Tuner calls this, and then the tuner's `search`."""
    job = TrainingJob.from_fn_args(fn_args)
    oracle = _DefaultsFirstOracle(
        objective=keras_tuner.Objective("loss", "min"),
        max_trials=fn_args.custom_config["trials"],
        seed=1 + job.config.seed,  # KerasTuner replaces the seed 0 with a random one
        hyperparameters=_build_search_space(job.model_settings),
    )
    directory = fn_args.working_dir
    if is_on_s3(UPath(job.config.root)):
        directory = RootLayout(job.config.root).local_directory / "tuner"
    tuner = _NetworkTuner(oracle, directory=str(directory), project_name=job.model, overwrite=True)
    return TunerFnResult(tuner, {"job": job})


def _build_search_space(settings: ModelSettings) -> keras_tuner.HyperParameters:
    """Return the model's search space, with each setting's configured value added as its default."""
    search_space = keras_tuner.HyperParameters()
    for name, values in settings.SEARCH_SPACE.items():
        configured_value = getattr(settings, name)
        search_space.Choice(name, sorted({configured_value, *values}), default=configured_value)
    return search_space


class _DefaultsFirstOracle(keras_tuner.oracles.RandomSearchOracle):
    """A random search whose first trial has the configured values, so that the result is never worse than those."""

    def populate_space(self, trial_id: str) -> dict:
        if self.trials:
            return super().populate_space(trial_id)
        return {"status": "RUNNING", "values": {choice.name: choice.default for choice in self.hyperparameters.space}}


class _NetworkTuner(BaseTuner):
    """Trains only the paper's network in each trial, and writes the best settings under the root."""

    def search(self, job: TrainingJob) -> None:
        super().search(job)
        best_values = self.get_best_hyperparameters()[0].values
        best_settings = type(job.model_settings)(**best_values)
        with write_atomically(RootLayout(job.config.root).get_tuned_settings_file(job.model)) as temp_file:
            temp_file.write_text(best_settings.model_dump_json(include=set(best_values)))

    def run_trial(self, trial: keras_tuner.engine.trial.Trial, job: TrainingJob) -> dict[str, float]:
        values = trial.hyperparameters.values
        trial_job = job.override_settings(values)
        _, history = train_network(trial_job, trial_job.open_dataset(), None)
        loss = history.epochs[history.best_epoch].validation_loss
        logger.info("%s: validation loss %.4f", values, loss, extra={"persistent": True})
        return {"loss": loss or float("inf")}
