"""The API's port while the model server loads."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import urllib3

from facetrec.serving.shop.api import server
from tests.support.servers import wait_until


def test_requests_get_503_until_the_model_server_is_ready(site, request):
    site.skip_export()
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original_handler))
    startup_responses = []
    ready_checks = []

    with server.create_listener(server.LOOPBACK, 0) as listener, ThreadPoolExecutor(1) as executor:
        url = f"http://{server.LOOPBACK}:{listener.getsockname()[1]}"

        def send_request(method, path):
            return urllib3.request(
                method, url + path, retries=urllib3.Retry(3, respect_retry_after_header=False), timeout=30
            )

        def check_ready_and_stop():
            try:
                wait_until(lambda: send_request("GET", "/health").status == 200, timeout_seconds=60)
                return {send_request("GET", "/trending").status for _ in range(10)}
            finally:
                os.kill(os.getpid(), signal.SIGINT)

        def wait_for_model_server():
            startup_responses.extend([send_request("GET", "/health"), send_request("POST", "/events")])
            ready_checks.append(executor.submit(check_ready_and_stop))

        server.serve_shop(site.config, listener, "", site.model_server.url, 0.05, wait_for_model_server)

    assert [response.status for response in startup_responses] == [503, 503]
    assert startup_responses[0].headers["Retry-After"] == "1"
    assert "loading" in startup_responses[0].json()["error"]
    assert ready_checks[0].result() == {200}
