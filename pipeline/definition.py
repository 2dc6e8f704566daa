"""The pipeline's graph of components, which every runner shares."""

import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from tensorflow_data_validation import StatsOptions
from tfx.components import ExampleValidator, SchemaGen, StatisticsGen, Trainer, Transform
from tfx.dsl.components.base.base_node import BaseNode
from tfx.orchestration import metadata
from tfx.orchestration.pipeline import Pipeline, add_beam_pipeline_args_to_component
from tfx.proto import trainer_pb2, transform_pb2
from tfx.types import Channel

from facetrec.buckets import is_on_s3
from facetrec.components.ingest.dataset import ALL, TEST, TRAIN, VALIDATION
from facetrec.components.registry import PLUGINS
from facetrec.config.config import MODEL_SECTIONS, ComputeSettings, Config
from facetrec.pipeline import s3, steps
from facetrec.reader.beam.options import build_beam_options
from facetrec.store import fingerprint
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Manifest

_RUN_FN = "facetrec.components.train.trainer.run_fn"


def create_components(config: Config, models: Sequence[str] | None = None, is_local: bool = True) -> list[BaseNode]:
    """Return the components of each of `models`, with ids such as `maint_Trainer`, and one Report.

    `models` defaults to all of the config's. A pipeline that is not local is compiled once and run repeatedly, so it
    starts with a Refresh. A local runner refreshes before it creates the pipeline, since nothing may be left to do.
    """
    config_json = config.model_dump_json()
    initial_components = [] if is_local else [steps.Refresh(config=config_json, stamp=_make_unique_key())]
    components = list(initial_components)
    report = steps.Report(config=config_json, stamp=_make_unique_key())
    for model in models or config.models:
        model_pipeline = ModelPipeline(config, model, is_local)
        model_pipeline.add_training_and_push()
        model_pipeline.components[0].add_upstream_nodes(initial_components)
        report.add_upstream_node(model_pipeline.components[-1])
        components += model_pipeline.components
    return [*components, report]


def assemble_pipeline(config: Config, components: list[BaseNode], is_local: bool = True) -> Pipeline:
    """Return a TFX pipeline of `components` on the config's root."""
    configure_executors(components, config)
    return Pipeline(components=components, **get_pipeline_arguments(config, is_local))


def get_pipeline_arguments(config: Config, is_local: bool = True) -> dict[str, Any]:
    """Return the arguments of TFX's `Pipeline`, apart from the components.

    Caching is off unless the pipeline is local, because a compiled spec's cache keys can't hash later input files.
    """
    layout = RootLayout(config.root)
    connection_config = metadata.sqlite_metadata_connection_config(str(layout.metadata_database)) if is_local else None
    return {
        "pipeline_name": config.name,
        "pipeline_root": str(layout.artifacts_directory),
        "enable_cache": is_local,
        "metadata_connection_config": connection_config,
    }


def configure_executors(components: Iterable[BaseNode], config: Config) -> None:
    """Give each Beam component the config's Beam options, and adapt the stock components to a root on S3."""
    beam_options = build_beam_options(config)
    if not is_on_s3(RootLayout(config.root).root):
        for component in components:
            add_beam_pipeline_args_to_component(component, beam_options)
        return
    direct_options = build_beam_options(_remove_cluster_options(config))
    for component in components:
        s3.replace_executor(component)
        # A cluster's workers can't read a local copy, and ExampleGen is the only step that needs none.
        runs_on_cluster = isinstance(component, steps.ExampleGen)
        add_beam_pipeline_args_to_component(component, beam_options if runs_on_cluster else direct_options)


