"""The program of each container in a compiled spec. It adapts the step's payload and calls TFX's entry point.

Vertex AI and open-source Kubeflow Pipelines pass a step different payloads, and TFX supports only Vertex AI's.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from upath import UPath

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.pipeline import retention
from facetrec.pipeline.retention import KubeflowRun
from facetrec.reader.beam.options import unwrap_input_errors
from facetrec.store.io import lock
from facetrec.store.io.atomic import remove_path
from facetrec.store.layout import RootLayout
from facetrec.store.registry.erasure_state import ErasureState

# The type of the outputs that TFX doesn't know, such as Kubeflow's `executor-logs`.
UNTYPED_ARTIFACT = {"schemaTitle": "system.Artifact"}
_FIRST_STEP_ID = "refresh"
_LAST_STEP_ID = "report"

JsonObject = dict[str, Any]


def build_command(step_id: str, config: Config) -> list[str]:
    """Return the container's command. TFX's arguments follow it."""
    return ["python", "-m", __name__, f"--step={step_id}", f"--root={config.root}", f"--keep={config.keep}"]


def main(argv: Sequence[str]) -> None:
    """Run one step. `argv` has the flags of `build_command`, TFX's flags and any Beam options."""
    arguments, beam_options = _parse_arguments(argv)
    step_id = arguments.step
    layout = RootLayout(arguments.root)
    first_output = next(iter(_unwrap_artifacts(arguments.payload["outputs"]).values()))
    run_directory = _find_run_directory(_get_relative_path(layout, first_output["uri"]), step_id)

    is_first = step_id == _FIRST_STEP_ID
    is_last = step_id == _LAST_STEP_ID
    needs_lock = is_first or is_last or step_id.endswith("-pusher")
    with lock.lock_root(layout, lock.STEP_LOCK_TIMEOUT_SECONDS) if needs_lock else nullcontext():
        with nullcontext() if is_first else _track_step(layout, run_directory, is_last), unwrap_input_errors():
            _run_executor(layout, arguments.executor_class_path, arguments.payload, arguments.input_spec, beam_options)
        if is_first:  # the run is recorded after the refresh, which applies any pending erasure
            KubeflowRun(folder=run_directory, erased=ErasureState.load(layout).users).save(layout)
        if is_first or is_last:  # at the start too, so that scheduled runs that keep failing don't accumulate
            retention.prune_artifacts(layout, Config(root=arguments.root, keep=arguments.keep))


def _parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the known arguments, and the others, which are Beam options."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--step", required=True)
    parser.add_argument("--root", required=True)
    parser.add_argument("--keep", type=int, required=True)
    parser.add_argument("--executor_class_path", required=True)
    parser.add_argument("--json_serialized_invocation_args", dest="payload", type=json.loads, required=True)
    parser.add_argument("--json_serialized_inputs_spec_args", dest="input_spec", type=json.loads, required=True)
    return parser.parse_known_args(argv)


def _get_relative_path(layout: RootLayout, uri: str) -> str:
    """Return the path under the root's artifacts directory at which the artifact `uri` is stored.

    Unless a run overrides it, Kubeflow ignores the spec's root and assigns URIs in its own bucket. Those are mapped
    under the root too, where pruning and erasure reach them.
    """
    root_prefix = f"{layout.artifacts_directory}/"
    if uri.startswith(root_prefix):
        return uri.removeprefix(root_prefix)
    return uri.replace("://", "/", 1).lstrip("/")


def _get_storage_uri(layout: RootLayout, uri: str) -> str:
    return str(layout.artifacts_directory / _get_relative_path(layout, uri))


def _find_run_directory(output_path: str, step_id: str) -> str:
    """Return RUN from an output's path, which is RUN/STEP/ID/KEY on Kubeflow and RUN/STEP_ID/KEY on Vertex AI."""
    match = re.match(rf"(.+)/{step_id}[/_]", output_path)
    if match is None:
        raise InputError(f"The step {step_id} can't identify its run from the path of its output, {output_path}.")
    return match[1]


