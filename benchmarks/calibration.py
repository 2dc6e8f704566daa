"""Measure the calibration of MAINT's scores: in each score bin, the purchase rate divided by the mean score.

It evaluates the latest run's candidate on the held-out orders, with whole histories and with only their last event.

python benchmarks/calibration.py CONFIG ...
"""

import sys
from pathlib import Path

import facetrec

# isort: split
import numpy as np
import pandas as pd

from facetrec.components.evaluate import calibration, inference
from facetrec.components.evaluate.result_columns import TASK_COLUMN
from facetrec.components.ingest.dataset import TEST, Dataset
from facetrec.components.maint.evaluation.tasks import iterate_requests
from facetrec.components.maint.evaluation.test_set import HeldOutEvents
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.store.layout import RootLayout
from facetrec.store.results import CalibrationBin, RunResult

MIN_EXPECTED_PURCHASES = 30  # a bin with fewer is not printed


def get_latest_artifact(config: facetrec.Config, step_output: str) -> Path:
    """Return the directory of the newest artifact of a MAINT step's output, such as `Trainer/model`."""
    return max(Path(config.root).glob(f"artifacts/maint_{step_output}/*"), key=lambda path: int(path.name))


def compute_last_event_bins(config: facetrec.Config) -> list[CalibrationBin]:
    """Return the candidate's calibration bins for histories that are truncated to their last event."""
    assert config.events, "The config has no `events`."
    dataset = Dataset(str(get_latest_artifact(config, "ExampleGen/examples")))
    test_set = HeldOutEvents(dataset.sample_rows(TEST), config.events.target)
    cases = test_set.build_next_order_cases()
    cases = cases._replace(history_starts=np.maximum(cases.history_starts, cases.history_ends - 1))
    model = LoadedModel(get_latest_artifact(config, "Trainer/model") / "Format-Serving")
    outputs = inference.predict_recommendations(model, "maint", "recommend_at", iterate_requests(test_set, cases))
    is_purchased = [
        [item in ordered_items for item in recommended_items]
        for recommended_items, ordered_items in zip(outputs["items"], cases.next_order_items, strict=True)
    ]
    columns = {
        TASK_COLUMN: "one event",
        calibration.SCORES_COLUMN: outputs["scores"],
        calibration.PURCHASED_COLUMN: is_purchased,
    }
    return calibration.compute_calibration_bins(pd.DataFrame(columns))


def build_calibration_table(config: facetrec.Config) -> pd.DataFrame:
    """Return a row for each bin, with its mean `score` and the `ratio` of actual to expected purchases."""
    result = RunResult.load(RootLayout(config.root), "maint")
    assert result and result.evaluation, f"No MAINT model has been evaluated in {config.root}."
    bins = result.evaluation.calibration + compute_last_event_bins(config)
    table = pd.DataFrame([calibration_bin.model_dump() for calibration_bin in bins])
    return table.assign(score=table["expected"] / table["items"], ratio=table["bought"] / table["expected"])


def main() -> None:
    for config_path in sys.argv[1:]:
        table = build_calibration_table(facetrec.Config.load(config_path))
        print(config_path, table[table["expected"] >= MIN_EXPECTED_PURCHASES].round(3), sep="\n")


if __name__ == "__main__":
    main()
