"""Runs two models' steps in two processes, since much of a step is single-threaded Python.

Each process runs one model's steps up to its Pusher. The main process then runs the whole pipeline, which finds those
steps in TFX's cache. So only the main process publishes, and it retries a step that failed in the worker and reports
the error.
"""

import gc
import logging
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING

from facetrec.pipeline.local.output_capture import redirect_logging

if TYPE_CHECKING:
    from tfx.proto.orchestration.pipeline_pb2 import Pipeline as CompiledPipeline

# `multiprocessing.Process` would execute the caller's script again. The arguments are a descriptor and `sys.path`.
_WORKER_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import run_worker; run_worker(int(sys.argv[1]))"
)


class WorkerProcess:
    """A child process that runs one model's steps. The constructor starts it, and it never outlives its parent."""

    def __init__(self) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            command = [sys.executable, "-c", _WORKER_PROGRAM, str(descriptor), *sys.path]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[descriptor])
        self._log_thread = threading.Thread(target=self._receive_log_records, daemon=True)
        self._log_thread.start()

    def fill_cache(self, pipeline: "CompiledPipeline", main_model: str, worker_model: str) -> None:
        """Run the steps before the Pushers: those of `main_model` here, and those of `worker_model` in the worker.

        `pipeline` is already compiled, so that both processes use the same cache keys.
        """
        # Both ExampleGens run first, so that an error in either model's files is reported before any training.
        run_compiled_pipeline(_filter_steps(pipeline, lambda step_id: step_id.endswith("_ExampleGen")))
        with suppress(ConnectionError):  # if the worker has died, the whole pipeline runs its steps later
            self._connection.send_bytes(_select_steps_before_pusher(pipeline, worker_model).SerializeToString())
        run_compiled_pipeline(_select_steps_before_pusher(pipeline, main_model))
        self._log_thread.join()

    def close(self) -> None:
        """Kill the worker if it is still running. Calling this again has no effect."""
        self._process.kill()
        self._process.wait()
        self._log_thread.join()
        self._connection.close()

    def _receive_log_records(self) -> None:
        """Pass the worker's log records to this process's handlers, until it sends None or exits."""
        with suppress(EOFError, OSError):
            for record in iter(self._connection.recv, None):
                logging.getLogger().handle(record)


class _ConnectionHandler(QueueHandler):
    """Sends log records through a Connection instead of a queue."""

    def enqueue(self, record: logging.LogRecord) -> None:
        self.queue.send(record)  # type: ignore[attr-defined]


def run_worker(descriptor: int) -> None:
    """In the worker, receive a compiled pipeline from the connection `descriptor`, run it, and send back its log."""
    gc.set_threshold(100_000)  # as the command line does, to speed up the imports
    from tfx.proto.orchestration import pipeline_pb2

    import facetrec.pipeline.definition  # noqa: F401  (loads TensorFlow while the parent runs the ExampleGens)

    connection = Connection(descriptor)
    pipeline = pipeline_pb2.Pipeline.FromString(connection.recv_bytes())
    threading.Thread(target=_exit_with_parent, args=[connection], daemon=True).start()
    with redirect_logging([_ConnectionHandler(connection)]):  # type: ignore[arg-type]
        try:
            run_compiled_pipeline(pipeline)
        except Exception:
            logging.exception("The worker process failed")
        connection.send(None)


def run_compiled_pipeline(pipeline: "CompiledPipeline") -> None:
    """Run `pipeline` with TFX's LocalDagRunner in this process."""
    from tfx.orchestration.local.local_dag_runner import LocalDagRunner

    # TFX's Beam steps parse the program's arguments as absl flags, and would fail on a script's own `-v`.
    original_arguments = sys.argv
    sys.argv = original_arguments[:1]
    try:
        LocalDagRunner().run_with_ir(pipeline)
    finally:
        sys.argv = original_arguments


def _exit_with_parent(connection: Connection) -> None:
    """Kill this process when the connection closes. A killed parent loses the root's lock, so writing must stop."""
    connection.poll(None)
    signal.raise_signal(signal.SIGKILL)


def _select_steps_before_pusher(pipeline: "CompiledPipeline", model: str) -> "CompiledPipeline":
    return _filter_steps(pipeline, lambda step_id: step_id.startswith(f"{model}_") and not step_id.endswith("_Pusher"))


def _filter_steps(pipeline: "CompiledPipeline", predicate: Callable[[str], bool]) -> "CompiledPipeline":
    """Return a copy of `pipeline` with only the steps whose id satisfies `predicate`."""
    filtered_pipeline = type(pipeline)()
    filtered_pipeline.CopyFrom(pipeline)
    del filtered_pipeline.nodes[:]
    filtered_pipeline.nodes.extend(node for node in pipeline.nodes if predicate(node.pipeline_node.node_info.id))
    return filtered_pipeline
