import traceback

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions, WorkerOptions
from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException
from apache_beam.runners.runner import create_runner

from facetrec import Config, InputError
from facetrec.reader.beam.options import build_beam_options, unwrap_input_errors
from facetrec.schema.units import SECONDS_PER_DAY

FLINK = ["--runner=FlinkRunner", "--flink_master=flink:8081"]
SPARK = ["--runner", "spark", "--spark_master_url=spark://spark:7077"]
PORTABLE = ["--runner=apache_beam.runners.portability.portable_runner.PortableRunner", "--job_endpoint=jobs:8099"]


def build_pipeline_options(*flags):
    skip_pip_freeze = "--experiments=disable_logging_submission_environment"
    return PipelineOptions([*build_beam_options(Config(beam=list(flags))), skip_pip_freeze])


def build_environment(*flags):
    """Return the worker environment that Beam derives from the options."""
    options = build_pipeline_options(*flags)
    return create_runner(options.get_all_options()["runner"]).default_environment(options)


@pytest.mark.parametrize("runner_flags", [FLINK, SPARK, PORTABLE, ["--runner=DataflowRunner"]])
def test_remote_runner_requires_a_worker_image_or_packages(runner_flags):
    with pytest.raises(InputError, match="`worker` target, and add --sdk_container_image=IMAGE"):
        build_pipeline_options(*runner_flags)
    options = build_pipeline_options(*runner_flags, "--extra_package=facetrec.whl")
    assert not options.view_as(WorkerOptions).sdk_container_image


@pytest.mark.parametrize("runner_flags", [FLINK, SPARK, PORTABLE])
@pytest.mark.parametrize(
    "image_flags",
    [
        ["--sdk_container_image=worker:1"],
        ["--environment_config=worker:1"],
        ["--sdk_container_image=other:1", "--environment_options=docker_container_image=worker:1"],
    ],
)
def test_portable_runners_use_the_worker_image(runner_flags, image_flags):
    assert build_environment(*runner_flags, *image_flags).container_image == "worker:1"


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--runner=DirectRunner"],
        ["--runner=FlinkRunner"],
        ["--runner=SparkRunner", "--sdk_container_image=worker:1"],
        [*FLINK, "--environment_type=PROCESS", "--environment_options=process_command=boot"],
    ],
)
def test_runner_without_containers_gets_an_image_option_that_disables_tfx_packaging(flags):
    options = build_pipeline_options(*flags)
    assert options.view_as(WorkerOptions).sdk_container_image
    assert not options.view_as(PortableOptions).environment_config


@pytest.mark.parametrize("runner_flags", [[*FLINK, "--flink_submit_uber_jar"], [*SPARK, "--spark_submit_uber_jar"]])
def test_uber_jar_submission_has_a_long_default_timeout(runner_flags):
    flags = [*runner_flags, "--sdk_container_image=worker:1"]
    assert build_pipeline_options(*flags).view_as(PortableOptions).job_server_timeout > SECONDS_PER_DAY
    assert build_pipeline_options(*flags, "--job_server_timeout=5").view_as(PortableOptions).job_server_timeout == 5


@pytest.mark.parametrize("runner", ["DaskRunner", "dask", "apache_beam.runners.dask.dask_runner.DaskRunner"])
def test_dask_runner_is_refused(runner):
    with pytest.raises(InputError, match=f"--runner={runner}, which reports success with wrong results") as raised:
        build_pipeline_options("--runner", runner, "--sdk_container_image=worker:1")
    assert raised.value.config_keys == ("beam",)


def raise_input_error(element):
    raise InputError("Set `scale`.", config_keys=["scale"])


@pytest.mark.parametrize("worker_count", [1, 2])
def test_local_worker_error_keeps_its_message_and_config_keys(worker_count):
    options = build_pipeline_options(f"--direct_num_workers={worker_count}")
    with pytest.raises(InputError) as raised, unwrap_input_errors(), beam.Pipeline(options=options) as pipeline:
        _ = pipeline | beam.Create([1]) | beam.Map(raise_input_error)
    assert str(raised.value) == "Set `scale`."
    assert raised.value.config_keys == ("scale",)


@pytest.mark.parametrize("step_suffix", ["", " [while running 'Read/FlatMap(_read_whole_file)']"])
@pytest.mark.parametrize(
    "wrap_traceback",
    [
        lambda text: RuntimeError(f"Pipeline job-1 failed in state FAILED: {text}\n\tat org.Job.run(Job.java:7)"),
        lambda text: DataflowRuntimeException(f"Dataflow pipeline failed. State: FAILED, Error:\n{text}", None),
    ],
)
def test_remote_worker_error_is_recovered_from_its_traceback(wrap_traceback, step_suffix):
    message = "2 of 3 rows can't be used. For example:\n  at.csv, row 2: no user: 'InputError: x'"
    with pytest.raises(InputError) as raised, unwrap_input_errors():
        raise wrap_traceback("".join(traceback.format_exception(InputError(message + step_suffix))))
    assert str(raised.value) == message

    other_error = wrap_traceback("".join(traceback.format_exception(KeyError(f"user{step_suffix}"))))
    with pytest.raises(type(other_error)), unwrap_input_errors():
        raise other_error
