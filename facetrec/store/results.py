"""The stored results of the pipeline's steps, and of a model's latest run. Timestamps are epoch seconds."""

from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import Field

from facetrec.store.io.stored_model import StoredModel
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Fingerprint

OVERALL_SLICE = "all"  # the slice that contains every test user


class SplitPlan(StoredModel):
    """How the rows are split into training, validation and test."""

    method: Literal["time", "leave-one-out", "hash", "random"]
    since: int | None = None  # the start of the rolling window
    until: int = 0  # the end of the log; later rows are outliers, which can't be targets
    validation_from: int = 0
    test_from: int = 0
    fresh: bool = False  # whether every held-out row is later than all of the live model's training rows
    note: str = ""


class SplitSize(StoredModel):
    """The counts of one split."""

    rows: int
    targets: int
    users: int  # with at least one target


class WindowStatistics(StoredModel):
    """The counts of the rows in one time window, for drift detection."""

    OPTIONAL_FIELDS = ("habits", "users")

    kinds: dict[str, int] = Field(default_factory=dict)  # behaviour or rating -> row count
    habits: dict[str, int] = Field(default_factory=dict)  # drift statistic -> row count
    users: int = 0

    @property
    def row_count(self) -> int:
        return sum(self.kinds.values())


class DataSummary(StoredModel):
    """ExampleGen's summary of one model's data."""

    OPTIONAL_FIELDS = ("complete", "renames", "whole", "windows", "time_zone_overlaps")

    hash: str  # of the input files
    plan: SplitPlan
    rows: int
    users: int
    items: int
    first: int  # the earliest timestamp
    last: int  # the latest timestamp, ignoring outliers
    kinds: dict[str, int]  # behaviour or rating -> row count
    set_aside: dict[str, int]  # reason -> the count of rejected or skipped rows
    splits: dict[str, SplitSize]
    complete: bool = False  # whether an item that the catalogue lacks is unavailable
    renames: dict[str, str] = Field(default_factory=dict)  # a behaviour's name in the files -> its name in the rows
    whole: WindowStatistics = WindowStatistics()  # of all rows
    old: WindowStatistics = WindowStatistics()  # of the rows up to the end of the live model's training data
    windows: dict[int, WindowStatistics] = Field(default_factory=dict)  # equally long, numbered from 1 after that end
    # The fields of each `TimeZoneOverlap`, in order. None in the summaries of earlier releases.
    time_zone_overlaps: list[tuple[int, int, int, int]] | None = None


class EpochRecord(StoredModel):
    """The state after one epoch. A loss is None if it was not computed or is not finite."""

    steps: int  # cumulative
    loss: float | None
    validation_loss: float | None
    learning_rate: float
    seconds: float


class TrainingHistory(StoredModel):
    """The record of one training of a network or a ranker."""

    OPTIONAL_FIELDS = ("ranker", "plan", "recipe", "kept")

    device: str
    warm: bool  # whether it was warm-started
    epochs: list[EpochRecord]  # index 0 is the state before the first step
    best_epoch: int = 0
    ranker: "TrainingHistory | None" = None  # the ranker is trained after the network
    plan: SplitPlan | None = None  # the split that it was trained on
    recipe: str = ""  # a hash of its settings and code
    kept: bool = False  # whether an earlier run's weights were reused, in which case the epochs are that run's


class MetricValue(StoredModel):
    """One metric of one model or baseline, on one evaluation task and slice."""

    question: str  # the evaluation task
    metric: str
    system: str  # "model", "live" or a baseline's name
    slice: str = OVERALL_SLICE
    value: float
    low: float | None = None  # the bounds of the 95% confidence interval, if there is one
    high: float | None = None
    users: int


class CalibrationBin(StoredModel):
    """The recommended items of one evaluation task whose scores are in one range."""

    question: str  # the evaluation task
    items: int
    expected: float  # the sum of their scores
    bought: int  # how many were in the user's next order


class EvaluationResult(StoredModel):
    """The Evaluator's metrics and the gate's verdict."""

    OPTIONAL_FIELDS = ("calibration",)

    passed: bool
    reason: str
    notes: list[str]
    titles: dict[str, str]  # task or metric -> its display name
    figures: list[MetricValue]
    examples: list[dict[str, Any]]  # sample recommendations, for the report
    calibration: list[CalibrationBin] = Field(default_factory=list)
    live_version: int | None = None  # the version whose metrics have the system "live"


class RunResult(StoredModel):
    """How a run ended for one model. The last four fields are None for steps that did not run."""

    format: Literal[1] = 1
    model: str
    status: Literal["pushed", "unchanged", "refused"]
    reason: str
    version: int | None  # the live version after the run
    finished: datetime = Field(default_factory=lambda: datetime.now(UTC))
    fingerprint: Fingerprint
    data: DataSummary | None = None
    training: TrainingHistory | None = None  # of the candidate
    refit: TrainingHistory | None = None  # of the published model, which trains on all splits
    evaluation: EvaluationResult | None = None

    @classmethod
    def load(cls, layout: RootLayout, model: str) -> Self:
        """Read the result of the latest run that reached the model's Pusher."""
        return cls.read(layout.get_result_file(model))
