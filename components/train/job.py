"""The description of one training run, and the hashes that identify it."""

from typing import Any, Literal, Self

from pydantic import BaseModel
from tfx.components.trainer.fn_args_utils import FnArgs
from upath import UPath

from facetrec import gpu
from facetrec.components.ingest.dataset import ALL, TRAIN, Dataset
from facetrec.config.config import Config
from facetrec.config.model import ModelSettings
from facetrec.store import fingerprint
from facetrec.store.layout import RootLayout
from facetrec.store.results import TrainingHistory

# These settings may change between a model and a warm start from it.
_SCHEDULE_SETTINGS = ("split", "epochs", "patience", "min_gain", "plateau", "learning_rate", "batch_size")
_INDEX_SETTINGS = {"index_above", "scanned"}


class TrainingJob(BaseModel):
    """The inputs for training one model. The chief sends it to the workers as JSON."""

    config: Config
    model: str  # "maint" or "mamf"
    examples: str  # the URI of ExampleGen's output
    transform: str  # the URI of Transform's graph
    start: str | None = None  # the directory of the version or candidate that supplies the initial weights
    skip_training: bool = False  # whether those weights are reused without further training
    candidate: TrainingHistory | None = None  # if set, this job refits that candidate on all rows

    @classmethod
    def from_fn_args(cls, fn_args: FnArgs) -> Self:
        """Create the job from the arguments that TFX's Trainer or Tuner passes."""
        return cls(
            config=Config.model_validate_json(fn_args.custom_config["config"]),
            model=fn_args.custom_config["model"],
            examples=str(UPath(fn_args.train_files[0]).parents[1]),
            transform=fn_args.transform_graph_path,
        )

    @property
    def model_settings(self) -> ModelSettings:
        return getattr(self.config, self.model)

    @property
    def is_refit(self) -> bool:
        return self.candidate is not None

    def override_settings(self, settings: dict[str, Any], **config_overrides: Any) -> Self:
        """Return a copy with new values for some of the model's `settings`, and for top-level config keys."""
        model_settings = self.model_settings.model_copy(update=settings)
        config = self.config.model_copy(update={self.model: model_settings} | config_overrides)
        return self.model_copy(update={"config": config})

    def open_dataset(self) -> Dataset:
        # In a step that has its own container, reading the dataset runs the first TensorFlow op.
        gpu.prepare_devices(self.config.device)
        return Dataset(self.examples, ALL if self.is_refit else TRAIN, self.transform)


def get_checkpoint_path(job: TrainingJob, stage: Literal["network", "ranker"]) -> UPath:
    """Return the file from which an interrupted run of the same job and code resumes.

    It is outside the Trainer's output directory, which is new on every run.
    """
    digest = fingerprint.compute_digest(stage, job.model_dump(), fingerprint.hash_code())
    return RootLayout(job.config.root).checkpoints_directory / f"{digest}.npz"


def compute_training_hash(job: TrainingJob) -> str:
    """Return a hash of the settings and the code. With equal data, equal hashes give equivalent models."""
    return fingerprint.compute_digest(fingerprint.hash_settings(job.config, job.model), fingerprint.hash_code())


def compute_settings_hash(job: TrainingJob) -> str:
    """Return a hash of the settings that must be equal for one model's weights to initialise another."""
    excluded: dict[str, Any] = dict.fromkeys(_SCHEDULE_SETTINGS, True) | {"ranker": _INDEX_SETTINGS}
    return fingerprint.compute_digest(job.model_settings.model_dump_json(exclude=excluded))
