"""Publishes, labels and prunes the versions of a model.

A training is one set of weights. A refresh or a rollback publishes the same training again as a new version.
"""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Literal

from upath import UPath

from facetrec.buckets import is_in_bucket
from facetrec.config.config import MODEL_SECTIONS
from facetrec.store.io import local_copy, lock
from facetrec.store.io.atomic import create_if_absent, remove_path, write_atomically
from facetrec.store.layout import RootLayout
from facetrec.store.registry.erasure_state import ErasureState
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.registry.model_config import ServedModel, write_model_config
from facetrec.store.registry.pinned_versions import PinnedVersions
from facetrec.store.version_files import GRAPH_FILE, MANIFEST_FILE

SERVING_MOUNT_PATH = "/models"  # where TF Serving's container mounts the `serving` directory of a local root
CLAIM_FILE = "claim"  # reserves a version's directory in a bucket during the upload
_LABEL_COUNT = 2  # `stable` and `canary`
_PUBLISHED_FORMAT = 2


def get_next_version_number(layout: RootLayout, model: str) -> int:
    """Return the highest version number ever used plus 1, counting versions that an erasure has deleted."""
    highest_deleted = ErasureState.load(layout).highest.get(model, 0)
    numbers = [int(directory.name) for directory in layout.list_numbered_directories(model)]
    return max([highest_deleted, *numbers]) + 1


@contextmanager
def publish_version(layout: RootLayout, manifest: Manifest, number: int | None = None) -> Iterator[UPath]:
    """Yield a local path to write a SavedModel to, and on exit publish it as version `number` with `manifest`.

    `number` defaults to the next one, which makes the new version live. The new manifest inherits the live version's
    rolled-back fingerprints.
    """
    number = number or get_next_version_number(layout, manifest.model)
    live_version = layout.get_live_version(manifest.model)
    inherited_rejections = Manifest.load(live_version).rejected if live_version else []
    updates = {
        "format": _PUBLISHED_FORMAT,
        "rejected": list(dict.fromkeys(inherited_rejections + manifest.rejected)),
        "training": manifest.training or number,
    }
    version = layout.get_serving_directory(manifest.model) / str(number)
    with _upload_version(layout, version) if is_in_bucket(version) else write_atomically(version) as staged_directory:
        yield staged_directory
        manifest_file = staged_directory / MANIFEST_FILE
        manifest_file.parent.mkdir(exist_ok=True)
        manifest_file.write_text(manifest.model_copy(update=updates).model_dump_json(indent=1))


@contextmanager
def _upload_version(layout: RootLayout, version: UPath) -> Iterator[UPath]:
    """Yield a temporary directory, and on exit upload it to `version` in a bucket.

    A bucket can't rename a directory, so the order of the uploads provides atomicity: TensorFlow loads no version
    without its graph, which is the last but one, and facetrec counts none without its manifest, which is the last.
    """
    with local_copy.create_temp_directory() as staged_directory:
        yield staged_directory
        lock.confirm_lease(layout)
        if not _try_claim_version(version):
            raise FileExistsError(f"Another run has already used the version number of {version}.")
        manifest_bytes = (staged_directory / MANIFEST_FILE).read_bytes()
        (staged_directory / MANIFEST_FILE).unlink()
        local_copy.upload_directory(staged_directory, version, last=[GRAPH_FILE])
        lock.confirm_lease(layout)  # a run that took over the lease has cleared the directory
        version.fs.pipe_file((version / MANIFEST_FILE).path, manifest_bytes)
        version.fs.rm_file((version / CLAIM_FILE).path)


def _try_claim_version(version: UPath) -> bool:
    if local_copy.list_relative_paths(version):
        return False
    # Another run can finish its upload, and delete its claim, between the listing and this write.
    return create_if_absent(version / CLAIM_FILE, b"claimed") and not (version / MANIFEST_FILE).exists()


def list_incomplete_versions(layout: RootLayout, model: str) -> list[UPath]:
    """Return the non-empty numbered directories without a manifest, which an interrupted upload or removal leaves."""
    complete_versions = layout.list_versions(model)
    return [
        directory
        for directory in layout.list_numbered_directories(model)
        if directory not in complete_versions and local_copy.list_relative_paths(directory)
    ]


