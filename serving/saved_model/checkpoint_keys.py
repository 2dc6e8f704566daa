"""The keys of a SavedModel's checkpoint, which are part of the stored format.

Each key is mapped to the Python attribute that holds its value. To rename an attribute, change the right-hand side.
A change on the left-hand side needs a new format version and a migration, because refresh and erasure edit the
checkpoints of versions that earlier releases pushed.
"""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import tensorflow as tf

WILDCARD = "/*"  # ends the key of a list or dict of variables, whose entries are stored under their index or name


class KeyGroup(NamedTuple):
    """Keys that a checkpoint holds either all or none of.

    Attribute paths start at the recommender. An optional group is stored if the attribute `condition` is truthy.
    """

    attribute_paths: Mapping[str, str]
    condition: str | None = None


ITEM_TABLE = KeyGroup(
    {
        "catalogue/ids": "item_table.item_ids",
        "catalogue/index/table": "item_table.id_map.table",
        "catalogue/complete": "item_table.is_complete",
        "catalogue/lift": "item_table.log_boosts",
        "catalogue/price": "item_table.prices",
        "catalogue/category": "item_table.category_ids",
        "catalogue/brand": "item_table.brand_ids",
        "catalogue/family": "item_table.group_ids",
        "catalogue/groups": "item_table.first_variant_indices",
        "catalogue/enough": "item_table.cumulative_group_sizes",
        "catalogue/variants/rows": "item_table.variant_index.item_indices",
        "catalogue/variants/starts": "item_table.variant_index.row_splits",
        "catalogue/in_category/index/table": "item_table.category_index.key_map.table",
        "catalogue/in_category/members/rows": "item_table.category_index.items_by_key.item_indices",
        "catalogue/in_category/members/starts": "item_table.category_index.items_by_key.row_splits",
        "catalogue/of_brand/index/table": "item_table.brand_index.key_map.table",
        "catalogue/of_brand/members/rows": "item_table.brand_index.items_by_key.item_indices",
        "catalogue/of_brand/members/starts": "item_table.brand_index.items_by_key.row_splits",
    }
)
RETRIEVAL = KeyGroup(
    {
        "outputs": "item_embeddings",
        "centre": "mean_item_embedding",
        "directions": "unit_embeddings",
        "encoder/resources/*": "encoder.resources",
        "complements/spans": "co_purchase.link_ranges",
        "complements/items": "co_purchase.linked_item_indices",
        "complements/shares": "co_purchase.link_shares",
        "complements/category_rows": "co_purchase.category_row_indices",
        "complements/doubt": "co_purchase.fallback_weights",
        "complements/heat": "co_purchase.trending_shares",
    }
)
IVF_INDEX = KeyGroup(
    {
        "clusters/blocks": "ivf_index.blocks",
        "clusters/summaries": "ivf_index.block_statistics",
        "clusters/lift": "ivf_index.max_log_boosts",
    },
    condition="ivf_index",
)
RANKING = KeyGroup(
    {
        "ranker_weights/*": "ranker_weights",
        "scorers/popularity/sales": "ranking_stage.scorers.popularity.sales_features",
        "scorers/popularity/touches": "ranking_stage.scorers.popularity.interaction_features",
        "scorers/popularity/trending": "ranking_stage.scorers.popularity.trending_item_indices",
        "scorers/neighbours/spans": "ranking_stage.scorers.item_to_item.link_ranges",
        "scorers/neighbours/items": "ranking_stage.scorers.item_to_item.neighbour_indices",
        "scorers/neighbours/values": "ranking_stage.scorers.item_to_item.link_features",
        "scorers/factors/vectors": "ranking_stage.scorers.collaborative_svd.embeddings",
        "scorers/factors/slots": "ranking_stage.scorers.collaborative_svd.embedding_indices",
        "scorers/content/vectors": "ranking_stage.scorers.content_svd.embeddings",
        "scorers/content/terms": "ranking_stage.scorers.content_svd.term_embeddings",
    },
    condition="has_ranker",
)
MAINT = KeyGroup(
    {
        "network_weights/*": "network_weights",
        "slots": "attribute_ids",
        "comes_back": "is_repurchasable",
        "leaves_back": "is_category_repurchasable",
    }
)
RATING_HISTORY = KeyGroup(
    {
        "rated/index/table": "rating_history.user_id_map.table",
        "rated/starts": "rating_history.row_splits",
        "rated/items": "rating_history.item_indices",
        "rated/high": "rating_history.is_high_rating",
        "rated/times": "rating_history.timestamps",
        "rated/end": "rating_history.end_time",
    }
)
RATING_PREDICTOR = KeyGroup(
    {
        "user_vectors": "predictor.network.user_tower.table",
        "predictor/weights/*": "predictor.network_weights",
        "predictor/item_vectors": "predictor.item_vectors",
        "predictor/item_weights": "predictor.item_attention_weights",
        "predictor/centres": "predictor.centroids",
    }
)
USER_PROFILES = KeyGroup(
    {
        "predictor/profiles": "predictor.profiles",
        "predictor/has_profile": "predictor.has_profile",
    },
    condition="predictor.has_profiles",
)
ALS_MODEL = KeyGroup(
    {
        "predictor/factors/users": "predictor.als.user_factors",
        "predictor/factors/items": "predictor.als.item_factors",
        "predictor/factors/attributes/*": "predictor.als.attribute_effects",
        "predictor/factors/neighbours/nearest": "predictor.als.residual_knn.neighbour_indices",
        "predictor/factors/neighbours/weights": "predictor.als.residual_knn.similarities",
        "predictor/factors/neighbours/keys": "predictor.als.residual_knn.keys",
        "predictor/factors/neighbours/residuals": "predictor.als.residual_knn.residuals",
    },
    condition="predictor.als",
)
NGRAM_MODEL = KeyGroup(
    {
        "predictor/ngrams/keys": "predictor.ngrams.keys",
        "predictor/ngrams/rarity": "predictor.ngrams.idf",
        "predictor/ngrams/weights": "predictor.ngrams.weights",
        "predictor/ngrams/users": "predictor.ngrams.user_biases",
        "predictor/ngrams/items": "predictor.ngrams.item_biases",
    },
    condition="predictor.ngrams",
)

_SHARED_GROUPS = (ITEM_TABLE, RETRIEVAL, IVF_INDEX, RANKING)
KEY_GROUPS = {
    "maint": (*_SHARED_GROUPS, MAINT),
    "mamf": (*_SHARED_GROUPS, RATING_HISTORY, RATING_PREDICTOR, USER_PROFILES, ALS_MODEL, NGRAM_MODEL),
}


def build_checkpoint_root(recommender: Any, groups: Iterable[KeyGroup]) -> tf.Module:
    """Return a module that tracks the variables and lookup tables of `recommender` under their stored keys.

    `tf.saved_model.save` refuses a signature that reads a variable without a key.
    """
    tree: dict[str, Any] = {}
    for group in groups:
        if group.condition and not attrgetter(group.condition)(recommender):
            continue
        for key, attribute_path in group.attribute_paths.items():
            *parent_names, leaf_name = key.removesuffix(WILDCARD).split("/")
            node = tree
            for name in parent_names:
                node = node.setdefault(name, {})
            node[leaf_name] = attrgetter(attribute_path)(recommender)

    root = tf.Module()
    for name, subtree in tree.items():
        setattr(root, name, subtree)
    return root
