"""TF Serving's Predict, GetModelStatus and GetModelMetadata calls, independent of the transport.

Errors about models, versions and signatures have TF Serving's wording.
"""

import math
import os
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import tensorflow as tf
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse
from tensorflow_serving.apis.model_pb2 import ModelSpec

from facetrec.errors import InputError
from facetrec.schema.arrays import Arrays
from facetrec.schema.padding import HISTORY_COLUMNS
from facetrec.schema.signatures import INPUT_SPECS
from facetrec.serving.batcher import RequestBatcher
from facetrec.serving.client.errors import SignatureNotFoundError
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.serving.saved_model.validation import get_error_message
from facetrec.serving.server import request_cost
from facetrec.serving.server.errors import LargeRequestError, NotFoundError
from facetrec.serving.server.limits import MAX_INSTANCES, MAX_REQUEST_VALUES
from facetrec.serving.server.versions import VERSION_LABELS, LoadedVersion, VersionManager

_MAX_QUOTED_CHARS = 100


def truncate_name(name: str) -> str:
    """Truncate a name from a request, so that an error message that quotes it stays short."""
    return name[:_MAX_QUOTED_CHARS]


class ModelService:
    """The served models, by name."""

    def __init__(self, version_managers: Mapping[str, VersionManager]) -> None:
        self._version_managers = version_managers
        self._batcher = RequestBatcher(_run_batched_requests, os.cpu_count() or 1, request_cost.MAX_CHUNK_COST)

    def resolve_version(self, spec: ModelSpec) -> LoadedVersion:
        """Return the loaded version that `spec` selects by number or label, or else the live version."""
        if not spec.name:
            raise InputError("Missing ModelSpec name")
        if spec.version_label and spec.version_label not in VERSION_LABELS:
            raise InputError(f"Unrecognized servable version label: {truncate_name(spec.version_label)}")
        manager = self._version_managers.get(spec.name)
        if manager is None:
            version = None
        elif spec.HasField("version"):
            version = manager.get_loaded_versions().get(spec.version.value)
        elif spec.version_label:
            version = manager.get_version_by_label(spec.version_label)
        else:
            version = manager.live_version
        if version is None:
            raise NotFoundError(f"Servable not found for request: {_describe_model_spec(spec)}")
        return version

    def create_predict_call(self, spec: ModelSpec, signature: str) -> "PredictCall":
        return PredictCall(self.resolve_version(spec), signature or "serving_default", self._batcher)

    def get_status(self, spec: ModelSpec) -> GetModelStatusResponse:
        """Return the state of the version that `spec` selects, or else of all known versions, newest first."""
        if not spec.name:
            raise InputError("Missing model name in request.")
        if spec.version_label:
            spec = ModelSpec(name=spec.name, version={"value": self.resolve_version(spec).number})
        states: dict[int, tuple[str, str]] = {}  # the state and the error message, by version number
        manager = self._version_managers.get(spec.name)
        if manager:
            states |= {number: ("END", message) for number, message in manager.inactive_versions.items()}
            states |= dict.fromkeys(manager.get_loaded_versions(), ("AVAILABLE", ""))

        response = GetModelStatusResponse()
        for number, (state, error_message) in sorted(states.items(), reverse=True):
            if not spec.HasField("version") or number == spec.version.value:
                status = {"error_code": "DATA_LOSS" if error_message else "OK", "error_message": error_message}
                response.model_version_status.add(version=number, state=state, status=status)
        if not response.model_version_status:
            requested_versions = f"version {spec.version.value}" if spec.HasField("version") else "any versions"
            raise NotFoundError(f"Could not find {requested_versions} of model {truncate_name(spec.name)}")
        return response

    def get_metadata(self, spec: ModelSpec) -> tuple[ModelSpec, SignatureDefMap]:
        """Return `spec` resolved to a version number, and that version's signatures."""
        version = self.resolve_version(spec)
        signatures = SignatureDefMap(signature_def=version.model.meta_graph.signature_def)
        return ModelSpec(name=version.model_name, version={"value": version.number}), signatures


