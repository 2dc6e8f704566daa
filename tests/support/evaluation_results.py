"""Small evaluation tasks and per-target results, for the tests of the gate and of the sliced metrics."""

import pandas as pd

from facetrec.components.evaluate.tasks import EvaluationTask, Metric

RANKING_TASK = EvaluationTask("next", "Next", (Metric("ndcg", "NDCG"),), gated=True)
RATING_TASK = EvaluationTask(
    "rate", "Rating", (Metric("rmse", "RMSE", higher_is_better=False, is_root_mean=True),), gated=True, per_user=False
)


def make_results(task, users, **values_by_model):
    """Return per-target results with each model's values of the task's primary metric."""
    columns = {f"{model_name}/{task.primary_metric.name}": values for model_name, values in values_by_model.items()}
    return pd.DataFrame({"user": users, "question": task.name, **columns})
