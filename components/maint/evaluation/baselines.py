"""MAINT's baselines for each task, with the same exclusions as the model's recommendations."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from facetrec.components.evaluate.baselines import RECENT_EVENT_COUNT, Baselines
from facetrec.components.evaluate.ranking_metrics import K
from facetrec.components.ingest import records
from facetrec.components.ingest.dataset import TRAIN, Dataset
from facetrec.components.maint.data.orders import BASKET_COLUMN, assign_baskets
from facetrec.components.maint.evaluation.test_set import EvaluationCases, HeldOutEvents
from facetrec.config.sources import EventSource
from facetrec.models.retrieval.item_table import encode_labels, find_first_variants
from facetrec.models.scorers.history import Interactions
from facetrec.models.scorers.repurchases import estimate_repurchasable
from facetrec.schema import columns as c

HALF_LIFE_HORIZONS = 4  # of a purchase, in the "usual items" baseline
# Rankings are longer than K, because exclusions shorten them.
NEIGHBOUR_RANKING_LENGTH = K + 4 * RECENT_EVENT_COUNT
CO_PURCHASE_RANKING_LENGTH = 10 * K
CART_FIRST_EVENT_COUNT = 10 * RECENT_EVENT_COUNT
UNKNOWN_ITEM = ""


class MaintBaselines:
    """Simple recommenders that are fitted on the training split. Their names are stored in the run's results."""

    def __init__(self, dataset: Dataset, source: EventSource, horizon_seconds: float) -> None:
        self.dataset = dataset
        self.source = source
        self.horizon_seconds = horizon_seconds
        # By behaviour: the (user, item) pairs with such an event, and those of them that were then purchased.
        self._pair_counts = pd.DataFrame(columns=["converted", "total"], dtype=float)
        self.baselines = Baselines(self._iterate_training_rows(), dataset.catalogue)
        self.conversion_rates = (self._pair_counts["converted"] / self._pair_counts["total"]).to_dict()
        self.is_repurchasable = self._estimate_repurchasable()

    def recommend(self, events: HeldOutEvents, cases: EvaluationCases, exclude: str) -> dict[str, list[list[str]]]:
        """Return each baseline's top K items for each case. `exclude` is a mode of the config's `events.exclude`."""
        baselines = self.baselines
        histories = list(map(slice, cases.history_starts, cases.history_ends))
        history_items = [events.items[history] for history in histories]
        rankings = {
            "popular": [baselines.popular_items] * len(histories),
            "trending": [baselines.trending_items] * len(histories),
            "item neighbours": baselines.rank_by_item_similarity(history_items, NEIGHBOUR_RANKING_LENGTH),
        }
        if exclude != "seen":
            rankings["usual items"] = [self._rank_by_frequency(events, history) for history in histories]
            rankings["cart first"] = [self._rank_by_conversion_rate(events, history) for history in histories]

        exclusions = [self._find_excluded_items(events, history, exclude) for history in histories]
        return {
            name: [
                baselines.select_top_k(ranking, K, excluded_items)
                for ranking, excluded_items in zip(case_rankings, exclusions, strict=True)
            ]
            for name, case_rankings in rankings.items()
        }

    def recommend_co_purchases(self, query_items: np.ndarray) -> list[list[str]]:
        """Return, for each of `query_items`, the K items that share the most training baskets with it."""
        item_ids = pd.Index(self.dataset.catalogue[c.ITEM].to_numpy())
        distinct_queries = pd.Index(pd.unique(query_items))
        counts = sparse.csr_matrix((len(distinct_queries), len(item_ids)), dtype=np.float32)
        for purchases in self._iterate_training_purchases():
            baskets = assign_baskets(purchases)
            counts += _build_basket_matrix(baskets, distinct_queries).T @ _build_basket_matrix(baskets, item_ids)

        recommendations = {}
        for item, (start, end) in zip(distinct_queries, pairwise(counts.indptr), strict=True):
            top_entries = np.argsort(-counts.data[start:end], kind="stable")[:CO_PURCHASE_RANKING_LENGTH]
            ranking = item_ids[counts.indices[start:end][top_entries]]
            recommendations[item] = self.baselines.select_top_k(ranking, K, self.baselines.expand_to_variants([item]))
        return [recommendations[item] for item in query_items]

    def _find_excluded_items(self, events: HeldOutEvents, history: slice, exclude: str) -> set[str]:
        items = events.items[history]
        if exclude == "none":
            return set()
        if exclude == "seen":
            return set(items)
        purchased_items = set(items[events.is_purchase[history]])
        excluded_items = set(items[np.isin(events.behaviors[history], self.source.exclude_behaviors)])
        if exclude == "bought":
            return purchased_items | excluded_items
        default = self.is_repurchasable[UNKNOWN_ITEM]
        excluded_items |= {item for item in purchased_items if not self.is_repurchasable.get(item, default)}
        return self.baselines.expand_to_variants(excluded_items)

    def _rank_by_frequency(self, events: HeldOutEvents, history: slice) -> list[str]:
        """Rank the history's items by their decayed number of purchases."""
        half_life_seconds = HALF_LIFE_HORIZONS * self.horizon_seconds
        return self.baselines.rank_history_items(
            events.items[history], events.timestamps[history], events.is_purchase[history], half_life_seconds
        )

    def _rank_by_conversion_rate(self, events: HeldOutEvents, history: slice) -> list[str]:
        """Rank the history's items by the highest conversion rate among their behaviours, and then newest first.

        Purchased items come last. In a log that has only purchases, this is the history in reverse order.
        """
        items = events.items[history][::-1][:CART_FIRST_EVENT_COUNT]
        behaviors = events.behaviors[history][::-1][:CART_FIRST_EVENT_COUNT]
        max_rates: dict[str, float] = {}
        for item, behavior in zip(items, behaviors, strict=True):
            max_rates[item] = max(max_rates.get(item, 0), self.conversion_rates.get(behavior, 0))
        purchased_items = set(items[behaviors == self.source.target])
        return sorted(max_rates, key=lambda item: (item in purchased_items, -max_rates[item]))

    def _iterate_training_rows(self) -> Iterator[pd.DataFrame]:
        """Yield the training partitions in the form that `Baselines` takes, and count conversions in the same pass."""
        for table in self.dataset.iterate_rows(TRAIN):
            rows = table.select([c.USER, c.ITEM, c.BEHAVIOR, c.TIMESTAMP]).to_pandas()
            rows["target"] = rows[c.BEHAVIOR] == self.source.target
            if not rows["target"].all():
                self._pair_counts = self._pair_counts.add(_count_conversions(rows, rows["target"]), fill_value=0)
            yield rows

    def _iterate_training_purchases(self) -> Iterator[pa.Table]:
        for rows in self.dataset.iterate_rows(TRAIN):
            yield rows.filter(pc.equal(rows[c.BEHAVIOR], self.source.target))

    def _estimate_repurchasable(self) -> dict[str, bool]:
        """Return whether each item, and `UNKNOWN_ITEM`, may be recommended again after its purchase."""
        catalogue = self.dataset.catalogue
        item_ids = np.r_[[UNKNOWN_ITEM], catalogue[c.ITEM].to_numpy()]
        groups = np.r_[[""], catalogue[c.GROUP].to_numpy()]
        categories = np.r_[[""], catalogue[c.CATEGORY].to_numpy()]
        purchases = (_build_interactions(rows, catalogue) for rows in self._iterate_training_purchases())
        is_repurchasable = estimate_repurchasable(purchases, find_first_variants(groups), encode_labels(categories))
        return dict(zip(item_ids, is_repurchasable, strict=True))


