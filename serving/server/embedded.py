"""The entry point of the embedded server."""

import asyncio
import logging
import signal
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.serving.server import grpc, rest
from facetrec.serving.server.admission import RequestExecutor
from facetrec.serving.server.limits import LARGE_REQUEST_THREAD_COUNT, SMALL_REQUEST_THREAD_COUNT
from facetrec.serving.server.service import ModelService
from facetrec.serving.server.versions import VersionManager
from facetrec.store.layout import RootLayout

logger = logging.getLogger(__name__)

_SHUTDOWN_GRACE_SECONDS = 10  # for the requests in flight


async def serve(
    config: Config,
    host: str,
    rest_port: int,
    grpc_port: int,
    poll_interval_seconds: float,
    priority_model: str | None = None,
) -> None:
    """Serve the config's models over REST and gRPC, and poll for new versions, until SIGINT or SIGTERM.

    A port of 0 selects a free port, which is logged. The ports open once every model has loaded or, with
    `priority_model`, once that model has. The others then load in the background.
    """
    version_managers = {name: VersionManager(RootLayout(config.root), name) for name in config.models}
    _load_initial_versions(version_managers, priority_model)
    if not any(manager.live_version for manager in version_managers.values()):
        raise InputError(f"No model under {config.root} can be loaded.")

    stop_requested = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
    service = ModelService(version_managers)
    executor = RequestExecutor(
        ThreadPoolExecutor(SMALL_REQUEST_THREAD_COUNT), ThreadPoolExecutor(LARGE_REQUEST_THREAD_COUNT)
    )
    rest_application = rest.create_application(service, executor)
    rest_runner = web.AppRunner(rest_application, access_log=None, shutdown_timeout=_SHUTDOWN_GRACE_SECONDS)
    grpc_server = grpc.create_server(service, executor)
    url_host = f"[{host}]" if ":" in host else host  # an IPv6 address needs brackets

    await rest_runner.setup()
    try:
        try:
            await web.TCPSite(rest_runner, host, rest_port).start()
            bound_grpc_port = grpc_server.add_insecure_port(f"{url_host}:{grpc_port}")
        except (OSError, RuntimeError) as error:
            raise InputError(f"Can't listen on {host}, ports {rest_port} and {grpc_port}: {error}") from error
        await grpc_server.start()
        bound_rest_port = rest_runner.addresses[0][1]
        logger.info("Listening on http://%s:%d and grpc://%s:%d", url_host, bound_rest_port, url_host, bound_grpc_port)

        # One task for each model, so that a long load doesn't delay another model's new version.
        poll_tasks = [
            asyncio.create_task(_poll_versions(manager, poll_interval_seconds)) for manager in version_managers.values()
        ]
        await stop_requested.wait()
        for poll_task in poll_tasks:
            poll_task.cancel()
    finally:
        await asyncio.gather(rest_runner.cleanup(), grpc_server.stop(_SHUTDOWN_GRACE_SECONDS))


def _load_initial_versions(version_managers: Mapping[str, VersionManager], priority_model: str | None) -> None:
    """Load `priority_model` alone. If it is None or has no valid version, load every model."""
    if priority_model:
        version_managers[priority_model].refresh()
        if version_managers[priority_model].live_version:
            return
    for manager in version_managers.values():
        manager.refresh()


async def _poll_versions(manager: VersionManager, interval_seconds: float) -> None:
    while True:
        await asyncio.to_thread(manager.refresh)
        await asyncio.sleep(interval_seconds)
