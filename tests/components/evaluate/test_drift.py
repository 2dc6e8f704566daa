"""Drift detection on generated logs, which pass through ExampleGen and are compared with a live model's summary."""

import json
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from tensorflow_metadata.proto.v0 import anomalies_pb2

from facetrec import demo
from facetrec.components.evaluate.drift import detect_drift, read_schema_anomalies
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.version_files import WEIGHTS_FILE
from tests.support.ingest import ingest_events

GENERATOR = np.random.default_rng(0)
EVENTS = demo.generate_tables(user_count=500, item_count=240, day_count=14, seed=4)["events"]
DAY_INDEX = (EVENTS["timestamp"] - demo.START_TIMESTAMP) // SECONDS_PER_DAY
EVENTS_BEFORE_LAST_DAY = EVENTS[DAY_INDEX < 13]


def find_blocking_messages(directory, live_events, current_events):
    """Publish a version trained on `live_events`, and return the blocking anomalies of `current_events`."""
    live_summary = ingest_events(directory, live_events).summary
    manifest = Manifest(
        model="maint",
        created=datetime.now(),
        fingerprint=Fingerprint(data="", settings="", code=""),
        trained_until=live_summary.last,
        data={},
        metrics={},
    )
    metadata = json.dumps({"items": list(live_events["item"].unique())})
    with versions.publish_version(RootLayout(str(directory)), manifest) as staging_directory:
        weights_file = staging_directory / WEIGHTS_FILE
        weights_file.parent.mkdir(parents=True)
        np.savez(weights_file, about=np.frombuffer(metadata.encode(), np.uint8))
    anomalies = detect_drift(ingest_events(directory, current_events).summary, live_summary)
    return [anomaly.message for anomaly in anomalies if anomaly.is_blocking]


@pytest.mark.parametrize("day_count", [4, 14])
def test_high_item_turnover_does_not_block(tmp_path, day_count):
    # As in a marketplace, most items occur on one day only.
    daily_items = EVENTS["item"] + "-" + DAY_INDEX.astype(str)
    events = EVENTS.assign(item=EVENTS["item"].mask(EVENTS["item"] > "0070", daily_items))
    assert find_blocking_messages(tmp_path, events[DAY_INDEX < 3], events[DAY_INDEX.lt(day_count)]) == []


def test_campaign_with_new_users_and_new_items_does_not_block(tmp_path):
    campaign_events = EVENTS[DAY_INDEX.between(3, 5)].copy()
    campaign_events[["user", "item"]] += "!"
    campaign_events["timestamp"] += (13 - DAY_INDEX) * SECONDS_PER_DAY
    assert find_blocking_messages(tmp_path, EVENTS_BEFORE_LAST_DAY, pd.concat([EVENTS, campaign_events])) == []


def test_day_with_only_new_users_does_not_block(tmp_path):
    events = EVENTS.assign(user=EVENTS["user"].mask(DAY_INDEX == 13, "new " + EVENTS["user"]))
    assert find_blocking_messages(tmp_path, EVENTS_BEFORE_LAST_DAY, events) == []


def test_behavior_that_ended_before_the_live_model_does_not_block(tmp_path):
    events = EVENTS[(EVENTS["behavior"] != "cart") | (DAY_INDEX < 8)]
    live_events = events[events["timestamp"] < demo.START_TIMESTAMP + 13 * SECONDS_PER_DAY]
    assert find_blocking_messages(tmp_path, live_events, events) == []


CORRUPTIONS = {
    "name an item that was seen before": lambda rows: rows.assign(item=rows["item"] + ".0"),
    "closely follow another": lambda rows: rows.assign(user=GENERATOR.permutation(rows["user"])),
    "'cart' is 0.0%": lambda rows: rows[rows["behavior"] != "cart"],
}


