"""TF Serving's protocol, tested on the embedded server and, if it is installed, on TF Serving itself."""

import gzip
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc
import pytest
import tensorflow as tf
import urllib3
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from facetrec import Client, InputError
from facetrec.serving.client.errors import SignatureNotFoundError
from facetrec.serving.server import limits
from facetrec.serving.server.tf_serving import EXECUTABLE_NAME
from facetrec.store.registry.manifest import Manifest
from facetrec.store.version_files import MANIFEST_FILE
from tests.support.servers import RunningServer, run_model_server, wait_until
from tests.support.toy_recommender import ToyRecommender, save_toy_model

INSTANCE = {"items": ["7", ""], "behaviors": ["view", ""], "timestamps": [1700000000, 0], "k": 2}
EXPECTED_PREDICTION = {"items": ["007", "7"], "scores": [101, 100]}
INVALID_ARGUMENT = grpc.StatusCode.INVALID_ARGUMENT


class Deployment(NamedTuple):
    server: RunningServer
    serving_directory: Path  # holds the toy model's versions


@pytest.fixture(scope="module")
def embedded_deployment(create_toy_project):
    project = create_toy_project()
    with run_model_server(project / "facetrec.yaml", "--embedded", "--poll=0.05") as server:
        yield Deployment(server, project / "runs/serving/maint")
    assert server.process.returncode == 0


@pytest.fixture(scope="module")
def tf_serving_deployment(create_toy_project):
    if not shutil.which(EXECUTABLE_NAME):
        pytest.skip(f"{EXECUTABLE_NAME} is not installed")
    project = create_toy_project()
    with run_model_server(project / "facetrec.yaml", "--host=0.0.0.0") as server:
        yield Deployment(server, project / "runs/serving/maint")


@pytest.fixture(scope="module", params=["embedded", "tf_serving"])
def deployment(request):
    return request.getfixturevalue(f"{request.param}_deployment")


@pytest.fixture
def server(deployment):
    return deployment.server


def make_rest_request(*instances, **overrides):
    """Return a `recommend` request for `instances`, or else for `INSTANCE` with `overrides`."""
    return {"signature_name": "recommend", "instances": list(instances) or [INSTANCE | overrides]}


def make_grpc_request(model_name="maint", signature="recommend", **overrides):
    """Return a request for `INSTANCE`, with the tensors in `overrides`. None removes an input."""
    inputs = {
        name: tf.make_tensor_proto([value], tf.int64 if name == "timestamps" else None)
        for name, value in INSTANCE.items()
    }
    inputs = {name: tensor for name, tensor in (inputs | overrides).items() if tensor is not None}
    return PredictRequest(model_spec={"name": model_name, "signature_name": signature}, inputs=inputs)


def make_unchecked_tensor(dtype, shape, **value_fields):
    """Return a TensorProto whose values need not match its declared `shape`."""
    return TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **value_fields)


def open_channel(server):
    return grpc.insecure_channel(server.grpc.removeprefix("grpc://"))


def get_grpc_error_code(server, request):
    with open_channel(server) as channel, pytest.raises(grpc.RpcError) as raised:
        PredictionServiceStub(channel).Predict(request, timeout=30)
    return raised.value.code()


def test_row_format_returns_predictions(server):
    padded_prediction = {"items": ["007", ""], "scores": [101, 0]}
    request = make_rest_request(INSTANCE, INSTANCE | {"k": 1})
    assert server.send_request("maint:predict", request) == (
        200,
        {"predictions": [EXPECTED_PREDICTION, padded_prediction]},
    )


def test_columnar_format_returns_outputs(server):
    request = {"signature_name": "recommend", "inputs": {name: [value] for name, value in INSTANCE.items()}}
    _, response = server.send_request("maint:predict", request)
    assert response == {"outputs": {name: [value] for name, value in EXPECTED_PREDICTION.items()}}


def test_single_input_and_single_output_are_unnamed(server):
    assert server.send_request("maint:predict", {"instances": [{"b64": "/wAB"}, "ab"]})[1] == {"predictions": [3, 2]}
    assert server.send_request("maint:predict", {"inputs": ["a"]})[1] == {"outputs": [1]}


