"""The options, output and errors of `init` and `check`."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from facetrec.cli import main
from facetrec.config.config import Config
from tests.support.environment import get_clean_environment

TIMESTAMP = 1_700_000_000
EVENTS_CSV = "visitorid,product_id,event_type,ts,price\n" + "".join(
    f"{user},{item},{behavior},{TIMESTAMP + offset_seconds},9\n"
    for user, item, behavior, offset_seconds in [
        ("u", "a", "View", 0),
        ("u", "a", "View", 0),
        ("u", "a", "view", 1),
        ("u", "a", "Purchase", 2),
        ("u", "b", "view", 3),
        ("v", "c", "purchase", 4),
        ("v", "c", "view", 5),
        ("v", "a", "view", 86400),
    ]
)
REVIEWS_CSV = f"user,item,stars,time,text\nu,a,2,{TIMESTAMP},\nu,a,4,{TIMESTAMP + 1},good\nv,a,5,{TIMESTAMP},\n"
PRODUCTS_CSV = "id,name,type,rating,created_at\na,Lamp,x,4,2020-01-01\nz,Rug,y,3,2020-01-01\n"
EXAMPLE_CONFIG_FILES = sorted(Path(__file__).parents[3].glob("examples/*.yaml"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory with a small shop's files."""
    monkeypatch.chdir(tmp_path)
    Path("events.csv").write_text(EVENTS_CSV)
    Path("reviews.csv").write_text(REVIEWS_CSV)
    Path("products.csv").write_text(PRODUCTS_CSV)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs a command, checks its exit code, and returns its output with spaces collapsed."""

    def run(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["facetrec", *map(str, arguments)])
        with pytest.raises(SystemExit) as system_exit:
            main()
        output = re.sub(" +", " ", "".join(capsys.readouterr()))
        assert system_exit.value.code == exit_code, output
        return output

    return run


def read_generated_config():
    return yaml.safe_load(Path("facetrec.yaml").read_bytes())


def read_all_files():
    return {file: file.read_bytes() for file in Path().iterdir()}


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "facetrec.yaml", "--rejects", "events.csv"],
        ["check", "facetrec.yaml", "--rejects", "link.csv"],
        ["check", "facetrec.yaml", "--rejects", "facetrec.yaml"],
        ["init", "*.csv", "--force", "--output", "events.csv"],
        ["compile", "facetrec.yaml", "--image", "any", "--output", "facetrec.yaml"],
        ["score", "facetrec.yaml", "--block", "products.csv", "--output", "products.csv"],
    ],
    ids=" ".join,
)
def test_output_path_that_is_an_input_is_an_error(run_command, arguments):
    run_command("init", "events.csv")
    Path("link.csv").hardlink_to("events.csv")
    original_files = read_all_files()
    assert "is an input" in run_command(*arguments, exit_code=2)
    assert read_all_files() == original_files


def test_init_classifies_the_files_of_a_directory(run_command):
    Path("users.csv").write_text("id,name\nu,Ursula\n")
    Path("README").write_text("Columns: user,item,category,and more\nThat is all.\n")
    output = run_command("init", ".")
    assert read_generated_config() == {
        "version": 1,
        "root": "runs",
        "events": {"path": "events.csv", "target": "purchase"},
        "reviews": {"path": "reviews.csv", "scale": [1, 5]},
        "items": {"path": "products.csv", "complete": False},
    }
    assert output.count("# Skipped") == 2


def test_init_keys_the_catalogue_by_the_item_column_of_the_log(run_command):
    Path("events.csv").write_text(EVENTS_CSV.replace("product_id", "sku"))
    Path("products.csv").write_text("id,sku\n1,a\n2,b\n3,c\n")
    run_command("init", "events.csv", "products.csv")
    assert "3 (100.0%) are in the catalogue" in run_command("check", "facetrec.yaml")


def test_check_prints_columns_and_statistics(run_command):
    run_command("init", "*.csv")
    output = run_command("check", "facetrec.yaml")
    for expected in [
        "user = visitorid, item = product_id, behavior = event_type, timestamp = ts",
        "not used price",
        "8 read, 7 used, 1 duplicates",
        "users 2; the most active, 'u', has 4 rows",
        "items 3, of which 1 (33.3%) are in the catalogue",
        "2023-11-14 22:13:20 to 2023-11-15 22:13:20 UTC",
        "view 5 71.4% 25.0% of its user and item pairs convert",
        "purchase 2 28.6% the target; 2 users",
        "3 read, 2 used, 1 repeated ratings",
        "4 to 5, mean 4.50",
    ]:
        assert expected in output


def test_check_reports_similar_names_and_escapes_control_characters(run_command):
    Path("events.csv").write_text(EVENTS_CSV + f"u ,a,view.,{TIMESTAMP},1\nu,a,\x1b[2J,{TIMESTAMP},1\n")
    run_command("init", "events.csv")
    output = run_command("check", "facetrec.yaml")
    assert "'view.' looks like 'view'" in output
    assert "such as 'u '" in output
    assert "\x1b" not in output


def test_check_fails_on_data_that_would_fail_a_run(run_command):
    Path("facetrec.yaml").write_text("events: {path: events.csv, target: buy}")
    assert "set `target` to one of 'view' (6), 'purchase' (2)" in run_command("check", "facetrec.yaml", exit_code=2)
    Path("events.csv").write_text(EVENTS_CSV + "=u,a,buy\n")
    output = run_command("check", "facetrec.yaml", "--rejects", "out.csv", exit_code=2)
    assert "1 of 9 rows of events can't be used" in output
    _, *rejects = csv.reader(Path("out.csv").read_text().splitlines())
    assert rejects == [[str(Path("events.csv").resolve()), "10", "wrong number of fields", "'=u,a,buy"]]


def test_check_reports_a_truncated_read(run_command):
    Path("events2.csv").write_text(EVENTS_CSV)
    run_command("init", "events*.csv")
    assert read_generated_config()["events"]["path"] == "events*.csv"
    assert "8 read from the start" in run_command("check", "facetrec.yaml", "--rows", 5)


def test_init_overwrites_a_config_only_with_force(run_command):
    Path("facetrec.yaml").write_text("existing")
    assert "--force" in run_command("init", "events.csv", exit_code=2)
    assert read_generated_config() == "existing"
    run_command("init", "events.csv", "--force", "--target", "VIEW")
    assert read_generated_config()["events"]["target"] == "view"


@pytest.mark.parametrize("name", ["007", "a: b # c", "x\ny: 1", "商品 [1], 'z'", "no"])
def test_file_and_behavior_names_round_trip_through_yaml(run_command, name):
    rows = f'u,a,view,{TIMESTAMP}\nu,b,view,{TIMESTAMP}\nu,a,"{name}",{TIMESTAMP}\n'
    Path(name).write_text("user,item,event,time\n" + rows, encoding="utf-8")
    assert "A GUESS" in run_command("init", name, "--output", "configs/shop.yaml")
    source = Config.load("configs/shop.yaml").events
    assert source.path == str(Path(name).resolve())
    assert source.target == name


@pytest.mark.parametrize(
    ("content", "flag", "value"),
    [
        (f"who,item,event,time\nu,a,buy,{TIMESTAMP}\n", "--column", "user=who"),
        (f"user,thing,event,time\nu,a,buy,{TIMESTAMP}\n", "--column", "item=thing"),
        (f"u,a,buy,{TIMESTAMP}\n", "--header", "user,item,behavior,timestamp"),
        (f"user,item,time\nu,a,{TIMESTAMP}\n", "--behavior", "buy"),
        (f"user,item,event,time\né,a,buy,{TIMESTAMP}\n", "--encoding", "cp1252"),
        ("user,item,event,time\nu,a,buy,1/2/2024\n", "--time-format", "%d/%m/%Y"),
    ],
)
def test_init_error_names_the_required_option(run_command, content, flag, value):
    Path("log.csv").write_text(content, encoding="cp1252")
    assert flag in run_command("init", "log.csv", "products.csv", exit_code=2)
    run_command("init", "log.csv", "products.csv", flag, value)
    output = run_command("check", "facetrec.yaml")
    assert "1 read, 1 used" in output
    assert "1 (100.0%) are in the catalogue" in output


def test_init_error_suggests_no_option_for_a_key_in_a_file_name(run_command):
    assert "--header" not in run_command("init", "`header`.csv", exit_code=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "no file at absent.csv"),
        (["empty.csv"], "no rows"),
        (["events.csv", "--target", "buy"], "No event has the target behaviour 'buy'"),
        (["events.csv", "--column", "user=who"], "None of the files has a column 'who'"),
        (["events.csv", "--column", "usr=who"], "Can't use 'usr'"),
        (["events.csv", "--encoding", "klingon"], "not a text encoding"),
    ],
)
def test_init_writes_no_config_for_invalid_input(run_command, arguments, message):
    Path("empty.csv").touch()
    assert message in run_command("init", *arguments, exit_code=2)
    assert not Path("facetrec.yaml").exists()


def test_target_option_turns_ratings_into_behaviors(run_command):
    run_command("init", "reviews.csv", "--target", "5.0")
    assert read_generated_config()["events"] == {"path": "reviews.csv", "target": "5"}


def test_help_init_and_check_do_not_import_tensorflow():
    for arguments in (["--help"], ["init", "*.csv"], ["check", "facetrec.yaml"]):
        command = [sys.executable, "-X", "importtime", "-m", "facetrec", *arguments]
        process = subprocess.run(command, capture_output=True, text=True, check=True, env=get_clean_environment())
        assert "facetrec.cli" in process.stderr
        assert not re.search("tensorflow|apache_beam|tfx", process.stderr)
    assert "pyarrow" in process.stderr  # which shows that `check` read the files


@pytest.mark.parametrize("config_file", EXAMPLE_CONFIG_FILES, ids=lambda file: file.stem)
def test_example_configs_are_valid(config_file):
    assert Config.load(config_file).models


@pytest.mark.parametrize(
    ("dataset_name", "expected_texts"),
    [
        ("amazon2014_instruments", ["10,261 used", "users 1,429", "items 900"]),
        ("amazon2018_magazines", ["2,375 read", "73 repeated", "items 157, of which 151", "items 2,320"]),
        ("ml-100k", ["100,000 used", "users 943", "1,682 (100.0%) are in the catalogue"]),
        ("retailrocket", ["97,381 used", "transaction 9,551 9.8% the target"]),
        ("taobao", ["84,475 used", "buy 1,750 2.1% the target; 559 users", "1 wrong number of fields"]),
    ],
)
def test_public_datasets_give_their_known_counts(run_command, shared, dataset_name, expected_texts):
    run_command("init", shared / "data" / dataset_name)
    output = run_command("check", "facetrec.yaml")
    assert [text for text in expected_texts if text not in output] == []


def test_format_samples_have_no_rejected_rows(run_command, shared):
    sample_files = [file for file in (shared / "data" / "formats").iterdir() if file.suffix != ".txt"]
    assert sample_files
    for sample_file in sample_files:
        run_command("init", sample_file, "--force")
        assert "rejected none" in run_command("check", "facetrec.yaml")
