"""When the embedded server opens its ports. The models are fakes."""

import asyncio
import threading

from facetrec import Config
from facetrec.serving.server import embedded, versions
from facetrec.store.layout import RootLayout
from facetrec.store.version_files import MANIFEST_FILE
from tests.support.servers import RunningServer, find_free_port, wait_until


def test_priority_model_is_served_and_updated_while_another_model_loads(tmp_path, monkeypatch):
    config = Config(root=str(tmp_path), events={"path": "unread", "target": "buy"}, reviews={"path": "unread"})
    port = find_free_port()
    server = RunningServer(f"http://127.0.0.1:{port}", "", None)
    maint_may_load = threading.Event()

    def push_version(model_name, number):
        manifest_file = RootLayout(config.root).get_serving_directory(model_name) / str(number) / MANIFEST_FILE
        manifest_file.parent.mkdir(parents=True)
        manifest_file.touch()

    def load_model(directory, busy):
        if directory.parent.name == "maint":
            maint_may_load.wait(timeout=60)

    def check_server():
        try:
            wait_until(lambda: server.is_serving(1, "mamf"), timeout_seconds=30)
            push_version("mamf", 2)
            wait_until(lambda: server.is_serving(2, "mamf"), timeout_seconds=30)
            assert not server.is_serving(model="maint")
        finally:
            maint_may_load.set()
        wait_until(lambda: server.is_serving(1, "maint"), timeout_seconds=30)

    async def serve_and_check():
        serve_task = asyncio.create_task(embedded.serve(config, "127.0.0.1", port, 0, 0.01, priority_model="mamf"))
        await asyncio.to_thread(check_server)
        serve_task.cancel()

    monkeypatch.setattr(versions, "LoadedModel", load_model)
    monkeypatch.setattr(versions, "validate_loaded_model", lambda *_: [])
    push_version("maint", 1)
    push_version("mamf", 1)
    asyncio.run(serve_and_check())