def test_status_and_metadata_over_rest(server):
    _, metadata = server.send_request("maint/metadata")
    version = metadata["model_spec"]["version"]
    expected_status = {"version": version, "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.send_request(f"maint/versions/{version}") == (200, {"model_version_status": [expected_status]})
    _, metadata = server.send_request(f"maint/versions/{version}/metadata")
    k_input = metadata["metadata"]["signature_def"]["signature_def"]["recommend"]["inputs"]["k"]
    assert k_input["dtype"] == "DT_INT32"
    assert k_input["tensor_shape"]["dim"] == [{"size": "-1", "name": ""}]


def test_predict_metadata_and_status_with_tf_serving_stubs(server):
    with open_channel(server) as channel:
        response = PredictionServiceStub(channel).Predict(make_grpc_request())
        metadata_request = GetModelMetadataRequest(model_spec={"name": "maint"}, metadata_field=["signature_def"])
        metadata = PredictionServiceStub(channel).GetModelMetadata(metadata_request)
        status = ModelServiceStub(channel).GetModelStatus(GetModelStatusRequest(model_spec=metadata.model_spec))
    assert response.outputs["items"].string_val == [b"007", b"7"]
    assert response.outputs["scores"].float_val == EXPECTED_PREDICTION["scores"]
    assert response.model_spec.signature_name == "recommend"
    assert response.model_spec.version == metadata.model_spec.version
    assert "rank" in SignatureDefMap.FromString(metadata.metadata["signature_def"].value).signature_def
    assert [version.state for version in status.model_version_status] == [ModelVersionStatus.AVAILABLE]


INVALID_BODIES = {
    "empty": b"",
    "truncated": b'{"instances": [',
    "not UTF-8": b'{"instances": \xff}',
    "not an object": [],
    "no instances": {"signature_name": "recommend"},
    "both formats": {"instances": ["a"], "inputs": ["a"]},
    "empty instances": {"instances": []},
    "instances not a list": {"instances": "a"},
    "signature not a string": {"signature_name": 1, "instances": ["a"]},
    "unknown signature": make_rest_request() | {"signature_name": "other"},
    "missing input": make_rest_request({"k": 1}),
    "unknown input": make_rest_request(other=1),
    "number for string": make_rest_request(items=[7, 8]),
    "string for number": make_rest_request(k="2"),
    "float for integer": make_rest_request(k=1.5),
    "boolean for integer": make_rest_request(k=True),
    "null": make_rest_request(items=["7", None]),
    "int32 overflow": make_rest_request(k=2**32 + 1),
    "int64 overflow": make_rest_request(timestamps=[2**63, 0]),
    "k of 0": make_rest_request(k=0),
    "k too large": make_rest_request(k=1001),
    "ragged lists": make_rest_request(INSTANCE, INSTANCE | {"items": ["7"]}),
    "invalid base64": {"instances": [{"b64": "!"}]},
    "object for string": make_rest_request(items=["7", {"id": "8"}]),
}


@pytest.mark.parametrize("body", INVALID_BODIES.values(), ids=INVALID_BODIES)
def test_invalid_body_gets_400_and_the_server_keeps_serving(server, body):
    status, response = server.send_request("maint:predict", body)
    assert status == 400
    assert list(response) == ["error"]
    assert server.send_request("maint:predict", make_rest_request())[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "expected_status"),
    [
        ("other:predict", make_rest_request(), 404),
        ("maint/versions/999:predict", make_rest_request(), 404),
        ("maint/labels/other:predict", make_rest_request(), 400),
        ("maint:other", make_rest_request(), 400),
        ("maint", make_rest_request(), 400),
        ("other", None, 404),
        ("maint/versions/999", None, 404),
        ("other/metadata", None, 404),
    ],
)
def test_invalid_path_gets_an_error_status(server, path, body, expected_status):
    status, response = server.send_request(path, body)
    assert status == expected_status
    assert list(response) == ["error"]


def test_invalid_grpc_requests_get_error_codes(server):
    assert get_grpc_error_code(server, make_grpc_request(model_name="other")) == grpc.StatusCode.NOT_FOUND
    for k in (None, tf.make_tensor_proto([0]), make_unchecked_tensor("DT_INT32", [1], tensor_content=b"x")):
        assert get_grpc_error_code(server, make_grpc_request(k=k)) == INVALID_ARGUMENT


@pytest.mark.parametrize("transport", ["rest", "grpc"])
def test_client_reports_unknown_version_label_and_signature(server, transport):
    url = getattr(server, transport)
    with pytest.raises(InputError, match=r"Specific\(maint, 999\)"):
        Client(url, version=999).similar("7")
    with pytest.raises(InputError, match="label: other"):
        Client(url, label="other").similar("7")
    with pytest.raises(SignatureNotFoundError):
        Client(url).call("other", {})


EXCESSIVE_LENGTH = limits.MAX_HISTORY_LENGTH + 1
EXCESSIVE_HISTORY = {
    "items": ["7"] * EXCESSIVE_LENGTH,
    "behaviors": [""] * EXCESSIVE_LENGTH,
    "timestamps": [0] * EXCESSIVE_LENGTH,
}
LIMIT_VIOLATIONS = {
    "body size": (b" " * (limits.MAX_BODY_BYTES + 1), 413, "bytes"),
    "instance count": (make_rest_request(*[INSTANCE] * (limits.MAX_INSTANCES + 1)), 400, "1 to 256"),
    "history length": (make_rest_request(**EXCESSIVE_HISTORY), 400, "10000 events"),
    "nesting depth": (b'{"instances":' + b"[" * 100_000, 400, "JSON Parse error"),
    "tensor rank": (make_rest_request(k=[2]), 400, "shape [batch_size]; received [1, 1]"),
    "unequal history lengths": (make_rest_request(timestamps=[1]), 400, "same length"),
}


