"""Times top-10 recommendations from a pushed MAINT model, through each interface."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
import pandas as pd

import facetrec
from benchmarks.speed import load
from benchmarks.speed.comparison import Comparison
from benchmarks.speed.timing import FIRST_RELEASE_PYTHON, measure_milliseconds, run_facetrec, run_python, run_torch_peer
from benchmarks.speed.workbench import Workbench

K = 10
DATASET_NAME = "50 k items"
LARGE_DATASET_NAME = "3 M items"
WARMUP_REQUEST_COUNT = 20
TIMED_REQUEST_COUNT = 1000
RECALL_REQUEST_COUNT = 300  # whose approximate top-k is compared with the exact one

History = list[tuple[str, str, int]]  # item, behaviour and timestamp


def measure_serving(workbench: Workbench) -> Iterator[Comparison]:
    """Compare batch throughput and latency with SASRec's, and the server's throughput with the first release's."""
    workbench.run_pipeline(DATASET_NAME)
    config_file = workbench.prepare_config(DATASET_NAME)
    events = workbench.read_interactions(DATASET_NAME)
    peer = run_torch_peer("recommend", workbench.get_interactions_path(DATASET_NAME))
    users = events["user"].drop_duplicates()
    histories = _sample_histories(events)

    with facetrec.Recommender(config_file, busy=True) as recommender:
        for exclude, label in (("none", "Batch top-10"), ("seen", "Batch top-10 without seen items")):
            recommender.recommend(histories[0], K, exclude=exclude)  # a warm-up
            rate = 1000 * len(users) / measure_milliseconds(recommender.recommend, events, K, exclude=exclude)
            workload = f"{label} in Python; {DATASET_NAME}"
            yield Comparison(workload, "users/s", rate, "SASRec", peer[exclude], min_ratio=2)

    all_users_seconds = _time_score_command(config_file, users, workbench.work_directory)
    subset_seconds = _time_score_command(config_file, users[:5000], workbench.work_directory)
    workload = "`facetrec score` on Beam, whole; 50 k users"
    yield Comparison(workload, "s", all_users_seconds, "5 k users", subset_seconds, max_ratio=12)

    with load.run_server(config_file) as urls:
        throughput = load.measure_throughput(_build_requests(urls, histories))
        for protocol, url in (("REST", urls.rest), ("gRPC", urls.grpc)):
            with facetrec.Client(url) as client:
                latencies = [measure_milliseconds(client.recommend, history, K) for history in histories]
            p50, p99 = np.percentile(latencies[WARMUP_REQUEST_COUNT:], [50, 99])
            workload = f"One request through {protocol}"
            yield Comparison(
                f"{workload}, p50; {DATASET_NAME}", "ms", p50, "SASRec in process", peer["ms"], min_ratio=2
            )
            yield Comparison(f"{workload}, p99", "ms", p99, "its p50", p50, max_ratio=3)

    baseline_throughput = _measure_first_release(config_file, histories, workbench.work_directory / "first release")
    workload = f"16 clients through REST; {DATASET_NAME}"
    yield Comparison(workload, "requests/s", throughput, "the first release", baseline_throughput, min_ratio=2.5)


def measure_large_catalogue(workbench: Workbench) -> Iterator[Comparison]:
    """Compare the latency for 3 M items with that for 50 k items, and measure the recall of the approximate index."""
    workbench.run_pipeline(DATASET_NAME)
    model_directory = workbench.work_directory / "model"
    large_config_file = workbench.prepare_config(LARGE_DATASET_NAME)
    result = run_python("-m", "benchmarks.speed.prepared", large_config_file, "--candidate", model_directory)
    workbench.run_records[LARGE_DATASET_NAME] = result.to_record()
    large_model = facetrec.Recommender(model_directory, busy=True)
    small_model = facetrec.Recommender(workbench.prepare_config(DATASET_NAME), busy=True)
    large_histories = _sample_histories(workbench.read_interactions(LARGE_DATASET_NAME))
    small_histories = _sample_histories(workbench.read_interactions(DATASET_NAME))

    # The models alternate, so that both run under the same machine load.
    latency_pairs = [
        (
            measure_milliseconds(large_model.recommend, large_history, K),
            measure_milliseconds(small_model.recommend, small_history, K),
        )
        for large_history, small_history in zip(large_histories, small_histories, strict=True)
    ]
    large_p50, small_p50 = np.median(latency_pairs[WARMUP_REQUEST_COUNT:], axis=0)
    workload = f"One request in Python, p50; {LARGE_DATASET_NAME}"
    yield Comparison(workload, "ms", large_p50, DATASET_NAME, small_p50, max_ratio=3)

    overlaps = [_count_exact_matches(large_model, history) for history in large_histories[:RECALL_REQUEST_COUNT]]
    workload = "Of its top 10, those in the exact one"
    yield Comparison(workload, "items", float(np.mean(overlaps)), "all", K, min_ratio=0.98)


def _time_score_command(config_file: Path, users: pd.Series, work_directory: Path) -> float:
    users_file = work_directory / "scored_users.csv"
    users.to_csv(users_file, index=False)
    return run_facetrec("score", config_file, "--users", users_file, "--output", work_directory / "all.parquet").seconds


def _measure_first_release(config_file: Path, histories: list[History], directory: Path) -> float:
    """Train the first release on a copy of the config in `directory`, and return its server's requests per second."""
    directory.mkdir()
    copied_config_file = Path(shutil.copy(config_file, directory))
    run_facetrec("run", copied_config_file, python=FIRST_RELEASE_PYTHON)
    with load.run_server(copied_config_file, python=FIRST_RELEASE_PYTHON) as urls:
        return load.measure_throughput(_build_requests(urls, histories))


def _count_exact_matches(recommender: facetrec.Recommender, history: History) -> int:
    """Return how many of the approximate top-k items are in the exact top-k."""
    approximate_items = {item for item, _ in recommender.recommend(history, K)}
    # A request with a filter scores the whole catalogue, and every generated item passes this filter.
    exact_items = {item for item, _ in recommender.recommend(history, K, min_price=0.5)}
    return len(approximate_items & exact_items)


def _build_requests(urls: load.ServerUrls, histories: list[History]) -> list[load.HttpRequest]:
    requests = []
    for history in histories:
        items, behaviors, timestamps = zip(*history, strict=True)
        instance = {"items": items, "behaviors": behaviors, "timestamps": timestamps, "k": K}
        body = orjson.dumps({"signature_name": "recommend", "instances": [instance]})
        requests.append(load.HttpRequest(f"{urls.rest}/v1/models/maint:predict", body))
    return requests


def _sample_histories(events: pd.DataFrame) -> list[History]:
    users = events["user"].drop_duplicates().sample(WARMUP_REQUEST_COUNT + TIMED_REQUEST_COUNT, random_state=0)
    events_by_user = events[events["user"].isin(users)].groupby("user")
    return [user_events[["item", "behavior", "timestamp"]].to_numpy().tolist() for _, user_events in events_by_user]
