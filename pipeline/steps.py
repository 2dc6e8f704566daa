"""The custom TFX components. docs/architecture.md says why the stock ones can't replace them.

The parameters are execution properties, which ML Metadata and compiled specs store by name:

- `config` is the JSON of the settings that the step reads.
- `name` is the model's name.
- `stamp` is a cache key: a hash of everything else that determines the step's result. Only TFX's cache reads it.
"""

import json

import apache_beam as beam
from tfx.dsl.component.experimental.annotations import BeamComponentParameter, InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils
from tfx.types import standard_artifacts as artifacts
from tfx.utils import path_utils
from upath import UPath

from facetrec.components.evaluate import evaluator
from facetrec.components.ingest import example_gen
from facetrec.components.ingest.dataset import ALL, TEST, TRAIN, VALIDATION, Dataset
from facetrec.components.push import pusher
from facetrec.components.report import report
from facetrec.components.train import trainer, warm_start
from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.pipeline.preparation import sync_state
from facetrec.reader.beam.options import unwrap_input_errors
from facetrec.serving.saved_model.validation import validate_saved_model
from facetrec.store import fingerprint
from facetrec.store.io import local_copy, lock
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.results import EvaluationResult

_EVALUATION_FILE = "evaluation.json"  # in the blessing: an EvaluationResult
_LIVE_FINGERPRINT_FILE = "live.json"  # in the blessing: the fingerprint of the live model that the gate used
_SERVING_ERRORS_FILE = "faults.json"  # in the infra blessing: a list of messages


@component
def Refresh(config: Parameter[str], stamp: Parameter[str]) -> None:
    """Take in the shop API's events, refresh the live models and apply erasures."""
    sync_state(Config.model_validate_json(config))


@component(use_beam=True)
def ExampleGen(
    examples: OutputArtifact[artifacts.Examples],
    config: Parameter[str],
    name: Parameter[str],
    judged: Parameter[bool],
    stamp: Parameter[str],
    beam_pipeline: BeamComponentParameter[beam.Pipeline] = None,
) -> None:
    """Read the model's files, and write their splits as Parquet. `judged` is ModelPipeline's `is_gated`."""
    with unwrap_input_errors():
        example_gen.generate_examples(beam_pipeline, Config.model_validate_json(config), name, examples.uri, judged)
    examples.split_names = artifact_utils.encode_split_names([TRAIN, VALIDATION, TEST, ALL])
    payload_format = example_gen_pb2.PayloadFormat.Name(example_gen_pb2.FORMAT_PARQUET)
    file_format = example_gen_pb2.FileFormat.Name(example_gen_pb2.FILE_FORMAT_PARQUET)
    examples.set_string_custom_property("payload_format", payload_format)
    examples.set_string_custom_property("file_format", file_format)


@component(use_beam=True)
def Evaluator(
    examples: InputArtifact[artifacts.Examples],
    model: InputArtifact[artifacts.Model],
    anomalies: InputArtifact[artifacts.ExampleAnomalies],
    evaluation: OutputArtifact[artifacts.ModelEvaluation],
    blessing: OutputArtifact[artifacts.ModelBlessing],
    config: Parameter[str],
    name: Parameter[str],
    stamp: Parameter[str],
    beam_pipeline: BeamComponentParameter[beam.Pipeline] = None,
) -> None:
    """Compare the candidate `model` with the baselines and the live model, and bless it if it passes the gate."""
    settings = Config.model_validate_json(config)
    _write_artifact_file(blessing, _LIVE_FINGERPRINT_FILE, _dump_live_fingerprint(RootLayout(settings.root), name))
    with local_copy.open_for_writing(evaluation.uri) as output_directory:
        result = evaluator.evaluate_candidate(
            beam_pipeline,
            settings,
            name,
            Dataset(examples.uri),
            _get_saved_model_path(model),
            anomalies.uri,
            output_directory,
        )
    _write_artifact_file(blessing, _EVALUATION_FILE, result.model_dump_json())
    blessing.set_int_custom_property("blessed", int(result.passed))


@component
def Refit(
    examples: InputArtifact[artifacts.Examples],
    transform_graph: InputArtifact[artifacts.TransformGraph],
    candidate: InputArtifact[artifacts.Model],
    blessing: InputArtifact[artifacts.ModelBlessing],
    model: OutputArtifact[artifacts.Model],
    model_run: OutputArtifact[artifacts.ModelRun],
    config: Parameter[str],
    name: Parameter[str],
    stamp: Parameter[str],
) -> None:
    """Train a blessed candidate on all splits. `model` stays empty if the gate refused the candidate."""
    if not _read_evaluation(blessing).passed:
        return
    trainer.refit_model(
        Config.model_validate_json(config),
        name,
        examples.uri,
        transform_graph.uri,
        _get_saved_model_path(candidate),
        _get_saved_model_path(model),
        model_run.uri,
    )