@pytest.mark.parametrize("expected_phrase", CORRUPTIONS)
def test_corrupt_day_blocks(tmp_path, expected_phrase):
    corrupt_day = CORRUPTIONS[expected_phrase](EVENTS[DAY_INDEX == 13])
    events = pd.concat([EVENTS_BEFORE_LAST_DAY, corrupt_day])
    messages = find_blocking_messages(tmp_path, EVENTS_BEFORE_LAST_DAY, events)
    assert any(expected_phrase in message for message in messages)


def test_day_with_sessions_assigned_to_other_users_blocks(tmp_path):
    # Each user interacts with a few items that depend on the user's id, so most rows return to an item.
    events = EVENTS.assign(item=EVENTS["user"].str[-2:] + EVENTS["item"].str[-1])
    other_users = events["user"].str[:3] + events["user"].str[:2:-1]
    corrupt_events = events.assign(user=events["user"].mask(DAY_INDEX == 13, other_users))
    messages = find_blocking_messages(tmp_path, events[DAY_INDEX < 13], corrupt_events)
    assert any("bring a user back" in message for message in messages)


def test_future_timestamp_in_live_data_does_not_hide_corrupt_days(tmp_path):
    future_event = EVENTS[:1].assign(timestamp=demo.START_TIMESTAMP + 14 * SECONDS_PER_DAY)
    live_events = pd.concat([EVENTS[DAY_INDEX < 4], future_event])
    new_events = EVENTS[DAY_INDEX >= 4]
    corrupt_events = new_events.assign(item="x" + new_events["item"])
    assert find_blocking_messages(tmp_path, live_events, pd.concat([live_events, corrupt_events]))


@pytest.mark.parametrize("column", ["item", "user"])
def test_backfill_that_changes_earlier_rows_blocks(tmp_path, column):
    values = EVENTS["item"] + ".0" if column == "item" else GENERATOR.permutation(EVENTS["user"])
    messages = find_blocking_messages(tmp_path, EVENTS, EVENTS.assign(**{column: values}))
    assert any("earlier rows" in message for message in messages)


def test_week_exported_again_in_another_time_zone_blocks_only_when_it_is_new(tmp_path):
    last_week = EVENTS[DAY_INDEX >= 7]
    events = pd.concat([EVENTS, last_week.assign(timestamp=last_week["timestamp"] + 3600)])
    summary = ingest_events(tmp_path, events, partitions=2).summary

    def list_anomalies(live_summary):
        return [anomaly for anomaly in detect_drift(summary, live_summary) if "time zone" in anomaly.message]

    (first_anomaly,) = list_anomalies(None)
    assert "exactly 1 h later" in first_anomaly.message
    assert not first_anomaly.is_blocking
    for live_overlaps, is_blocking in (([], True), (summary.time_zone_overlaps, False), (None, False)):
        (anomaly,) = list_anomalies(summary.model_copy(update={"time_zone_overlaps": live_overlaps}))
        assert anomaly.is_blocking == is_blocking


def test_type_change_blocks_new_behavior_warns_and_new_id_is_ignored(tmp_path):
    new_values = anomalies_pb2.AnomalyInfo.ENUM_TYPE_UNEXPECTED_STRING_VALUES
    wrong_type = anomalies_pb2.AnomalyInfo.UNEXPECTED_DATA_TYPE
    anomalies = anomalies_pb2.Anomalies()
    anomalies.anomaly_info["item"].reason.add(type=new_values, description="New values")
    anomalies.anomaly_info["rating"].reason.add(type=wrong_type, description="Expected FLOAT")
    anomalies.anomaly_info["behavior"].reason.add(type=new_values, description="wish")
    (tmp_path / "Split-test").mkdir()
    (tmp_path / "Split-test" / "SchemaDiff.pb").write_bytes(anomalies.SerializeToString())
    assert sorted(read_schema_anomalies(tmp_path)) == [
        ("Held-out behavior: wish", False),
        ("Held-out rating: Expected FLOAT", True),
    ]
