"""Redirects the output of TensorFlow, TFX and Beam, which write to both the loggers and the file descriptors."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

PROGRESS_LOGGER_NAME = "facetrec.progress"
STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2


@contextmanager
def suppress_output() -> Iterator[None]:
    """Discard standard output and error. Google's libraries print notices on import that a user can't act on."""
    with open(os.devnull, "wb") as null_device, redirect_descriptors(null_device.fileno()):
        yield


@contextmanager
def redirect_descriptors(target_descriptor: int) -> Iterator[None]:
    """Redirect descriptors 1 and 2, to which TensorFlow's C++ code and Beam's worker processes write directly."""
    sys.stdout.flush()
    backups = {descriptor: os.dup(descriptor) for descriptor in (STDOUT_DESCRIPTOR, STDERR_DESCRIPTOR)}
    try:
        for descriptor in backups:
            os.dup2(target_descriptor, descriptor)
        yield
    finally:
        for descriptor, backup in backups.items():
            os.dup2(backup, descriptor)
            os.close(backup)


@contextmanager
def redirect_logging(handlers: list[logging.Handler]) -> Iterator[None]:
    """Replace the root logger's handlers with `handlers`, and enable the INFO records of TFX and of training."""
    import absl.logging

    root_logger = logging.getLogger()
    original_handlers = root_logger.handlers
    original_verbosity = absl.logging.get_verbosity()
    root_logger.handlers = handlers
    absl.logging.set_verbosity(absl.logging.INFO)
    logging.getLogger(PROGRESS_LOGGER_NAME).setLevel(logging.INFO)
    try:
        yield
    finally:
        absl.logging.set_verbosity(original_verbosity)
        root_logger.handlers = original_handlers
