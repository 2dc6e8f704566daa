import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facetrec import InputError
from facetrec.components.ingest import splits
from facetrec.components.ingest.feedback import get_feedback
from facetrec.config.model import SplitSettings
from facetrec.reader.tables.log_end import HourlyCounts
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.store.results import SplitPlan

START_TIMESTAMP = 1_700_000_000
DAY_COUNT = 50
LEAVE_ONE_OUT_PLAN = SplitPlan(method="leave-one-out")
TIME_PLAN = SplitPlan(method="time", validation_from=5, test_from=8, until=10)

event_logs = st.lists(
    st.tuples(st.sampled_from("uvw"), st.integers(1, 12), st.sampled_from("abcde"), st.booleans()),
    min_size=1,
    unique=True,
).map(lambda rows: pd.DataFrame(sorted(rows), columns=["user", "timestamp", "item", "target"]))


def assign_splits(log, plan, seed=0):
    return splits.assign_splits(pa.Table.from_pandas(log), log["target"].to_numpy(), plan, SplitSettings(), seed)


def generate_targets(user_count, targets_per_user):
    offsets = np.random.default_rng(0).integers(DAY_COUNT * SECONDS_PER_DAY, size=user_count * targets_per_user)
    users = np.repeat(np.arange(user_count), targets_per_user)
    return pd.DataFrame({"user": users, "timestamp": START_TIMESTAMP + offsets})


def plan_split(targets, model_name="maint", window_days=None, live_end=0):
    log_end = HourlyCounts.from_rows(pa.table({"timestamp": targets["timestamp"].astype(int)})).estimate_end()
    return splits.plan_split(targets, SplitSettings(), get_feedback(model_name), log_end, window_days, live_end)


@given(event_logs, st.sampled_from([LEAVE_ONE_OUT_PLAN, TIME_PLAN]))
def test_splits_of_each_user_are_strictly_ordered_in_time(log, plan):
    for _, user_rows in log.assign(split=assign_splits(log, plan)).groupby("user"):
        time_ranges = user_rows.groupby("split")["timestamp"].agg(["min", "max"])
        assert (time_ranges["max"].to_numpy()[:-1] < time_ranges["min"].to_numpy()[1:]).all()


@given(event_logs)
def test_leave_one_out_holds_out_last_two_target_timestamps_of_each_user(log):
    targets = log.assign(split=assign_splits(log, LEAVE_ONE_OUT_PLAN))[log["target"]]
    for _, user_targets in targets.groupby("user"):
        split_indices = user_targets.groupby("timestamp")["split"].first().tolist()
        expected = [splits.TRAIN_INDEX] * len(split_indices) + [splits.VALIDATION_INDEX, splits.TEST_INDEX]
        assert split_indices == expected[-len(split_indices) :]


@given(event_logs)
def test_hash_split_depends_only_on_user_and_item(log):
    plan = SplitPlan(method="hash")
    single_row_splits = [assign_splits(log[index : index + 1], plan, seed=index)[0] for index in range(len(log))]
    assert single_row_splits == assign_splits(log, plan).tolist()


def test_random_split_has_configured_fractions_and_depends_on_seed():
    log = pd.DataFrame({"user": "u", "timestamp": 0, "item": map(str, range(20_000)), "target": True})
    first_splits, second_splits = (assign_splits(log, SplitPlan(method="random"), seed) for seed in (0, 1))
    assert np.bincount(first_splits) / len(log) == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    assert (first_splits != second_splits).mean() > 0.3


def test_time_split_holds_out_latest_fifth_and_ignores_outliers():
    targets = generate_targets(2000, 3)
    outliers = pd.DataFrame({"user": range(20), "timestamp": START_TIMESTAMP + 4000 * SECONDS_PER_DAY})
    plan = plan_split(targets)
    plan_with_outliers = plan_split(pd.concat([targets, outliers]))
    assert (targets["timestamp"] >= plan.validation_from).mean() == pytest.approx(0.2, abs=0.001)
    assert plan_with_outliers.validation_from == plan.validation_from
    assert plan_with_outliers.test_from == plan.test_from
    assert plan_with_outliers.until < START_TIMESTAMP + 70 * SECONDS_PER_DAY


def test_few_users_enlarge_the_holdout_and_fewer_fall_back_to_leave_one_out():
    targets = generate_targets(350, 1)
    assert (targets["timestamp"] >= plan_split(targets).test_from).sum() >= splits.MIN_RELIABLE_USER_COUNT
    assert plan_split(generate_targets(60, 3)).method == "leave-one-out"
    assert plan_split(generate_targets(60, 1)).method == "time"


def test_reviews_without_timestamps_are_split_by_hash():
    assert plan_split(generate_targets(200, 10).assign(timestamp=0), "mamf").method == "hash"


@pytest.mark.parametrize(("live_age_days", "expected_fresh"), [(20, True), (3, True), (1.5, True), (0.1, False)])
def test_fresh_holdout_is_later_than_live_model(live_age_days, expected_fresh):
    live_end = int(START_TIMESTAMP + (DAY_COUNT - live_age_days) * SECONDS_PER_DAY)
    plan = plan_split(generate_targets(2000, 3), live_end=live_end)
    assert plan.fresh == expected_fresh == (plan.validation_from > live_end)


def test_window_ends_at_last_target():
    plan = plan_split(generate_targets(2000, 3), window_days=10)
    assert plan.since == pytest.approx(START_TIMESTAMP + 40 * SECONDS_PER_DAY, abs=SECONDS_PER_DAY / 10)


def test_too_little_data_error_states_required_user_count():
    with pytest.raises(InputError, match=r"found 5 target events by 5 users.*about 30 users"):
        plan_split(generate_targets(5, 1))
