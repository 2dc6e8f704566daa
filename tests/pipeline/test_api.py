"""`create_pipeline` with custom components. The example in docs/library.md runs such a pipeline."""

import subprocess
import sys

import pytest
from tfx import v1 as tfx
from tfx.dsl.compiler.compiler import Compiler

from facetrec import Config, InputError
from facetrec.pipeline import create_pipeline
from facetrec.reader.beam.options import build_beam_options
from facetrec.store.io import jsonl
from facetrec.store.layout import RootLayout
from facetrec.store.state import event_log


@tfx.dsl.components.component
def InspectModel(model: tfx.dsl.components.InputArtifact[tfx.types.standard_artifacts.Model]) -> None:
    pass


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "events.csv").write_text("user,item,behavior,timestamp\n")
    (tmp_path / "facetrec.yaml").write_text("events: {path: events.csv, target: buy}\n")
    return tmp_path / "facetrec.yaml"


def test_path_and_relative_config_give_the_same_pipeline(config_file, monkeypatch):
    monkeypatch.chdir(config_file.parent)
    for config in (config_file, Config(events={"path": "events.csv", "target": "buy"})):
        pipeline = create_pipeline(config)
        assert isinstance(pipeline, tfx.dsl.Pipeline)
        assert pipeline.pipeline_info.pipeline_root == str(config_file.parent / "runs/artifacts")
        assert [pipeline.components[0].id, pipeline.components[-1].id] == ["maint_ExampleGen", "Report"]


@pytest.mark.filterwarnings("error:Component .* is not found from the registry")
def test_added_component_keeps_its_dependencies_and_condition(config_file):
    pipeline = create_pipeline(config_file)
    blessing = pipeline.get_component("maint_Evaluator").outputs["blessing"]
    with tfx.dsl.Cond(blessing.future()[0].custom_property("blessed") == 1):
        pipeline.add_components(InspectModel(model=pipeline.get_component("maint_Refit").outputs["model"]))
    nodes = {node.pipeline_node.node_info.id: node.pipeline_node for node in Compiler().compile(pipeline).nodes}
    assert set(nodes["InspectModel"].upstream_nodes) == {"maint_Evaluator", "maint_Refit"}
    assert len(nodes["InspectModel"].inputs.conditionals) == 1
    assert not nodes["maint_Pusher"].inputs.conditionals


def test_each_beam_component_gets_the_beam_options_once(config_file):
    pipeline = create_pipeline(config_file)
    examples = pipeline.get_component("maint_ExampleGen").outputs["examples"]
    pipeline.add_components(tfx.components.StatisticsGen(examples=examples))
    for component_id in ("StatisticsGen", "maint_StatisticsGen", "maint_ExampleGen"):
        beam_options = pipeline.get_component(component_id).executor_spec.beam_pipeline_args
        assert beam_options == build_beam_options(pipeline.config)


def test_unknown_component_id_lists_the_valid_ones(config_file):
    with pytest.raises(InputError, match=r"maint_Trainer.*received 'Trainer'"):
        create_pipeline(config_file).get_component("Trainer")


def test_api_events_are_rotated_before_the_pipeline_is_created(config_file):
    layout = RootLayout(Config.load(config_file).root)
    jsonl.write_records(event_log.EventLog(layout).active_file, [{"key": "a", "received": 1}])
    create_pipeline(config_file)
    assert len(event_log.list_segments(layout)) == 1


def test_importing_the_package_does_not_load_tensorflow():
    program = "import sys, facetrec.pipeline.run; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
