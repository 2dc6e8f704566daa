"""Publishing trained weights with the current catalogue, ratings and erasures. Nothing is trained."""

from collections.abc import Callable

from upath import UPath

from facetrec.components.push import erasure
from facetrec.config.config import MODEL_SECTIONS, Config
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions, weights
from facetrec.store.registry.manifest import Manifest
from facetrec.store.registry.metadata import ModelMetadata
from facetrec.store.registry.pinned_versions import PinnedVersions
from facetrec.store.state import catalogue_history, stock_overrides
from facetrec.store.state.catalogue_history import CatalogueChanges
from facetrec.store.state.snapshot import CurrentData


def refresh_models(
    config: Config, allow_removals: bool = False, report_changes: Callable[[CatalogueChanges], None] | None = None
) -> dict[str, UPath]:
    """Republish the labelled versions that are stale, and apply all erasures to the whole root.

    `report_changes` is called once the catalogue is validated. Returns the new live version of each model that got one.
    """
    layout = RootLayout(config.root)
    erased_users = erasure.record_erasures(config)
    previous_versions = {model_name: layout.get_live_version(model_name) for model_name in MODEL_SECTIONS}
    has_live_version = any(previous_versions.values())
    erasure.delete_incomplete_versions(layout)
    try:
        current_data = CurrentData.load(config, allow_removals)
        catalogue = current_data.catalogue
        if catalogue and report_changes:
            report_changes(CatalogueChanges.from_tables(catalogue_history.read_known_items(layout), catalogue.items))
        for model_name in config.models:
            if layout.get_live_version(model_name):
                _republish_versions(config, model_name, current_data.with_ratings(config, model_name))
        if catalogue:
            stock_overrides.delete_expired_overrides(layout, catalogue)
            if has_live_version or allow_removals:
                catalogue_history.record_catalogue(layout, catalogue.items)
    finally:
        # An erasure also applies if the catalogue is invalid, and to a model that the config no longer names.
        if erased_users:
            for model_name in MODEL_SECTIONS:
                _republish_versions(config, model_name, CurrentData(erased_users=erased_users))
        erasure.purge_users(config)
        # A root in format 1 has no `models.config`, and an interrupted command may have left it stale.
        if has_live_version:
            PinnedVersions.from_config(config).save(layout)
            versions.update_model_config(layout)

    new_versions = {}
    for model_name, previous_version in previous_versions.items():
        live_version = layout.get_live_version(model_name)
        if live_version and live_version != previous_version:
            new_versions[model_name] = live_version
    return new_versions


def publish_with_current_data(
    layout: RootLayout, source: UPath, manifest: Manifest, current_data: CurrentData, version_number: int | None = None
) -> None:
    """Publish the SavedModel in `source` with `current_data` in its tables. One in format 1 is copied unchanged."""
    if not ModelMetadata.load(source).is_refreshable:
        with versions.publish_version(layout, manifest, version_number) as staged_directory:
            versions.copy_saved_model(source, staged_directory)
        return

    # Imported here, so that a run with nothing to do doesn't load TensorFlow.
    from facetrec.serving.saved_model.checkpoint_editor import write_refreshed_copy

    snapshot = current_data.build_snapshot(source)
    manifest = manifest.model_copy(update={"facts": snapshot.content_hash})
    with versions.publish_version(layout, manifest, version_number) as staged_directory:
        write_refreshed_copy(source, snapshot, staged_directory)
        if snapshot.erased_users:
            weights.copy_without_users(source, staged_directory, snapshot.erased_users)


def _republish_versions(config: Config, model_name: str, current_data: CurrentData) -> None:
    """Republish each training that holds an erased user, or that is labelled and stale."""
    layout = RootLayout(config.root)
    versions_to_erase = [
        version for version in layout.list_versions(model_name) if current_data.find_erased_users(version)
    ]
    uneditable_versions = [version for version in versions_to_erase if not ModelMetadata.load(version).is_refreshable]
    erasure.delete_versions(layout, model_name, uneditable_versions)

    labelled_versions = set(versions.get_version_labels(layout, model_name).values())
    trainings = versions.list_trainings(layout, model_name)
    source_versions = [
        version
        for version in trainings
        if version in versions_to_erase or (version in labelled_versions and _is_stale(version, current_data))
    ]
    if source_versions:
        # The live training gets the highest number and is published first, so that no server takes another for live.
        live_version = trainings[-1]
        if live_version not in source_versions:
            source_versions.append(live_version)
        first_number = versions.get_next_version_number(layout, model_name)
        for version_number, version in reversed(list(enumerate(source_versions, first_number))):
            publish_with_current_data(layout, version, Manifest.load(version), current_data, version_number)
    if source_versions or versions_to_erase:
        erasure.delete_versions(layout, model_name, versions_to_erase)
        versions.prune_versions(layout, model_name, config.keep, labelled_versions)


def _is_stale(version: UPath, current_data: CurrentData) -> bool:
    """Return whether a refresh would change the tables of `version`."""
    if current_data.items is None or not ModelMetadata.load(version).is_refreshable:
        return False
    return current_data.build_snapshot(version).content_hash != Manifest.load(version).facts