@contextmanager
def _track_step(layout: RootLayout, run_directory: str, is_last: bool) -> Iterator[None]:
    """Record the run's activity before and after a step, and abort the run if users were erased since it started."""
    run = next((run for run in KubeflowRun.load_all(layout) if run.folder == run_directory), None)
    if run is None:
        raise InputError("This run's artifacts have been pruned; start a new run.")
    _abort_if_erased(layout, run)
    run.save(layout)
    try:
        yield
    finally:
        _abort_if_erased(layout, run)
    run.save(layout, is_finished=is_last)


def _abort_if_erased(layout: RootLayout, run: KubeflowRun) -> None:
    if run.erased == ErasureState.load(layout).users:
        return
    for path in (layout.artifacts_directory / run.folder, layout.checkpoints_directory, layout.rejects_directory):
        remove_path(path)
    run.save(layout, is_finished=True)
    raise InputError("Users were erased after this run began, so its artifacts were deleted; start a new run.")


def _run_executor(
    layout: RootLayout, executor_class_path: str, payload: JsonObject, input_spec: JsonObject, beam_options: list[str]
) -> None:
    """Run a TFX executor with its artifacts under the root, and report its outputs to the orchestrator.

    `payload` is the orchestrator's ExecutorInput, and `input_spec` is the step's ComponentInputsSpec.
    """
    from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_run_executor

    inputs = _unwrap_artifacts(payload["inputs"])
    for key, artifact in inputs.items():
        artifact["type"] = input_spec["artifacts"][key]["artifactType"]  # Kubeflow omits the instance schema
    outputs = {key: artifact for key, artifact in _unwrap_artifacts(payload["outputs"]).items() if _is_typed(artifact)}
    with tempfile.TemporaryDirectory() as temp_directory:
        result_file = Path(temp_directory, "result.json")
        invocation = {
            "inputs": payload["inputs"] | {"artifacts": _wrap_artifacts(layout, inputs)},
            "outputs": {"artifacts": _wrap_artifacts(layout, outputs), "outputFile": str(result_file)},
        }
        arguments = argparse.Namespace(
            executor_class_path=executor_class_path,
            json_serialized_invocation_args=json.dumps(invocation),
            json_serialized_inputs_spec_args=json.dumps(input_spec),
        )
        kubeflow_v2_run_executor.main((arguments, beam_options))
        executor_output = json.loads(result_file.read_bytes())
    for key, artifact in _unwrap_artifacts(executor_output).items():
        artifact["uri"] = outputs[key]["uri"]  # Kubeflow rejects a URI outside its own root
        artifact.setdefault("metadata", {})["location"] = _get_storage_uri(layout, artifact["uri"])
    output_file = UPath(payload["outputs"]["outputFile"])
    output_file.parent.mkdir(parents=True, exist_ok=True)
    output_file.write_text(json.dumps(executor_output))


def _unwrap_artifacts(message: JsonObject) -> dict[str, JsonObject]:
    """Map each key of a message's `artifacts` to its artifact. In this pipeline every list has exactly one."""
    return {key: artifact_list["artifacts"][0] for key, artifact_list in message.get("artifacts", {}).items()}


def _wrap_artifacts(layout: RootLayout, artifacts: dict[str, JsonObject]) -> JsonObject:
    """Return the `artifacts` field of a message, with each URI replaced by its location under the root."""
    return {
        key: {"artifacts": [artifact | {"uri": _get_storage_uri(layout, artifact["uri"])}]}
        for key, artifact in artifacts.items()
    }


def _is_typed(artifact: JsonObject) -> bool:
    return artifact["type"].get("schemaTitle") != UNTYPED_ARTIFACT["schemaTitle"]


if __name__ == "__main__":
    # The file lock goes under the working directory, and a cluster may choose a user who can't write to the image's.
    os.chdir(tempfile.mkdtemp())
    try:
        main(sys.argv[1:])
    except InputError as error:
        sys.exit(str(error))
