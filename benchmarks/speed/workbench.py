"""The data sets and pipeline runs that the benchmark's parts share."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from benchmarks.speed.generated import generate_event_shop, generate_review_shop
from benchmarks.speed.timing import run_facetrec

# Each generated data set's generator, row count, user count and item count.
GENERATED_DATASETS = {
    "50 k items": (generate_event_shop, 1_000_000, 50_000, 50_000),
    "270 k events": (generate_event_shop, 270_000, 140_000, 417_000),
    "2.7 M events": (generate_event_shop, 2_700_000, 1_400_000, 417_000),
    "3 M items": (generate_event_shop, 8_000_000, 500_000, 3_000_000),
    "200 k reviews": (generate_review_shop, 200_000, 20_000, 12_000),
    "71.5 k reviews": (generate_review_shop, 71_500, 7300, 43_000),
    "715 k reviews": (generate_review_shop, 715_000, 73_000, 43_000),
}


class Workbench:
    """Prepares data sets in `work_directory` on first use.

    A `dataset_name` is a key of GENERATED_DATASETS, or the name of a frozen task in `bench_directory`/tasks.
    """

    def __init__(self, work_directory: Path, bench_directory: Path) -> None:
        self.work_directory = work_directory
        self.bench_directory = bench_directory
        self.run_records: dict[str, dict[str, Any]] = {}  # `runs` in the JSON report

    def get_task_directory(self, task_name: str) -> Path:
        return self.bench_directory / "tasks" / task_name

    def has_task(self, task_name: str) -> bool:
        return self.get_task_directory(task_name).is_dir()

    def prepare_config(self, dataset_name: str) -> Path:
        """Return the data set's default config file. The first call writes it, and generates the data if necessary."""
        config_file = self.work_directory / dataset_name / "facetrec.yaml"
        if not config_file.exists():
            config_file.parent.mkdir()
            if dataset_name in GENERATED_DATASETS:
                generate_shop, *sizes = GENERATED_DATASETS[dataset_name]
                sources = generate_shop(config_file.parent, *sizes)
            else:
                sources = self._get_task_sources(dataset_name)
            config_file.write_text(yaml.safe_dump(sources))
        return config_file

    def get_interactions_path(self, dataset_name: str) -> str:
        """Return the path of the data set's CSV file of events or reviews."""
        sources = yaml.safe_load(self.prepare_config(dataset_name).read_text())
        return (sources.get("events") or sources["reviews"])["path"]

    def read_interactions(self, dataset_name: str) -> pd.DataFrame:
        return pd.read_csv(self.get_interactions_path(dataset_name), dtype={"user": str, "item": str, "order": str})

    def run_pipeline(self, dataset_name: str) -> dict[str, Any]:
        """Run `facetrec run` on the data set unless it has already run, and return the run's record."""
        if dataset_name not in self.run_records:
            config_file = self.prepare_config(dataset_name)
            process_result = run_facetrec("run", config_file)
            [result_file] = config_file.parent.glob("runs/outcomes/*.json")
            _, *epochs = json.loads(result_file.read_text())["training"]["epochs"]  # index 0 precedes training
            epoch_seconds = [epoch["seconds"] for epoch in epochs]
            self.run_records[dataset_name] = process_result.to_record() | {"epochs": epoch_seconds}
        return self.run_records[dataset_name]

    def _get_task_sources(self, task_name: str) -> dict[str, dict[str, str]]:
        task_directory = self.get_task_directory(task_name)
        sources = {"events": {"path": str(task_directory / "train.csv.gz"), "target": "buy"}}
        items_file = task_directory / "items.csv.gz"
        if items_file.exists():
            sources["items"] = {"path": str(items_file)}
        return sources
