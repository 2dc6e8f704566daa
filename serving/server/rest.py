"""TF Serving's REST API, on aiohttp."""

import logging
import re
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import orjson
from aiohttp import web
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from tensorflow_serving.apis.model_pb2 import ModelSpec

from facetrec.errors import InputError
from facetrec.serving.server import rest_json
from facetrec.serving.server.admission import RequestExecutor, UploadLimiter, wait_for_transfer
from facetrec.serving.server.errors import (
    LargeRequestError,
    NotFoundError,
    OverloadedError,
    TransferTimeoutError,
    VersionLoadingError,
)
from facetrec.serving.server.limits import MAX_BODY_BYTES, MAX_SMALL_BODY_BYTES
from facetrec.serving.server.service import ModelService

logger = logging.getLogger(__name__)

_ROUTE_PATTERN = re.compile(
    r"/v1/models/(?P<model_name>[^/:]+)"
    r"(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(?P<suffix>:predict|/metadata|)"
)
_MIN_BODY_CHUNK_BYTES = 4096


def create_application(service: ModelService, executor: RequestExecutor) -> web.Application:
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", _RequestHandler(service, executor).handle)
    return application


class _RequestHandler:
    """Reads a request on the event loop, under admission control, and processes it on a thread.

    aiohttp's `client_max_size` can't replace the limit on the body: it only applies to `Request.read`, whereas a large
    body must pause after its first `MAX_SMALL_BODY_BYTES` until it has an upload slot.
    """

    def __init__(self, service: ModelService, executor: RequestExecutor) -> None:
        self._service = service
        self._executor = executor
        self._upload_limiter = UploadLimiter()

    async def handle(self, request: web.Request) -> web.Response:
        try:
            return await self._read_and_process(request)
        except (web.RequestPayloadError, ConnectionError):
            return _create_error_response(HTTPStatus.BAD_REQUEST, "The body can't be decoded")
        except OverloadedError as error:
            return _create_error_response(HTTPStatus.TOO_MANY_REQUESTS, str(error))
        except TransferTimeoutError as error:
            return _create_error_response(HTTPStatus.REQUEST_TIMEOUT, str(error))

    async def _read_and_process(self, request: web.Request) -> web.Response:
        # The limits also apply to the decoded bytes below, because a body may be compressed or have no Content-Length.
        if (request.content_length or 0) > MAX_BODY_BYTES:
            return _create_too_large_response()
        # A list of chunks, because several buffers that grow concurrently would fragment the heap.
        body_chunks: list[bytes] = []

        def process(is_large: bool) -> web.Response:
            return _process_request(self._service, request.method, request.path, b"".join(body_chunks), is_large)

        def read_large_chunk() -> Awaitable[bytes]:
            return self._upload_limiter.read_with_stall_timeout(request.content.readany())

        is_complete = await wait_for_transfer(_read_body(body_chunks, MAX_SMALL_BODY_BYTES, request.content.readany))
        if is_complete:
            return await self._executor.run(process, is_large=False)
        try:
            async with self._upload_limiter:
                is_complete = await wait_for_transfer(_read_body(body_chunks, MAX_BODY_BYTES, read_large_chunk))
                if not is_complete:
                    return _create_too_large_response()
                response = await self._executor.run(process, is_large=True)
                # Sent while the slot is held, so that responses which no client reads don't accumulate.
                await _send_response(request, response)
                return response
        finally:
            body_chunks.clear()  # a traceback could otherwise keep the body alive until garbage collection


async def _read_body(body_chunks: list[bytes], max_bytes: int, read_chunk: Callable[[], Awaitable[bytes]]) -> bool:
    """Append to `body_chunks` until the body is complete or exceeds `max_bytes`. Return whether it is complete."""
    byte_count = sum(map(len, body_chunks))
    while byte_count <= max_bytes:
        chunk = await read_chunk()
        if not chunk:
            return True
        byte_count += len(chunk)
        # Small chunks are merged, so that a client that sends single bytes doesn't cost one object per byte.
        if body_chunks and len(body_chunks[-1]) < _MIN_BODY_CHUNK_BYTES:
            body_chunks[-1] += chunk
        else:
            body_chunks.append(chunk)
    return False


async def _send_response(request: web.Request, response: web.Response) -> None:
    """Write `response`, and abort the connection if the client doesn't read it within the transfer timeout."""
    try:
        await response.prepare(request)
        await wait_for_transfer(response.write_eof())
    except (TransferTimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()


def _process_request(service: ModelService, method: str, path: str, body: bytes, is_large: bool) -> web.Response:
    """Return the response to a request, or the error response. It runs on a thread of the `RequestExecutor`."""
    try:
        return _create_json_response(HTTPStatus.OK, _dispatch_request(service, method, path, body, is_large))
    except NotFoundError as error:
        return _create_error_response(HTTPStatus.NOT_FOUND, str(error))
    except ValueError as error:
        return _create_error_response(HTTPStatus.BAD_REQUEST, str(error))
    except (LargeRequestError, VersionLoadingError):  # the executor retries these
        raise
    except Exception:
        logger.exception("A request failed.")
        return _create_error_response(HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error")


def _dispatch_request(service: ModelService, method: str, path: str, body: bytes, is_large: bool) -> dict[str, Any]:
    route = _ROUTE_PATTERN.fullmatch(path)
    if not route or method != ("POST" if route["suffix"] == ":predict" else "GET"):
        error_type = InputError if path.startswith("/v1/") else NotFoundError
        raise error_type(f"Malformed request: {method} {path}")
    version = {"value": int(route["version"])} if route["version"] else None
    spec = ModelSpec(name=route["model_name"], version=version, version_label=route["label"])

    if route["suffix"] == ":predict":
        request = rest_json.parse_request(body)
        predict_call = service.create_predict_call(spec, request["signature_name"])
        outputs = predict_call.run(rest_json.decode_inputs(request, predict_call), is_large)
        return rest_json.encode_outputs(outputs, is_columnar="inputs" in request)
    if route["suffix"] == "/metadata":
        resolved_spec, signatures = service.get_metadata(spec)
        return {
            "model_spec": _convert_to_dict(resolved_spec),
            "metadata": {"signature_def": _convert_to_dict(signatures)},
        }
    return _convert_to_dict(service.get_status(spec))


def _convert_to_dict(message: Message) -> dict[str, Any]:
    # The second argument includes fields that have their default value. It is positional because protobuf 5 renamed it.
    return MessageToDict(message, True, preserving_proto_field_name=True)


def _create_too_large_response() -> web.Response:
    message = f"A request can have at most {MAX_BODY_BYTES} bytes"
    return _create_error_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def _create_error_response(status: HTTPStatus, message: str) -> web.Response:
    return _create_json_response(status, {"error": message})


def _create_json_response(status: HTTPStatus, content: object) -> web.Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(status=status, body=body, content_type="application/json")
