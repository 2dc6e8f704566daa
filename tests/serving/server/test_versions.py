"""Which versions the embedded server keeps loaded. The models are fakes; test_protocol.py loads real ones."""

import shutil
import weakref

import pytest
from fsspec.implementations.local import LocalFileSystem
from tensorflow_serving.apis.model_pb2 import ModelSpec

from facetrec.serving.server import versions
from facetrec.serving.server.errors import NotFoundError, VersionLoadingError
from facetrec.serving.server.service import ModelService
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.version_files import MANIFEST_FILE

INVALID_MARKER = "invalid"


class ServerHarness:
    """A `ModelService` on a root in which a test pushes and deletes versions."""

    def __init__(self, root):
        layout = RootLayout(str(root))
        self.manager = versions.VersionManager(layout, "maint")
        self.load_history = []
        self.models_in_memory = weakref.WeakSet()
        self._serving_directory = layout.get_serving_directory("maint")
        self._service = ModelService({"maint": self.manager})

    def push_and_refresh(self, *version_numbers, is_valid=True):
        for number in version_numbers:
            fingerprint = Fingerprint(data=str(number), settings="", code="" if is_valid else INVALID_MARKER)
            manifest = Manifest(model="maint", created=0, fingerprint=fingerprint, trained_until=0, data={}, metrics={})
            manifest_file = self._serving_directory / str(number) / MANIFEST_FILE
            manifest_file.parent.mkdir(parents=True)
            manifest_file.write_text(manifest.model_dump_json())
        self.manager.refresh()

    def delete_versions(self, *version_numbers):
        for number in version_numbers:
            shutil.rmtree(self._serving_directory / str(number))

    def resolve_version(self, number=None, label=None):
        """Return the number of the version that would serve such a request, or None."""
        spec = ModelSpec(name="maint", version={"value": number} if number else None, version_label=label)
        try:
            return self._service.resolve_version(spec).number
        except VersionLoadingError as error:
            error.load_future.result()
            return self.resolve_version(number, label)
        except NotFoundError:
            return None

    def list_versions_in_memory(self):
        return sorted(model.version_number for model in self.models_in_memory)


@pytest.fixture
def server(tmp_path, monkeypatch):
    harness = ServerHarness(tmp_path)

    class FakeModel:
        def __init__(self, directory, busy):
            self.version_number = int(directory.name)
            self.is_valid = Manifest.load(directory).fingerprint.code != INVALID_MARKER
            harness.load_history.append(self.version_number)
            harness.models_in_memory.add(self)

    monkeypatch.setattr(versions, "LoadedModel", FakeModel)
    monkeypatch.setattr(versions, "validate_loaded_model", lambda model, _: [] if model.is_valid else ["Invalid."])
    return harness


def test_stable_version_loads_on_first_request_and_follows_its_label(server):
    server.push_and_refresh(1, 2)
    assert server.resolve_version(label="canary") == 2
    assert server.resolve_version(number=1) is None
    assert server.list_versions_in_memory() == [2]

    assert server.resolve_version(label="stable") == 1
    assert server.resolve_version(number=1) == 1
    assert server.list_versions_in_memory() == [1, 2]

    server.push_and_refresh(3)
    assert server.resolve_version(label="stable") == 2
    assert server.resolve_version(label="canary") == 3
    assert server.list_versions_in_memory() == [2, 3]
    assert server.load_history == [2, 1, 3]


def test_labels_do_not_move_to_invalid_versions(server):
    server.push_and_refresh(1, 2)
    assert server.resolve_version(label="stable") == 1
    server.push_and_refresh(3, 4, is_valid=False)
    assert server.resolve_version(label="stable") == 1
    assert server.resolve_version(label="canary") == 2


def test_deleted_version_is_unloaded_even_without_a_valid_replacement(server):
    server.push_and_refresh(1, 2)
    assert server.resolve_version(label="stable") == 1
    server.delete_versions(1, 2)
    server.push_and_refresh(3, is_valid=False)
    assert server.resolve_version() is None
    assert server.resolve_version(label="stable") is None
    assert server.list_versions_in_memory() == []
    server.push_and_refresh(4)
    assert server.resolve_version() == 4


def test_deleted_live_version_is_replaced_by_an_earlier_one(server):
    server.push_and_refresh(1, 2)
    server.delete_versions(2)
    server.manager.refresh()
    assert server.resolve_version() == 1
    assert server.list_versions_in_memory() == [1]


@pytest.mark.parametrize("failing_path_suffix", ["", f"2/{MANIFEST_FILE}"], ids=["all paths", "live manifest"])
def test_storage_error_keeps_the_loaded_version(server, monkeypatch, failing_path_suffix):
    server.push_and_refresh(1, 2)
    get_info = LocalFileSystem.info

    def get_info_or_fail(file_system, path, **options):
        if str(path).endswith(failing_path_suffix):
            raise OSError("Input/output error")
        return get_info(file_system, path, **options)

    monkeypatch.setattr(LocalFileSystem, "info", get_info_or_fail)
    server.manager.refresh()
    assert server.resolve_version() == 2
    assert server.load_history == [2]
