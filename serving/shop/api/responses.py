"""The JSON responses of routes and middleware."""

from collections.abc import Mapping
from typing import Any

import orjson
from starlette.responses import Response


def make_json_response(content: Any, status_code: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return `content` as JSON that must not be cached.

    A cache would serve one response id twice, and would hide the effect of the user's next event.
    """
    all_headers = {"Cache-Control": "no-store", **(headers or {})}
    return Response(orjson.dumps(content), status_code, all_headers, "application/json")


def make_error_response(status_code: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return the body `{"error": message}`."""
    # The message may quote a lone surrogate from the request, which can't be encoded as UTF-8.
    encodable_message = message.encode(errors="replace").decode()
    return make_json_response({"error": encodable_message}, status_code, headers)
