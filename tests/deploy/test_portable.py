"""Compares the pipeline and batch scoring on a portable Beam runner with two workers against the local runner."""

import os
import signal
from unittest import mock

import pandas as pd
import pytest
import yaml
from tfx.orchestration.local.local_dag_runner import LocalDagRunner
from upath import UPath

from facetrec import Config, demo
from facetrec.components.ingest.dataset import ALL, Dataset
from facetrec.pipeline.definition import ModelPipeline, assemble_pipeline
from facetrec.reader.beam import file_splits
from facetrec.schema.columns import EVENTS
from tests.deploy import portable
from tests.deploy.systems import REPOSITORY_DIRECTORY
from tests.support.servers import wait_until

pytestmark = pytest.mark.deploy

PARTITION_COUNT = 16
SHORT_TRAINING_SETTINGS = {"epochs": 1, "ranker": {"moments": 8000}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("a network namespace needs root")
    with portable.run_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def write_configs(directory, **settings):
    """Write local.yaml and cluster.yaml, which differ only in their Beam options."""
    for name, beam_options in {"local": [], "cluster": portable.BEAM_OPTIONS}.items():
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(settings | {"beam": beam_options}))


def wait_for_output(process, expected_exit_code=0):
    output, _ = process.communicate(timeout=1800)
    assert process.returncode == expected_exit_code, output
    return output


def read_files(directory, pattern):
    return {file.relative_to(directory): file.read_bytes() for file in directory.glob(pattern)}


def assert_splits_and_vocabularies_match_local_runner(directory, model_name):
    """Run the steps up to Transform locally in a second root, and compare their artifacts with the cluster's."""
    cluster_root = directory / "runs"
    local_root = directory / "local-runs"
    config = Config.load(directory / "local.yaml").model_copy(update={"root": str(local_root)})
    model_pipeline = ModelPipeline(config, model_name)
    model_pipeline.add_component("RefitTransform", model_pipeline.create_transform(ALL))
    with mock.patch("sys.argv", ["pytest"]):  # TFX would parse pytest's -v as its own flag
        LocalDagRunner().run(assemble_pipeline(config, model_pipeline.components))

    def get_artifact(root, step_output):
        [artifact_directory] = (root / "artifacts" / f"{model_name}_{step_output}").iterdir()
        return artifact_directory

    for step_output, pattern in (
        ("ExampleGen/examples", "Split-*/*"),
        ("Transform/transform_graph", "transform_fn/assets/*"),
        ("RefitTransform/transform_graph", "transform_fn/assets/*"),
    ):
        expected_files = read_files(get_artifact(local_root, step_output), pattern)
        actual_files = read_files(get_artifact(cluster_root, step_output), pattern)
        assert len(expected_files) > 1
        assert actual_files.keys() == expected_files.keys()
        assert [path for path in expected_files if actual_files[path] != expected_files[path]] == []
    expected_summary = Dataset(str(get_artifact(local_root, "ExampleGen/examples"))).summary
    assert Dataset(str(get_artifact(cluster_root, "ExampleGen/examples"))).summary == expected_summary


def test_docs_contain_cluster_commands_and_options():
    docs = (REPOSITORY_DIRECTORY / "docs" / "batch.md").read_text()
    expected_lines = [portable.POOL_COMMAND, portable.SERVICE_COMMAND, *portable.BEAM_OPTIONS]
    assert [line for line in expected_lines if line not in docs] == []


def test_invalid_input_gives_same_error_as_local_runner(cluster, tmp_path):
    events = demo.generate_tables(user_count=100, item_count=30, day_count=30, seed=0)["events"]
    events.to_csv(tmp_path / "events.csv", index=False)
    write_configs(tmp_path, events={"path": "events.csv", "target": "bought"})
    local_output = wait_for_output(cluster.start_facetrec("run", tmp_path / "local.yaml"), expected_exit_code=2)
    cluster_output = wait_for_output(cluster.start_facetrec("run", tmp_path / "cluster.yaml"), expected_exit_code=2)
    message_start = "No event has the target behaviour"
    assert message_start in local_output
    assert "Traceback" not in cluster_output
    assert cluster_output.partition(message_start)[1:] == local_output.partition(message_start)[1:]


