"""A root that release b10c3b1 wrote.

format-1.tar.xz holds a generated shop of 300 users, a config with settings that have since been retired, the
versions, results and report of its run, and that release's `facetrec score --k 3` for each model.
"""

import json
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import facetrec
from facetrec.components.report.report import render_report
from facetrec.components.train.network_weights import transfer_weights
from facetrec.demo import START_TIMESTAMP
from facetrec.models.mamf.network import Mamf
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.store.layout import RootLayout
from facetrec.store.registry.metadata import read_weights_metadata
from facetrec.store.registry.weights import read_weights
from facetrec.store.results import RunResult
from tests.support.commands import invoke_command, read_csv
from tests.support.erasure import find_files_containing
from tests.support.servers import run_model_server, wait_until

HISTORY = [("0003", "view", START_TIMESTAMP), ("0015", "cart", START_TIMESTAMP + 60)]


@pytest.fixture
def config_file(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "facetrec.yaml"


@pytest.fixture
def layout(config_file):
    return RootLayout(str(config_file.with_name("runs")))


@pytest.mark.parametrize("model_name", ["maint", "mamf"])
def test_scores_are_unchanged(config_file, model_name):
    output_file = config_file.with_name("output.csv")
    invoke_command("score", config_file, "--model", model_name, "--k", 3, "--at", "2030-01-01", "--output", output_file)
    assert_frame_equal(read_csv(output_file), read_csv(config_file.with_name(f"{model_name}-lists.csv")), rtol=1e-4)

    recommend_arguments = ("recommend", config_file, "--model", model_name, "--user", "u0001")
    assert len(invoke_command(*recommend_arguments).splitlines()) >= 11
    with pytest.raises(facetrec.InputError, match="pushed before `brands`"):
        invoke_command(*recommend_arguments, "--brand", "Elm")


def test_erasure_deletes_a_version_that_contains_the_user(config_file, layout):
    users_file = config_file.with_name("users.csv")
    output_file = config_file.with_name("output.csv")
    config_file.with_name("erase.csv").write_text("user\nu0001\n")
    config_file.write_text(config_file.read_text() + "\nerase: erase.csv\n")
    pd.DataFrame({"user": ["u0001", "nobody"]}).to_csv(users_file, index=False)
    invoke_command("score", config_file, "--model", "mamf", "--users", users_file, "--output", output_file)
    items_by_user = read_csv(output_file).groupby("user")["item"].agg(list)
    assert items_by_user["u0001"] == items_by_user["nobody"]

    output = invoke_command("refresh", config_file)
    assert "maint: version 1 is in format 1" in output
    assert "mamf: no version is live" in output
    assert find_files_containing(layout.root, ["u0001"]) == set()


def test_retired_settings_are_migrated(config_file):
    config = facetrec.Config.load(config_file)
    assert config.maint.ranker.enabled
    assert config.maint.memory == 50
    assert config.mamf.ranker.candidates == 30
    assert not facetrec.Config(maint={"repeat": False, "evidence": False}).maint.ranker.enabled
    assert facetrec.Config(maint={"preset": "paper", "repeat": True}).maint.scorers.neighbours == 0


def test_report_renders(layout):
    [report_file] = layout.reports_directory.glob("*.json")
    results = [RunResult(**fields) for fields in json.loads(report_file.read_bytes())["models"]]
    assert "day-old histories" in render_report("shop", results)


def test_every_trainable_mamf_weight_is_transferred(config_file, layout):
    version = layout.get_live_version("mamf")
    metadata = read_weights_metadata(version)
    table_ids = {name: np.array(metadata["ids"][index]) for name, index in metadata["tables"].items()}
    table_sizes = {name.split("/")[0]: len(ids) for name, ids in table_ids.items()}
    network = Mamf.from_settings(facetrec.Config.load(config_file).mamf, table_sizes)

    transfer_weights(version, SimpleNamespace(network=network, table_ids=table_ids))
    stored_values = {values.tobytes() for values in read_weights(version).values()}
    assert [weight.name for weight in network.trainable_weights if weight.numpy().tobytes() not in stored_values] == []


def test_serves_retrains_and_rolls_back(config_file, layout):
    with (
        run_model_server(config_file, "--embedded", model_names=("maint", "mamf")) as server,
        facetrec.Client(server.grpc) as client,
    ):
        original_recommendations = client.recommend(HISTORY)
        assert original_recommendations[0].item == "0015"
        assert facetrec.Client(server.rest, "mamf").recommend("u0001")

        # A second set of users after the log's end, so that the gate can compare the candidate with the live model.
        events_file = config_file.with_name("events.csv")
        events = read_csv(events_file)
        later_events = events.assign(user="new " + events["user"], timestamp=events["timestamp"] + 21 * SECONDS_PER_DAY)
        pd.concat([events, later_events]).to_csv(events_file, index=False)
        config = facetrec.Config.load(config_file).model_copy(update={"reviews": None})
        config.maint.ranker.moments = 3000
        config.maint.ranker.index_above = 1  # covers a whole run with the IVF index
        result = facetrec.run(config, progress=False)["maint"]
        assert result.status == "pushed"
        assert result.evaluation.live_version == 1
        wait_until(lambda: server.is_serving(2))
        assert str(client.recommend(HISTORY)[0].reason) == "you put this in the cart"

        invoke_command("rollback", config_file, "--model", "maint")
        wait_until(lambda: server.is_serving(3))
        assert client.recommend(HISTORY) == original_recommendations
    assert layout.get_live_version("maint").name == "3"
