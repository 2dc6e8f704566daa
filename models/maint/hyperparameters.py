"""Validation of `Maint`'s arguments."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, model_validator


class MaintHyperparameters(BaseModel):
    """The scalar arguments of `Maint`, which documents them. An invalid value raises a `ValueError`."""

    model_config = ConfigDict(title="Maint", frozen=True, extra="forbid", allow_inf_nan=False)

    item_count: PositiveInt
    behavior_count: PositiveInt
    target_behavior: PositiveInt
    embedding_dim: PositiveInt
    aspect_count: PositiveInt
    aspect_dim: PositiveInt
    max_length: PositiveInt
    dropout: float = Field(ge=0, lt=1)
    category_weight: NonNegativeFloat
    support_weight: NonNegativeFloat
    negative_count: PositiveInt | None
    attention: Literal["refinement", "plain"]
    fusion: Literal["gated", "concat", "none"]
    use_projection: bool
    use_behavior_gates: bool
    use_input_dropout: bool
    use_shortcut: bool
    tie_embeddings: bool

    @model_validator(mode="after")
    def _validate_target_behavior(self) -> Self:
        if self.target_behavior > self.behavior_count:
            raise ValueError(
                f"`target_behavior` must be between 1 and behavior_count={self.behavior_count}; "
                f"received {self.target_behavior}."
            )
        return self


def validate_item_array(name: str, values: Any, item_count: int, rank: int = 1) -> np.ndarray:
    """Return the argument `name` as an array of non-negative integers with `rank` dimensions and `item_count` rows."""
    array = np.asarray(values)
    if array.ndim != rank or len(array) != item_count:
        raise ValueError(
            f"`{name}` must have {rank} dimension(s) and one row for each of item_count={item_count} items; "
            f"received shape {array.shape}."
        )
    if array.size == 0:
        return array.astype(np.int32)
    if not np.issubdtype(array.dtype, np.integer):
        raise ValueError(f"`{name}` must hold integers; received dtype {array.dtype}.")
    if array.min() < 0:
        raise ValueError(f"`{name}` must not be negative; received {array.min()}.")
    return array
