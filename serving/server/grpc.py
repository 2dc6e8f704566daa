"""TF Serving's gRPC API."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from urllib.parse import quote

import grpc
import tensorflow as tf
from google.protobuf.message import DecodeError, Message
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, GetModelMetadataResponse
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, GetModelStatusResponse
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from facetrec.errors import InputError
from facetrec.schema.arrays import Arrays
from facetrec.schema.signatures import INPUT_SPECS
from facetrec.serving.client.grpc import fill_tensor_proto
from facetrec.serving.server.admission import ConcurrencyLimit, RequestExecutor, UploadLimiter, wait_for_transfer
from facetrec.serving.server.errors import NotFoundError, OverloadedError, TransferTimeoutError
from facetrec.serving.server.limits import MAX_BODY_BYTES, MAX_SMALL_BODY_BYTES, UPLOAD_SLOT_COUNT
from facetrec.serving.server.service import ModelService, PredictCall, truncate_name

# Takes the service, the serialized request and whether it runs as a large request, and returns the response.
_RpcMethod = Callable[[ModelService, bytes, bool], Message]

_SERVER_OPTIONS = {
    "grpc.max_receive_message_length": MAX_BODY_BYTES,
    "grpc.so_reuseport": 0,  # otherwise a second server could bind the same port and receive some of the calls
    # A fixed flow-control window, so that a call can't send its whole message while it waits for an upload slot.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": MAX_SMALL_BODY_BYTES,
}
# The first matching type applies: NotFoundError is also a ValueError.
_STATUS_CODE_BY_ERROR_TYPE = {
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    ValueError: grpc.StatusCode.INVALID_ARGUMENT,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    TransferTimeoutError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
# After percent-encoding. If the trailers exceed 8 KiB, a client reports a different error instead.
_MAX_ERROR_DETAILS_BYTES = 7000


def create_server(service: ModelService, executor: RequestExecutor) -> grpc.aio.Server:
    """Create a server for Predict, GetModelMetadata and GetModelStatus. Other methods return UNIMPLEMENTED."""
    handler = _RequestHandler(service, executor)

    def create_service_handler(service_name: str, methods: dict[str, _RpcMethod]) -> grpc.GenericRpcHandler:
        # On the wire, a unary call is a stream of one message. As a stream, the server chooses when to read it.
        method_handlers = {
            name: grpc.stream_unary_rpc_method_handler(partial(handler.handle, method))
            for name, method in methods.items()
        }
        return grpc.method_handlers_generic_handler(f"tensorflow.serving.{service_name}", method_handlers)

    service_handlers = [
        create_service_handler("PredictionService", {"Predict": _predict, "GetModelMetadata": _get_metadata}),
        create_service_handler("ModelService", {"GetModelStatus": _get_status}),
    ]
    return grpc.aio.server(handlers=service_handlers, options=list(_SERVER_OPTIONS.items()))


class _RequestHandler:
    """Reads a request on the event loop, under admission control, and processes it on a thread."""

    def __init__(self, service: ModelService, executor: RequestExecutor) -> None:
        self._service = service
        self._executor = executor
        # A message's size is known only once it is complete, so a small one briefly takes a slot too. The order is
        # LIFO, or a new call would wait for the stall timeout of every stalled call before it.
        self._upload_limiter = UploadLimiter(lifo=True)
        self._large_request_limit = ConcurrencyLimit(UPLOAD_SLOT_COUNT, "large requests")

    async def handle(self, method: _RpcMethod, _request_iterator: object, context: grpc.aio.ServicerContext) -> bytes:
        try:
            async with self._upload_limiter:
                body = await wait_for_transfer(self._upload_limiter.read_with_stall_timeout(context.read()))
            if body is grpc.aio.EOF:
                raise InputError("The request has no message")

            def process(is_large: bool) -> bytes:
                return method(self._service, body, is_large).SerializeToString()

            has_large_body = len(body) > MAX_SMALL_BODY_BYTES
            with self._large_request_limit.acquire() if has_large_body else nullcontext():
                return await self._executor.run(process, is_large=has_large_body)
        except tuple(_STATUS_CODE_BY_ERROR_TYPE) as error:
            context.set_code(_get_status_code(error))
            context.set_details(_truncate_details(str(error)))
            return b""  # not sent, because the status is an error


def _get_status_code(error: Exception) -> grpc.StatusCode:
    return next(code for error_type, code in _STATUS_CODE_BY_ERROR_TYPE.items() if isinstance(error, error_type))


def _truncate_details(details: str) -> str:
    while len(quote(details, safe=" ,")) > _MAX_ERROR_DETAILS_BYTES:
        details = details[: len(details) * 9 // 10] + "..."
    return details


def _predict(service: ModelService, body: bytes, is_large: bool) -> PredictResponse:
    request = PredictRequest.FromString(body)
    predict_call = service.create_predict_call(request.model_spec, request.model_spec.signature_name)
    outputs = predict_call.run(_decode_inputs(request, predict_call), is_large)

    response = PredictResponse()
    response.model_spec.name = predict_call.version.model_name
    response.model_spec.version.value = predict_call.version.number
    response.model_spec.signature_name = predict_call.signature
    for name in set(request.output_filter) or outputs:
        if name not in outputs:
            raise InputError(f"output tensor alias not found in signature: {truncate_name(name)}")
        fill_tensor_proto(response.outputs[name], outputs[name])
    return response


def _decode_inputs(request: PredictRequest, predict_call: PredictCall) -> Arrays:
    """Validate the request's tensors against the signature of `predict_call`, and convert them to arrays."""
    predict_call.validate_input_names(request.inputs)
    shapes = {name: tuple(dim.size for dim in tensor.tensor_shape.dim) for name, tensor in request.inputs.items()}
    predict_call.validate_input_shapes(shapes)
    for name, tensor in request.inputs.items():
        dtype = INPUT_SPECS[name].dtype
        if tensor.dtype != tf.as_dtype(dtype).as_datatype_enum:
            raise InputError(f"The input {name} is not of expected type: {dtype}")
        # With too few strings, `make_ndarray` would fill the shape with copies of the last one, however long it is.
        if dtype == "string" and len(tensor.string_val) != tf.TensorShape(tensor.tensor_shape).num_elements():
            raise InputError(
                f"The input {name} has {len(tensor.string_val)} values, which doesn't match its shape {shapes[name]}"
            )
    return {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}


def _get_status(service: ModelService, body: bytes, _is_large: bool) -> GetModelStatusResponse:
    return service.get_status(GetModelStatusRequest.FromString(body).model_spec)


def _get_metadata(service: ModelService, body: bytes, _is_large: bool) -> GetModelMetadataResponse:
    request = GetModelMetadataRequest.FromString(body)
    if set(request.metadata_field) != {"signature_def"}:
        raise InputError("The metadata_field of GetModelMetadataRequest must be signature_def")
    resolved_spec, signatures = service.get_metadata(request.model_spec)
    response = GetModelMetadataResponse(model_spec=resolved_spec)
    response.metadata["signature_def"].Pack(signatures)
    return response
