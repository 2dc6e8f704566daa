"""The top level of the config file, and loading it."""

import os
from typing import Literal, Self

import yaml
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError
from pydantic_core import ErrorDetails
from upath import UPath

from facetrec.buckets import translate_bucket_errors
from facetrec.config.kubeflow import KubeflowSettings
from facetrec.config.maint import MaintSettings
from facetrec.config.mamf import MamfSettings
from facetrec.config.shop import IDENTIFIER_PATTERN, ShopSettings
from facetrec.config.sources import EventSource, ItemSource, ReviewSource, Source
from facetrec.config.strict import StrictModel
from facetrec.errors import InputError
from facetrec.schema import columns as c

# For each model, the config section of its training data.
MODEL_SECTIONS = {"maint": "events", "mamf": "reviews"}
_SECTION_TABLES = {"events": c.EVENTS, "reviews": c.REVIEWS}


class ComputeSettings(StrictModel):
    """The hardware and the numeric precision of training."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    strategy: Literal["none", "mirrored", "multi-worker"] = "none"
    xla: bool | None = None  # whether the training step is compiled with XLA; by default only on a GPU
    precision: Literal["float32", "mixed_bfloat16"] = "float32"  # a pushed model is always float32


class Config(ComputeSettings):
    """A run's settings, with the keys of `facetrec.yaml`; docs/inputs.md and docs/configuration.md list them.

    `events` trains MAINT and `reviews` trains MAMF. `load` reads a file, and raises InputError if it is invalid.
    """

    version: Literal[1] = 1
    name: str = Field("facetrec", pattern=IDENTIFIER_PATTERN)
    root: str = "runs"
    events: EventSource | None = None
    reviews: ReviewSource | None = None
    items: ItemSource | None = None
    erase: str | None = None  # a file whose `user` column lists the users to erase
    window_days: PositiveFloat | None = None
    maint: MaintSettings = MaintSettings()
    mamf: MamfSettings = MamfSettings()
    seed: NonNegativeInt = 0
    warm_start: bool = True
    stop_on_drift: bool = True
    keep: int = Field(5, ge=2)  # the number of versions and runs to retain
    parallel: bool = True  # whether a local run trains both models concurrently
    partitions: PositiveInt | None = None  # the number of partitions by user; by default derived from the input size
    beam: list[str] = Field(default_factory=list)  # Beam pipeline arguments
    kubeflow: KubeflowSettings = KubeflowSettings()
    shop: ShopSettings = ShopSettings()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML config, and resolve its relative paths against the file's directory."""
        config_file = UPath(path).absolute()
        try:
            with translate_bucket_errors(config_file):
                content = config_file.read_bytes()
            config = cls.model_validate(yaml.safe_load(content) or {})
        except OSError as error:
            raise InputError(f"Can't read the config {path}: {error.strerror}.") from error
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
        except ValidationError as error:
            descriptions = "; ".join(map(_describe_validation_error, error.errors()))
            raise InputError(f"{path} is not a valid config: {descriptions}.") from error
        return config.resolve_paths(config_file.parent)

    @property
    def models(self) -> list[str]:
        """The names of the models that have training data.

        Raises InputError if there is none: a config with only a catalogue is valid for `facetrec check` alone.
        """
        model_names = [model for model, section in MODEL_SECTIONS.items() if getattr(self, section)]
        if not model_names:
            raise InputError("The config needs `events` or `reviews`.")
        return model_names

    def select_model(self, model: str | None) -> str:
        """Return `model` if the config trains it, or the config's first model if `model` is None."""
        if model is not None and model not in self.models:
            raise InputError(f"This config trains {' and '.join(self.models)}, not {model!r}.")
        return model or self.models[0]

    def get_source(self, model: str) -> tuple[Source, c.TableSpec]:
        """Return the source that `model` is trained on, and the spec of its table."""
        section = MODEL_SECTIONS[model]
        return getattr(self, section), _SECTION_TABLES[section]

    def resolve_paths(self, base_directory: UPath) -> Self:
        """Return a copy with `~` expanded and relative paths resolved against `base_directory`. URLs are unchanged."""

        def resolve(path: str) -> str:
            return path if "://" in path else str((base_directory / os.path.expanduser(path)).resolve())

        config = self.model_copy(deep=True)
        config.root = resolve(config.root)
        if config.erase:
            config.erase = resolve(config.erase)
        for source in filter(None, (config.events, config.reviews, config.items)):
            source.path = resolve(source.path) if isinstance(source.path, str) else list(map(resolve, source.path))
        return config


def get_validation_message(error: ErrorDetails) -> str:
    """Return the message of a pydantic error, without the prefix that pydantic adds to a validator's ValueError."""
    return str(error["ctx"]["error"]) if error["type"] == "value_error" else error["msg"]


def _describe_validation_error(error: ErrorDetails) -> str:
    """Return the error's dotted key and message. The value is omitted, because it may be a credential."""
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"`{key}` is not a known key"
    message = get_validation_message(error)
    return f"`{key}`: {message}" if key else message
