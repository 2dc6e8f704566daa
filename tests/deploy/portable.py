"""Beam's portable job service with a pool of worker processes, as a substitute for a Flink or Spark cluster.

They use the protocol that Beam's Python SDK uses with those runners. They listen on every interface, so the tests run
them in a network namespace, which needs root. Running this module starts the job service.
"""

import os
import subprocess
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
from apache_beam.portability.api import beam_job_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.fn_api_runner.worker_handlers import ControlConnection
from apache_beam.runners.portability.local_job_service import BeamJob, LocalJobServicer

from tests.deploy.systems import REPOSITORY_DIRECTORY, run_daemon
from tests.support.environment import get_clean_environment
from tests.support.servers import wait_until

POOL_PORT = 50000
SERVICE_PORT = 8099
# The commands, options and variable of docs/batch.md.
POOL_COMMAND = f"python -m apache_beam.runners.worker.worker_pool_main --service_port {POOL_PORT}"
SERVICE_COMMAND = "python -m tests.deploy.portable"
BEAM_OPTIONS = [
    "--runner=PortableRunner",
    f"--job_endpoint=localhost:{SERVICE_PORT}",
    "--environment_type=EXTERNAL",
    f"--environment_config=localhost:{POOL_PORT}",
    "--job_server_timeout=86400",
]
ENVIRONMENT = get_clean_environment(TF_USE_LEGACY_KERAS="1", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
RESTART_MESSAGE = "Restarting the job"


@dataclass
class Cluster:
    command_prefix: list[str]  # runs a command in the cluster's namespaces
    pool_process: subprocess.Popen
    pool_log_file: Path
    service_log_file: Path

    def start_facetrec(self, *arguments):
        """Start `facetrec ARGUMENTS...` in the cluster's network, and return the process."""
        command = [*self.command_prefix, "python", "-m", "facetrec", *map(str, arguments)]
        return subprocess.Popen(command, env=ENVIRONMENT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def count_started_workers(self):
        """Return the cumulative worker count. Each job starts its own workers."""
        return self.pool_log_file.read_text().count("Starting worker")

    def count_restarts(self):
        return self.service_log_file.read_text().count(RESTART_MESSAGE)

    def list_worker_pids(self):
        """Return the process ids of the pool's workers, oldest first."""
        command = ["ps", "-o", "pid=", "--sort=start_time", "--ppid", str(self.pool_process.pid)]
        return list(map(int, subprocess.run(command, capture_output=True, check=False).stdout.split()))


@contextmanager
def run_cluster(log_directory):
    """Start the worker pool and the job service in new network and UTS namespaces, and yield the `Cluster`."""
    pool_log_file = log_directory / "pool.log"
    service_log_file = log_directory / "service.log"
    with ExitStack() as stack:

        def start_daemon(command, log_file):
            return stack.enter_context(run_daemon(command, log_file, env=ENVIRONMENT, cwd=REPOSITORY_DIRECTORY))

        script = f"ip link set lo up && hostname localhost && echo up && exec {POOL_COMMAND}"
        pool_process = start_daemon(["unshare", "--net", "--uts", "sh", "-c", script], pool_log_file)
        wait_until(pool_log_file.read_text)  # the namespaces exist once the script has printed
        command_prefix = ["nsenter", "--net", "--uts", f"--target={pool_process.pid}"]
        start_daemon([*command_prefix, *SERVICE_COMMAND.split()], service_log_file)
        wait_until(lambda: all(_is_port_open(pool_process.pid, port) for port in (POOL_PORT, SERVICE_PORT)))
        yield Cluster(command_prefix, pool_process, pool_log_file, service_log_file)


def _is_port_open(pid, port):
    """Return whether a TCP socket uses `port` in the network namespace of process `pid`."""
    return any(f":{port:04X} " in Path(f"/proc/{pid}/net/{table}").read_text() for table in ("tcp", "tcp6"))


class RestartingJob(BeamJob):
    """A job with two workers, which restarts once if a worker dies, as a Flink job can.

    Beam's own job has one worker, and blocks forever if it dies.
    """

    worker_failure: Future = Future()  # completes when a worker of the current job disconnects

    def _invoke_runner(self):
        self.set_state(beam_job_api_pb2.JobState.RUNNING)
        RestartingJob.worker_failure = Future()
        first_attempt = ThreadPoolExecutor().submit(self._run_attempt)
        wait([first_attempt, RestartingJob.worker_failure], return_when=FIRST_COMPLETED)
        if not RestartingJob.worker_failure.done():
            return first_attempt.result()
        print(RESTART_MESSAGE, flush=True)  # the surviving worker continues with its current bundle
        return self._run_attempt()

    def _run_attempt(self):
        runner = FnApiRunner(provision_info=self._provision_info)
        runner._num_workers = 2
        return runner.run_via_runner_api(self._pipeline_proto, self.pipeline_options())


def main():
    read_responses = ControlConnection._read

    def read_responses_and_report_failure(connection):
        try:
            read_responses(connection)
        except grpc.RpcError:
            RestartingJob.worker_failure.set_result(None)

    ControlConnection._read = read_responses_and_report_failure
    service = LocalJobServicer(beam_job_type=RestartingJob)
    service.start_grpc_server(SERVICE_PORT)
    threading.Event().wait()


if __name__ == "__main__":
    main()
