"""A closed-loop load generator with 16 clients, and a server on loopback for it."""

import asyncio
import itertools
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
import orjson
import urllib3

from benchmarks.speed.timing import CURRENT_PYTHON, get_facetrec_script

CLIENT_COUNT = 16
WARMUP_SECONDS = 2
POLL_INTERVAL_SECONDS = 0.1


class HttpRequest(NamedTuple):
    url: str
    body: bytes | None = None  # a POST with it, and a GET without


class ServerUrls(NamedTuple):
    rest: str
    grpc: str
    shop: str


@contextmanager
def run_server(
    config_file: Path, model_name: str = "maint", with_shop_api: bool = False, python: Path = CURRENT_PYTHON
) -> Iterator[ServerUrls]:
    """Start `facetrec serve` from the environment of `python`, and yield its URLs once it is ready."""
    rest_port, grpc_port, shop_port = _find_free_ports(3)
    urls = ServerUrls(f"http://127.0.0.1:{rest_port}", f"grpc://127.0.0.1:{grpc_port}", f"http://127.0.0.1:{shop_port}")
    options = [f"--rest-port={rest_port}", f"--grpc-port={grpc_port}"]
    readiness_urls = [f"{urls.rest}/v1/models/{model_name}"]
    if with_shop_api:
        options.append(f"--shop-port={shop_port}")
        readiness_urls.append(f"{urls.shop}/health")
    command = [str(python), str(get_facetrec_script(python)), "serve", str(config_file), *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for url in readiness_urls:
                while not _is_ready(url):
                    if process.poll() is not None:
                        raise RuntimeError(f"`facetrec serve {config_file}` exited with code {process.returncode}.")
                    time.sleep(POLL_INTERVAL_SECONDS)
            yield urls
        finally:
            process.terminate()


def measure_latencies(requests: list[HttpRequest], duration_seconds: float) -> list[float]:
    """Send `requests` in a cycle, and return the seconds of each that completed in time without the shop's fallback."""
    deadline = time.monotonic() + duration_seconds
    request_cycle = itertools.cycle(requests)
    latencies = []

    async def run_client(session: aiohttp.ClientSession) -> None:
        while time.monotonic() < deadline:
            start_time = time.monotonic()
            url, body = next(request_cycle)
            async with session.request("POST" if body else "GET", url, data=body) as response:
                response_body = orjson.loads(await response.read())
            end_time = time.monotonic()
            if end_time < deadline and not response_body.get("fallback"):
                latencies.append(end_time - start_time)

    async def run_clients() -> None:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await asyncio.gather(*(run_client(session) for _ in range(CLIENT_COUNT)))

    asyncio.run(run_clients())
    return latencies


def measure_throughput(requests: list[HttpRequest], duration_seconds: float = 10) -> float:
    """Return the requests per second after a warm-up."""
    measure_latencies(requests, WARMUP_SECONDS)
    return len(measure_latencies(requests, duration_seconds)) / duration_seconds


def _is_ready(url: str) -> bool:
    try:
        return urllib3.request("GET", url, retries=False).status == 200
    except urllib3.exceptions.HTTPError:
        return False


def _find_free_ports(port_count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(port_count)]
        return [listener.getsockname()[1] for listener in listeners]
