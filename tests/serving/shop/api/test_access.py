"""Authorization, limits and validation of requests."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from facetrec.cli import app
from facetrec.errors import InputError
from facetrec.serving.shop import processes
from facetrec.serving.shop.api import server
from facetrec.store.state.event_log import EventLog
from tests.support.shop_site import API_KEY

EVENT = {"user": "u", "item": "i1", "behavior": "view"}
MAX_BODY_BYTES = 1_048_576


@pytest.mark.parametrize(
    ("host", "api_key", "expected_message"),
    [("0.0.0.0", "", "needs a key"), ("", "", "needs a key"), ("::", "short", "at least 16")],
)
def test_non_loopback_host_requires_an_api_key(site, monkeypatch, host, api_key, expected_message):
    monkeypatch.setattr(server, "create_listener", lambda *_: pytest.fail("the server would have listened"))
    monkeypatch.setattr(processes, "configure_service_process", lambda: None)
    arguments = ["serve", str(site.config_file), "--shop-port=0", f"--host={host}"]
    result = CliRunner().invoke(app, arguments, env={"FACETREC_API_KEY": api_key})
    assert isinstance(result.exception, InputError)
    assert expected_message in str(result.exception)


def test_with_an_api_key_only_health_and_metrics_are_public(site):
    with site.skip_export().run_api(API_KEY) as api:
        methods_by_path = api.get("/openapi.json")["paths"]
        routes = [(method.upper(), path) for path, methods in methods_by_path.items() for method in methods]
        for headers in ({}, {"Authorization": "Bearer é"}, {"Authorization": f"Basic {API_KEY}"}):
            public_paths = [path for method, path in routes if api.send(method, path, **headers).status != 401]
            assert public_paths == ["/health", "/metrics"]
        assert api.send("GET", "/trending", Authorization=f"Bearer {API_KEY}", Host="shop.example").status == 200


def test_without_an_api_key_cross_origin_requests_are_forbidden(site):
    with site.skip_export().run_api() as api:
        assert api.send("POST", "/events", [EVENT], Origin="http://other.example").status == 403
        assert api.send("GET", "/shop", Host="other.example").status == 403
        assert api.send("POST", "/events", [EVENT], Origin=api.url).status == 200


def test_invalid_requests_name_the_cause_and_store_nothing(site):
    cases = [
        (400, "JSON", b"[{"),
        (400, "body", b"[" * 100_000),
        (422, "at most 1000", [EVENT] * 1001),
        (422, "body.1: Value error, an event needs a `user`", [EVENT, EVENT | {"user": " "}]),
        (422, "body.0.item", [EVENT | {"item": "x" * 257}]),
        (422, "body.0.item", [EVENT | {"item": "a\nb"}]),
        (422, "body.0.item", [EVENT | {"item": "\ud800"}]),
        (422, "body.0.price", [EVENT | {"price": float("nan")}]),
        (422, "between 1980", [EVENT | {"timestamp": 5}]),
        (422, "between 1980", [EVENT | {"timestamp": "2999-01-01"}]),
        (422, "body.0.time:", [EVENT | {"time": 1700000000}]),
    ]
    with site.skip_export().run_api() as api:
        for expected_status, expected_message, body in cases:
            response = api.send("POST", "/events", body)
            assert response.status == expected_status, response.data
            assert expected_message in response.json()["error"]
        for query in ("k=0", "k=1001", "category=Odd", "max_price=0", "allowed=", "min_price=nan"):
            assert api.send("GET", f"/trending?{query}").status == 422
        assert not EventLog(site.layout).active_file.exists()


def test_numeric_ids_are_normalized_like_those_in_files(site):
    with site.skip_export().run_api() as api:
        api.post_event(7, 7.0)
        assert api.get_history("7") == ["7"]


def test_body_size_is_limited_with_and_without_content_length(site):
    largest_body = json.dumps([EVENT]).encode().ljust(MAX_BODY_BYTES)
    with site.skip_export().run_api() as api:
        for body in (largest_body + b" ", iter([largest_body, b" "])):
            response = api.send("POST", "/events", body)
            assert response.status == 413
            assert "1,048,576 bytes" in response.json()["error"]
        assert not EventLog(site.layout).active_file.exists()
        assert api.call("POST", "/events", largest_body)["stored"] == 1
        assert 'facetrec_request_seconds_count{route="events",status="413"} 2.0' in api.get_metrics()


def test_request_rate_is_limited(site):
    site.write_config(max_rate=1)
    with site.skip_export().run_api() as api:
        responses = [api.send("GET", "/shop") for _ in range(20)]
        assert responses[0].status == 200
        assert {response.headers["Retry-After"] for response in responses if response.status == 429} == {"1"}
        assert api.get("/health")["status"] == "ok"


def test_corrupt_shop_file_is_a_server_error_on_a_recommendation_route(site):
    with site.skip_export().run_api(poll_interval_seconds=600) as api:
        EventLog(site.layout).stock_overrides_file.write_text("{\n")
        assert api.send("GET", "/trending?categories=Odd").status == 503


def test_schemathesis_finds_no_server_error(site, tmp_path):
    is_long_run = bool(os.environ.get("FACETREC_TEST_LONG"))
    options = [
        "--checks=not_a_server_error,status_code_conformance,response_schema_conformance",
        f"--phases={'coverage,fuzzing' if is_long_run else 'fuzzing'}",
        f"--max-examples={500 if is_long_run else 15}",
        "--seed=1",
        "--suppress-health-check=all",
    ]
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    with site.skip_export().run_api() as api:
        result = subprocess.run(
            [*command, f"{api.url}/openapi.json", *options], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        metrics = api.get_metrics()
        assert 'status="5' not in metrics
        for route_name in ("recommendations", "similar", "together", "trending", "rank", "events", "patch"):
            assert f'route="{route_name}",status="200"' in metrics
