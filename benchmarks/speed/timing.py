"""Times functions and subprocesses, in this environment and in the peers' environments."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

SCRIPTS_DIRECTORY = Path(__file__).parent
CURRENT_PYTHON = Path(sys.executable)
# `make bench` creates these environments. Stock TFX runs in the first release's.
TORCH_PYTHON = SCRIPTS_DIRECTORY.parents[1] / ".venv-peers/bin/python"
FIRST_RELEASE_PYTHON = SCRIPTS_DIRECTORY.parents[1] / ".venv-first/bin/python"


class ProcessResult(NamedTuple):
    output: str  # standard output and standard error
    seconds: float
    peak_gib: float

    def parse_json(self) -> dict[str, Any]:
        """Return the last line of the output that is a JSON object."""
        return json.loads(re.findall(r"^\{.*", self.output, re.MULTILINE)[-1])

    def parse_step_seconds(self) -> dict[str, float]:
        """Return the duration of each pipeline step, from the progress lines of the output."""
        matches = re.findall(r"^  (\w[\w ]*?) +([\d.]+) s", self.output, re.MULTILINE)
        return {step_name: float(seconds) for step_name, seconds in matches}

    def to_record(self) -> dict[str, Any]:
        """Return the entry of `runs` in the JSON report."""
        return {"seconds": self.seconds, "GiB": self.peak_gib, "steps": self.parse_step_seconds()}


def run_python(*arguments: object, python: Path = CURRENT_PYTHON) -> ProcessResult:
    """Run `PYTHON ARGUMENTS...`. Raises RuntimeError with the end of its output if it fails."""
    # A peer must not inherit the TensorFlow variables that `import facetrec` sets.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = list(map(str, (python, *arguments)))
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
    if wait_status:
        raise RuntimeError(f"{' '.join(command)} failed:\n{output[-5000:]}")
    return ProcessResult(output, time.perf_counter() - start_time, resource_usage.ru_maxrss / 2**20)


def get_facetrec_script(python: Path) -> Path:
    """Return the `facetrec` script of an environment. `-m facetrec` would import the working directory's checkout."""
    return python.with_name("facetrec")


def run_facetrec(*arguments: object, python: Path = CURRENT_PYTHON) -> ProcessResult:
    return run_python(get_facetrec_script(python), *arguments, python=python)


def run_torch_peer(job_name: str, *arguments: object) -> dict[str, Any]:
    """Run a job of torch_peers.py, and return its result."""
    return run_python(SCRIPTS_DIRECTORY / "torch_peers.py", job_name, *arguments, python=TORCH_PYTHON).parse_json()


def measure_milliseconds(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    """Return the duration of `function(*args, **kwargs)`."""
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return 1000 * (time.perf_counter() - start_time)
