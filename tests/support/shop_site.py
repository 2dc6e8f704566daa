"""A small shop's input files and root, with its API in a thread or in a `facetrec serve` process."""

import csv
import io
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import redis
import urllib3
import yaml

from facetrec.config.config import Config
from facetrec.config.sources import Source
from facetrec.reader.files import paths
from facetrec.reader.parsing import converter
from facetrec.schema import columns as c
from facetrec.serving.shop.api import server
from facetrec.serving.shop.service import ShopService
from facetrec.serving.shop.storage import history_loader
from facetrec.serving.shop.storage.histories import open_history_store
from facetrec.serving.shop.storage.histories.base import EXPORT_MARKER
from facetrec.store.layout import RootLayout
from facetrec.store.registry.metadata import ModelMetadata
from facetrec.store.state import event_log
from facetrec.store.version_files import METADATA_FILE
from tests.support.environment import get_clean_environment
from tests.support.fake_model_server import BEHAVIORS, ITEMS, get_category_leaf
from tests.support.servers import find_free_port, wait_until

EVENTS_CSV = """\
user,item,behavior,timestamp
ann-7f3a,i1,buy,1700000000
ann-7f3a,i4,view,1700000060
bob-91c2,i8,view,1700000000
a/b é,i9,cart,1700000000
"""
HTML_TITLE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'  # of the item i5
API_KEY = "a-key-for-this-test-only"


class ShopSite:
    """A config with its input files, and a root with the metadata of model versions 1 and 2."""

    def __init__(self, directory, model_server, redis_url=None):
        self.directory = directory
        self.model_server = model_server
        self.redis_url = redis_url
        self.config_file = directory / "facetrec.yaml"
        self.layout = RootLayout(str(directory / "runs"))
        self.replace_file("events.csv", EVENTS_CSV)
        self.replace_file("erase.csv", "user\nnobody\n")
        self.write_catalogue()
        for version in (1, 2):
            metadata_file = self.layout.get_serving_directory("maint") / str(version) / METADATA_FILE
            metadata_file.parent.mkdir(parents=True)
            metadata_file.write_text(ModelMetadata(behaviors=BEHAVIORS).model_dump_json())
        self.write_config()

    def write_catalogue(self, **prices_by_item):
        """Write `ITEMS`, each with the price 10 unless it is in `prices_by_item`."""
        stream = io.StringIO()
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(["item", "title", "category", "price"])
        for item in ITEMS:
            title = HTML_TITLE if item == "i5" else f"Title {item}"
            writer.writerow([item, title, f"Shop|{get_category_leaf(item)}", prices_by_item.get(item, 10)])
        self.replace_file("items.csv", stream.getvalue())

    def replace_file(self, name, text):
        """Replace an input file atomically, because a running API may read it."""
        staging_file = self.directory / "staged"
        staging_file.write_text(text, encoding="utf-8")
        staging_file.rename(self.directory / name)

    def write_config(self, **shop_settings):
        settings = {
            "events": {"path": "events.csv", "target": "buy", "behaviors": {"purchase": "buy"}},
            "items": {"path": "items.csv"},
            "erase": "erase.csv",
            "shop": {"redis": self.redis_url, "timeout": 30} | shop_settings,
        }
        self.config_file.write_text(yaml.dump(settings))
        self.config = Config.load(self.config_file)

    def load_export(self):
        """Load the histories in this process, which imports Beam only once, unlike the API's child processes."""
        history_loader.load_exported_histories(self.config)
        return self

    def skip_export(self):
        """Mark the export as loaded, so that the API starts with empty histories."""
        export_key = history_loader.compute_export_key(self.config)
        open_history_store(self.config).set_marker(EXPORT_MARKER, export_key)
        return self

    @contextmanager
    def run_api(self, api_key="", poll_interval_seconds=0.05):
        """Serve the API from a thread, and yield a client for it."""
        service = ShopService(self.config, self.model_server.url, poll_interval_seconds, self.config_file)
        service.load_histories()
        web_server = server.create_web_server(service, api_key)
        with server.create_listener("127.0.0.1", 0) as listener:
            api = ApiClient(listener.getsockname()[1])
            thread = threading.Thread(target=web_server.run, args=[[listener]])
            thread.start()
            try:
                api.get("/health")
                yield api
            finally:
                self.model_server.unblocked.set()
                api.close()
                web_server.should_exit = True
                thread.join()


@contextmanager
def run_shop_command(config_file, *options):
    """Run `facetrec serve --shop-port`, and yield a client and the process once the API responds."""
    api = ApiClient(find_free_port())
    command = [sys.executable, "-m", "facetrec", "serve", config_file, f"--shop-port={api.port}", *options]
    with subprocess.Popen(command, env=get_clean_environment()) as process:
        try:
            wait_until(lambda: process.poll() is not None or api.is_up())
            assert process.poll() is None
            yield api, process
        finally:
            process.terminate()


def read_training_events(layout):
    """Rotate the event log as a run does, and return the rows that training would read from it."""
    event_log.rotate_events(layout)
    source = Source(path=[str(segment) for segment in event_log.list_segments(layout)], max_rejected=0)
    batches = [batch for file in paths.list_files(source) for batch in converter.read_file(file, source, c.EVENTS)]
    assert not any(len(batch.rejects) for batch in batches)
    return [row for batch in batches for row in batch.rows.to_pylist()]


def get_item_ids(response):
    """Return the item ids of a recommendation response."""
    return [entry["item"] for entry in response["items"]]


class ApiClient:
    """A thread-safe client for the shop API on a loopback port."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._pool = urllib3.HTTPConnectionPool("127.0.0.1", port, maxsize=32, retries=False, timeout=120)

    def send(self, method, path, body=None, **headers):
        """Return the raw response. `body` is encoded as JSON, unless it is bytes or an iterator of chunks."""
        data = body if isinstance(body, bytes | Iterator | None) else json.dumps(body)
        return self._pool.request(method, path, body=data, headers={"Content-Type": "application/json"} | headers)

    def call(self, method, path, body=None):
        """Return the parsed body of a request that must succeed."""
        response = self.send(method, path, body)
        assert response.status in (200, 204), response.data
        return response.json() if response.data else None

    def get(self, path):
        return self.call("GET", path)

    def get_items(self, path):
        return get_item_ids(self.get(path))

    def get_history(self, user):
        return [event["item"] for event in self.get(f"/users/{user}/history")]

    def get_session_history(self, session):
        return [event["item"] for event in self.get(f"/sessions/{session}/history")]

    def get_metrics(self):
        return self.send("GET", "/metrics").data.decode()

    def post_event(self, user, item, behavior="view", **fields):
        return self.call("POST", "/events", [{"user": user, "item": item, "behavior": behavior} | fields])

    def set_availability(self, item, is_available):
        return self.call("PATCH", f"/items/{item}", {"available": is_available})

    def is_up(self):
        try:
            return self.send("GET", "/health").status == 200
        except urllib3.exceptions.HTTPError:
            return False

    def close(self):
        self._pool.close()


def find_occurrences(site, text):
    """Return the names of the root's files that contain `text`, and "redis" if a key or a hash there does."""
    files = [file for file in site.layout.local_directory.rglob("*") if file.is_file()]
    locations = [file.name for file in files if text.encode() in file.read_bytes()]
    if site.redis_url:
        client = redis.from_url(site.redis_url)
        keys = client.keys()
        hashes = [client.hgetall(key) for key in keys if client.type(key) == b"hash"]
        if text in repr([keys, hashes]):
            locations.append("redis")
    return locations
