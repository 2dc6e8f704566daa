"""Parsing ratings, and inferring their scale."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from facetrec.errors import InputError
from facetrec.reader.formats.column_mapping import normalize_name
from facetrec.reader.parsing.values import map_distinct, parse_number

AMBIGUOUS_ZERO_MESSAGE = (
    "the rating 0 is common and far from the other ratings; does it mean not rated? "
    "If so, set `missing: {rating: [0]}`; if it is the lowest rating, set `scale`"
)

# Narrowest first. A rare 0 means "not rated", so a scale from 0.5 precedes the same one from 0.
_COMMON_SCALES = ((0.5, 5), (0, 5), (0.5, 10), (0, 10), (-10, 10), (0, 100))
_MIN_SCALE_COVERAGE = 0.9  # the fraction of ratings that an inferred scale must contain
_MIN_ZERO_FRACTION = 0.02  # fewer zeros than this are outliers

_POSITIVE_WORDS = ("true", "t", "yes", "y", "recommended", "like", "liked", "up", "thumbsup", "positive")
_NEGATIVE_WORDS = ("false", "f", "no", "n", "notrecommended", "dislike", "disliked", "down", "thumbsdown", "negative")
_WORD_VALUES = dict.fromkeys(_POSITIVE_WORDS, 1.0) | dict.fromkeys(_NEGATIVE_WORDS, 0.0)


class ParsedRatings(NamedTuple):
    ratings: pa.Array  # float32, clipped to the scale
    is_unreadable: np.ndarray
    is_off_scale: np.ndarray


class RatingParser:
    """Parses the ratings of one file, batch by batch.

    The first batch with a readable rating decides whether words such as "yes" are ratings and, if it is None, `scale`.
    """

    def __init__(self, scale: tuple[float, float] | None) -> None:
        self.scale = scale
        self.uses_words: bool | None = None

    def parse(self, strings: pa.Array) -> ParsedRatings:
        """Parse the next batch. A positive word is the top of the scale, and a negative one the bottom."""
        ratings = parse_numeric_ratings(strings)
        word_values = _parse_word_ratings(strings)
        if self.uses_words is None and not (np.isnan(ratings) & np.isnan(word_values)).all():
            self.uses_words = np.isnan(word_values).sum() < np.isnan(ratings).sum()
            if not self.scale:
                self.scale = infer_scale(strings)
                if self.scale[0] == 0 and is_zero_ambiguous(ratings):
                    raise InputError(AMBIGUOUS_ZERO_MESSAGE, config_keys=["missing", "scale"])

        min_rating, max_rating = self.scale or _COMMON_SCALES[0]
        if self.uses_words:
            ratings = np.where(np.isnan(word_values), ratings, min_rating + word_values * (max_rating - min_rating))
        return ParsedRatings(
            ratings=pa.array(np.clip(ratings, min_rating, max_rating).astype(np.float32)),
            is_unreadable=np.isnan(ratings),
            is_off_scale=(ratings < min_rating) | (ratings > max_rating),
        )


def parse_numeric_ratings(strings: pa.Array) -> np.ndarray:
    """Return the ratings as float64, with NaN where a string is not a number."""
    return map_distinct(strings, parse_number, pa.float64()).to_numpy()


def infer_scale(strings: pa.Array) -> tuple[float, float]:
    """Return the lowest and the highest rating of a binary scale, or of the narrowest common scale that fits.

    A scale fits if it contains 90% of the ratings, so an outlier such as 55 can't widen it.
    """
    ratings = parse_numeric_ratings(strings)
    ratings = ratings[~np.isnan(ratings)]
    word_count = np.count_nonzero(~np.isnan(_parse_word_ratings(strings)))
    if word_count > len(ratings):
        return 0, 1
    distinct_ratings = np.unique(ratings).tolist()
    if distinct_ratings in ([0, 1], [-1, 1]):
        return int(distinct_ratings[0]), 1
    for min_rating, max_rating in _COMMON_SCALES:
        if np.sum((min_rating <= ratings) & (ratings <= max_rating)) >= _MIN_SCALE_COVERAGE * len(ratings):
            return min_rating, max_rating
    return _COMMON_SCALES[0]


def is_zero_ambiguous(ratings: np.ndarray) -> bool:
    """Return whether 0 may mean "not rated": it is the lowest rating, and more common than the scale's lowest fifth."""
    ratings = ratings[~np.isnan(ratings)]
    if not len(ratings) or np.quantile(ratings, _MIN_ZERO_FRACTION) != 0 or ratings.max() <= 1:
        return False
    positive_ratings = ratings[ratings > 0]
    low_rating_limit = max(1, np.quantile(positive_ratings, 0.99) / 5)
    return np.sum(ratings == 0) > np.sum(positive_ratings <= low_rating_limit)


def _parse_word_ratings(strings: pa.Array) -> np.ndarray:
    """Return 1 for a positive word, 0 for a negative one, and NaN for anything else."""
    return map_distinct(strings, lambda text: _WORD_VALUES.get(normalize_name(text), np.nan), pa.float64()).to_numpy()
