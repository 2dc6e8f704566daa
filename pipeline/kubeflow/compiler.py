"""Compiles the pipeline for Kubeflow Pipelines v2 and Vertex AI."""

import re
from copy import deepcopy
from typing import Any

from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineDeploymentConfig
from tfx.orchestration.kubeflow.v2.kubeflow_v2_dag_runner import KubeflowV2DagRunner, KubeflowV2DagRunnerConfig

from facetrec.config.config import Config
from facetrec.config.kubeflow import KubeflowSettings, ResourceSettings
from facetrec.errors import InputError
from facetrec.pipeline.definition import assemble_pipeline, create_components
from facetrec.pipeline.kubeflow import entrypoint

_TRAINING_STEP_TYPES = ("trainer", "refit")
_VALID_ROOT = re.compile(r"(gs|s3)://[\w.-]+(/[^?${]*)?")
_PLACEHOLDER_START = re.compile(r"\$|\{(?=\{)")


def compile_spec(config: Config, image: str) -> dict[str, Any]:
    """Return a PipelineSpec whose steps run in `image`. It reads no input file, so it can be run on a schedule."""
    _validate_config(config)
    renamed_config = config.model_copy(update={"name": _to_kubernetes_name(config.name)})
    components = create_components(renamed_config, is_local=False)
    pipeline = assemble_pipeline(renamed_config, components, is_local=False)
    step_ids = [_to_kubernetes_name(component.id) for component in pipeline.components]
    step_resources = _resolve_resources(config.kubeflow, step_ids)
    for component, step_id in zip(pipeline.components, step_ids, strict=True):
        component.with_id(step_id)
        if step_id in step_resources:
            component.with_platform_config(_build_resource_spec(step_resources[step_id]))
    runner = KubeflowV2DagRunner(KubeflowV2DagRunnerConfig(default_image=image, use_pipeline_spec_2_1=True))
    spec = runner.run(pipeline, write_out=False)["pipelineSpec"]
    for step_id in spec["root"]["dag"]["tasks"]:
        _adapt_step(spec, step_id, config)
    return spec | {"defaultPipelineRoot": pipeline.pipeline_info.pipeline_root}


def build_platform_spec(spec: dict[str, Any], secrets: dict[str, dict[str, str]]) -> dict[str, Any]:
    """Return the YAML document that follows `spec`, and sets each step's environment from Kubernetes secrets.

    `secrets` maps a secret's name to `{environment variable: key in the secret}`.
    """
    secret_entries = [
        {"secretName": name, "keyToEnv": [{"envVar": variable, "secretKey": key} for variable, key in keys.items()]}
        for name, keys in secrets.items()
    ]
    # Each executor gets a copy, so that the YAML has no aliases.
    executors = {label: {"secretAsEnv": deepcopy(secret_entries)} for label in spec["deploymentSpec"]["executors"]}
    return {"platforms": {"kubernetes": {"deploymentSpec": {"executors": executors}}}}


def _validate_config(config: Config) -> None:
    if config.strategy == "multi-worker":
        raise InputError("A Kubeflow step is one container, so use `strategy: mirrored`, not `multi-worker`.")
    if not _VALID_ROOT.fullmatch(config.root):
        raise InputError(
            f"On Kubeflow `root` must be s3://BUCKET/PATH or gs://BUCKET/PATH; received {config.root}. For MinIO "
            "write s3://, with AWS_ENDPOINT_URL under `kubeflow.env`. To keep a root's models, copy it there first."
        )


def _adapt_step(spec: dict[str, Any], step_id: str, config: Config) -> None:
    """Edit one step of TFX's `spec` in place, so that open-source Kubeflow runs it through `entrypoint`."""
    task = spec["root"]["dag"]["tasks"][step_id]
    component_name = f"comp-{step_id}"  # kfp's own tools rely on this prefix
    task["componentRef"]["name"] = component_name
    component = spec["components"].pop(step_id)
    spec["components"][component_name] = component
    # A step identifies its run from the URI of an output, so each needs at least one.
    placeholder_output = {"done": {"artifactType": dict(entrypoint.UNTYPED_ARTIFACT)}}
    component.setdefault("outputDefinitions", {"artifacts": placeholder_output})
    container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
    container["command"] = entrypoint.build_command(step_id, config)
    if config.kubeflow.env:
        container["env"] = [{"name": name, "value": value} for name, value in config.kubeflow.env.items()]
    for parameter in task["inputs"]["parameters"].values():
        parameter["runtimeValue"]["constant"] = _escape_placeholders(parameter["runtimeValue"]["constant"])


def _to_kubernetes_name(name: str) -> str:
    """Return `name` without capitals and underscores, which Kubernetes doesn't allow."""
    return name.lower().replace("_", "-")


def _escape_placeholders(value: Any) -> Any:
    """Replace `$` and the start of `{{` with JSON escapes, since Argo expands {{name}}, and Kubernetes $(NAME) and $$.

    They can occur only inside the strings of a JSON parameter, where an escape is equivalent.
    """
    if not isinstance(value, str):
        return value
    return _PLACEHOLDER_START.sub(lambda match: rf"\u{ord(match[0]):04x}", value)


def _resolve_resources(settings: KubeflowSettings, step_ids: list[str]) -> dict[str, ResourceSettings]:
    """Return the resources of each step that requests any.

    An entry for a step id (`maint-trainer`) overrides one for its type (`trainer`), which overrides the top-level
    settings. Those apply only to the training steps.
    """
    step_types = {step_id: step_id.rpartition("-")[2] for step_id in step_ids}
    for name in settings.steps:
        if _to_kubernetes_name(name) not in (*step_types, *step_types.values()):
            type_names = ", ".join(dict.fromkeys(step_types.values()))
            raise InputError(f"`kubeflow.steps` names {name}, which this pipeline lacks. Its steps are {type_names}.")
    overrides = {
        _to_kubernetes_name(name): resources.model_dump(exclude_none=True) for name, resources in settings.steps.items()
    }
    training_defaults = settings.model_dump(include=set(ResourceSettings.model_fields))
    step_resources = {}
    for step_id, step_type in step_types.items():
        defaults = training_defaults if step_type in _TRAINING_STEP_TYPES else {}
        values = defaults | overrides.get(step_type, {}) | overrides.get(step_id, {})
        if values:
            step_resources[step_id] = ResourceSettings(**{"gpu_type": settings.gpu_type} | values)
    return step_resources


def _build_resource_spec(resources: ResourceSettings) -> Any:
    """Return a ResourceSpec with each limit twice: older back ends read the numeric fields, and newer the strings."""
    spec = PipelineDeploymentConfig.PipelineContainerSpec.ResourceSpec()
    if resources.cpus:
        spec.cpu_limit = resources.cpus
        spec.resource_cpu_limit = f"{resources.cpus:g}"
    if resources.memory_gb:
        spec.memory_limit = resources.memory_gb
        spec.resource_memory_limit = f"{resources.memory_gb:g}G"
    if resources.gpus:
        spec.accelerator.type = resources.gpu_type
        spec.accelerator.resource_type = resources.gpu_type
        spec.accelerator.count = resources.gpus
        spec.accelerator.resource_count = str(resources.gpus)
    return spec
