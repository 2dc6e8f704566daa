"""The rating baselines that MAMF is compared with: the global mean, and user and item biases."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from facetrec.models.mamf.scale import RatingScale
from facetrec.models.rating.als import AlsEntity, fit_biases
from facetrec.schema import columns as c


class BiasBaseline:
    """rating = mean + b_u + b_i, fitted to `tables` of reviews. An unknown user or item has bias 0."""

    def __init__(self, tables: Iterable[pa.Table], configured_scale: tuple[float, float] | None) -> None:
        rows = pa.concat_tables(table.select([c.USER, c.ITEM, c.RATING]) for table in tables).to_pandas()
        ratings = rows[c.RATING].to_numpy(float)
        self.mean = ratings.mean()
        self.scale = RatingScale.from_ratings(ratings, configured_scale)
        user_indices, user_ids = pd.factorize(rows[c.USER])
        item_indices, item_ids = pd.factorize(rows[c.ITEM])
        entities = [AlsEntity(user_indices, len(user_ids)), AlsEntity(item_indices, len(item_ids))]
        (user_biases, item_biases), _, _ = fit_biases(entities, ratings - self.mean)
        self.user_biases = pd.Series(user_biases, user_ids)
        self.item_biases = pd.Series(item_biases, item_ids)

    def predict_ratings(self, pairs: pd.DataFrame) -> np.ndarray:
        """Return a rating, clipped to the scale, for the `user` and `item` of each row."""
        user_biases = pairs[c.USER].map(self.user_biases).fillna(0)
        item_biases = pairs[c.ITEM].map(self.item_biases).fillna(0)
        return np.clip(self.mean + (user_biases + item_biases).to_numpy(), self.scale.low, self.scale.high)
