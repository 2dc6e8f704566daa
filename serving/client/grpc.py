"""The gRPC transport of `Client`, and the conversion of arrays to TF Serving's protos."""

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from facetrec.schema.arrays import Arrays
from facetrec.schema.padding import decode_strings
from facetrec.serving.client.errors import parse_server_error

_VALUE_FIELD_BY_DTYPE = {
    "object": "string_val",
    "int32": "int_val",
    "int64": "int64_val",
    "float32": "float_val",
    "bool": "bool_val",
}
_INPUT_ERROR_CODES = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION,  # TF Serving's code for an unknown signature
)


def fill_tensor_proto(tensor: TensorProto, values: np.ndarray) -> None:
    """Write the dtype, shape and elements of `values` into the empty proto `tensor`.

    The elements go into the typed fields, as in TF Serving's responses. `tf.make_tensor_proto` would put numbers
    into `tensor_content` instead.
    """
    tensor.dtype = tf.as_dtype(values.dtype).as_datatype_enum
    for size in values.shape:
        tensor.tensor_shape.dim.add(size=size)
    elements = values.ravel().tolist()
    if values.dtype == object:
        elements = [element.encode() if isinstance(element, str) else element for element in elements]
    getattr(tensor, _VALUE_FIELD_BY_DTYPE[values.dtype.name]).extend(elements)


class GrpcTransport:
    """Calls TF Serving's gRPC Predict API over one channel."""

    def __init__(
        self, url: str, model_name: str, version: int | None, label: str | None, timeout_seconds: float
    ) -> None:
        scheme, _, address = url.rstrip("/").partition("://")
        options = [("grpc.max_receive_message_length", -1)]
        if scheme == "grpcs":
            self._channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(), options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._stub = PredictionServiceStub(self._channel)
        self._model_spec = ModelSpec(
            name=model_name, version=None if version is None else {"value": version}, version_label=label
        )
        self._timeout_seconds = timeout_seconds

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        request = PredictRequest(model_spec=self._model_spec)
        request.model_spec.signature_name = signature
        for name, values in inputs.items():
            fill_tensor_proto(request.inputs[name], values)
        try:
            response = self._stub.Predict(request, timeout=self._timeout_seconds)
        except grpc.RpcError as error:
            raise _convert_rpc_error(error) from error
        return {name: decode_strings(tf.make_ndarray(tensor)) for name, tensor in response.outputs.items()}

    def close(self) -> None:
        self._channel.close()


def _convert_rpc_error(error: grpc.RpcError) -> Exception:
    """Return the exception that `Client` documents for a failed call."""
    if error.code() in _INPUT_ERROR_CODES:
        return parse_server_error(error.details() or "")
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return TimeoutError(error.details())
    return ConnectionError(error.details())
