"""The Pusher: publishes a model that passed the gate and the serving check, and records the run's result."""

from datetime import UTC, datetime

from upath import UPath

from facetrec.components.push.refresh import publish_with_current_data
from facetrec.config.config import Config
from facetrec.store.io.atomic import write_atomically
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.results import OVERALL_SLICE, DataSummary, EvaluationResult, RunResult, TrainingHistory
from facetrec.store.state import catalogue_history
from facetrec.store.state.snapshot import CurrentData


def push_model(
    config: Config,
    model_name: str,
    fingerprint: Fingerprint,
    data_summary: DataSummary,
    evaluation: EvaluationResult,
    training_histories: tuple[TrainingHistory, TrainingHistory | None],
    refit_directory: UPath,
    serving_errors: list[str],
) -> RunResult:
    """Publish the SavedModel in `refit_directory` unless it is refused or already live, and store the result.

    `training_histories` holds the candidate's history and, if there was a refit, the refit's.
    """
    layout = RootLayout(config.root)
    now = datetime.now(UTC)
    status, reason = versions.get_skip_status(layout, model_name, fingerprint) or ("pushed", evaluation.reason)
    if status == "pushed" and not evaluation.passed:
        status = "refused"
    elif status == "pushed" and serving_errors:
        status = "refused"
        reason = f"It failed the serving check: {'; '.join(serving_errors)}"

    if status == "pushed":
        manifest = Manifest(
            model=model_name,
            created=now,
            fingerprint=fingerprint,
            trained_until=data_summary.last,
            data=data_summary.model_dump(),
            metrics=_get_overall_metrics(evaluation),
        )
        _publish_and_prune(config, refit_directory, manifest)

    live_version = layout.get_live_version(model_name)
    candidate_history, refit_history = training_histories
    result = RunResult(
        model=model_name,
        status=status,
        reason=reason,
        version=int(live_version.name) if live_version else None,
        finished=now,
        fingerprint=fingerprint,
        data=data_summary,
        training=candidate_history,
        refit=refit_history,
        evaluation=evaluation,
    )
    with write_atomically(layout.get_result_file(model_name)) as staged_file:
        staged_file.write_text(result.model_dump_json())
    return result


def _get_overall_metrics(evaluation: EvaluationResult) -> dict[str, float]:
    """Return the candidate's unsliced metric values, by `TASK/METRIC`."""
    return {
        f"{metric_value.question}/{metric_value.metric}": metric_value.value
        for metric_value in evaluation.figures
        if metric_value.system == "model" and metric_value.slice == OVERALL_SLICE
    }


def _publish_and_prune(config: Config, saved_model_directory: UPath, manifest: Manifest) -> None:
    layout = RootLayout(config.root)
    current_data = CurrentData.load(config)
    labelled_versions = versions.get_version_labels(layout, manifest.model).values()
    model_data = current_data.with_ratings(config, manifest.model)
    publish_with_current_data(layout, saved_model_directory, manifest, model_data)
    if current_data.source_items is not None:
        catalogue_history.record_catalogue(layout, current_data.source_items)
    versions.prune_versions(layout, manifest.model, config.keep, labelled_versions)
