"""A running TF Serving follows `models.config`. `SimulatedServer` has the rules of its `ServerCore::ReloadConfig`."""

import pytest

from facetrec.components.push.refresh import refresh_models
from facetrec.components.push.rollback import rollback_model
from facetrec.config.shop import ShopSettings
from facetrec.store.io import local_copy
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.registry.manifest import Manifest
from facetrec.store.registry.mirror import mirror_versions
from facetrec.store.version_files import GRAPH_FILE
from tests.support.memory_bucket import publish_stub, read_model_config


class SimulatedServer:
    """TF Serving with `--allow_version_labels_for_unavailable_models`."""

    def __init__(self, layout):
        self._layout = layout
        self._config = read_model_config(layout)

    @property
    def labels(self):
        return dict(self._config.version_labels)

    def list_loaded_versions(self):
        """Apply the accepted config's version policy to the directories, of which only those with a graph load."""
        directories = list(filter(local_copy.list_relative_paths, self._layout.list_numbered_directories("maint")))
        policy = self._config.model_version_policy
        if policy.HasField("specific"):
            directories = [directory for directory in directories if int(directory.name) in policy.specific.versions]
        elif not policy.HasField("all"):
            directories = directories[-max(policy.latest.num_versions, 1) :]
        return [int(directory.name) for directory in directories if (directory / GRAPH_FILE).exists()]

    def reload_config(self):
        """Accept the root's config, unless it moves a label to a version that is not loaded."""
        config = read_model_config(self._layout)
        moved_to = {number for label, number in config.version_labels.items() if self.labels[label] != number}
        if moved_to <= set(self.list_loaded_versions()):
            self._config = config


@pytest.fixture(params=["bucket", "local"])
def config(bucket_config, request):
    return bucket_config.model_copy(update={"root": "runs"}) if request.param == "local" else bucket_config


@pytest.fixture
def layout(config):
    layout = RootLayout(config.root)
    publish_stub(layout, "a")
    versions.update_model_config(layout)
    return layout


def publish_step(config, layout, step, server=None):
    """Publish as a rollback, a refresh of some labels, or else a training whose content is `step`."""
    if step == "rollback":
        rollback_model(config, "maint")
        return
    labels = versions.get_version_labels(layout, "maint")
    if isinstance(step, str):
        publish_stub(layout, step)
    else:
        for manifest in [Manifest.load(labels[label]) for label in step]:
            publish_stub(layout, manifest.fingerprint.data, training=manifest.training)
    if server:  # the previous labels are still served while the new versions load
        assert set(server.labels.values()) <= set(server.list_loaded_versions())
    versions.prune_versions(layout, "maint", config.keep, labels.values())


BOTH_LABELS = ("stable", "canary")
STEPS = ["b", "c", BOTH_LABELS, "d", ("canary",), ("canary",), BOTH_LABELS, "e", "rollback", "f", "g", BOTH_LABELS]


@pytest.mark.parametrize("steps_per_reload", [1, 3, len(STEPS)])
def test_server_follows_the_labels_even_after_missed_reloads(config, layout, steps_per_reload):
    server = SimulatedServer(layout)
    for step_number, step in enumerate(STEPS, 1):
        publish_step(config, layout, step, server if steps_per_reload == 1 else None)
        if step_number % steps_per_reload == 0:
            server.reload_config()
            labelled_versions = versions.get_version_labels(layout, "maint")
            assert server.labels == {label: int(version.name) for label, version in labelled_versions.items()}
            assert set(server.labels.values()) <= set(server.list_loaded_versions())


def test_server_loads_only_the_current_and_the_previous_labelled_versions(config, layout):
    for step in ("b", "c", "d", "e", BOTH_LABELS):
        publish_step(config, layout, step)
    assert len(layout.list_versions("maint")) == 7
    assert SimulatedServer(layout).list_loaded_versions() == [4, 5, 6, 7]


def test_server_loads_the_version_that_a_variant_requests(config, layout):
    for step in ("b", "c", "d", "e"):
        publish_step(config, layout, step)
    assert 1 not in SimulatedServer(layout).list_loaded_versions()

    refresh_models(config.model_copy(update={"shop": ShopSettings(variants={"old": {"version": 1}, "live": {}})}))
    publish_step(config, layout, BOTH_LABELS)
    mirror = RootLayout("mirror")
    mirror_versions(layout, mirror)
    assert 1 in SimulatedServer(layout).list_loaded_versions()
    assert 1 in SimulatedServer(mirror).list_loaded_versions()

    refresh_models(config)
    assert SimulatedServer(layout).list_loaded_versions() == [4, 5, 6, 7]
