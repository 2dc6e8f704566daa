"""The shop API's web server, and the supervision of the embedded model server that runs beside it."""

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.serving.shop import processes
from facetrec.serving.shop.api.middleware import API_KEY_VARIABLE, is_loopback
from facetrec.serving.shop.api.routes import create_app
from facetrec.serving.shop.api.startup import StartupServer
from facetrec.serving.shop.service import ShopService

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
MIN_API_KEY_LENGTH = 16
SHUTDOWN_TIMEOUT_SECONDS = 10  # for the requests in progress
_STARTUP_POLL_INTERVAL_SECONDS = 0.1
_LIVENESS_POLL_INTERVAL_SECONDS = 1
_TERMINATION_TIMEOUT_SECONDS = 10


def read_api_key(host: str) -> str:
    """Return the API key from the environment. It may be "" only if `host` is loopback."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not api_key and not is_loopback(host):
        raise InputError(
            f"To listen on {host!r}, which is not loopback, the shop API needs a key in {API_KEY_VARIABLE}."
        )
    if api_key and len(api_key) < MIN_API_KEY_LENGTH:
        raise InputError(
            f"{API_KEY_VARIABLE} must have at least {MIN_API_KEY_LENGTH} characters; it has {len(api_key)}."
        )
    return api_key


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. Port 0 selects a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"Can't listen on {host}, port {port}: {error}") from error
    # asyncio sets TCP_NODELAY only on sockets that it creates. Without it, each response is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_web_server(
    service: ShopService, api_key: str, startup_server: StartupServer | None = None
) -> uvicorn.Server:
    """Return the server for the API's routes, not yet started. Once it is ready, it stops `startup_server`."""
    app = create_app(service, api_key)
    server_config = uvicorn.Config(
        startup_server.stop_after_startup(app) if startup_server else app,
        log_config=None,
        access_log=False,  # an access log would keep user ids where an erasure can't remove them
        lifespan="on",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(server_config)


def serve_shop(
    config: Config,
    listener: socket.socket,
    api_key: str,
    model_url: str,
    poll_interval_seconds: float,
    wait_for_model_server: Callable[[], None],
    config_file: Path | None = None,
) -> None:
    """Load the histories, wait for the model server, and serve the API on `listener` until SIGINT or SIGTERM.

    Until the API is ready, every request gets a 503 response.
    """
    if not model_url.startswith(("http://", "https://")):
        raise InputError(f"--model-url must start with http:// or https://; received {model_url!r}.")
    with StartupServer(listener) as startup_server:
        service = ShopService(config, model_url, poll_interval_seconds, config_file)
        service.load_histories()
        wait_for_model_server()
        host, port = listener.getsockname()[:2]
        logger.info("The shop is at http://%s:%d", f"[{host}]" if ":" in host else host, port)
        with suppress(KeyboardInterrupt):
            asyncio.run(create_web_server(service, api_key, startup_server).serve([listener]))


class ModelServerProcess:
    """Runs `run_server(rest_port)` in a child process, and restarts it if it exits. Port 0 selects a free port."""

    def __init__(self, run_server: Callable[[int], None], rest_port: int) -> None:
        # This fails if the port is in use. Otherwise the API would call whichever program is listening there.
        with create_listener(LOOPBACK, rest_port) as listener:
            self._port = listener.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{self._port}"
        self._run_server = run_server
        self._stop_event = threading.Event()

    @contextmanager
    def start(self) -> Iterator[None]:
        """Start the process, and terminate it when the context exits."""
        self._process = processes.start_process(self._run_server, self._port)
        try:
            yield
        finally:
            self._stop_event.set()
            self._process.terminate()
            self._process.join(_TERMINATION_TIMEOUT_SECONDS)
            self._process.kill()  # a load that is in progress can't be cancelled
            self._process.join()

    def wait_until_ready(self) -> None:
        """Wait until the server accepts connections, and from then on restart it whenever it exits."""
        while self._process.is_alive():
            with suppress(OSError), socket.create_connection((LOOPBACK, self._port)):
                threading.Thread(target=self._restart_on_exit, daemon=True).start()
                return
            time.sleep(_STARTUP_POLL_INTERVAL_SECONDS)
        raise InputError(
            f"The model server exited with status {self._process.exitcode}, so the shop API has not started."
        )

    def _restart_on_exit(self) -> None:
        while not self._stop_event.wait(_LIVENESS_POLL_INTERVAL_SECONDS):
            if not self._process.is_alive():
                logger.warning("The model server exited with status %s; restarting it.", self._process.exitcode)
                self._process = processes.start_process(self._run_server, self._port)
