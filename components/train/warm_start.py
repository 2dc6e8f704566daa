"""Selection of earlier weights that a candidate can start from without having seen its held-out rows."""

from upath import UPath

from facetrec.components.train.job import TrainingJob, compute_settings_hash, compute_training_hash
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Manifest
from facetrec.store.registry.weights import read_settings_hash
from facetrec.store.results import RunResult, SplitPlan, TrainingHistory
from facetrec.store.version_files import TRAINING_HISTORY_FILE


def load_training_history(version_directory: UPath) -> TrainingHistory:
    """Read the training history of a version or a candidate."""
    return TrainingHistory.read(version_directory / TRAINING_HISTORY_FILE)


def select_initial_weights(job: TrainingJob) -> TrainingJob:
    """Return `job`, changed to start from the live model or to reuse that model's candidate where either is valid."""
    layout = RootLayout(job.config.root)
    live_version = layout.get_live_version(job.model) if job.config.warm_start else None
    if not live_version:
        return job
    plan = job.open_dataset().summary.plan
    # Unless the held-out rows are newer than the live model, it has been trained on them and would leak them.
    if plan.fresh and read_settings_hash(live_version) == compute_settings_hash(job):
        return job.model_copy(update={"start": str(live_version)})
    candidate_directory = find_reusable_candidate(layout, job.model, compute_training_hash(job), plan)
    if candidate_directory:
        return job.model_copy(update={"start": str(candidate_directory), "skip_training": True})
    return job


def find_reusable_candidate(layout: RootLayout, model_name: str, training_hash: str, plan: SplitPlan) -> UPath | None:
    """Return the live model's candidate, if the log has grown so little that training would give almost the same."""
    if not layout.get_result_file(model_name).exists():
        return None
    last_run = RunResult.load(layout, model_name)
    history = last_run.training
    if not (last_run.data and history and history.plan and history.recipe == training_hash):
        return None
    live_version = layout.get_live_version(model_name)
    if not live_version or Manifest.load(live_version).fingerprint != last_run.fingerprint:
        return None  # the last run's model was refused, or has been rolled back
    if plan.until <= last_run.data.plan.until:
        return None  # there are no later rows, so the earlier rows have changed
    if not is_split_close(history.plan, plan):
        return None
    for directory in layout.artifacts_directory.glob(f"{model_name}_Trainer/model/*/*"):
        if (directory / TRAINING_HISTORY_FILE).exists() and load_training_history(directory) == history:
            return directory
    return None


def is_split_close(old_plan: SplitPlan, new_plan: SplitPlan) -> bool:
    """Return whether no split boundary moved back, and at least half of the old validation period still validates."""
    both_by_time = old_plan.method == new_plan.method == "time"
    if not both_by_time or (old_plan.since is None) != (new_plan.since is None):
        return False
    validation_midpoint = (old_plan.validation_from + old_plan.test_from) / 2
    return (
        old_plan.validation_from <= new_plan.validation_from <= validation_midpoint
        and old_plan.test_from <= new_plan.test_from
    )
