"""Responds with 503 on the API's port while the histories and the model load."""

import asyncio
import socket
import threading
from http import HTTPStatus
from typing import Self

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from facetrec.serving.shop.api.responses import make_error_response

_SHUTDOWN_TIMEOUT_SECONDS = 1


class StartupServer:
    """A context in which a thread responds to every request on `listener` with 503. `listener` stays open."""

    def __init__(self, listener: socket.socket) -> None:
        response = make_error_response(
            HTTPStatus.SERVICE_UNAVAILABLE,
            "The shop API is loading its histories and its model.",
            {"Retry-After": "1", "Connection": "close"},
        )
        server_config = uvicorn.Config(
            response,
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._listener = listener
        self._server = uvicorn.Server(server_config)
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Stop accepting connections. Calling this again has no effect."""
        self._server.should_exit = True
        self._thread.join()

    def stop_after_startup(self, app: ASGIApp) -> ASGIApp:
        """Return `app`, wrapped to stop this server once its lifespan has started and before it gets a request."""

        async def wrapped_app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "lifespan":
                await app(scope, receive, send)
                return

            async def stop_and_send(message: Message) -> None:
                await asyncio.to_thread(self.stop)
                await send(message)

            await app(scope, receive, stop_and_send)

        return wrapped_app

    def _serve(self) -> None:
        with self._listener.dup() as own_listener:  # uvicorn closes its sockets at shutdown
            asyncio.run(self._server.serve([own_listener]))
