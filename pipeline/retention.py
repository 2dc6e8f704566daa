"""Removes the artifacts, reports and checkpoints of earlier runs from the root."""

import uuid
from datetime import UTC, datetime, timedelta
from typing import Literal, Self

from pydantic import Field
from upath import UPath

from facetrec.buckets import is_in_bucket
from facetrec.config.config import MODEL_SECTIONS, Config
from facetrec.store.fingerprint import compute_digest
from facetrec.store.io.atomic import remove_path, write_atomically
from facetrec.store.io.stored_model import StoredModel
from facetrec.store.layout import RootLayout
from facetrec.store.registry.erasure_state import ErasureState

# A failed run can't be distinguished from one in a long step, and this is Vertex AI's limit for a step.
ABANDONED_RUN_TIMEOUT = timedelta(days=7)
_KUBEFLOW_RUNS_DIRECTORY = "kubeflow"
_RUN_TOKEN_FILE = "latest-run"


class KubeflowRun(StoredModel):
    """The record of a run whose steps are containers. Such a run holds the root's lock only while it publishes."""

    format: Literal[1] = 1
    folder: str  # the directory of its artifacts, relative to the root's artifacts directory
    erased: str  # `ErasureState.users` when it started
    seen: datetime = Field(default_factory=lambda: datetime.now(UTC))  # when a step last started or ended
    finished: bool = False

    @classmethod
    def load_all(cls, layout: RootLayout) -> list[Self]:
        """Read the root's run records, least recently active first."""
        runs = [cls.read(file) for file in (layout.root / _KUBEFLOW_RUNS_DIRECTORY).glob("*.json")]
        return sorted(runs, key=lambda run: run.seen)

    def get_file(self, layout: RootLayout) -> UPath:
        return layout.root / _KUBEFLOW_RUNS_DIRECTORY / f"{compute_digest(self.folder)}.json"

    def save(self, layout: RootLayout, is_finished: bool = False) -> None:
        """Write the record, with the current time as its latest activity."""
        updated_run = self.model_copy(update={"seen": datetime.now(UTC), "finished": is_finished})
        with write_atomically(self.get_file(layout)) as staged_file:
            staged_file.write_text(updated_run.model_dump_json())

    def is_in_progress(self) -> bool:
        return not self.finished and datetime.now(UTC) - self.seen < ABANDONED_RUN_TIMEOUT


def claim_artifacts(layout: RootLayout) -> None:
    """Before a local run on a root in a bucket, remove the artifacts unless this machine was the last to run.

    Each machine's ML Metadata numbers its outputs from 1, so it would overwrite and reuse another machine's.
    """
    if not is_in_bucket(layout.root):
        return
    bucket_token_file = layout.artifacts_directory / _RUN_TOKEN_FILE
    local_token_file = UPath(layout.local_directory / _RUN_TOKEN_FILE)
    has_run_before = all(file.exists() for file in (layout.metadata_database, bucket_token_file, local_token_file))
    if not has_run_before or bucket_token_file.read_text() != local_token_file.read_text():
        step_directories = [path for model in MODEL_SECTIONS for path in layout.artifacts_directory.glob(f"{model}_*")]
        for path in (bucket_token_file, *step_directories):
            remove_path(path)
        _remove_checkpoints(layout)
    token = uuid.uuid4().hex
    local_token_file.write_text(token)
    bucket_token_file.write_text(token)


def prune_artifacts(layout: RootLayout, config: Config) -> None:
    """Keep the newest `config.keep` reports, Kubeflow runs and outputs of each step. Publishing prunes the versions."""
    kubeflow_runs = KubeflowRun.load_all(layout)
    _prune_kubeflow_runs(layout, kubeflow_runs, config.keep)
    _prune_step_outputs(layout, kubeflow_runs, config.keep)
    for suffix in (".html", ".json"):
        _remove_oldest(list(layout.reports_directory.glob(f"*{suffix}")), config.keep)
    _remove_checkpoints(layout)


def _prune_kubeflow_runs(layout: RootLayout, runs: list[KubeflowRun], keep: int) -> None:
    erasure_hash = ErasureState.load(layout).users
    ended_runs = [run for run in runs if not run.is_in_progress()]
    for run in ended_runs[:-keep]:
        remove_path(layout.artifacts_directory / run.folder)
        remove_path(run.get_file(layout))
    for run in runs:
        if run.erased != erasure_hash:  # one of its steps may have written erased users' rows after the erasure
            remove_path(layout.artifacts_directory / run.folder)


def _prune_step_outputs(layout: RootLayout, kubeflow_runs: list[KubeflowRun], keep: int) -> None:
    """Prune the outputs of local runs, which are in `STEP/OUTPUT/EXECUTION_ID`."""
    # A Kubeflow run's directories can have numeric names too.
    kubeflow_directory_names = {run.folder.partition("/")[0] for run in kubeflow_runs}
    for step_directory in layout.artifacts_directory.glob("*"):
        if step_directory.name in kubeflow_directory_names:
            continue
        for output_directory in (*step_directory.glob("*"), *step_directory.glob(".system/*")):
            _remove_oldest([path for path in output_directory.glob("*") if path.name.isdecimal()], keep)


def _remove_checkpoints(layout: RootLayout) -> None:
    """Remove the checkpoints of interrupted runs, unless a Kubeflow run may still resume from one."""
    if not any(run.is_in_progress() for run in KubeflowRun.load_all(layout)):
        remove_path(layout.checkpoints_directory)


def _remove_oldest(paths: list[UPath], keep: int) -> None:
    """Remove all but the last `keep` of `paths`, whose names are integers or fixed-width timestamps."""
    for path in sorted(paths, key=lambda path: (len(path.name), path.name))[:-keep]:
        remove_path(path)
