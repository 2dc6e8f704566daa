import gc
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from facetrec.store.layout import RootLayout
from tests.support.environment import get_clean_environment

# Each test process has at most one core, and its idle threads would spin on the other process's core.
for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
gc.set_threshold(100_000)  # as the command line does

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# The slowest files start first. One process trains the demo shop while the other runs files that don't need it.
SLOWEST_FILES = [
    "test_refresh",
    "test_days",
    "test_runners",
    "test_format_1",
    "test_format_2",
    "test_faults",
    "test_experiments",
    "test_docs",
    "test_library_docs",
    "test_optional",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run each file's tests in one process, and all files that share the model server in one process too."""
    server_files = {item.path for item in items if "shop_server" in item.fixturenames}
    for item in items:
        group_name = "served" if item.path in server_files else item.nodeid.split("::")[0]
        item.add_marker(pytest.mark.xdist_group(group_name))
    priorities = {file_stem: index for index, file_stem in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: priorities.get(item.path.stem, len(SLOWEST_FILES)))


@pytest.fixture(scope="session")
def shared():
    """The directory of public data sets beside the repository."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("the public data in ../shared is absent")
    return directory


@pytest.fixture(scope="session")
def cli():
    """A function that runs `facetrec ARGUMENTS...` in a clean environment, and returns the completed process."""

    def run_command(*arguments, **options):
        command = [sys.executable, "-m", "facetrec", *map(str, arguments)]
        options.setdefault("env", get_clean_environment())
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run_command


@dataclass
class Shop:
    directory: Path  # holds events.csv, reviews.csv and items.csv; tests must not modify them or the root
    config_file: Path
    layout: RootLayout
    output: str  # printed by `facetrec demo`

    def get_artifact(self, step_output):
        """Return the directory of the newest artifact of a step's output, such as `maint_Trainer/model`."""
        artifact_directories = (self.layout.artifacts_directory / step_output).iterdir()
        return str(max(artifact_directories, key=lambda path: int(path.name)))

    def get_candidate(self, model_name):
        """Return the SavedModel that the Trainer exported, before the refit."""
        return Path(self.get_artifact(f"{model_name}_Trainer/model"), "Format-Serving")


@pytest.fixture(scope="session")
def shop(cli, tmp_path_factory):
    """The generated shop after `facetrec demo`, which pushed both models.

    FACETREC_TEST_SHOP names a directory that keeps it between pytest runs, which saves time during development.
    """
    temp_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        temp_directory = temp_directory.parent  # shared by the workers
    directory = Path(os.environ.get("FACETREC_TEST_SHOP") or temp_directory / "shop")
    output_file = directory.with_suffix(".txt")
    with FileLock(directory.with_suffix(".lock")):
        if not output_file.exists():
            process = cli("demo", directory)
            assert process.returncode == 0, process.stdout + process.stderr
            output_file.write_text(process.stderr + process.stdout)
    return Shop(directory, directory / "facetrec.yaml", RootLayout(str(directory / "runs")), output_file.read_text())
