"""Example users for the run's report, with their recommendations and MAINT's attention weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from facetrec.components.evaluate import inference
from facetrec.components.ingest.dataset import TEST, Dataset
from facetrec.components.maint.evaluation.test_set import HeldOutEvents
from facetrec.config.config import Config
from facetrec.schema import padding
from facetrec.schema.arrays import Arrays
from facetrec.serving.client.reasons import describe_recommendations
from facetrec.serving.saved_model.loader import LoadedModel

SAMPLED_USER_COUNT = 200
EXAMPLE_COUNT = 3
PREFERRED_HISTORY_LENGTH = 12
RECOMMENDATION_COUNT = 5


def build_report_examples(model: LoadedModel, dataset: Dataset, config: Config) -> list[dict]:
    """Return, as JSON values, the test users whose history length is closest to `PREFERRED_HISTORY_LENGTH`."""
    assert config.events
    events = HeldOutEvents(dataset.sample_rows(TEST, max_users=SAMPLED_USER_COUNT), config.events.target)
    cases = events.build_next_order_cases()
    _, first_cases = np.unique(cases.history_starts, return_index=True)  # one for each user
    history_lengths = cases.history_ends[first_cases] - cases.history_starts[first_cases]
    closest = np.argsort(np.abs(history_lengths - PREFERRED_HISTORY_LENGTH), kind="stable")[:EXAMPLE_COUNT]

    examples = []
    for case in first_cases[closest]:
        [(_, history)] = padding.iterate_history_batches(
            events.columns, cases.history_starts[[case]], cases.history_ends[[case]]
        )
        examples.append({"user": cases.user_ids[case], **_describe_history(model, history, dataset.titles)})
    return examples


def _describe_history(model: LoadedModel, history: Arrays, titles: Mapping[str, str]) -> dict[str, Any]:
    """Return the report's fields for `history`, which is a request with a batch size of 1."""
    requests = [(np.array([0]), history)]
    response = inference.predict_recommendations(model, "maint", "recommend_at", requests, k=RECOMMENDATION_COUNT)
    recommendations = {name: values[0] for name, values in response.items()}
    explanation = {
        name: padding.decode_strings(values).tolist()[0] for name, values in model.call("explain", history).items()
    }
    padded_events = zip(explanation["items"], explanation["behaviors"], strict=True)
    events = [(item, behavior) for item, behavior in padded_events if item]
    return {
        "history": [{"item": item, "title": titles.get(item, ""), "label": behavior} for item, behavior in events],
        "recommendations": describe_recommendations(recommendations, titles),
        "heat": {
            "title": "Attention weights of each aspect (rows) over the history's events (columns)",
            "rows": [f"aspect {number}, gate {gate:.2f}" for number, gate in enumerate(explanation["gates"], 1)],
            "columns": [f"{behavior} {item}" for item, behavior in events],
            "values": [weights[: len(events)] for weights in explanation["attention"]],
        },
        "note": (
            f"Repeat share {explanation['repeat_share']:.0%}. "
            "A gate near 1 selects the current intent, and a gate near 0 the long-term preference."
        ),
    }
