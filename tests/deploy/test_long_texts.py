"""A generated catalogue with more text in one column than an Arrow string array holds. It takes about 12 GB."""

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from facetrec import Config, demo
from facetrec.components.ingest.dataset import Dataset
from facetrec.components.ingest.example_gen import generate_examples
from facetrec.reader.beam.options import build_beam_options
from facetrec.store.io import jsonl
from facetrec.store.layout import RootLayout
from facetrec.store.state import event_log, stock_overrides
from facetrec.store.state.snapshot import CurrentData

pytestmark = pytest.mark.deploy

EXTRA_ITEM_COUNT = 4400  # in addition to the items of the events
DESCRIPTION_LENGTH = 500_000


@pytest.fixture
def item_ids(tmp_path):
    """The catalogue's ids. Writes events.csv, and deletes the large catalogue file after the test."""
    events = demo.generate_tables(user_count=100, item_count=30, day_count=30, seed=1)["events"]
    events.to_csv(tmp_path / "events.csv", index=False)
    yield [*(f"x{number}" for number in reversed(range(EXTRA_ITEM_COUNT))), *events["item"].unique()]
    for items_file in tmp_path.glob("items.*"):
        items_file.unlink()


def make_description(item_id):
    return f"{item_id}_" * (DESCRIPTION_LENGTH // (len(item_id) + 1))


def make_config(items_file):
    return Config(
        root=str(items_file.with_name("runs")),
        events={"path": str(items_file.with_name("events.csv")), "target": "buy"},
        items={"path": str(items_file)},
    )


def assert_descriptions_intact(catalogue):
    assert len(catalogue) >= EXTRA_ITEM_COUNT
    assert pc.sum(pc.binary_length(catalogue["description"])).as_py() > 2**31
    for item_id, description in zip(catalogue["item"], catalogue["description"], strict=True):
        assert description.as_py() == make_description(item_id.as_py())


def test_csv_catalogue_over_2_gib_is_loaded_with_stock_overrides(tmp_path, item_ids):
    items_file = tmp_path / "items.csv"
    with items_file.open("w") as stream:
        # Item x7 has two dated rows, since those are merged by a separate code path.
        stream.write("item,description,updated\nx7,out of date,2020-01-01\n")
        stream.writelines(f"{item_id},{make_description(item_id)},2021-01-01\n" for item_id in item_ids)
    config = make_config(items_file)
    overrides_file = event_log.EventLog(RootLayout(config.root)).stock_overrides_file
    overrides_file.parent.mkdir(parents=True)
    row = {"item": "x9", "description": make_description("x9"), "available": True}
    override = {"item": "x9", "available": False, "row": stock_overrides.hash_catalogue_row(row)}
    jsonl.append_records(overrides_file, [override])

    catalogue = CurrentData.load(config).items
    assert_descriptions_intact(catalogue)
    assert catalogue.filter(pc.invert(catalogue["available"]))["item"].to_pylist() == ["x9"]


def test_parquet_catalogue_over_2_gib_in_one_row_group_is_ingested(tmp_path, item_ids):
    items_file = tmp_path / "items.parquet"
    descriptions = pa.chunked_array([[make_description(item_id)] for item_id in item_ids], pa.string())
    pq.write_table(pa.table({"item": item_ids, "description": descriptions}), items_file)
    del descriptions  # frees 2 GiB
    config = make_config(items_file)

    examples_path = str(tmp_path / "examples")
    generate_examples(beam.Pipeline(argv=build_beam_options(config)), config, "maint", examples_path)
    assert_descriptions_intact(Dataset(examples_path).catalogue)
