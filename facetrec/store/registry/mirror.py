"""Mirrors a root's versions to a local directory, for a TF Serving that can't read the root."""

from upath import UPath

from facetrec.buckets import is_in_bucket, translate_bucket_errors
from facetrec.config.config import MODEL_SECTIONS
from facetrec.errors import InputError
from facetrec.store.io import local_copy
from facetrec.store.io.atomic import remove_path, write_atomically
from facetrec.store.io.lock import lock_root
from facetrec.store.layout import RootLayout
from facetrec.store.registry.pinned_versions import PinnedVersions
from facetrec.store.registry.versions import update_model_config
from facetrec.store.version_files import MANIFEST_FILE

MARKER_FILE = ".mirror"  # distinguishes a mirror from a root


def mirror_versions(source: RootLayout, target: RootLayout) -> list[UPath]:
    """Give `target` the versions and labels of `source`, and return the new copies. Each appears atomically."""
    _check_source(source)
    _check_target(target)
    new_copies = []
    with lock_root(target):
        (target.root / MARKER_FILE).touch()
        target.remove_partial_files()
        PinnedVersions.load(source).save(target)
        for model in MODEL_SECTIONS:
            new_copies += _mirror_model(source, target, model)
        update_model_config(target)
    return new_copies


def _check_source(source: RootLayout) -> None:
    with translate_bucket_errors(source.root):
        if not any(map(source.get_live_version, MODEL_SECTIONS)) and not source.model_config_file.exists():
            raise InputError(f"No model has been pushed to {source.root}; run `facetrec run` first.")


def _check_target(target: RootLayout) -> None:
    """Raise unless `target` is a mirror or has no versions. Mirroring deletes versions, so it must not be a root."""
    if is_in_bucket(target.root):
        raise InputError(f"A mirror must be a local directory; received {target.root}.")
    if not (target.root / MARKER_FILE).exists() and any((target.root / "serving").glob("*")):
        raise InputError(f"{target.root} has a `serving` directory and is not a mirror; choose another directory.")


def _mirror_model(source: RootLayout, target: RootLayout, model: str) -> list[UPath]:
    target_directory = target.get_serving_directory(model)
    source_versions = {target_directory / version.name: version for version in source.list_versions(model)}
    new_copies = []
    # The live version is copied first, so that a server never treats an older one as live.
    for target_version, source_version in reversed(source_versions.items()):
        manifest_bytes = _read_manifest_bytes(source_version)
        if manifest_bytes != _read_manifest_bytes(target_version):
            _download_version(source_version, manifest_bytes, target_version)
            new_copies.append(target_version)
    update_model_config(target)  # the labels move before any version is removed
    for stale_version in set(target.list_numbered_directories(model)) - source_versions.keys():
        remove_path(stale_version)
    return new_copies


def _download_version(source_version: UPath, manifest_bytes: bytes | None, target_version: UPath) -> None:
    with write_atomically(target_version) as staged_directory:
        local_copy.download_directory(source_version, staged_directory)
        # A removal deletes the manifest first, so an unchanged manifest means that the copy is complete.
        if manifest_bytes is None or _read_manifest_bytes(source_version) != manifest_bytes:
            raise FileNotFoundError(f"{source_version} was removed while it was being copied.")
        remove_path(target_version)  # it exists if the source root was recreated and has reused the number


def _read_manifest_bytes(version: UPath) -> bytes | None:
    try:
        return version.fs.cat_file((version / MANIFEST_FILE).path)
    except FileNotFoundError:
        return None
