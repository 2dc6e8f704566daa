"""Which artifacts a machine keeps when several use one root in a bucket."""

import pytest

from facetrec.pipeline import retention
from tests.support.memory_bucket import make_machine_layout


def create_machine(tmp_path, name):
    layout = make_machine_layout(f"memory://{tmp_path.name}/runs", tmp_path / name)
    layout.local_directory.mkdir()
    return layout


def test_artifacts_are_kept_only_for_the_machine_that_ran_last(tmp_path):
    first = create_machine(tmp_path, "first")
    second = create_machine(tmp_path, "second")
    first.metadata_database.touch()
    second.metadata_database.touch()
    artifact_file = first.artifacts_directory / "maint_ExampleGen/examples/1/summary.json"
    was_retained = []
    for machine in (first, first, second, second, first):
        retention.claim_artifacts(machine)
        was_retained.append(artifact_file.exists())
        artifact_file.write_text("{}")
    assert was_retained == [False, True, False, True, False]


@pytest.mark.parametrize("is_finished", [False, True])
def test_checkpoints_are_kept_while_a_kubeflow_run_is_in_progress(tmp_path, is_finished):
    layout = create_machine(tmp_path, "first")
    checkpoint_file = layout.checkpoints_directory / "a.npz"
    checkpoint_file.write_bytes(b"weights")
    retention.KubeflowRun(folder="run", erased="").save(layout, is_finished)
    retention.claim_artifacts(layout)
    assert checkpoint_file.exists() != is_finished