@pytest.mark.parametrize(("body", "expected_status", "message"), LIMIT_VIOLATIONS.values(), ids=LIMIT_VIOLATIONS)
def test_embedded_server_enforces_its_limits(embedded_deployment, body, expected_status, message):
    status, response = embedded_deployment.server.send_request("maint:predict", body)
    assert status == expected_status
    assert message in response["error"]


def test_limits_apply_to_the_decoded_size_of_a_request(embedded_deployment):
    server = embedded_deployment.server
    compressed_body = gzip.compress(b" " * 2 * limits.MAX_BODY_BYTES)
    url = f"{server.rest}/v1/models/maint:predict"
    assert urllib3.request("POST", url, body=compressed_body, headers={"Content-Encoding": "gzip"}).status == 413
    for candidates in (
        make_unchecked_tensor("DT_STRING", [1, 1 << 40]),
        make_unchecked_tensor("DT_STRING", [1, 1000], string_val=[b"7"]),
    ):
        request = make_grpc_request(signature="rank", k=None, candidates=candidates)
        assert get_grpc_error_code(server, request) == INVALID_ARGUMENT
    assert get_grpc_error_code(server, make_grpc_request(k=tf.make_tensor_proto([2.0]))) == INVALID_ARGUMENT
    oversized_items = make_unchecked_tensor("DT_STRING", [1, 2], string_val=[b"7", b"7" * limits.MAX_BODY_BYTES])
    assert get_grpc_error_code(server, make_grpc_request(items=oversized_items)) == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_no_request_fails_during_version_swaps_and_a_corrupt_push(deployment, toy_model_directory, tmp_path):
    server, serving_directory = deployment
    # Even versions give the top item a score of 200, and odd ones a score of 100.
    model_directories = [save_toy_model(tmp_path, ToyRecommender(200.0)), toy_model_directory]
    pushes_finished = threading.Event()

    def push_version(number, is_corrupt=False):
        staging_directory = shutil.copytree(model_directories[number % 2], serving_directory / "staged")
        if is_corrupt:
            (staging_directory / "saved_model.pb").write_bytes(b"corrupt")
        staging_directory.rename(serving_directory / str(number))

    def push_and_wait(version_numbers):
        for number in version_numbers:
            push_version(number)
            wait_until(lambda number=number: server.is_serving(number))

    def collect_top_scores(url):
        scores = set()
        with Client(url, timeout=60) as client:
            while not pushes_finished.wait(0.02):
                scores.add(client.recommend([], 1)[0].score)
        return scores

    with ThreadPoolExecutor(8) as client_pool:
        futures = [client_pool.submit(collect_top_scores, url) for url in [server.rest, server.grpc] * 4]
        try:
            push_and_wait(range(2, 6))
            push_version(6, is_corrupt=True)
            wait_until(lambda: 6 in server.get_version_statuses())
            assert server.is_serving(5)
            assert not server.is_serving(6)
            shutil.rmtree(serving_directory / "6")  # TF Serving would keep retrying it for minutes
            push_and_wait(range(7, 14))  # ends on an odd version, which the other tests expect
        finally:
            pushes_finished.set()
    assert [future.result() for future in futures] == [{100, 200}] * 8


def test_version_needs_a_manifest_and_is_retried_when_its_files_change(embedded_deployment, toy_model_directory):
    server, serving_directory = embedded_deployment
    for number in ("50", "51"):
        (serving_directory / number / MANIFEST_FILE).parent.mkdir(parents=True)
    shutil.copy(toy_model_directory / MANIFEST_FILE, serving_directory / "50" / MANIFEST_FILE)
    wait_until(lambda: 50 in server.get_version_statuses())
    assert server.get_version_statuses()[50]["status"]["error_code"] != "OK"
    assert 51 not in server.get_version_statuses()
    shutil.copytree(toy_model_directory, serving_directory / "50", dirs_exist_ok=True)
    wait_until(lambda: server.is_serving(50))


def test_labels_select_the_version_in_every_call(embedded_deployment, toy_model_directory):
    server, serving_directory = embedded_deployment
    for number in (60, 61):
        staging_directory = shutil.copytree(toy_model_directory, serving_directory / "staged")
        manifest = Manifest.load(serving_directory / "1")
        manifest.training = number
        manifest.fingerprint = manifest.fingerprint.model_copy(update={"data": str(number)})
        (staging_directory / MANIFEST_FILE).write_text(manifest.model_dump_json())
        staging_directory.rename(serving_directory / str(number))
    wait_until(lambda: server.is_serving(61))

    for label, expected_version in (("stable", 60), ("canary", 61)):
        request = make_grpc_request()
        request.model_spec.version_label = label
        with open_channel(server) as channel:
            assert PredictionServiceStub(channel).Predict(request).model_spec.version.value == expected_version
        path = f"maint/labels/{label}"
        assert server.send_request(f"{path}:predict", make_rest_request()) == (
            200,
            {"predictions": [EXPECTED_PREDICTION]},
        )
        assert server.send_request(f"{path}/metadata")[1]["model_spec"]["version"] == str(expected_version)
        assert list(server.get_version_statuses(path)) == [expected_version]
