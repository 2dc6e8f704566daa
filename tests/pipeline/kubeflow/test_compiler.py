"""The compiled spec. tests/deploy/test_kubeflow.py runs whole specs."""

import re

import pytest
import yaml

from facetrec import Config, InputError
from facetrec.reader.beam.options import build_beam_options
from tests.deploy.kubeflow import IMAGE, Kubeflow, compile_spec

SOURCES = {"events": {"path": "s3://shop/events.csv", "target": "buy"}, "reviews": {"path": "s3://shop/reviews.csv"}}
TFX_ARGUMENT_COUNT = 6  # three flags and their values precede the Beam options


def get_containers(spec_yaml):
    """Map each step's id to its container."""
    spec = next(yaml.safe_load_all(spec_yaml))
    executors = spec["deploymentSpec"]["executors"]
    return {step_id: executors[f"{step_id}_executor"]["container"] for step_id in spec["root"]["dag"]["tasks"]}


def get_resources(spec_yaml):
    """Map the id of each step that requests resources to its ResourceSpec."""
    containers = get_containers(spec_yaml)
    return {step_id: container["resources"] for step_id, container in containers.items() if "resources" in container}


def summarize_resources(resources):
    """Return the CPU limit, the memory limit, the GPU count and the GPU type."""
    accelerator = resources.get("accelerator", {})
    return [
        resources.get("resourceCpuLimit"),
        resources.get("resourceMemoryLimit"),
        accelerator.get("resourceCount"),
        accelerator.get("resourceType"),
    ]


def test_spec_has_the_image_beam_options_and_training_resources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipeline.yaml").write_text("an earlier spec, whose overwrite check must not open the bucket")
    for constructor in ("s3fs.S3FileSystem.__init__", "gcsfs.GCSFileSystem.__init__"):
        monkeypatch.setattr(constructor, lambda *_, **__: pytest.fail("compilation opened the bucket"))
    beam = ["--runner=FlinkRunner", "--flink_master=flink:8081", "--sdk_container_image=worker"]
    spec_yaml = compile_spec(tmp_path, **SOURCES, root="gs://shop/runs", kubeflow={"cpus": 8, "gpus": 2}, beam=beam)
    assert {path.name for path in tmp_path.iterdir()} == {"facetrec.yaml", "pipeline.yaml"}

    run = Kubeflow(spec_yaml, tmp_path, None)
    assert all(re.fullmatch("[a-z-]+", name) for name in [run.spec["pipelineInfo"]["name"], *run.tasks])
    assert not any(task.get("cachingOptions") for task in run.tasks.values())
    assert run.root == "gs://shop/runs/artifacts"
    assert run.platform_specs == []

    step_resources = get_resources(spec_yaml)
    assert set(step_resources) == {"maint-trainer", "maint-refit", "mamf-trainer", "mamf-refit"}
    for resources in step_resources.values():
        assert (resources["cpuLimit"], resources["accelerator"]["resourceCount"]) == (8, "2")

    containers = get_containers(spec_yaml)
    assert {container["image"] for container in containers.values()} == {IMAGE}
    beam_options = build_beam_options(Config.load(tmp_path / "facetrec.yaml"))
    for step_type in ("examplegen", "statisticsgen", "transform", "evaluator", "refittransform"):
        assert containers[f"mamf-{step_type}"]["args"][TFX_ARGUMENT_COUNT:] == beam_options
    assert not any(IMAGE in argument for container in containers.values() for argument in container["args"])


def test_any_step_can_request_resources_and_every_step_gets_the_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "local-secret")
    kubeflow_settings = {
        "gpus": 1,
        "gpu_type": "NVIDIA_L4",
        "steps": {
            "ExampleGen": {"memory_gb": 8},
            "mamf_ExampleGen": {"cpus": 0.5},
            "maint-refit": {"gpus": 0},
            "maint_Evaluator": {"gpus": 2},
        },
        "env": {"AWS_ENDPOINT_URL": "http://minio:9000"},
        "secrets": {"minio": {"AWS_SECRET_ACCESS_KEY": "s"}},
    }
    spec_yaml = compile_spec(tmp_path, **SOURCES, kubeflow=kubeflow_settings)

    training_resources = ["4", "16G", "1", "NVIDIA_L4"]
    assert {step_id: summarize_resources(resources) for step_id, resources in get_resources(spec_yaml).items()} == {
        "maint-examplegen": [None, "8G", None, None],
        "mamf-examplegen": ["0.5", "8G", None, None],
        "maint-evaluator": [None, None, "2", "NVIDIA_L4"],
        "maint-refit": ["4", "16G", None, None],
        "maint-trainer": training_resources,
        "mamf-trainer": training_resources,
        "mamf-refit": training_resources,
    }

    run = Kubeflow(spec_yaml, tmp_path, None, secrets={"minio": {"s": "cluster-secret"}})
    for step_id, container in get_containers(spec_yaml).items():
        assert container["env"] == [{"name": "AWS_ENDPOINT_URL", "value": "http://minio:9000"}]
        assert run.get_secret_variables(run.spec["components"][f"comp-{step_id}"]) == {
            "AWS_SECRET_ACCESS_KEY": "cluster-secret"
        }
    assert "local-secret" not in spec_yaml


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "multi-worker"}, "one container"),
        ({"beam": ["--runner=DataflowRunner"]}, "`worker` target"),
        ({"root": "runs"}, "must be s3://BUCKET/PATH or gs://BUCKET/PATH; received /.*/runs"),
        ({"root": "minio://mlpipeline/runs"}, "For MinIO write s3://"),
        ({"root": "s3://shop/runs?endpoint=minio"}, "must be s3://"),
        ({"root": "s3://key:secret@shop/runs"}, "must be s3://"),
        ({"kubeflow": {"steps": {"maint_Trainer": {"cpus": 1}}}}, "names maint_Trainer, .* refresh, examplegen"),
        ({"kubeflow": {"env": {"AWS_SECRET_ACCESS_KEY": "x"}}}, "`kubeflow.secrets`"),
        ({"kubeflow": {"secrets": {"minio": {"A": "a"}}}, "output": "pipeline.json"}, "must end in .yaml"),
    ],
)
def test_unsupported_config_is_rejected(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        compile_spec(tmp_path, reviews=SOURCES["reviews"], **settings)
    assert not list(tmp_path.glob("pipeline.*"))
