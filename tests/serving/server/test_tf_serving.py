"""How `facetrec serve` starts TF Serving. A script that prints its arguments replaces the executable."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from facetrec.serving.server.tf_serving import EXECUTABLE_NAME
from tests.support.environment import get_clean_environment


@pytest.fixture
def project(create_toy_project, tmp_path):
    """A toy project whose path needs escaping in a text proto."""
    return create_toy_project().rename(tmp_path / 'a "café"')


@pytest.fixture
def run_serve_command(project, tmp_path):
    fake_executable = tmp_path / EXECUTABLE_NAME
    fake_executable.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    fake_executable.chmod(0o755)
    environment = get_clean_environment(PATH=str(tmp_path), TMPDIR=str(tmp_path))

    def run_command(*options):
        command = [sys.executable, "-m", "facetrec", "serve", project / "facetrec.yaml", *options]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    return run_command


def parse_printed_flags(result):
    return dict(line.split("=", 1) for line in result.stdout.splitlines() if line.startswith("--"))


def test_tf_serving_on_the_path_is_started_with_generated_configs(run_serve_command, project):
    flags = parse_printed_flags(run_serve_command("--host=0.0.0.0", "--rest-port=9001", "--grpc-port=9000"))
    assert flags["--rest_api_port"] == "9001"
    assert flags["--port"] == "9000"
    assert flags["--enable_batching"] == "false"
    assert int(flags["--num_load_threads"]) > 1
    assert "disable_meta_optimizer: true" in Path(flags["--tensorflow_session_config_file"]).read_text()
    server_config = text_format.Parse(Path(flags["--model_config_file"]).read_text(), ModelServerConfig())
    base_paths = {model.name: model.base_path for model in server_config.model_config_list.config}
    assert base_paths == {"maint": str(project / "runs/serving/maint")}

    flags = parse_printed_flags(run_serve_command("--host=0.0.0.0", "--batching"))
    assert "pad_variable_length_inputs" in Path(flags["--batching_parameters_file"]).read_text()


def test_default_host_is_loopback_and_port_in_use_gives_a_one_line_error(run_serve_command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_serve_command(f"--rest-port={listener.getsockname()[1]}")
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("Can't listen on 127.0.0.1")
