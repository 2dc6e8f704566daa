"""The pipeline file for `tfx pipeline create --engine local --pipeline-path`.

FACETREC_CONFIG is the config's path, and defaults to `facetrec.yaml`. The exit codes are those of `facetrec run`;
TFX's command line turns every one but 0 into 1.
"""

import os
import sys
import warnings
from datetime import UTC, datetime

from facetrec.components.report.summary import print_run_summary
from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.legacy_keras import KerasVersionWarning
from facetrec.store.io.lock import lock_root
from facetrec.store.layout import RootLayout
from facetrec.store.results import RunResult

_EXIT_INVALID_INPUT = 2
_EXIT_REFUSED = 3


def run_pipeline(config: Config) -> dict[str, RunResult]:
    """Run the pipeline with TFX's LocalDagRunner, and return the result of each model that this run trained.

    `tfx pipeline create` replaces the runner's `run` with a stub, and then there are no results.
    """
    # TFX's command line has already loaded Keras 3, and no user code in this process can be affected by the switch.
    warnings.simplefilter("ignore", KerasVersionWarning)
    from tfx.orchestration.local.local_dag_runner import LocalDagRunner

    from facetrec.pipeline import create_pipeline

    layout = RootLayout(config.root)
    with lock_root(layout):
        start_time = datetime.now(UTC)
        LocalDagRunner().run(create_pipeline(config))
        results = [RunResult.load(layout, model) for model in config.models if layout.get_result_file(model).exists()]
    return {result.model: result for result in results if result.finished >= start_time}


def main() -> int:
    """Run the pipeline, print each model's verdict, and return the exit code."""
    try:
        config = Config.load(os.environ.get("FACETREC_CONFIG", "facetrec.yaml"))
        results = run_pipeline(config)
    except InputError as error:
        print(error, file=sys.stderr)
        return _EXIT_INVALID_INPUT
    if results:
        print_run_summary(results, RootLayout(config.root), has_log=False)
    return _EXIT_REFUSED if any(result.status == "refused" for result in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
