"""ASGI middleware for latency metrics, access control, rate limits and the body size limit."""

import ipaddress
import secrets
import time
from contextlib import suppress
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Gauge, Histogram
from starlette.datastructures import URL, Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from facetrec.serving.shop.api.responses import make_error_response

API_KEY_VARIABLE = "FACETREC_API_KEY"
MAX_BODY_BYTES = 1 << 20
MAX_CONCURRENT_REQUESTS = 512
STATIC_PATH = "/static"
# These expose no user or item data, so a GET needs no API key and is not rate-limited.
_PUBLIC_PATHS = ("/", "/health", "/metrics", "/docs", "/openapi.json")


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost"."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class LatencyMiddleware:
    """Records the duration of every HTTP request, by route name and status code."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._histogram = Histogram(
            "facetrec_request_seconds", "Request latency", ["route", "status"], registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time = time.monotonic()
        status_code = 500  # if the app raises before it responds

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        finally:
            route_name = getattr(scope.get("route"), "name", "")
            self._histogram.labels(route_name, status_code).observe(time.monotonic() - start_time)


class AccessMiddleware:
    """Authorizes requests, and limits their rate and concurrency.

    With an `api_key`, a request must carry it as a bearer token. Without one, it must be a same-origin request to
    loopback. The rate limit is a token bucket that holds one second's requests.
    """

    def __init__(self, app: ASGIApp, api_key: str, max_requests_per_second: int, registry: CollectorRegistry) -> None:
        self._app = app
        self._api_key = api_key.encode()
        self._max_rate = max_requests_per_second
        self._token_count = float(max_requests_per_second)
        self._refill_time = time.monotonic()
        self._active_request_count = 0
        gauge = Gauge("facetrec_requests_waiting", "Requests in progress", registry=registry)
        gauge.set_function(lambda: self._active_request_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_public(scope):
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        error_response = self._check_api_key(headers) if self._api_key else _check_same_origin(headers)
        error_response = error_response or self._acquire_token()
        if error_response:
            await error_response(scope, receive, send)
        else:
            await self._run_request(scope, receive, send)

    def _check_api_key(self, headers: Headers) -> Response | None:
        """Return a 401 response unless the request has the API key."""
        match headers.get("authorization", "").encode("latin-1").split(maxsplit=1):
            case [scheme, token] if scheme.lower() == b"bearer" and secrets.compare_digest(token, self._api_key):
                return None
        message = "Send the API key as `Authorization: Bearer KEY`."
        return make_error_response(401, message, {"WWW-Authenticate": "Bearer"})

    def _acquire_token(self) -> Response | None:
        """Consume one token, or return a 429 response if the request exceeds the rate or the concurrency limit."""
        now = time.monotonic()
        self._token_count = min(self._token_count + (now - self._refill_time) * self._max_rate, self._max_rate)
        self._refill_time = now
        if self._token_count < 1:
            message = f"The rate limit, `shop.max_rate`, is {self._max_rate:,} requests a second."
        elif self._active_request_count >= MAX_CONCURRENT_REQUESTS:
            message = f"The limit is {MAX_CONCURRENT_REQUESTS} concurrent requests."
        else:
            self._token_count -= 1
            return None
        return make_error_response(429, message, {"Retry-After": "1"})

    async def _run_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the app. The request is not active while it awaits its body, so stalled uploads can't block others."""

        async def receive_while_inactive() -> Message:
            self._active_request_count -= 1
            try:
                return await receive()
            finally:
                self._active_request_count += 1

        self._active_request_count += 1
        try:
            await self._app(scope, receive_while_inactive, send)
        finally:
            self._active_request_count -= 1


class BodyLimitMiddleware:
    """Starlette's body size limit, with its plain-text 413 response replaced by the API's JSON error."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = RequestBodyLimitMiddleware(app, max_body_size=MAX_BODY_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_replaced = False

        async def send_or_replace(message: Message) -> None:
            nonlocal is_replaced
            if message.get("status") == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                is_replaced = True
                response = make_error_response(413, f"The request body must be at most {MAX_BODY_BYTES:,} bytes.")
                await response(scope, receive, send)
            elif not is_replaced:
                await send(message)

        await self._app(scope, receive, send_or_replace)


def _is_public(scope: Scope) -> bool:
    path = scope["path"]
    return scope["method"] == "GET" and (path in _PUBLIC_PATHS or path.startswith(f"{STATIC_PATH}/"))


def _check_same_origin(headers: Headers) -> Response | None:
    """Return a 403 response unless `Host` is loopback and `Origin`, if present, is that host.

    Listening on loopback is not enough, because any site that is open in a local browser can send requests there.
    """
    host_url = f"http://{headers.get('host', 'localhost')}"
    with suppress(ValueError):
        if is_loopback(URL(host_url).hostname or "") and headers.get("origin", host_url) == host_url:
            return None
    return make_error_response(403, f"Without {API_KEY_VARIABLE}, only same-origin requests to loopback are accepted.")
