"""The differences between events and reviews that matter to ExampleGen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.config import MODEL_SECTIONS
from facetrec.schema import columns as c


@dataclass(frozen=True)
class Feedback:
    """A kind of feedback that a model learns from."""

    table: c.TableSpec
    type_column: str  # the behaviour or the rating; the summary counts the rows by its values
    get_target_mask: Callable[[pa.Table, Any], np.ndarray]  # (rows, source) -> which rows the model predicts
    target_noun: str  # the plural that messages use for those rows
    fallback_split_method: Literal["leave-one-out", "hash"]  # used where a split by time is not possible


def _get_target_event_mask(rows: pa.Table, source: Any) -> np.ndarray:
    return pc.equal(rows[c.BEHAVIOR], source.target).to_numpy()


def _get_rating_mask(rows: pa.Table, source: Any) -> np.ndarray:
    return np.ones(len(rows), bool)


_FEEDBACK_BY_SECTION = {
    "events": Feedback(c.EVENTS, c.BEHAVIOR, _get_target_event_mask, "target events", "leave-one-out"),
    "reviews": Feedback(c.REVIEWS, c.RATING, _get_rating_mask, "ratings", "hash"),
}


def get_feedback(model_name: str) -> Feedback:
    return _FEEDBACK_BY_SECTION[MODEL_SECTIONS[model_name]]
