"""Simulate scheduled runs on a real event log, and then repeat the last run with injected faults.

It prints each run's result, and compares the last warm-started candidate with a cold-started one on the same held-out
rows.

python benchmarks/nights.py taobao|retail [--data ../shared/data] [--keep DIRECTORY] [--nights N]
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import facetrec

# isort: split
import numpy as np
import pandas as pd

from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.store.results import OVERALL_SLICE, RunResult

SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
BASE_CONFIG = "events: {path: 'events/*.parquet', target: buy}\n"
UNTRAINED_CONFIG = (
    "warm_start: false\nmaint: {learning_rate: 1.0e-12, epochs: 1, ranker: {learning_rate: 1.0e-12, epochs: 1}}"
)


class ScheduledLog(NamedTuple):
    events: pd.DataFrame
    interval_seconds: int  # between two runs
    run_count: int  # after the first run


class Fault(NamedTuple):
    corrupt_events: Callable[[pd.DataFrame], pd.DataFrame]
    extra_config: str = ""


def load_taobao(data_directory: Path) -> ScheduledLog:
    column_names = ["user", "item", "category", "behavior", "timestamp"]
    dtypes = dict.fromkeys(column_names[:-1], str)
    events = pd.read_csv(data_directory / "taobao/UserBehavior.csv.gz", names=column_names, dtype=dtypes)
    return ScheduledLog(events, SECONDS_PER_DAY, run_count=8)


def load_online_retail(data_directory: Path) -> ScheduledLog:
    """Load known customers' invoice lines of the first 15 weeks, which include Christmas. Refunds are a behaviour."""
    lines = pd.read_csv(data_directory / "online_retail/online_retail.csv.gz", dtype=str).dropna(subset="CustomerID")
    events = lines.rename(columns={"CustomerID": "user", "StockCode": "item", "InvoiceNo": "order"})
    events["behavior"] = np.where(events["order"].str.startswith("C"), "refund", "buy")
    events["timestamp"] = pd.to_datetime(events["InvoiceDate"]).to_numpy("datetime64[s]").astype("int64")
    end_time = events["timestamp"].min() + 15 * SECONDS_PER_WEEK - SECONDS_PER_DAY // 3
    events = events[events["timestamp"] < end_time]
    return ScheduledLog(events[["user", "item", "behavior", "timestamp", "order"]], SECONDS_PER_WEEK, run_count=12)


def drop_behavior(events: pd.DataFrame) -> pd.DataFrame:
    """Drop the second most frequent behaviour other than `buy`, or the only one."""
    behavior_counts = events["behavior"][events["behavior"] != "buy"].value_counts()
    dropped_behavior = behavior_counts.index[:2][-1]
    return events[events["behavior"] != dropped_behavior]


LOG_LOADERS = {"taobao": load_taobao, "retail": load_online_retail}
FAULTS = {
    "corrupt ids": Fault(lambda events: events.assign(item=events["item"] + ".0")),
    "shuffled users": Fault(lambda events: events.assign(user=np.random.default_rng(0).permutation(events["user"]))),
    "a lost behaviour": Fault(drop_behavior),
    "an untrained model": Fault(lambda events: events, UNTRAINED_CONFIG),
}


def run_with_new_events(shop_directory: Path, label: str, events: pd.DataFrame, extra_config: str = "") -> RunResult:
    """Add `events` to the shop's log, run the pipeline, and print MAINT's result as JSON."""
    events_directory = shop_directory / "events"
    events_directory.mkdir(parents=True, exist_ok=True)
    events.to_parquet(events_directory / f"{events['timestamp'].max()}.parquet", index=False)
    config_file = shop_directory / "facetrec.yaml"
    config_file.write_text(BASE_CONFIG + extra_config)
    start_time = time.perf_counter()
    result = facetrec.run(config_file, progress=False)["maint"]
    assert result.training, result.reason
    summary = {
        "night": label,
        "status": result.status,
        "warm": result.training.warm,
        "rows": len(events),
        "seconds": round(time.perf_counter() - start_time),
        **get_ndcg_by_task(result),
    }
    if result.status == "refused":
        summary["reason"] = result.reason
    print(json.dumps(summary), flush=True)
    return result


def get_ndcg_by_task(result: RunResult) -> dict[str, float]:
    assert result.evaluation, result.reason
    return {
        metric_value.question: round(metric_value.value, 4)
        for metric_value in result.evaluation.figures
        if (metric_value.system, metric_value.metric, metric_value.slice) == ("model", "ndcg", OVERALL_SLICE)
    }


def simulate_runs(log: ScheduledLog, work_directory: Path) -> None:
    """Run the schedule in `work_directory`, skipping completed runs, and then the variants of the last run."""
    events, interval_seconds, run_count = log
    end_time = events["timestamp"].quantile(0.999, interpolation="higher") + 600  # later timestamps are outliers
    run_indices = (run_count - (end_time - events["timestamp"]) // interval_seconds).clip(0, run_count)
    shop_directory = work_directory / "shop"
    completed_run_count = len(list(shop_directory.glob("events/*")))
    for run_index in range(completed_run_count, run_count):
        run_with_new_events(shop_directory, str(run_index), events[run_indices == run_index])

    def copy_shop(name: str) -> Path:
        """Copy the shop's state before the last run, without the pipeline's cache."""
        ignore = shutil.ignore_patterns("artifacts", "metadata.sqlite")
        return shutil.copytree(shop_directory, work_directory / name, ignore=ignore)

    last_events = events[run_indices == run_count]
    warm_result = run_with_new_events(copy_shop("warm"), str(run_count), last_events)
    cold_result = run_with_new_events(copy_shop("cold"), "the same, cold", last_events, "warm_start: false")
    cold_ndcg = get_ndcg_by_task(cold_result)
    ratios = {task: round(ndcg / (cold_ndcg[task] or 1), 3) for task, ndcg in get_ndcg_by_task(warm_result).items()}
    print(json.dumps({"warm over cold": ratios}))
    for name, fault in FAULTS.items():
        run_with_new_events(copy_shop(name), name, fault.corrupt_events(last_events), fault.extra_config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", choices=list(LOG_LOADERS))
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--keep", type=Path, help="a directory that keeps the runs; a second call resumes from it")
    parser.add_argument("--nights", type=int, help="the number of runs after the first")
    arguments = parser.parse_args()
    log = LOG_LOADERS[arguments.log](arguments.data)
    if arguments.nights:
        log = log._replace(run_count=arguments.nights)
    with tempfile.TemporaryDirectory() as temp_directory:
        simulate_runs(log, arguments.keep or Path(temp_directory))


if __name__ == "__main__":
    main()
