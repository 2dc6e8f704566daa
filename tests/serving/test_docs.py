"""Runs the documentation's examples on the demo shop. Only the ports are changed."""

import json
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from facetrec import Client
from facetrec.cli.app import app
from tests.support.docs import extract_code_blocks
from tests.support.environment import get_clean_environment
from tests.support.servers import RunningServer, find_free_port, wait_until
from tests.support.shop_site import run_shop_command

requires_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


def replace_server_urls(code, server):
    return code.replace("http://127.0.0.1:8501", server.rest).replace("grpc://127.0.0.1:8500", server.grpc)


def run_shell_command(command):
    return subprocess.check_output(command, shell=True, env=get_clean_environment())


def run_cli_command(command):
    """Run a `facetrec ...` command line in this process, and return its output."""
    result = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def read_user_events(user):
    events = pd.read_csv("events.csv", dtype={"item": str}).query("user == @user")
    return events[["item", "behavior", "timestamp"]].to_numpy().tolist()


@pytest.fixture
def shop_working_directory(shop, tmp_path, monkeypatch):
    """Change to a temporary directory that has a copy of the demo shop's config, and links to its other files."""
    for path in shop.directory.iterdir():
        if path != shop.config_file:
            (tmp_path / path.name).symlink_to(path)
    shutil.copy(shop.config_file, tmp_path)
    monkeypatch.chdir(tmp_path)


@requires_curl
def test_serving_curl_examples(shop_server):
    for command in extract_code_blocks("serving.md", "sh", "curl"):
        response = json.loads(run_shell_command(replace_server_urls(command, shop_server)))
        assert response.keys() & {"predictions", "model_version_status", "metadata"}, response
        for prediction in response.get("predictions", []):
            if isinstance(prediction, float):
                assert 1 <= prediction <= 5
            else:
                assert all(prediction["items"])


def test_python_examples(shop_working_directory, shop_server):
    code = "\n".join(extract_code_blocks("python.md", "python"))
    namespace = {}
    exec(replace_server_urls(code, shop_server), namespace)
    assert len(namespace["fresh"]) == 10
    assert namespace["rated"]["prediction"].between(1, 5).all()


def test_batch_scoring_examples(shop_working_directory):
    for command in extract_code_blocks("batch.md", "sh", "facetrec"):
        assert re.match(r"Wrote [1-9]| *rank +item +title", run_cli_command(command))


def test_history_export_example(shop_working_directory):
    [command] = extract_code_blocks("deployment.md", "sh", "facetrec histories")
    run_cli_command(command)
    record = pd.read_json("histories.jsonl", lines=True).set_index("user").loc["u0001"]
    exported_events = zip(record["items"], record["behaviors"], record["timestamps"], strict=True)
    assert sorted(map(list, exported_events)) == sorted(read_user_events("u0001"))


@requires_curl
def test_shop_api_examples(shop, tmp_path, monkeypatch):
    """The shop API starts its own model server. It gets a copy of the root, because it writes there."""
    for file in shop.directory.glob("*.csv"):
        shutil.copy(file, tmp_path)
    shutil.copytree(shop.layout.get_serving_directory("maint"), tmp_path / "runs/serving/maint")
    monkeypatch.chdir(tmp_path)
    Path("facetrec.yaml").write_text(shop.config_file.read_text() + "shop: {timeout: 60}\n")
    rest_port = find_free_port()
    model_url = f"http://127.0.0.1:{rest_port}"

    with run_shop_command("facetrec.yaml", f"--rest-port={rest_port}", "--grpc-port=0") as (api, process):
        commands = extract_code_blocks("shop.md", "sh", "curl")
        bodies = [run_shell_command(command.replace("http://127.0.0.1:8080", api.url)) for command in commands]
        recommendations_body, events_body, _, patch_body, *other_recommendation_bodies = bodies
        assert json.loads(events_body)["stored"] == 1
        assert json.loads(patch_body)["available"] is False
        for response in map(json.loads, (recommendations_body, *other_recommendation_bodies)):
            assert not response["fallback"]
            assert response["items"]
            assert all(entry["title"] for entry in response["items"])

        posted_event = api.get("/users/u0001/history")[-1]
        history = [*read_user_events("u0001"), ("0019", "cart", posted_event["timestamp"])]
        [top_item] = api.get_items("/users/u0001/recommendations?k=1")
        api.call("PATCH", f"/items/{top_item}", {"available": False})
        # The two requests have slightly different times, which may reorder close scores: compare 5 items with 8.
        expected = Client(model_url).recommend(history, 8, now=time.time(), blocked=["0007", top_item])
        recommended_items = api.get_items("/users/u0001/recommendations?k=5")
        assert len(recommended_items) == 5
        assert set(recommended_items) <= {item for item, _ in expected}
        process.kill()

    # The model server exits when its parent is killed.
    model_server = RunningServer(model_url, "", process)
    wait_until(lambda: not model_server.is_serving(), timeout_seconds=30)
    [impact_command] = extract_code_blocks("shop.md", "sh", "facetrec impact")
    assert "(split " in run_cli_command(impact_command)
