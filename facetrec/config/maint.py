"""The config's `maint` section."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from facetrec.config.migrations import migrate_maint_settings
from facetrec.config.model import ModelSettings
from facetrec.config.sources import Behavior
from facetrec.config.training import DropoutRate

_TARGET_STEPS_PER_EPOCH = 200
_MIN_AUTO_BATCH_SIZE = 1024
_MAX_AUTO_BATCH_SIZE = 4096


class MaintSettings(ModelSettings):
    """The settings of MAINT, which recommends from sequences of events with several behaviours."""

    PAPER: ClassVar[dict[str, Any]] = {
        "split": {
            "method": "leave-one-out",
            "hide_targets": True,
            "min_user_rows": 5,
            "min_item_rows": 10,
            "min_user_targets": 1,
        },
        "aspect_width": 64,
        "batch_size": 512,
        "learning_rate": 0.01,
        "dropout": 0.2,
        "l2": 1e-5,
        "patience": 5,
        "category_weight": 1.0,
        "negatives": None,
        "input_dropout": False,
        "ranker": {"enabled": False},
        "tied": False,
        "shortcut": False,
        "attributes": False,
        "support_weight": 0.0,
        "balance": 0.0,
    }
    ABLATIONS: ClassVar[dict[str, dict[str, Any]]] = {
        "no multi-aspect projection": {"projection": False},
        "plain LSTM": {"behavior_gates": False},
        "plain attention": {"attention": "plain"},
        "concatenation for fusion": {"fusion": "concat"},
        "no ranker": {"ranker": {"enabled": False}},
        "no neighbours": {"scorers": {"neighbours": 0}},
        "no tied outputs": {"tied": False},
        "no shortcut": {"shortcut": False},
        "no brand, words or category path": {"attributes": False},
        "no support targets": {"support_weight": 0.0},
        "no balance between users": {"balance": 0.0},
    }
    REFERENCES: ClassVar[dict[str, dict[str, Any]]] = {
        "plain recurrent model": {"fusion": "none", "behavior_gates": False, "category_weight": 0.0}
    }
    SWEEPS: ClassVar[dict[str, list[Any]]] = {
        "aspects": [1, 2, 3, 4, 5],
        "width": [16, 32, 64, 128],
        "category_weight": [0.0, 0.1, 1.0, 10.0],
        "length": [5, 10, 20, 50],
    }
    SEARCH_SPACE: ClassVar[dict[str, list[Any]]] = ModelSettings.SEARCH_SPACE | {
        "aspects": [1, 3, 5],
        "length": [10, 20, 40],
    }

    batch_size: PositiveInt | None = None  # targets per batch; by default derived from the event count
    learning_rate: PositiveFloat = 0.005
    dropout: DropoutRate = 0.3
    l2: NonNegativeFloat = 1e-4
    patience: PositiveInt = 2
    min_gain: NonNegativeFloat = 0.01
    length: PositiveInt = Field(20, le=500)  # the length of the LSTMs' event sequence and purchase sequence
    aspects: PositiveInt = 3
    aspect_width: PositiveInt = 32
    category_weight: NonNegativeFloat = 0.3  # the weight of the category loss, γ in the paper
    negatives: PositiveInt | None = 1024  # sampled per batch; if None, or at least the item count, the full softmax

    # The paper's ablations.
    projection: bool = True
    behavior_gates: bool = True
    attention: Literal["refinement", "plain"] = "refinement"
    fusion: Literal["gated", "concat", "none"] = "gated"  # "none" gives a plain recurrent model
    ignore_behaviors: list[Behavior] = Field(default_factory=list)

    # Additions to the paper.
    horizon_days: PositiveFloat | None = None  # how long batch recommendations are used; by default from the log
    memory: PositiveInt = Field(100, le=1000)  # events after which the network treats a history item as new again
    input_dropout: bool = True  # apply dropout to the item embeddings as well as to the fused vector
    tied: bool = True  # score an item with its input embedding and biases
    shortcut: bool = True  # add the pooled history to the fused vector
    attributes: bool = True  # embed the brand, some words and the whole category path, not only the leaf category
    support_weight: NonNegativeFloat = 0.3  # the target weight of a first interaction that no purchase follows
    balance: float = Field(0.5, ge=0, le=1)  # each target's weight is (its user's target count) ** -balance

    @classmethod
    def migrate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return migrate_maint_settings(values)

    def resolve_batch_size(self, event_count: int) -> Self:
        """Return settings with `batch_size` set. Unless the config sets it, it is derived from `event_count`.

        A larger batch takes less time per target, so the size grows once an epoch has about 200 steps.
        """
        if self.batch_size:
            return self
        batch_size = min(max(event_count // _TARGET_STEPS_PER_EPOCH, _MIN_AUTO_BATCH_SIZE), _MAX_AUTO_BATCH_SIZE)
        # An embedding row is decayed in every batch that uses it, while its share of the mean loss is inversely
        # proportional to the batch size. Scaling `l2` keeps the two in the same ratio.
        return self.model_copy(update={"batch_size": batch_size, "l2": self.l2 * _MIN_AUTO_BATCH_SIZE / batch_size})

    def get_input_ablations(self, behaviors: list[str]) -> dict[str, dict[str, Any]]:
        return {f"no {behavior}": {"ignore_behaviors": [behavior]} for behavior in behaviors}
