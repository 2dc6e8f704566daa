"""The history stores that a root has used, so that an erasure also reaches those that the config no longer names."""

import os
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, urlencode, urlsplit

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.store.io import jsonl
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import EventLog, compute_key

_VARIABLE_PATTERN = re.compile(r"\$\w+|\$\{\w+\}")
_SOCKET_TIMEOUT_SECONDS = 5
_KEYS_PER_DELETE = 1000


class RedisLocation(NamedTuple):
    """Where a shop's keys are in Redis. It holds no credentials."""

    address: str  # the URL without its user name and password
    shop_name: str

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        """Return the location of the config's history store, or None if that is SQLite."""
        return cls(_remove_credentials(config.shop.redis), config.name) if config.shop.redis else None


def register_history_store(config: Config) -> None:
    """Record the config's Redis store, if it has one. SQLite files are found by their names."""
    location = RedisLocation.from_config(config)
    if location is None:
        return
    setting = config.shop.redis or ""
    record = location._asdict() | {"variable": setting if _VARIABLE_PATTERN.fullmatch(setting) else ""}
    file = _get_registry_directory(config) / f"{compute_key(*location)}.jsonl"
    if not any(record.items() <= stored_record.items() for stored_record in jsonl.read_records(file)):
        jsonl.write_records(file, [record])


def delete_former_stores(config: Config) -> None:
    """Delete the content of each history store that the root has used, except the config's. All of them are caches.

    Raises InputError for a Redis that can't be reached, after the other stores have been deleted.
    """
    if config.shop.redis:
        for file in list(EventLog(RootLayout(config.root)).directory.glob("histories-*.sqlite*")):
            file.unlink(missing_ok=True)
    error_messages = []
    for file in sorted(_get_registry_directory(config).glob("*.jsonl")):
        (record,) = jsonl.read_records(file, ("address", "shop_name", "variable"))
        location = RedisLocation(record["address"], record["shop_name"])
        if location == RedisLocation.from_config(config):
            continue
        try:
            _delete_redis_keys(location, [config.shop.redis or "", record["variable"]])
            file.unlink()
        except ConnectionError as error:
            error_messages.append(
                f"Can't erase users from the Redis at {location.address}, which this root used earlier: {error} "
                f"Make it reachable, or delete its keys `facetrec:shop:*:{location.shop_name}:*` and then {file}."
            )
    if error_messages:
        raise InputError("\n".join(error_messages))


def _delete_redis_keys(location: RedisLocation, settings: list[str]) -> None:
    """Delete the shop's keys, with the credentials of the first of `settings` that has the location's address."""
    import redis  # slow to import

    urls = (os.path.expandvars(setting) for setting in settings if _remove_credentials(setting) == location.address)
    try:
        with redis.Redis.from_url(next(urls, location.address), socket_timeout=_SOCKET_TIMEOUT_SECONDS) as client:
            keys = client.scan_iter(f"facetrec:shop:[0-9]:{location.shop_name}:*", _KEYS_PER_DELETE)
            while batch := list(islice(keys, _KEYS_PER_DELETE)):
                client.delete(*batch)
    except redis.RedisError as error:
        raise ConnectionError(str(error)) from error


def _remove_credentials(setting: str) -> str:
    """Return the URL that a value of `shop.redis` stands for, without its user name and passwords."""
    url = urlsplit(os.path.expandvars(setting))
    options = [(name, value) for name, value in parse_qsl(url.query) if not name.endswith(("username", "password"))]
    query = f"?{urlencode(options)}" if options else ""
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}{query}"


def _get_registry_directory(config: Config) -> Path:
    return EventLog(RootLayout(config.root)).directory / "stores"
