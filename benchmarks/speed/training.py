"""Measures training throughput."""

from collections.abc import Iterator

from benchmarks.speed.comparison import Comparison
from benchmarks.speed.timing import run_python, run_torch_peer
from benchmarks.speed.workbench import Workbench
from facetrec.config.maint import MaintSettings

TASK_LABELS = {"ml1m-seq": "MovieLens 1M", "beauty-seq": "Amazon Beauty", "taobao-next": "Taobao"}


def measure_maint_training(workbench: Workbench) -> Iterator[Comparison]:
    """Compare MAINT's network with SASRec, which gets MAINT's number of negatives and then 16."""
    negative_count = MaintSettings().negatives
    for task_name in filter(workbench.has_task, TASK_LABELS):
        result = run_python("-m", "benchmarks.speed.prepared", workbench.prepare_config(task_name), "--train")
        rate = result.parse_json()["rate"]
        peer_rates = run_torch_peer("train", workbench.get_interactions_path(task_name), negative_count)
        workload = f"MAINT's network; {TASK_LABELS[task_name]}"
        yield Comparison(workload, "targets/s", rate, "SASRec", peer_rates["same"], min_ratio=2)
        yield Comparison("The same", "targets/s", rate, "SASRec with 16 negatives", peer_rates["few"])


def measure_mamf_training(workbench: Workbench) -> Iterator[Comparison]:
    """Compare MAMF's training step with a reference implementation from standard Keras layers."""
    rates = run_python("-m", "benchmarks.speed.plain_mamf").parse_json()
    workload = "MAMF training; 715 k reviews"
    yield Comparison(workload, "ratings/s", rates["facetrec"], "plain Keras", rates["plain"], min_ratio=8)
