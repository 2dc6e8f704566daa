"""`facetrec run`, `facetrec demo` and `facetrec.run`, from the user's side."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from filelock import FileLock
from ml_metadata import MetadataStore
from tfx.orchestration.metadata import sqlite_metadata_connection_config

import facetrec
from facetrec import demo
from facetrec.components.evaluate.calibration import compute_calibration_bins
from facetrec.components.evaluate.inference import predict_recommendations
from facetrec.components.maint.evaluation.tasks import iterate_requests
from facetrec.components.maint.evaluation.test_set import HeldOutEvents
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.store.results import RunResult
from tests.support.environment import get_clean_environment


@pytest.fixture
def config_file(shop, tmp_path):
    """The config in a copy of the demo shop that has no root."""
    return shutil.copytree(shop.directory, tmp_path / "shop", ignore=shutil.ignore_patterns("runs")) / "facetrec.yaml"


def get_ndcg(shop, model):
    """Return the overall NDCG as `{task: {model or baseline: value}}`."""
    ndcg = {}
    for metric_value in RunResult.load(shop.layout, model).evaluation.figures:
        if (metric_value.metric, metric_value.slice) == ("ndcg", "all"):
            ndcg.setdefault(metric_value.question, {})[metric_value.system] = metric_value.value
    return ndcg


def test_demo_prints_its_steps_and_results_and_no_library_logs(shop):
    output = shop.output.replace("on the GPU", "on the CPU")
    for expected in ("maint Trainer", "on the CPU", "maint: pushed", "mamf: pushed", "cart first", "Report"):
        assert expected in output
    for unexpected in ("WARNING", "INFO", "tensorflow", "Traceback", "Warning"):
        assert unexpected not in output


def test_piped_demo_prints_every_epoch(shop):
    for model in ("maint", "mamf"):
        epoch_count = len(RunResult.load(shop.layout, model).training.epochs) - 1
        for epoch in range(1, epoch_count + 1):
            assert f"{model} Trainer: epoch {epoch} " in shop.output


@pytest.mark.parametrize("task", ["next", "discovery"])
def test_demo_maint_beats_every_baseline(shop, task):
    ndcg = get_ndcg(shop, "maint")[task]
    assert ndcg.pop("model") > max(ndcg.values())


@pytest.mark.parametrize(("model", "tasks"), [("maint", ["next", "discovery", "ahead"]), ("mamf", ["top"])])
def test_demo_models_beat_popularity_and_the_network_alone_on_every_task(shop, model, tasks):
    ndcg = get_ndcg(shop, model)
    assert [task for task in ndcg if "popular" in ndcg[task]] == tasks
    for task in tasks:
        assert ndcg[task]["model"] > max(ndcg[task]["popular"], ndcg[task]["network alone"])


def test_demo_scores_are_calibrated(shop):
    """Uses 4,000 new users, because the test split's bins are small enough to miss the bounds by sampling noise."""
    events = demo.generate_tables(user_count=4800, item_count=240, day_count=60, seed=0)["events"]
    events = events.query("user >= 'u0800'").sort_values(["user", "timestamp"])
    test_start = RunResult.load(shop.layout, "maint").data.plan.test_from
    events = events.assign(order="", held_out=events["timestamp"] >= test_start)
    held_out_events = HeldOutEvents(pa.Table.from_pandas(events), "buy")
    model = LoadedModel(shop.get_candidate("maint"))
    next_order_cases = held_out_events.build_next_order_cases()
    days_ahead_cases = held_out_events.build_days_ahead_cases(test_start, 3.5 * SECONDS_PER_DAY)
    for cases in (next_order_cases, days_ahead_cases):
        outputs = predict_recommendations(model, "maint", "recommend_at", iterate_requests(held_out_events, cases))
        is_bought = [
            np.isin(recommended_items, ordered_items)
            for recommended_items, ordered_items in zip(outputs["items"], cases.next_order_items, strict=True)
        ]
        bins = compute_calibration_bins(
            pd.DataFrame({"question": "", "scores": outputs["scores"], "bought": is_bought})
        )
        ratios = [score_bin.bought / score_bin.expected for score_bin in bins if score_bin.expected >= 30]
        assert ratios
        assert all(1 / 1.5 < ratio < 1.5 for ratio in ratios)


