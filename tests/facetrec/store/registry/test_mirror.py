import pytest

from facetrec import InputError
from facetrec.store.io import local_copy
from facetrec.store.io.atomic import remove_path
from facetrec.store.layout import RootLayout
from facetrec.store.registry.mirror import mirror_versions
from facetrec.store.version_files import GRAPH_FILE
from tests.support.memory_bucket import VERSION_FILES, list_version_files, publish_and_prune, read_model_config


def test_mirror_tracks_versions_and_labels(bucket_layout):
    mirror = RootLayout("mirror")
    with pytest.raises(InputError, match="No model"):
        mirror_versions(bucket_layout, mirror)
    for content in "abcd":
        publish_and_prune(bucket_layout, content)
        new_copies = mirror_versions(bucket_layout, mirror)
        assert [(version / GRAPH_FILE).read_text() for version in new_copies] == [content]
    (bucket_layout.get_serving_directory("maint") / "5" / GRAPH_FILE).write_text("incomplete")
    assert not mirror_versions(bucket_layout, mirror)
    assert list_version_files(mirror) == {3: VERSION_FILES, 4: VERSION_FILES}
    model_config = read_model_config(mirror)
    assert model_config.base_path == "/models/maint"
    assert model_config.version_labels == {"stable": 3, "canary": 4}


def test_target_cannot_be_a_root_or_a_bucket(bucket_layout):
    publish_and_prune(bucket_layout, "a")
    publish_and_prune(RootLayout("runs"), "local")
    with pytest.raises(InputError, match="is not a mirror"):
        mirror_versions(bucket_layout, RootLayout("runs"))
    with pytest.raises(InputError, match="must be a local directory"):
        mirror_versions(bucket_layout, RootLayout("memory://mirror"))


def test_version_removed_during_download_is_discarded(bucket_layout, monkeypatch):
    publish_and_prune(bucket_layout, "a")
    download_directory = local_copy.download_directory

    def download_then_remove(source, target):
        download_directory(source, target)
        remove_path(source)

    monkeypatch.setattr(local_copy, "download_directory", download_then_remove)
    with pytest.raises(FileNotFoundError):
        mirror_versions(bucket_layout, RootLayout("mirror"))
    assert not list_version_files(RootLayout("mirror"))
