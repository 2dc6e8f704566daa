"""Shows a run's steps on standard error, while the output of TensorFlow, TFX and Beam goes to a log file."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from facetrec.pipeline.local.output_capture import (
    PROGRESS_LOGGER_NAME,
    STDERR_DESCRIPTOR,
    redirect_descriptors,
    redirect_logging,
)

# TFX's LocalDagRunner has no callbacks, so its log is the only source of these events. They affect only the display.
_STEP_MESSAGE = re.compile(r"Component (?P<step_id>\S+) is (?P<state>running|finished)\.")
_CACHE_HIT_MESSAGE = "A cached execution"


@dataclass
class _StepState:
    name: str = ""
    start_time: float = 0.0  # epoch seconds
    status: str = ""  # its latest progress message


class ProgressHandler(logging.Handler):
    """Updates a progress bar from log records, and prints one line for each finished step.

    A record of the logger `facetrec.progress`, such as an epoch's loss, becomes the status of the running step. It is
    also printed if the output is not a terminal, where no bar is drawn. With `extra={"persistent": True}` a record is
    always printed, and is not a status.
    """

    def __init__(self, progress_bar: Progress) -> None:
        super().__init__()
        self._progress_bar = progress_bar
        self._console = progress_bar.console
        self._task_id = progress_bar.add_task("Loading TensorFlow", total=None)
        self._running_steps: defaultdict[int | None, _StepState] = defaultdict(_StepState)  # by process id
        self._printed_step_names: set[str] = set()

    def reset(self, step_count: int) -> None:
        """Restart the bar for a pipeline of `step_count` steps."""
        self._printed_step_names.clear()
        self._progress_bar.update(self._task_id, total=step_count, completed=0)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        step_match = _STEP_MESSAGE.fullmatch(message)
        if getattr(record, "persistent", False):
            self._console.print(f"    {message}")
        elif record.name == PROGRESS_LOGGER_NAME:
            self._update_status(self._running_steps[record.process], message)
        elif message.startswith(_CACHE_HIT_MESSAGE):
            self._running_steps[record.process].status = "cached"
        elif step_match is None:
            return
        elif step_match["state"] == "running":
            self._running_steps[record.process] = _StepState(step_match["step_id"].replace("_", " "), record.created)
        else:
            self._finish_step(self._running_steps.pop(record.process, _StepState()), record.created)
        description = "   ".join(f"{step.name}  {step.status}" for step in self._running_steps.values())
        self._progress_bar.update(self._task_id, description=description)

    def _update_status(self, step: _StepState, status: str) -> None:
        step.status = status
        if not self._console.is_interactive:
            self._console.print(f"    {step.name}: {status}" if step.name else f"    {status}")

    def _finish_step(self, step: _StepState, end_time: float) -> None:
        if step.name in self._printed_step_names:  # a parallel run repeats its steps as cache hits
            return
        self._printed_step_names.add(step.name)
        self._console.print(f"  {step.name:<24}{end_time - step.start_time:6.1f} s  {step.status}".rstrip())
        self._progress_bar.advance(self._task_id)


@contextmanager
def show_progress(log_file: Path, is_visible: bool) -> Iterator[ProgressHandler]:
    """Send all output and logging to `log_file`, and show the progress on standard error if `is_visible`."""
    with ExitStack() as stack:
        original_stderr = stack.enter_context(os.fdopen(os.dup(STDERR_DESCRIPTOR), "w", encoding="utf-8"))
        log_stream = stack.enter_context(log_file.open("w", buffering=1, encoding="utf-8"))
        stack.enter_context(redirect_descriptors(log_stream.fileno()))
        stack.enter_context(redirect_stdout(log_stream))
        stack.enter_context(redirect_stderr(log_stream))
        console = Console(file=original_stderr, quiet=not is_visible, markup=False, highlight=False, soft_wrap=True)
        progress_handler = ProgressHandler(stack.enter_context(_create_progress_bar(console)))
        file_handler = logging.StreamHandler(log_stream)
        file_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        stack.enter_context(redirect_logging([progress_handler, file_handler]))
        try:
            yield progress_handler
        except BaseException:
            logging.exception("The run stopped")
            raise


def _create_progress_bar(console: Console) -> Progress:
    return Progress(
        SpinnerColumn(),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
    )
