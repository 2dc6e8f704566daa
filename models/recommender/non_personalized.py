"""The signatures that need no user: similar items, items that go with a cart, and trending items."""

import numpy as np
import tensorflow as tf

from facetrec.models.base.array_module import create_array_variable, gather_rows
from facetrec.models.base.sparse_ops import MASKED_SCORE, UserItemPairs, is_unmasked
from facetrec.models.base.tracing import fill_default_options, get_input_spec
from facetrec.models.recommender import business_rules
from facetrec.models.recommender.outputs import Outputs, sort_top_k
from facetrec.models.retrieval.filters import ItemFilters, mask_filtered_items
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.top_k import select_top_groups
from facetrec.models.scorers.co_purchase import CoPurchase
from facetrec.schema.signatures import NON_PERSONALIZED_OPTION_INPUTS


class NonPersonalizedRecommender:
    """Each signature scores the whole catalogue, and then applies the same filters and business rules.

    `unit_embeddings` is [item_count, embedding_dim], for cosine similarity. The caller must fit `co_purchase`, and
    call `trace_shared_functions` before any signature.
    """

    def __init__(self, item_table: ItemTable, unit_embeddings: np.ndarray) -> None:
        self.item_table = item_table
        self.co_purchase = CoPurchase()
        self.unit_embeddings = create_array_variable(unit_embeddings)

    def trace_shared_functions(self) -> None:
        """Trace the functions that several signatures call, so that the SavedModel holds one copy of each."""
        option_specs = {name: get_input_spec(name) for name in ("k", *NON_PERSONALIZED_OPTION_INPUTS)}
        self._traced_select_items = tf.function(self._select_items, autograph=False).get_concrete_function(
            tf.TensorSpec([None, None], tf.float32), tf.TensorSpec([None, None], tf.int32), option_specs
        )

    # Signatures. Their names and the names of their parameters are stored.

    def similar(self, **inputs: tf.Tensor) -> Outputs:
        outputs = self.similar_filtered(**fill_default_options(inputs, NON_PERSONALIZED_OPTION_INPUTS))
        return {name: outputs[name] for name in ("items", "scores")}

    def similar_filtered(self, item: tf.Tensor, **options: tf.Tensor) -> Outputs:
        """Rank items by their cosine with `item` [batch_size]. An unknown item gets an empty list.

        Boosts don't apply, because they would put a promoted item of any kind ahead of the real substitutes.
        """
        input_indices = self.item_table.lookup_indices(item)
        input_embeddings = gather_rows(self.unit_embeddings, tf.maximum(input_indices, 0))
        cosines = tf.matmul(self.unit_embeddings, input_embeddings, transpose_b=True)
        cosines = tf.where(input_indices < 0, MASKED_SCORE, cosines)
        item_indices, scores = self._traced_select_items(cosines, input_indices[:, None], options)
        scores = tf.minimum(scores, 1.0)  # rounding can give equal embeddings a cosine above 1
        return self._build_outputs(item_indices, scores, "similar", item[:, None])

    def together(self, given: tf.Tensor, **options: tf.Tensor) -> Outputs:
        """Rank items by their expected share of the rest of an order that holds the items `given` [batch_size, n].

        A cart without a known item gets the trending items.
        """
        # The extra column of padding keeps the tensor from being empty.
        cart_indices = tf.pad(self.item_table.lookup_indices(given), [[0, 0], [1, 0]], constant_values=-1)
        cart_items, _ = UserItemPairs.from_padded(cart_indices).deduplicate()
        shares, links = self.co_purchase.score_carts(
            cart_items, tf.shape(cart_indices)[0], self.item_table.category_ids
        )
        item_indices, scores = self._traced_select_items(self._apply_boosts(shares), cart_indices, options)
        # An item that is not for sale, such as postage, is the last choice as a source, and is never named.
        is_available = self.item_table.is_available(links.source_item_indices)
        links = links._replace(shares=tf.where(is_available, links.shares, -1.0))
        source_item_indices = links.find_source_items(item_indices)
        sources = tf.where(source_item_indices > 0, "together", "trending")
        source_item_indices = tf.where(self.item_table.is_available(source_item_indices), source_item_indices, 0)
        return self._build_outputs(item_indices, scores, sources, self.item_table.lookup_ids(source_item_indices))

    def trending(self, **options: tf.Tensor) -> Outputs:
        """Rank items by their share of recent sales."""
        batch_size = tf.size(options["k"])
        shares = self._apply_boosts(self.co_purchase.get_trending_shares(self.item_table.item_count)[:, None])
        shares = tf.tile(shares, [1, batch_size])
        item_indices, scores = self._traced_select_items(shares, tf.fill([batch_size, 1], -1), options)
        return self._build_outputs(item_indices, scores, "trending", "")

    def _apply_boosts(self, shares: tf.Tensor) -> tf.Tensor:
        """Multiply `shares` [item_count, batch_size] by each item's boost."""
        return shares * tf.exp(self.item_table.log_boosts[:, None])

    def _select_items(
        self, scores: tf.Tensor, input_indices: tf.Tensor, options: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the indices and the scores of each instance's `k` best items, both padded with 0.

        `scores` is [item_count, batch_size]. The items at `input_indices` [batch_size, n], which is padded with -1,
        are excluded with all their variants.
        """
        item_table = self.item_table
        scores = tf.where(is_unmasked(item_table.log_boosts[:, None]), scores, MASKED_SCORE)
        exclusions = item_table.expand_variants(UserItemPairs.from_padded(input_indices))
        scores = mask_filtered_items(item_table, scores, exclusions, ItemFilters.from_inputs(options))

        candidate_counts = business_rules.compute_candidate_counts(options, min_count=1)
        item_indices, scores = select_top_groups(item_table, scores, tf.maximum(tf.reduce_max(candidate_counts), 1))
        scores = business_rules.truncate_scores(scores, candidate_counts)
        scores = business_rules.apply_rules(item_table, item_indices, scores, options)
        columns, scores, is_padding = sort_top_k(scores, options["k"])
        item_indices = tf.gather(item_indices, columns, batch_dims=1)
        return tf.where(is_padding, 0, item_indices), tf.where(is_padding, 0.0, scores)

    def _build_outputs(
        self, item_indices: tf.Tensor, scores: tf.Tensor, sources: tf.Tensor | str, source_item_ids: tf.Tensor | str
    ) -> Outputs:
        """Return the items and their reasons. `sources` and `source_item_ids` broadcast to [batch_size, k]."""
        is_item = item_indices > 0
        return {
            "items": self.item_table.lookup_ids(item_indices),
            "scores": scores,
            "sources": tf.where(is_item, sources, ""),
            "source_items": tf.where(is_item, source_item_ids, ""),
            "source_behaviors": tf.fill(tf.shape(item_indices), ""),
            "intervals": tf.zeros_like(scores),
        }
