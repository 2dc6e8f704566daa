"""The definitions of evaluation tasks and of their metrics."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A quantity that is computed for each test target and then aggregated."""

    name: str  # in result columns and stored results, such as "ndcg"
    title: str  # in reports, such as "NDCG@10"
    higher_is_better: bool = True
    is_root_mean: bool = False  # the reported value is the square root of the mean, as for RMSE
    is_beyond_accuracy: bool = False  # it describes the recommendations, as coverage does, and not their relevance


@dataclass(frozen=True)
class EvaluationTask:
    """A prediction problem on which models are evaluated, such as the next purchase."""

    name: str  # in result columns and stored results
    title: str  # in reports
    metrics: tuple[Metric, ...]
    gated: bool = False  # the gate can refuse a candidate on this task's primary metric
    per_user: bool = True  # each user has the same weight; otherwise each target has

    @property
    def primary_metric(self) -> Metric:
        """The metric that the gate compares, which is the first of `metrics`."""
        return self.metrics[0]

    @property
    def accuracy_metrics(self) -> list[Metric]:
        """The metrics that measure relevance or error."""
        return [metric for metric in self.metrics if not metric.is_beyond_accuracy]
