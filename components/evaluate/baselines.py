"""Non-learned baselines (popular, trending, item-to-item, history items), fitted on the training split only.

They share no code with the models' scorers, so that a bug in a scorer can't also weaken the baseline that it must beat.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from facetrec.schema import columns as c

MAX_ITEM_COUNT = 20_000  # in the popular and trending rankings, and in the similarity matrix
NEIGHBOUR_COUNT = 50  # for each item
RECENT_EVENT_COUNT = 50  # each user's latest events, from which similarities are computed and queried
MAX_SIMILARITY_EVENT_COUNT = 1_000_000  # no further partition is added to the similarities once they have this many
TRENDING_HALF_LIFE = 0.05  # as a fraction of the target events, in time order
NON_TARGET_WEIGHT = 0.1  # of an event in a user's history, relative to a purchase

_SIMILARITY_SHRINKAGE = 3.0  # added to each item's user count, which lowers the similarities of rare items
_SIMILARITY_BLOCK_SIZE = 2000  # rows of the similarity matrix that are computed together
_MAX_HALF_LIVES = 500  # so that the weight of an old event doesn't underflow to 0


class Baselines:
    """Baseline rankings. `select_top_k` applies the business rules of a served list to any of them.

    Each of `train_partitions` holds all training rows of its users in time order, with the columns `user`, `item`,
    `timestamp` and a boolean `target`. `catalogue` is sorted by descending event count.
    """

    def __init__(self, train_partitions: Iterable[pd.DataFrame], catalogue: pa.Table) -> None:
        items = catalogue.select([c.ITEM, c.AVAILABLE, c.GROUP]).to_pandas().set_index(c.ITEM)
        self._unavailable_items = set(items.index[~items[c.AVAILABLE]])
        self._group_by_item = items[c.GROUP][items[c.GROUP] != ""].to_dict()
        self._items_by_group = defaultdict(list)
        for item, group in self._group_by_item.items():
            self._items_by_group[group].append(item)
        self._frequent_items = items.index[:MAX_ITEM_COUNT]

        sales = pd.DataFrame(0.0, index=items.index, columns=["popular", "trending"])
        interactions: list[sparse.csr_matrix] = []
        for rows in train_partitions:
            sales = sales.add(_count_sales(rows), fill_value=0)
            if sum(matrix.nnz for matrix in interactions) < MAX_SIMILARITY_EVENT_COUNT:
                recent_rows = rows.groupby(c.USER).tail(RECENT_EVENT_COUNT)
                user_indices, users = pd.factorize(recent_rows[c.USER])
                interactions.append(self._build_interaction_matrix(user_indices, recent_rows[c.ITEM], len(users)))

        # The catalogue's order breaks ties between equal sales.
        available_sales = sales.reindex(items.index)[items[c.AVAILABLE]]
        self.popular_items = _rank_by_score(available_sales["popular"])
        self.trending_items = _rank_by_score(available_sales["trending"])
        self._similarities = _compute_item_similarities(sparse.vstack(interactions, "csr"))

    def select_top_k(self, ranking: Iterable[str], k: int, excluded_items: Collection[str] = ()) -> list[str]:
        """Return the first `k` items of `ranking` that are available and not excluded, at most one of each group.

        If `ranking` has too few, trending items follow.
        """
        selected_by_group: dict[object, str] = {}
        for item in chain(ranking, self.trending_items):
            if item in self._unavailable_items or item in excluded_items:
                continue
            # The key of an item without a group is a tuple, so that it can't equal a group's name.
            group_key = self._group_by_item.get(item) or (item,)
            selected_by_group.setdefault(group_key, item)
            if len(selected_by_group) == k:
                break
        return list(selected_by_group.values())

    def expand_to_variants(self, items: Collection[str]) -> set[str]:
        """Return `items` together with every item that shares a group with one of them."""
        variants = (self._items_by_group.get(self._group_by_item.get(item), ()) for item in items)
        return set(items).union(*variants)

    def rank_history_items(
        self, items: Sequence[str], timestamps: np.ndarray, is_target: np.ndarray, half_life: float
    ) -> list[str]:
        """Rank the distinct items of one user's history by their exponentially decayed purchase count.

        The first three arguments have one entry for each event. `half_life` is in the unit of `timestamps`.
        """
        ages = timestamps.max(initial=0) - timestamps
        weights = np.where(is_target, 1, NON_TARGET_WEIGHT) * 0.5 ** np.minimum(ages / half_life, _MAX_HALF_LIVES)
        item_indices, distinct_items = pd.factorize(np.asarray(items, object))
        scores = np.bincount(item_indices, weights)
        return distinct_items[np.argsort(-scores, kind="stable")].tolist()

    def rank_by_item_similarity(self, histories: Sequence[Sequence[str]], count: int) -> list[list[str]]:
        """Return for each history at most `count` items, by the sum of their similarities to its recent items."""
        recent_items = [list(items[-RECENT_EVENT_COUNT:]) for items in histories]
        user_indices = np.repeat(np.arange(len(histories)), [len(items) for items in recent_items])
        queries = self._build_interaction_matrix(user_indices, list(chain(*recent_items)), len(histories))
        scores = queries @ self._similarities
        item_ids = self._frequent_items.to_numpy()
        rankings = []
        for start, end in pairwise(scores.indptr):
            order = np.argsort(-scores.data[start:end], kind="stable")[:count]
            rankings.append(item_ids[scores.indices[start:end][order]].tolist())
        return rankings

    def _build_interaction_matrix(
        self, user_indices: np.ndarray, items: Sequence[str], user_count: int
    ) -> sparse.csr_matrix:
        """Return a binary [user_count, frequent_item_count] matrix, from each event's user index and item id."""
        item_indices = self._frequent_items.get_indexer(items)
        is_frequent = item_indices >= 0
        coordinates = (user_indices[is_frequent], item_indices[is_frequent])
        values = np.ones(np.count_nonzero(is_frequent), np.float32)
        return sparse.csr_matrix((values, coordinates), (user_count, len(self._frequent_items))).sign()


