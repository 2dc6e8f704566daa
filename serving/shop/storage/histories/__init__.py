"""Visitors' histories by id. The store is a cache of the export and the event log, and can be rebuilt from them."""

import os
from contextlib import suppress

from facetrec.config.config import Config
from facetrec.serving.shop.storage.histories.base import EXPORT_MARKER, REPLAYED_MARKER, HistoryStore
from facetrec.serving.shop.storage.histories.sqlite import SqliteHistoryStore
from facetrec.serving.shop.storage.store_registry import register_history_store
from facetrec.serving.shop.storage.user_ids import read_user_id_format
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import EventLog


def open_history_store(config: Config) -> HistoryStore:
    """Return the Redis store if `shop.redis` is set, and otherwise the SQLite store under the root."""
    required_markers = [REPLAYED_MARKER, EXPORT_MARKER] if config.events else [REPLAYED_MARKER]
    user_id_format = read_user_id_format(config)
    if config.shop.redis:
        from facetrec.serving.shop.storage.histories.redis import RedisHistoryStore

        url = os.path.expandvars(config.shop.redis)
        history_store = RedisHistoryStore(url, config.name, required_markers, user_id_format)
        with suppress(ConnectionError):  # a server that has never responded, as at a mistyped URL, holds nothing
            history_store.get_marker(REPLAYED_MARKER)
            register_history_store(config)
        return history_store
    return SqliteHistoryStore(EventLog(RootLayout(config.root)).directory, required_markers, user_id_format)
