import shutil

import pytest

from tests.support.servers import run_model_server
from tests.support.toy_recommender import ToyRecommender, save_toy_model

EVENTS_CSV = """\
user,item,behavior,timestamp
007,007,view,1700000000
007,7,buy,1700000060
007,7,buy,1700000060
7,NA,view,1700000000
"a,""b",e,view,1700000005
"""


@pytest.fixture(scope="session")
def toy_model_directory(tmp_path_factory):
    return save_toy_model(tmp_path_factory.mktemp("toy"), ToyRecommender())


@pytest.fixture(scope="session")
def create_toy_project(toy_model_directory, tmp_path_factory):
    """A factory of directories that hold `facetrec.yaml`, a few events, and the toy model as version 1."""

    def create_project():
        directory = tmp_path_factory.mktemp("project")
        shutil.copytree(toy_model_directory, directory / "runs/serving/maint/1")
        (directory / "events.csv").write_text(EVENTS_CSV)
        (directory / "facetrec.yaml").write_text("events: {path: events.csv, target: buy}\n")
        return directory

    return create_project


@pytest.fixture(scope="session")
def shop_server(shop):
    """The embedded server, with both models of the demo shop."""
    with run_model_server(shop.config_file, "--embedded", model_names=("maint", "mamf")) as server:
        yield server
