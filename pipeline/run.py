"""`facetrec.run`: refreshes, trains, gates and pushes a config's models on this machine."""

import os
from contextlib import closing, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from facetrec import gpu
from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.pipeline import retention
from facetrec.pipeline.local.launcher import coordinate_workers, launch_pipeline
from facetrec.pipeline.local.output_capture import suppress_output
from facetrec.pipeline.local.parallel import WorkerProcess
from facetrec.pipeline.local.progress import ProgressHandler, show_progress
from facetrec.pipeline.preparation import resolve_config, sync_state
from facetrec.store.fingerprint import compute_fingerprint
from facetrec.store.io.lock import lock_root
from facetrec.store.last_run import record_run
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.registry.manifest import Fingerprint
from facetrec.store.results import RunResult

if TYPE_CHECKING:
    from pandas import DataFrame

    from facetrec.serving.client.recommender import Recommender


class RunResults(dict[str, RunResult]):
    """Each model's RunResult by the model's name. `config` is the config that was run."""

    def __init__(self, results: dict[str, RunResult], config: Config) -> None:
        super().__init__(results)
        self.config = config

    def recommender(self, model: str | None = None) -> "Recommender":
        """Load the live version of `model`, which defaults to the config's first."""
        from facetrec.serving.client.recommender import Recommender

        return Recommender(self.config, model)


def run(
    config: Config | str | os.PathLike[str] | None = None,
    progress: bool = True,
    *,
    events: "DataFrame | None" = None,
    reviews: "DataFrame | None" = None,
    items: "DataFrame | None" = None,
    target: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> RunResults:
    """Refresh the live models, then train, evaluate and push each model whose data, settings or code have changed.

    Args:
        config: A YAML file's path, or a `Config` whose relative paths start from the working directory.
        progress: Whether to show each step on standard error.
        events, reviews, items: DataFrames, instead of `config`. They are read as `facetrec init` reads files.
        target: With DataFrames, the behaviour to predict.
        folder: With DataFrames, the directory for the tables, the config and the models; by default a temporary one.
        **settings: With DataFrames, further keys of the config.

    Returns:
        Each model's result by name. A model that the gate refuses has the status `refused`, which raises no error.

    Raises:
        InputError: If an input is invalid, or another run is using the root.
    """
    optional_tables = {"events": events, "reviews": reviews, "items": items}
    tables = {name: table for name, table in optional_tables.items() if table is not None}
    if config is None:
        if not tables:
            raise InputError(
                "Give either `config`, or DataFrames as `events`, `reviews` and `items`; received neither."
            )
        from facetrec.pipeline import dataframes

        config = str(dataframes.write_project(tables, folder, target, settings))
    else:
        options = {"target": target, "folder": folder}
        extra_arguments = [*tables, *(name for name, value in options.items() if value), *settings]
        if extra_arguments:
            raise InputError(
                "Give either `config`, or DataFrames with their settings; "
                f"received `config` and {', '.join(f'`{name}`' for name in extra_arguments)}."
            )
    return _run_config(resolve_config(config), progress)


def _run_config(config: Config, is_progress_visible: bool) -> RunResults:
    gpu.prepare_devices(config.device)
    layout = RootLayout(config.root)
    with lock_root(layout):
        try:
            results = _update_models(config, layout, is_progress_visible)
        except BaseException:
            with suppress(Exception):  # the run's own error is the one to raise
                record_run(layout, dict.fromkeys(config.models, "failed"))
            raise
        record_run(layout, {model: result.status for model, result in results.items()})
        return results


def _update_models(config: Config, layout: RootLayout, is_progress_visible: bool) -> RunResults:
    """Refresh the live models, and train the outdated ones. The caller holds the root's lock."""
    with coordinate_workers(config):
        with suppress_output():
            sync_state(config)
        known_results = {
            model: _find_known_result(layout, model, compute_fingerprint(config, model)) for model in config.models
        }
        outdated_models = [model for model, result in known_results.items() if result is None]
        if outdated_models:
            layout.remove_partial_files()
            with show_progress(layout.log_file, is_progress_visible) as progress_handler:
                _train_models(config, outdated_models, progress_handler)
            retention.prune_artifacts(layout, config)
        results = {model: result or RunResult.load(layout, model) for model, result in known_results.items()}
        return RunResults(results, config)


def _find_known_result(layout: RootLayout, model: str, fingerprint: Fingerprint) -> RunResult | None:
    """Return the result for `fingerprint` if no training is needed: it is live, rolled back or already refused."""
    live_version = layout.get_live_version(model)
    live_number = int(live_version.name) if live_version else None
    skip_status = versions.get_skip_status(layout, model, fingerprint)
    if skip_status:
        status, reason = skip_status
        return RunResult(model=model, status=status, reason=reason, version=live_number, fingerprint=fingerprint)
    if not layout.get_result_file(model).exists():
        return None
    last_result = RunResult.load(layout, model)
    has_same_inputs = last_result.fingerprint == fingerprint and last_result.version == live_number
    return last_result if has_same_inputs and last_result.status == "refused" else None


def _train_models(config: Config, models: list[str], progress_handler: ProgressHandler) -> None:
    is_parallel = (
        len(models) == 2 and config.parallel and config.strategy == "none" and len(os.sched_getaffinity(0)) > 1
    )
    with closing(WorkerProcess()) if is_parallel else nullcontext() as worker:
        # Imported after the worker has started, so that both processes load TensorFlow at the same time.
        from facetrec.pipeline.definition import assemble_pipeline, create_components

        pipeline = assemble_pipeline(config, create_components(config, models))
        launch_pipeline(pipeline, config, progress_handler, worker)
