"""Times each job on a data set of the papers' size and on a tenth of it.

A job over all rows may scale linearly with the row count, and a single request must stay about constant.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.speed import load
from benchmarks.speed.comparison import Comparison
from benchmarks.speed.timing import measure_milliseconds, run_facetrec
from benchmarks.speed.workbench import Workbench
from facetrec import Recommender
from facetrec.serving.saved_model import warmup
from facetrec.store.layout import RootLayout

SMALL_DATASETS = {"2.7 M events": "270 k events", "715 k reviews": "71.5 k reviews"}  # by their large data set
MAX_PEAK_GIB = 8
MAX_JOB_RATIO = 12
MAX_REQUEST_RATIO = 2
MIN_STEP_SECONDS = 1  # the ratio of two shorter times is dominated by rounding
STEP_RESOLUTION_SECONDS = 0.1
USER_FRACTION = 0.02  # of the users, whose rows are in the DataFrame
CALLS_PER_SIGNATURE = 50


class Timings(NamedTuple):
    job_seconds: dict[str, float]
    request_milliseconds: dict[str, float]


def measure_scaling(workbench: Workbench) -> Iterator[Comparison]:
    for large_name in SMALL_DATASETS:
        peak_gib = workbench.run_pipeline(large_name)["GiB"]
        yield Comparison(f"Peak memory of a run; {large_name}", "GiB", peak_gib, "the limit", MAX_PEAK_GIB, max_ratio=1)
    for large_name, small_name in SMALL_DATASETS.items():
        yield _compare_steps(workbench, large_name, small_name)
        yield from _compare_jobs_and_requests(workbench, large_name, small_name)


def _compare_steps(workbench: Workbench, large_name: str, small_name: str) -> Comparison:
    """Return the comparison of the pipeline step whose duration grows most."""
    large_seconds = workbench.run_pipeline(large_name)["steps"]
    small_seconds = workbench.run_pipeline(small_name)["steps"]
    ratios = {
        step: seconds / max(small_seconds[step], STEP_RESOLUTION_SECONDS)
        for step, seconds in large_seconds.items()
        if seconds >= MIN_STEP_SECONDS
    }
    step = max(ratios, key=lambda step: ratios[step])
    workload = f"The step that grows most, {step}; {large_name}"
    return Comparison(workload, "s", large_seconds[step], small_name, small_seconds[step], max_ratio=MAX_JOB_RATIO)


def _compare_jobs_and_requests(workbench: Workbench, large_name: str, small_name: str) -> Iterator[Comparison]:
    """Yield the comparison of each job, and of the request whose latency grows most."""
    large_seconds, large_ms = _time_jobs_and_requests(workbench, large_name)
    small_seconds, small_ms = _time_jobs_and_requests(workbench, small_name)
    for job, seconds in large_seconds.items():
        yield Comparison(f"{job}; {large_name}", "s", seconds, small_name, small_seconds[job], max_ratio=MAX_JOB_RATIO)
    request = max(large_ms, key=lambda request: large_ms[request] / small_ms[request])
    workload = f"The call that grows most, {request}; {large_name}"
    yield Comparison(workload, "ms", large_ms[request], small_name, small_ms[request], max_ratio=MAX_REQUEST_RATIO)


def _time_jobs_and_requests(workbench: Workbench, dataset_name: str) -> Timings:
    config_file = workbench.prepare_config(dataset_name)
    interactions = workbench.read_interactions(dataset_name)
    users = interactions["user"].drop_duplicates().sample(frac=USER_FRACTION, random_state=0)
    job_seconds = _time_commands(config_file, users.iloc[0])

    with Recommender(config_file, busy=True) as recommender:
        model_name = recommender.model
        request_milliseconds = _time_signatures(recommender, RootLayout(str(config_file.with_name("runs"))))
        user_rows = interactions[interactions["user"].isin(users)]
        for method_name in ["recommend", "rate"] if model_name == "mamf" else ["recommend"]:
            milliseconds = measure_milliseconds(getattr(recommender, method_name), user_rows)
            job_seconds[f"`{method_name}` on a DataFrame of {USER_FRACTION:.0%} of the users"] = milliseconds / 1000

    start_time = time.perf_counter()
    with load.run_server(config_file, model_name, with_shop_api=True) as urls:
        job_seconds["Starting the shop API"] = time.perf_counter() - start_time
        requests = [load.HttpRequest(f"{urls.shop}/users/{user}/recommendations") for user in users]
        request_milliseconds["the shop API"] = 1000 / load.measure_throughput(requests)
    return Timings(job_seconds, request_milliseconds)


def _time_commands(config_file: Path, user: str) -> dict[str, float]:
    """Return the seconds of each command. It first makes 10% of the items unavailable, so that `refresh` publishes."""
    items_file = config_file.with_name("items.csv")
    catalogue = pd.read_csv(items_file)
    catalogue.assign(available=catalogue.index % 10 > 0).to_csv(items_file, index=False)
    return {
        f"`facetrec {command}`": run_facetrec(command, config_file, *options).seconds
        for command, *options in (["check"], ["refresh"], ["recommend", "--user", user])
    }


def _time_signatures(recommender: Recommender, layout: RootLayout) -> dict[str, float]:
    """Return the median milliseconds of each signature on its warm-up request."""
    median_milliseconds = {}
    for _, signature, inputs in warmup.read_requests(str(layout.require_live_version(recommender.model))):
        latencies = [measure_milliseconds(recommender.call, signature, inputs) for _ in range(CALLS_PER_SIGNATURE)]
        median_milliseconds[f"`{signature}`"] = float(np.median(latencies))
    return median_milliseconds
