import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.speed.comparison import Comparison
from benchmarks.speed.generated import generate_event_shop, generate_review_shop


def test_comparison_reports_missed_target_in_table_and_json():
    comparisons = [
        Comparison("rate", "users/s", np.float64(30), "peer", 10, min_ratio=2),
        Comparison("time", "s", np.float64(30), "peer", 10, min_ratio=2),
        Comparison("growth", "s", np.float64(30), "a tenth", 10, max_ratio=2),
    ]
    rows = json.loads(json.dumps([comparison.to_dict() for comparison in comparisons]))
    assert list(rows[0]) == ["work", "unit", "own", "against", "other", "least", "most", "ratio", "met"]
    assert [(round(row["ratio"], 2), row["met"]) for row in rows] == [(3, True), (0.33, False), (3, False)]
    assert list(map(str, comparisons)) == [
        "| rate | 30 users/s | peer, 10 | 3.00 | ≥ 2 |",
        "| time | 30 s | peer, 10 | 0.33 | ≥ 2, missed |",
        "| growth | 30 s | a tenth, 10 | 3.00 | ≤ 2, missed |",
    ]


@pytest.mark.parametrize(
    ("section", "generate_shop"), [("events", generate_event_shop), ("reviews", generate_review_shop)]
)
def test_generated_shop_has_requested_size_and_long_tails(tmp_path, section, generate_shop):
    sources = generate_shop(tmp_path, row_count=20_000, user_count=2000, item_count=1000)
    rows = pd.read_csv(sources[section]["path"])
    assert abs(len(rows) - 20_000) < 200
    for column in ("user", "item"):
        counts = rows[column].value_counts()
        assert counts[: len(counts) // 5].sum() > 0.45 * len(rows)
