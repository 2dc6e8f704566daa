"""Declarations of the user and item features that `Mamf` encodes."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar


@dataclass(frozen=True)
class Feature:
    """A list of integer ids from 1 to `vocabulary_size` for each example. Id 0 is padding."""

    TYPE_NAME: ClassVar[str]  # stored in the config of a saved model

    vocabulary_size: int

    def __post_init__(self) -> None:
        check_integer("vocabulary_size", self.vocabulary_size, minimum=1)

    def get_config(self) -> dict[str, Any]:
        return {"type": self.TYPE_NAME, "vocabulary_size": int(self.vocabulary_size)}

    @staticmethod
    def from_config(config: dict[str, Any]) -> "Feature":
        feature_classes = {feature_class.TYPE_NAME: feature_class for feature_class in FEATURE_CLASSES}
        return feature_classes[config["type"]](config["vocabulary_size"])


class TextFeature(Feature):
    """A text, encoded by a CNN.

    The input is [batch_size, length]: token ids from 1 to `vocabulary_size` in text order, padded with 0.
    """

    TYPE_NAME = "text"


class CategoricalFeature(Feature):
    """One or several labels, encoded as the mean of their embeddings.

    The input is [batch_size] or [batch_size, label_count]: label ids from 1 to `vocabulary_size`, padded with 0.
    """

    TYPE_NAME = "categorical"


FEATURE_CLASSES = (TextFeature, CategoricalFeature)


def check_integer(parameter: str, value: Any, minimum: int) -> int:
    """Return `value` as an int. Raise ValueError unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{parameter}` must be an integer of at least {minimum}; received {value!r}.")
    return int(value)
