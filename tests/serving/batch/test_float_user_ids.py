"""Where an export writes every user id as a float, both spellings find the user in batch jobs and in a stored model."""

import base64
import shutil

import pandas as pd
import pyarrow as pa
import pytest
from typer.testing import CliRunner

from facetrec import Recommender
from facetrec.cli.app import app
from facetrec.schema.user_id_format import UserIdFormat
from facetrec.store.registry.metadata import read_trained_users
from facetrec.store.version_files import USER_VOCABULARY_FILE


@pytest.mark.parametrize(
    ("exported_ids", "expected_ids"),
    [
        (["1.0", "guest"], ["7.0", "7.0", "007", "7.5", "u7"]),
        (["1", "002"], ["7", "7", "007", "7.5", "u7"]),
        (["1", "1.0"], ["7", "7.0", "007", "7.5", "u7"]),
        ([], ["7", "7.0", "007", "7.5", "u7"]),
    ],
)
def test_only_whole_numbers_take_the_exports_spelling(exported_ids, expected_ids):
    user_id_format = UserIdFormat.from_ids(pa.array(exported_ids, pa.string()))
    ids = ["7", "7.0", "007", "7.5", "u7"]
    assert list(map(user_id_format.convert_id, ids)) == expected_ids
    assert user_id_format.convert_rows(pa.table({"user": ids}))["user"].to_pylist() == expected_ids


def test_score_joins_both_spellings_in_the_log_and_in_the_users_file(create_toy_project, monkeypatch):
    directory = create_toy_project()
    monkeypatch.chdir(directory)
    (directory / "events.csv").write_text("user,item,behavior,timestamp\n12583.0,e,view,1700000000\n")
    (directory / "later.csv").write_text("user,item,behavior,timestamp\n12583,f,view,1700000000\n")
    (directory / "users.csv").write_text("user\n12583\n")
    (directory / "facetrec.yaml").write_text("events: {path: [events.csv, later.csv], target: buy}\npartitions: 4\n")
    options = ["--users=users.csv", "--k=1", "--at=last-event", "--output=out.csv"]
    CliRunner().invoke(app, ["score", "facetrec.yaml", *options], catch_exceptions=False)
    recommendations = pd.read_csv("out.csv", dtype={"user": str})
    assert recommendations[["user", "score"]].to_numpy().tolist() == [["12583.0", 100 + 2]]  # 1 for each event


def test_stored_mamf_finds_a_float_id_by_its_integer_spelling(shop, tmp_path):
    version = tmp_path / "version"
    shutil.copytree(shop.layout.require_live_version("mamf"), version)
    user_count = len(read_trained_users(version))
    encoded_ids = [base64.urlsafe_b64encode(f"{index}.0".encode()).rstrip(b"=") for index in range(user_count)]
    (version / USER_VOCABULARY_FILE).write_bytes(b"\n".join(encoded_ids) + b"\n")
    with Recommender(version) as recommender:
        expected_rating = recommender.rate("3.0", "0005")
        assert recommender.rate("3", "0005") == recommender.rate(3, "0005") == expected_rating
        assert recommender.rate("unknown", "0005") != expected_rating
