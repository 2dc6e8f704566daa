"""The pipeline under TFX's command line, and its Beam steps under worker processes."""

import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from apache_beam import Pipeline
from apache_beam.options.pipeline_options import PipelineOptions
from tfx.orchestration.local.local_dag_runner import LocalDagRunner

from facetrec import Config, Recommender, demo
from facetrec.components.ingest.dataset import Dataset
from facetrec.components.ingest.example_gen import generate_examples
from facetrec.pipeline import local_runner
from facetrec.reader.beam.options import build_beam_options
from facetrec.serving.batch.scoring import score_users
from facetrec.serving.client.request import SignatureRequest
from facetrec.store.io.atomic import write_atomically
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Fingerprint
from facetrec.store.results import RunResult
from tests.support.environment import get_clean_environment

CREATE_PIPELINE = ["pipeline", "create", "--engine", "local", "--pipeline-path", local_runner.__file__]
CREATE_RUN = ["run", "create", "--engine", "local", "--pipeline-name", "My_Shop"]


@pytest.fixture
def config_file(tmp_path):
    """A config that trains MAMF from ratings alone."""
    reviews = demo.generate_tables(user_count=300, item_count=60, day_count=60, seed=0)["reviews"]
    reviews[["user", "item", "rating"]].to_csv(tmp_path / "reviews.csv", index=False)
    settings = {
        "name": "My_Shop",
        "reviews": {"path": "reviews.csv"},
        "mamf": {"preset": "paper", "epochs": 2, "split": {"min_user_rows": 1}},
    }
    (tmp_path / "facetrec.yaml").write_text(yaml.dump(settings))
    return tmp_path / "facetrec.yaml"


def run_tfx(arguments, config_file, expected_exit_code=0):
    """Run TFX's command line in a clean environment, and return its combined output."""
    environment = get_clean_environment(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        HOME=str(config_file.parent),  # TFX registers pipelines under ~/tfx
        FACETREC_CONFIG=str(config_file),
    )
    process = subprocess.run(
        ["tfx", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
        cwd=config_file.parent,
    )
    assert process.returncode == expected_exit_code, process.stdout[-4000:]
    return process.stdout


def save_result(config_file, status):
    layout = RootLayout(Config.load(config_file).root)
    result = RunResult(
        model="mamf",
        status=status,
        reason="The reason.",
        version=None,
        finished=datetime.now(UTC),
        fingerprint=Fingerprint(data="", settings="", code=""),
    )
    with write_atomically(layout.get_result_file("mamf")) as staged_file:
        staged_file.write_text(result.model_dump_json())


def test_tfx_pipeline_create_works_in_a_clean_environment(config_file):
    save_result(config_file, "refused")  # an earlier run's verdict must not fail the command
    output = run_tfx(CREATE_PIPELINE, config_file)
    assert 'Pipeline "My_Shop" created successfully.' in output
    assert "KerasVersionWarning" not in output
    assert "mamf: refused" not in output


@pytest.mark.parametrize(("status", "expected_exit_code"), [("pushed", 0), ("unchanged", 0), ("refused", 3)])
def test_local_runner_prints_the_verdict_and_fails_if_refused(
    config_file, monkeypatch, capsys, status, expected_exit_code
):
    monkeypatch.setenv("FACETREC_CONFIG", str(config_file))
    monkeypatch.setattr(LocalDagRunner, "run", lambda *_: save_result(config_file, status))
    assert local_runner.main() == expected_exit_code
    assert f"mamf: {status}. The reason." in capsys.readouterr().out


def test_local_runner_prints_one_line_for_invalid_input(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FACETREC_CONFIG", str(tmp_path / "missing.yaml"))
    assert local_runner.main() == 2
    [message] = capsys.readouterr().err.splitlines()
    assert "missing.yaml" in message


@pytest.mark.deploy
def test_tfx_run_create_pushes_a_model_and_fails_when_the_gate_refuses(config_file):
    run_tfx(CREATE_PIPELINE, config_file)
    assert "mamf: pushed" in run_tfx(CREATE_RUN, config_file)
    assert len(Recommender(config_file).recommend("u0001")) == 10

    reviews_file = config_file.with_name("reviews.csv")
    reviews = pd.read_csv(reviews_file, dtype=str)
    reviews.assign(rating=np.random.default_rng(0).choice([1, 5], len(reviews))).to_csv(reviews_file, index=False)
    assert "mamf: refused" in run_tfx(CREATE_RUN, config_file, expected_exit_code=1)


@pytest.mark.deploy
def test_beam_worker_processes_ingest_and_score_like_one_process(shop, tmp_path):
    def ingest_and_score(output_directory, beam):
        config = Config.load(shop.config_file).model_copy(update={"partitions": 3, "beam": beam})
        empty_root_config = config.model_copy(update={"root": str(output_directory / "runs")})
        beam_pipeline = Pipeline(options=PipelineOptions(build_beam_options(config)))
        generate_examples(beam_pipeline, empty_root_config, "maint", str(output_directory))
        request = SignatureRequest.create_top_k("maint", 3)
        scores_file = output_directory / "scores.parquet"
        score_users(config, "maint", request, str(scores_file), str(shop.directory / "reviews.csv"))
        files = output_directory.rglob("*.parquet")
        tables = {str(file.relative_to(output_directory)): pd.read_parquet(file) for file in files}
        return tables, Dataset(str(output_directory)).summary

    expected_tables, expected_summary = ingest_and_score(tmp_path / "single", [])
    worker_options = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
    tables, summary = ingest_and_score(tmp_path / "workers", worker_options)
    assert summary == expected_summary
    assert tables.keys() == expected_tables.keys() >= {"scores.parquet", "Split-train/users-00002.parquet"}
    for name, expected_table in expected_tables.items():
        pd.testing.assert_frame_equal(tables[name], expected_table)
