"""The column names of the per-target results that a plug-in's `evaluate_models` returns.

The results have one row for each test target and evaluation task, with these columns:

- `user`.
- `question`: the name of the evaluation task.
- `slice/FEATURE`: the target's label for a slicing feature.
- `MODEL/METRIC`: the metric of one model or baseline, or NaN if that model made no prediction for the target.
"""

from collections.abc import Iterable

TASK_COLUMN = "question"
SLICE_PREFIX = "slice/"
# Coverage is not a mean over targets. A `MODEL/coverage` column holds the recommended items of each target, as the
# bytes of their uint64 hashes, and the column `CATALOGUE_SIZE` holds the denominator.
COVERAGE = "coverage"
CATALOGUE_SIZE = "catalogue size"


def format_metric_column(model_name: str, metric_name: str) -> str:
    """Return the name of the column that holds one metric of one model."""
    return f"{model_name}/{metric_name}"


def get_model_name(column: str) -> str:
    """Return the first part of a `MODEL/METRIC` column name."""
    return column.split("/")[0]


def get_metric_name(column: str) -> str:
    """Return the last part of a `MODEL/METRIC` column name."""
    return column.split("/")[-1]


def get_metric_columns(columns: Iterable[str], metric_name: str) -> list[str]:
    """Return the columns that hold `metric_name`, one for each model."""
    return [column for column in columns if column.endswith(f"/{metric_name}")]


def get_coverage_columns(columns: Iterable[str]) -> list[str]:
    """Return the `MODEL/coverage` columns."""
    return get_metric_columns(columns, COVERAGE)


def get_averaged_columns(columns: Iterable[str]) -> list[str]:
    """Return the `MODEL/METRIC` columns that are aggregated by a mean, which are all except coverage."""
    metric_columns = [column for column in columns if "/" in column and not column.startswith(SLICE_PREFIX)]
    return [column for column in metric_columns if get_metric_name(column) != COVERAGE]
