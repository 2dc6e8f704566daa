"""Measure the embedded server's peak memory under the largest valid requests and under stalled uploads. Linux only.

It starts a server on loopback for the config's pushed models, and sends small probe requests throughout.
Naming parts, such as `rank`, `mamf/rank` or `stalled`, runs only those.

python benchmarks/limits.py CONFIG [PART ...]
"""

import base64
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import facetrec

# isort: split
import grpc
import numpy as np
import orjson
import pandas as pd
import tensorflow as tf
import urllib3
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from upath import UPath

from facetrec.schema import columns, padding
from facetrec.schema.signatures import INPUT_SPECS, MAX_K, OPTION_INPUTS, USER_INPUTS
from facetrec.serving.client.grpc import fill_tensor_proto
from facetrec.serving.saved_model import warmup
from facetrec.serving.server import limits
from facetrec.store.layout import RootLayout
from facetrec.store.version_files import CATALOGUE_FILE

MAX_PEAK_MIB = 3072
CONCURRENT_REQUEST_COUNT = 8
STALLED_UPLOAD_COUNT = 200  # on each port
STALL_SECONDS = 20
# The maximum instance count, and one that is small enough for each list and text to reach its own limit.
INSTANCE_COUNTS = (256, 12)
REQUEST_TIMEOUT_SECONDS = 600
PROBE_INTERVAL_SECONDS = 0.2
PREDICT_METHOD = "/tensorflow.serving.PredictionService/Predict"
FILLER_TEXT = "Works well, but it is not cheap. "

Inputs = dict[str, np.ndarray]
ValuesByInput = dict[str, list]


class EncodedRequest(NamedTuple):
    model_name: str
    rest_body: bytes
    grpc_body: bytes


