"""Child processes for work that must not block the API's requests."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from facetrec.errors import InputError


def start_process(target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """Run `target(*arguments)` in a spawned process, which exits when this one does, even after `kill -9`."""
    process = multiprocessing.get_context("spawn").Process(target=_run_child, args=(target, *arguments), daemon=True)
    process.start()
    return process


def configure_service_process() -> None:
    """Log to standard error, and turn SIGTERM into `SystemExit` so that cleanup code runs."""
    logger = logging.getLogger("facetrec.serving")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def _run_child(target: Callable[..., None], *arguments: Any) -> None:
    os.setpgrp()  # Ctrl-C must reach only the API, which finishes its requests before it stops the children
    configure_service_process()
    warnings.simplefilter("ignore", FutureWarning)  # Google's client libraries emit these when Beam imports them
    threading.Thread(target=_terminate_after_parent_exit, daemon=True).start()
    try:
        target(*arguments)
    except (InputError, ConnectionError) as error:
        sys.exit(str(error))


def _terminate_after_parent_exit() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os.kill(os.getpid(), signal.SIGTERM)
