"""Helpers for a root in a bucket, simulated by fsspec's in-memory file system. tests/deploy uses a real server."""

from datetime import datetime

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from facetrec import Config
from facetrec.store.io import local_copy
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.version_files import GRAPH_FILE, MANIFEST_FILE

VERSION_FILES = {GRAPH_FILE, "assets/items", "variables/variables.index", MANIFEST_FILE}


def make_bucket_config(bucket_name):
    return Config(root=f"memory://{bucket_name}/runs", events={"path": "events.csv", "target": "buy"})


def make_machine_layout(root, local_directory):
    """Return the layout of `root` on a machine whose local state is in `local_directory`."""
    layout = RootLayout(root)
    layout.local_directory = local_directory
    layout.metadata_database = local_directory / "metadata.sqlite"
    return layout


def publish_stub(layout, content, number=None, training=0):
    """Publish a version of `maint` whose files, and data fingerprint, are the string `content`."""
    manifest = Manifest(
        model="maint",
        created=datetime.now(),
        fingerprint=Fingerprint(data=content, settings="", code=""),
        trained_until=0,
        data={"rows": 1},
        metrics={},
        training=training,
    )
    with versions.publish_version(layout, manifest, number) as staged_directory:
        for relative_path in VERSION_FILES - {MANIFEST_FILE}:
            (staged_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (staged_directory / relative_path).write_text(content)


def publish_and_prune(layout, content, number=None):
    publish_stub(layout, content, number)
    versions.prune_versions(layout, "maint", keep=2)


def list_version_files(layout):
    """Map the number of each non-empty version directory of `maint` to its files."""
    files_by_number = {
        int(directory.name): set(local_copy.list_relative_paths(directory))
        for directory in layout.list_numbered_directories("maint")
    }
    return {number: files for number, files in files_by_number.items() if files}


def read_model_config(layout):
    """Return the only entry of the root's `models.config`."""
    [model_config] = text_format.Parse(
        layout.model_config_file.read_text(), ModelServerConfig()
    ).model_config_list.config
    return model_config
