import pytest
from typer.testing import CliRunner

from facetrec import Config
from facetrec.cli.app import app
from facetrec.components.push import erasure
from facetrec.components.push.pusher import push_model
from facetrec.components.push.rollback import rollback_model
from facetrec.pipeline import retention
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.results import RunResult
from facetrec.store.version_files import GRAPH_FILE
from tests.support.memory_bucket import publish_stub, read_model_config


@pytest.fixture
def config(tmp_path):
    (tmp_path / "facetrec.yaml").write_text("events: {path: events.csv, target: buy}\nroot: .\nkeep: 2\n")
    return Config.load(tmp_path / "facetrec.yaml")


@pytest.fixture
def layout(config):
    return RootLayout(config.root)


def read_version_contents(layout):
    """Map each version number to the content that `publish_stub` gave it."""
    return {int(version.name): (version / GRAPH_FILE).read_text() for version in layout.list_versions("maint")}


def read_label_contents(layout):
    """Map each label in `models.config` to the content of its version."""
    model_config = read_model_config(layout)
    assert (model_config.name, model_config.base_path) == ("maint", "/models/maint")
    contents = read_version_contents(layout)
    return {label: contents[number] for label, number in model_config.version_labels.items()}


def test_each_rollback_restores_the_preceding_training(config, layout):
    for content, training in zip("abbcc", (1, 2, 2, 4, 4), strict=True):
        publish_stub(layout, content, training=training)
    assert rollback_model(config, "maint")[0] == 2
    assert read_label_contents(layout) == {"stable": "b", "canary": "b"}
    assert rollback_model(config, "maint") == (1, layout.get_serving_directory("maint") / "7")
    assert read_version_contents(layout)[7] == "a"


def test_keep_and_labels_count_trainings_not_refreshes(layout):
    for training, content in enumerate("abcdefg", 1):
        publish_stub(layout, content, training=training)
    for _ in range(6):
        publish_stub(layout, "g", training=7)
        versions.prune_versions(layout, "maint", keep=3)
    assert read_version_contents(layout) == {5: "e", 6: "f", 13: "g"}
    assert read_label_contents(layout) == {"stable": "f", "canary": "g"}


def test_pruning_keeps_the_newest_trainings_and_the_rollback_target(config, layout):
    for content in "abcd":
        publish_stub(layout, content)
    rollback_model(config, "maint")
    assert list(read_version_contents(layout)) == [2, 3, 4, 5]  # a server may still have a label on 3
    for execution_id in (8, 9, 10):
        (layout.artifacts_directory / "maint_Trainer" / "model" / str(execution_id)).mkdir(parents=True)
    versions.prune_versions(layout, "maint", keep=2)
    retention.prune_artifacts(layout, config)
    assert read_version_contents(layout) == {2: "b", 4: "d", 5: "c"}
    assert {path.name for path in layout.artifacts_directory.glob("*/*/*")} == {"9", "10"}


def test_directory_without_manifest_is_not_a_version_and_numbers_are_not_reused(layout):
    for content in "ab":
        publish_stub(layout, content)
    (layout.get_serving_directory("maint") / "3").mkdir()
    for command in ("models", "rollback"):
        assert CliRunner().invoke(app, [command, str(layout.root / "facetrec.yaml")]).exit_code == 0
    assert read_version_contents(layout) == {1: "a", 2: "b", 4: "a"}
    erasure.delete_versions(layout, "maint", layout.list_numbered_directories("maint"))
    publish_stub(layout, "c")
    assert read_version_contents(layout) == {5: "c"}


def test_model_that_fails_the_serving_check_is_not_pushed(config, layout, shop):
    passed = RunResult.load(shop.layout, "maint")
    result = push_model(
        config,
        "maint",
        passed.fingerprint,
        passed.data,
        passed.evaluation,
        (passed.training, passed.refit),
        shop.layout.get_live_version("maint"),
        ["a weight is NaN"],
    )
    assert result.status == "refused"
    assert "a weight is NaN" in result.reason
    assert layout.get_live_version("maint") is None
