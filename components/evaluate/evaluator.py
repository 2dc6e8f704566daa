"""The Evaluator step, which evaluates the candidate through its exported signatures and applies the gate."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

import apache_beam as beam
import numpy as np
import pyarrow as pa
from upath import UPath

from facetrec.components.evaluate import calibration, drift, gate, legend, tfma
from facetrec.components.ingest.dataset import TRAIN, Dataset
from facetrec.components.registry import PLUGINS
from facetrec.config.config import Config
from facetrec.schema import columns as c
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.serving.saved_model.refreshed_model import RefreshedModel
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Manifest
from facetrec.store.registry.metadata import read_trained_items
from facetrec.store.results import DataSummary, EvaluationResult
from facetrec.store.state.ratings import RATINGS_TABLE
from facetrec.store.state.snapshot import CurrentData

_NO_LIVE_COMPARISON_NOTE = (
    "Too few targets are later than the live model's data for a fair comparison with it, "
    "so the candidate was trained without a warm start and compared with the baselines only."
)


def evaluate_candidate(
    pipeline: beam.Pipeline,
    config: Config,
    model_name: str,
    dataset: Dataset,
    candidate_directory: str,
    anomalies_directory: str,
    output_directory: str,
) -> EvaluationResult:
    """Evaluate the candidate, the baselines and the live model on the test split, and return the gate's verdict.

    The live model is evaluated only if every held-out row is later than its training data. `candidate_directory`
    holds the SavedModel, `anomalies_directory` holds ExampleValidator's output, and TFMA writes to `output_directory`.
    """
    plugin = PLUGINS[model_name]
    summary = dataset.summary
    live_version = RootLayout(config.root).get_live_version(model_name)
    notes = [summary.plan.note] if summary.plan.note else []
    anomalies = _find_anomalies(anomalies_directory, summary, live_version)

    with ExitStack() as stack:
        models = {gate.MODEL: stack.enter_context(closing(LoadedModel(candidate_directory)))}
        if live_version and summary.plan.fresh:
            live_model = stack.enter_context(_load_live_model(live_version, model_name, dataset))
            models[gate.LIVE] = live_model
            if not plugin.stores_histories:
                notes += _describe_skipped_events(summary, live_model.refreshed_model)
        elif live_version:
            notes.append(_NO_LIVE_COMPARISON_NOTE)
        results = plugin.evaluate_models(models, dataset, config)
        report_examples = plugin.build_report_examples(models[gate.MODEL], dataset, config)

    passed, reason = gate.validate_candidate(
        results,
        plugin.tasks,
        compare_with_baselines=getattr(config, model_name).preset != "paper",
        baseline_titles=legend.get_baseline_titles(summary.kinds, has_timestamps=bool(summary.last)),
    )
    blocking_messages = [anomaly.message for anomaly in anomalies if anomaly.is_blocking and config.stop_on_drift]
    if blocking_messages:
        passed = False
        reason = (
            f"The data looks broken. {' '.join(blocking_messages)} "
            "If the change is intended, set `stop_on_drift: false`."
        )
    notes += [anomaly.message for anomaly in anomalies if anomaly.message not in blocking_messages]

    metric_titles = {metric.name: metric.title for task in plugin.tasks for metric in task.metrics}
    task_titles = {task.name: task.title for task in plugin.tasks}
    return EvaluationResult(
        passed=passed,
        reason=reason,
        notes=notes,
        titles=metric_titles | task_titles,
        figures=tfma.compute_sliced_metrics(pipeline, results, plugin.tasks, output_directory),
        examples=report_examples,
        calibration=calibration.compute_calibration_bins(results),
        live_version=int(live_version.name) if live_version and gate.LIVE in models else None,
    )


def _find_anomalies(anomalies_directory: str, summary: DataSummary, live_version: UPath | None) -> list[drift.Anomaly]:
    live_summary = DataSummary.model_validate(Manifest.load(live_version).data) if live_version else None
    return drift.read_schema_anomalies(UPath(anomalies_directory)) + drift.detect_drift(summary, live_summary)


def _describe_skipped_events(summary: DataSummary, live_model: RefreshedModel) -> list[str]:
    """Return a note about the events whose behaviour is not in the live model's vocabulary, if there are any."""
    counts = {behavior: count for behavior, count in summary.kinds.items() if behavior not in live_model.behaviors}
    if not counts:
        return []
    return [f"The live model skipped the {sum(counts.values()):,} events of {', '.join(counts)}."]


class _LoadedRefreshedModel(LoadedModel):
    """A loaded `RefreshedModel`, which applies that model's input adjustments to every call."""

    def __init__(self, refreshed_model: RefreshedModel) -> None:
        super().__init__(refreshed_model.directory)
        self.refreshed_model = refreshed_model

    def call(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return super().call(signature, self.refreshed_model.adjust_inputs(dict(inputs)))


@contextmanager
def _load_live_model(live_version: UPath, model_name: str, dataset: Dataset) -> Iterator[_LoadedRefreshedModel]:
    """Load a temporary copy of the live model that has been refreshed with the candidate's data."""
    with tempfile.TemporaryDirectory() as temp_directory:
        candidate_data = _build_candidate_data(live_version, model_name, dataset)
        refreshed_model = RefreshedModel.from_version(live_version, candidate_data, UPath(temp_directory))
        with closing(_LoadedRefreshedModel(refreshed_model)) as model:
            yield model


def _build_candidate_data(live_version: UPath, model_name: str, dataset: Dataset) -> CurrentData:
    """Return the catalogue and the ratings that the candidate has.

    The data of an ordinary refresh can't be used, because it contains the boosts and the held-out ratings.
    """
    items = dataset.catalogue.select(c.ITEMS.schema.names)
    zero_boosts = pa.repeat(pa.scalar(0, pa.float32()), len(items))
    items = items.set_column(items.column_names.index(c.BOOST), c.BOOST, zero_boosts)
    trained_items = pa.table({c.ITEM: pa.array(read_trained_items(live_version), pa.string())})
    candidate_data = CurrentData(items, trained_items, dataset.summary.complete)
    if PLUGINS[model_name].stores_histories:
        partitions = (rows.select(RATINGS_TABLE.schema.names) for rows in dataset.iterate_rows(TRAIN))
        candidate_data.ratings = pa.concat_tables(partitions)
    return candidate_data
