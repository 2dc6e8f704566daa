"""The settings that all models have, and the application of presets."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from facetrec.config.ranker import RankerSettings, ScorerSettings
from facetrec.config.strict import StrictModel
from facetrec.config.training import DropoutRate, TrainingSettings

SplitFraction = Annotated[float, Field(gt=0, lt=0.5)]


class SplitSettings(StrictModel):
    """How rows are filtered and held out. `auto` splits by time if that leaves enough users to evaluate on."""

    method: Literal["auto", "time", "leave-one-out", "hash", "random"] = "auto"
    validation: SplitFraction = 0.1
    test: SplitFraction = 0.1
    hide_targets: bool = False  # delete a user's earlier rows of a held-out item, as the MAINT paper does
    min_user_rows: PositiveInt = 1
    min_item_rows: PositiveInt = 1
    min_user_targets: NonNegativeInt = 0
    max_user_rows: PositiveInt = 5000  # latest rows used per user; earlier ones, as of a bot, are counted and skipped


class ModelSettings(TrainingSettings):
    """The base class of a model's section. The preset provides the values of the keys that the config omits."""

    # The values of `preset: paper`.
    PAPER: ClassVar[dict[str, Any]] = {}
    # For `facetrec experiment`: overrides of a preset, by label, that each disable one part.
    ABLATIONS: ClassVar[dict[str, dict[str, Any]]] = {}
    # For `facetrec experiment`: overrides, by label, that reduce the paper's model to a simpler reference model.
    REFERENCES: ClassVar[dict[str, dict[str, Any]]] = {}
    # For `facetrec experiment`: the values to try, by key, one key at a time.
    SWEEPS: ClassVar[dict[str, list[Any]]] = {}
    # For `facetrec tune`. No key here changes the definition of the validation loss, so trials are comparable.
    SEARCH_SPACE: ClassVar[dict[str, list[Any]]] = {
        "width": [32, 64, 128],
        "learning_rate": [0.001, 0.002, 0.005, 0.01],
        "dropout": [0.1, 0.2, 0.3, 0.5],
        "l2": [1e-6, 1e-5, 1e-4],
    }

    preset: Literal["default", "paper"] = "default"
    split: SplitSettings = SplitSettings()
    width: PositiveInt = 64  # the embedding dimension
    dropout: DropoutRate = 0.2
    scorers: ScorerSettings = ScorerSettings()
    ranker: RankerSettings = RankerSettings()

    def get_input_ablations(self, behaviors: list[str]) -> dict[str, dict[str, Any]]:
        """Return overrides, by label, that each remove one input. `behaviors` are the data's support behaviours."""
        return {}

    @classmethod
    def migrate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return the section's unvalidated `values`, with retired keys replaced by their successors."""
        return values

    @model_validator(mode="wrap")
    @classmethod
    def _apply_preset(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(values, dict):
            return validate(values)
        values = cls.migrate_keys(values)
        if values.get("preset") != "paper":
            return validate(values)
        merged_sections = {
            name: preset_values | values.get(name, {})
            for name, preset_values in cls.PAPER.items()
            if isinstance(preset_values, dict) and isinstance(values.get(name, {}), dict)
        }
        settings = validate(cls.PAPER | values | merged_sections)
        # The preset's values are marked as unset, so that an experiment can distinguish them from the config's.
        settings.model_fields_set.intersection_update(values)
        for name in merged_sections:
            getattr(settings, name).model_fields_set.intersection_update(values.get(name, {}))
        return settings
