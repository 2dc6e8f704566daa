import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from facetrec import InputError, demo
from facetrec.components.ingest.dataset import Dataset
from facetrec.reader.parsing import rejects as parsing_rejects
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.store.io import jsonl
from facetrec.store.layout import RootLayout
from facetrec.store.state import catalogue_history, event_log
from tests.support.ingest import ingest_events

EVENTS = demo.generate_tables(user_count=300, item_count=60, day_count=30, seed=1)["events"]
LAST_TIMESTAMP = int(EVENTS["timestamp"].max())
LATE_ITEM_EVENT = ("u0001", "late", "wish", LAST_TIMESTAMP)


def read_split(dataset, split):
    return pa.concat_tables(dataset.iterate_rows(split)).to_pandas()


def append_events(*events):
    """Return EVENTS with more (user, item, behavior, timestamp) rows."""
    return pd.concat([EVENTS, pd.DataFrame(events, columns=EVENTS.columns)])


@pytest.fixture(scope="module")
def default_dataset(tmp_path_factory):
    return ingest_events(tmp_path_factory.mktemp("default"), append_events(LATE_ITEM_EVENT))


def test_training_split_and_its_catalogue_exclude_held_out_rows(default_dataset):
    plan = default_dataset.summary.plan
    train, validation, test = (read_split(default_dataset, split) for split in ("train", "validation", "test"))
    assert len(train) == (EVENTS["timestamp"] < plan.validation_from).sum()
    assert train["timestamp"].max() < plan.validation_from
    assert validation["timestamp"].max() < plan.test_from
    assert (validation["held_out"] == (validation["timestamp"] >= plan.validation_from)).all()
    assert (test["held_out"] == (test["timestamp"] >= plan.test_from)).all()
    item_counts = default_dataset.catalogue.to_pandas().set_index("item")["count"]
    assert item_counts.to_dict() == train["item"].value_counts().to_dict()
    assert "late" in Dataset(str(default_dataset.directory), "all").catalogue["item"].to_pylist()


@pytest.mark.parametrize("file_name", ["events.csv.gz", "events.parquet"])
def test_output_is_independent_of_file_format_and_row_order(default_dataset, tmp_path, file_name):
    shuffled_events = append_events(LATE_ITEM_EVENT).sample(frac=1, random_state=0)
    dataset = ingest_events(tmp_path, shuffled_events, file_name)
    assert dataset.catalogue == default_dataset.catalogue
    for split in ("train", "validation", "test", "all"):
        pd.testing.assert_frame_equal(read_split(dataset, split), read_split(default_dataset, split))