class PredictCall:
    """One Predict request. It keeps the version that it resolved on arrival, even if that is replaced meanwhile."""

    def __init__(self, version: LoadedVersion, signature: str, batcher: RequestBatcher) -> None:
        if signature not in version.model.signatures:
            raise SignatureNotFoundError.from_signature(truncate_name(signature))
        self.version = version
        self.signature = signature
        self.input_names = set(version.model.signatures[signature].inputs)
        self._batcher = batcher

    def validate_input_names(self, names: Collection[str]) -> None:
        if self.input_names == set(names):
            return
        missing_names = self.input_names.difference(names)
        if missing_names:
            mismatch = f"{min(missing_names)} is missing"
        else:
            mismatch = f"received {truncate_name(min(set(names) - self.input_names))} as well"
        raise InputError(f"The inputs of {self.signature} must be {', '.join(sorted(self.input_names))}; {mismatch}")

    def validate_input_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Call this before allocating any array, because a proto of a few bytes can declare any shape."""
        for name, shape in shapes.items():
            dimension_names = ["batch_size", "length"] if INPUT_SPECS[name].is_list else ["batch_size"]
            if len(shape) != len(dimension_names) or min(shape) < 0:
                raise InputError(
                    f"The input {name} must have the shape [{', '.join(dimension_names)}]; "
                    f"received {truncate_name(str(list(shape[:_MAX_QUOTED_CHARS])))}"
                )
        batch_sizes = {name: shape[0] for name, shape in shapes.items()}
        if len(set(batch_sizes.values())) > 1:
            raise InputError(f"All inputs must have the same batch size; received {batch_sizes}")
        history_lengths = {name: shape[1] for name, shape in shapes.items() if name in HISTORY_COLUMNS}
        if len(set(history_lengths.values())) > 1:
            raise InputError(
                f"`items`, `behaviors` and `timestamps` must have the same length; received {history_lengths}"
            )
        batch_size = max(batch_sizes.values())
        if not 1 <= batch_size <= MAX_INSTANCES:
            raise InputError(f"A request must have 1 to {MAX_INSTANCES} instances; received {batch_size}")
        value_count = sum(map(math.prod, shapes.values()))
        if value_count > MAX_REQUEST_VALUES:
            raise InputError(f"A request can have at most {MAX_REQUEST_VALUES} values; received {value_count}")

    def run(self, inputs: Arrays, is_large: bool) -> Arrays:
        """Return the signature's outputs. Strings are `bytes` in both directions.

        `is_large` says that this thread belongs to the pool for large requests. On any other thread, a request that
        needs several chunks raises `LargeRequestError`.
        """
        instance_costs = request_cost.estimate_instance_costs(inputs)
        chunks = list(request_cost.split_into_chunks(instance_costs))
        if len(chunks) > 1 and not is_large:
            raise LargeRequestError
        # Without `k`, outputs are as wide as the batch's longest list input, so batching would change their shape.
        is_batchable = "k" in inputs or not any(INPUT_SPECS[name].is_list for name in inputs)
        if is_batchable and not is_large:
            batch_key = _BatchKey(self.version.model, self.signature, int(inputs["k"].max()) if "k" in inputs else 0)
            return self._batcher.submit(batch_key, inputs, max(instance_costs), len(instance_costs)).result()
        chunk_outputs = [
            _call_signature(self.version.model, self.signature, request_cost.slice_batch(inputs, chunk))
            for chunk in chunks
        ]
        return request_cost.concat_batches(chunk_outputs)


class _BatchKey(NamedTuple):
    """What requests must have in common to share a batch."""

    model: LoadedModel
    signature: str
    max_k: int


def _describe_model_spec(spec: ModelSpec) -> str:
    model_name = truncate_name(spec.name)
    if spec.HasField("version"):
        return f"Specific({model_name}, {spec.version.value})"
    if spec.version_label:
        return f"Label({model_name}, {spec.version_label})"
    return f"Latest({model_name})"


def _run_batched_requests(batch_key: _BatchKey, requests: list[Arrays]) -> list[Arrays]:
    """Run the inputs of several requests in one call, and return the outputs of each."""
    outputs = _call_signature(batch_key.model, batch_key.signature, request_cost.concat_batches(requests))
    instance_counts = [len(next(iter(inputs.values()))) for inputs in requests]
    offsets = accumulate(instance_counts, initial=0)
    return [request_cost.slice_batch(outputs, slice(start, end)) for start, end in pairwise(offsets)]


def _call_signature(model: LoadedModel, signature: str, inputs: Arrays) -> Arrays:
    try:
        return model.call(signature, inputs)
    except tf.errors.InvalidArgumentError as error:
        raise InputError(get_error_message(error)) from error
