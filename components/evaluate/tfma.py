"""Sliced metrics with 95% bootstrap intervals over users, computed by TFMA from per-target results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

import apache_beam as beam
import numpy as np
import pandas as pd
import tensorflow_model_analysis as tfma
from pydantic import TypeAdapter
from tensorflow_model_analysis.metrics import metric_types
from tensorflow_model_analysis.proto.metrics_for_slice_pb2 import BoundedValue
from tensorflow_model_analysis.writers.eval_config_writer import EvalConfigWriter
from upath import UPath

from facetrec.components.evaluate import bootstrap, result_columns
from facetrec.components.evaluate.result_columns import CATALOGUE_SIZE, COVERAGE, SLICE_PREFIX, TASK_COLUMN
from facetrec.components.evaluate.tasks import EvaluationTask
from facetrec.schema import columns as c
from facetrec.store.results import OVERALL_SLICE, MetricValue

_TASK_INDEX_COLUMN = "task index"
_ITEM_HASHES_KEY = "item_hashes"  # in TFMA's extracts
_USER_COUNT_METRIC = "users"
_EXAMPLE_COUNT_METRIC = "example_count"  # TFMA's viewer weights slices by the metric of this name
_INTERVAL_QUANTILES = [0.025, 0.975]
_MIN_INTERVAL_WIDTH = 1e-9  # a narrower interval is not reported

# The bytes of a target's float64 values, followed by the bytes of each model's item hashes.
# Beam transfers bytes much faster than arrays.
_EncodedTarget = tuple[bytes, ...]
# A task index, and the (feature index, label) pair of the slice if it is not the overall one. It sorts in report order.
_SliceKey = tuple[int, tuple[tuple[int, str], ...]]


def compute_sliced_metrics(
    pipeline: beam.Pipeline, results: pd.DataFrame, tasks: tuple[EvaluationTask, ...], output_directory: str
) -> list[MetricValue]:
    """Run TFMA on the per-target `results`, and return the metrics ordered by task, slice, metric and model.

    TFMA's own files remain in `output_directory`, which `tfma.load_eval_result` opens.
    """
    task_names = [task.name for task in tasks]
    features = [column.removeprefix(SLICE_PREFIX) for column in results if column.startswith(SLICE_PREFIX)]
    _run_analysis(pipeline, results[results[TASK_COLUMN].isin(task_names)], tasks, features, output_directory)

    metric_values = []
    for (task_index, labels), entries in sorted(_load_slices(output_directory, task_names, features).items()):
        task = tasks[task_index]
        slice_name = " ".join(f"{label} {features[feature_index]}" for feature_index, label in labels)
        for metric in task.metrics:
            for column in result_columns.get_metric_columns(results, metric.name):
                if column in entries:
                    metric_values.append(_parse_metric_value(entries, column, task.name, slice_name or OVERALL_SLICE))
    return metric_values


def _load_slices(output_directory: str, task_names: list[str], features: list[str]) -> dict[_SliceKey, dict[str, Any]]:
    """Return each slice's `MetricKeyAndValue` protos by metric name."""
    slices = {}
    for slice_metrics in tfma.load_metrics(output_directory):
        labels = {key.column: key.bytes_value.decode() for key in slice_metrics.slice_key.single_slice_keys}
        task_index = task_names.index(labels.pop(TASK_COLUMN))
        indexed_labels = tuple((features.index(feature), label) for feature, label in labels.items())
        slices[task_index, indexed_labels] = {entry.key.name: entry for entry in slice_metrics.metric_keys_and_values}
    return slices


def _parse_metric_value(entries: Mapping[str, Any], column: str, task_name: str, slice_name: str) -> MetricValue:
    interval = entries[column].confidence_interval
    lower_bound = interval.lower_bound.double_value.value
    upper_bound = interval.upper_bound.double_value.value
    has_interval = upper_bound - lower_bound > _MIN_INTERVAL_WIDTH
    return MetricValue(
        question=task_name,
        metric=result_columns.get_metric_name(column),
        system=result_columns.get_model_name(column),
        slice=slice_name,
        value=entries[column].value.double_value.value,
        low=lower_bound if has_interval else None,
        high=upper_bound if has_interval else None,
        users=round(entries[_USER_COUNT_METRIC].value.double_value.value),
    )


