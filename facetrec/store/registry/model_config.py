"""Writes `models.config`, the text proto that TF Serving reads with `--model_config_file`. Imports no TensorFlow."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig
from upath import UPath

from facetrec.store.io.atomic import write_atomically


@dataclass(frozen=True)
class ServedModel:
    """One model's entry in the config.

    It never lists version numbers. TF Serving rejects a whole config that moves a label to a version that it has not
    loaded, so the previous config must already make it load that version.
    """

    name: str
    base_path: str  # the directory of its numbered versions, as the server sees it
    version_count: int = 1  # the server loads this many of the highest version numbers
    labels: Mapping[str, int] = field(default_factory=dict)  # label -> version number


def write_model_config(file: str | os.PathLike[str] | UPath, models: Iterable[ServedModel]) -> None:
    """Write a `ModelServerConfig` for `models` to `file` atomically, unless `file` already has that content."""
    server_config = ModelServerConfig(model_config_list={"config": [_build_model_config(model) for model in models]})
    text = text_format.MessageToString(server_config, as_utf8=False)
    path = UPath(file)
    if path.exists() and path.read_text() == text:
        return
    with write_atomically(path) as staged_file:
        staged_file.write_text(text)


def _build_model_config(model: ServedModel) -> ModelConfig:
    config = ModelConfig(
        name=model.name, base_path=model.base_path, model_platform="tensorflow", version_labels=model.labels
    )
    config.model_version_policy.latest.num_versions = model.version_count
    return config
