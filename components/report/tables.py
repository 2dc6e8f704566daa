"""A run's metric values, grouped into the tables that the printed summary and the HTML report show."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from facetrec.components.evaluate import legend
from facetrec.store.results import OVERALL_SLICE, MetricValue, RunResult


@dataclass
class TaskTable:
    """The metric values of one evaluation task. All dicts keep the order of the stored values."""

    title: str
    description: str
    model_titles: dict[str, str] = field(default_factory=dict)  # by stored name, for models and baselines
    metric_titles: dict[str, str] = field(default_factory=dict)  # by stored name
    user_counts: dict[str, int] = field(default_factory=dict)  # by slice
    metric_values: dict[tuple[str, str, str], MetricValue] = field(default_factory=dict)  # by (model, metric, slice)

    @property
    def primary_metric(self) -> str:
        """The stored name of the task's first metric, which the gate compares."""
        return next(iter(self.metric_titles))

    def get_value(self, model_name: str, metric_name: str, slice_name: str = OVERALL_SLICE) -> MetricValue | None:
        """Return the metric value, or None if that model was not evaluated on that metric and slice."""
        return self.metric_values.get((model_name, metric_name, slice_name))

    def get_max_value(self, metric_name: str) -> float:
        """Return the metric's highest overall value among the models and baselines."""
        metric_values = (self.get_value(model_name, metric_name) for model_name in self.model_titles)
        return max((metric_value.value for metric_value in metric_values if metric_value), default=0.0)


def build_task_tables(result: RunResult) -> list[TaskTable]:
    """Return a table for each evaluated task. A baseline that reduces to another on this log is omitted."""
    if result.evaluation is None:
        return []
    titles = result.evaluation.titles
    model_titles = _get_model_titles(result, [metric_value.system for metric_value in result.evaluation.figures])
    tables: dict[str, TaskTable] = {}
    for metric_value in result.evaluation.figures:
        task_name = metric_value.question
        model_name = metric_value.system
        if model_name not in model_titles:
            continue
        if task_name not in tables:
            tables[task_name] = TaskTable(titles[task_name], legend.TASK_DESCRIPTIONS.get(task_name, ""))
        table = tables[task_name]
        table.model_titles[model_name] = model_titles[model_name]
        table.metric_titles[metric_value.metric] = titles[metric_value.metric]
        table.user_counts[metric_value.slice] = metric_value.users
        table.metric_values[model_name, metric_value.metric, metric_value.slice] = metric_value
    return list(tables.values())


def merge_model_titles(tables: Iterable[TaskTable]) -> dict[str, str]:
    """Return the display title, by stored name, of every model and baseline in `tables`."""
    return {model_name: title for table in tables for model_name, title in table.model_titles.items()}


def describe_metrics(tables: Iterable[TaskTable]) -> dict[str, str]:
    """Return the legend's entries, by display title, for the primary metrics of `tables`."""
    titles = (table.metric_titles[table.primary_metric] for table in tables)
    return {title: legend.METRIC_DESCRIPTIONS[title] for title in titles if title in legend.METRIC_DESCRIPTIONS}


def describe_models(tables: Iterable[TaskTable]) -> dict[str, str]:
    """Return the legend's entries, by display title, for the models and baselines in `tables`."""
    titles = merge_model_titles(tables).values()
    return {title: legend.MODEL_DESCRIPTIONS[title] for title in titles if title in legend.MODEL_DESCRIPTIONS}


def _get_model_titles(result: RunResult, model_names: list[str]) -> dict[str, str]:
    """Return display titles by stored name, without the baselines whose title is another one's name."""
    overrides = {}
    if result.data:
        overrides = legend.get_baseline_titles(result.data.kinds, has_timestamps=bool(result.data.last))
    distinct_names = dict.fromkeys(model_names)
    return {name: overrides.get(name, name) for name in distinct_names if overrides.get(name) not in distinct_names}
