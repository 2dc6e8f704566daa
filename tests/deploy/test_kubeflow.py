"""Whole runs of a compiled spec on a generated shop, with the executor inputs of Kubeflow Pipelines and Vertex AI."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pandas as pd
import pytest

from facetrec import Recommender, demo
from facetrec.store.io import lock
from facetrec.store.layout import RootLayout
from facetrec.store.version_files import MANIFEST_FILE
from tests.deploy.kubeflow import DEFAULT_ROOT, Kubeflow, Vertex, compile_spec, run_in_fork, run_in_subprocess
from tests.deploy.s3 import run_s3_server

pytestmark = pytest.mark.deploy

TABLES = demo.generate_tables(user_count=300, item_count=60, day_count=60, seed=0)
MODEL_SETTINGS = {
    "maint": {"preset": "paper", "epochs": 2, "width": 16},
    "mamf": {"preset": "paper", "epochs": 2, "width": 16, "split": {"min_user_rows": 1}},
}


class Deployment:
    """A spec whose root and inputs are on the S3 server. A step gets access only from the spec and a secret."""

    def __init__(self, bucket, directory):
        self.bucket = bucket
        self.directory = directory
        variables = dict(bucket.environment)
        self.secrets = {
            "minio": {"id": variables.pop("AWS_ACCESS_KEY_ID"), "key": variables.pop("AWS_SECRET_ACCESS_KEY")}
        }
        sources = {name: {"path": f"s3://shop/in/{name}.csv"} for name in TABLES}
        sources["events"] |= {"target": "purchase", "behaviors": {"buy": "purchase"}}
        sources["items"] |= {"max_rejected": 0.1}
        kubeflow_settings = {
            "env": variables,
            "secrets": {"minio": {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}},
        }
        self.spec_text = compile_spec(
            directory, **sources, **MODEL_SETTINGS, erase="s3://shop/in/erase.csv", keep=2, kubeflow=kubeflow_settings
        )
        # The inputs are uploaded after compilation, as they are for a scheduled run.
        invalid_item = TABLES["items"][:1].assign(item="")
        for name, table in (TABLES | {"items": pd.concat([TABLES["items"], invalid_item])}).items():
            self.upload_table(name, table)
        self.upload_table("erase", pd.DataFrame({"user": []}))

    def upload_table(self, name, table):
        self.bucket.write_object(f"in/{name}.csv", table.to_csv(index=False).encode())

    def create_run(self, run_command=run_in_fork, root=None):
        return Kubeflow(self.spec_text, self.directory / "pods", run_command, root, self.secrets)

    def list_artifact_keys(self, run):
        return [key for key in self.bucket.list_keys("runs/artifacts/") if run.id in key]


class FirstRun(NamedTuple):
    run: Kubeflow
    keys_pushed_while_locked: list[str]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kubeflow")
    with run_s3_server(directory / "s3") as bucket, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        yield Deployment(bucket, directory)


@pytest.fixture(scope="module")
def first_run(deployment):
    """A run of both models' steps in parallel, whose Pushers start while this process holds the root's lock."""

    def run_command(command, *arguments):
        # Each of MAINT's steps gets a new interpreter, so that it has only the modules that it imports itself.
        run_step_command = run_in_fork if "--step=mamf" in command[3] else run_in_subprocess
        return run_step_command(command, *arguments)

    def count_started_pushers():
        return len(list(run.pods_directory.glob("*-pusher/tmp/*/.facetrec")))

    run = deployment.create_run(run_command)
    step_ids_by_model = [
        [step_id for step_id in run.get_step_ids() if step_id.startswith(model_name)] for model_name in MODEL_SETTINGS
    ]
    run.run_step("refresh")
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda step_ids: run.run_steps(*step_ids[:-1]), step_ids_by_model))
        with lock.lock_root(RootLayout("s3://shop/runs")):
            pushes = [executor.submit(run.run_step, step_ids[-1]) for step_ids in step_ids_by_model]
            while not any(push.done() for push in pushes) and count_started_pushers() < 2:
                time.sleep(1)
            time.sleep(10)
            pushed_keys = deployment.bucket.list_keys("runs/serving/") + deployment.bucket.list_keys("runs/outcomes/")
        for push in pushes:
            push.result()
    run.run_step("report")
    return FirstRun(run, pushed_keys)


def test_kubeflow_run_pushes_both_models_to_s3(deployment, first_run):
    version_uri = first_run.run.outputs["maint-pusher"]["pushed_model"]["metadata"]["pushed_destination"]
    assert version_uri == "s3://shop/runs/serving/maint/1"
    with Recommender(version_uri) as recommender:
        recommendations = {
            behavior: recommender.recommend([("0001", behavior, 1)], 60, exclude="bought")
            for behavior in ("purchase", "Buy", "view")
        }
    # The SavedModel applies the config's behaviour renames.
    assert recommendations["Buy"] == recommendations["purchase"] != recommendations["view"]
    with Recommender(deployment.directory / "facetrec.yaml", "mamf") as recommender:
        assert len(recommender.recommend("u0001")) == 10

    bucket = deployment.bucket
    model_config = bucket.read_object("runs/serving/models.config").decode()
    assert 'name: "maint"' in model_config
    assert 'name: "mamf"' in model_config
    assert len(pd.read_csv(io.BytesIO(bucket.read_object("runs/rejects/items.csv")))) == 1
    [report_key] = (key for key in bucket.list_keys("runs/reports/") if key.endswith(".json"))
    report = json.loads(bucket.read_object(report_key))
    assert [model["status"] for model in report["models"]] == ["pushed", "pushed"]
    assert deployment.secrets["minio"]["key"] not in deployment.spec_text


def test_pushers_wait_for_root_lock(first_run):
    assert first_run.keys_pushed_while_locked == []


def test_old_runs_are_pruned_and_erasure_deletes_artifacts_of_run_in_progress(deployment, first_run):
    slow_run = deployment.create_run(root=DEFAULT_ROOT).run_steps("refresh", "maint-examplegen", "maint-statisticsgen")
    slow_run_keys = deployment.list_artifact_keys(slow_run)
    assert deployment.list_artifact_keys(first_run.run)
    assert any(key.endswith(".parquet") for key in slow_run_keys)
    for _ in range(2):
        deployment.create_run().run_steps("refresh", "report")
    assert deployment.list_artifact_keys(first_run.run) == []
    assert deployment.list_artifact_keys(slow_run) == slow_run_keys

    deployment.upload_table("erase", pd.DataFrame({"user": ["u0001"]}))
    deployment.create_run().run_step("refresh")
    assert not deployment.list_artifact_keys(slow_run)
    assert not deployment.bucket.find_keys_containing(b"u0001", "runs/")
    with pytest.raises(AssertionError, match="erased after this run began"):
        slow_run.run_step("maint-schemagen")


def test_vertex_run_pushes_model_unless_live_model_changed_after_gate(tmp_path):
    """A local directory replaces the Cloud Storage bucket, since TensorFlow's file API handles both."""
    TABLES["reviews"][["user", "item", "rating"]].to_csv(tmp_path / "reviews.csv", index=False)
    spec_text = compile_spec(
        tmp_path, "pipeline.json", root="gs://shop/runs", reviews={"path": "reviews.csv"}, **MODEL_SETTINGS
    )
    layout = RootLayout(str(tmp_path / "runs"))
    run = Vertex(spec_text.replace("gs://shop/runs", str(layout.root)), tmp_path / "pods", run_in_fork).run_steps()
    assert all(artifact["metadata"]["location"] == artifact["uri"] for artifact in run.outputs["mamf-trainer"].values())
    with Recommender(layout.require_live_version("mamf")) as recommender:
        assert len(recommender.recommend("u0001")) == 10

    # Simulate that another run pushed the live version between this run's gate and its Pusher.
    manifest_file = layout.require_live_version("mamf") / MANIFEST_FILE
    manifest = json.loads(manifest_file.read_text())
    manifest["fingerprint"]["data"] = "newer"
    manifest_file.write_text(json.dumps(manifest))
    run.pods_directory /= "retry"
    with pytest.raises(AssertionError, match="changed after the gate"):
        run.run_step("mamf-pusher")
    assert [version.name for version in layout.list_versions("mamf")] == ["1"]
