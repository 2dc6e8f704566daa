"""Times whole commands and the pipeline's steps."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.speed.comparison import Comparison
from benchmarks.speed.timing import (
    FIRST_RELEASE_PYTHON,
    SCRIPTS_DIRECTORY,
    TORCH_PYTHON,
    run_facetrec,
    run_python,
    run_torch_peer,
)
from benchmarks.speed.workbench import Workbench
from facetrec.schema.units import SECONDS_PER_DAY

REPEAT_COUNT = 3  # of a short command, whose minimum time is reported


def measure_ingest(workbench: Workbench) -> Iterator[Comparison]:
    """Compare the steps up to Transform with TFX's stock components."""
    for dataset_name, label in (("50 k items", "1 M events"), ("200 k reviews", "200 k reviews")):
        result = run_python("-m", "benchmarks.speed.prepared", workbench.prepare_config(dataset_name))
        stock_result = run_python(
            SCRIPTS_DIRECTORY / "stock_tfx.py",
            workbench.get_interactions_path(dataset_name),
            python=FIRST_RELEASE_PYTHON,
        )
        workbench.run_records[f"ingest of {label}"] = result.parse_step_seconds()
        seconds = result.parse_json()["seconds"]
        stock_seconds = stock_result.parse_json()["seconds"]
        workload = f"Ingest, statistics and Transform; {label}"
        yield Comparison(workload, "s", seconds, "stock TFX", stock_seconds, min_ratio=5)


def measure_demo(workbench: Workbench) -> Iterator[Comparison]:
    """Compare `facetrec demo` with the first release's, and a run on unchanged inputs with its import time."""
    demo_directory = workbench.work_directory / "demo"
    result = run_facetrec("demo", demo_directory)
    workbench.run_records["demo"] = result.to_record()
    baseline = run_facetrec("demo", workbench.work_directory / "first demo", python=FIRST_RELEASE_PYTHON)
    yield Comparison("`facetrec demo`", "s", result.seconds, "the first release", baseline.seconds, min_ratio=2)

    rerun_seconds = min(run_facetrec("run", demo_directory / "facetrec.yaml").seconds for _ in range(REPEAT_COUNT))
    import_script = "import facetrec.cli, facetrec.pipeline.run"
    import_seconds = min(run_python("-c", import_script).seconds for _ in range(REPEAT_COUNT))
    yield Comparison("A run with nothing to do", "s", rerun_seconds, "its imports", import_seconds)


def measure_incremental_run(workbench: Workbench, task_name: str = "onlineretail-ahead") -> Iterator[Comparison]:
    """Compare a warm-started run that adds the log's last day with the first run."""
    if not workbench.has_task(task_name):
        return
    config_file = workbench.prepare_config(task_name)
    events = workbench.read_interactions(task_name)
    events_file = config_file.with_name("events.csv")
    config_file.write_text(
        config_file.read_text().replace(workbench.get_interactions_path(task_name), str(events_file))
    )
    events[events["timestamp"] <= events["timestamp"].max() - SECONDS_PER_DAY].to_csv(events_file, index=False)
    cold_run = run_facetrec("run", config_file)
    events.to_csv(events_file, index=False)
    warm_run = run_facetrec("run", config_file)

    cold_step_seconds = cold_run.parse_step_seconds()
    workbench.run_records["Online Retail"] = {"cold": cold_step_seconds, "a day later": warm_run.parse_step_seconds()}
    evaluator_seconds = cold_step_seconds["maint Evaluator"]
    yield Comparison("The Evaluator; Online Retail", "s", evaluator_seconds, "the run", cold_run.seconds, max_ratio=0.1)
    workload = "A run with one more day; Online Retail"
    yield Comparison(workload, "s", warm_run.seconds, "the first run", cold_run.seconds, max_ratio=0.4)


def measure_retailrocket(workbench: Workbench, task_name: str = "retailrocket-next") -> Iterator[Comparison]:
    """Compare the end-to-end time and NDCG@10 with those of a fully trained SASRec."""
    if not workbench.has_task(task_name):
        return
    seconds, ndcg = _train_and_score(workbench, task_name, exclude="none")
    peer_script = workbench.bench_directory / "peers.py"
    peer = run_python(peer_script, workbench.get_task_directory(task_name), "sasrec", python=TORCH_PYTHON)
    yield Comparison("From file to lists; Retailrocket", "s", seconds, "SASRec", peer.seconds, min_ratio=10)
    yield Comparison("NDCG@10 of those lists", "", ndcg, "SASRec", peer.parse_json()["ndcg@10"], min_ratio=1)


def measure_beauty(workbench: Workbench, task_name: str = "beauty-seq") -> Iterator[Comparison]:
    """Compare NDCG@10 with SASRec's best checkpoint within ten times facetrec's end-to-end time."""
    if not workbench.has_task(task_name):
        return
    seconds, ndcg = _train_and_score(workbench, task_name, exclude="seen")
    output_directory = workbench.work_directory / "sasrec"
    output_directory.mkdir()
    peer = run_torch_peer("lists", workbench.get_interactions_path(task_name), 10 * seconds, output_directory)
    ndcg_by_epoch = {file.stem: _compute_ndcg(workbench, task_name, file) for file in output_directory.iterdir()}
    workbench.run_records["SASRec on Amazon Beauty"] = peer | {"by epoch": ndcg_by_epoch}
    workload = f"NDCG@10 after {seconds:.0f} s; Amazon Beauty"
    baseline_name = f"SASRec's best within {peer['seconds']:,.0f} s"
    yield Comparison(workload, "", ndcg, baseline_name, max(ndcg_by_epoch.values()), min_ratio=1)


def _train_and_score(workbench: Workbench, task_name: str, exclude: str) -> tuple[float, float]:
    """Return the total seconds of `facetrec run` and `facetrec score`, and the recommendations' NDCG@10."""
    users_file = workbench.work_directory / "users.csv"
    output_file = workbench.work_directory / "lists.csv"
    test_rows = pd.read_csv(workbench.get_task_directory(task_name) / "test.csv.gz", dtype=str)
    test_rows[["user"]].drop_duplicates().to_csv(users_file, index=False)
    run_seconds = workbench.run_pipeline(task_name)["seconds"]
    options = ["--users", users_file, "--exclude", exclude, "--at", "last-event", "--output", output_file]
    score_seconds = run_facetrec("score", workbench.prepare_config(task_name), *options).seconds
    return run_seconds + score_seconds, _compute_ndcg(workbench, task_name, output_file)


def _compute_ndcg(workbench: Workbench, task_name: str, recommendations_file: Path) -> float:
    scorer_script = workbench.bench_directory / "score.py"
    result = run_python(scorer_script, workbench.get_task_directory(task_name), recommendations_file)
    return result.parse_json()["ndcg@10"]
