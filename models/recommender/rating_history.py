"""The users' ratings, stored in the model, from which MAMF builds the history of a request's user id."""

from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from facetrec.models.base.array_module import ArrayModule, gather_rows
from facetrec.models.base.sparse_ops import expand_ragged_ranges
from facetrec.models.retrieval.id_map import IdMap
from facetrec.models.scorers.history import TARGET_BEHAVIOR_INDEX, HistoryBatch, Interactions
from facetrec.schema import columns as c

LOW_RATING_BEHAVIOR_INDEX = 1  # a high rating is the target behaviour
_END_TIME_QUANTILE = 0.999  # not the maximum, which could be an outlier


class RatingHistory(ArrayModule):
    """The ratings of the users with `user_ids`, sorted by user and time. Index 0 is the unknown user."""

    row_splits: tf.Variable  # [user_count + 1]
    item_indices: tf.Variable  # [rating_count]
    is_high_rating: tf.Variable  # [rating_count]
    timestamps: tf.Variable  # [rating_count]
    end_time: tf.Variable  # [1]

    def __init__(self, user_ids: np.ndarray) -> None:
        super().__init__()
        self.user_id_map = IdMap(user_ids)
        self.user_count = len(user_ids)

    @classmethod
    def from_ratings(cls, ratings: pa.Table, item_ids: pa.ChunkedArray, min_high_rating: float) -> Self:
        """Return the fitted history of those `ratings` whose item is among `item_ids`, which define the indices."""
        item_indices = pc.index_in(ratings[c.ITEM], item_ids.combine_chunks())
        ratings = ratings.filter(item_indices.is_valid())
        user_indices, user_ids = pd.factorize(ratings[c.USER].to_numpy())
        interactions = build_rating_interactions(
            user_indices + 1,
            item_indices.drop_null().to_numpy(),
            ratings[c.RATING].to_numpy() >= min_high_rating,
            ratings[c.TIMESTAMP].to_numpy(),
        )
        rating_history = cls(np.r_[np.array([""], object), user_ids])
        rating_history.fit(interactions)
        return rating_history

    def fit(self, interactions: Interactions) -> None:
        """Replace the stored ratings."""
        timestamps = interactions.timestamps
        end_time = np.quantile(timestamps if len(timestamps) else [0], [_END_TIME_QUANTILE], method="lower")
        self.store_arrays(
            row_splits=np.searchsorted(interactions.user_indices, np.arange(self.user_count + 1)).astype(np.int32),
            item_indices=interactions.item_indices,
            is_high_rating=interactions.is_target,
            timestamps=timestamps,
            end_time=end_time.astype(np.int64),
        )

    def lookup_histories(self, user_ids: tf.Tensor) -> HistoryBatch:
        """Return the histories of `user_ids` [batch_size], with the end of the ratings as their query time."""
        stored_user_indices = tf.maximum(self.user_id_map.convert_to_indices(user_ids), 0)
        user_indices, rating_indices = expand_ragged_ranges(
            gather_rows(self.row_splits, stored_user_indices), gather_rows(self.row_splits, stored_user_indices + 1)
        )
        is_high_rating = gather_rows(self.is_high_rating, rating_indices)
        return HistoryBatch(
            user_indices,
            item_indices=gather_rows(self.item_indices, rating_indices),
            behavior_indices=tf.where(is_high_rating, TARGET_BEHAVIOR_INDEX, LOW_RATING_BEHAVIOR_INDEX),
            timestamps=gather_rows(self.timestamps, rating_indices),
            query_times=tf.tile(self.end_time, tf.shape(stored_user_indices)),
            max_idle_seconds=np.inf,
        )


def build_rating_interactions(
    user_indices: np.ndarray, item_indices: np.ndarray, is_high_rating: np.ndarray, timestamps: np.ndarray
) -> Interactions:
    """Return ratings, given as [rating_count] arrays in any order, as events sorted by user and time."""
    rating_count = len(user_indices)
    # Ties in time are broken at random, because the scorers would take the order of the item ids for a real sequence.
    tie_breakers = np.random.default_rng(0).random(rating_count)
    behavior_indices = np.where(is_high_rating, TARGET_BEHAVIOR_INDEX, LOW_RATING_BEHAVIOR_INDEX)
    quantities = np.zeros(rating_count, np.float32)
    interactions = Interactions(user_indices, item_indices, behavior_indices, timestamps, quantities)
    return interactions.select(np.lexsort((tie_breakers, timestamps, user_indices)))
