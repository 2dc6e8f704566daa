"""The settings of the scorers and the ranker, which both models' two-stage recommenders use."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from facetrec.config.strict import StrictModel
from facetrec.config.training import TrainingSettings


class ScorerSettings(StrictModel):
    """The sizes of the candidate generators and the SVD features. A size of 0 disables that scorer."""

    own: NonNegativeInt = Field(200, le=1000)  # candidates from the user's history items
    neighbours: NonNegativeInt = Field(100, le=1000)  # neighbours stored per item, and item-to-item candidates
    reach: PositiveInt = Field(20, le=200)  # the co-occurrence window: the maximum distance in events of two items
    recent: PositiveInt = Field(40, le=1000)  # latest history events whose neighbours are looked up
    trending: NonNegativeInt = Field(50, le=300)  # candidates from the trending items
    factors: NonNegativeInt = 64  # the rank of the SVD of user-item interactions
    content: NonNegativeInt = 48  # the rank of the SVD of the items' words and labels


class RankerSettings(TrainingSettings):
    """Retrieval from the network, and the ranker's architecture and training."""

    enabled: bool = True  # if false, the paper's network alone produces the recommendations
    candidates: PositiveInt = Field(100, le=1000)  # retrieved by the network; a larger k overrides it
    index_above: PositiveInt = 500_000  # the item count above which retrieval uses the approximate (IVF) index
    scanned: PositiveInt = 32_768  # the maximum number of items that a request scores through that index
    moments: PositiveInt = 24_000  # the maximum number of training queries
    layers: list[PositiveInt] = Field(default_factory=lambda: [64, 32], min_length=1)  # sizes of the hidden layers
    batch_size: PositiveInt = 32  # queries
    shrinkage: NonNegativeFloat = 90  # the weight penalty is (shrinkage / the number of positive labels) ** 1.5
    learning_rate: PositiveFloat = 0.01
    decay: float = Field(0.45, gt=0, le=1)
    epochs: PositiveInt = 5
    patience: PositiveInt = 3
    min_gain: float = -0.05  # negative: as the learning rate decays, a later epoch is preferred unless clearly worse