def _count_conversions(rows: pd.DataFrame, is_purchase: pd.Series) -> pd.DataFrame:
    """Count, for each other behaviour, its (user, item) pairs and those with a purchase at or after the first event."""
    purchase_times = rows[c.TIMESTAMP].where(is_purchase)
    last_purchase_times = purchase_times.groupby([rows[c.USER], rows[c.ITEM]]).transform("max")
    other_events = rows.assign(converted=rows[c.TIMESTAMP] <= last_purchase_times)[~is_purchase]
    first_events = other_events.drop_duplicates([c.USER, c.ITEM, c.BEHAVIOR])
    return first_events.groupby(c.BEHAVIOR)["converted"].agg(converted="sum", total="size")


def _build_basket_matrix(baskets: pd.DataFrame, item_ids: pd.Index) -> sparse.csr_matrix:
    """Return a matrix [basket number, index into `item_ids`] that is 1 where the basket contains the item."""
    item_indices = item_ids.get_indexer(baskets[c.ITEM])
    coordinates = (baskets[BASKET_COLUMN], item_indices.clip(0))
    return sparse.csr_matrix((item_indices >= 0, coordinates), (len(baskets) + 1, len(item_ids)), np.float32)


def _build_interactions(purchases: pa.Table, catalogue: pa.Table) -> Interactions:
    """Encode `purchases`, with item indices that are 1 plus the row in `catalogue`."""
    user_indices = records.compute_user_indices(purchases)
    item_indices = 1 + pc.index_in(purchases[c.ITEM], catalogue[c.ITEM].combine_chunks()).to_numpy()
    return Interactions(
        user_indices=user_indices,
        item_indices=item_indices.astype(np.int32),
        behavior_indices=np.zeros_like(user_indices),
        timestamps=purchases[c.TIMESTAMP].to_numpy(),
        quantities=np.zeros_like(user_indices),
    )
