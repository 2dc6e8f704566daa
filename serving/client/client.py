"""A client for TF Serving and for `facetrec serve`."""

from typing import Protocol

import numpy as np

from facetrec.errors import InputError
from facetrec.schema.arrays import Arrays
from facetrec.serving.client.interface import RecommenderBase
from facetrec.serving.client.rest import RestTransport


class _Transport(Protocol):
    def call(self, signature: str, inputs: Arrays) -> Arrays: ...

    def close(self) -> None: ...


class Client(RecommenderBase):
    """Calls a model that TF Serving or `facetrec serve` serves. It is thread-safe, and never retries.

    A call raises `InputError` if the server rejects the request, `TimeoutError` if there is no response within
    `timeout`, and `ConnectionError` for any other failure.

    Args:
        url: `http(s)://host:port` for REST, or `grpc(s)://host:port` for gRPC.
        model: `maint` or `mamf`.
        version, label: Either selects a version. By default each call goes to the newest version.
        timeout: The time limit of each call, in seconds.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8501",
        model: str = "maint",
        *,
        version: int | None = None,
        label: str | None = None,
        timeout: float = 10.0,
    ) -> None:
        super().__init__(model)
        if version is not None and label is not None:
            raise InputError(f"Pass `version` or `label`, not both; received version={version!r} and label={label!r}.")
        scheme, _, _ = url.partition("://")
        self._transport: _Transport
        if scheme in ("http", "https"):
            self._transport = RestTransport(url, model, version, label, timeout)
        elif scheme in ("grpc", "grpcs"):
            # Imported here because TF Serving's protos import TensorFlow.
            from facetrec.serving.client.grpc import GrpcTransport

            self._transport = GrpcTransport(url, model, version, label, timeout)
        else:
            raise InputError(f"`url` must start with http://, https://, grpc:// or grpcs://; received {url!r}.")

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        return self._transport.call(signature, {name: _prepend_padding(values) for name, values in inputs.items()})

    def close(self) -> None:
        self._transport.close()


def _prepend_padding(values: np.ndarray) -> np.ndarray:
    """Prepend a column of padding to a list input [batch_size, length]. Other inputs are returned unchanged.

    TF Serving's batching pads a tensor with copies of its first element, so that element must be padding.
    """
    if values.ndim < 2:
        return values
    padding_value = "" if values.dtype == object else 0
    return np.concatenate([np.full((len(values), 1), padding_value, values.dtype), values], axis=1)
