"""Launches a TFX pipeline on this machine. TensorFlow is imported only inside the functions that need it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.pipeline import retention
from facetrec.pipeline.local.output_capture import suppress_output
from facetrec.pipeline.local.parallel import WorkerProcess, run_compiled_pipeline
from facetrec.pipeline.local.progress import ProgressHandler, show_progress
from facetrec.store.io.lock import lock_root
from facetrec.store.layout import RootLayout

if TYPE_CHECKING:
    from tfx.orchestration.pipeline import Pipeline


@contextmanager
def open_run_session(config: Config) -> Iterator[ProgressHandler]:
    """Hold the root's lock, and show the progress of the pipelines that the block launches."""
    layout = RootLayout(config.root)
    with lock_root(layout), coordinate_workers(config), show_progress(layout.log_file, is_visible=True) as handler:
        yield handler


@contextmanager
def coordinate_workers(config: Config) -> Iterator[None]:
    """With `strategy: multi-worker`, join the cluster as its chief, and stop the workers on exit.

    The workers block until the chief joins, even if it then has nothing to train or finds invalid input.
    """
    if config.strategy != "multi-worker":
        yield
        return
    with suppress_output():
        from facetrec.components.train import devices, distribute

        strategy = distribute.get_strategy(config.strategy, devices.select_device(config))
    try:
        yield
    except InputError:  # after any other error the workers may be in a collective op, which fails when the chief exits
        distribute.stop_workers(strategy)
        raise
    distribute.stop_workers(strategy)


def launch_pipeline(
    pipeline: "Pipeline", config: Config, progress_handler: ProgressHandler, worker: WorkerProcess | None = None
) -> None:
    """Compile and run `pipeline`. With a `worker`, it must contain both models, and the second trains in the worker."""
    from tfx.dsl.compiler.compiler import Compiler

    from facetrec.components.train import devices, distribute

    device = devices.select_device(config)  # raises for a missing GPU before any step runs
    distribute.get_strategy(config.strategy, device)  # a strategy must be created before TensorFlow's first op
    retention.claim_artifacts(RootLayout(config.root))
    progress_handler.reset(len(pipeline.components))
    compiled_pipeline = Compiler().compile(pipeline)
    if worker:
        if device == "CPU":  # two trainings might not fit in one GPU's memory
            worker.fill_cache(compiled_pipeline, *config.models)
        worker.close()
    run_compiled_pipeline(compiled_pipeline)
