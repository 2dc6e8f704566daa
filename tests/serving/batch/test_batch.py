"""The commands `score`, `histories` and `recommend`, on the toy model."""

import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from facetrec import InputError
from facetrec.cli.app import app
from facetrec.serving.batch import scoring
from tests.support.toy_recommender import TOY_ITEM_IDS


@pytest.fixture
def project(create_toy_project, monkeypatch):
    """The directory of a new toy project, which is also the working directory."""
    directory = create_toy_project()
    monkeypatch.chdir(directory)
    return directory


def run_command(command, *options):
    return CliRunner().invoke(app, [command, "facetrec.yaml", *options], catch_exceptions=False).output


def score_to_csv(*options):
    """Run `facetrec score --output out.csv`, and return the recommended items by user."""
    run_command("score", "--output", "out.csv", *options)
    recommendations = pd.read_csv("out.csv", dtype={"user": str, "item": str}, keep_default_na=False)
    return {user: rows["item"].tolist() for user, rows in recommendations.groupby("user")}


def append_text(file, text):
    file.write_text(file.read_text() + text)


@pytest.mark.parametrize(
    ("output_name", "read_output"),
    [
        ("out.csv", lambda path: pd.read_csv(path, dtype={"user": str, "item": str})),
        ("out.jsonl", lambda path: pd.read_json(path, lines=True, dtype=False)),
        ("out.parquet", pd.read_parquet),
        ("parts", pd.read_parquet),
    ],
)
def test_all_output_formats_have_the_same_rows(project, monkeypatch, output_name, read_output):
    monkeypatch.setattr(scoring, "MAX_USER_TASK_ROWS", 4)
    assert "Wrote 6 rows" in run_command("score", "--k", "2", "--at", "last-event", "--output", output_name)
    recommendations = read_output(project / output_name)
    assert list(recommendations) == ["user", "item", "rank", "score"]
    event_counts = {"007": 2, "7": 1, 'a,"b': 1}  # after deduplication
    assert recommendations.to_numpy().tolist() == [
        [user, TOY_ITEM_IDS[index], index + 1, 100 - index + event_count]
        for user, event_count in event_counts.items()
        for index in (0, 1)
    ]
    assert not list(project.glob(".*"))


@pytest.mark.parametrize(
    ("options", "elapsed_minutes"), [([], 1), (["--at", "2023-11-14T22:23:20"], 10), (["--at", "last-event"], 0)]
)
def test_query_time_defaults_to_the_log_end(project, options, elapsed_minutes):
    expected_score = 101 + elapsed_minutes
    run_command("score", "--k", "1", "--output", "out.csv", *options)
    assert pd.read_csv("out.csv", dtype={"user": str}).set_index("user")["score"]["7"] == expected_score
    assert run_command("recommend", "--user", "7", "--k", "1", *options).split()[-1] == str(expected_score)


def test_each_requested_user_is_scored_once_with_or_without_a_history(project):
    append_text(project / "facetrec.yaml", "partitions: 7\n")
    new_users = [f"new{index}" for index in range(20)]
    (project / "users.csv").write_text("\n".join(["user", "007", "NA", "007", *new_users, ""]))
    items_by_user = score_to_csv("--users", "users.csv", "--k", "2", "--exclude", "seen")
    assert items_by_user.pop("007") == TOY_ITEM_IDS[2:4]
    assert items_by_user == dict.fromkeys(["NA", *new_users], TOY_ITEM_IDS[:2])


def test_first_event_of_a_very_long_history_is_still_excluded(project):
    append_text(project / "events.csv", "".join(f"007,f,view,{1700001000 + index}\n" for index in range(30_000)))
    assert score_to_csv("--exclude", "seen")["007"] == TOY_ITEM_IDS[2:5]


def test_filters_apply_before_top_k(project):
    (project / "block.csv").write_text("item\n007\n")
    (project / "allow.csv").write_text("item\n007\n7\ne\n")
    assert score_to_csv("--k", "2", "--block", "block.csv", "--category", "a")["7"] == ["NA", "e"]
    assert score_to_csv("--block", "block.csv", "--allow", "allow.csv")["7"] == ["7", "e"]