def copy_saved_model(source: UPath, target: UPath, excluded_prefixes: tuple[str, ...] = ()) -> None:
    """Copy a version's files, except its manifest and the relative paths that start with one of `excluded_prefixes`."""
    for relative_path in local_copy.list_relative_paths(source):
        if relative_path.startswith((MANIFEST_FILE, CLAIM_FILE, *excluded_prefixes)):
            continue
        target_file = target / relative_path
        target_file.parent.mkdir(parents=True, exist_ok=True)
        with (source / relative_path).open("rb") as source_stream, target_file.open("wb") as target_stream:
            shutil.copyfileobj(source_stream, target_stream)


def get_skip_status(
    layout: RootLayout, model: str, fingerprint: Fingerprint
) -> tuple[Literal["unchanged", "refused"], str] | None:
    """Return `(status, reason)` if the model with this `fingerprint` is live or was rolled back, and otherwise None."""
    live_version = layout.get_live_version(model)
    if live_version is None:
        return None
    manifest = Manifest.load(live_version)
    if fingerprint == manifest.fingerprint:
        return "unchanged", "The live model was made from the same data, settings and code."
    if fingerprint in manifest.rejected:
        return "refused", "The model made from this data, these settings and this code was rolled back."
    return None


def list_trainings(layout: RootLayout, model: str) -> list[UPath]:
    """Return the newest version of each training, in ascending order of version number. The last is live."""
    newest_versions = {Manifest.load(version).training: version for version in layout.list_versions(model)}
    return sorted(newest_versions.values(), key=lambda version: int(version.name))


def find_rollback_version(layout: RootLayout, model: str) -> UPath | None:
    """Return the newest version of the latest training that is neither live nor rolled back."""
    manifests = {version: Manifest.load(version) for version in list_trainings(layout, model)}
    if not manifests:
        return None
    live_manifest = list(manifests.values())[-1]
    excluded_fingerprints = {live_manifest.fingerprint, *live_manifest.rejected}
    candidates = [version for version in manifests if manifests[version].fingerprint not in excluded_fingerprints]
    return max(candidates, key=lambda version: manifests[version].training, default=None)


def get_version_labels(layout: RootLayout, model: str) -> dict[str, UPath]:
    """Return the version of each label, or an empty dict if the model has no version.

    `canary` is the live version. `stable` is the training before it or, after a rollback, also the live version.
    """
    live_version = layout.get_live_version(model)
    if live_version is None:
        return {}
    is_rollback = bool(Manifest.load(live_version).restores)
    previous_version = None if is_rollback else find_rollback_version(layout, model)
    return {"stable": previous_version or live_version, "canary": live_version}


def update_model_config(layout: RootLayout) -> None:
    """Write the current versions and labels to the root's `models.config`, which TF Serving polls."""
    served_models = [_describe_served_model(layout, model) for model in MODEL_SECTIONS]
    write_model_config(layout.model_config_file, filter(None, served_models))


def _describe_served_model(layout: RootLayout, model: str) -> ServedModel | None:
    """Return the model's config entry, or None if the model has no version."""
    labels = {label: int(version.name) for label, version in get_version_labels(layout, model).items()}
    if not labels:
        return None
    base_path = (
        str(layout.get_serving_directory(model)) if is_in_bucket(layout.root) else f"{SERVING_MOUNT_PATH}/{model}"
    )
    return ServedModel(model, base_path, _count_versions_to_load(layout, model, labels.values()), labels)


def _count_versions_to_load(layout: RootLayout, model: str, labelled_numbers: Collection[int]) -> int:
    """Return the size of the `latest` policy that keeps the labelled and the pinned versions loaded.

    A refresh publishes a version for each label. The count includes those, so that the server doesn't unload a
    labelled version before its label has moved.
    """
    numbers = {int(version.name) for version in layout.list_versions(model)}
    pinned_numbers = numbers.intersection(PinnedVersions.load(layout).numbers.get(model, ()))
    lowest_number = min(pinned_numbers.union(labelled_numbers))
    required_count = sum(number >= lowest_number for number in numbers)
    return max(required_count, _LABEL_COUNT) + _LABEL_COUNT


def prune_versions(layout: RootLayout, model: str, keep: int, protected_versions: Collection[UPath] = ()) -> None:
    """Remove all but the newest `keep` trainings and the rollback target, and update the labels.

    `protected_versions` also stay. Pass the previously labelled versions, which a server may still be using.
    """
    retained_versions = {
        *list_trainings(layout, model)[-keep:],
        find_rollback_version(layout, model),
        *protected_versions,
    }
    update_model_config(layout)  # the labels move before any version is removed
    for version in layout.list_versions(model):
        if version not in retained_versions:
            remove_path(version)
    update_model_config(layout)