def test_mamf_training_and_predicted_ratings_match_local_runner(cluster, tmp_path):
    for name, table in demo.generate_tables(user_count=300, item_count=60, day_count=60, seed=0).items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    sources = {"reviews": {"path": "reviews.csv"}, "items": {"path": "items.csv"}}
    mamf_settings = {"preset": "paper", "epochs": 1, "split": {"min_user_rows": 1}}
    write_configs(tmp_path, **sources, partitions=3, mamf=mamf_settings)
    wait_for_output(cluster.start_facetrec("run", tmp_path / "cluster.yaml"))
    assert_splits_and_vocabularies_match_local_runner(tmp_path, "mamf")
    for name in ("local", "cluster"):
        options = ["--pairs", tmp_path / "reviews.csv", "--output", tmp_path / f"{name}.csv"]
        wait_for_output(cluster.start_facetrec("score", tmp_path / f"{name}.yaml", *options))
    assert len(pd.read_csv(tmp_path / "cluster.csv")) == len(pd.read_csv(tmp_path / "reviews.csv"))
    assert (tmp_path / "cluster.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()


@pytest.fixture(scope="module")
def retail_directory(cluster, shared, tmp_path_factory):
    """Online Retail, trained on the cluster and scored locally. A filler column makes the reader split the file."""
    directory = tmp_path_factory.mktemp("retail")
    task_directory = shared / "bench" / "tasks" / "onlineretail-ahead"
    events = pd.read_csv(task_directory / "train.csv.gz", dtype=str, keep_default_na=False)
    filler = 'a "quoted", ' + "long " * 70 + "\nand a second line"
    events.assign(filler=filler).to_csv(directory / "log.csv", index=False)
    sources = {"events": {"path": "log.csv", "target": "buy"}, "items": {"path": str(task_directory / "items.csv.gz")}}
    write_configs(directory, **sources, partitions=PARTITION_COUNT, maint=SHORT_TRAINING_SETTINGS)
    wait_for_output(cluster.start_facetrec("run", directory / "cluster.yaml"))
    wait_for_output(cluster.start_facetrec("score", directory / "local.yaml", "--output", directory / "local.csv"))
    assert len(pd.read_csv(directory / "local.csv")) == 10 * events["user"].nunique()
    return directory


def test_online_retail_splits_and_vocabularies_match_local_runner(retail_directory):
    assert_splits_and_vocabularies_match_local_runner(retail_directory, "maint")
    source = Config.load(retail_directory / "local.yaml").events
    split_bounds = [
        list(file_splits.read_split(file_split, source, EVENTS))[-1]
        for file_split in file_splits.split_file(UPath(source.path), source)
    ]
    assert len(file_splits.compute_line_offsets(split_bounds)) > 1  # the workers read the file in several splits


def test_online_retail_recommendations_match_local_runner(cluster, retail_directory):
    output_file = retail_directory / "cluster.csv"
    initial_worker_count = cluster.count_started_workers()
    wait_for_output(cluster.start_facetrec("score", retail_directory / "cluster.yaml", "--output", output_file))
    assert cluster.count_started_workers() == initial_worker_count + 2
    assert output_file.read_bytes() == (retail_directory / "local.csv").read_bytes()


def test_job_restarted_after_worker_is_killed_loses_and_duplicates_no_row(cluster, retail_directory):
    def count_written_partitions():
        return len(list(retail_directory.glob(".facetrec-*/parts/part-0*")))

    output_file = retail_directory / "restarted.csv"
    process = cluster.start_facetrec("score", retail_directory / "cluster.yaml", "--output", output_file)
    wait_until(lambda: count_written_partitions() >= 2 or process.poll() is not None, timeout_seconds=900)
    assert cluster.count_restarts() == 0
    os.kill(cluster.list_worker_pids()[-1], signal.SIGKILL)
    assert 2 <= count_written_partitions() < PARTITION_COUNT // 2  # some are written, and neither worker has finished
    wait_for_output(process)
    assert cluster.count_restarts() == 1
    assert output_file.read_bytes() == (retail_directory / "local.csv").read_bytes()
