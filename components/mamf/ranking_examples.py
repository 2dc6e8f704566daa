"""The training examples of MAMF's ranker: a user, with high ratings that the scorers were not fitted on."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from facetrec.models.ranker.examples import RankingExamples
from facetrec.models.scorers.history import Interactions
from facetrec.schema.padding import pad_slices

PARTITION_SIZE = 400_000  # ratings that the scorers process at once
BATCH_SIZE = 128


def partition_interactions(interactions: Interactions) -> Iterator[Interactions]:
    """Yield partitions of whole users. Users are assigned round-robin, so each partition is a representative sample."""
    partition_count = len(interactions.user_indices) // PARTITION_SIZE + 1
    for partition in range(partition_count):
        yield interactions.select(interactions.user_indices % partition_count == partition)


class ExampleSampler:
    """Samples ranking queries. `user_ids` and `item_ids` hold the raw id of each table index."""

    def __init__(self, user_ids: np.ndarray, item_ids: np.ndarray, random: np.random.Generator) -> None:
        self.user_ids = user_ids
        self.item_ids = item_ids
        self.random = random

    def sample_examples(
        self, user_keys: np.ndarray, user_indices: np.ndarray, item_indices: np.ndarray, max_count: int
    ) -> Iterator[RankingExamples]:
        """Yield batches with one query for each of up to `max_count` random users.

        The arrays have an entry for each relevant item. `user_keys` is sorted and non-negative, and distinguishes
        even the users whose index is 0 because they are unknown.
        """
        row_splits = np.r_[np.flatnonzero(np.diff(user_keys, prepend=-1)), len(user_keys)]
        sampled_users = self.random.permutation(len(row_splits) - 1)[:max_count]
        item_ids = self.item_ids[item_indices]
        hash_inputs = np.where(user_indices > 0, user_indices, -user_keys)
        for batch_start in range(0, len(sampled_users), BATCH_SIZE):
            batch_users = sampled_users[batch_start : batch_start + BATCH_SIZE]
            starts = row_splits[batch_users]
            relevant_items = pad_slices(item_ids, starts, row_splits[batch_users + 1])
            query_count = len(batch_users)
            yield RankingExamples(
                user_inputs=[self.user_ids[user_indices[starts]]],
                query_times=np.zeros(query_count, np.int64),
                relevant_items=relevant_items,
                in_next_order=relevant_items != "",
                weights=np.ones(query_count),
                is_discovery=np.zeros(query_count, bool),
                user_hashes=pd.util.hash_array(hash_inputs[starts]),
                is_held_out=False,
            )
