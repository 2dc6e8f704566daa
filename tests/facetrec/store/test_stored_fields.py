"""The field names of the stored files, and the errors for a file that lacks one."""

import json
import re

import numpy as np
import pyarrow as pa
import pytest

from facetrec import InputError
from facetrec.pipeline.retention import KubeflowRun
from facetrec.store import results
from facetrec.store.io import jsonl
from facetrec.store.io.lock import LeaseRecord
from facetrec.store.io.parquet import write_table
from facetrec.store.io.stored_model import StoredModel
from facetrec.store.last_run import LastRun
from facetrec.store.layout import RootLayout
from facetrec.store.registry.erasure_state import ErasureState
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.registry.metadata import ModelMetadata, read_trained_items
from facetrec.store.registry.pinned_versions import PinnedVersions
from facetrec.store.state import catalogue_history
from facetrec.store.state.erasure_record import ErasureRecord
from facetrec.store.state.event_log import EventLog
from facetrec.store.version_files import MANIFEST_FILE, METADATA_FILE, WEIGHTS_FILE
from tests.support.memory_bucket import publish_stub

# Existing roots contain these names. A new field also needs an entry in its class's OPTIONAL_FIELDS.
STORED_FIELDS = {
    Fingerprint: "data settings code",
    Manifest: "format model created fingerprint trained_until data metrics restores rejected training facts",
    ModelMetadata: "format rows complete behaviors least_liked",
    ErasureState: "format users highest",
    ErasureRecord: "format key revision ids owners unmatched restore_count earlier_list",
    LastRun: "format finished statuses",
    PinnedVersions: "format numbers",
    LeaseRecord: "format host machine until nonce",
    KubeflowRun: "format folder erased seen finished",
    results.SplitPlan: "method since until validation_from test_from fresh note",
    results.SplitSize: "rows targets users",
    results.WindowStatistics: "kinds habits users",
    results.DataSummary: (
        "hash plan rows users items first last kinds set_aside splits complete renames whole old windows"
        " time_zone_overlaps"
    ),
    results.EpochRecord: "steps loss validation_loss learning_rate seconds",
    results.TrainingHistory: "device warm epochs best_epoch ranker plan recipe kept",
    results.MetricValue: "question metric system slice value low high users",
    results.CalibrationBin: "question items expected bought",
    results.EvaluationResult: "passed reason notes titles figures examples calibration live_version",
    results.RunResult: "format model status reason version finished fingerprint data training refit evaluation",
}


@pytest.fixture
def layout(tmp_path):
    layout = RootLayout(str(tmp_path))
    publish_stub(layout, "a")
    return layout


@pytest.fixture
def version(layout):
    return layout.get_live_version("maint")


def remove_fields(file, *field_names, **updates):
    document = json.loads(file.read_text()) | updates
    file.write_text(json.dumps({name: value for name, value in document.items() if name not in field_names}))


def assert_raises_missing_field(location, field_name):
    return pytest.raises(InputError, match=re.escape(f"{location} lacks the required field `{field_name}`"))


def test_stored_field_names_are_unchanged():
    field_names = {
        document_class: " ".join(field.alias or name for name, field in document_class.model_fields.items())
        for document_class in StoredModel.__subclasses__()
    }
    assert field_names == STORED_FIELDS


@pytest.mark.parametrize("field_name", STORED_FIELDS[Manifest].split())
def test_every_manifest_field_is_required_in_format_2(version, field_name):
    remove_fields(version / MANIFEST_FILE, field_name)
    with assert_raises_missing_field(version / MANIFEST_FILE, field_name):
        Manifest.load(version)


def test_format_1_manifest_may_omit_later_fields(version):
    remove_fields(version / MANIFEST_FILE, "training", "facts", format=1)
    assert Manifest.load(version).training == 1


@pytest.mark.parametrize("field_name", STORED_FIELDS[ModelMetadata].split())
def test_every_metadata_field_is_required(version, field_name):
    (version / METADATA_FILE).write_text(ModelMetadata(rows=3).model_dump_json(exclude={field_name}))
    with assert_raises_missing_field(version / METADATA_FILE, field_name):
        ModelMetadata.load(version)


def test_missing_nested_field_is_named_by_its_path(tmp_path):
    metric_value = results.MetricValue(question="next", metric="hr", system="model", value=0.5, users=1)
    evaluation = results.EvaluationResult(
        passed=True, reason="", notes=[], titles={}, figures=[metric_value], examples=[]
    )
    file = tmp_path / "evaluation.json"
    file.write_text(evaluation.model_dump_json(exclude={"calibration"}))
    assert results.EvaluationResult.read(file) == evaluation
    file.write_text(evaluation.model_dump_json(exclude={"figures": {0: {"slice"}}}))
    with assert_raises_missing_field(file, "figures.0.slice"):
        results.EvaluationResult.read(file)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is not a valid JSON object"), ('{"format": 9, "users": "", "highest": {}}', "invalid field `format`")],
)
def test_invalid_document_is_named(layout, content, message):
    layout.erasure_state_file.write_text(content)
    with pytest.raises(InputError, match=f"erasure.json.*{message}"):
        ErasureState.load(layout)


def test_missing_weights_metadata_field_is_named(version):
    np.savez(version / WEIGHTS_FILE, about=np.frombuffer(b'{"ids": []}', np.uint8))
    with assert_raises_missing_field(version / WEIGHTS_FILE, "about.tables"):
        read_trained_items(version)


def test_missing_parquet_column_is_named(layout):
    write_table(layout.catalogue_history_file, pa.table({"item": ["a"]}))
    with assert_raises_missing_field(layout.catalogue_history_file, "available"):
        catalogue_history.read_known_items(layout)


def test_missing_json_lines_field_is_named_with_its_line(layout):
    event_log = EventLog(layout)
    jsonl.write_records(event_log.logins_file, [{"session": "s", "user": "u"}, {"session": "t"}])
    with assert_raises_missing_field(f"Line 2 of {event_log.logins_file}", "user"):
        event_log.read_logins()