def test_every_row_is_written_or_counted_as_skipped(tmp_path):
    (tmp_path / "erase.csv").write_text("user\nu0002\n")
    bot_events = [("bot", "0001", "buy", LAST_TIMESTAMP - second) for second in range(3000)]
    events = append_events(*bot_events, tuple(EVENTS.iloc[0]), ("u0001", "0001", "view", "soon"))
    settings = {"erase": str(tmp_path / "erase.csv"), "window_days": 25, "partitions": 3}
    dataset = ingest_events(tmp_path, events, maint={"split": {"max_user_rows": 100}}, **settings)
    summary = dataset.summary
    rows = read_split(dataset, "all")
    assert len(rows) == summary.rows == len(events) - sum(summary.set_aside.values())
    assert summary.set_aside["before the user's latest 100 rows"] == 2900
    assert summary.set_aside["duplicate or replaced"] == 1
    assert "u0002" not in set(rows["user"])
    assert rows["timestamp"].min() >= LAST_TIMESTAMP - 25 * SECONDS_PER_DAY
    assert "soon" in (tmp_path / "rejects" / "events.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize("day_count", [2, 500])
def test_outlier_timestamp_is_neither_a_target_nor_the_end_of_the_log(tmp_path, day_count):
    outlier = ("u0001", "0001", "buy", LAST_TIMESTAMP + day_count * SECONDS_PER_DAY)
    dataset = ingest_events(tmp_path, append_events(outlier))
    assert dataset.summary.last == LAST_TIMESTAMP >= read_split(dataset, "test")["timestamp"].max()


def test_paper_preset_filters_rows_and_hides_held_out_items(tmp_path):
    views = [("never buys", "0001", "view", LAST_TIMESTAMP - second) for second in range(9)]
    events = append_events(("u0001", "rare", "view", LAST_TIMESTAMP), *views)
    dataset = ingest_events(tmp_path, events, maint={"preset": "paper"})
    targets = read_split(dataset, "test").query("held_out == 1 and behavior == 'buy'")
    assert targets["user"].is_unique
    assert read_split(dataset, "train").merge(targets, on=["user", "item"]).empty
    rows = read_split(dataset, "all")
    assert rows.groupby("user").size().min() >= 5
    assert "rare" not in set(rows["item"])
    assert set(rows["user"]) == set(rows.query("behavior == 'buy'")["user"])
    assert dataset.summary.set_aside["user has too few target events"] >= 9


def test_catalogue_takes_categories_from_event_rows(tmp_path):
    events = EVENTS.assign(category=np.where(EVENTS["item"] < "0030", "Home|Low", "Home|High"))
    catalogue = ingest_events(tmp_path, events).catalogue.to_pandas().set_index("item")
    assert catalogue.loc[["0001", "0031"], "category"].tolist() == ["Home|Low", "Home|High"]


@pytest.mark.parametrize(
    ("events", "target", "message"),
    [
        (EVENTS, "purchase", "purchase"),
        (EVENTS.drop(columns="timestamp"), "buy", "timestamp"),
        (EVENTS[:40], "buy", "Too little data"),
        (EVENTS.assign(item=EVENTS["item"].where(EVENTS.index % 5 > 0)), "buy", "rows"),
    ],
)
def test_invalid_input_raises_input_error_without_beam_context(tmp_path, events, target, message):
    with pytest.raises(InputError, match=message) as error_info:
        ingest_events(tmp_path, events, target=target)
    assert "while running" not in str(error_info.value)


@pytest.mark.parametrize(
    ("file_item_count", "complete", "expected_available"),
    [(59, None, False), (20, None, True), (20, True, False), (59, False, True)],
)
def test_item_in_no_catalogue_is_available_unless_catalogue_is_complete(
    tmp_path, file_item_count, complete, expected_available
):
    file_items = sorted(set(EVENTS["item"]))[-file_item_count:]
    pd.DataFrame({"item": file_items}).to_csv(tmp_path / "items.csv", index=False)
    catalogue_history.record_catalogue(RootLayout(str(tmp_path)), pa.table({"item": ["0000"], "available": [True]}))
    events = append_events(("u0001", "DELETED-SKU", "view", demo.START_TIMESTAMP))
    dataset = ingest_events(tmp_path, events, items={"path": str(tmp_path / "items.csv"), "complete": complete})
    is_available = dataset.catalogue.to_pandas().set_index("item")["available"]
    assert is_available["DELETED-SKU"] == expected_available
    assert dataset.summary.complete == (not expected_available)
    assert not is_available["0000"]  # an earlier catalogue had it, so it was removed
    assert is_available["0059"]


def test_catalogue_that_matches_no_event_raises_input_error(tmp_path):
    (tmp_path / "items.csv").write_text("item\n5\n")
    with pytest.raises(InputError, match=r"writes '5\.0' where it writes '5'"):
        ingest_events(tmp_path, EVENTS.astype({"item": float}), items={"path": str(tmp_path / "items.csv")})


def test_rejected_row_of_erased_user_is_counted_without_its_text(tmp_path):
    (tmp_path / "erase.csv").write_text("user\nu0002\n")
    events = append_events(("u0002", "0001", "view", "secret"), ("u00020", "0001", "view", "soon"))
    dataset = ingest_events(tmp_path, events, erase=str(tmp_path / "erase.csv"))
    assert dataset.summary.set_aside["events: unreadable time"] == 2
    assert pd.read_csv(tmp_path / "rejects" / "events.csv")["text"].dropna().str[-4:].tolist() == ["soon"]


def test_shop_api_events_are_ingested_once(tmp_path):
    duplicate_event = EVENTS.iloc[0].to_dict()
    new_event = {"user": "new", "item": "0001", "behavior": "buy", "timestamp": LAST_TIMESTAMP}
    records = [
        json.loads(pd.Series(event).to_json()) | {"key": str(index), "received": LAST_TIMESTAMP}
        for index, event in enumerate([duplicate_event, new_event])
    ]
    layout = RootLayout(str(tmp_path))
    with event_log.EventLog(layout).lock():
        jsonl.append_records(event_log.EventLog(layout).active_file, records)
    event_log.rotate_events(layout)

    dataset = ingest_events(tmp_path, EVENTS)
    rows = read_split(dataset, "all")
    assert len(rows) == len(EVENTS) + 1
    assert "new" in set(rows["user"])
    assert dataset.summary.hash != ingest_events(tmp_path / "without_api_events", EVENTS).summary.hash


def test_catalogue_rejects_file_is_replaced_atomically(tmp_path, monkeypatch):
    (tmp_path / "items.csv").write_text("item,title\n0001,a\n,no id\n")
    rejects_file = RootLayout(str(tmp_path)).get_rejects_file("items")
    rejects_file.parent.mkdir()
    rejects_file.write_text("written by the other model's step")
    observed_contents = []
    write_rejects = parsing_rejects.write_rejects

    def write_and_observe(rejects, file):
        observed_contents.append(rejects_file.read_text() if rejects_file.exists() else None)
        write_rejects(rejects, file)
        observed_contents.append(rejects_file.read_text() if rejects_file.exists() else None)

    monkeypatch.setattr(parsing_rejects, "write_rejects", write_and_observe)
    ingest_events(tmp_path, EVENTS, items={"path": str(tmp_path / "items.csv"), "max_rejected": 0.9})
    assert observed_contents == ["written by the other model's step"] * 2
    assert "no id" in rejects_file.read_text()
