"""The catalogue as the graph reads it: each item's id, availability, labels and price."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf

from facetrec.models.base.array_module import ArrayModule, gather_rows
from facetrec.models.base.sparse_ops import MASKED_SCORE, UserItemPairs, gather_or_unknown, is_unmasked
from facetrec.models.retrieval.id_map import IdMap
from facetrec.models.retrieval.inverted_index import InvertedIndex, LabelIndex
from facetrec.schema import columns as c
from facetrec.schema.normalization import list_category_names


class ItemAttributes(NamedTuple):
    """The [item_count] attributes that the ranker's features read. An id or a price of 0 means that it is missing."""

    category_ids: tf.Variable
    brand_ids: tf.Variable
    group_ids: tf.Variable
    prices: tf.Variable


class ItemTable(ArrayModule):
    """The items in the order of a model's scores. Index 0 is the unknown item, whose id is "".

    If the catalogue `is_complete`, an item that it lacks is never recommended. A refresh replaces every variable.
    """

    item_ids: tf.Variable
    is_complete: tf.Variable  # [1]
    log_boosts: tf.Variable  # added to a logit: the logarithm of the item's boost, or MASKED_SCORE if unavailable
    first_variant_indices: tf.Variable  # the index of the first item of each item's group
    cumulative_group_sizes: tf.Variable  # entry n - 1 is the total size of the n largest groups
    group_ids: tf.Variable
    category_ids: tf.Variable
    brand_ids: tf.Variable
    prices: tf.Variable

    def __init__(self, catalogue: pa.Table, is_complete: bool = False) -> None:
        super().__init__()
        item_ids, groups, categories, brands = (
            catalogue[column].fill_null("").to_numpy() for column in (c.ITEM, c.GROUP, c.CATEGORY, c.BRAND)
        )
        item_count = len(item_ids)
        first_variant_indices = find_first_variants(groups)
        descending_group_sizes = np.sort(np.bincount(first_variant_indices))[::-1]
        boosts = catalogue[c.BOOST].fill_null(0).to_numpy()
        log_boosts = np.log(np.where(boosts > 0, boosts, 1))

        self.id_map = IdMap(item_ids)
        self.variant_index = InvertedIndex(first_variant_indices, np.arange(item_count), item_count)
        self.category_index = LabelIndex(c.CATEGORY, categories, list_category_names)
        self.brand_index = LabelIndex(c.BRAND, brands, lambda brand: [brand])
        self.store_arrays(
            item_ids=item_ids,
            is_complete=np.array([is_complete]),
            log_boosts=np.where(catalogue[c.AVAILABLE].to_numpy(), log_boosts, MASKED_SCORE),
            first_variant_indices=first_variant_indices,
            cumulative_group_sizes=np.cumsum(descending_group_sizes, dtype=np.int32),
            group_ids=encode_labels(groups),
            category_ids=encode_labels(categories),
            brand_ids=encode_labels(brands),
            prices=catalogue[c.PRICE].fill_null(0).to_numpy(),
        )

    @property
    def item_count(self) -> tf.Tensor:
        return tf.shape(self.log_boosts)[0]

    @property
    def attributes(self) -> ItemAttributes:
        return ItemAttributes(self.category_ids, self.brand_ids, self.group_ids, self.prices)

    def lookup_indices(self, item_ids: tf.Tensor) -> tf.Tensor:
        """Return each item's index, or -1 for padding and for an item that is not in the table."""
        return self.id_map.convert_to_indices(item_ids)

    def lookup_ids(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Return the ids of items that are in the table. Index 0 gives the empty string."""
        return gather_rows(self.item_ids, item_indices)

    def contains(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Return whether each index is below `item_count`. `RequestIdMap` gives higher ones to unknown items."""
        return item_indices < self.item_count

    def is_available(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Return whether each item is available. An item that is not in the table counts as available."""
        return (item_indices >= self.item_count) | is_unmasked(gather_or_unknown(self.log_boosts, item_indices))

    def expand_variants(self, pairs: UserItemPairs) -> UserItemPairs:
        """Return each user's pairs with all variants of their items, which must be in the table."""
        group_indices = gather_rows(self.first_variant_indices, pairs.item_indices)
        return self.variant_index.expand_sets(UserItemPairs(pairs.user_indices, group_indices))

    def mark_first_variants(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Return a mask of the entries of `item_indices` [batch_size, n] that are their row's first of their group."""
        group_indices = tf.where(
            self.contains(item_indices), gather_or_unknown(self.first_variant_indices, item_indices), item_indices
        )
        user_groups, user_group_indices = UserItemPairs.from_padded(group_indices).deduplicate()
        positions = tf.range(tf.size(user_group_indices))
        first_positions = tf.math.unsorted_segment_min(positions, user_group_indices, user_groups.pair_count)
        return tf.reshape(tf.gather(first_positions, user_group_indices) == positions, tf.shape(item_indices))

    def get_search_depth(self, group_count: tf.Tensor) -> tf.Tensor:
        """Return a number of items that is certain to include `group_count` different groups."""
        index = tf.minimum(group_count, tf.size(self.cumulative_group_sizes)) - 1
        return gather_rows(self.cumulative_group_sizes, index)


def find_first_variants(groups: np.ndarray) -> np.ndarray:
    """Return the index of the first item of each item's group. An item whose group is "" gets its own index."""
    item_indices = pd.Series(np.arange(len(groups), dtype=np.int32))
    return np.where(groups == "", item_indices, item_indices.groupby(groups).transform("min"))


def encode_labels(labels: np.ndarray) -> np.ndarray:
    """Return a positive int32 id for each distinct string in `labels`, and 0 for the empty string."""
    label_indices, _ = pd.factorize(labels)
    return np.where(labels == "", 0, 1 + label_indices).astype(np.int32)
