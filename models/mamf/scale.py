"""Conversion between the data's ratings and normalized ratings, which run from 0 to 1."""

from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

HIGH_RATING_THRESHOLD = 0.7  # the lowest normalized rating that counts as high; on a scale of 1 to 5, 4 and 5 are
_ROUNDING_TOLERANCE = 1e-6


class RatingScale(NamedTuple):
    """The lowest and the highest rating."""

    low: float
    high: float

    @classmethod
    def from_ratings(cls, ratings: np.ndarray, configured_scale: tuple[float, float] | None) -> Self:
        """Return `configured_scale` if it is set, and otherwise the range of `ratings`."""
        if configured_scale:
            return cls(*configured_scale)
        return cls(float(ratings.min()), float(ratings.max()))

    def normalize(self, ratings: np.ndarray) -> np.ndarray:
        return ((ratings - self.low) / (self.high - self.low or 1)).astype(np.float32)

    def denormalize(self, normalized_ratings: tf.Tensor) -> tf.Tensor:
        return self.low + (self.high - self.low) * normalized_ratings

    @property
    def min_high_rating(self) -> float:
        """The lowest rating that counts as high. If all ratings are equal, all are high, as in implicit feedback."""
        return self.low + (self.high - self.low) * (HIGH_RATING_THRESHOLD - _ROUNDING_TOLERANCE)

    def is_high(self, ratings: np.ndarray) -> np.ndarray:
        return ratings >= self.min_high_rating
