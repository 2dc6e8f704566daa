"""Which items a request may be recommended, given its `exclude` mode and its filters."""

from collections.abc import Mapping

import tensorflow as tf

from facetrec.models.base.sparse_ops import UserItemPairs
from facetrec.models.retrieval.filters import ItemFilters
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.request_id_map import RequestIdMap
from facetrec.models.retrieval.top_k import ApproximateTopK, BruteForceTopK


def collect_exclusions(
    item_table: ItemTable, exclusions_by_mode: Mapping[str, UserItemPairs], exclude_modes: tf.Tensor
) -> UserItemPairs:
    """Return each user's pairs under their own entry of `exclude_modes` [batch_size].

    The mode "auto" also excludes the variants of its items. The result may hold items that are not in the table.
    """
    selected_pairs = {
        mode: pairs.select(tf.gather(exclude_modes == mode, pairs.user_indices))
        for mode, pairs in exclusions_by_mode.items()
    }
    variants = item_table.expand_variants(select_known_items(item_table, selected_pairs["auto"]))
    return UserItemPairs.concat([*selected_pairs.values(), variants])


def select_known_items(item_table: ItemTable, pairs: UserItemPairs) -> UserItemPairs:
    """Return the pairs whose item is in the table."""
    return pairs.select(item_table.contains(pairs.item_indices))


def find_eligible_unknown_items(
    item_table: ItemTable,
    id_map: RequestIdMap,
    history_pairs: UserItemPairs,
    exclusions: UserItemPairs,
    filters: ItemFilters,
) -> UserItemPairs:
    """Return the distinct `history_pairs` that may be recommended although their item is not in the table.

    Only the id of such an item is known, so it fails every attribute filter. A complete catalogue rules it out.
    """

    def select_unknown_items(pairs: UserItemPairs) -> UserItemPairs:
        distinct_pairs, _ = pairs.select(pairs.item_indices >= item_table.item_count).deduplicate()
        return distinct_pairs

    blocked_pairs = UserItemPairs.from_padded(id_map.convert_to_indices(filters.blocked))
    excluded_pairs = select_unknown_items(UserItemPairs.concat([exclusions, blocked_pairs]))
    allowed_pairs = select_unknown_items(UserItemPairs.from_padded(id_map.convert_to_indices(filters.allowed)))
    pairs = select_unknown_items(history_pairs)

    is_allowed = (pairs.find_in(allowed_pairs) >= 0) | ~tf.gather(filters.has_allow_list(), pairs.user_indices)
    has_attribute_filter = tf.gather(filters.has_attribute_filter(), pairs.user_indices)
    passes_other_checks = (pairs.find_in(excluded_pairs) < 0) & ~has_attribute_filter & ~item_table.is_complete
    return pairs.select(is_allowed & passes_other_checks)


def check_eligibility(
    item_table: ItemTable,
    top_k: BruteForceTopK | ApproximateTopK,
    eligible_unknown_pairs: UserItemPairs,
    pairs: UserItemPairs,
) -> tf.Tensor:
    """Return whether each of `pairs` may be recommended. `top_k` decides for the items that are in the table."""
    known_item_indices = tf.where(item_table.contains(pairs.item_indices), pairs.item_indices, 0)
    is_eligible = top_k.is_eligible(UserItemPairs(pairs.user_indices, known_item_indices))
    unknown_coordinates = tf.where(pairs.item_indices >= item_table.item_count)
    is_eligible_unknown = pairs.gather(unknown_coordinates[:, 0]).find_in(eligible_unknown_pairs) >= 0
    return tf.tensor_scatter_nd_update(is_eligible, unknown_coordinates, is_eligible_unknown)
