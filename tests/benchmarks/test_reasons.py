from itertools import islice

import pandas as pd
import pytest

from benchmarks.reasons import ReasonContext, find_error, iterate_checked_reasons
from facetrec import Config
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.serving.client.reasons import Reason

EVENTS = [
    ("postage", "buy", 0),
    ("stove", "rated low", 0),
    *[("milk", "buy", day * SECONDS_PER_DAY) for day in (0, 50, 50.01)],
    *[("tea", "buy", day * SECONDS_PER_DAY) for day in (10, 30, 50)],
]
CONTEXT = ReasonContext("buy", not_for_sale={"postage"}, active_items={"milk", "tea"}, now=51 * SECONDS_PER_DAY)


@pytest.mark.parametrize(
    ("item", "reason", "is_false"),
    [
        ("pan", Reason("neighbours", "tea", "buy"), False),
        ("pan", Reason("neighbours", "tea", "view"), True),
        ("pan", Reason("neighbours", "postage", "buy"), True),
        ("pan", Reason("network", "stove", "rated low"), True),
        ("pan", Reason("trending"), True),
        ("milk", Reason("history", "milk", "buy", 25 * SECONDS_PER_DAY), True),
        ("tea", Reason("history", "tea", "buy", 20 * SECONDS_PER_DAY), False),
        ("tea", Reason("history", "tea", "buy", 5 * SECONDS_PER_DAY), True),
    ],
)
def test_false_reason_is_detected(item, reason, is_false):
    history = pd.DataFrame(EVENTS, columns=["item", "behavior", "timestamp"])
    assert bool(find_error(item, reason, history, CONTEXT)) == is_false


@pytest.mark.parametrize("model_name", ["maint", "mamf"])
def test_demo_reasons_are_true(shop, model_name):
    rows = islice(iterate_checked_reasons(Config.load(shop.config_file), model_name), 200)
    assert [row for row in rows if row["error"]] == []
