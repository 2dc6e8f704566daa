"""Clients for the model version that a variant selects, at a server with TF Serving's REST protocol."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import urllib3

from facetrec.config.config import Config
from facetrec.config.shop import Variant
from facetrec.schema.padding import HISTORY_COLUMNS, build_input_array, get_default_value
from facetrec.schema.signatures import SIGNATURES
from facetrec.serving.batcher import RequestBatcher
from facetrec.serving.client.client import Client
from facetrec.serving.client.errors import VersionNotFoundError
from facetrec.serving.client.request import MAX_BATCH_SIZE, SignatureRequest
from facetrec.serving.shop.recommend.version_info import VersionInfo
from facetrec.store.layout import RootLayout

logger = logging.getLogger(__name__)

MAX_CONCURRENT_CALLS = 2  # to one model version
# The number of list elements in one call, after padding. It keeps one long history from slowing many short ones.
MAX_CALL_ELEMENT_COUNT = 1 << 14
_MIN_STATUS_TIMEOUT_SECONDS = 5
# For a version that a server doesn't serve. Each attempt has a new connection, and so may reach another replica.
_MAX_ATTEMPT_COUNT = 10

ModelInputs = dict[str, Any]  # of one instance, by input name; omitted inputs have their default values
ModelOutputs = dict[str, list[Any]]  # of one instance, by output name


class _VersionNotLoadedError(ConnectionError):
    """The replica that received a call has not loaded the version yet, or has unloaded it."""


class VersionClient:
    """Calls one model version, and batches concurrent requests for the same signature."""

    def __init__(self, client: Client, number: int, info: VersionInfo) -> None:
        self.number = number
        self.info = info
        # Items that this version has recommended although they became unavailable after it was published.
        self.unavailable_items: set[str] = set()
        self._batcher = RequestBatcher(partial(_predict_batch, client), MAX_CONCURRENT_CALLS, MAX_CALL_ELEMENT_COUNT)

    async def predict(self, signature: str, inputs: ModelInputs) -> ModelOutputs:
        """Return the outputs for one instance. Raise InputError if the server rejects it."""
        inputs = self._drop_unknown_behaviors(inputs)
        element_count = sum(len(value) for value in inputs.values() if isinstance(value, list))
        # The minimum cost limits a call to MAX_BATCH_SIZE instances.
        cost = max(element_count, MAX_CALL_ELEMENT_COUNT / MAX_BATCH_SIZE)
        return await asyncio.wrap_future(self._batcher.submit(signature, inputs, cost))

    def _drop_unknown_behaviors(self, inputs: ModelInputs) -> ModelInputs:
        """Remove the history events whose behaviour is not in the vocabulary, because the model would reject them."""
        behaviors = inputs.get("behaviors", ())
        vocabulary = self.info.behaviors
        if not vocabulary or set(behaviors).issubset(vocabulary):
            return inputs
        indices = [index for index, behavior in enumerate(behaviors) if behavior in vocabulary]
        return inputs | {name: [inputs[name][index] for index in indices] for name in HISTORY_COLUMNS}


class ModelClient:
    """Resolves a variant's label or version to the version that the server currently serves.

    Predictions address that version by its number, so the impression log names the version that really responded.
    `version` is None while none is served, and `error_message` then gives the cause.
    """

    def __init__(self, config: Config, url: str, variant: Variant) -> None:
        self.model_name = config.select_model(config.shop.model)
        self.version: VersionClient | None = None
        self.error_message = "The model server has not been polled yet."
        self._previous_version: VersionClient | None = None
        self._url = url.rstrip("/")
        self._timeout_seconds = config.shop.timeout
        self._label = variant.label
        self._model_path = self.model_name
        if variant.label:
            self._model_path += f"/labels/{variant.label}"
        if variant.version:
            self._model_path += f"/versions/{variant.version}"
        self._serving_directory = RootLayout(config.root).get_serving_directory(self.model_name)
        self._pool = urllib3.PoolManager(retries=False, timeout=max(self._timeout_seconds, _MIN_STATUS_TIMEOUT_SECONDS))

    def refresh(self) -> None:
        """Poll the server, and update `version` and `error_message`."""
        try:
            number = self._find_served_version()
        except (urllib3.exceptions.HTTPError, ValueError, LookupError, TypeError) as error:
            self.error_message = f"{self._url} doesn't serve {self._model_path}: {error}"
            if self.version:
                logger.warning(self.error_message)
            self.version = None
            return
        if not self.version or self.version.number != number:
            version = self._get_version_client(number)
            self._previous_version = self.version
            self.version = version
            self.error_message = ""

    def is_unknown_user(self, user: str, has_history: bool) -> bool:
        """Return whether the model has no data on `user`, which is "" for an erased one."""
        if "user" not in SIGNATURES[self.model_name]["recommend_at"]:
            return not has_history
        version = self.version
        stored_users = version.info.users if version else None
        return not user or (stored_users is not None and user not in stored_users)

    async def call_with_failover(
        self, predict: Callable[[VersionClient], Awaitable[ModelOutputs]]
    ) -> tuple[int, ModelOutputs]:
        """Return the number of the version that responded to `predict`, and its outputs.

        Replicas load a new version at different times. So a call that reaches one without the version is repeated,
        alternately with the previous version and the current one. Raises ConnectionError if no attempt succeeds.
        """
        version = self.version
        for _ in range(_MAX_ATTEMPT_COUNT):
            if version is None:
                raise ConnectionError(self.error_message)
            with suppress(_VersionNotLoadedError):
                return version.number, await predict(version)
            await asyncio.to_thread(self.refresh)
            version = (self._previous_version or version) if version is self.version else self.version
        raise ConnectionError(
            f"{self._url} returned HTTP status 404 for {self._model_path} {_MAX_ATTEMPT_COUNT} times."
        )

    def _get_version_client(self, number: int) -> VersionClient:
        previous_version = self._previous_version
        if previous_version and previous_version.number == number:  # this poll reached a replica that is behind
            return previous_version
        client = Client(self._url, self.model_name, version=number, timeout=self._timeout_seconds)
        return VersionClient(client, number, VersionInfo.load(self._serving_directory / str(number)))

    def _find_served_version(self) -> int:
        """Return the number of the variant's version, from the first replica that has loaded one."""
        for _ in range(_MAX_ATTEMPT_COUNT - 1):
            try:
                return self._fetch_version_number()
            except LookupError:
                self._pool.clear()
        return self._fetch_version_number()

    def _fetch_version_number(self) -> int:
        statuses = self._fetch_json("")["model_version_status"]
        available_numbers = [int(status["version"]) for status in statuses if status["state"] == "AVAILABLE"]
        if not available_numbers:
            raise LookupError("no version is available")
        if self._label and len(statuses) > 1:  # TF Serving's status endpoint ignores the label
            return int(self._fetch_json("/metadata")["model_spec"]["version"])
        return max(available_numbers)

    def _fetch_json(self, path_suffix: str) -> Any:
        response = self._pool.request("GET", f"{self._url}/v1/models/{self._model_path}{path_suffix}")
        if response.status != 200:
            raise LookupError(f"it returned HTTP status {response.status}")
        return response.json()


def _predict_batch(client: Client, signature: str, instances: list[ModelInputs]) -> list[ModelOutputs]:
    """Pad `instances` into one call of `signature`, and return the outputs of each."""
    request = SignatureRequest(client.model, signature)
    inputs = {
        name: build_input_array(name, [instance.get(name, get_default_value(name)) for instance in instances])
        for name in request.instance_input_names
    }
    try:
        outputs = {name: values.tolist() for name, values in request.predict(client.call, inputs).items()}
    except VersionNotFoundError as error:  # an InputError, which would be attributed to one of the instances
        raise _VersionNotLoadedError(str(error)) from error
    return [{name: rows[index] for name, rows in outputs.items()} for index in range(len(instances))]