def _count_sales(rows: pd.DataFrame) -> pd.DataFrame:
    """Return each item's number of buyers as `popular`, and the same count decayed by recency as `trending`."""
    purchases = rows[rows["target"]].drop_duplicates([c.USER, c.ITEM], keep="last")
    relative_ages = 1 - purchases[c.TIMESTAMP].rank(pct=True)
    decay = 0.5 ** (relative_ages / TRENDING_HALF_LIFE)
    return purchases.assign(popular=1, trending=decay).groupby(c.ITEM)[["popular", "trending"]].sum()


def _rank_by_score(scores: pd.Series) -> list[str]:
    return scores.sort_values(ascending=False, kind="stable").index[:MAX_ITEM_COUNT].tolist()


def _compute_item_similarities(interactions: sparse.csr_matrix) -> sparse.csr_matrix:
    """Return the shrunk cosine similarities [item_count, item_count] of binary `interactions` [user_count, item_count].

    Each row keeps its `NEIGHBOUR_COUNT` highest values, and the diagonal is 0.
    """
    inverse_norms = (interactions.getnnz(0) + _SIMILARITY_SHRINKAGE) ** -0.5
    user_items = interactions @ sparse.diags(inverse_norms, dtype=np.float32)
    item_users = user_items.T.tocsr()
    blocks = []
    for block_start in range(0, interactions.shape[1], _SIMILARITY_BLOCK_SIZE):
        block = item_users[block_start : block_start + _SIMILARITY_BLOCK_SIZE] @ user_items
        for item_index, (start, end) in enumerate(pairwise(block.indptr), block_start):
            similarities = block.data[start:end]  # a view, so the assignments change `block`
            similarities[block.indices[start:end] == item_index] = 0
            similarities[np.argsort(similarities)[:-NEIGHBOUR_COUNT]] = 0
        block.eliminate_zeros()
        blocks.append(block)
    return sparse.vstack(blocks, "csr")
