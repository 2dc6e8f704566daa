import pandas as pd

from facetrec.components.evaluate.calibration import compute_calibration_bins


def test_bins_count_predicted_and_observed_purchases():
    results = pd.DataFrame(
        {"question": ["next"] * 3, "scores": [[0.5, 0.02], [0.6], []], "bought": [[True, False], [False], []]}
    )
    bins = compute_calibration_bins(results)
    counts = [(score_bin.items, score_bin.expected, score_bin.bought) for score_bin in bins]
    assert counts == [(1, 0.02, 0), (2, 1.1, 1)]
