"""Recording erased users, and removing them from the root's files. `refresh` removes them from the versions."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from upath import UPath

from facetrec.buckets import is_in_bucket
from facetrec.config.config import MODEL_SECTIONS, Config
from facetrec.errors import InputError
from facetrec.reader.parsing.converter import read_rows
from facetrec.reader.tables.erased_ids import ErasedIds
from facetrec.reader.tables.erasure_list import read_erasure_list
from facetrec.schema.columns import USER
from facetrec.schema.visitors import SESSION_PREFIX, format_session_visitor
from facetrec.serving.shop.storage.store_registry import RedisLocation
from facetrec.store import fingerprint
from facetrec.store.io.atomic import remove_path, write_atomically
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.registry.erasure_state import ErasureState
from facetrec.store.registry.metadata import read_stored_users
from facetrec.store.results import RunResult
from facetrec.store.state.erasure_record import ErasureRecord
from facetrec.store.state.session_rows import SessionAssigner


class ErasureSummary(NamedTuple):
    erased_count: int  # of all the ids that erasure lists have named, matched or not
    listed_count: int  # of the ids on the current list
    unmatched_ids: list[str]  # those on the current list that no user or session has had


def record_erasures(config: Config) -> ErasedIds:
    """Add the ids of the config's `erase` list to the root's record, and return all erased ids."""
    layout = RootLayout(config.root)
    listed_ids = read_erasure_list(config.erase)
    with ErasureRecord.edit(layout) as record:
        record.add_listed_ids(listed_ids)
    erased_ids = record.build_erased_ids(listed_ids)
    if record.unmatched and not _is_root_purged(layout, record):
        with ErasureRecord.edit(layout) as record:
            for model_name in MODEL_SECTIONS:
                for version in layout.list_versions(model_name):
                    record.mark_matched(erased_ids, erased_ids.select(read_stored_users(version)))
    return erased_ids


def purge_users(config: Config) -> None:
    """Remove the recorded ids from the shop API's stores, the log, the artifacts, the results and the reports.

    This runs once for each revision of the record, so that an interrupted run still finds its steps in the cache.
    """
    record = ErasureRecord.load(RootLayout(config.root))
    if not record.ids:
        return
    try:
        _purge_machine(config, record)
    finally:  # an unreachable history store must not keep the users in the root's other files
        _purge_root(config)


def summarize_erasures(config: Config) -> ErasureSummary:
    """Compare the config's `erase` list with the root's record. The list must have been applied."""
    record = ErasureRecord.load(RootLayout(config.root))
    listed_ids = read_erasure_list(config.erase)
    unmatched_hashes = set(record.unmatched)
    return ErasureSummary(
        erased_count=len(record.ids.keys() - record.owners.keys()),
        listed_count=len(listed_ids),
        unmatched_ids=[value for value in listed_ids if record.hash_id(value) in unmatched_hashes],
    )


def restore_users(config: Config, users: Sequence[str]) -> None:
    """Stop treating `users` and their sessions as erased. What their erasure has deleted does not come back.

    Raises InputError, and restores nobody, if one of `users` is still on the `erase` list or was never erased.
    """
    with ErasureRecord.edit(RootLayout(config.root)) as record:
        listed_hashes = set(map(record.hash_id, read_erasure_list(config.erase)))
        for user in users:
            if record.hash_id(user) in listed_hashes:
                raise InputError(f"{user!r} is still on the erasure list {config.erase}; remove it there first.")
            if record.hash_id(user) not in record.ids:
                raise InputError(f"{user!r} is not erased in {config.root}.")
        record.remove_ids(users)


def accept_erasure_list(config: Config) -> None:
    """Record that the `erase` list has every user whom a release without an ErasureRecord has erased."""
    with ErasureRecord.edit(RootLayout(config.root)) as record:
        record.add_listed_ids(read_erasure_list(config.erase))
        record.earlier_list = ""


def delete_versions(layout: RootLayout, model_name: str, version_directories: Collection[UPath]) -> None:
    """Delete versions, and record the highest version number so that none is used again."""
    if not version_directories:
        return
    state = ErasureState.load(layout)
    state.highest[model_name] = versions.get_next_version_number(layout, model_name) - 1
    state.save(layout)
    for version in version_directories:
        remove_path(version)


def delete_incomplete_versions(layout: RootLayout) -> None:
    """Delete the versions that an interrupted upload left in a bucket. On a local disk, publishing is atomic."""
    if is_in_bucket(layout.root):
        for model_name in MODEL_SECTIONS:
            delete_versions(layout, model_name, versions.list_incomplete_versions(layout, model_name))


def _is_root_purged(layout: RootLayout, record: ErasureRecord) -> bool:
    return ErasureState.load(layout).users == record.revision


def _purge_machine(config: Config, record: ErasureRecord) -> None:
    """Purge the log and the shop API's state, unless that was done for this revision and this history store.

    With a root in a bucket, each machine has its own log and shop API files, so the marker is a local file.
    """
    layout = RootLayout(config.root)
    marker_file = layout.local_directory / "erased"
    store_location = RedisLocation.from_config(config)
    if marker_file.exists() and marker_file.read_text() == fingerprint.compute_digest(record.revision, store_location):
        return

    from facetrec.serving.shop.storage import erasure as shop_erasure  # slow to import

    remove_path(UPath(layout.log_file))
    shop_erasure.erase_users(config)
    revision = ErasureRecord.load(layout).revision  # it has changed if the users had sessions
    with write_atomically(UPath(marker_file)) as staged_file:
        staged_file.write_text(fingerprint.compute_digest(revision, store_location))


def _purge_root(config: Config) -> None:
    layout = RootLayout(config.root)
    record = ErasureRecord.load(layout)
    if _is_root_purged(layout, record):
        return
    session_prefix = config.events.session_prefix if config.events else ""
    erased_ids = record.build_erased_ids(session_prefix=session_prefix or SESSION_PREFIX)
    _delete_intermediate_files(layout)
    _purge_results(layout, erased_ids)
    _purge_reports(layout, erased_ids)
    _match_input_files(config)
    ErasureState.load(layout).model_copy(update={"users": record.revision}).save(layout)


def _match_input_files(config: Config) -> None:
    """Search the events and the reviews for the listed ids that have matched nothing in the root."""
    # An invalid input file must not stop an erasure. The commands that need the file report it.
    with ErasureRecord.edit(RootLayout(config.root)) as record:
        for model_name in config.models:
            with suppress(InputError):
                source, table_spec = config.get_source(model_name)
                session_prefix = SessionAssigner.from_config(config, table_spec).session_prefix
                erased_ids = record.build_erased_ids(read_erasure_list(config.erase), session_prefix)
                batches = read_rows(source, table_spec)
                while record.unmatched and (rows := next(batches, None)) is not None:
                    users = rows[USER]
                    record.mark_matched(erased_ids, users.filter(erased_ids.compute_mask(users)).unique().to_pylist())


def _delete_intermediate_files(layout: RootLayout) -> None:
    """Delete what the next run recreates. Editing it instead would need code for each of TFX's formats."""
    for model_name in MODEL_SECTIONS:
        delete_versions(layout, model_name, versions.list_incomplete_versions(layout, model_name))
    remove_path(layout.artifacts_directory)
    remove_path(layout.checkpoints_directory)
    remove_path(layout.trials_directory)
    remove_path(layout.rejects_directory)
    layout.remove_partial_files()


