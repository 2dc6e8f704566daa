"""The config's `mamf` section."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from facetrec.config.migrations import migrate_mamf_settings
from facetrec.config.model import ModelSettings
from facetrec.config.training import DropoutRate

Attribute = Literal["description", "category", "brand", "review"]
ATTRIBUTES: tuple[Attribute, ...] = ("description", "category", "brand", "review")


class MamfSettings(ModelSettings):
    """The settings of MAMF, which predicts ratings from ids, item attributes and review texts."""

    PAPER: ClassVar[dict[str, Any]] = {
        "split": {"method": "random", "validation": 0.1, "test": 0.2, "min_user_rows": 5},
        "cleaning": "paper",
        "min_word_count": 4,
        "filters": 300,
        "dropout": 0.2,
        "batch_size": 2048,
        "learning_rate": 0.001,
        "patience": 5,
        "min_steps": 1,
        "id_dropout": 0.0,
        "profiles": False,
        "retrieval_weight": 0.0,
        "linear": False,
        "ranker": {"enabled": False},
    }
    ABLATIONS: ClassVar[dict[str, dict[str, Any]]] = {
        "no attention": {"attention": False},
        "no linear paths": {"linear": False},
        "no ranker": {"ranker": {"enabled": False}},
    }
    SWEEPS: ClassVar[dict[str, list[Any]]] = {"width": [32, 64, 128, 256], "depth": [0, 1, 2, 3, 4]}
    REFERENCES: ClassVar[dict[str, dict[str, Any]]] = {
        "NCF": {"attributes": [], "attention": False, "tower_depth": 0, "linear": False},
    }

    dropout: DropoutRate = 0.1
    batch_size: PositiveInt = 1024
    learning_rate: PositiveFloat = 0.005
    patience: PositiveInt = 3
    plateau: NonNegativeInt = 2

    cleaning: Literal["default", "paper"] = "default"  # "paper" removes negations, and letters other than a to z
    min_word_count: PositiveInt = 2
    vocabulary_size: PositiveInt = Field(50_000, le=1_000_000)
    max_words: PositiveInt = Field(256, le=4096)  # per text, after cleaning
    filters: PositiveInt = 64  # of the text encoder's convolution
    window: PositiveInt = 5  # that convolution's kernel size, in words

    # The paper's ablations.
    attributes: list[Attribute] = Field(default_factory=lambda: list(ATTRIBUTES))
    attention: bool = True
    tower_depth: NonNegativeInt = 1
    depth: NonNegativeInt = 3  # hidden layers of the prediction network

    # Additions to the paper.
    min_steps: PositiveInt = 32  # per epoch; the batch size is reduced on small data to reach it
    id_dropout: DropoutRate = 0.1  # the probability of masking an id in training, so that unknown ids are handled
    profiles: bool = True  # also train on each rating without its review, from the user's other reviews
    linear: bool = True  # blend biases, latent factors and n-gram weights with the network
    factors: NonNegativeInt = 16
    retrieval_weight: NonNegativeFloat = 0.05  # the weight of the top-K loss; at 0, retrieval is by popularity
    half_life: float = Field(0.25, ge=0.01)  # of a high rating's effect on popularity, as a fraction of all ratings
    rating_weight: NonNegativeFloat = 1.0  # the weight of the predicted rating in a top-K score

    @classmethod
    def migrate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return migrate_mamf_settings(values)

    def get_input_ablations(self, behaviors: list[str]) -> dict[str, dict[str, Any]]:
        return {
            f"no {removed_attribute}": {"attributes": [name for name in ATTRIBUTES if name != removed_attribute]}
            for removed_attribute in ATTRIBUTES
        }
