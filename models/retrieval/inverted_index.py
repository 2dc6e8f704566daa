"""Inverted indexes from a group of variants, a category or a brand to its items."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import tensorflow as tf

from facetrec.models.base.array_module import ArrayModule, gather_rows
from facetrec.models.base.assertions import assert_all_known
from facetrec.models.base.normalization import make_label_keys
from facetrec.models.base.sparse_ops import UserItemPairs, expand_ragged_ranges
from facetrec.models.retrieval.id_map import IdMap


class InvertedIndex(ArrayModule):
    """The items of each of `set_count` sets. `set_indices` and `item_indices` have an entry for each membership."""

    item_indices: tf.Variable  # [membership_count], sorted by set
    row_splits: tf.Variable  # [set_count + 1]

    def __init__(self, set_indices: np.ndarray, item_indices: np.ndarray, set_count: int) -> None:
        super().__init__()
        set_sizes = np.bincount(set_indices, minlength=set_count)
        self.store_arrays(
            item_indices=item_indices[np.argsort(set_indices, kind="stable")].astype(np.int32),
            row_splits=np.r_[0, np.cumsum(set_sizes)].astype(np.int32),
        )

    def expand_sets(self, user_sets: UserItemPairs) -> UserItemPairs:
        """Replace each distinct pair of a user and a set index by that user's pairs with the set's items."""
        (user_indices, set_indices), _ = user_sets.deduplicate()
        pair_indices, membership_indices = expand_ragged_ranges(
            gather_rows(self.row_splits, set_indices), gather_rows(self.row_splits, set_indices + 1)
        )
        return UserItemPairs(tf.gather(user_indices, pair_indices), gather_rows(self.item_indices, membership_indices))


class LabelIndex(tf.Module):
    """Finds items by a name of their label, in any letter case.

    `labels` is [item_count], and `list_names` returns the names under which a label is found. `column` is what error
    messages call the label.
    """

    def __init__(self, column: str, labels: np.ndarray, list_names: Callable[[str], list[str]]) -> None:
        super().__init__()
        self.column = column
        item_label_indices, distinct_labels = pd.factorize(labels)
        names = pd.Series([list_names(label) for label in distinct_labels]).explode()  # indexed by label
        key_indices, keys = pd.factorize(make_label_keys(tf.constant(names.to_numpy(), tf.string)).numpy())
        item_labels = pd.DataFrame({"item": np.arange(len(labels)), "label": item_label_indices})
        memberships = item_labels.merge(pd.DataFrame({"label": names.index, "key": key_indices}))
        self.key_map = IdMap(keys)
        self.items_by_key = InvertedIndex(memberships["key"].to_numpy(), memberships["item"].to_numpy(), len(keys))

    def find_items(self, names: tf.Tensor) -> UserItemPairs:
        """Return each user's items under `names` [batch_size, n], padded with "". An unknown name fails the request."""
        key_indices = self.key_map.convert_to_indices(make_label_keys(names))
        assertion = assert_all_known(names, (key_indices >= 0) | (names == ""), f"No item has the {self.column}: ")
        with tf.control_dependencies([assertion]):
            return self.items_by_key.expand_sets(UserItemPairs.from_padded(tf.identity(key_indices)))
