"""The history store in Redis, which API processes on several machines can share."""

import math
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import orjson
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from facetrec.errors import InputError
from facetrec.schema import columns as c
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.schema.user_id_format import UserIdFormat
from facetrec.schema.visitors import format_session_visitor, get_session_id
from facetrec.serving.shop.storage.histories.base import (
    STORE_FORMAT,
    ExportedHistory,
    HistoryStore,
    StoredVisitor,
    UnconfirmedWriteError,
    list_deduplication_keys,
)
from facetrec.serving.shop.storage.histories.interactions import encode_posted_event
from facetrec.store.io.jsonl import Record
from facetrec.store.state.event_log import RECEIVED_FIELD, get_visitor
from facetrec.store.state.sessions import ERASED_OWNER, SESSION_LIFETIME_SECONDS, Login, LoginsBySession

DEDUPLICATION_KEY_LIFETIME_SECONDS = 30 * SECONDS_PER_DAY
_SOCKET_TIMEOUT_SECONDS = 5
_SCAN_BATCH_SIZE = 1000


class RedisHistoryStore(HistoryStore):
    """Uses these keys, each with the prefix `facetrec:shop:2:SHOP_NAME:`.

    - `posted:VISITOR`: a sorted set of events as JSON rows, scored by timestamp. A session's expires.
    - `exported:VISITOR`: a hash from origin to exported history. A session's expires.
    - `login:SESSION`: the session's last login, until it expires.
    - `key:KEY`: a deduplication key, until it expires.
    - `users`: the set of users with an exported history.
    - `markers`: a hash of the markers.
    """

    def __init__(self, url: str, shop_name: str, required_markers: Sequence[str], user_id_format: UserIdFormat) -> None:
        super().__init__(required_markers, user_id_format)
        try:
            # The one retry replaces a connection that a restart of Redis has closed.
            self._client: Any = redis.Redis.from_url(
                url,
                decode_responses=True,
                socket_timeout=_SOCKET_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1),
                retry_on_error=[redis.ConnectionError],
            )
        except ValueError as error:
            # The message omits the URL, which may contain a password.
            raise InputError(
                "`shop.redis` is not a Redis URL; if it names an environment variable, check that it is set."
            ) from error
        self._shop_name = shop_name
        self._prefix = _format_prefix(STORE_FORMAT, shop_name)
        self._users_key = f"{self._prefix}users"
        self._markers_key = f"{self._prefix}markers"

    def _format_key(self, kind: str, name: str) -> str:
        return f"{self._prefix}{kind}:{name}"

    @contextmanager
    def _open_pipeline(self, is_atomic: bool = False) -> Iterator[Any]:
        """Yield a pipeline whose queued commands run on exit. Any Redis error becomes ConnectionError.

        Reads and deletions are not atomic, because Redis refuses every transaction once it has reached `maxmemory`.
        """
        try:
            with self._client.pipeline(transaction=is_atomic) as pipeline:
                yield pipeline
                pipeline.execute()
        except redis.RedisError as error:
            is_unconfirmed = is_atomic and not isinstance(error, redis.ResponseError)
            raise (UnconfirmedWriteError if is_unconfirmed else ConnectionError)(f"Can't use Redis: {error}") from error

    def _read_visitor(self, visitor: str) -> StoredVisitor:
        with self._open_pipeline() as pipeline:
            pipeline.hvals(self._format_key("exported", visitor))
            pipeline.zrange(self._format_key("posted", visitor), 0, -1)
            pipeline.hmget(self._markers_key, self.required_markers)
            return StoredVisitor(*pipeline.execute())

    def _read_logins(self, sessions: Collection[str]) -> dict[str, Login]:
        with self._open_pipeline():
            values = self._client.mget([self._format_key("login", session) for session in sessions])
        return {session: Login(*orjson.loads(value)) for session, value in zip(sessions, values, strict=True) if value}

    def _delete_posted_rows(self, visitor: str, rows: Collection[str]) -> None:
        with self._open_pipeline() as pipeline:
            pipeline.zrem(self._format_key("posted", visitor), *rows)

    def check_settings(self) -> None:
        with self._open_pipeline():
            server_info = self._client.info()  # managed services disable CONFIG, but not INFO
        if server_info.get("cluster_enabled"):
            raise InputError("`shop.redis` is in cluster mode, which has no transactions across keys; use one primary.")
        policy = server_info.get("maxmemory_policy", "noeviction")
        if policy != "noeviction":
            raise InputError(
                f"`shop.redis` has `maxmemory-policy {policy}`, which drops histories; set it to `noeviction`."
            )

    def find_stored_keys(self, keys: Collection[str]) -> set[str]:
        if not keys:
            return set()
        with self._open_pipeline():
            values = self._client.mget([self._format_key("key", key) for key in keys])
        return {key for key, value in zip(keys, values, strict=True) if value}

    def add_keys(self, keys: Collection[str]) -> None:
        with self._open_pipeline() as pipeline:
            for key in keys:
                pipeline.set(self._format_key("key", key), 1, ex=DEDUPLICATION_KEY_LIFETIME_SECONDS, nx=True)

    def add_records(self, events: Sequence[Record], logins: LoginsBySession, counter_marker: str = "") -> None:
        with self._open_pipeline() as pipeline:
            for session in logins:
                pipeline.hgetall(self._format_key("exported", format_session_visitor(session)))
            exported_histories = pipeline.execute()
        with self._open_pipeline(is_atomic=True) as pipeline:
            for event in events:
                self._queue_event(pipeline, event)
            for session, histories_by_origin in zip(logins, exported_histories, strict=True):
                self._queue_move(pipeline, session, logins[session][0].user, histories_by_origin)
                login = logins[session][-1]
                expiry_time = math.ceil(login.time + SESSION_LIFETIME_SECONDS)
                pipeline.set(self._format_key("login", session), orjson.dumps(tuple(login)), exat=expiry_time)
            if counter_marker:
                pipeline.hincrby(self._markers_key, counter_marker)

    def _queue_event(self, pipeline: Any, event: Record) -> None:
        posted_key = self._format_key("posted", get_visitor(event))
        pipeline.zadd(posted_key, {encode_posted_event(event): event[c.TIMESTAMP]})
        if not event[c.USER]:
            pipeline.expire(posted_key, SESSION_LIFETIME_SECONDS)
        expiry_time = math.ceil(event[RECEIVED_FIELD] + DEDUPLICATION_KEY_LIFETIME_SECONDS)
        if expiry_time > time.time():
            for key in list_deduplication_keys(event):
                pipeline.set(self._format_key("key", key), 1, exat=expiry_time)

    def _queue_move(self, pipeline: Any, session: str, user: str, histories_by_origin: dict[str, str]) -> None:
        """Queue the commands that move the anonymous events of `session` to `user`."""
        visitor = format_session_visitor(session)
        if user != ERASED_OWNER:
            user_key = self._format_key("posted", user)
            pipeline.zunionstore(user_key, [user_key, self._format_key("posted", visitor)], aggregate="MAX")
            if histories_by_origin:
                pipeline.hset(self._format_key("exported", user), mapping=histories_by_origin)
                pipeline.sadd(self._users_key, user)
        pipeline.delete(self._format_key("posted", visitor), self._format_key("exported", visitor))

    def put_exported_histories(self, histories: Collection[ExportedHistory]) -> None:
        with self._open_pipeline(is_atomic=True) as pipeline:
            for visitor, origin, rows in histories:
                exported_key = self._format_key("exported", visitor)
                if not rows:
                    pipeline.hdel(exported_key, origin)
                    continue
                pipeline.hset(exported_key, origin, rows)
                if get_session_id(visitor):
                    pipeline.expire(exported_key, SESSION_LIFETIME_SECONDS)
                else:
                    pipeline.sadd(self._users_key, visitor)

    def list_users(self, max_count: int) -> list[str]:
        with self._open_pipeline():
            return sorted(islice(self._client.sscan_iter(self._users_key), max_count))

    def list_visitors(self) -> Iterator[str]:
        with self._open_pipeline():
            yield from self._client.sscan_iter(self._users_key, count=_SCAN_BATCH_SIZE)
            for key in self._client.scan_iter(f"{self._prefix}*", _SCAN_BATCH_SIZE):
                kind, _, name = key.removeprefix(self._prefix).partition(":")
                if kind in ("posted", "exported"):
                    yield name
                elif kind == "login":
                    yield format_session_visitor(name)

    def erase_users(self, users: Collection[str], sessions: Collection[str]) -> None:
        self.delete_earlier_formats()
        with self._open_pipeline() as pipeline:
            for visitor in (*users, *map(format_session_visitor, sessions)):
                login_key = self._format_key("login", get_session_id(visitor))
                pipeline.delete(self._format_key("exported", visitor), self._format_key("posted", visitor), login_key)
                pipeline.srem(self._users_key, visitor)

    def delete_earlier_formats(self) -> None:
        """Delete the keys of format 1. Its `marks` go last, so that an interrupted deletion is resumed."""
        prefix = _format_prefix(1, self._shop_name)
        markers_key = f"{prefix}marks"
        with self._open_pipeline():
            if not self._client.exists(markers_key):
                return
            pattern = re.sub(r"([*?\[\]\\])", r"\\\1", prefix) + "*"
            keys = (key for key in self._client.scan_iter(pattern, _SCAN_BATCH_SIZE) if key != markers_key)
            while batch := list(islice(keys, _SCAN_BATCH_SIZE)):
                self._client.unlink(*batch)
            self._client.unlink(markers_key)

    def get_marker(self, name: str) -> str | None:
        with self._open_pipeline():
            return self._client.hget(self._markers_key, name)

    def get_markers(self) -> dict[str, str]:
        with self._open_pipeline():
            return self._client.hgetall(self._markers_key)

    def set_marker(self, name: str, value: str) -> None:
        with self._open_pipeline() as pipeline:
            pipeline.hset(self._markers_key, name, value)


def _format_prefix(store_format: int, shop_name: str) -> str:
    return f"facetrec:shop:{store_format}:{shop_name}:"