@component
def ServingCheck(
    model: InputArtifact[artifacts.Model],
    blessing: InputArtifact[artifacts.ModelBlessing],
    infra_blessing: OutputArtifact[artifacts.InfraBlessing],
    stamp: Parameter[str],
) -> None:
    """Load the refitted `model` as TF Serving does, and bless it if its signatures work."""
    if _read_evaluation(blessing).passed:
        errors = validate_saved_model(_get_saved_model_path(model))
    else:
        errors = ["the gate refused the candidate"]
    _write_artifact_file(infra_blessing, _SERVING_ERRORS_FILE, json.dumps(errors))
    infra_blessing.set_int_custom_property("blessed", int(not errors))


@component
def Pusher(
    examples: InputArtifact[artifacts.Examples],
    candidate: InputArtifact[artifacts.Model],
    model: InputArtifact[artifacts.Model],
    blessing: InputArtifact[artifacts.ModelBlessing],
    infra_blessing: InputArtifact[artifacts.InfraBlessing],
    pushed_model: OutputArtifact[artifacts.PushedModel],
    config: Parameter[str],
    name: Parameter[str],
    stamp: Parameter[str],
) -> None:
    """Publish the refitted `model` if it has both blessings, and store the run's result either way."""
    settings = Config.model_validate_json(config)
    layout = RootLayout(settings.root)
    data_summary = Dataset(examples.uri).summary
    evaluation = _read_evaluation(blessing)
    model_fingerprint = Fingerprint(
        data=data_summary.hash, settings=fingerprint.hash_settings(settings, name), code=fingerprint.hash_code()
    )
    # facetrec's own runners hold the lock already; TFX's runner in a user's script doesn't.
    with lock.lock_root(layout, lock.STEP_LOCK_TIMEOUT_SECONDS):
        _check_live_model_unchanged(layout, name, blessing, model_fingerprint)
        refitted_directory = UPath(_get_saved_model_path(model))
        histories = (
            warm_start.load_training_history(UPath(_get_saved_model_path(candidate))),
            warm_start.load_training_history(refitted_directory) if evaluation.passed else None,
        )
        serving_errors = json.loads((UPath(infra_blessing.uri) / _SERVING_ERRORS_FILE).read_bytes())
        result = pusher.push_model(
            settings, name, model_fingerprint, data_summary, evaluation, histories, refitted_directory, serving_errors
        )
        is_pushed = result.status == "pushed"
        pushed_model.set_int_custom_property("pushed", int(is_pushed))
        if is_pushed:
            pushed_model.set_string_custom_property("pushed_destination", str(layout.get_live_version(name)))


@component
def Report(config: Parameter[str], stamp: Parameter[str]) -> None:
    """Write the HTML and JSON report of the models' latest results."""
    report.write_report(Config.model_validate_json(config))


def _check_live_model_unchanged(
    layout: RootLayout, model_name: str, blessing: artifacts.ModelBlessing, model_fingerprint: Fingerprint
) -> None:
    """Raise InputError if a rollback or another run's push has made the gate's verdict out of date.

    That can happen if the runner doesn't hold the root's lock throughout, as on Kubeflow.
    """
    gated_fingerprint = (UPath(blessing.uri) / _LIVE_FINGERPRINT_FILE).read_text()
    has_changed = gated_fingerprint != _dump_live_fingerprint(layout, model_name)
    if has_changed and not versions.get_skip_status(layout, model_name, model_fingerprint):
        raise InputError(
            f"The live {model_name} model changed after the gate evaluated the candidate; start a new run."
        )


def _dump_live_fingerprint(layout: RootLayout, model_name: str) -> str:
    """Return the live model's fingerprint as JSON. Unlike its version number, a refresh doesn't change it."""
    live_version = layout.get_live_version(model_name)
    return Manifest.load(live_version).fingerprint.model_dump_json() if live_version else "null"


def _get_saved_model_path(model: artifacts.Model) -> str:
    return path_utils.serving_model_dir(model.uri)


def _read_evaluation(blessing: artifacts.ModelBlessing) -> EvaluationResult:
    return EvaluationResult.read(UPath(blessing.uri) / _EVALUATION_FILE)


def _write_artifact_file(
    artifact: artifacts.ModelBlessing | artifacts.InfraBlessing, file_name: str, text: str
) -> None:
    directory = UPath(artifact.uri)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / file_name).write_text(text, encoding="utf-8")
