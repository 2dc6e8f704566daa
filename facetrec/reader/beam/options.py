"""Default options for each Beam runner, and recovering an InputError that a worker raised."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from apache_beam.options.pipeline_options import (
    DirectOptions,
    FlinkRunnerOptions,
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    SparkRunnerOptions,
    StandardOptions,
    WorkerOptions,
)

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.schema.units import SECONDS_PER_DAY

# Set explicitly, because the default runner of newer Beam releases downloads a binary.
_LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
_PORTABLE_RUNNERS = ("flink", "spark", "portable")
_JOB_SERVER_TIMEOUT_SECONDS = 7 * SECONDS_PER_DAY

# In a traceback, the message follows the class name. Beam appends the step's name, and a Java runner its own stack.
_TRACEBACK_PREFIX = f"{InputError.__module__}.{InputError.__name__}: "
_TRACEBACK_SUFFIX_PATTERN = r" \[while running |\n\s+at \S+\("


def build_beam_options(config: Config) -> list[str]:
    """Return the default options for the configured runner, followed by `config.beam`, which overrides them.

    Raises InputError if the runner is not supported, or if its workers would not have facetrec installed.
    """
    options = PipelineOptions(list(config.beam))
    _check_runner(options)
    defaults = [] if _get_runner_name(options) else [f"--runner={_LOCAL_RUNNER}"]
    defaults += _build_image_options(options)
    if (
        options.view_as(FlinkRunnerOptions).flink_submit_uber_jar
        or options.view_as(SparkRunnerOptions).spark_submit_uber_jar
    ):
        # Beam 2.59 applies its default of one minute to the whole job.
        defaults.append(f"--job_server_timeout={_JOB_SERVER_TIMEOUT_SECONDS}")
    return defaults + config.beam


def has_one_worker(options: PipelineOptions) -> bool:
    """Return whether the pipeline runs locally with a single worker."""
    is_local = _get_runner_name(options) in ("", "direct", "fnapi")
    return is_local and options.view_as(DirectOptions).direct_num_workers == 1


@contextmanager
def unwrap_input_errors() -> Iterator[None]:
    """Re-raise an InputError of a Beam worker with its original message, however the runner wrapped it.

    From a worker in this process, the error keeps its `config_keys`. Other workers only report a traceback as text.
    """
    try:
        yield
    except InputError as error:
        # Beam raises a copy with the step's name appended while it handles the original, and without `from`.
        original_error = error.__context__
        if isinstance(original_error, InputError) and not error.__suppress_context__:
            raise InputError(str(original_error), config_keys=original_error.config_keys) from error
        raise
    except Exception as error:
        _, prefix, remainder = str(error).rpartition(_TRACEBACK_PREFIX)
        if not prefix:
            raise
        raise InputError(re.split(_TRACEBACK_SUFFIX_PATTERN, remainder)[0].strip()) from error


def _check_runner(options: PipelineOptions) -> None:
    """Refuse the DaskRunner, which runs only the last sink, mixes tagged outputs and drops `finish_bundle` output."""
    if _get_runner_name(options) == "dask":
        raise InputError(
            f"`beam` has --runner={options.view_as(StandardOptions).runner}, which reports success with wrong results; "
            "use Dataflow, Flink, Spark or --direct_num_workers.",
            config_keys=["beam"],
        )


def _build_image_options(options: PipelineOptions) -> list[str]:
    """Return the options that make the workers run the user's container image."""
    runner_name = _get_runner_name(options)
    worker_options = options.view_as(WorkerOptions)
    sdk_image = worker_options.sdk_container_image or worker_options.worker_harness_container_image

    portable_options = options.view_as(PortableOptions)
    uses_docker = runner_name in _PORTABLE_RUNNERS and _get_environment_type(options) == "DOCKER"
    docker_image = None
    if uses_docker:
        docker_image = (
            portable_options.lookup_environment_option("docker_container_image") or portable_options.environment_config
        )
    lacks_docker_image = uses_docker and not docker_image

    if sdk_image:
        # The portable runners ignore --sdk_container_image.
        return [f"--environment_config={sdk_image}"] if lacks_docker_image else []
    if _has_package_options(options):
        return []
    if runner_name == "dataflow" or lacks_docker_image:
        raise InputError(
            f"The workers of {options.view_as(StandardOptions).runner} need facetrec; build the Dockerfile's "
            "`worker` target, and add --sdk_container_image=IMAGE to the config's `beam` options.",
            config_keys=["beam"],
        )
    # Without an image, TFX would build a package of itself in every step.
    return [f"--sdk_container_image={docker_image or 'unused'}"]


def _get_runner_name(options: PipelineOptions) -> str:
    """Return a name such as "flink", or "". Beam accepts a class path or name in any case, with or without "Runner"."""
    class_name = (options.view_as(StandardOptions).runner or "").rpartition(".")[2]
    return class_name.lower().removesuffix("runner")


def _get_environment_type(options: PipelineOptions) -> str:
    """Return where a portable runner runs Python. Without a cluster, Flink and Spark use the caller's process."""
    is_embedded_by_runner = {
        "flink": options.view_as(FlinkRunnerOptions).flink_master in ("[auto]", "[local]"),
        "spark": bool(re.fullmatch(r"local(\[.+\])?", options.view_as(SparkRunnerOptions).spark_master_url)),
    }
    default_type = "LOOPBACK" if is_embedded_by_runner.get(_get_runner_name(options)) else "DOCKER"
    return options.view_as(PortableOptions).environment_type or default_type


def _has_package_options(options: PipelineOptions) -> bool:
    """Return whether the user has Beam install packages on the workers."""
    setup_options = options.view_as(SetupOptions)
    return bool(setup_options.extra_packages or setup_options.setup_file or setup_options.requirements_file)
