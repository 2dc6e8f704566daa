"""How the latest run ended, for monitoring. Unlike a RunResult, it also covers runs that fail or train nothing."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from facetrec.store.io.atomic import write_atomically
from facetrec.store.io.stored_model import StoredModel
from facetrec.store.layout import RootLayout
from facetrec.store.results import RunResult

RunStatus = Literal["pushed", "unchanged", "refused", "failed"]


class LastRun(StoredModel):
    """The content of `ROOT/last-run.json`."""

    format: Literal[1] = 1
    finished: datetime
    statuses: dict[str, RunStatus]  # by model


def record_run(layout: RootLayout, statuses: Mapping[str, RunStatus]) -> None:
    """Store each model's status, for a run that ends now. The caller holds the root's lock."""
    last_run = LastRun(finished=datetime.now(UTC), statuses=dict(statuses))
    with write_atomically(layout.last_run_file) as staged_file:
        staged_file.write_text(last_run.model_dump_json())


def read_last_run(layout: RootLayout, model: str) -> LastRun | None:
    """Return the latest run of `model`, or None if there is none.

    Only `facetrec run` calls `record_run`. With any other runner, the Pusher's RunResult is the latest record.
    """
    runs = []
    with suppress(FileNotFoundError):
        runs.append(LastRun.read(layout.last_run_file))
    with suppress(FileNotFoundError):
        result = RunResult.load(layout, model)
        runs.append(LastRun(finished=result.finished, statuses={model: result.status}))
    return max((run for run in runs if model in run.statuses), key=lambda run: run.finished, default=None)
