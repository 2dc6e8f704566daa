"""The MAINT paper's protocol: each held-out purchase is ranked among 100 items that are not in the user's history."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
import pandas as pd

from facetrec.components.evaluate.ranking_metrics import compute_ranking_metrics
from facetrec.components.evaluate.tasks import EvaluationTask, Metric
from facetrec.components.ingest import records
from facetrec.components.ingest.dataset import TEST, Dataset
from facetrec.components.maint.evaluation import tasks
from facetrec.components.maint.evaluation.test_set import HeldOutEvents
from facetrec.config.config import Config
from facetrec.schema import columns as c
from facetrec.schema import padding
from facetrec.serving.saved_model.loader import LoadedModel

NEGATIVE_COUNT = 100
CUTOFFS = (10, 6, 2)
SAMPLED = EvaluationTask(
    "sampled",
    "Sampled",
    tuple(Metric(f"{name.lower()}{k}", f"{name}@{k}") for k in CUTOFFS for name in ("NDCG", "HR")),
)
TASKS = (SAMPLED, tasks.DISCOVERY)


def evaluate_models(models: Mapping[str, LoadedModel], dataset: Dataset, config: Config) -> pd.DataFrame:
    """Return a row for each held-out purchase under the paper's protocol, followed by the discovery task's rows."""
    assert config.events
    events = HeldOutEvents(dataset.sample_rows(TEST), config.events.target)
    cases = events.build_next_order_cases()
    target_items = list(chain.from_iterable(cases.relevant_items))
    target_cases = np.repeat(np.arange(len(cases.user_ids)), [len(items) for items in cases.relevant_items])
    history_starts = cases.history_starts[target_cases]
    history_ends = cases.history_ends[target_cases]
    histories = [events.items[start:end] for start, end in zip(history_starts, history_ends, strict=True)]
    candidates = _sample_candidates(dataset, histories, target_items)

    frame = pd.DataFrame({c.USER: cases.user_ids[target_cases], tasks.TASK_COLUMN: SAMPLED.name})
    for model_name, model in models.items():
        rankings = _rank_candidates(model, events, history_starts, history_ends, candidates)
        for k in CUTOFFS:
            metrics = [
                compute_ranking_metrics(ranking[:k], [item])
                for ranking, item in zip(rankings, target_items, strict=True)
            ]
            frame = frame.join(pd.DataFrame(metrics).add_prefix(f"{model_name}/").add_suffix(str(k)))
    return pd.concat([frame, tasks.evaluate_models(models, dataset, config, [tasks.DISCOVERY])], ignore_index=True)


def _sample_candidates(dataset: Dataset, histories: list[np.ndarray], target_items: list[str]) -> list[list[str]]:
    """Return each target's negatives, drawn from the available items that have events, followed by the target.

    The target is last so that it loses ties.
    """
    catalogue = dataset.catalogue.to_pandas()
    is_eligible = (catalogue[records.COUNT] > 0) & catalogue[c.AVAILABLE]
    eligible_items = catalogue[c.ITEM][is_eligible].to_numpy()
    random = np.random.default_rng(0)
    candidates = []
    for history_items, target_item in zip(histories, target_items, strict=True):
        excluded_items = {target_item, *history_items}
        sample_size = min(NEGATIVE_COUNT + len(excluded_items), len(eligible_items))
        sampled_items = random.choice(eligible_items, sample_size, replace=False)
        negative_items = [item for item in sampled_items if item not in excluded_items]
        candidates.append([*negative_items[:NEGATIVE_COUNT], target_item])
    return candidates


def _rank_candidates(
    model: LoadedModel,
    events: HeldOutEvents,
    history_starts: np.ndarray,
    history_ends: np.ndarray,
    candidates: list[list[str]],
) -> list[list[str]]:
    """Return each list of `candidates` in the order of the model's `rank` signature."""
    rankings: dict[int, list[str]] = {}
    for indices, request in padding.iterate_history_batches(events.columns, history_starts, history_ends):
        request["candidates"] = padding.build_input_array("candidates", [candidates[index] for index in indices])
        ranked_items = padding.decode_strings(model.call("rank", request)["items"])
        rankings.update(zip(indices, ranked_items.tolist(), strict=True))
    return [rankings[index] for index in range(len(candidates))]
