"""Calibration of recommendation scores against observed purchase rates."""

import numpy as np
import pandas as pd

from facetrec.components.evaluate.result_columns import TASK_COLUMN
from facetrec.store.results import CalibrationBin

# Optional result columns. Each holds a list for each target, with one entry for each recommended item.
SCORES_COLUMN = "scores"
PURCHASED_COLUMN = "bought"
BIN_EDGES = [0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7]


def compute_calibration_bins(results: pd.DataFrame) -> list[CalibrationBin]:
    """Group each task's recommended items by score, and return the predicted and observed purchases of each bin."""
    if SCORES_COLUMN not in results:
        return []
    list_columns = [SCORES_COLUMN, PURCHASED_COLUMN]
    items = results[[TASK_COLUMN, *list_columns]].explode(list_columns).dropna()
    items = items.astype({SCORES_COLUMN: float, PURCHASED_COLUMN: int})
    bin_indices = np.digitize(items[SCORES_COLUMN], BIN_EDGES)
    return [
        CalibrationBin(
            question=task_name,
            items=len(bin_items),
            expected=bin_items[SCORES_COLUMN].sum(),
            bought=bin_items[PURCHASED_COLUMN].sum(),
        )
        for (task_name, _), bin_items in items.groupby([TASK_COLUMN, bin_indices])
    ]
