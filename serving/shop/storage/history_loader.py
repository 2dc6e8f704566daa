"""Loading of the history store from the export, which is the config's `events` files."""

import logging
import tempfile
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from facetrec.config.config import Config
from facetrec.schema import columns as c
from facetrec.schema.visitors import format_session_visitor, get_session_id
from facetrec.serving.shop.storage.erasure import ErasureList
from facetrec.serving.shop.storage.file_state import compute_source_key
from facetrec.serving.shop.storage.histories import open_history_store
from facetrec.serving.shop.storage.histories.base import EXPORT_MARKER, ExportedHistory
from facetrec.serving.shop.storage.histories.interactions import encode_exported_history
from facetrec.serving.shop.storage.replay import add_recent_logins
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout
from facetrec.store.state.erasure_record import ErasureRecord
from facetrec.store.state.event_log import EventLog, compute_key
from facetrec.store.state.session_rows import find_row_owner, find_session_prefix
from facetrec.store.state.sessions import ERASED_OWNER, LoginsBySession

logger = logging.getLogger(__name__)

_VISITORS_PER_WRITE = 2000
# The lists of a raw history, in the order of an `Interaction`'s fields.
_ROW_LISTS = ("timestamps", "items", "behaviors", "orders", "quantities", "event_ids", "reversals")

_Row = Sequence[Any]


def compute_export_key(config: Config) -> str:
    """Return the value that `EXPORT_MARKER` has after the current export has been loaded."""
    restore_count = ErasureRecord.load(RootLayout(config.root)).restore_count  # a restored user's rows must be loaded
    return f"{compute_source_key(config.events)}-{config.shop.history_length}-{restore_count}"


def load_exported_histories(config: Config) -> None:
    """Replace the exported history of each user and session in the export. Events received by the API are kept."""
    from facetrec.serving.batch.history_export import export_histories  # Beam is slow to import

    history_store = open_history_store(config)
    erasure_list = ErasureList(config)
    event_log = EventLog(RootLayout(config.root))
    export_key = compute_export_key(config)
    with tempfile.TemporaryDirectory(prefix="facetrec-histories-") as temp_directory:
        histories_file = str(Path(temp_directory, "histories.parquet"))
        # An empty root omits the event log. Its anonymous events are stored separately, so that a login can move them.
        export_config = config.model_copy(update={"beam": [], "root": temp_directory})
        job = export_histories(export_config, histories_file, config.shop.history_length, is_raw=True)
        session_prefix = find_session_prefix(config.get_source("maint")[0])
        generation = history_store.get_generation()
        logins = event_log.read_logins(history_store.user_id_format)
        for batch in pq.ParquetFile(histories_file).iter_batches(_VISITORS_PER_WRITE):
            rows_by_visitor = dict(_parse_record(record, session_prefix) for record in batch.to_pylist())
            sessions = set(map(get_session_id, rows_by_visitor)) - {""}
            with event_log.lock():
                current_logins = add_recent_logins(history_store, sessions, logins)
                histories = _assign_rows(rows_by_visitor, current_logins, erasure_list.get_current_users())
                history_store.put_exported_histories(list(histories))
    if history_store.get_generation() != generation:
        logger.warning("The history store was emptied while the export was loaded.")
        return
    history_store.set_marker(EXPORT_MARKER, export_key)
    logger.info("Loaded the histories of %s users.", f"{job.output.row_count:,}")
    if job.rejected_row_count:
        logger.warning("%s input rows were rejected; `facetrec check` gives the causes.", f"{job.rejected_row_count:,}")


def _parse_record(record: Record, session_prefix: str) -> tuple[str, list[_Row]]:
    """Return the visitor id and the rows of a raw history."""
    visitor = record[c.USER]
    if visitor.startswith(session_prefix):
        visitor = format_session_visitor(visitor.removeprefix(session_prefix))
    return visitor, list(zip(*(record[name] for name in _ROW_LISTS), strict=True))


def _assign_rows(
    rows_by_visitor: dict[str, list[_Row]], logins: LoginsBySession, erased_ids: Container[str]
) -> Iterator[ExportedHistory]:
    """Yield each user's rows, and each session's rows split among the users who logged in to it."""
    for visitor, rows in rows_by_visitor.items():
        if visitor in erased_ids:
            continue
        rows_by_owner = {visitor: rows}
        if session_logins := logins.get(get_session_id(visitor)):
            rows_by_owner = {owner: [] for owner in (visitor, *(login.user for login in session_logins))}
            for row in rows:
                owner = find_row_owner(session_logins, row[0])
                rows_by_owner[visitor if owner is None else owner].append(row)
        for owner, owned_rows in rows_by_owner.items():
            if owner == visitor or (owner != ERASED_OWNER and owner not in erased_ids):
                yield ExportedHistory(owner, compute_key(visitor), encode_exported_history(owned_rows))
