"""Measure the shop API's throughput relative to its model server's, with 16 clients on loopback.

    python -m benchmarks.shop CONFIG

Both get requests for the same users, in alternating rounds. The API runs on a copy of the live version, so it logs
nothing in the config's root.
"""

import itertools
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import orjson
import typer
import urllib3
import yaml

from benchmarks.speed import load
from facetrec.config.config import Config
from facetrec.config.shop import ShopSettings
from facetrec.schema.padding import get_default_value
from facetrec.schema.signatures import SIGNATURES
from facetrec.store.layout import RootLayout

USER_COUNT = 200
TIMED_ROUND_COUNT = 3  # after one warm-up round
K = 10
MODEL_SERVER = "model server"
SHOP_API = "shop API"


def main(config_file: Path, seconds: Annotated[float, typer.Option(help="The duration of each round.")] = 3) -> None:
    config = Config.load(config_file)
    model_name = config.select_model(config.shop.model)
    version_directory = RootLayout(config.root).require_live_version(model_name)
    with tempfile.TemporaryDirectory() as temp_root:
        shutil.copytree(str(version_directory), Path(temp_root, "serving", model_name, version_directory.name))
        shop_settings = ShopSettings(model=model_name, max_rate=10**6)
        temp_config = config.model_copy(update={"root": temp_root, "shop": shop_settings})
        temp_config_file = Path(temp_root, "facetrec.yaml")
        temp_config_file.write_text(yaml.dump(temp_config.model_dump(mode="json", exclude_unset=True)))
        with load.run_server(temp_config_file, model_name, with_shop_api=True) as urls:
            _compare_throughput(_build_requests(model_name, urls), seconds)


def _build_requests(model_name: str, urls: load.ServerUrls) -> dict[str, list[load.HttpRequest]]:
    """Return equivalent requests for MODEL_SERVER and for SHOP_API, one for each user."""
    requests: dict[str, list[load.HttpRequest]] = {MODEL_SERVER: [], SHOP_API: []}
    for user in urllib3.request("GET", f"{urls.shop}/shop?users={USER_COUNT}").json()["users"]:
        user_url = f"{urls.shop}/users/{quote(user, safe='')}"
        history = urllib3.request("GET", f"{user_url}/history").json()
        body = _encode_predict_body(model_name, user, history)
        requests[MODEL_SERVER].append(load.HttpRequest(f"{urls.rest}/v1/models/{model_name}:predict", body))
        requests[SHOP_API].append(load.HttpRequest(f"{user_url}/recommendations?k={K}"))
    return requests


def _encode_predict_body(model_name: str, user: str, history: list[dict[str, Any]]) -> bytes:
    inputs: dict[str, Any] = {"user": user, "k": K, "now": int(time.time())}
    inputs |= {f"{field}s": [event[field] for event in history] for field in ("item", "behavior", "timestamp")}
    instance = {name: inputs.get(name, get_default_value(name)) for name in SIGNATURES[model_name]["recommend_at"]}
    return orjson.dumps({"signature_name": "recommend_at", "instances": [instance]})


def _compare_throughput(requests_by_service: dict[str, list[load.HttpRequest]], round_seconds: float) -> None:
    latencies_by_service: dict[str, list[list[float]]] = {service: [] for service in requests_by_service}
    for _ in range(1 + TIMED_ROUND_COUNT):
        for service, requests in requests_by_service.items():
            latencies_by_service[service].append(load.measure_latencies(requests, round_seconds))
    throughputs = {}
    for service, (_, *timed_rounds) in latencies_by_service.items():
        throughputs[service] = statistics.median(map(len, timed_rounds)) / round_seconds
        percentiles = statistics.quantiles(itertools.chain(*timed_rounds), n=100)
        p50_ms = 1000 * percentiles[49]
        p99_ms = 1000 * percentiles[98]
        print(f"{service}: {throughputs[service]:.0f} requests/s, p50 {p50_ms:.0f} ms, p99 {p99_ms:.0f} ms")
    print(f"ratio: {throughputs[SHOP_API] / throughputs[MODEL_SERVER]:.2f}")


if __name__ == "__main__":
    typer.run(main)