def _run_analysis(
    pipeline: beam.Pipeline,
    results: pd.DataFrame,
    tasks: tuple[EvaluationTask, ...],
    features: list[str],
    output_directory: str,
) -> None:
    """Run `pipeline` to write TFMA's metrics for each task, overall and sliced by each of `features`."""
    numeric_columns = [c.USER, _TASK_INDEX_COLUMN, CATALOGUE_SIZE, *result_columns.get_averaged_columns(results)]
    coverage_columns = result_columns.get_coverage_columns(results)
    label_columns = {TASK_COLUMN: TASK_COLUMN} | {feature: SLICE_PREFIX + feature for feature in features}

    # The results pass through a file, because `beam.Create` would compress them into the pipeline several times.
    results_file = UPath(output_directory) / "targets.parquet"
    _write_results(results_file, results, tasks, [*label_columns.values(), *numeric_columns, *coverage_columns])

    metric = SlicedMetrics([asdict(task) for task in tasks], numeric_columns, coverage_columns)
    eval_config = _build_eval_config(metric, features)
    # The default writers add empty files of plots, attributions and validations, which take longer than a small run.
    output_paths = {tfma.METRICS_KEY: f"{output_directory}/{tfma.METRICS_KEY}"}
    writers = [
        EvalConfigWriter(output_directory, eval_config),
        tfma.writers.MetricsPlotsAndValidationsWriter(output_paths, eval_config),
    ]
    with pipeline:
        _ = (
            pipeline
            | beam.Create([str(results_file)])
            | beam.FlatMap(_read_extracts, label_columns, numeric_columns, coverage_columns)
            | tfma.ExtractEvaluateAndWriteResults(
                eval_config=eval_config,
                extractors=[tfma.extractors.SliceKeyExtractor(eval_config=eval_config, materialize=False)],
                writers=writers,
            )
        )
    results_file.unlink()


def _write_results(file: UPath, results: pd.DataFrame, tasks: Sequence[EvaluationTask], columns: list[str]) -> None:
    """Write `columns` of `results` as Parquet. User ids are replaced by indices, so that no id is stored."""
    user_indices, _ = pd.factorize(results[c.USER], sort=True)
    task_indices = pd.Index([task.name for task in tasks]).get_indexer(results[TASK_COLUMN])
    rows = results.assign(**{c.USER: user_indices, _TASK_INDEX_COLUMN: task_indices})
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        rows.reindex(columns=columns).to_parquet(stream, index=False)


def _build_eval_config(metric: metric_types.Metric, features: list[str]) -> tfma.EvalConfig:
    metrics_specs = tfma.metrics.specs_from_metrics(
        [metric], include_example_count=False, include_weighted_example_count=False
    )
    slicing_specs = [tfma.SlicingSpec(feature_keys=[TASK_COLUMN])]
    slicing_specs += [tfma.SlicingSpec(feature_keys=[TASK_COLUMN, feature]) for feature in features]
    return tfma.EvalConfig(metrics_specs=metrics_specs, slicing_specs=slicing_specs)


