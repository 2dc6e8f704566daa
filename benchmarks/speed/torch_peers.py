"""Time RecTools' SASRec, in its own environment. Each job prints one line of JSON.

    python torch_peers.py train EVENTS.csv NEGATIVES
    python torch_peers.py recommend EVENTS.csv
    python torch_peers.py lists EVENTS.csv SECONDS DIRECTORY

The model has MAINT's embedding size and sequence length. Each training rate is the best of the settings listed here.
"""

import json
import logging
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import Callback, Trainer, seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel

EMBEDDING_DIM = 64
SEQUENCE_LENGTH = 20
K = 10
SMALL_NEGATIVE_COUNT = 16
STEP_COUNT = 12  # including the warm-up
WARMUP_STEP_COUNT = 3
REQUEST_COUNT = 100
CHECKPOINT_COUNT = 8


class ThroughputCallback(Callback):
    """Records each training step's end time and target count."""

    def __init__(self) -> None:
        self.end_times: list[float] = []
        self.target_counts: list[int] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_index: int) -> None:
        self.end_times.append(time.perf_counter())
        self.target_counts.append(int((batch["y"] != 0).sum()))

    def compute_targets_per_second(self) -> float:
        """Return the rate after the warm-up, including the time to build the batches."""
        seconds = self.end_times[-1] - self.end_times[WARMUP_STEP_COUNT - 1]
        return sum(self.target_counts[WARMUP_STEP_COUNT:]) / seconds


def build_dataset(events: pd.DataFrame) -> Dataset:
    datetimes = pd.to_datetime(events["timestamp"], unit="s")
    return Dataset.construct(
        pd.DataFrame({"user_id": events["user"], "item_id": events["item"], "weight": 1, "datetime": datetimes})
    )


def create_sasrec(batch_size: int = 128, negative_count: int | None = None, **trainer_options: Any) -> SASRecModel:
    """Create a model that samples `negative_count` negatives for each target, or by default uses the full softmax."""

    def create_trainer() -> Trainer:
        return Trainer(
            callbacks=[ThroughputCallback()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **trainer_options,
        )

    loss_options = {"loss": "sampled_softmax", "n_negatives": negative_count} if negative_count else {"loss": "softmax"}
    return SASRecModel(
        n_factors=EMBEDDING_DIM,
        n_blocks=2,
        n_heads=2,
        session_max_len=SEQUENCE_LENGTH,
        lr=0.005,
        batch_size=batch_size,
        get_trainer_func=create_trainer,
        **loss_options,
    )


def split_into_windows(events: pd.DataFrame) -> pd.DataFrame:
    """Give each window of a history its own user id, since SASRec trains only on a user's last events."""
    events = events.sort_values(["user", "timestamp"], kind="stable")
    # Both count backwards from the user's last event.
    window_indices, positions = np.divmod(events.groupby("user").cumcount(ascending=False), SEQUENCE_LENGTH)
    # A window's last event is also the input for the first target of the window that follows it in time.
    overlapping_events = events.assign(window=window_indices - 1)[(positions == 0) & (window_indices > 0)]
    events = pd.concat([overlapping_events, events.assign(window=window_indices)])
    return events.assign(user=events["user"] + "/" + events["window"].astype(str))


def measure_training(events: pd.DataFrame, negatives_argument: str) -> dict[str, float]:
    """Return targets per second: `same` for that many negatives or the full softmax, `few` for SMALL_NEGATIVE_COUNT."""
    dataset = build_dataset(split_into_windows(events))

    def measure_rate(batch_size: int, negative_count: int | None) -> float:
        model = create_sasrec(batch_size, negative_count, max_steps=STEP_COUNT).fit(dataset)
        return model.fit_trainer.callbacks[0].compute_targets_per_second()

    negative_counts = (int(negatives_argument), None)
    return {
        "same": max(measure_rate(batch_size, count) for batch_size in (32, 128) for count in negative_counts),
        "few": max(measure_rate(batch_size, SMALL_NEGATIVE_COUNT) for batch_size in (128, 512, 2048)),
    }


def write_checkpoint_recommendations(events: pd.DataFrame, seconds_argument: str, output_path: str) -> dict[str, float]:
    """Train for that long, and write all users' top-k to EPOCH.csv at each checkpoint. Only training is timed."""
    seed_everything(0, verbose=False)
    dataset = build_dataset(events)
    model = create_sasrec()
    training_seconds = 0.0
    epoch_count = 0
    for checkpoint_number in range(1, CHECKPOINT_COUNT + 1):
        while training_seconds < float(seconds_argument) * checkpoint_number / CHECKPOINT_COUNT:
            start_time = time.perf_counter()
            model.fit_partial(dataset, 1, 1)
            training_seconds += time.perf_counter() - start_time
            epoch_count += 1
        users = events["user"].unique()
        recommendations = model.recommend(users, dataset, K, filter_viewed=True, on_unsupported_targets="ignore")
        recommendations = recommendations.rename(columns={"user_id": "user", "item_id": "item"})
        recommendations.to_csv(Path(output_path, f"{epoch_count}.csv"), index=False)
    return {"seconds": training_seconds, "epochs": epoch_count}


def measure_inference(events: pd.DataFrame) -> dict[str, float]:
    """Return users per second for each `exclude` mode, and the median milliseconds of a single user's request."""
    full_dataset = build_dataset(events)
    # One step is enough, since the inference time doesn't depend on the weights.
    model = create_sasrec(max_steps=1, negative_count=SMALL_NEGATIVE_COUNT).fit(full_dataset)
    all_users = events["user"].unique()

    def measure_seconds(users: Any, dataset: Dataset, filter_viewed: bool = False) -> float:
        start_time = time.perf_counter()
        model.recommend(users, dataset, K, filter_viewed, on_unsupported_targets="ignore")
        return time.perf_counter() - start_time

    # A request is faster on a prebuilt data set of its one user than on the full data set.
    latencies = [
        measure_seconds([user], build_dataset(events[events["user"] == user]))
        for user in np.random.default_rng(0).choice(all_users, REQUEST_COUNT)
    ]
    return {
        "none": len(all_users) / measure_seconds(all_users, full_dataset),
        "seen": len(all_users) / measure_seconds(all_users, full_dataset, filter_viewed=True),
        "ms": 1000 * float(np.median(latencies)),
    }


JOBS: dict[str, Callable[..., dict[str, float]]] = {
    "train": measure_training,
    "recommend": measure_inference,
    "lists": write_checkpoint_recommendations,
}


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    job_name, events_path, *job_arguments = sys.argv[1:]
    events = pd.read_csv(events_path, dtype={"user": str, "item": str})
    print(json.dumps(JOBS[job_name](events, *job_arguments)))


if __name__ == "__main__":
    main()
