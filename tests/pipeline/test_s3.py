"""The steps' executors for a root on S3. tests/deploy runs them against a real server."""

from tfx.types import standard_artifacts
from tfx.utils import import_utils, io_utils
from upath import UPath

from facetrec import Config
from facetrec.pipeline import s3
from facetrec.pipeline.definition import assemble_pipeline, create_components
from facetrec.store.io import local_copy


def test_only_example_gen_runs_on_the_cluster_and_every_executor_is_importable():
    runner_option = "--runner=PortableRunner"
    config = Config(
        root="s3://bucket/runs",
        events={"path": "s3://bucket/events.csv", "target": "buy"},
        beam=[runner_option, "--environment_type=EXTERNAL"],
    )
    pipeline = assemble_pipeline(config, create_components(config, is_local=False), is_local=False)
    specs = {component.id: component.executor_spec for component in pipeline.components}
    cluster_steps = [
        step_id for step_id, spec in specs.items() if runner_option in getattr(spec, "beam_pipeline_args", [])
    ]
    assert cluster_steps == ["maint_ExampleGen"]
    assert all(import_utils.import_class_by_path(spec.class_path) is spec.executor_class for spec in specs.values())
    assert specs["maint_RefitTransform"].executor_class is s3.TransformExecutor


def test_stock_executor_reads_and_writes_through_local_copies(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(local_copy, "is_on_s3", lambda path: path.protocol == "memory")
    input_directory = UPath(f"memory://{tmp_path}/input")
    output_directory = UPath(f"memory://{tmp_path}/output")
    local_copy.upload_directory(UPath(shop.get_artifact("maint_StatisticsGen/statistics")), input_directory)
    statistics = standard_artifacts.ExampleStatistics()
    statistics.uri = str(input_directory)
    statistics.split_names = '["train"]'
    schema = standard_artifacts.Schema()
    schema.uri = str(output_directory)

    exec_properties = {"infer_feature_shape": 0, "exclude_splits": "[]"}
    s3.SchemaGenExecutor().Do({"statistics": [statistics]}, {"schema": [schema]}, exec_properties)

    assert (statistics.uri, schema.uri) == (str(input_directory), str(output_directory))
    expected_schema = io_utils.read_string_file(f"{shop.get_artifact('maint_SchemaGen/schema')}/schema.pbtxt")
    assert (output_directory / "schema.pbtxt").read_text() == expected_schema
