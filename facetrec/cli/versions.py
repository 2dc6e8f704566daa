"""`facetrec models`, `refresh`, `rollback` and `mirror`."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from facetrec.cli.app import ConfigFile, ModelName, app, suppress_library_output
from facetrec.cli.erasure import print_erasure_summary
from facetrec.console import console
from facetrec.errors import InputError

if TYPE_CHECKING:
    from facetrec.store.registry.manifest import Manifest

_MAX_METRIC_COLUMNS = 2


@app.command("models")
def list_models(config_file: ConfigFile) -> None:
    """List the retained trainings, with their data and their candidates' test metrics."""
    from facetrec.config.config import Config
    from facetrec.store.layout import RootLayout
    from facetrec.store.registry.manifest import Manifest
    from facetrec.store.registry.versions import list_trainings

    config = Config.load(config_file)
    layout = RootLayout(config.root)
    for model in config.models:
        manifests = {directory.name: Manifest.load(directory) for directory in reversed(list_trainings(layout, model))}
        if manifests:
            console.print(_build_versions_table(model, manifests))
        else:
            console.print(f"{model}: nothing has been pushed yet.")


def _build_versions_table(model: str, manifests: dict[str, "Manifest"]) -> Table:
    """Return a table with a row for each of `manifests`, which are keyed by version and start with the live one."""
    live_manifest = next(iter(manifests.values()))
    metric_names = _select_primary_metrics(live_manifest.metrics)[:_MAX_METRIC_COLUMNS]
    table = Table(model, "", "Pushed (UTC)", "Data until", "Rows", *metric_names, box=box.SIMPLE_HEAD, padding=0)
    for version, manifest in manifests.items():
        status = ""
        if manifest is live_manifest:
            status = "live"
        elif manifest.fingerprint in live_manifest.rejected:
            status = "rolled back"
        table.add_row(
            version if int(version) == manifest.training else f"{version} (= {manifest.training})",
            status,
            f"{manifest.created:%Y-%m-%d %H:%M}",
            f"{datetime.fromtimestamp(manifest.trained_until, UTC):%Y-%m-%d}" if manifest.trained_until else "",
            f"{manifest.data['rows']:,}",
            *(f"{manifest.metrics[name]:.3f}" if name in manifest.metrics else "" for name in metric_names),
        )
    return table


def _select_primary_metrics(metric_names: Iterable[str]) -> list[str]:
    """Return each task's first name among `metric_names`, which have the form "TASK/METRIC"."""
    names_by_task: dict[str, str] = {}
    for name in metric_names:
        names_by_task.setdefault(name.partition("/")[0], name)
    return list(names_by_task.values())


@app.command("refresh")
def refresh_live_models(
    config_file: ConfigFile,
    allow_removals: Annotated[
        bool, typer.Option("--allow-removals", help="Continue even if the catalogue has lost over 10% of its items.")
    ] = False,
    accept_erasure_list: Annotated[
        bool,
        typer.Option("--accept-erasure-list", help="Confirm that `erase` has every user an earlier release erased."),
    ] = False,
) -> None:
    """Publish the live weights with the current catalogue, ratings and erasures, without training."""
    from facetrec.components.push import erasure
    from facetrec.components.push.refresh import refresh_models
    from facetrec.config.config import Config
    from facetrec.store.io.lock import lock_root
    from facetrec.store.layout import RootLayout
    from facetrec.store.registry.metadata import ModelMetadata
    from facetrec.store.state.catalogue_history import CatalogueChanges

    config = Config.load(config_file)
    layout = RootLayout(config.root)
    catalogue_changes: list[CatalogueChanges] = []
    with lock_root(layout), suppress_library_output():
        if accept_erasure_list:
            erasure.accept_erasure_list(config)
        published_models = refresh_models(config, allow_removals, catalogue_changes.append)
    for changes in catalogue_changes:
        console.print(
            f"items: {changes.item_count:,} in the catalogue, of which {changes.unavailable_count:,} are unavailable "
            f"and {changes.new_count:,} are new; {changes.removed_count:,} removed."
        )
    for model in config.models:
        live_version = layout.get_live_version(model)
        if not live_version:
            status = "no version is live; run `facetrec run`"
        elif not ModelMetadata.load(live_version).is_refreshable:
            status = f"version {live_version.name} is in format 1, and is served unchanged until `facetrec run`"
        elif model in published_models:
            status = f"published {live_version}"
        else:
            status = "nothing has changed"
        console.print(f"{model}: {status}.")
    print_erasure_summary(config)


@app.command("rollback")
def rollback_live_model(config_file: ConfigFile, model: ModelName = None) -> None:
    """Restore the previous training. A running server loads it, and the next run won't push the same model again."""
    from facetrec.components.push.rollback import rollback_model
    from facetrec.config.config import Config
    from facetrec.store.io.lock import lock_root
    from facetrec.store.layout import RootLayout

    config = Config.load(config_file)
    if model is None and len(config.models) > 1:
        raise InputError(f"Specify the model to roll back: --model {' or --model '.join(config.models)}.")
    with lock_root(RootLayout(config.root)), suppress_library_output():
        restored_version, published_version = rollback_model(config, config.select_model(model))
    console.print(f"Version {restored_version} is live again, as {published_version}.")


@app.command("mirror")
def mirror_root(
    root: Annotated[str, typer.Argument(help="A config's root, such as s3://bucket/facetrec.")],
    directory: Annotated[Path, typer.Argument(help="A local directory. TF Serving mounts its `serving` as /models.")],
    poll: Annotated[float | None, typer.Option(min=0.01, help="Keep running, and check at this interval (s).")] = None,
) -> None:
    """Copy a root's versions and labels to a local directory, for TF Serving, which can't read S3."""
    from facetrec.store.layout import RootLayout
    from facetrec.store.registry.mirror import mirror_versions

    while True:
        try:
            for copied_version in mirror_versions(RootLayout(root), RootLayout(str(directory))):
                console.print(f"Copied {copied_version}.")
        except Exception as error:  # no storage error may stop the polling; existing copies are still served
            if poll is None:
                raise InputError(str(error)) from error
            typer.echo(error, err=True)
        if poll is None:
            return
        time.sleep(poll)
