"""A fake model server, with TF Serving's REST protocol and outputs that a test can predict."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

ITEMS = [f"i{index}" for index in range(30)]
BEHAVIORS = ["buy", "cart", "view"]

_CATEGORY_LEAVES = ("Even", "Odd")
_FILTER_INPUTS = {
    "k",
    "blocked",
    "allowed",
    "categories",
    "brands",
    "min_price",
    "max_price",
    "max_per_category",
    "max_per_brand",
}
_HISTORY_INPUTS = {"items", "behaviors", "timestamps"}
_INPUTS_BY_SIGNATURE = {
    "recommend_at": _FILTER_INPUTS | _HISTORY_INPUTS | {"now", "exclude"},
    "similar_filtered": _FILTER_INPUTS | {"item"},
    "together": _FILTER_INPUTS | {"given"},
    "trending": _FILTER_INPUTS,
    "rank_at": _HISTORY_INPUTS | {"candidates", "now"},
}


def get_category_leaf(item):
    """Return "Even" or "Odd", by the item's index."""
    return _CATEGORY_LEAVES[ITEMS.index(item) % 2]


def _validate_instance(signature, instance):
    if set(instance) != _INPUTS_BY_SIGNATURE[signature] or not set(instance.get("behaviors", [])) <= set(BEHAVIORS):
        raise ValueError("The inputs don't match the signature.")
    if not set(instance.get("categories", [])) <= set(_CATEGORY_LEAVES):
        raise ValueError("Unknown category.")


def _predict_instance(signature, instance):
    """Return one instance's outputs.

    Without a query item, the ranking is `ITEMS` in order. Otherwise it starts after the last item of the query or the
    history, and wraps around. For `together` it is reversed.
    """
    _validate_instance(signature, instance)
    query_item = [instance.get("item", ""), *instance.get("items", []), *instance.get("given", [])][-1]
    start_index = ITEMS.index(query_item) + 1 if query_item in ITEMS else 0
    ranking = ITEMS[start_index:] + ITEMS[:start_index]
    if signature == "together":
        ranking.reverse()
    allowed_items = set(instance.get("allowed") or instance.get("candidates") or ITEMS)
    allowed_items -= {query_item, *instance.get("blocked", [])}
    categories = instance.get("categories") or _CATEGORY_LEAVES
    items = [item for item in ranking if item in allowed_items and get_category_leaf(item) in categories]
    items = items[: instance.get("k")]
    outputs = {"items": items, "scores": [1 / rank for rank in range(1, len(items) + 1)]}
    if signature == "rank_at":
        return outputs
    reason = {
        "sources": "neighbours" if query_item else "trending",
        "source_items": query_item,
        "source_behaviors": ["", *instance.get("behaviors", [])][-1],
        "intervals": 0.0,
    }
    return outputs | {name: [value] * len(items) for name, value in reason.items()}


def _split_instances(inputs):
    """Convert columnar `inputs` to one dict for each instance, without padding."""
    return [
        {
            name: list(filter(None, value)) if isinstance(value, list) else value
            for name, value in zip(inputs, values, strict=True)
        }
        for values in zip(*inputs.values(), strict=True)
    ]


def _pad_outputs(instance_outputs):
    """Convert the instances' outputs to columnar lists of equal length."""
    length = max(1, *(len(outputs["items"]) for outputs in instance_outputs))
    padded_outputs = {}
    for name in instance_outputs[0]:
        padding = 0.0 if name in ("scores", "intervals") else ""
        padded_outputs[name] = [(outputs[name] + [padding] * length)[:length] for outputs in instance_outputs]
    return padded_outputs


class PredictCall(NamedTuple):
    version: int
    signature: str
    instances: list[dict]


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._handle_request(None)

    def do_POST(self):
        self._handle_request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def log_message(self, *_):
        """Disable the access log."""

    def _handle_request(self, request):
        if self.server.is_down:
            self._send_json(503, {})
            return
        try:
            self._send_json(200, self._build_response(request))
        except KeyError as error:
            self._send_json(404, {"error": str(error)})
        except ValueError as error:
            self._send_json(400, {"error": str(error)})

    def _send_json(self, status_code, content):
        body = json.dumps(content).encode()
        self.send_response(status_code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _build_response(self, request):
        label, number = re.match(r"/v1/models/maint(?:/labels/(\w+)|/versions/(\d+))?", self.path).groups()
        versions_by_label = self.server.versions_by_label
        loaded_versions = list(versions_by_label.values())
        version = versions_by_label[label] if label else int(number or max(loaded_versions))
        if version not in loaded_versions:
            raise KeyError(version)
        if self.path.endswith("/metadata"):
            return {"model_spec": {"version": str(version)}}
        if request is None:  # the status endpoint, which ignores a label as TF Serving's does
            reported_versions = [version] if number else loaded_versions
            statuses = [{"version": str(reported), "state": "AVAILABLE"} for reported in reported_versions]
            return {"model_version_status": statuses}
        signature = request["signature_name"]
        instances = _split_instances(request["inputs"])
        self.server.calls.append(PredictCall(version, signature, instances))
        self.server.unblocked.wait()
        return {"outputs": _pad_outputs([_predict_instance(signature, instance) for instance in instances])}


class FakeModelServer(ThreadingHTTPServer):
    """Serves on a free loopback port, and records each prediction in `calls`.

    A test can set `is_down` to get status 503, clear `unblocked` to stall predictions, or replace `versions_by_label`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_down = False
        self.unblocked = threading.Event()
        self.unblocked.set()
        self.versions_by_label = {"canary": 1}
        self.calls = []
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def handle_error(self, *_):
        """Ignore the error of writing to a client that has timed out."""