def test_steps_are_in_ml_metadata_and_training_is_in_tensorboard(shop):
    metadata_store = MetadataStore(sqlite_metadata_connection_config(str(shop.layout.metadata_database)))
    steps = {context.name.removeprefix("demo.maint_") for context in metadata_store.get_contexts_by_type("node")}
    assert {"ExampleGen", "StatisticsGen", "SchemaGen", "ExampleValidator", "Transform", "Trainer", "Pusher"} <= steps
    log_files = os.listdir(shop.get_artifact("maint_Trainer/model_run"))
    assert any(name.startswith("events.out.tfevents") for name in log_files)
    assert "SchemaDiff.pb" in os.listdir(shop.get_artifact("maint_ExampleValidator/anomalies") + "/Split-test")


def test_unchanged_run_runs_no_step_and_does_not_import_tensorflow(shop, cli, config_file):
    root = config_file.parent / "runs"
    shutil.copytree(shop.layout.root / "serving", root / "serving")
    process = cli("run", config_file, env=get_clean_environment(PYTHONPROFILEIMPORTTIME="1"))
    assert process.returncode == 0
    assert process.stdout.count(": unchanged") == 2
    imported_packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()}
    assert "facetrec" in imported_packages
    assert "tensorflow" not in imported_packages
    assert not (root / "artifacts").exists()


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("events.csv", "missing.csv", "missing.csv"),
        ("target: buy", "target: order", "order"),
        ("events.csv", "items.csv", "column"),
        ("root: runs", "rot: runs", "`rot` is not a known key"),
        ("root: runs", "device: gpu", "no GPU"),
    ],
)
def test_invalid_input_prints_one_line(cli, config_file, original, replacement, message):
    config_file.write_text(config_file.read_text().replace(original, replacement))
    process = cli("run", config_file, env=get_clean_environment(CUDA_VISIBLE_DEVICES=""))
    assert process.returncode == 2
    [line] = process.stderr.strip().splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "received neither"),
        ({"config": "facetrec.yaml", "events": pd.DataFrame(), "seed": 1}, "received `config` and `events`, `seed`"),
    ],
)
def test_run_takes_either_a_config_or_dataframes(arguments, message):
    with pytest.raises(facetrec.InputError, match=message):
        facetrec.run(**arguments)


def test_run_from_dataframes_does_not_overwrite_a_users_config(tmp_path):
    (tmp_path / "facetrec.yaml").write_text("user content")
    with pytest.raises(facetrec.InputError, match="name another `folder`"):
        facetrec.run(events=pd.DataFrame(), folder=tmp_path)
    assert (tmp_path / "facetrec.yaml").read_text() == "user content"


def test_concurrent_run_on_the_same_root_is_rejected(cli, config_file):
    with FileLock(config_file.parent / "runs" / ".lock"):
        process = cli("run", config_file)
    assert process.returncode == 2
    assert "Another run" in process.stderr


def test_demo_does_not_write_to_a_non_empty_directory(cli, tmp_path):
    (tmp_path / "events.csv").write_text("user content")
    assert cli("demo", tmp_path).returncode == 2
    assert (tmp_path / "events.csv").read_text() == "user content"


def test_json_report_contains_each_models_result(shop):
    [report_file] = shop.layout.reports_directory.glob("*.json")
    reported_results = [RunResult(**fields) for fields in json.loads(report_file.read_bytes())["models"]]
    assert reported_results == [RunResult.load(shop.layout, model) for model in ("maint", "mamf")]
