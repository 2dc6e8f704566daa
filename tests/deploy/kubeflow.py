"""Simulators of the back ends that run a compiled pipeline spec.

`Kubeflow` follows open-source Kubeflow Pipelines 2 (backend/src/v2), where driver/ builds the executor input, and
component/launcher_v2.go runs the command and collects its outputs. `Vertex` follows TFX's notes on Vertex AI.
"""

import graphlib
import os
import re
import runpy
import subprocess
import sys
import tempfile
import uuid
from abc import ABC, abstractmethod
from pathlib import Path

import yaml
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2
from typer.testing import CliRunner
from upath import UPath

from facetrec.cli.app import app
from tests.support.forkserver import FORKSERVER_CONTEXT

IMAGE = "registry.example.com/facetrec:1"
DEFAULT_ROOT = "minio://mlpipeline/v2/artifacts"  # Kubeflow's pipeline root for a run that specifies none
INHERITED_VARIABLES = ("PYTHONPATH", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")


def compile_spec(directory, output="pipeline.yaml", **settings):
    """Write a config with `settings` to `directory`, run `facetrec compile` on it, and return the spec's text."""
    config_file = directory / "facetrec.yaml"
    config_file.write_text(yaml.dump({"name": "My_Shop", "root": "s3://shop/runs"} | settings))
    spec_file = directory / output
    arguments = ["compile", str(config_file), "--image", IMAGE, "--output", str(spec_file)]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    return spec_file.read_text()


def run_in_subprocess(command, environment, working_directory, log_file):
    """Run a step's command in a new interpreter, and return its exit code."""
    with open(log_file, "wb") as stream:
        return subprocess.run(command, env=environment, cwd=working_directory, stdout=stream, stderr=stream).returncode


def run_in_fork(command, environment, working_directory, log_file):
    """Run a step's command in a child of the fork server, which saves the import time, and return its exit code."""
    process = FORKSERVER_CONTEXT.Process(target=_run_module, args=(command, environment, working_directory, log_file))
    process.start()
    process.join()
    return process.exitcode


def _run_module(command, environment, working_directory, log_file):
    """Run `command`, which is `python -m MODULE ARGUMENTS...`, in this process."""
    for descriptor in (1, 2):
        os.dup2(os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    tempfile.tempdir = None  # so that TMPDIR is read again
    sys.argv = command[2:]
    runpy.run_module(command[2], run_name="__main__")


class SimulatedRun(ABC):
    """One run of a spec. Each step gets empty directories under `pods_directory`, and only the spec's variables.

    `run_command` executes a step, as `run_in_fork` does. `secrets` maps a Kubernetes secret's name to its data.
    """

    def __init__(self, spec_text, pods_directory, run_command, root=None, secrets=None):
        self.spec, *self.platform_specs = yaml.safe_load_all(spec_text)
        json_format.ParseDict(self.spec, pipeline_spec_pb2.PipelineSpec())  # validates it
        self.tasks = self.spec["root"]["dag"]["tasks"]
        self.id = str(uuid.uuid4())
        self.root = root or self.spec["defaultPipelineRoot"]
        self.pods_directory = pods_directory / self.id
        self.run_command = run_command
        self.secrets = secrets
        self.outputs = {}  # step id -> output key -> artifact

    @property
    @abstractmethod
    def artifacts_uri(self):
        """The URI under which the back end allocates this run's artifacts."""

    def get_step_ids(self):
        """Return the ids of all steps in topological order."""
        dependencies = {step_id: task.get("dependentTasks", []) for step_id, task in self.tasks.items()}
        return list(graphlib.TopologicalSorter(dependencies).static_order())

    def run_steps(self, *step_ids):
        """Run `step_ids`, or by default all steps, and return this run."""
        for step_id in step_ids or self.get_step_ids():
            self.run_step(step_id)
        return self

    def run_step(self, step_id):
        """Run one step and record its outputs. Raises AssertionError with the end of its log if it fails."""
        task = self.tasks[step_id]
        component = self.spec["components"][task["componentRef"]["name"]]
        container = self.spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        pod_directory = self.pods_directory / step_id
        for name in ("work", "home", "tmp"):
            (pod_directory / name).mkdir(parents=True)
        environment = _build_environment(container, pod_directory) | self.get_secret_variables(component)

        inputs = self._resolve_inputs(task)
        output_definitions = component["outputDefinitions"]["artifacts"]
        output_types = {key: definition["artifactType"] for key, definition in output_definitions.items()}
        outputs, executor_output_file = self._allocate_outputs(step_id, output_types, pod_directory)
        executor_input = _build_executor_input(task, inputs, outputs, executor_output_file)
        executor_input, *command = self._prepare_launch(
            [executor_input, *container["command"], *container["args"]], environment, inputs, pod_directory
        )
        assert command[:2] == ["python", "-m"]
        command = [argument.replace("{{$}}", executor_input) for argument in command]

        log_file = pod_directory / "log"
        exit_code = self.run_command(command, environment, pod_directory / "work", log_file)
        assert not exit_code, f"{step_id}: {log_file.read_text()[-4000:]}"
        _merge_executor_output(outputs, executor_output_file)
        self.outputs[step_id] = {
            key: self._record_artifact(key, artifact, pod_directory) for key, artifact in outputs.items()
        }

    def get_secret_variables(self, component):
        """Return the environment variables that the platform specs give `component` from secrets."""
        variables = {}
        for platform_spec in self.platform_specs:
            json_format.ParseDict(platform_spec, pipeline_spec_pb2.PlatformSpec())  # validates it
            executors = platform_spec["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
            for secret in executors[component["executorLabel"]]["secretAsEnv"]:
                secret_data = self.secrets[secret["secretName"]]
                variables |= {entry["envVar"]: secret_data[entry["secretKey"]] for entry in secret["keyToEnv"]}
        return variables

    def _resolve_inputs(self, task):
        """Return the task's input artifacts by key, from the outputs of earlier steps."""
        inputs = {}
        for key, input_spec in task["inputs"].get("artifacts", {}).items():
            source = input_spec["taskOutputArtifact"]
            inputs[key] = self.outputs[source["producerTask"]][source["outputArtifactKey"]]
        return inputs

    @abstractmethod
    def _allocate_outputs(self, step_id, output_types, pod_directory):
        """Return the step's output artifacts by key, and the file to which it must write its executor output."""

    @abstractmethod
    def _prepare_launch(self, arguments, environment, inputs, pod_directory):
        """Do what the back end does before it starts a container, and return `arguments` with placeholders resolved."""

    @abstractmethod
    def _record_artifact(self, key, artifact, pod_directory):
        """Return an output artifact as a later step receives it from the back end's metadata store."""


class Kubeflow(SimulatedRun):
    @property
    def artifacts_uri(self):
        return f"{self.root}/{self.spec['pipelineInfo']['name']}/{self.id}"

    def _allocate_outputs(self, step_id, output_types, pod_directory):
        task_uri = f"{self.artifacts_uri}/{step_id}/{uuid.uuid4()}"
        output_types = output_types | {"executor-logs": {"schemaTitle": "system.Artifact"}}
        outputs = {
            key: {"name": key, "type": artifact_type, "uri": f"{task_uri}/{key}"}
            for key, artifact_type in output_types.items()
        }
        outputs["executor-logs"]["uri"] += "-0"
        task_directory = _get_local_path(pod_directory, task_uri)
        task_directory.mkdir(parents=True)
        return outputs, task_directory / "output_metadata.json"

    def _prepare_launch(self, arguments, environment, inputs, pod_directory):
        if self.root.startswith("s3://"):  # the launcher downloads the inputs
            for artifact in inputs.values():
                path = UPath(artifact["uri"])
                if path.exists():
                    path.fs.get(f"{path.path}/", str(_get_local_path(pod_directory, artifact["uri"])), recursive=True)
        # Argo resolves its placeholder, and then Kubernetes expands variable references.
        arguments = [argument.replace("{{workflow.name}}", "my-shop-x7") for argument in arguments]
        return [_expand_variables(argument, environment) for argument in arguments]

    def _record_artifact(self, key, artifact, pod_directory):
        assert artifact["uri"].startswith(self.artifacts_uri), "the launcher fails a step for a URI outside its root"
        assert None not in artifact.get("metadata", {}).values()
        if key == "executor-logs" and self.root.startswith("s3://"):
            UPath(artifact["uri"]).write_bytes((pod_directory / "log").read_bytes())
        return artifact | {"name": str(uuid.uuid4().int % 10**6), "type": {"instanceSchema": ""}}


class Vertex(SimulatedRun):
    @property
    def artifacts_uri(self):
        return f"{self.root}/123456789012/{self.spec['pipelineInfo']['name']}-{self.id}"

    def _allocate_outputs(self, step_id, output_types, pod_directory):
        task_uri = f"{self.artifacts_uri}/{step_id}_-{uuid.uuid4().int % 10**18}"
        metadata_store = "projects/123456789012/locations/us-central1/metadataStores/default"
        outputs = {
            key: {
                "name": f"{metadata_store}/artifacts/{uuid.uuid4().int % 10**18}",
                "type": artifact_type,
                "uri": f"{task_uri}/{key}",
            }
            for key, artifact_type in output_types.items()
        }
        return outputs, UPath(task_uri) / "executor_output.json"

    def _prepare_launch(self, arguments, environment, inputs, pod_directory):
        return arguments

    def _record_artifact(self, key, artifact, pod_directory):
        return artifact


def _build_environment(container, pod_directory):
    environment = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    environment |= {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "HOME": str(pod_directory / "home"),
        "TMPDIR": str(pod_directory / "tmp"),
    }
    return environment | {variable["name"]: variable["value"] for variable in container.get("env", [])}


def _build_executor_input(task, inputs, outputs, executor_output_file):
    """Return the ExecutorInput message as JSON."""
    parameters = {key: parameter["runtimeValue"]["constant"] for key, parameter in task["inputs"]["parameters"].items()}
    fields = {
        "inputs": {"parameterValues": parameters, "artifacts": _to_artifact_lists(inputs)},
        "outputs": {"artifacts": _to_artifact_lists(outputs), "outputFile": str(executor_output_file)},
    }
    return json_format.MessageToJson(json_format.ParseDict(fields, pipeline_spec_pb2.ExecutorInput()), indent=None)


def _merge_executor_output(outputs, executor_output_file):
    """Update the artifacts in `outputs` with the fields that the step reported, except their names."""
    message = json_format.Parse(executor_output_file.read_text(), pipeline_spec_pb2.ExecutorOutput())
    for key, artifact_list in json_format.MessageToDict(message).get("artifacts", {}).items():
        outputs[key] |= {field: value for field, value in artifact_list["artifacts"][0].items() if field != "name"}


def _to_artifact_lists(artifacts):
    return {key: {"artifacts": [artifact]} for key, artifact in artifacts.items()}


def _expand_variables(argument, environment):
    """Expand `$(NAME)` and `$$` as Kubernetes does. A reference to an undefined variable is left unchanged."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: environment.get(match[1], match[0]) if match[1] else "$", argument)


def _get_local_path(pod_directory, uri):
    """Return the path of `uri` in the launcher's volumes. It has an empty one for each scheme, such as /s3."""
    return pod_directory / uri.replace("://", "/").lstrip("/")
