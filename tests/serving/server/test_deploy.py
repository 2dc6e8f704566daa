"""The Dockerfile and the files in deploy/ are consistent with each other and with the code."""

import json
import re
from pathlib import Path

import pytest
import yaml
from google.protobuf import text_format
from tensorflow.core.protobuf.config_pb2 import ConfigProto, OptimizerOptions

from facetrec.serving.server.tf_serving import BATCHING_CONFIG_TEMPLATE, LOAD_FLAGS, SESSION_CONFIG
from facetrec.store.layout import RootLayout
from facetrec.store.registry.versions import SERVING_MOUNT_PATH

REPOSITORY = Path(__file__).parents[3]
DOCKERFILE = (REPOSITORY / "Dockerfile").read_text().replace("\\\n", "")


def get_docker_stage(stage_name):
    return re.search(rf" AS {stage_name}\n(.*?)(^FROM |\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL)[1]


def read_deploy_file(file_name):
    return (REPOSITORY / "deploy" / file_name).read_text()


@pytest.fixture
def pod_template():
    deployment, _ = yaml.safe_load_all(read_deploy_file("kubernetes.yaml"))
    return deployment["spec"]["template"]


@pytest.fixture
def compose_services():
    return yaml.safe_load(read_deploy_file("compose.yaml"))["services"]


def test_deployed_batching_config_matches_the_template():
    assert read_deploy_file("batching.config").endswith(BATCHING_CONFIG_TEMPLATE.format(thread_count=4))


def test_serving_image_loads_in_parallel_and_without_grappler():
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", get_docker_stage("serving"), re.MULTILINE)[1])
    assert {*LOAD_FLAGS, "--tensorflow_session_config_file=/etc/facetrec/session.config"} <= set(entrypoint)
    assert read_deploy_file("session.config").endswith(SESSION_CONFIG)
    graph_options = text_format.Parse(read_deploy_file("session.config"), ConfigProto()).graph_options
    assert graph_options.rewrite_options.disable_meta_optimizer
    assert graph_options.optimizer_options.opt_level == OptimizerOptions.L0


def test_kubernetes_mounts_the_model_config_and_scrapes_the_metrics_path(pod_template):
    [container] = pod_template["spec"]["containers"]
    [mount] = container["volumeMounts"]
    model_config_file = RootLayout("/root").model_config_file
    assert mount["mountPath"] == SERVING_MOUNT_PATH
    assert f"/root/{mount['subPath']}" == str(model_config_file.parent)
    assert f"--model_config_file={SERVING_MOUNT_PATH}/{model_config_file.name}" in container["args"]
    metrics_path = pod_template["metadata"]["annotations"]["prometheus.io/path"]
    assert f'"{metrics_path}"' in read_deploy_file("monitoring.config")


def test_compose_serves_the_same_model_config_as_kubernetes(pod_template, compose_services):
    service = compose_services["serving"]
    default_command = json.loads(re.search(r"^CMD (.*)", get_docker_stage(service["build"]["target"]), re.MULTILINE)[1])
    assert service.get("command", default_command) == pod_template["spec"]["containers"][0]["args"]
    [mount] = service["volumes"]
    assert mount["target"] == SERVING_MOUNT_PATH
    assert mount["source"].endswith(str(RootLayout("/runs").model_config_file.parent))


def test_compose_creates_no_host_directory(compose_services):
    bind_options = [mount["bind"] for service in compose_services.values() for mount in service["volumes"]]
    assert bind_options == [{"create_host_path": False}] * 3


def test_replica_volume_is_read_write_many(pod_template):
    claim = yaml.safe_load(read_deploy_file("kubernetes-volume.yaml"))
    [volume] = pod_template["spec"]["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]


def test_only_the_beam_worker_image_runs_as_root():
    stage_names = re.findall(r" AS (\w+)", DOCKERFILE)
    users_by_stage = {name: re.findall(r"^USER (.*)", get_docker_stage(name), re.MULTILINE) for name in stage_names}
    assert users_by_stage == {"base": ["10001"], "worker": ["root"], "serving": ["10001"], "pipeline": []}


def test_gke_gpu_driver_is_on_the_library_path():
    assert " LD_LIBRARY_PATH=/usr/local/nvidia/lib64 " in get_docker_stage("base")


def test_base_image_versions_match_the_lock_file():
    lock_file_text = (REPOSITORY / "requirements/py313.txt").read_text()
    locked_versions = dict(re.findall(r"^(\S+)==(\S+)", lock_file_text, re.MULTILINE))
    assert f"apache/beam_python3.13_sdk:{locked_versions['apache-beam']} " in DOCKERFILE
    assert f"tensorflow/serving:{locked_versions['tensorflow']} " in DOCKERFILE
