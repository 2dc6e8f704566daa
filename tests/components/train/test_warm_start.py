from datetime import UTC, datetime

import pytest

from facetrec import Config, Recommender
from facetrec.components.train.job import TrainingJob
from facetrec.components.train.trainer import train_model
from facetrec.components.train.warm_start import find_reusable_candidate
from facetrec.store.layout import RootLayout
from facetrec.store.registry import versions
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.results import DataSummary, RunResult, SplitPlan, TrainingHistory
from facetrec.store.version_files import GRAPH_FILE, TRAINING_HISTORY_FILE

TRAINING_HASH = "same"
OLD_PLAN = SplitPlan(method="time", validation_from=80, test_from=90, until=100)
NEW_PLAN = SplitPlan(method="time", validation_from=82, test_from=92, until=102)


def publish_empty_version(layout, data_hash):
    """Publish a version of MAINT without a model, and return its fingerprint."""
    fingerprint = Fingerprint(data=data_hash, settings="", code="")
    manifest = Manifest(
        model="maint", fingerprint=fingerprint, created=datetime.now(UTC), trained_until=100, data={}, metrics={}
    )
    with versions.publish_version(layout, manifest) as staging_directory:
        staging_directory.mkdir(exist_ok=True)
        (staging_directory / GRAPH_FILE).touch()
    return fingerprint


@pytest.fixture
def layout(tmp_path):
    """A root whose live model comes from the second of three candidates."""
    layout = RootLayout(str(tmp_path))
    histories = {}
    for execution_id in "123":
        # The device name only serves to make the histories distinct.
        history = TrainingHistory(device=execution_id, warm=False, epochs=[], plan=OLD_PLAN, recipe=TRAINING_HASH)
        directory = layout.artifacts_directory / f"maint_Trainer/model/{execution_id}/Format-Serving"
        history_file = directory / TRAINING_HISTORY_FILE
        history_file.parent.mkdir(parents=True)
        history_file.write_text(history.model_dump_json())
        histories[execution_id] = history

    counts = dict.fromkeys(("rows", "users", "items", "first", "last"), 0)
    result = RunResult(
        model="maint",
        data=DataSummary(hash="", plan=OLD_PLAN, kinds={}, set_aside={}, splits={}, **counts),
        training=histories["2"],
        status="pushed",
        reason="",
        version=1,
        fingerprint=publish_empty_version(layout, "a"),
    )
    layout.get_result_file("maint").parent.mkdir()
    layout.get_result_file("maint").write_text(result.model_dump_json())
    return layout


def find_reused_execution_id(layout, training_hash=TRAINING_HASH, **plan_overrides):
    directory = find_reusable_candidate(layout, "maint", training_hash, NEW_PLAN.model_copy(update=plan_overrides))
    return directory.parent.name if directory else None


def test_live_models_candidate_is_reused_after_small_log_growth(layout):
    assert find_reused_execution_id(layout) == "2"
    assert find_reused_execution_id(layout, validation_from=85) == "2"


@pytest.mark.parametrize(
    "overrides",
    [
        {"validation_from": 79},  # the network was trained on rows that are now in the validation split
        {"test_from": 89},  # the ranker was trained on rows that are now in the test split
        {"validation_from": 86},
        {"until": 100},
        {"since": 10},
        {"method": "leave-one-out"},
        {"training_hash": "other"},
    ],
)
def test_candidate_is_not_reused_if_leaking_or_stale(layout, overrides):
    assert find_reused_execution_id(layout, **overrides) is None


def test_candidate_is_not_reused_once_another_version_is_live(layout):
    publish_empty_version(layout, "b")
    assert find_reused_execution_id(layout) is None


def test_reused_mamf_candidate_gives_equal_recommendations_on_equal_data(shop, tmp_path):
    job = TrainingJob(
        config=Config.load(shop.config_file).model_copy(update={"root": str(tmp_path)}),
        model="mamf",
        examples=shop.get_artifact("mamf_ExampleGen/examples"),
        transform=shop.get_artifact("mamf_Transform/transform_graph"),
        start=str(shop.get_candidate("mamf")),
        skip_training=True,
    )
    train_model(job, str(tmp_path / "model"), None)
    with Recommender(tmp_path / "model") as reused, Recommender(job.start) as original:
        for user in ("u0001", "u0002", "unknown"):
            assert dict(reused.recommend(user)) == pytest.approx(dict(original.recommend(user)), abs=1e-3)
