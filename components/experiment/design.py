"""The settings that each of the papers' studies compares."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from facetrec.config.config import Config
from facetrec.config.model import ModelSettings

Study = Literal["presets", "ablations", "removals", "sweeps"]
Preset = Literal["paper", "default"]
Overrides = dict[str, Any]  # values by key of a model's settings; a nested section has a dict


class Experiment(BaseModel):
    """The arguments of `facetrec experiment`."""

    model: str
    preset: Preset  # the model that the studies vary; it also gives the protocol, which is the split and its filters
    studies: list[Study]
    seeds: int  # the number of seeds per variant
    output: str  # the directory for the tables and plots

    def build_settings(self, config: Config, overrides: Overrides) -> ModelSettings:
        """Return the model's settings with `overrides`, which may select another `preset`.

        `overrides` take precedence over the keys that the config sets, and those over the preset's values. The split
        is always that of the experiment's own preset, so that all variants are evaluated on the same rows.
        """
        config_settings = getattr(config, self.model)
        settings_class = type(config_settings)
        config_values = config_settings.model_dump(exclude_unset=True)
        split = settings_class(preset=self.preset, split=config_values.get("split", {})).split
        values = config_values | {"preset": self.preset, "split": split}
        for key, value in overrides.items():
            values[key] = config_values.get(key, {}) | value if isinstance(value, dict) else value
        return settings_class(**values)


class ExperimentVariant(NamedTuple):
    """One row of a results table."""

    table: str
    label: str
    settings: ModelSettings


def generate_variants(
    experiment: Experiment, config: Config, support_behaviors: list[str]
) -> Iterator[ExperimentVariant]:
    """Yield the rows of all tables. Each table starts with the unchanged preset, and omits variants that equal it."""
    preset_settings = experiment.build_settings(config, {})
    for table, overrides_by_label in _plan_tables(experiment, preset_settings, support_behaviors).items():
        preset_label: str = experiment.preset
        if table in preset_settings.SWEEPS:
            preset_label += f" ({getattr(preset_settings, table)})"
        yield ExperimentVariant(table, preset_label, preset_settings)
        for label, overrides in overrides_by_label.items():
            settings = experiment.build_settings(config, overrides)
            unused_keys = set() if settings.ranker.enabled else {"scorers"}
            if settings.model_dump(exclude=unused_keys) != preset_settings.model_dump(exclude=unused_keys):
                yield ExperimentVariant(table, label, settings)


def _plan_tables(
    experiment: Experiment, settings: ModelSettings, support_behaviors: list[str]
) -> dict[str, dict[str, Overrides]]:
    """Return each table's overrides by row label. A study has one table, except `sweeps`, which has one per key."""
    tables: dict[str, dict[str, Overrides]] = {}
    if "presets" in experiment.studies:
        other_preset = "default" if experiment.preset == "paper" else "paper"
        references = {label: {"preset": "paper"} | overrides for label, overrides in settings.REFERENCES.items()}
        tables["presets"] = {other_preset: {"preset": other_preset}} | references
    if "ablations" in experiment.studies:
        tables["ablations"] = settings.ABLATIONS
    if "removals" in experiment.studies:
        tables["removals"] = settings.get_input_ablations(support_behaviors)
    if "sweeps" in experiment.studies:
        for key, values in settings.SWEEPS.items():
            tables[key] = {f"{key} {value}": {key: value} for value in values}
    return tables
