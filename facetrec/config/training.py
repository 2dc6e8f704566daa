"""The settings of the training loop, which the networks and the ranker share."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from facetrec.config.strict import StrictModel

DropoutRate = Annotated[float, Field(ge=0, lt=1)]


class TrainingSettings(StrictModel):
    """Regularisation, the learning rate schedule and early stopping."""

    l2: NonNegativeFloat = 0.0
    learning_rate: PositiveFloat = 0.001
    epochs: PositiveInt = 100
    patience: PositiveInt = 5  # epochs without improvement before training stops
    min_gain: float = 0.0  # the decrease in validation loss that counts as an improvement
    decay: float = Field(1.0, gt=0, le=1)  # the factor applied to the learning rate after each epoch
    plateau: NonNegativeInt = 0  # epochs without improvement before the learning rate is halved; 0 disables it
