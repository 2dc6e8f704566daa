"""The pipeline image and the Compose file, on a real Docker engine."""

import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest

from facetrec import demo
from facetrec.store.layout import RootLayout
from tests.deploy.docker_engine import DockerEngine, run_docker_engine
from tests.deploy.systems import REPOSITORY_DIRECTORY
from tests.support.servers import wait_until

pytestmark = pytest.mark.deploy

COMPOSE_FILES = (REPOSITORY_DIRECTORY / "deploy/compose.yaml", Path(__file__).with_name("compose.test.yaml"))
IMAGE_UID = 10001
HOST_UID = 4321  # has no account in the image
API_KEY = "a key for the tests alone"


class DemoRun(NamedTuple):
    directory: Path
    output: str


@dataclass
class ComposeProject:
    """The Compose services for a shop whose directory belongs to HOST_UID."""

    engine: DockerEngine
    shop_directory: Path

    def run_compose(self, *arguments, check=True):
        variables = {"SHOP": str(self.shop_directory), "OWNER": f"{HOST_UID}:{HOST_UID}", "FACETREC_API_KEY": API_KEY}
        file_options = [f"--file={file}" for file in COMPOSE_FILES]
        return self.engine.run_docker("compose", *file_options, *arguments, check=check, **variables)


@pytest.fixture(scope="module")
def engine():
    with run_docker_engine() as engine:
        engine.build_base_image()
        with engine.enable_network():
            engine.run_docker("build", "--tag=facetrec", REPOSITORY_DIRECTORY)
        engine.run_docker("image", "prune", "--force")
        yield engine


@pytest.fixture(scope="module")
def demo_run(engine, tmp_path_factory):
    """A copy of the directory that `facetrec demo` wrote in a container, and the command's output."""
    parent_directory = tmp_path_factory.mktemp("docker")
    container = engine.temp_directory.name
    process = engine.run_docker("run", f"--name={container}", "--network=none", "facetrec", "demo", check=False)
    script = f"docker cp {container}:/shop/facetrec-demo - | tar -x -C {parent_directory}; docker rm {container}"
    engine.run_command("sh", "-c", script)
    assert process.returncode == 0, process.stdout + process.stderr
    return DemoRun((parent_directory / "facetrec-demo").rename(parent_directory / "shop"), process.stdout)


@pytest.fixture
def project(engine, tmp_path):
    project = ComposeProject(engine, tmp_path / "shop")
    yield project
    print(project.run_compose("logs").stdout)
    project.run_compose("down", "--remove-orphans")


def set_owner_to_host_user(directory):
    for path in (directory, *directory.rglob("*")):
        os.chown(path, HOST_UID, HOST_UID)


def get_owner_uids(directory):
    return {path.stat().st_uid for path in directory.rglob("*")}


def send_request(engine, path, body=None, api_key=API_KEY):
    """Call the shop API at its published port. Returns the status, which is 0 without a response, and the JSON body."""
    options = ["-s", "--max-time", "30", "--write-out", "\n%{http_code}"]
    options += ["--header", f"Authorization: Bearer {api_key}"]
    if body:
        options += ["--json", json.dumps(body)]
    output = engine.run_command("curl", *options, f"http://127.0.0.1:8080{path}", check=False).stdout
    response_text, _, status = output.rpartition("\n")
    return int(status), json.loads(response_text or "null")


def test_demo_runs_as_image_user(demo_run):
    layout = RootLayout(str(demo_run.directory / "runs"))
    for model_name in ("maint", "mamf"):
        assert f"{model_name}: pushed" in demo_run.output
        assert layout.get_live_version(model_name)
    assert get_owner_uids(demo_run.directory) == {IMAGE_UID}


def test_image_has_tfx_1_21_and_s3fs(engine):
    script = "import s3fs; from importlib.metadata import version; print(version('tfx'))"
    assert engine.run_docker("run", "--rm", "--entrypoint=python", "facetrec", "-c", script).stdout == "1.21.0\n"


def test_compose_serves_demo_shop(engine, project, demo_run):
    shutil.copytree(demo_run.directory, project.shop_directory)
    set_owner_to_host_user(project.shop_directory)
    assert "maint: unchanged" in project.run_compose("run", "--rm", "pipeline").stdout
    project.run_compose("up", "--detach", "shop")

    def get_model_response():
        """Return the API's response, or None if it failed or came from the fallback."""
        time.sleep(1)  # leaves the CPU to the server that is starting
        status, response = send_request(engine, "/users/u0001/recommendations?k=5")
        return response if status == 200 and not response["fallback"] else None

    wait_until(get_model_response, timeout_seconds=600)
    first_response = get_model_response()
    assert len(first_response["items"]) == 5
    assert all(item["title"] for item in first_response["items"])
    assert send_request(engine, "/users/u0001/recommendations", api_key="an incorrect API key")[0] == 401
    event = {"user": "u0001", "item": first_response["items"][0]["item"], "behavior": "buy"}
    assert send_request(engine, "/events", [event])[0] == 200
    assert get_model_response()["items"] != first_response["items"]

    def is_serving_newer_version():
        response = get_model_response()
        return response is not None and response["version"] > first_response["version"]

    # The running containers load a version that another container publishes.
    items_file = project.shop_directory / "items.csv"
    items_file.write_text(items_file.read_text() + "new,A kettle,A new kettle,Kitchen|Kettle,Elm,True,A kettle,20,1\n")
    project.run_compose("run", "--rm", "pipeline", "refresh", "facetrec.yaml")
    wait_until(is_serving_newer_version)

    project.run_compose("stop", "--timeout=60")
    containers = map(json.loads, project.run_compose("ps", "--all", "--format=json").stdout.splitlines())
    assert {container["Service"]: container["ExitCode"] for container in containers} == {"serving": 0, "shop": 0}
    assert get_owner_uids(project.shop_directory) == {HOST_UID}


def test_serving_fails_before_first_run_and_pipeline_still_trains(project):
    config_file = demo.write_shop(project.shop_directory, user_count=200, item_count=60)
    config_file.write_text("events: {path: events.csv, target: buy}\nmaint: {preset: paper, epochs: 1}\n")
    set_owner_to_host_user(project.shop_directory)
    process = project.run_compose("up", "--detach", "serving", check=False)
    assert process.returncode != 0
    assert "runs/serving" in process.stderr
    assert not (project.shop_directory / "runs").exists()

    assert "maint: pushed" in project.run_compose("run", "--rm", "pipeline").stdout
    assert 'base_path: "/models/maint"' in (project.shop_directory / "runs/serving/models.config").read_text()
    assert get_owner_uids(project.shop_directory) == {HOST_UID}
