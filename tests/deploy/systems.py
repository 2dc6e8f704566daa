"""Installs and starts the real systems that `make test-deploy` runs against."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.servers import wait_until

REPOSITORY_DIRECTORY = Path(__file__).parents[2]
TOOLS_DIRECTORY = Path(os.environ.get("FACETREC_TEST_TOOLS") or REPOSITORY_DIRECTORY / "build" / "tools")
SHUTDOWN_TIMEOUT_SECONDS = 30


def install_conda_packages(*packages):
    """Install conda-forge `packages` into one environment, unless it exists, and return its `bin` directory."""
    prefix = TOOLS_DIRECTORY / packages[0]
    marker_file = prefix / ".ready"
    if not marker_file.exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
        marker_file.touch()
    return prefix / "bin"


@contextmanager
def run_daemon(command, log_file, is_ready=lambda: True, **popen_options):
    """Start `command`, and yield its process once `is_ready()` is true. On exit, stop its whole process group."""
    with open(log_file, "wb") as stream:
        process = subprocess.Popen(
            list(map(str, command)), stdout=stream, stderr=stream, start_new_session=True, **popen_options
        )
    try:
        wait_until(lambda: process.poll() is not None or is_ready())
        assert process.poll() is None, Path(log_file).read_text(errors="replace")[-3000:]
        yield process
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
