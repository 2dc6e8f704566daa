"""Running `facetrec serve` in a subprocess, and polling for conditions."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from typing import NamedTuple

import urllib3

from tests.support.environment import get_clean_environment


class RunningServer(NamedTuple):
    rest: str  # http://host:port
    grpc: str  # grpc://host:port
    process: subprocess.Popen

    def send_request(self, path, body=None):
        """GET `/v1/models/{path}`, or POST `body` (bytes or a JSON value). Return the status and the parsed JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        method = "GET" if body is None else "POST"
        response = urllib3.request(method, f"{self.rest}/v1/models/{path}", body=data, retries=False, timeout=30)
        return response.status, response.json()

    def get_version_statuses(self, model="maint"):
        """Return each version's status by version number. The result is empty while the server is unreachable."""
        try:
            _, response = self.send_request(model)
        except urllib3.exceptions.HTTPError:
            return {}
        return {int(status["version"]): status for status in response.get("model_version_status", [])}

    def is_serving(self, version=None, model="maint"):
        """Return whether `version`, or by default any version, is available."""
        statuses = self.get_version_statuses(model)
        available_versions = [number for number, status in statuses.items() if status["state"] == "AVAILABLE"]
        return bool(available_versions) if version is None else version in available_versions


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=180):
    """Poll `condition()` until it is true, and fail the test on timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(0.05)


@contextmanager
def run_model_server(config_file, *options, model_names=("maint",)):
    """Run `facetrec serve` on free ports in a clean environment, and yield it once it serves all `model_names`."""
    rest_port = find_free_port()
    grpc_port = find_free_port()
    arguments = ["serve", config_file, f"--rest-port={rest_port}", f"--grpc-port={grpc_port}", *options]
    with subprocess.Popen([sys.executable, "-m", "facetrec", *arguments], env=get_clean_environment()) as process:
        server = RunningServer(f"http://127.0.0.1:{rest_port}", f"grpc://127.0.0.1:{grpc_port}", process)
        try:
            wait_until(lambda: process.poll() is not None or all(server.is_serving(model=name) for name in model_names))
            assert process.poll() is None, f"The server exited with code {process.returncode}."
            yield server
        finally:
            process.terminate()