def test_erased_user_has_no_recommendations_and_no_history(project):
    (project / "erase.csv").write_text("user\n007\n")
    append_text(project / "facetrec.yaml", "erase: erase.csv\n")
    assert list(score_to_csv()) == ["7", 'a,"b']
    assert "Nothing is known of '007'" in run_command("recommend", "--user", "007")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--k", "0"], "k must be 1 to 1000"),
        (["--exclude", "cart"], "none, bought or seen"),
        (["--at", "soon"], "--at takes a time"),
        (["--max-per-brand", "0"], "no item could be"),
        (["--users", "absent.csv"], "no file"),
        (["--users", "empty.csv"], "no column for user"),
        (["--allow", "empty.csv"], "`allowed` is empty"),
        (["--pairs", "events.csv"], "not 'mamf'"),
        (["--pairs", "events.csv", "--exclude", "seen"], "can't go with"),
        (["--output", "out.xlsx"], "must end in"),
        (["--output", "events.csv"], "is an input"),
        (["--users", "out.csv"], "is an input"),
        (["--output", "runs"], "exists already"),
    ],
)
def test_invalid_option_raises_input_error_and_keeps_the_previous_output(project, options, message):
    (project / "empty.csv").write_text("item\n")
    (project / "out.csv").write_text("previous output")
    with pytest.raises(InputError, match=message):
        score_to_csv(*options)
    assert (project / "out.csv").read_text() == "previous output"
    assert not list(project.glob(".*"))


def test_rejected_rows_are_counted_and_too_many_prevent_the_output(project):
    append_text(project / "events.csv", "7,e,view,never\n")
    with pytest.raises(InputError, match="1 of 6 rows"):
        score_to_csv()
    assert not (project / "out.csv").exists()
    (project / "facetrec.yaml").write_text("events: {path: events.csv, target: buy, max_rejected: 0.5}")
    assert "1 input rows can't be used" in run_command("score", "--output", "out.csv")


def test_exported_history_keeps_recent_events_and_all_purchases(project):
    append_text(project / "events.csv", "".join(f"007,n{index},view,{1700001000 + index}\n" for index in range(5)))
    run_command("histories", "--length", "2", "--output", "out.jsonl")
    first_record, *other_records = map(json.loads, (project / "out.jsonl").read_text().splitlines())
    assert first_record == {
        "user": "007",
        "items": ["7", "n3", "n4"],
        "behaviors": ["buy", "view", "view"],
        "timestamps": [1700000060, 1700001003, 1700001004],
    }
    assert [record["items"] for record in other_records] == [["NA"], ["e"]]


def test_recommend_prints_titles_without_markup_or_control_characters(project):
    (project / "items.csv").write_text("item,title\nNA,[bold]Mug\x1b[2J\n")
    append_text(project / "facetrec.yaml", "items: {path: items.csv}\n")
    output = run_command("recommend", "--user", "007", "--k", "1", "--exclude", "seen")
    assert output.splitlines()[1].split() == ["1", "NA", "[bold]Mug", "[2J", "100"]


def test_formulas_are_escaped_in_csv_but_not_in_parquet(project):
    append_text(project / "events.csv", "=1+1,7,view,1700000000\n-5,7,view,1700000000\n")
    assert {"'=1+1", "-5"} < score_to_csv().keys()
    run_command("score", "--output", "out.parquet")
    assert {"=1+1", "-5"} < set(pd.read_parquet("out.parquet")["user"])


def test_events_with_unknown_behavior_are_skipped_and_counted(project):
    append_text(project / "events.csv", "7,007,wish,1700000001\n7,7,wish,1700000002\n")
    assert "2 events were skipped" in run_command("score", "--output", "out.csv")
    assert "2 events were skipped" in run_command("recommend", "--user", "7")
    assert score_to_csv("--exclude", "seen")["7"][:2] == ["007", "7"]


def test_format_1_version_respects_the_current_catalogue(project):
    (project / "items.csv").write_text("item,available\n007,no\nNA,yes\ne,yes\n")
    append_text(project / "facetrec.yaml", "items: {path: items.csv, complete: true}\n")
    assert score_to_csv()["7"] == ["NA", "e"]


def test_erasure_matches_numeric_ids_written_as_floats(project):
    append_text(project / "events.csv", "17850.0,7,view,1700000000\n")
    (project / "erase.csv").write_text("user\n17850\n7.0\n")
    append_text(project / "facetrec.yaml", "erase: erase.csv\n")
    assert list(score_to_csv()) == ["007", 'a,"b']
