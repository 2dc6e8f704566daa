"""Rolling a model back to its previous training."""

from contextlib import suppress
from datetime import UTC, datetime

from upath import UPath

from facetrec.components.push.erasure import delete_incomplete_versions
from facetrec.components.push.refresh import publish_with_current_data, refresh_models
from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.registry.manifest import Manifest
from facetrec.store.state.snapshot import CurrentData


def rollback_model(config: Config, model_name: str) -> tuple[int, UPath]:
    """Publish the training before the live one as a new version, since TF Serving serves the highest number.

    Returns the number under which that training was first published, and the directory of the new version.
    """
    layout = RootLayout(config.root)
    delete_incomplete_versions(layout)
    if config.erase or layout.erasure_record_file.exists():
        with suppress(InputError):  # `CurrentData.load` reports invalid input files below
            refresh_models(config)

    rejected_fingerprint = Manifest.load(layout.require_live_version(model_name)).fingerprint
    labelled_versions = versions.get_version_labels(layout, model_name).values()
    rollback_version = versions.find_rollback_version(layout, model_name)
    if rollback_version is None:
        raise InputError(f"{layout.get_serving_directory(model_name)} has no earlier version to roll back to.")

    manifest = Manifest.load(rollback_version)
    updates = {"created": datetime.now(UTC), "rejected": [rejected_fingerprint], "restores": manifest.training}
    current_data = CurrentData.load(config).with_ratings(config, model_name)
    publish_with_current_data(layout, rollback_version, manifest.model_copy(update=updates), current_data)
    versions.prune_versions(layout, model_name, config.keep, labelled_versions)
    return manifest.training, layout.require_live_version(model_name)
