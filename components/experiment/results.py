"""The comparison of an experiment's trials, as tables and plots."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from upath import UPath

from facetrec.components.evaluate import bootstrap, gate
from facetrec.components.evaluate.tasks import EvaluationTask, Metric
from facetrec.components.experiment.design import Experiment
from facetrec.components.experiment.trials import TrialRecord
from facetrec.components.registry import PLUGINS

SIGNIFICANCE_LEVEL = 0.05

# The task's column, in both a trial's results and results.csv.
_TASK_COLUMN = "question"
_CSV_COLUMNS = ["variant", _TASK_COLUMN, "metric", "mean", "deviation", "p"]
_METHOD_TEMPLATE = (
    "Mean ± standard deviation over {seed_count} seeds, on the test split of the `{preset}` preset's protocol. "
    "A * marks a difference from the first row with p < {level} both by Welch's t-test over seeds and by a paired "
    "t-test over users. results.csv has every metric and p-value."
)


class _MetricSamples(NamedTuple):
    """One metric of one variant or baseline."""

    by_seed: pd.Series  # the metric over all users, for each seed
    by_user: pd.Series  # each user's mean over the seeds


def write_results(experiment: Experiment, trials: Iterable[TrialRecord]) -> str:
    """Write results.csv, results.md and a plot for each table to `experiment.output`, and return the Markdown."""
    plugin = PLUGINS[experiment.model]
    tasks = plugin.paper_tasks if experiment.preset == "paper" and plugin.paper_tasks else plugin.tasks
    trials_by_table = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: trial.variant_index):
        trials_by_table[trial.table].append(trial)
    tables = {
        name: _compare_variants(table_trials, tasks, includes_baselines=name == "presets")
        for name, table_trials in trials_by_table.items()
    }

    output_directory = UPath(experiment.output)
    output_directory.mkdir(parents=True, exist_ok=True)
    csv_text = pd.concat(tables, names=["table"]).droplevel(1).to_csv()
    (output_directory / "results.csv").write_text(csv_text, encoding="utf-8")
    paragraphs = [
        f"# {experiment.model.upper()}",
        _METHOD_TEMPLATE.format(seed_count=experiment.seeds, preset=experiment.preset, level=SIGNIFICANCE_LEVEL),
    ]
    for name, table in tables.items():
        _plot_table(table, output_directory / f"{name}.png")
        paragraphs += [f"## {name}", _format_markdown(table)]
    markdown = "\n\n".join(paragraphs) + "\n"
    (output_directory / "results.md").write_text(markdown, encoding="utf-8")
    return markdown


def _compare_variants(
    trials: list[TrialRecord], tasks: Sequence[EvaluationTask], includes_baselines: bool
) -> pd.DataFrame:
    """Return a row of _CSV_COLUMNS for each task, metric and variant. p-values are against the first variant."""
    results_by_label = defaultdict(list)  # a DataFrame for each seed
    for trial in trials:
        results_by_label[trial.label].append(pd.read_parquet(trial.result_file))
    reference_label = trials[0].label
    reference_results = results_by_label[reference_label]
    evaluated_task_names = set(reference_results[0][_TASK_COLUMN])

    rows = []
    for task in tasks:
        if task.name not in evaluated_task_names:
            continue
        for metric in task.accuracy_metrics:
            samples_by_label = {
                label: _aggregate_metric(seed_results, task, metric, gate.MODEL)
                for label, seed_results in results_by_label.items()
            }
            if includes_baselines:
                samples_by_label |= _aggregate_baselines(reference_results, task, metric)
            for label, samples in samples_by_label.items():
                p_value = _compute_p_value(samples, samples_by_label[reference_label])
                rows.append((label, task.title, metric.title, samples.by_seed.mean(), samples.by_seed.std(), p_value))
    return pd.DataFrame(rows, columns=_CSV_COLUMNS).dropna(subset="mean")


def _aggregate_baselines(
    seed_results: list[pd.DataFrame], task: EvaluationTask, metric: Metric
) -> dict[str, _MetricSamples]:
    """Return, by row label, the samples of the baselines and of the network without the ranker."""
    model_names = [column.split("/")[0] for column in seed_results[0] if column.endswith(f"/{metric.name}")]
    return {
        name if name == gate.NETWORK else f"{name} baseline": _aggregate_metric(seed_results, task, metric, name)
        for name in model_names
        if name != gate.MODEL
    }


def _aggregate_metric(
    seed_results: list[pd.DataFrame], task: EvaluationTask, metric: Metric, model_name: str
) -> _MetricSamples:
    column = f"{model_name}/{metric.name}"
    seed_means = []
    user_means = []
    for results in seed_results:
        means, weights = bootstrap.aggregate_by_user(results[results[_TASK_COLUMN] == task.name], task)
        total_weight = weights[column].sum() or np.nan  # 0 if the model was not evaluated on this task
        seed_means.append((means[column] * weights[column]).sum() / total_weight)
        user_means.append(means[column])
    return _MetricSamples(
        by_seed=bootstrap.to_metric_value(pd.Series(seed_means), metric),
        by_user=pd.concat(user_means, axis=1).mean(axis=1),
    )


def _compute_p_value(samples: _MetricSamples, reference: _MetricSamples) -> float:
    """Return the larger p-value of Welch's t-test over seeds and a paired t-test over users, or NaN if either is."""
    seed_test = stats.ttest_ind(samples.by_seed, reference.by_seed, equal_var=False)
    user_test = stats.ttest_rel(samples.by_user, reference.by_user)
    return np.max([seed_test.pvalue, user_test.pvalue])


def _format_markdown(table: pd.DataFrame) -> str:
    """Return a Markdown table with a row for each variant, and a column for each task and metric."""
    table = table.assign(
        header=table[_TASK_COLUMN] + ": " + table["metric"],
        text=list(map(_format_value, table["mean"], table["deviation"], table["p"])),
    )
    pivoted = table.pivot(index="variant", columns="header", values="text").fillna("")
    pivoted = pivoted.loc[table["variant"].unique(), table["header"].unique()]  # `pivot` sorts both
    header = ["", *pivoted.columns]
    rows = [header, ["---"] * len(header)]
    rows += [[_escape_markdown(label), *values] for label, values in pivoted.iterrows()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _format_value(mean: float, standard_deviation: float, p_value: float) -> str:
    text = f"{mean:.3f}"
    if standard_deviation > 1e-9:
        text += f" ± {standard_deviation:.3f}"
    if p_value < SIGNIFICANCE_LEVEL:
        text += " *"
    return text


def _escape_markdown(label: str) -> str:
    return re.sub(r"([^\w ().-])", r"\\\1", label)


def _plot_table(table: pd.DataFrame, png_file: UPath) -> None:
    """Plot each variant's mean and standard deviation, with a panel for each task's first metric."""
    panels = [rows[rows["metric"] == rows["metric"].iloc[0]] for _, rows in table.groupby(_TASK_COLUMN, sort=False)]
    figure = Figure(figsize=(5 * len(panels), 1.2 + 0.3 * max(map(len, panels))), layout="constrained")
    for axes, rows in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        reference = rows.iloc[0]
        axes.errorbar(rows["mean"], range(len(rows)), xerr=rows["deviation"].fillna(0), fmt="o")
        axes.axvline(reference["mean"], color="grey", linestyle=":")
        axes.set_yticks(range(len(rows)), rows["variant"], parse_math=False)
        axes.set(title=reference[_TASK_COLUMN], xlabel=reference["metric"], ylim=(len(rows) - 0.5, -0.5))
    with png_file.open("wb") as stream:
        figure.savefig(stream, format="png", dpi=110)
