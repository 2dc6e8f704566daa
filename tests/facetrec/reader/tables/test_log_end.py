import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from facetrec.reader.tables.log_end import HourlyCounts, merge_hourly_counts
from facetrec.schema.units import SECONDS_PER_DAY


def generate_timestamps():
    """Return 60 days of a shop that is closed at night and on one day a week."""
    rng = np.random.default_rng(0)
    days = rng.choice([day for day in range(60) if day % 7], 5000)
    return 1_700_000_000 + days * SECONDS_PER_DAY + rng.integers(30_000, size=5000)


TIMESTAMPS = generate_timestamps()


def count_hourly(timestamps):
    return HourlyCounts.from_rows(pa.table({"timestamp": timestamps}))


@given(st.lists(st.sampled_from([-9000, 10, 11, 300]), max_size=6), st.integers(1, 4))
def test_end_ignores_outliers_in_any_partitioning(outlier_offset_days, partition_count):
    outliers = TIMESTAMPS.max() + SECONDS_PER_DAY * np.array(outlier_offset_days, int)
    partitions = np.array_split(np.append(TIMESTAMPS, outliers), partition_count)
    assert merge_hourly_counts(map(count_hourly, partitions)).estimate_end() == TIMESTAMPS.max()


def test_first_row_after_a_regular_gap_is_not_an_outlier():
    next_day = TIMESTAMPS.max() + SECONDS_PER_DAY
    assert count_hourly(np.append(TIMESTAMPS, next_day)).estimate_end() == next_day


def test_one_holiday_does_not_count_as_a_regular_gap():
    holiday_middle = TIMESTAMPS.max() - 12 * SECONDS_PER_DAY
    timestamps = TIMESTAMPS[np.abs(TIMESTAMPS - holiday_middle) > 6 * SECONDS_PER_DAY]
    outlier = timestamps.max() + 10 * SECONDS_PER_DAY
    assert count_hourly(np.append(timestamps, outlier)).estimate_end() == timestamps.max()
