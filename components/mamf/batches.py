"""Building MAMF's packed batches, with the rules that keep a review out of the profile that predicts its rating."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from facetrec.components.mamf.ratings import RaggedArray, RatingDataset
from facetrec.components.plugin import Batch
from facetrec.models.mamf import packed_batch
from facetrec.models.mamf.scale import RatingScale
from facetrec.schema import columns as c

# A user's rows stay adjacent in groups of this size, so that one CNN pass over a review serves several profiles.
USER_GROUP_SIZE = 8
INFERENCE_BATCH_SIZE = 2048


def iterate_chunks(indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive slices of `indices` of at most INFERENCE_BATCH_SIZE."""
    for start in range(0, len(indices), INFERENCE_BATCH_SIZE):
        yield indices[start : start + INFERENCE_BATCH_SIZE]


def shuffle_user_groups(dataset: RatingDataset, random: np.random.Generator) -> np.ndarray:
    """Return a permutation of the rows that divides each user's rows into random groups and shuffles the groups."""
    row_count = len(dataset)
    order = random.permutation(row_count)
    if not dataset.has_review.any():
        return order
    order = order[np.argsort(dataset.user_starts[order], kind="stable")]  # shuffled within each user
    group_ids = dataset.user_starts + (np.arange(row_count) - dataset.user_starts) // USER_GROUP_SIZE
    group_ranks = random.permutation(row_count)[group_ids]
    return order[np.argsort(group_ranks, kind="stable")]


def select_profile_rows(dataset: RatingDataset, order: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return, for each row `order[position]`, the nearby rows whose reviews form its user's profile, padded with -1.

    A profile holds only the user's own reviews, each text once, and never the row's own text. If the row has a
    timestamp, it holds only strictly earlier reviews.
    """
    nearby_positions = positions[:, None] + np.r_[1 - USER_GROUP_SIZE : 0, 1:USER_GROUP_SIZE]
    target_rows = order[positions][:, None]
    nearby_rows = order.take(nearby_positions, mode="clip")
    target_times = dataset.timestamps[target_rows]

    is_allowed = (nearby_positions >= 0) & (nearby_positions < len(order))
    is_allowed &= dataset.is_in_profile[nearby_rows]
    is_allowed &= dataset.user_starts[nearby_rows] == dataset.user_starts[target_rows]
    is_allowed &= nearby_rows != dataset.first_copy_indices[target_rows]
    is_allowed &= (dataset.timestamps[nearby_rows] < target_times) | (target_times == c.MISSING_TIMESTAMP)
    return np.where(is_allowed, nearby_rows, -1)


class BatchBuilder:
    """Builds the batches that `packed_batch` describes.

    With `use_profiles`, a rating gives one example that reads the user's profile and, if it has a review, a second
    that reads the review. Otherwise it gives one example, as in the paper: with its review, or else without text.
    `item_attributes` and `item_has_ratings` have a row for each item index.
    """

    def __init__(
        self,
        item_attributes: Mapping[str, RaggedArray],
        item_has_ratings: np.ndarray,
        scale: RatingScale,
        use_profiles: bool = True,
    ) -> None:
        self.item_attributes = item_attributes
        self.item_has_ratings = item_has_ratings
        self.scale = scale
        self.use_profiles = use_profiles

    def iterate_batches(
        self, dataset: RatingDataset, order: np.ndarray, positions: np.ndarray, batch_size: int
    ) -> Iterator[Batch]:
        """Yield the rows `order[positions]` in batches of nearly equal size, each of at most `batch_size` ratings."""
        if not len(positions):
            return
        for batch_positions in np.array_split(positions, math.ceil(len(positions) / batch_size)):
            yield self._build_batch(dataset, order, batch_positions)

    def build_item_inputs(self, item_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the item tower's inputs. An item without ratings gets the unknown id 0, and keeps its attributes."""
        inputs = {name: values.gather_padded(item_indices) for name, values in self.item_attributes.items()}
        inputs[c.ITEM] = (item_indices * self.item_has_ratings[item_indices]).astype(np.int32)
        return inputs

    def _build_batch(self, dataset: RatingDataset, order: np.ndarray, positions: np.ndarray) -> Batch:
        rows = order[positions]
        review_rows = rows[dataset.has_review[rows]]
        if self.use_profiles:
            profile_rows = rows
            profile_text_rows = select_profile_rows(dataset, order, positions)
        else:
            profile_rows = rows[~dataset.has_review[rows]]
            profile_text_rows = np.full((len(profile_rows), 1), -1)
        review_text_rows = np.full((len(review_rows), profile_text_rows.shape[1]), -1)
        review_text_rows[:, 0] = dataset.first_copy_indices[review_rows]

        example_rows = np.r_[profile_rows, review_rows]
        example_count = len(example_rows)
        # The leading -1 ensures that the padding is the first unique value, so that subtracting 1 maps it to -1.
        text_rows = np.r_[-1, profile_text_rows.ravel(), review_text_rows.ravel()]
        unique_text_rows, text_indices = np.unique(text_rows, return_inverse=True)
        unique_items, item_indices = np.unique(dataset.item_indices[example_rows], return_inverse=True)
        return self.build_item_inputs(unique_items) | {
            c.USER: dataset.user_indices[example_rows],
            c.RATING: self.scale.normalize(dataset.ratings[example_rows]),
            c.REVIEW: dataset.reviews.gather_padded(unique_text_rows[1:]),
            packed_batch.ITEM_INDICES: item_indices,
            packed_batch.IS_VALID: np.ones(example_count, bool),
            packed_batch.USES_OWN_REVIEW: np.arange(example_count) >= len(profile_rows),
            packed_batch.REVIEW_INDICES: text_indices[1:].reshape(example_count, -1) - 1,
        }
