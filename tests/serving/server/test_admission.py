"""Chunking, batching, limits and timeouts, on a server in this process whose model is a Python function."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest
import tensorflow as tf
from aiohttp import web

from facetrec import Client, InputError
from facetrec.schema.padding import build_input_array
from facetrec.schema.signatures import SIGNATURES
from facetrec.serving.server import limits, request_cost
from facetrec.serving.server.admission import RequestExecutor
from facetrec.serving.server.grpc import create_server
from facetrec.serving.server.rest import create_application
from facetrec.serving.server.service import ModelService
from facetrec.serving.server.versions import LoadedVersion
from tests.support.servers import RunningServer, wait_until

for_each_transport = pytest.mark.parametrize("transport", ["rest", "grpc"])


def build_inputs(**values_by_name):
    return {name: build_input_array(name, values) for name, values in values_by_name.items()}


SMALL_INPUTS = build_inputs(user=["u"], k=[1])
SMALL_REQUEST = {"signature_name": "recommend", "instances": [{"user": "u", "k": 1}]}


def call_echo_model(signature, inputs):
    """For `recommend`, return `k` copies of each instance's user, padded to the largest `k`. Otherwise predict 0."""
    if signature != "recommend":
        batch_size = len(next(iter(inputs.values())))
        return {"prediction": np.zeros(batch_size, np.float32)}
    is_item = np.arange(inputs["k"].max()) < inputs["k"][:, None]
    return {"items": np.where(is_item, inputs["user"][:, None], b""), "scores": is_item.astype(np.float32)}


@contextmanager
def run_server(call_model=call_echo_model, small_thread_count=1):
    """Serve `call_model` as MAMF on loopback, and yield the server and its `RequestExecutor`."""
    signatures = {name: SimpleNamespace(inputs=inputs) for name, inputs in SIGNATURES["mamf"].items()}
    version = LoadedVersion("mamf", 1, SimpleNamespace(signatures=signatures, call=call_model))
    service = ModelService({"mamf": SimpleNamespace(live_version=version)})
    executor = RequestExecutor(ThreadPoolExecutor(small_thread_count), ThreadPoolExecutor(1))
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def start_servers():
        rest_runner = web.AppRunner(create_application(service, executor))
        await rest_runner.setup()
        await web.TCPSite(rest_runner, "127.0.0.1", 0).start()
        grpc_server = create_server(service, executor)
        grpc_port = grpc_server.add_insecure_port("127.0.0.1:0")
        await grpc_server.start()
        return rest_runner, grpc_server, grpc_port

    rest_runner, grpc_server, grpc_port = asyncio.run_coroutine_threadsafe(start_servers(), loop).result()
    rest_port = rest_runner.addresses[0][1]
    try:
        yield RunningServer(f"http://127.0.0.1:{rest_port}", f"grpc://127.0.0.1:{grpc_port}", None), executor
    finally:
        for shutdown in (grpc_server.stop(0), rest_runner.cleanup()):
            asyncio.run_coroutine_threadsafe(shutdown, loop).result()
        loop.call_soon_threadsafe(loop.stop)


def call_signature(server, transport, signature, inputs):
    with Client(getattr(server, transport), "mamf", timeout=30) as client:
        return client.call(signature, inputs)


def compute_chunks(**values_by_name):
    instance_costs = request_cost.estimate_instance_costs(build_inputs(**values_by_name))
    return list(request_cost.split_into_chunks(instance_costs))


