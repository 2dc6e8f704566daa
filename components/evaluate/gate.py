"""The gate, which refuses a candidate that is significantly worse than a baseline or the live model on any task."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from facetrec.components.evaluate import bootstrap, result_columns
from facetrec.components.evaluate.tasks import EvaluationTask
from facetrec.schema import columns as c

# Model names in result columns and in stored results. Every other name is a baseline.
MODEL = "model"  # the candidate
LIVE = "live"
NETWORK = "network alone"  # the candidate's network, without the ranker
LIVE_NETWORK = "live network alone"

GATED_COLUMN = "gated"  # an optional result column, which is False where the log is too short for the task

# The probability of refusing a candidate that is no worse, over all comparisons together (Bonferroni's correction).
FALSE_REFUSAL_RATE = 0.05
# The accepted loss, relative to the reference's value, so that a large test set doesn't refuse a negligible one.
RELATIVE_TOLERANCE = 0.02
# The same for the networks alone. Two correct training runs differ by about 20%, and the ranker compensates for that.
NETWORK_RELATIVE_TOLERANCE = 0.5
MIN_USER_COUNT = 50  # a task with fewer test users is not gated


class Comparison(NamedTuple):
    """The candidate's and one reference's values of a task's primary metric."""

    task: EvaluationTask
    reference_name: str  # LIVE, LIVE_NETWORK or a baseline
    candidate_value: float
    reference_value: float
    standard_error: float  # of the difference
    user_count: int

    @property
    def improvement(self) -> float:
        """The difference of the values, which is positive if the candidate is better."""
        sign = 1 if self.task.primary_metric.higher_is_better else -1
        return (self.candidate_value - self.reference_value) * sign

    def is_regression(self, significance_level: float) -> bool:
        """Return whether a one-sided t-test finds the candidate worse by more than the tolerance."""
        margin = stats.t.isf(significance_level, self.user_count - 1) * self.standard_error
        tolerance = NETWORK_RELATIVE_TOLERANCE if self.reference_name == LIVE_NETWORK else RELATIVE_TOLERANCE
        return self.improvement + margin < -tolerance * self.reference_value

    def describe(self, baseline_titles: Mapping[str, str]) -> str:
        """Return a clause with both values. `baseline_titles` maps a baseline's name to its displayed title."""
        values = f"{_format_metric_title(self.task)} is {self.candidate_value:.3f} against {self.reference_value:.3f}"
        if self.reference_name == LIVE_NETWORK:
            return f"Its network's {values} for the live one"
        if self.reference_name == LIVE:
            return f"Its {values} for the live model"
        return f"Its {values} for the {baseline_titles.get(self.reference_name, self.reference_name)} baseline"


def validate_candidate(
    results: pd.DataFrame,
    tasks: tuple[EvaluationTask, ...],
    compare_with_baselines: bool = True,
    baseline_titles: Mapping[str, str] | None = None,
) -> tuple[bool, str]:
    """Return whether the candidate passes, and the reason as one sentence for each task that decided it.

    `results` are per target, as `result_columns` describes. Without `compare_with_baselines`, the live model is the
    only reference. `baseline_titles` replaces baseline names in the reason.
    """
    gated_tasks = [task for task in tasks if task.gated]
    comparisons: list[Comparison] = []
    for task in gated_tasks:
        task_results = results[results[result_columns.TASK_COLUMN] == task.name]
        candidate_column = result_columns.format_metric_column(MODEL, task.primary_metric.name)
        if len(task_results) and not np.isfinite(task_results[candidate_column]).all():
            return False, f"Its {_format_metric_title(task)} is NaN or infinite for some targets."
        if _has_enough_data(task_results):
            comparisons += _compare_with_references(task_results, task)
    if not compare_with_baselines:
        comparisons = [comparison for comparison in comparisons if comparison.reference_name == LIVE]
    if not comparisons:
        requirement = f"a task with at least {MIN_USER_COUNT} test users" if compare_with_baselines else "a live model"
        return True, f"The gate made no comparison, because that needs {requirement}."

    significance_level = FALSE_REFUSAL_RATE / len(comparisons)
    regressions = [comparison for comparison in comparisons if comparison.is_regression(significance_level)]
    served_comparisons = [comparison for comparison in comparisons if comparison.reference_name != LIVE_NETWORK]
    sentences = []
    for comparison in _select_worst_per_task(regressions or served_comparisons, gated_tasks):
        sentence = comparison.describe(baseline_titles or {})
        if regressions:
            sentence += ", which is worse beyond sampling noise"
        elif comparison.improvement <= 0:
            sentence += ", which is within sampling noise"
        sentences.append(f"{sentence}.")
    return not regressions, " ".join(sentences)


def describe_rule() -> str:
    """Return the rule of `validate_candidate`, for readers of the report."""
    return (
        "The gate compares the candidate with each baseline and with the live model, on the first metric of every "
        f"gated task that has at least {MIN_USER_COUNT} test users. It refuses the candidate if a one-sided paired "
        f"t-test finds it more than {RELATIVE_TOLERANCE:.0%} worse than any of them, or its network alone more than "
        f"{NETWORK_RELATIVE_TOLERANCE:.0%} worse than the live one. The significance level is "
        f"{FALSE_REFUSAL_RATE:.0%} over all comparisons together (Bonferroni's correction). So a candidate need not "
        "be better to pass. With the paper preset, the live model is the only reference."
    )


def _has_enough_data(task_results: pd.DataFrame) -> bool:
    is_log_long_enough = GATED_COLUMN not in task_results or task_results[GATED_COLUMN].all()
    return is_log_long_enough and task_results[c.USER].nunique() >= MIN_USER_COUNT


def _compare_with_references(task_results: pd.DataFrame, task: EvaluationTask) -> Iterator[Comparison]:
    """Yield a comparison with each baseline and live model that made predictions for `task`."""
    metric = task.primary_metric
    means, weights = bootstrap.aggregate_by_user(task_results, task)
    columns = [column for column in result_columns.get_metric_columns(means, metric.name) if weights[column].any()]
    values = bootstrap.to_metric_value((means * weights).sum() / weights.sum(), metric)
    samples = bootstrap.to_metric_value(bootstrap.resample_means(means[columns], weights[columns]), metric)
    for reference_column in columns:
        reference_name = result_columns.get_model_name(reference_column)
        if reference_name in (MODEL, NETWORK):
            continue
        # The networks are also compared alone. The ranker can compensate for a network that has learned nothing,
        # but `similar` and the recommendation of new items depend on the network.
        candidate_name = NETWORK if reference_name == LIVE_NETWORK else MODEL
        candidate_column = result_columns.format_metric_column(candidate_name, metric.name)
        paired_differences = samples[candidate_column] - samples[reference_column]
        yield Comparison(
            task=task,
            reference_name=reference_name,
            candidate_value=values[candidate_column],
            reference_value=values[reference_column],
            standard_error=float(np.nanstd(paired_differences)),
            user_count=len(means),
        )


def _select_worst_per_task(comparisons: list[Comparison], tasks: list[EvaluationTask]) -> list[Comparison]:
    """Return each task's comparison with the smallest improvement, in the order of `tasks`. The last wins a tie."""
    best_first = sorted(comparisons, key=lambda comparison: -comparison.improvement)
    worst_by_task = {comparison.task: comparison for comparison in best_first}
    return [worst_by_task[task] for task in tasks if task in worst_by_task]


def _format_metric_title(task: EvaluationTask) -> str:
    return f"{task.primary_metric.title} ({task.title.lower()})"
