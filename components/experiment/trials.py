"""Training and evaluation of an experiment's variants. A trial is one variant with one seed."""

import json
import logging
import tempfile
from contextlib import closing
from typing import NamedTuple

import pandas as pd
from upath import UPath

from facetrec.components.evaluate import calibration, gate, result_columns
from facetrec.components.experiment.design import Experiment, generate_variants
from facetrec.components.ingest.dataset import Dataset
from facetrec.components.registry import PLUGINS
from facetrec.components.train import trainer
from facetrec.components.train.job import TrainingJob
from facetrec.config.config import Config
from facetrec.config.sources import EventSource
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.store.fingerprint import compute_digest, hash_code, hash_settings
from facetrec.store.io.atomic import write_atomically
from facetrec.store.layout import RootLayout

_progress_logger = logging.getLogger("facetrec.progress")


class TrialRecord(NamedTuple):
    """An entry of the index through which the pipeline step passes its trials to the launching process."""

    variant_index: int  # the variant's position in `generate_variants`
    table: str
    label: str
    result_file: str  # Parquet, with a row of metrics for each test target


def run_trials(experiment: Experiment, config: Config, job: TrainingJob) -> None:
    """Run the trials of the preset that `job`'s Transform was computed for, and write that preset's index.

    Results are cached by a hash of the data, settings and code. An interrupted experiment therefore resumes, and
    studies share the variants that they have in common.
    """
    summary = Dataset(job.examples).summary
    preset = getattr(job.config, job.model).preset
    source, _ = config.get_source(job.model)
    target = source.target if isinstance(source, EventSource) else None
    support_behaviors = [behavior for behavior in summary.kinds if behavior != target]
    records = []
    for variant_index, variant in enumerate(generate_variants(experiment, config, support_behaviors)):
        if variant.settings.preset != preset:
            continue
        for seed in range(config.seed, config.seed + experiment.seeds):
            trial_job = job.override_settings(dict(variant.settings), seed=seed)
            settings_hash = hash_settings(trial_job.config, job.model)
            cache_key = compute_digest(summary.hash, summary.plan, config.seed, settings_hash, hash_code())
            result_file = RootLayout(config.root).trials_directory / f"{cache_key}.parquet"
            if not result_file.exists():
                with write_atomically(result_file) as staged_file, staged_file.open("wb") as stream:
                    _train_and_evaluate(trial_job, experiment).to_parquet(stream)
                _progress_logger.info("%s, seed %d", variant.label, seed, extra={"persistent": True})
            records.append(TrialRecord(variant_index, variant.table, variant.label, str(result_file)))
    with write_atomically(_get_index_file(config, preset)) as staged_file:
        staged_file.write_text(json.dumps(records))


def read_trial_index(config: Config, preset: str) -> list[TrialRecord]:
    """Return the trials of the latest `run_trials` for `preset`."""
    return [TrialRecord(*fields) for fields in json.loads(_get_index_file(config, preset).read_bytes())]


def _get_index_file(config: Config, preset: str) -> UPath:
    return RootLayout(config.root).trials_directory / f"{preset}.json"


def _train_and_evaluate(job: TrainingJob, experiment: Experiment) -> pd.DataFrame:
    """Return the accuracy metrics of a newly trained model and of the baselines, with a row for each test target."""
    plugin = PLUGINS[job.model]
    evaluate_models = plugin.evaluate_models
    if experiment.preset == "paper" and plugin.evaluate_paper_protocol:
        evaluate_models = plugin.evaluate_paper_protocol
    with tempfile.TemporaryDirectory() as model_directory:
        trainer.train_model(job, model_directory, None)
        with closing(LoadedModel(model_directory)) as model:
            results = evaluate_models({gate.MODEL: model}, Dataset(job.examples), job.config)
    calibration_columns = [calibration.SCORES_COLUMN, calibration.PURCHASED_COLUMN]
    return results.drop(columns=calibration_columns + result_columns.get_coverage_columns(results), errors="ignore")
