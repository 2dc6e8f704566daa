"""Publishing and erasure on a root in a bucket, where a directory can't be renamed."""

import itertools

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from facetrec.components.push import erasure
from facetrec.components.push.refresh import refresh_models
from facetrec.store.io import jsonl
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.state.erasure_record import ErasureRecord
from facetrec.store.state.event_log import EventLog
from facetrec.store.version_files import GRAPH_FILE
from tests.support.memory_bucket import VERSION_FILES, list_version_files, publish_and_prune, read_model_config


@pytest.mark.parametrize("successful_upload_count", range(3))
def test_interrupted_upload_is_not_a_version_and_its_number_is_not_reused(
    bucket_config, bucket_layout, monkeypatch, successful_upload_count
):
    publish_and_prune(bucket_layout, "a")
    put_file = MemoryFileSystem.put_file
    upload_indices = itertools.count()

    def put_file_until_disconnect(*arguments):
        if next(upload_indices) >= successful_upload_count:
            raise ConnectionError
        put_file(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(MemoryFileSystem, "put_file", put_file_until_disconnect)
        publish_and_prune(bucket_layout, "b")
    versions.update_model_config(bucket_layout)
    assert bucket_layout.get_live_version("maint").name == "1"
    assert GRAPH_FILE not in list_version_files(bucket_layout)[2]
    assert read_model_config(bucket_layout).version_labels == {"stable": 1, "canary": 1}
    refresh_models(bucket_config)
    assert list_version_files(bucket_layout) == {1: VERSION_FILES}
    publish_and_prune(bucket_layout, "b")
    assert list_version_files(bucket_layout) == {1: VERSION_FILES, 3: VERSION_FILES}


def test_refresh_updates_stale_labels(bucket_config, bucket_layout):
    publish_and_prune(bucket_layout, "a")
    stale_config = bucket_layout.model_config_file.read_text()
    publish_and_prune(bucket_layout, "b")
    bucket_layout.model_config_file.write_text(stale_config)  # as after a kill that followed the publish
    refresh_models(bucket_config)
    assert read_model_config(bucket_layout).version_labels["canary"] == 2


@pytest.mark.parametrize("is_local", [False, True])
def test_publishing_an_existing_number_fails_and_changes_nothing(bucket_config, is_local):
    layout = RootLayout("runs" if is_local else bucket_config.root)
    publish_and_prune(layout, "a")
    with pytest.raises(OSError):
        publish_and_prune(layout, "b", number=1)
    assert list_version_files(layout) == {1: VERSION_FILES}
    assert (layout.get_live_version("maint") / GRAPH_FILE).read_text() == "a"


def test_erasure_reaches_events_in_the_bucket_and_on_each_machine(bucket_config, bucket_layout, tmp_path, monkeypatch):
    event_log = EventLog(bucket_layout)
    segment = event_log.segments_directory / "1-a.jsonl"
    events = [{"user": user, "session": ""} for user in ("erased", "retained")]
    for file in (event_log.active_file, segment):
        jsonl.write_records(file, events)
    with ErasureRecord.edit(bucket_layout) as record:
        record.add_listed_ids(["erased"])
    # The working directory decides a machine's local directory, and the active file is under `tmp_path`.
    for working_directory, file in ((tmp_path / "second", segment), (tmp_path, event_log.active_file)):
        working_directory.mkdir(exist_ok=True)
        monkeypatch.chdir(working_directory)
        erasure.purge_users(bucket_config)
        assert [event["user"] for event in jsonl.read_records(file)] == ["retained"]
