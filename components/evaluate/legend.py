"""Display titles and one-line descriptions of the evaluation tasks, metrics and baselines.

The keys are the names under which results are stored, which never change. This module imports no TensorFlow.
"""

import re
from collections.abc import Iterable

_CART_BEHAVIOR_PATTERN = re.compile("cart|basket|bag|trolley")

TASK_DESCRIPTIONS = {
    "next": "predict the user's next order from all events before it",
    "discovery": "predict a purchase of an item that is not in the user's history",
    "ahead": "predict the next days' purchases, as a scheduled batch job must",
    "together": "predict the other items of an order from one of them",
    "without_review": "predict a rating from the user and the item",
    "with_review": "predict a rating, given its review text too",
    "top": "recommend unrated items that the user later rates highly",
}

METRIC_DESCRIPTIONS = {
    "NDCG@10": "ranking quality of the top 10, from 0 to 1; higher is better",
    "RMSE": "root mean squared error of the ratings; lower is better",
}

# By display title: the evaluated models, then the baselines.
MODEL_DESCRIPTIONS = {
    "model": "the newly trained model, before its refit on all rows",
    "live": "the version that was live before this run",
    "network alone": "the new model's neural network, without the ranker",
    "live network alone": "the live version's neural network, without the ranker",
    "similar": "the new model's most similar items",
    "popular": "baseline: items with the most purchases or high ratings",
    "trending": "baseline: as popular, with recent events weighted more",
    "item neighbours": "baseline: item-to-item cosine similarity to the history",
    "usual items": "baseline: history items, by time-decayed purchase count",
    "cart first": "baseline: history items by conversion rate of their behaviour",
    "recent items": "baseline: history items, by behaviour and then newest first",
    "co-purchase counts": "baseline: items most often in one order with the query item",
    "mean": "baseline: the mean of all training ratings",
    "bias": "baseline: the mean rating plus user and item biases",
}


def get_baseline_titles(behaviors: Iterable[str], has_timestamps: bool = True) -> dict[str, str]:
    """Return display titles, by stored name, for the baselines whose stored name is misleading for this log.

    "cart first" orders history items by the conversion rate of their behaviour and then by recency, so it is
    meaningful, and gated, in a log without carts too. Without timestamps, "trending" reduces to "popular".
    """
    titles = {}
    if not any(_CART_BEHAVIOR_PATTERN.search(behavior) for behavior in behaviors):
        titles["cart first"] = "recent items"
    if not has_timestamps:
        titles["trending"] = "popular"
    return titles
