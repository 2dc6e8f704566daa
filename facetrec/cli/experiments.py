"""`facetrec tune` and `facetrec experiment`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from facetrec.cli.app import ConfigFile, ModelName, app
from facetrec.console import console
from facetrec.errors import InputError


class Study(StrEnum):
    PRESETS = "presets"
    ABLATIONS = "ablations"
    REMOVALS = "removals"
    SWEEPS = "sweeps"


class Preset(StrEnum):
    PAPER = "paper"
    DEFAULT = "default"


@app.command("tune")
def tune_model(
    config_file: ConfigFile,
    model: ModelName = None,
    trials: Annotated[int, typer.Option(min=1, help="The number of trials. The first uses the config's values.")] = 12,
    output: Annotated[Path | None, typer.Option(help="By default NAME.tuned.yaml, beside the config.")] = None,
) -> None:
    """Search a model's hyperparameters on the validation split, and write a config with the best values."""
    import yaml

    from facetrec.config.config import Config
    from facetrec.pipeline.local.launcher import open_run_session

    config = Config.load(config_file)
    model = config.select_model(model)
    output = output or config_file.with_suffix(".tuned.yaml")
    if output.exists():
        raise InputError(f"{output} exists already; pass another --output.")
    if not output.parent.is_dir():
        raise InputError(f"The directory of {output} doesn't exist; pass another --output.")
    with open_run_session(config) as progress_handler:
        from facetrec.pipeline import experiments

        best_values = experiments.tune_model(config, model, trials, progress_handler)

    if output.resolve().parent == config_file.resolve().parent:
        tuned_config = yaml.safe_load(config_file.read_bytes())
    else:
        # The file's relative paths would not resolve from another directory. The loaded config's are absolute.
        tuned_config = config.model_dump(mode="json", exclude_defaults=True)
    tuned_config[model] = tuned_config.get(model, {}) | best_values
    output.write_text(yaml.safe_dump(tuned_config, sort_keys=False, allow_unicode=True), encoding="utf-8")
    console.print(f"Best: {best_values}\nWrote {output}.")


@app.command("experiment")
def run_experiment(
    config_file: ConfigFile,
    model: ModelName = None,
    preset: Annotated[Preset, typer.Option(help="The model to vary, and the evaluation protocol.")] = Preset.PAPER,
    study: Annotated[list[Study] | None, typer.Option(help="Repeatable; by default, all studies.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="The number of seeds that each variant is trained with.")] = 3,
    output: Annotated[Path | None, typer.Option(help="By default ROOT/experiments/MODEL-PRESET.")] = None,
) -> None:
    """Repeat the papers' studies on the config's data, and write tables and plots."""
    from facetrec.config.config import Config
    from facetrec.pipeline.local.launcher import open_run_session

    config = Config.load(config_file)
    model = config.select_model(model)
    output_directory = str(output.absolute()) if output else f"{config.root}/experiments/{model}-{preset}"
    study_names = [member.value for member in study or Study]
    with open_run_session(config) as progress_handler:
        from facetrec.components.experiment.design import Experiment
        from facetrec.pipeline import experiments

        design = Experiment(model=model, preset=preset.value, studies=study_names, seeds=seeds, output=output_directory)
        markdown = experiments.run_experiment(config, design, progress_handler)
    console.print(f"{markdown}\nTables and plots are in {output_directory}.")