class ModelPipeline:
    """Builds one model's components. The constructor adds those from ExampleGen to Transform.

    `is_gated` says whether the candidate will be compared with the live model. If so, the held-out splits avoid the
    live model's training data. If not `is_local`, no file is read, since the pipeline runs later and elsewhere.
    """

    def __init__(self, config: Config, model: str, is_local: bool = True, is_gated: bool = True) -> None:
        self.config = config
        self.model = model
        self.components: list[BaseNode] = []
        self._code_hash = fingerprint.hash_code()
        live_version = RootLayout(config.root).get_live_version(model) if is_local and is_gated else None
        self._live_fingerprint = Manifest.load(live_version).fingerprint if live_version else None

        self.examples = self.add_component("ExampleGen", self._create_example_gen(is_local, is_gated))["examples"]
        # Without sketches, each distinct id and text goes through Beam as a separate element.
        stats_options = StatsOptions(experimental_use_sketch_based_topk_uniques=True)
        statistics_gen = StatisticsGen(
            examples=self.examples, stats_options=stats_options, exclude_splits=[VALIDATION, ALL]
        )
        self.statistics = self.add_component("StatisticsGen", statistics_gen)["statistics"]
        schema_gen = SchemaGen(statistics=self.statistics, infer_feature_shape=False, exclude_splits=[TEST])
        self.schema = self.add_component("SchemaGen", schema_gen)["schema"]
        self.transform_graph = self.add_component("Transform", self.create_transform(TRAIN))["transform_graph"]

    def add_component(self, step_name: str, component: BaseNode) -> dict[str, Channel]:
        """Append `component` with the id `MODEL_STEP_NAME`, and return its outputs."""
        self.components.append(component.with_id(f"{self.model}_{step_name}"))
        return component.outputs

    def add_training_and_push(self) -> None:
        """Add the components from ExampleValidator to Pusher."""
        # The warm start and the gate depend on the live model.
        cache_key = fingerprint.compute_digest(self._code_hash, self._live_fingerprint)
        validator = ExampleValidator(statistics=self.statistics, schema=self.schema)
        anomalies = self.add_component("ExampleValidator", validator)["anomalies"]
        custom_config = self.get_training_config() | {"stamp": cache_key}
        trainer = Trainer(run_fn=_RUN_FN, custom_config=custom_config, **self.get_training_inputs())
        candidate = self.add_component("Trainer", trainer)["model"]
        evaluator = steps.Evaluator(
            examples=self.examples,
            model=candidate,
            anomalies=anomalies,
            config=self.dump_settings(self.model, "stop_on_drift"),
            name=self.model,
            stamp=cache_key,
        )
        blessing = self.add_component("Evaluator", evaluator)["blessing"]
        refitted_model = self._add_refit(candidate, evaluator)
        serving_check = steps.ServingCheck(model=refitted_model, blessing=blessing, stamp=self._code_hash)
        infra_blessing = self.add_component("ServingCheck", serving_check)["infra_blessing"]
        pusher = steps.Pusher(
            examples=self.examples,
            candidate=candidate,
            model=refitted_model,
            blessing=blessing,
            infra_blessing=infra_blessing,
            config=self.config.model_dump_json(),
            name=self.model,
            stamp=_make_unique_key(),
        )
        self.add_component("Pusher", pusher)

    def dump_settings(self, *keys: str, **nested_keys: set[str]) -> str:
        """Return the config as JSON, with only the root, the model's source, `keys` and `nested_keys` of sections.

        A step gets only the settings that it reads, so that a change to any other leaves its cache entry valid.
        """
        included_keys: dict[str, Any] = dict.fromkeys(("root", MODEL_SECTIONS[self.model], *keys), True)
        return self.config.model_dump_json(include=included_keys | nested_keys)

    def create_transform(self, split: str) -> Transform:
        """Return a Transform that computes its vocabularies from `split`."""
        plugin = PLUGINS[self.model]
        model_settings = getattr(self.config, self.model)
        return Transform(
            examples=self.examples,
            schema=self.schema,
            preprocessing_fn=plugin.preprocessing_fn,
            custom_config=model_settings.model_dump(mode="json", include=plugin.transform_settings),
            splits_config=transform_pb2.SplitsConfig(analyze=[split]),
            materialize=False,  # training applies the graph as it reads, which is faster than writing a copy
            disable_analyzer_cache=True,
            disable_statistics=True,
        )

    def get_training_config(self) -> dict[str, Any]:
        """Return the `custom_config` of a Trainer or Tuner."""
        config_json = self.dump_settings(self.model, "seed", "warm_start", *ComputeSettings.model_fields)
        return {"config": config_json, "model": self.model}

    def get_training_inputs(self) -> dict[str, Any]:
        """Return the input channels and split arguments of a Trainer or Tuner."""
        return {
            "examples": self.examples,
            "transform_graph": self.transform_graph,
            "train_args": trainer_pb2.TrainArgs(splits=[TRAIN]),
            "eval_args": trainer_pb2.EvalArgs(splits=[VALIDATION]),
        }

    def _create_example_gen(self, is_local: bool, is_gated: bool) -> BaseNode:
        input_hash = self._hash_inputs() if is_local else None
        live_data_hash = self._live_fingerprint.data if self._live_fingerprint else None
        return steps.ExampleGen(
            config=self.dump_settings("items", "erase", "window_days", "partitions", "seed", **{self.model: {"split"}}),
            name=self.model,
            judged=is_gated,
            stamp=fingerprint.compute_digest(self._code_hash, input_hash, live_data_hash),
        )

    def _add_refit(self, candidate: Channel, evaluator: BaseNode) -> Channel:
        """Add the Transform and the training on all splits, and return the channel of the refitted model."""
        transform = self.create_transform(ALL)
        transform.add_upstream_node(evaluator)
        refit = steps.Refit(
            examples=self.examples,
            transform_graph=self.add_component("RefitTransform", transform)["transform_graph"],
            candidate=candidate,
            blessing=evaluator.outputs["blessing"],
            config=self.get_training_config()["config"],
            name=self.model,
            stamp=self._code_hash,
        )
        return self.add_component("Refit", refit)["model"]

    def _hash_inputs(self) -> str:
        """Hash the input files' contents and modification times. The times reveal a file that changed during a read."""
        file_groups = fingerprint.list_input_files(self.config, self.model)
        modification_keys = [file.fs.ukey(file.path) for files in file_groups for file in files]
        return fingerprint.compute_digest(fingerprint.hash_data(self.config, self.model), modification_keys)


def _remove_cluster_options(config: Config) -> Config:
    """Return a copy of `config` with only the Beam options of the direct runner."""
    direct_options = [option for option in config.beam if option.startswith("--direct_")]
    return config.model_copy(update={"beam": direct_options})


def _make_unique_key() -> str:
    """Return a cache key that never matches, for a step that must always run."""
    return uuid.uuid4().hex
