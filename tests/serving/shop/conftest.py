import shutil
import subprocess

import pytest
import redis

from tests.support.fake_model_server import FakeModelServer
from tests.support.servers import find_free_port, wait_until
from tests.support.shop_site import ShopSite


@pytest.fixture
def model_server():
    with FakeModelServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    port = find_free_port()
    log_file = tmp_path_factory.mktemp("redis") / "redis.log"
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--logfile", log_file]
    with subprocess.Popen(command, cwd=log_file.parent) as process:
        try:
            wait_until(lambda: log_file.exists() and "Ready to accept" in log_file.read_text(), 30)
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture
def site(request, tmp_path, model_server):
    """A shop with its histories in SQLite, or in an empty Redis for the indirect parameter "redis"."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return ShopSite(tmp_path, model_server)
    url = request.getfixturevalue("redis_url")
    redis.from_url(url).flushall()
    return ShopSite(tmp_path, model_server, url)