def make_serialized_example(**values_by_name):
    features = {name: tf.train.Feature(bytes_list={"value": values}) for name, values in values_by_name.items()}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def open_stalled_upload(server, sent_byte_count):
    """Return a connection that has sent only `sent_byte_count` bytes of a 9 MB body."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.rest).port), timeout=30)
    connection.sendall(b"POST /v1/models/mamf:predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\n")
    connection.sendall(b" " * sent_byte_count)
    return connection


@for_each_transport
def test_expensive_request_runs_in_chunks_with_the_same_result(transport):
    batch_sizes = []

    def call_model(signature, inputs):
        batch_sizes.append(len(inputs["k"]))
        return call_echo_model(signature, inputs)

    k_values = [1 + 3 * index for index in range(256)]
    with run_server(call_model) as (server, _):
        inputs = build_inputs(user=list(map(str, range(256))), k=k_values)
        outputs = call_signature(server, transport, "recommend", inputs)
    assert sum(batch_sizes) == 256
    assert max(batch_sizes) < 100
    expected_items = [[str(index)] * k + [""] * (max(k_values) - k) for index, k in enumerate(k_values)]
    assert outputs["items"].tolist() == expected_items
    assert outputs["scores"].sum(axis=1).tolist() == k_values


@for_each_transport
def test_queued_requests_are_batched_and_get_separate_results_and_errors(transport, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    batch_sizes = []
    all_requests_queued = threading.Event()

    def call_model(signature, inputs):
        batch_sizes.append(len(inputs["k"]))
        all_requests_queued.wait(30)
        if b"invalid" in inputs["user"].tolist():
            raise tf.errors.InvalidArgumentError(None, None, "No such user")
        return call_echo_model(signature, inputs)

    valid_requests = [([f"u{index}"] * (1 + index % 3), 2 + index % 2) for index in range(15)]
    with run_server(call_model, small_thread_count=16) as (server, executor), ThreadPoolExecutor(16) as client_pool:
        *valid_futures, invalid_future = [
            client_pool.submit(
                call_signature, server, transport, "recommend", build_inputs(user=users, k=[k] * len(users))
            )
            for users, k in [*valid_requests, (["invalid"], 2)]
        ]
        wait_until(lambda: executor.small_request_limit.active_count == 16)
        all_requests_queued.set()
        with pytest.raises(InputError, match="No such user"):
            invalid_future.result()
        for (users, k), future in zip(valid_requests, valid_futures, strict=True):
            assert future.result()["items"].tolist() == [[user] * k for user in users]
    assert max(batch_sizes) > 3


@pytest.mark.parametrize(
    ("input_name", "cheap_value", "expensive_value"),
    [
        ("k", 10, 1000),
        ("max_per_brand", 0, 1),
        ("items", [b"7"], [b"7"] * 5000),
        ("candidates", [b"7"], [b"7"] * 5000),
        ("blocked", [b"7"], [b"7"] * 20_000),
        ("review", b"ok", b"ok " * 20_000),
        ("examples", make_serialized_example(items=[b"7"]), make_serialized_example(items=[b"7"] * 2000)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_input_type_contributes_to_the_cost(input_name, cheap_value, expensive_value):
    assert len(compute_chunks(**{input_name: [cheap_value] * 64})) == 1
    assert len(compute_chunks(**{input_name: [expensive_value] * 64})) > 2


def test_instance_with_long_text_gets_a_separate_chunk():
    assert compute_chunks(review=[b"", b"", b"a " * 400_000, b""]) == [slice(0, 2), slice(2, 3), slice(3, 4)]


# The expected error message, and a function that builds a request which exceeds that limit by `excess`.
REQUEST_BUILDERS_BY_MESSAGE = {
    "10000 values in candidates": lambda excess: (
        "rank",
        build_inputs(user=["u"], candidates=[["7"] * (10_000 + excess)]),
    ),
    "candidates can have at most 1024": lambda excess: (
        "rank",
        build_inputs(user=["u"], candidates=[["é" * (512 + excess)]]),
    ),
    "review can have at most 1048576": lambda excess: (
        "rate",
        build_inputs(user=["u"], item=["7"], review=['\\",[' * (1 << 18) + "a" * excess]),
    ),
    "user can have at most 1024": lambda excess: (
        "serving_default",
        build_inputs(examples=[make_serialized_example(user=[b"u" * (1024 + excess)])]),
    ),
    "10000 events": lambda excess: (
        "serving_default",
        build_inputs(examples=[make_serialized_example(items=[b"7"] * (10_000 + excess))]),
    ),
}


@for_each_transport
def test_size_limits_apply_to_inputs_and_to_example_features(transport):
    with run_server() as (server, _):
        for message, build_request in REQUEST_BUILDERS_BY_MESSAGE.items():
            assert call_signature(server, transport, *build_request(excess=0))["prediction"].tolist() == [0]
            with pytest.raises(InputError, match=message):
                call_signature(server, transport, *build_request(excess=1))


def test_json_value_limit_applies_before_parsing_and_ignores_commas_in_strings():
    with run_server() as (server, _):
        for filler in (b"0,", b"[", b'{"a":'):
            status, response = server.send_request("mamf:predict", b'{"a": "\\\\", "instances": [' + filler * 2_000_000)
            assert status == 400
            assert response["error"] == "A request can have at most 1048576 values"
        instances = [{"user": "u", "item": "7", "review": '"' + "," * 1_000_000}] * 2
        status, _ = server.send_request("mamf:predict", {"signature_name": "rate", "instances": instances})
        assert status == 200


@for_each_transport
def test_graph_assertion_message_arrives_complete_and_unescaped(transport):
    known_brands = ", ".join(f"Café 'n° {number}'" for number in range(100))

    @tf.function
    def reject_brand(brand):
        tf.Assert(brand == "", ["Unknown brand", tf.strings.join(['"', brand, '".']), f"Known: {known_brands}."])

    with run_server(lambda *_: reject_brand(tf.constant("Élm"))) as (server, _), pytest.raises(InputError) as raised:
        call_signature(server, transport, "recommend", SMALL_INPUTS)
    assert str(raised.value) == f'Unknown brand "Élm". Known: {known_brands}.'


@for_each_transport
def test_error_message_longer_than_grpc_trailers_still_raises_input_error(transport):
    def reject_request(*_):
        raise InputError("Known: " + "é" * 20_000)

    with run_server(reject_request) as (server, _), pytest.raises(InputError, match="Known: éé"):
        call_signature(server, transport, "recommend", SMALL_INPUTS)


@for_each_transport
def test_small_requests_bypass_the_bounded_queue_of_large_requests(transport, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PENDING_REQUESTS", 2)
    large_inputs = build_inputs(user=["u"] * 256, k=[1000] * 256)
    model_unblocked = threading.Event()

    def call_model(signature, inputs):
        if len(inputs["k"]) > 1:
            assert model_unblocked.wait(30)
        return call_echo_model(signature, inputs)

    with run_server(call_model) as (server, executor), ThreadPoolExecutor(2) as client_pool:
        futures = [client_pool.submit(call_signature, server, transport, "recommend", large_inputs) for _ in range(2)]
        wait_until(lambda: executor.large_request_limit.active_count == 2, timeout_seconds=30)
        assert call_signature(server, transport, "recommend", SMALL_INPUTS)["items"].tolist() == [["u"]]
        with pytest.raises(ConnectionError, match="More than 2 large requests are waiting"):
            call_signature(server, transport, "recommend", large_inputs)
        model_unblocked.set()
        assert [future.result()["items"].shape for future in futures] == [(256, 1000)] * 2


def test_small_request_gets_429_when_the_queue_is_full(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PENDING_REQUESTS", 2)
    model_unblocked = threading.Event()

    def call_model(signature, inputs):
        assert model_unblocked.wait(30)
        return call_echo_model(signature, inputs)

    with run_server(call_model) as (server, executor), ThreadPoolExecutor(2) as client_pool:
        futures = [client_pool.submit(server.send_request, "mamf:predict", SMALL_REQUEST) for _ in range(2)]
        wait_until(lambda: executor.small_request_limit.active_count == 2, timeout_seconds=30)
        assert server.send_request("mamf:predict", SMALL_REQUEST)[0] == 429
        model_unblocked.set()
        assert [future.result()[0] for future in futures] == [200, 200]


def test_stalled_upload_loses_its_slot_to_a_waiting_upload(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SLOT_COUNT", 1)
    monkeypatch.setattr(limits, "UPLOAD_STALL_TIMEOUT_SECONDS", 0.5)
    small_body = json.dumps(SMALL_REQUEST).encode()
    large_body = small_body + b" " * limits.MAX_SMALL_BODY_BYTES
    with run_server() as (server, _), open_stalled_upload(server, 8_000_000) as connection:
        assert server.send_request("mamf:predict", small_body)[0] == 200
        assert server.send_request("mamf:predict", large_body)[0] == 200
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_transfer_timeout_applies_to_small_and_large_uploads(monkeypatch):
    monkeypatch.setattr(limits, "TRANSFER_TIMEOUT_SECONDS", 0.3)
    with run_server() as (server, _), ExitStack() as stack:
        byte_counts = (10, 2 * limits.MAX_SMALL_BODY_BYTES)
        connections = [stack.enter_context(open_stalled_upload(server, byte_count)) for byte_count in byte_counts]
        for connection in connections:
            assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_new_grpc_call_overtakes_stalled_calls(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SLOT_COUNT", 1)
    monkeypatch.setattr(limits, "UPLOAD_STALL_TIMEOUT_SECONDS", 0.3)
    test_finished = threading.Event()
    with run_server() as (server, _), grpc.insecure_channel(server.grpc.removeprefix("grpc://")) as channel:
        predict = channel.stream_unary("/tensorflow.serving.PredictionService/Predict")
        # Each request stream blocks, without a message, until the test has finished.
        stalled_calls = [predict.future(iter(test_finished.wait, True)) for _ in range(20)]
        try:
            wait_until(lambda: any(call.done() for call in stalled_calls), timeout_seconds=30)
            assert call_signature(server, "grpc", "recommend", SMALL_INPUTS)["items"].tolist() == [["u"]]
            assert sum(call.done() for call in stalled_calls) < 19
            assert {call.code() for call in stalled_calls if call.done()} == {grpc.StatusCode.DEADLINE_EXCEEDED}
        finally:
            test_finished.set()
