"""The rules that remove items from a ranked list: one variant of each group, and caps on a category and a brand."""

from collections.abc import Mapping

import tensorflow as tf

from facetrec.models.base.sparse_ops import MASKED_SCORE, gather_or_unknown, is_unmasked
from facetrec.models.recommender.outputs import validate_k
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.schema.signatures import MAX_K


def compute_candidate_counts(inputs: Mapping[str, tf.Tensor], min_count: int) -> tf.Tensor:
    """Return how many candidates each instance of a signature's `inputs` needs: its `k`, and at least `min_count`.

    A cap may skip any number of items, so an instance with a cap gets `MAX_K`.
    """
    has_cap = tf.reduce_any(tf.stack(_get_caps(inputs)) > 0, 0)
    return tf.where(has_cap, MAX_K, tf.maximum(validate_k(inputs["k"]), min_count))


def truncate_scores(scores: tf.Tensor, candidate_counts: tf.Tensor) -> tf.Tensor:
    """Mask `scores` [batch_size, n] past each instance's count, so that its result doesn't depend on its batch."""
    return tf.where(tf.range(tf.shape(scores)[1]) < candidate_counts[:, None], scores, MASKED_SCORE)


def apply_rules(
    item_table: ItemTable, item_indices: tf.Tensor, scores: tf.Tensor, inputs: Mapping[str, tf.Tensor]
) -> tf.Tensor:
    """Mask the scores of each group's later variants, and of the items past a cap on their category or brand.

    `item_indices` and `scores` are [batch_size, n], best first. The caps are `max_per_category` and `max_per_brand`
    in a signature's `inputs`, where 0 means no cap.
    """
    scores = tf.where(item_table.mark_first_variants(item_indices), scores, MASKED_SCORE)
    category_ids = gather_or_unknown(item_table.category_ids, item_indices)
    brand_ids = gather_or_unknown(item_table.brand_ids, item_indices)
    label_ids = tf.stack([category_ids, brand_ids], 1)
    caps = tf.stack(_get_caps(inputs), 1)
    return tf.cond(tf.reduce_any(caps > 0), lambda: _apply_caps(scores, label_ids, caps), lambda: scores)


def _get_caps(inputs: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
    return [inputs["max_per_category"], inputs["max_per_brand"]]


def _apply_caps(scores: tf.Tensor, label_ids: tf.Tensor, caps: tf.Tensor) -> tf.Tensor:
    """Mask the items past a cap. `label_ids` is [batch_size, cap_count, n] and `caps` is [batch_size, cap_count].

    The positions are processed in order, so that an item which one cap rejects doesn't count towards another cap.
    """
    positions = tf.range(tf.shape(scores)[1])
    is_capped = (label_ids > 0) & (caps[..., None] > 0)

    def check_position(position: tf.Tensor, is_accepted: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        has_same_label = label_ids == label_ids[..., position, None]
        is_accepted_earlier = is_accepted & (positions < position)
        label_counts = tf.reduce_sum(tf.cast(has_same_label & is_accepted_earlier[:, None], tf.int32), 2)
        exceeds_cap = tf.reduce_any(is_capped[..., position] & (label_counts >= caps), 1, keepdims=True)
        return position + 1, is_accepted & ~(exceeds_cap & (positions == position))

    _, is_accepted = tf.while_loop(
        lambda position, _: position < tf.size(positions), check_position, (0, is_unmasked(scores))
    )
    return tf.where(is_accepted, scores, MASKED_SCORE)
