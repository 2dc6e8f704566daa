"""The summary that is printed after a run. This module imports no TensorFlow."""

from collections.abc import Mapping

from rich import box
from rich.table import Table

from facetrec.components.report.tables import (
    TaskTable,
    build_task_tables,
    describe_metrics,
    describe_models,
    merge_model_titles,
)
from facetrec.console import console
from facetrec.store.layout import RootLayout
from facetrec.store.results import DataSummary, RunResult


def print_run_summary(results: Mapping[str, RunResult], layout: RootLayout, *, has_log: bool = True) -> None:
    """Print each model's verdict, metrics and row counts, and then the paths of the latest report and the log.

    `has_log` is False for a runner that doesn't write the root's log file, such as TFX's own.
    """
    for result in results.values():
        _print_model_summary(result, layout)
    latest_report = max(layout.reports_directory.glob("*.html"), key=str, default=None)
    if latest_report:
        console.print(f"\nReport  {latest_report}")
        if has_log:
            console.print(f"Log     {layout.log_file}")


def _print_model_summary(result: RunResult, layout: RootLayout) -> None:
    console.print(f"\n{result.model}: {result.status}. {result.reason}", style="bold")
    task_tables = build_task_tables(result)
    if task_tables:
        console.print(_build_metrics_table(task_tables))
        _print_legend(task_tables)
    if result.evaluation:
        for note in result.evaluation.notes:
            console.print(note)
    if result.data:
        _print_row_counts(result.data, layout)
    if result.version:
        console.print(f"Live    {layout.get_serving_directory(result.model) / str(result.version)}")


def _build_metrics_table(task_tables: list[TaskTable]) -> Table:
    """Return a table with a row for each model or baseline, and a column for each task's primary metric."""
    headers = [f"{task.title}, {task.metric_titles[task.primary_metric]}" for task in task_tables]
    table = Table("On held-out rows", *headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for model_name, model_title in merge_model_titles(task_tables).items():
        metric_values = [task.get_value(model_name, task.primary_metric) for task in task_tables]
        table.add_row(model_title, *(f"{metric.value:.3f}" if metric else "" for metric in metric_values))
    return table


def _print_legend(task_tables: list[TaskTable]) -> None:
    task_descriptions = {task.title: task.description for task in task_tables if task.description}
    descriptions = task_descriptions | describe_metrics(task_tables) | describe_models(task_tables)
    title_width = max(map(len, descriptions), default=0)
    console.print()
    for title, description in descriptions.items():
        console.print(f"  {title:{title_width}}  {description}", style="dim")
    console.print()


def _print_row_counts(summary: DataSummary, layout: RootLayout) -> None:
    line = f"Rows    {summary.rows:,} used"
    if summary.set_aside:
        line += "; rejected or skipped: "
        line += ", ".join(f"{row_count:,} ({reason})" for reason, row_count in summary.set_aside.items())
    console.print(line)
    # Counts of the reader's rejects are stored under "TABLE: REASON". Other keys have no rejects file.
    table_names = {key.partition(":")[0] for key in summary.set_aside if ":" in key}
    for table_name in sorted(table_names):
        console.print(f"Rejects {layout.get_rejects_file(table_name)}")
