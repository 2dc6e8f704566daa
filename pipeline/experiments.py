"""The pipelines that push no model: hyperparameter tuning, and the papers' experiments.

Both pass a random `stamp` to their last step, so that TFX never skips it as cached.
"""

import json
import uuid
from typing import Any

from tfx.components import Tuner
from tfx.dsl.component.experimental.annotations import InputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import standard_artifacts

from facetrec.components.experiment.design import Experiment
from facetrec.components.experiment.results import write_results
from facetrec.components.experiment.trials import read_trial_index, run_trials
from facetrec.components.train.job import TrainingJob
from facetrec.config.config import Config
from facetrec.pipeline.definition import ModelPipeline, assemble_pipeline
from facetrec.pipeline.local.launcher import launch_pipeline
from facetrec.pipeline.local.progress import ProgressHandler
from facetrec.store.layout import RootLayout


def tune_model(config: Config, model: str, trial_count: int, progress_handler: ProgressHandler) -> dict[str, Any]:
    """Run TFX's Tuner, and return the best value of each key in the model's search space."""
    model_pipeline = ModelPipeline(config, model, is_gated=False)
    tuner = Tuner(
        tuner_fn="facetrec.components.train.tuner.tuner_fn",
        custom_config=model_pipeline.get_training_config() | {"trials": trial_count, "stamp": uuid.uuid4().hex},
        **model_pipeline.get_training_inputs(),
    )
    model_pipeline.add_component("Tuner", tuner)
    launch_pipeline(assemble_pipeline(config, model_pipeline.components), config, progress_handler)
    return json.loads(RootLayout(config.root).get_tuned_settings_file(model).read_bytes())


def run_experiment(config: Config, experiment: Experiment, progress_handler: ProgressHandler) -> str:
    """Run the experiment's trials, write its tables and plots, and return the tables as Markdown."""
    # The presets may clean text differently, so each has its own pipeline with its own Transform.
    presets = ("paper", "default") if "presets" in experiment.studies else (experiment.preset,)
    trials = []
    for preset in presets:
        preset_settings = experiment.build_settings(config, {"preset": preset})
        preset_config = config.model_copy(update={experiment.model: preset_settings})
        model_pipeline = ModelPipeline(preset_config, experiment.model, is_gated=False)
        study = Study(
            examples=model_pipeline.examples,
            transform_graph=model_pipeline.transform_graph,
            config=config.model_dump_json(exclude_unset=True),
            prepared=model_pipeline.config.model_dump_json(),
            design=experiment.model_dump_json(),
            stamp=uuid.uuid4().hex,
        )
        model_pipeline.add_component("Study", study)
        launch_pipeline(assemble_pipeline(config, model_pipeline.components), config, progress_handler)
        trials += read_trial_index(config, preset)
    return write_results(experiment, trials)


@component
def Study(
    examples: InputArtifact[standard_artifacts.Examples],
    transform_graph: InputArtifact[standard_artifacts.TransformGraph],
    config: Parameter[str],
    prepared: Parameter[str],
    design: Parameter[str],
    stamp: Parameter[str],
) -> None:
    """Run an experiment's trials of one preset.

    The parameters are JSON: `config` has only the keys that the user set, `prepared` is the config from which
    `examples` and `transform_graph` were made, and `design` is the `Experiment`.
    """
    experiment = Experiment.model_validate_json(design)
    job = TrainingJob(
        config=Config.model_validate_json(prepared),
        model=experiment.model,
        examples=examples.uri,
        transform=transform_graph.uri,
    )
    run_trials(experiment, Config.model_validate_json(config), job)
