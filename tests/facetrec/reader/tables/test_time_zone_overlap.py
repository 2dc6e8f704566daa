import pandas as pd
import pytest

from facetrec import demo
from facetrec.autoconfig.profiler import DataProfile
from facetrec.config.sources import EventSource
from facetrec.schema.columns import EVENTS
from facetrec.schema.units import SECONDS_PER_DAY

LOG = demo.generate_tables(user_count=200, item_count=240, day_count=14, seed=4)["events"]
LAST_WEEK = LOG[LOG["timestamp"] >= demo.START_TIMESTAMP + 7 * SECONDS_PER_DAY]


def list_notes(directory, events):
    """Return the notes that `facetrec check` prints for `events`."""
    events.to_csv(directory / "events.csv", index=False)
    profile = DataProfile(EventSource(path=str(directory / "events.csv"), target="buy"), EVENTS, max_rows=10**6)
    return [text for label, text in profile.describe(None) if label == "note"]


@pytest.mark.parametrize("offset_hours", [1, -8, 5.75])
def test_week_exported_again_in_another_time_zone_is_noted(tmp_path, offset_hours):
    copies = LAST_WEEK.assign(timestamp=LAST_WEEK["timestamp"] + int(offset_hours * 3600))
    (note,) = list_notes(tmp_path, pd.concat([LOG, copies]))
    assert f"exactly {abs(offset_hours)} h later" in note
    assert 0.9 * len(copies) <= int(note.split()[0].replace(",", "")) <= len(copies)


@pytest.mark.parametrize("resolution_seconds", [1, 900, 3600])
def test_coarse_timestamps_are_not_an_overlap(tmp_path, resolution_seconds):
    timestamps = LOG["timestamp"] // resolution_seconds * resolution_seconds
    assert list_notes(tmp_path, LOG.assign(timestamp=timestamps)) == []


def test_hourly_repeats_are_not_an_overlap(tmp_path):
    repeats = [LAST_WEEK.assign(timestamp=LAST_WEEK["timestamp"] + hour * 3600) for hour in range(4)]
    assert list_notes(tmp_path, pd.concat(repeats)) == []