def _purge_results(layout: RootLayout, erased_ids: ErasedIds) -> None:
    for model_name in MODEL_SECTIONS:
        result_file = layout.get_result_file(model_name)
        if result_file.exists():
            result = _remove_example_users(RunResult.load(layout, model_name), erased_ids)
            with write_atomically(result_file) as staged_file:
                staged_file.write_text(result.model_dump_json())


def _purge_reports(layout: RootLayout, erased_ids: ErasedIds) -> None:
    """Render again each report that shows an erased user. One without its JSON file is deleted."""
    from facetrec.components.report.report import save_report  # slow to import

    for html_file in list(layout.reports_directory.glob("*.html")):
        if not html_file.with_suffix(".json").exists():
            remove_path(html_file)
    for json_file in list(layout.reports_directory.glob("*.json")):
        report = json.loads(json_file.read_bytes())
        results = [RunResult(**fields) for fields in report["models"]]
        purged_results = [_remove_example_users(result, erased_ids) for result in results]
        if purged_results != results:
            save_report(json_file.with_suffix(".html"), report["name"], purged_results)


def _remove_example_users(result: RunResult, erased_ids: ErasedIds) -> RunResult:
    result = result.model_copy(deep=True)
    if result.evaluation:
        # The results of earlier releases name a session by its bare id.
        result.evaluation.examples = [
            example
            for example in result.evaluation.examples
            if not erased_ids.select([example["user"], format_session_visitor(example["user"])])
        ]
    return result