def _read_extracts(
    file: str, label_columns: dict[str, str], numeric_columns: list[str], coverage_columns: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield TFMA's extracts for each target in `file`.

    `label_columns` maps each slicing feature to its column. A target without a label for a feature belongs to none
    of that feature's slices.
    """
    with UPath(file).open("rb") as stream:
        rows = pd.read_parquet(stream)
    label_rows = rows[list(label_columns.values())].to_numpy()
    numeric_rows = rows[numeric_columns].to_numpy(float)
    item_hash_rows = rows[coverage_columns].fillna(b"").to_numpy()
    for labels, values, item_hashes in zip(label_rows, numeric_rows, item_hash_rows, strict=True):
        features = {name: [str(label)] for name, label in zip(label_columns, labels, strict=True) if not pd.isna(label)}
        yield {tfma.FEATURES_KEY: features, tfma.INPUT_KEY: values.tobytes(), _ITEM_HASHES_KEY: item_hashes}


class SlicedMetrics(metric_types.Metric):
    """A model-free TFMA metric: a slice's value in each `MODEL/METRIC` column, and its user and target counts.

    TFMA serializes a metric's arguments as JSON, so `tasks` holds each `EvaluationTask` as a dict.
    """

    def __init__(
        self, tasks: list[dict], numeric_columns: list[str], coverage_columns: list[str], name: str = "sliced_metrics"
    ) -> None:
        super().__init__(
            _create_computations,
            tasks=tasks,
            numeric_columns=numeric_columns,
            coverage_columns=coverage_columns,
            name=name,
        )


metric_types.register_metric(SlicedMetrics)


def _create_computations(
    tasks: list[dict], numeric_columns: list[str], coverage_columns: list[str], name: str
) -> list[metric_types.MetricComputation]:
    averaged_columns = result_columns.get_averaged_columns(numeric_columns)
    metric_names = [*averaged_columns, *coverage_columns, _USER_COUNT_METRIC, _EXAMPLE_COUNT_METRIC]
    keys = [metric_types.MetricKey(metric_name) for metric_name in metric_names]
    parsed_tasks = TypeAdapter(list[EvaluationTask]).validate_python(tasks)
    combiner = _SliceCombiner(parsed_tasks, numeric_columns, coverage_columns)
    return [metric_types.MetricComputation(keys, [_TargetPreprocessor(name)], combiner)]


class _TargetPreprocessor(metric_types.Preprocessor):
    """Reduces a target's extracts to the bytes that `_SliceCombiner` needs."""

    def process(self, extracts: dict[str, Any]) -> Iterator[_EncodedTarget]:
        yield extracts[tfma.INPUT_KEY], *extracts[_ITEM_HASHES_KEY]


class _SliceCombiner(beam.CombineFn):
    """Collects all targets of a slice before it aggregates them, because an interval resamples whole users."""

    def __init__(self, tasks: list[EvaluationTask], numeric_columns: list[str], coverage_columns: list[str]) -> None:
        self._tasks = tasks
        self._numeric_columns = numeric_columns
        self._coverage_columns = coverage_columns

    def create_accumulator(self) -> list[_EncodedTarget]:
        return []

    def add_input(self, targets: list[_EncodedTarget], target: _EncodedTarget) -> list[_EncodedTarget]:
        targets.append(target)
        return targets

    def merge_accumulators(self, accumulators: Iterable[list[_EncodedTarget]]) -> list[_EncodedTarget]:
        return list(chain.from_iterable(accumulators))

    def extract_output(self, targets: list[_EncodedTarget]) -> dict[metric_types.MetricKey, Any]:
        # Sorting makes the floating-point sums independent of the order in which a runner delivers the targets.
        numeric_bytes, *item_hashes = (b"".join(field) for field in zip(*sorted(targets), strict=True))
        results = pd.DataFrame(np.frombuffer(numeric_bytes).reshape(len(targets), -1), columns=self._numeric_columns)
        task = self._tasks[int(results[_TASK_INDEX_COLUMN][0])]

        bounded_values = _compute_bounded_values(results, task)
        outputs = {_USER_COUNT_METRIC: results[c.USER].nunique(), _EXAMPLE_COUNT_METRIC: len(results)} | bounded_values
        if any(metric.name == COVERAGE for metric in task.metrics):
            evaluated_models = {result_columns.get_model_name(column) for column in bounded_values}
            for column, hashes in zip(self._coverage_columns, item_hashes, strict=True):
                if result_columns.get_model_name(column) in evaluated_models:
                    distinct_item_count = len(pd.unique(np.frombuffer(hashes, np.uint64)))
                    outputs[column] = distinct_item_count / results[CATALOGUE_SIZE][0]
        return {metric_types.MetricKey(name): value for name, value in outputs.items()}


def _compute_bounded_values(results: pd.DataFrame, task: EvaluationTask) -> dict[str, BoundedValue]:
    """Return the value and the interval of each averaged column of `task` that has a prediction in `results`."""
    metrics = {metric.name: metric for metric in task.metrics}
    means, weights = bootstrap.aggregate_by_user(results, task)
    columns = [
        column
        for column, total_weight in weights.sum().items()
        if total_weight and result_columns.get_metric_name(column) in metrics
    ]
    means = means[columns]
    weights = weights[columns]
    overall_means = (means * weights).sum(skipna=False) / weights.sum()
    intervals = np.nanquantile(bootstrap.resample_means(means, weights), _INTERVAL_QUANTILES, axis=0).T

    bounded_values = {}
    for column, mean, interval in zip(columns, overall_means, intervals, strict=False):
        metric = metrics[result_columns.get_metric_name(column)]
        value, lower_bound, upper_bound = bootstrap.to_metric_value(np.array([mean, *interval]), metric)
        bounded_values[column] = BoundedValue(
            value={"value": value}, lower_bound={"value": lower_bound}, upper_bound={"value": upper_bound}
        )
    return bounded_values
