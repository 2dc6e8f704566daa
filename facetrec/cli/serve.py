"""`facetrec serve`."""

import math
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from facetrec import gpu
from facetrec.cli.app import ConfigFile, app, suppress_library_output
from facetrec.console import console
from facetrec.errors import InputError

if TYPE_CHECKING:
    from facetrec.config.config import Config

ALL_INTERFACES = "0.0.0.0"
MAX_PORT = 65535


@app.command("serve")
def serve_models(
    config_file: ConfigFile,
    rest_port: Annotated[int, typer.Option(min=0, max=MAX_PORT, help="The model server's REST port.")] = 8501,
    grpc_port: Annotated[int, typer.Option(min=0, max=MAX_PORT, help="The model server's gRPC port.")] = 8500,
    host: Annotated[
        str, typer.Option(help=f"The address to listen on. TF Serving supports only {ALL_INTERFACES}.")
    ] = "127.0.0.1",
    embedded: Annotated[
        bool, typer.Option("--embedded", help="Use the embedded server even if TF Serving is installed.")
    ] = False,
    batching: Annotated[bool, typer.Option("--batching", help="Enable TF Serving's request batching.")] = False,
    poll: Annotated[float, typer.Option(min=0.01, help="Seconds between checks for a new version.")] = 1,
    shop_port: Annotated[
        int | None,
        typer.Option(min=0, max=MAX_PORT, help="Serve the shop API on this port. --host then applies only to it."),
    ] = None,
    model_url: Annotated[
        str | None, typer.Option(help="The model server for the shop API to query, instead of starting one.")
    ] = None,
) -> None:
    """Serve the pushed models over REST and gRPC, and the shop API, on loopback unless --host is given."""
    from facetrec.buckets import is_on_s3
    from facetrec.config.config import Config
    from facetrec.serving.server.tf_serving import EXECUTABLE_NAME
    from facetrec.serving.shop.processes import configure_service_process
    from facetrec.store.layout import RootLayout

    config = Config.load(config_file)
    if shop_port is not None:
        if batching:
            raise InputError("--batching is for TF Serving; the shop API batches its own requests.")
        configure_service_process()
        _serve_shop(config, config_file, host, shop_port, model_url, rest_port, grpc_port, poll)
        return
    if model_url:
        raise InputError("--model-url is for the shop API, so it needs --shop-port.")

    layout = RootLayout(config.root)
    live_models = [model for model in config.models if layout.get_live_version(model)]
    if not live_models:
        layout.require_live_version(config.models[0])

    # TF Serving can't bind to a single address, and can't read S3.
    can_use_tf_serving = not embedded and host == ALL_INTERFACES and not is_on_s3(layout.root)
    executable = shutil.which(EXECUTABLE_NAME) if can_use_tf_serving else None
    if executable:
        _execute_tf_serving(executable, config, live_models, rest_port, grpc_port, poll, batching)
    if batching:
        raise InputError(
            f"--batching needs {EXECUTABLE_NAME} on PATH, --host {ALL_INTERFACES} and a root that isn't on S3."
        )
    configure_service_process()
    _serve_embedded(config, host, rest_port, grpc_port, poll)


def _execute_tf_serving(
    executable: str,
    config: "Config",
    models: list[str],
    rest_port: int,
    grpc_port: int,
    poll_seconds: float,
    batching: bool,
) -> NoReturn:
    """Replace this process with TF Serving."""
    from facetrec.serving.server.tf_serving import write_config_files
    from facetrec.store.layout import RootLayout

    console.print(f"Starting {executable} on every interface.")
    config_directory = Path(tempfile.mkdtemp(prefix="facetrec-serve-"))
    flags = [
        *write_config_files(RootLayout(config.root), models, config_directory, batching),
        f"--port={grpc_port}",
        f"--rest_api_port={rest_port}",
        f"--file_system_poll_wait_seconds={math.ceil(poll_seconds)}",
    ]
    os.execv(executable, [executable, *flags])


def _serve_embedded(
    config: "Config", host: str, rest_port: int, grpc_port: int, poll_seconds: float, priority_model: str | None = None
) -> None:
    """Run the embedded model server in this process, on the CPU. See `embedded.serve` for `priority_model`."""
    import asyncio

    gpu.hide_devices()
    with suppress_library_output():
        from facetrec.serving.server.embedded import serve

    asyncio.run(serve(config, host, rest_port, grpc_port, poll_seconds, priority_model))


def _serve_shop(
    config: "Config",
    config_file: Path,
    host: str,
    shop_port: int,
    model_url: str | None,
    rest_port: int,
    grpc_port: int,
    poll_seconds: float,
) -> None:
    """Run the shop API. Without `model_url`, also run the embedded model server in a child process."""
    from facetrec.serving.shop.api import server
    from facetrec.store.layout import RootLayout

    api_key = server.read_api_key(host)
    with server.create_listener(host, shop_port) as listener:
        if model_url:
            server.serve_shop(config, listener, api_key, model_url, poll_seconds, lambda: None, config_file)
            return
        shop_model = config.select_model(config.shop.model)
        RootLayout(config.root).require_live_version(shop_model)
        # The model server checks no API key, so it listens only on loopback.
        serve_model = partial(
            _serve_embedded,
            config,
            server.LOOPBACK,
            grpc_port=grpc_port,
            poll_seconds=poll_seconds,
            priority_model=shop_model,
        )
        model_server = server.ModelServerProcess(serve_model, rest_port)
        with model_server.start():
            server.serve_shop(
                config, listener, api_key, model_server.url, poll_seconds, model_server.wait_until_ready, config_file
            )