@dataclass
class Server:
    pid: int
    rest_port: int
    grpc_port: int

    def read_memory_mib(self, field: str = "VmHWM") -> int:
        """Return a field of /proc/PID/status in MiB, by default the peak resident size."""
        [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return int(kibibytes) // 1024

    def open_channel(self) -> grpc.Channel:
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.insecure_channel(f"127.0.0.1:{self.grpc_port}", options)

    def send_rest(self, request: EncodedRequest) -> None:
        pool = urllib3.HTTPConnectionPool("127.0.0.1", self.rest_port, timeout=REQUEST_TIMEOUT_SECONDS, retries=False)
        with pool:
            response = pool.urlopen("POST", f"/v1/models/{request.model_name}:predict", request.rest_body)
        assert response.status == 200, response.data[:500]

    def send_grpc(self, request: EncodedRequest) -> None:
        with self.open_channel() as channel:
            channel.unary_unary(PREDICT_METHOD)(request.grpc_body, timeout=REQUEST_TIMEOUT_SECONDS)


@contextmanager
def run_server(config_path: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "facetrec", "serve", config_path, "--embedded", "--rest-port=0", "--grpc-port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            listening_line = next(line for line in process.stderr if line.startswith("Listening"))
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            rest_port, grpc_port = map(int, re.findall(r":(\d+)\b", listening_line))
            yield Server(process.pid, rest_port, grpc_port)
        finally:
            process.terminate()


def encode_request(model_name: str, signature: str, inputs: Inputs) -> EncodedRequest:
    json_inputs = {
        name: (values if name == "examples" else padding.decode_strings(values)).tolist()
        for name, values in inputs.items()
    }
    rest_body = orjson.dumps(
        {"signature_name": signature, "inputs": json_inputs},
        default=lambda raw_bytes: {"b64": base64.b64encode(raw_bytes).decode()},
    )
    grpc_request = PredictRequest(model_spec={"name": model_name, "signature_name": signature})
    for name, values in inputs.items():
        fill_tensor_proto(grpc_request.inputs[name], values)
    return EncodedRequest(model_name, rest_body, grpc_request.SerializeToString())


def collect_valid_values(version_directory: UPath, warmup_inputs: dict[str, Inputs]) -> ValuesByInput:
    """Return values that the model accepts for each input, from its warm-up requests and its catalogue."""
    valid_values = {
        name: values.ravel().tolist() for inputs in warmup_inputs.values() for name, values in inputs.items()
    }
    catalogue = pd.read_parquet(str(version_directory / CATALOGUE_FILE))
    for name, column in {"items": columns.ITEM, "categories": columns.CATEGORY, "brands": columns.BRAND}.items():
        valid_values[name] = [value.encode() for value in catalogue[column].dropna().unique()] or [b""]
    return valid_values | {"allowed": valid_values["items"], "given": valid_values["items"]}


def build_instance(
    input_names: list[str], valid_values: ValuesByInput, max_values: int, max_text_bytes: int
) -> ValuesByInput:
    """Return one instance with up to `max_values` values and `max_text_bytes` of text. A scalar is a list of one."""
    list_input_count = sum(INPUT_SPECS[name].is_list for name in input_names)
    text_input_count = sum(name in limits.TEXT_INPUTS for name in input_names)
    values_per_list = max(1, (max_values - len(input_names)) // max(1, list_input_count))
    instance: ValuesByInput = {}
    for name in input_names:
        length = values_per_list
        if name not in OPTION_INPUTS:
            length = min(length, limits.MAX_HISTORY_LENGTH, limits.MAX_LIST_LENGTH)
        if name == "timestamps":
            instance[name] = [int(valid_values[name][0]) - 60 * index for index in range(length)]
        elif name in ("candidates", "blocked"):  # distinct ids, so most are not in the catalogue
            instance[name] = [*valid_values["items"][:100], *(b"%x" % number for number in range(length))][:length]
        elif INPUT_SPECS[name].is_list:
            instance[name] = np.resize(np.array(valid_values[name], object), length).tolist()
        elif name in limits.TEXT_INPUTS:
            text = FILLER_TEXT * (max_text_bytes // len(FILLER_TEXT))
            instance[name] = [text.encode()[: min(max_text_bytes // text_input_count, limits.MAX_TEXT_BYTES)]]
        elif name == "k" or name.startswith("max_per_"):
            instance[name] = [MAX_K]
        else:
            instance[name] = valid_values[name][:1]
    return instance


def serialize_example(instance: ValuesByInput) -> bytes:
    example = tf.train.Example()
    for name, values in instance.items():
        feature = example.features.feature[name]
        value_list = feature.bytes_list if INPUT_SPECS[name].dtype == "string" else feature.int64_list
        value_list.value.extend(values)
    return example.SerializeToString()


def build_largest_request(
    model_name: str, signature: str, input_names: list[str], valid_values: ValuesByInput, instance_count: int
) -> EncodedRequest:
    """Return a request of `instance_count` equal instances, shrunk in steps of 10% until both bodies fit the limit."""
    max_values = limits.MAX_REQUEST_VALUES // instance_count
    max_text_bytes = limits.MAX_BODY_BYTES // instance_count
    while True:
        if input_names == ["examples"]:
            feature_names = list(USER_INPUTS[model_name]) if model_name == "maint" else ["user", "item", "review"]
            features = build_instance(feature_names, valid_values, max_values, max_text_bytes)
            instance = {"examples": [serialize_example(features)]}
        else:
            instance = build_instance(input_names, valid_values, max_values, max_text_bytes)
        inputs = {
            name: padding.build_input_array(name, [values if INPUT_SPECS[name].is_list else values[0]] * instance_count)
            for name, values in instance.items()
        }
        request = encode_request(model_name, signature, inputs)
        if max(len(request.rest_body), len(request.grpc_body)) <= limits.MAX_BODY_BYTES:
            return request
        max_values = max_values * 9 // 10
        max_text_bytes = max_text_bytes * 9 // 10


@contextmanager
def probe_server(server: Server, probe_request: EncodedRequest, title: str) -> Iterator[None]:
    """Send `probe_request` repeatedly to both ports during the block, then print the results. Any failure raises."""
    is_finished = threading.Event()
    start_time = time.monotonic()

    def measure_max_latency(send_request: Callable[[EncodedRequest], None]) -> float:
        latencies: list[float] = []
        while not latencies or not is_finished.wait(PROBE_INTERVAL_SECONDS):
            send_time = time.monotonic()
            send_request(probe_request)
            latencies.append(time.monotonic() - send_time)
        return max(latencies)

    with ThreadPoolExecutor(2) as executor:
        max_latencies = executor.map(measure_max_latency, (server.send_rest, server.send_grpc))
        try:
            yield
        finally:
            is_finished.set()
        rest_seconds, grpc_seconds = max_latencies
    print(
        f"{title}: {time.monotonic() - start_time:.0f} s, "
        f"slowest small request {rest_seconds:.2f} s (REST), {grpc_seconds:.2f} s (gRPC), "
        f"peak {server.read_memory_mib()} MiB",
        flush=True,
    )


def send_concurrently(server: Server, request: EncodedRequest) -> None:
    """Send CONCURRENT_REQUEST_COUNT copies of `request` to the REST port, and then to the gRPC port."""
    with ThreadPoolExecutor(CONCURRENT_REQUEST_COUNT) as executor:
        for send_request in (server.send_rest, server.send_grpc):
            list(executor.map(send_request, [request] * CONCURRENT_REQUEST_COUNT))


def stall_uploads(server: Server) -> None:
    """Hold open REST uploads that lack their last byte, and gRPC calls that never send their message."""
    header = f"POST /v1/models/maint:predict HTTP/1.1\r\nHost: x\r\nContent-Length: {limits.MAX_BODY_BYTES}\r\n\r\n"
    incomplete_request = header.encode() + b" " * (limits.MAX_BODY_BYTES - 1)
    is_finished = threading.Event()

    def upload_request(connection: socket.socket) -> None:
        with suppress(OSError):  # the server has stopped reading, or has closed the connection
            connection.sendall(incomplete_request)

    with ExitStack() as stack, ThreadPoolExecutor(STALLED_UPLOAD_COUNT) as executor:
        predict_method = stack.enter_context(server.open_channel()).stream_unary(PREDICT_METHOD)
        pending_calls = []  # gRPC cancels a call that is garbage-collected
        for _ in range(STALLED_UPLOAD_COUNT):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.rest_port), STALL_SECONDS))
            executor.submit(upload_request, connection)
            pending_calls.append(predict_method.future(iter(is_finished.wait, True)))
        time.sleep(STALL_SECONDS)
        is_finished.set()


def main(config_path: str, *parts: str) -> None:
    def is_selected(*names: str) -> bool:
        return not parts or any(name in parts for name in names)

    config = facetrec.Config.load(config_path)
    layout = RootLayout(config.root)
    with run_server(config_path) as server:
        print(f"Idle: {server.read_memory_mib('VmRSS')} MiB, peak {server.read_memory_mib()} MiB", flush=True)
        for model_name in filter(layout.get_live_version, config.models):
            version_directory = layout.require_live_version(model_name)
            warmup_inputs = {signature: inputs for _, signature, inputs in warmup.read_requests(str(version_directory))}
            valid_values = collect_valid_values(version_directory, warmup_inputs)
            probe_request = encode_request(model_name, "recommend", warmup_inputs["recommend"])
            for signature, inputs in warmup_inputs.items():
                if not is_selected(signature, f"{model_name}/{signature}"):
                    continue
                requests = [
                    build_largest_request(model_name, signature, list(inputs), valid_values, instance_count)
                    for instance_count in INSTANCE_COUNTS
                ]
                with probe_server(server, probe_request, f"{model_name} {signature}"):
                    for request in requests:
                        send_concurrently(server, request)
        if is_selected("stalled"):
            with probe_server(server, probe_request, f"{STALLED_UPLOAD_COUNT} stalled uploads on each port"):
                stall_uploads(server)
        peak_mib = server.read_memory_mib()
    print(f"The server's peak: {peak_mib} MiB of {MAX_PEAK_MIB}")
    sys.exit(1 if peak_mib > MAX_PEAK_MIB else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
