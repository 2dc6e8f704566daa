"""Ways in which the history store of a `ShopSite` loses data, while its API may be running."""

import sqlite3
from contextlib import closing

import redis

from facetrec.store.state.event_log import EventLog


class FinishedProcess:
    """Replaces the export's loader process, which takes seconds to import Beam."""

    exitcode = 0

    def is_alive(self):
        return False

    def join(self):
        pass


def clear_history_store(site):
    """Empty Redis, or delete the SQLite files."""
    event_log = EventLog(site.layout)
    with event_log.lock():
        if site.redis_url:
            redis.from_url(site.redis_url).flushall()
        for file in sorted(event_log.directory.glob("histories-*"), reverse=True):
            file.unlink()


def snapshot_history_store(site):
    """Return a function that restores the store's present content."""
    if site.redis_url:
        client = redis.from_url(site.redis_url)
        dumps = {key: client.dump(key) for key in client.scan_iter()}

        def restore_redis():
            pipeline = client.pipeline().flushall()
            for key, dump in dumps.items():
                pipeline.restore(key, 0, dump)
            pipeline.execute()

        return restore_redis

    (file,) = EventLog(site.layout).directory.glob("histories-*.sqlite")
    snapshot = sqlite3.connect(":memory:")
    with closing(sqlite3.connect(file)) as connection:
        connection.backup(snapshot)

    def restore_sqlite():
        with closing(sqlite3.connect(file)) as connection:
            snapshot.backup(connection)

    return restore_sqlite
