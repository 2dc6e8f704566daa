"""The labelled queries that a model supplies for training the ranker."""

from typing import NamedTuple

import numpy as np


class RankingExamples(NamedTuple):
    """A batch of queries with their relevant items. The first dimension of every array is the query."""

    user_inputs: list[np.ndarray]  # the model's inputs, in the order of `signatures.USER_INPUTS`
    query_times: np.ndarray  # epoch seconds; 0 means directly after the history
    relevant_items: np.ndarray  # [query_count, max_items]: raw item ids, padded with ""
    in_next_order: np.ndarray  # [query_count, max_items]: whether each relevant item is in the user's next order
    weights: np.ndarray
    is_discovery: np.ndarray  # if true, the query trains only the order of items that are not in the history
    user_hashes: np.ndarray  # assign whole users to the ranker's training or validation set
    is_held_out: bool  # whether the paper's network was trained without these queries' events
