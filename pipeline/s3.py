"""Runs TFX on a root on S3, for which TensorFlow has no file system. Importing this registers one with TFX."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from tfx.components import ExampleValidator, SchemaGen, StatisticsGen, Trainer, Transform
from tfx.dsl.components.base.base_node import BaseNode
from tfx.dsl.io import filesystem, filesystem_registry
from tfx.types import Artifact
from upath import UPath

from facetrec.store.io import local_copy
from facetrec.store.io.atomic import remove_path

ArtifactsByKey = dict[str, list[Artifact]]


def replace_executor(component: BaseNode) -> None:
    """Give a stock component that does its I/O through TensorFlow an executor that works on S3."""
    executor_class = _S3_EXECUTORS.get(type(component))
    if executor_class:
        component.executor_spec = type(component.executor_spec)(executor_class)


class _LocalCopyMixin:
    """Runs a stock executor on local copies of its inputs, and uploads its outputs."""

    def Do(self, inputs: ArtifactsByKey, outputs: ArtifactsByKey, exec_properties: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            _redirect_uris(inputs, local_copy.open_for_reading, stack)
            _redirect_uris(outputs, local_copy.open_for_writing, stack)
            # The executor's result would contain the local URIs. If this returns None, TFX records `outputs`.
            super().Do(inputs, outputs, exec_properties)  # type: ignore[misc]


def _redirect_uris(
    artifacts_by_key: ArtifactsByKey, open_copy: Callable[[str], AbstractContextManager[str]], stack: ExitStack
) -> None:
    """Point each artifact's URI at its local copy until `stack` exits."""
    for artifacts in artifacts_by_key.values():
        for artifact in artifacts:
            stack.callback(setattr, artifact, "uri", artifact.uri)
            artifact.uri = stack.enter_context(open_copy(artifact.uri))


# These are module-level classes because a Kubeflow container imports its executor by name.
class StatisticsGenExecutor(_LocalCopyMixin, StatisticsGen.EXECUTOR_SPEC.executor_class):  # type: ignore[name-defined]
    pass


class SchemaGenExecutor(_LocalCopyMixin, SchemaGen.EXECUTOR_SPEC.executor_class):  # type: ignore[name-defined]
    pass


class ValidatorExecutor(_LocalCopyMixin, ExampleValidator.EXECUTOR_SPEC.executor_class):  # type: ignore[name-defined]
    pass


class TransformExecutor(_LocalCopyMixin, Transform.EXECUTOR_SPEC.executor_class):  # type: ignore[name-defined]
    pass


class TrainerExecutor(Trainer.EXECUTOR_SPEC.executor_class):  # type: ignore[name-defined]
    """The stock executor, subclassed so that its container imports this module. `run_fn` makes its own copies."""


_S3_EXECUTORS = {
    StatisticsGen: StatisticsGenExecutor,
    SchemaGen: SchemaGenExecutor,
    ExampleValidator: ValidatorExecutor,
    Transform: TransformExecutor,
    Trainer: TrainerExecutor,
}


class _S3Filesystem(filesystem.Filesystem):
    """The subset of TFX's file system interface that its launchers, Trainer and Tuner call."""

    SUPPORTED_SCHEMES = ("s3://", "s3a://")

    @staticmethod
    def open(name: str, mode: str = "r") -> Any:
        return UPath(name).open(mode)

    @staticmethod
    def exists(path: str) -> bool:
        return UPath(path).exists()

    @staticmethod
    def isdir(path: str) -> bool:
        return not UPath(path).is_file()  # an empty directory has no object

    @staticmethod
    def makedirs(path: str) -> None:
        """Do nothing, since a bucket has no directories."""

    @staticmethod
    def rmtree(path: str) -> None:
        remove_path(UPath(path))

    remove = rmtree


filesystem_registry.DEFAULT_FILESYSTEM_REGISTRY.register(_S3Filesystem, priority=0)
