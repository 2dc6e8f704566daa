"""Train and score the frozen tasks through the command line with the default config, and print each task's metrics.

python benchmarks/quality.py [TASK ...] [--seeds 3] [--bench ../shared/bench] [--keep DIRECTORY]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

# The options of `facetrec score` for each task type, which is the suffix of a task's name.
SCORE_OPTIONS = {
    "next": ["--exclude", "none", "--at", "last-event"],
    "new": ["--exclude", "seen", "--at", "last-event"],
    "seq": ["--exclude", "seen", "--at", "last-event"],
    "ahead": [],
    "top": [],
    "rating": [],
    "together": ["--lists", "together"],
}

Metrics = dict[str, float]


def run_python(*arguments: object) -> str:
    """Run `python ARGUMENTS...` and return its standard output. If it fails, exit with its output."""
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return process.stdout


def get_task_type(task_directory: Path) -> str:
    return task_directory.name.rpartition("-")[2]


def read_string_table(csv_file: Path) -> pd.DataFrame:
    return pd.read_csv(csv_file, dtype=str, keep_default_na=False)


def build_config(task_directory: Path, seed: int) -> dict[str, Any]:
    train_path = str(task_directory / "train.csv.gz")
    config: dict[str, Any] = {"seed": seed}
    if get_task_type(task_directory) in ("rating", "top"):
        config["reviews"] = {"path": train_path}
    else:
        config["events"] = {"path": train_path, "target": "buy"}
    items_file = task_directory / "items.csv.gz"
    if items_file.exists():
        config["items"] = {"path": str(items_file)}
    return config


def evaluate_task(task_directory: Path, seed: int, run_directory: Path) -> Metrics:
    """Train on the task in `run_directory`, and return the metrics that the tasks' own scorer computes."""
    task_type = get_task_type(task_directory)
    run_directory.mkdir(parents=True)
    config_file = run_directory / "facetrec.yaml"
    queries_file = run_directory / "queries.csv"
    output_file = run_directory / "output.csv"
    config_file.write_text(yaml.safe_dump(build_config(task_directory, seed)))
    test_rows = read_string_table(task_directory / "test.csv.gz")

    def write_predictions(*options: object) -> None:
        run_python("-m", "facetrec", "score", config_file, "--output", output_file, *SCORE_OPTIONS[task_type], *options)

    def compute_metrics() -> Metrics:
        return json.loads(run_python(task_directory.parents[1] / "score.py", task_directory, output_file))

    def evaluate_queries(query_option: str, query_columns: list[str]) -> Metrics:
        test_rows[query_columns].drop_duplicates().to_csv(queries_file, index=False)
        write_predictions(query_option, queries_file)
        return compute_metrics()

    start_time = time.perf_counter()
    run_python("-m", "facetrec", "run", config_file)
    if task_type == "together":  # each order gets the recommendations for its query item
        write_predictions()
        query_items = read_string_table(task_directory / "given.csv.gz").rename(columns={"item": "source"})
        query_items.merge(read_string_table(output_file)).to_csv(output_file, index=False)
        return compute_metrics()
    if task_type == "rating":
        metrics = evaluate_queries("--pairs", ["user", "item"])
    else:
        metrics = evaluate_queries("--users", ["user"])
    metrics["seconds"] = round(time.perf_counter() - start_time)
    if "review" in test_rows:
        metrics["rmse with review"] = evaluate_queries("--pairs", ["user", "item", "review"])["rmse"]
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="by default, all tasks")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--bench", type=Path, default=Path(__file__).parents[2] / "shared" / "bench")
    parser.add_argument(
        "--keep", type=Path, help="a directory that keeps each run as TASK-SEED; by default none is kept"
    )
    arguments = parser.parse_args()
    tasks_directory = arguments.bench.resolve() / "tasks"
    if not tasks_directory.is_dir():
        sys.exit(f"{tasks_directory} doesn't exist; set --bench to the directory that contains `tasks`.")
    all_task_names = sorted(path.name for path in tasks_directory.iterdir() if get_task_type(path) in SCORE_OPTIONS)
    for task_name in arguments.tasks or all_task_names:
        metrics_by_seed = []
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as temp_directory:
                run_directory = (arguments.keep or Path(temp_directory)) / f"{task_name}-{seed}"
                metrics = evaluate_task(tasks_directory / task_name, seed, run_directory)
            metrics_by_seed.append(metrics)
            print(json.dumps({"task": task_name, "seed": seed, **metrics}), flush=True)
        if arguments.seeds > 1:
            mean_metrics = pd.DataFrame(metrics_by_seed).mean().round(4)
            print(json.dumps({"task": task_name, "seed": "mean", **mean_metrics}), flush=True)


if __name__ == "__main__":
    main()
