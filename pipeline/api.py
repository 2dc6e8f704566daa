"""The pipeline as a library, for TFX's own runner and command line."""

import os

from tfx.dsl.components.base.base_node import BaseNode
from tfx.dsl.context_managers import dsl_context_registry
from tfx.orchestration.pipeline import Pipeline

from facetrec import gpu
from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.pipeline import definition, retention
from facetrec.pipeline.preparation import resolve_config, sync_state
from facetrec.store.io.lock import lock_root
from facetrec.store.layout import RootLayout


class RecommenderPipeline(Pipeline):
    """A TFX `Pipeline` whose components can be looked up by id, and to which more can be added until it runs."""

    def __init__(self, config: Config) -> None:
        self.config = config
        components = definition.create_components(config)
        definition.configure_executors(components, config)
        super().__init__(
            components=components,
            # By default a pipeline takes a snapshot of the registry, and so ignores `Cond` around later components.
            dsl_context_registry=dsl_context_registry.get(),
            **definition.get_pipeline_arguments(config),
        )

    def get_component(self, component_id: str) -> BaseNode:
        """Return the component with this id, such as `maint_Trainer`. Raises InputError if there is none."""
        components_by_id = {component.id: component for component in self.components}
        if component_id not in components_by_id:
            raise InputError(f"`component_id` must be one of {', '.join(components_by_id)}; received {component_id!r}.")
        return components_by_id[component_id]

    def add_components(self, *components: BaseNode) -> None:
        """Add `components`, each of which runs after the producers of its inputs and gets the config's Beam options."""
        definition.configure_executors(components, self.config)
        self.components: list[BaseNode] = [*self.components, *components]


def create_pipeline(config: Config | str | os.PathLike[str]) -> RecommenderPipeline:
    """Return the TFX pipeline that trains, gates and pushes the config's models, for `LocalDagRunner`.

    `config` is a YAML file's path, or a `Config` whose relative paths start from the working directory.

    Like `facetrec run`, this first takes in the shop API's events, refreshes the live models and applies erasures.
    The components' cache keys hash the input files at that time, so create a new pipeline for each run.

    Raises:
        InputError: If the config or a file is invalid, or another run is using the root.
    """
    config = resolve_config(config)
    gpu.prepare_devices(config.device)
    layout = RootLayout(config.root)
    with lock_root(layout):
        sync_state(config)
        retention.claim_artifacts(layout)
        return RecommenderPipeline(config)
