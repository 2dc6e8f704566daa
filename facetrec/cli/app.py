"""The Typer application, and the arguments and helpers that all commands share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from facetrec import gpu
from facetrec.errors import InputError

app = typer.Typer(
    help="Train, validate and serve recommenders from a shop's events, reviews and catalogue.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML config.")]
ModelName = Annotated[str | None, typer.Option(help="maint or mamf; by default the config's first model.")]

# The commands that train, and `serve`, which may start a GPU build of TF Serving.
_GPU_COMMANDS = {"run", "demo", "worker", "tune", "experiment", "serve"}


@app.callback()
def _hide_gpus_unless_needed(context: typer.Context) -> None:
    if context.invoked_subcommand not in _GPU_COMMANDS:
        gpu.hide_devices()


def suppress_library_output() -> AbstractContextManager[None]:
    """Return a context that discards the messages that TensorFlow, TFX and Beam print, such as on import."""
    from facetrec.pipeline.local.output_capture import suppress_output

    return suppress_output()


@contextmanager
def convert_write_errors(output_path: object) -> Iterator[None]:
    """Raise an `OSError` from the block as an `InputError` that names `output_path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't write {output_path}: {error.strerror}.") from error
