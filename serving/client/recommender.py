"""A model that runs in the caller's process."""

import os

import tensorflow as tf
from upath import UPath

from facetrec.buckets import translate_bucket_errors
from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.schema.arrays import Arrays
from facetrec.schema.padding import decode_strings
from facetrec.serving.client.errors import SignatureNotFoundError
from facetrec.serving.client.interface import RecommenderBase
from facetrec.serving.saved_model import warmup
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.serving.saved_model.validation import get_error_message
from facetrec.store.io import local_copy
from facetrec.store.layout import RootLayout


class Recommender(RecommenderBase):
    """Runs a pushed model in this process. It is thread-safe, and keeps the version that it loaded.

    Args:
        source: A config or the path of a config file, to load the live version, or the directory of a version.
        model: `maint` or `mamf`. The default is the config's first model.
        busy: Whether to optimise the graph in full. The first call of each signature then takes about a second
            longer, and later calls are slightly faster.

    Raises:
        InputError: If no version has been pushed, or the version fails to load.
    """

    def __init__(
        self, source: Config | str | os.PathLike[str], model: str | None = None, *, busy: bool = False
    ) -> None:
        if not isinstance(source, Config) and _is_directory(UPath(source)):
            version_directory = UPath(source)
            events_source = None
        else:
            config = source if isinstance(source, Config) else Config.load(source)
            version_directory = RootLayout(config.root).require_live_version(config.select_model(model))
            events_source = config.events
        try:
            with local_copy.open_for_reading(version_directory) as local_directory:
                model_name, _, _ = next(warmup.read_requests(local_directory))
                super().__init__(model_name, events_source)
                self._loaded_model = LoadedModel(local_directory, busy)
        except (OSError, tf.errors.OpError) as error:
            raise InputError(f"Can't load a model from {version_directory}: {get_error_message(error)}") from error

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        if signature not in self._loaded_model.signatures:
            raise SignatureNotFoundError.from_signature(signature)
        try:
            outputs = self._loaded_model.call(signature, inputs)
        except tf.errors.InvalidArgumentError as error:
            raise InputError(get_error_message(error)) from error
        return {name: decode_strings(values) for name, values in outputs.items()}

    def close(self) -> None:
        self._loaded_model.close()


def _is_directory(path: UPath) -> bool:
    with translate_bucket_errors(path):
        return path.is_dir()
