"""Single steps of a compiled spec, run in this process. tests/deploy/test_kubeflow.py runs whole specs."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import yaml

from facetrec import Config, InputError, demo
from facetrec.components.ingest import example_gen
from facetrec.components.ingest.dataset import Dataset
from facetrec.components.push.refresh import refresh_models
from facetrec.pipeline import retention
from facetrec.pipeline.kubeflow import entrypoint
from facetrec.store.io import lock
from facetrec.store.layout import RootLayout
from tests.deploy.kubeflow import DEFAULT_ROOT, Kubeflow, Vertex, compile_spec


def run_in_this_process(command, *_):
    """Run `python -m MODULE ARGUMENTS...` for the entry point."""
    with mock.patch("sys.argv", command[2:]):  # TFX also reads sys.argv
        entrypoint.main(command[3:])


@pytest.fixture
def layout(tmp_path):
    return RootLayout(str(tmp_path / "runs"))


@pytest.fixture
def create_run(tmp_path, layout):
    """A function that creates a run of a spec whose bucket is replaced by a local directory."""
    events = demo.generate_tables(user_count=60, item_count=20, day_count=30, seed=1)["events"]
    events.to_csv(tmp_path / "events.csv", index=False)
    (tmp_path / "erase.csv").write_text("user\n")
    spec_file = tmp_path / "pipeline.yaml"

    def create(backend=Kubeflow, pipeline_root=None, **event_options):
        if not spec_file.exists():
            compile_spec(
                tmp_path, events={"path": "events.csv", "target": "buy"} | event_options, erase="erase.csv", keep=2
            )
        spec_json = json.dumps(yaml.safe_load(spec_file.read_text())).replace("s3://shop/runs", str(layout.root))
        return backend(spec_json, tmp_path / "pods", run_in_this_process, pipeline_root)

    return create


def get_output_location(run, step_id, key):
    return Path(run.outputs[step_id][key]["metadata"]["location"])


def test_steps_accept_kubeflow_payloads_and_write_under_the_config_root(create_run, tmp_path):
    placeholders = "$$ $(HOME) {{workflow.name}} {{$}}"
    run = create_run(pipeline_root=DEFAULT_ROOT, behaviors={"view": placeholders})
    run.run_steps("refresh", "maint-examplegen", "maint-statisticsgen")
    examples_directory = get_output_location(run, "maint-examplegen", "examples")
    assert placeholders.lower() in Dataset(str(examples_directory)).summary.kinds
    statistics_directory = get_output_location(run, "maint-statisticsgen", "statistics")
    assert statistics_directory.is_relative_to(tmp_path / "runs/artifacts")
    assert {path.parent.name for path in statistics_directory.glob("*/*.pb")} == {"Split-train", "Split-test"}


def test_publishing_steps_require_the_root_lock(create_run, layout, monkeypatch):
    monkeypatch.setattr(lock, "STEP_LOCK_TIMEOUT_SECONDS", 0)
    run = create_run()
    run.outputs = defaultdict(lambda: defaultdict(dict))  # each step fails before it reads its inputs
    with lock.lock_root(layout), ThreadPoolExecutor() as executor:
        for step_id in ("refresh", "maint-pusher", "report"):
            with pytest.raises(InputError, match="Another run is using"):
                executor.submit(run.run_step, step_id).result()


@pytest.mark.parametrize(("backend", "pipeline_root"), [(Kubeflow, None), (Kubeflow, DEFAULT_ROOT), (Vertex, None)])
def test_old_runs_are_pruned_unless_in_progress(create_run, layout, monkeypatch, backend, pipeline_root):
    def start_run():
        run = create_run(backend, pipeline_root).run_steps("refresh")
        relative_path = run.artifacts_uri.removeprefix(f"{layout.artifacts_directory}/").replace("://", "/")
        run_directory = layout.artifacts_directory / relative_path
        (run_directory / "rows").mkdir(parents=True)
        return run, run_directory

    slow_run, slow_run_directory = start_run()
    layout.checkpoints_directory.mkdir()
    finished_directories = []
    for _ in range(3):
        run, run_directory = start_run()
        run.run_steps("report")
        finished_directories.append(run_directory)
    assert slow_run_directory.exists() and layout.checkpoints_directory.exists()
    assert [directory.exists() for directory in finished_directories] == [False, True, True]

    monkeypatch.setattr(retention, "ABANDONED_RUN_TIMEOUT", timedelta(0))
    retention.prune_artifacts(layout, Config(keep=2))
    assert not slow_run_directory.exists() and not layout.checkpoints_directory.exists()
    assert [directory.exists() for directory in finished_directories] == [False, True, True]
    with pytest.raises(InputError, match="pruned; start a new run"):
        slow_run.run_steps("maint-examplegen")


def test_erasure_during_a_step_removes_what_the_step_then_writes(create_run, layout, tmp_path, monkeypatch):
    generate_examples = example_gen.generate_examples

    def erase_then_generate_examples(*arguments):
        (tmp_path / "erase.csv").write_text("user\nu0002\n")
        refresh_models(Config.load(tmp_path / "facetrec.yaml").model_copy(update={"root": str(layout.root)}))
        (tmp_path / "erase.csv").write_text("user\n")  # as if the step had read the list before the erasure
        generate_examples(*arguments)
        assert list(layout.root.rglob("*.parquet"))

    run = create_run().run_steps("refresh")
    monkeypatch.setattr(example_gen, "generate_examples", erase_then_generate_examples)
    for step_id in ("maint-examplegen", "report"):
        with pytest.raises(InputError, match="erased after this run began"):
            run.run_steps(step_id)
        assert not list(layout.root.rglob("*.parquet"))
