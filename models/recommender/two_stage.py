"""The two-stage recommender: retrieve candidates, then rank them. Every model's personalized signatures use it.

the network's top k, history items, their neighbours and trending items  →  candidates
candidates  →  features  →  ranker  →  business rules  →  the top k, each with its reason
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from facetrec.config.ranker import RankerSettings
from facetrec.models.base.array_module import create_array_variable
from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import (
    MASKED_SCORE,
    UserItemPairs,
    gather_or_unknown,
    gather_or_zeros,
    is_unmasked,
    pad_by_user,
)
from facetrec.models.base.tracing import fill_default_options, trace_function
from facetrec.models.ranker import batch_keys
from facetrec.models.ranker.features import FeatureExtractor, Scorers
from facetrec.models.ranker.network import Ranker, compute_query_features
from facetrec.models.recommender import business_rules, eligibility, embed_keys
from facetrec.models.recommender.non_personalized import NonPersonalizedRecommender
from facetrec.models.recommender.outputs import (
    Outputs,
    build_ranked_outputs,
    resolve_exclude_modes,
    sort_top_k,
    validate_k,
)
from facetrec.models.recommender.reasons import EventFeedback, Reasons, find_reasons
from facetrec.models.retrieval.candidates import Candidates
from facetrec.models.retrieval.filters import ItemFilters
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.ivf_index import IvfIndex
from facetrec.models.retrieval.request_id_map import RequestIdMap
from facetrec.models.retrieval.top_k import ApproximateTopK, BruteForceTopK, RetrievalQuery, compute_all_logits
from facetrec.models.scorers.history import HistoryBatch
from facetrec.schema.signatures import CANDIDATE_SOURCES, OPTION_INPUTS, SIGNATURES, USER_INPUTS

_UNKNOWN_ITEM_LOG_PROBABILITY = -100.0  # without a ranker, for an item that the network's softmax doesn't cover


class QueryContext(NamedTuple):
    """What a model derives from the user inputs of a batch."""

    history: HistoryBatch
    event_behaviors: tf.Tensor  # [event_count]: the name of each event's behaviour
    feedback: EventFeedback
    query_embeddings: tf.Tensor  # [batch_size, embedding_dim]: the product with an item's embedding is its logit
    id_map: RequestIdMap
    exclusions_by_mode: dict[str, UserItemPairs]  # the pairs that each `exclude` mode except "none" leaves out
    # Maps pairs and their log probabilities to the scores by which they are ranked.
    adjust_scores: Callable[[UserItemPairs, tf.Tensor], tf.Tensor]


class RankingStage(NamedTuple):
    scorers: Scorers
    ranker: Ranker


class NewItemEmbeddings(NamedTuple):
    """What a model derives from the attributes of items that were added after its training."""

    item_embeddings: tf.Tensor  # [item_count, embedding_dim], not yet centred
    unit_embeddings: tf.Tensor
    term_indices: tf.Tensor  # [item_count, n]: their columns of the scorers' term counts, padded with -1
    model_arrays: Outputs  # their rows of the model's own arrays, under the names in `embed_keys`


class TwoStageRecommender(NonPersonalizedRecommender):
    """The base class of the models' recommenders, which implement `build_query_context` and `embed_new_items`.

    `item_embeddings` is the network's [item_count, embedding_dim] output table. Without a `ranking_stage`, the
    network's softmax is the probability by which items are ranked.
    """

    model_name: str
    default_exclude_mode: str

    def __init__(
        self,
        item_table: ItemTable,
        item_embeddings: np.ndarray,
        unit_embeddings: np.ndarray,
        ranking_stage: RankingStage | None,
        settings: RankerSettings,
    ) -> None:
        super().__init__(item_table, unit_embeddings)
        self.network_candidate_count = settings.candidates
        self._ranking_stage = ranking_stage
        # Centring doesn't change a softmax, and it makes the logits of different users comparable.
        mean_embedding = item_embeddings[1:].mean(0, keepdims=True)
        centred_embeddings = np.r_[0 * mean_embedding, item_embeddings[1:] - mean_embedding]
        log_boosts = item_table.log_boosts.numpy()
        # The log boosts are a last column, which saves a pass over all the scores.
        self.item_embeddings = create_array_variable(np.c_[centred_embeddings, log_boosts])
        self.mean_item_embedding = create_array_variable(mean_embedding)
        self.ivf_index = None
        if self.has_ranker and len(item_embeddings) > settings.index_above:
            self.ivf_index = IvfIndex(centred_embeddings, log_boosts, settings.scanned)

    @property
    def has_ranker(self) -> bool:
        return self._ranking_stage is not None

    @property
    def ranking_stage(self) -> RankingStage:
        """The scorers and the ranker. Read this only if `has_ranker` is true."""
        assert self._ranking_stage is not None
        return self._ranking_stage

    @property
    def ranker_weights(self) -> list[tf.Variable]:
        """The ranker's weights, in their stored order."""
        return self.ranking_stage.ranker.get_stored_weights()

    def trace_shared_functions(self) -> None:
        """Trace the functions that several signatures call. The ranker must already be trained."""
        super().trace_shared_functions()
        signatures = SIGNATURES[self.model_name]
        self._traced_recommend = trace_function(self._recommend, signatures["recommend_at"])
        self._traced_rank = trace_function(self._rank, signatures["rank_at"])

    # The methods that a model implements.

    def build_query_context(
        self, user_inputs: list[tf.Tensor], query_times: tf.Tensor, extra_item_ids: tf.Tensor
    ) -> QueryContext:
        """Encode a batch of users.

        `user_inputs` are the model's `USER_INPUTS` in order, and `query_times` is the `now` input. `extra_item_ids`
        [n] are further items, known or not, that need an index in the context's `id_map`.
        """
        raise NotImplementedError

    def embed_new_items(self, **attributes: tf.Tensor) -> NewItemEmbeddings:
        """Embed items from their `ITEM_ATTRIBUTE_INPUTS`, each [item_count]."""
        raise NotImplementedError

    def convert_scores(self, outputs: Outputs) -> Outputs:
        """Convert the `scores` of ranked `outputs` from the scale of the ranking to the scale that callers receive."""
        return outputs

    # Signatures. Their names and the names of their parameters are stored.

    def recommend(self, **inputs: tf.Tensor) -> Outputs:
        outputs = self._traced_recommend(**fill_default_options(inputs, OPTION_INPUTS))
        return {name: outputs[name] for name in ("items", "scores")}

    recommend_filtered = recommend

    def recommend_at(self, **inputs: tf.Tensor) -> Outputs:
        """Recommend with every option, and return the reasons too."""
        outputs = self._traced_recommend(**inputs)
        return {name: values for name, values in outputs.items() if name != "repeat_share"}

    def retrieve(self, **inputs: tf.Tensor) -> Outputs:
        """Return the top k of the paper's network alone, with its logits as scores."""
        inputs = fill_default_options(inputs, OPTION_INPUTS)
        context = self._build_context_from_inputs(inputs)
        query, _ = self._build_retrieval_query(context, inputs, validate_k(inputs["k"]))
        top_k = self.search_top_k(query)
        return build_ranked_outputs(context.id_map.convert_to_ids(top_k.item_indices), top_k.logits, inputs["k"])

    def rank(self, **inputs: tf.Tensor) -> Outputs:
        return self._traced_rank(**inputs, now=tf.zeros(tf.shape(inputs["candidates"])[:1], tf.int64))

    def rank_at(self, **inputs: tf.Tensor) -> Outputs:
        """Rank `candidates` [batch_size, n]. One that is not in the catalogue is scored as having no attributes."""
        return self._traced_rank(**inputs)

    def embed(self, **attributes: tf.Tensor) -> Outputs:
        """Return new items' rows of each array that has a row for each item. A refresh appends them."""
        new_items = self.embed_new_items(**attributes)
        centred_embeddings = new_items.item_embeddings - self.mean_item_embedding
        outputs = {
            embed_keys.ITEM_EMBEDDINGS: tf.pad(centred_embeddings, [[0, 0], [0, 1]]),  # the refresh sets the boost
            embed_keys.UNIT_EMBEDDINGS: new_items.unit_embeddings,
        }
        if self.has_ranker:
            content_svd = self.ranking_stage.scorers.content_svd
            outputs[embed_keys.CONTENT_SVD_EMBEDDINGS] = content_svd.embed_items(new_items.term_indices)
        return outputs | new_items.model_arrays

    # The steps that the signatures share with the ranker's training.

    def build_feature_extractor(self, context: QueryContext) -> FeatureExtractor | None:
        """Apply the scorers to the context's histories. Return None without a ranker."""
        if not self.has_ranker:
            return None
        return FeatureExtractor(self.ranking_stage.scorers, self.item_table.attributes, context.history)

    def search_top_k(self, query: RetrievalQuery) -> BruteForceTopK | ApproximateTopK:
        """Find the network's best items, through the IVF index if there is one."""
        if self.ivf_index is not None:
            return ApproximateTopK(self.item_table, self.item_embeddings, self.ivf_index, query)
        return BruteForceTopK(self.item_table, self.item_embeddings, query)

    def build_ranker_inputs(
        self, context: QueryContext, feature_extractor: FeatureExtractor, pairs: UserItemPairs
    ) -> dict[str, tf.Tensor]:
        """Return the inputs of `Ranker.predict_log_probabilities` for distinct `pairs`."""
        features, in_history = feature_extractor.collect_features(pairs)
        # The network is trained on a user's first event with each item, so it says nothing of the history's items.
        has_network_logit = ~in_history & self.item_table.contains(pairs.item_indices)
        ranker_inputs = {
            batch_keys.FEATURES: features,
            batch_keys.NETWORK_LOGIT: self._compute_network_logits(context, pairs),
            batch_keys.HAS_NETWORK_LOGIT: cast_to_float(has_network_logit),
            batch_keys.IN_HISTORY: in_history,
        }
        return ranker_inputs | compute_query_features(context.history, pairs.user_indices)

    def _recommend(self, **inputs: tf.Tensor) -> Outputs:
        """Return the outputs of `recommend_at`, and `repeat_share` [batch_size] for `explain`."""
        context = self._build_context_from_inputs(inputs)
        history = context.history
        feature_extractor = self.build_feature_extractor(context)
        candidates = self._generate_candidates(context, feature_extractor, inputs)
        pairs = candidates.pairs
        scores, in_history = self._score_pairs(context, feature_extractor, pairs)
        pair_indices, top_scores, is_padding = self._select_top_pairs(pairs, scores, history.batch_size, inputs)

        item_indices = gather_or_zeros(pairs.item_indices, pair_indices)
        outputs = self.convert_scores(
            {"items": context.id_map.convert_to_ids(item_indices), "scores": tf.where(is_padding, 0.0, top_scores)}
        )
        reasons = find_reasons(
            history,
            context.feedback,
            feature_extractor,
            self.item_table,
            self.unit_embeddings,
            item_indices=tf.where(is_padding, -1, item_indices),
            source_indices=gather_or_zeros(candidates.source_indices, pair_indices),
        )
        repeat_shares = _compute_repeat_shares(pairs, scores, in_history, history.batch_size)
        return outputs | _build_reason_outputs(context, reasons, is_padding) | {"repeat_share": repeat_shares}

    def _rank(self, candidates: tf.Tensor, **inputs: tf.Tensor) -> Outputs:
        context = self._build_context_from_inputs(inputs, extra_item_ids=tf.reshape(candidates, [-1]))
        pairs, _ = UserItemPairs.from_padded(context.id_map.convert_to_indices(candidates)).deduplicate()
        scores, _ = self._score_pairs(context, self.build_feature_extractor(context), pairs)

        batch_size = context.history.batch_size
        item_ids = pad_by_user(context.id_map.convert_to_ids(pairs.item_indices), pairs.user_indices, batch_size, "")
        padded_scores = pad_by_user(self._add_boosts(pairs, scores), pairs.user_indices, batch_size, MASKED_SCORE)
        return self.convert_scores(build_ranked_outputs(item_ids, padded_scores))

    def _build_context_from_inputs(
        self, inputs: dict[str, tf.Tensor], extra_item_ids: tf.Tensor | None = None
    ) -> QueryContext:
        if extra_item_ids is None:
            extra_item_ids = tf.zeros([0], tf.string)
        user_inputs = [inputs[name] for name in USER_INPUTS[self.model_name]]
        return self.build_query_context(user_inputs, inputs["now"], extra_item_ids)

    def _build_retrieval_query(
        self, context: QueryContext, inputs: dict[str, tf.Tensor], candidate_counts: tf.Tensor
    ) -> tuple[RetrievalQuery, UserItemPairs]:
        """Return the query for the network's top k, and the eligible history items that are not in the item table."""
        exclude_modes = resolve_exclude_modes(inputs["exclude"], self.default_exclude_mode)
        exclusions = eligibility.collect_exclusions(self.item_table, context.exclusions_by_mode, exclude_modes)
        filters = ItemFilters.from_inputs(inputs)
        known_exclusions = eligibility.select_known_items(self.item_table, exclusions)
        eligible_unknown_pairs = eligibility.find_eligible_unknown_items(
            self.item_table, context.id_map, context.history.pairs, exclusions, filters
        )
        query = RetrievalQuery(context.query_embeddings, candidate_counts, known_exclusions, filters)
        return query, eligible_unknown_pairs

    def _generate_candidates(
        self, context: QueryContext, feature_extractor: FeatureExtractor | None, inputs: dict[str, tf.Tensor]
    ) -> Candidates:
        """Return the eligible candidates of all sources. The network's alone are enough to fill a list of `k`."""
        candidate_counts = business_rules.compute_candidate_counts(inputs, self.network_candidate_count)
        query, eligible_unknown_pairs = self._build_retrieval_query(context, inputs, candidate_counts)
        top_k = self.search_top_k(query)
        logits = business_rules.truncate_scores(top_k.logits, candidate_counts)
        source_lists = [tf.where(is_unmasked(logits), top_k.item_indices, -1)]
        if feature_extractor is not None:
            is_eligible = partial(eligibility.check_eligibility, self.item_table, top_k, eligible_unknown_pairs)
            source_lists += feature_extractor.generate_candidates(is_eligible)
        return Candidates.from_source_lists(source_lists)

    def _score_pairs(
        self, context: QueryContext, feature_extractor: FeatureExtractor | None, pairs: UserItemPairs
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return each pair's score before boosts, and whether its item is in the history (never, without a ranker)."""
        if feature_extractor is None:
            log_probabilities = self._compute_softmax_log_probabilities(context, pairs)
            in_history = tf.zeros_like(log_probabilities, tf.bool)
        else:
            ranker_inputs = self.build_ranker_inputs(context, feature_extractor, pairs)
            log_probabilities = self.ranking_stage.ranker.predict_log_probabilities(ranker_inputs)
            in_history = ranker_inputs[batch_keys.IN_HISTORY]
        return context.adjust_scores(pairs, log_probabilities), in_history

    def _select_top_pairs(
        self, pairs: UserItemPairs, scores: tf.Tensor, batch_size: tf.Tensor, inputs: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Sort each user's pairs by boosted score, apply the business rules, and keep the best `k`.

        Return three [batch_size, k] tensors: indices into `pairs` (-1 for padding), scores, and the padding mask.
        """
        padded_scores = pad_by_user(self._add_boosts(pairs, scores), pairs.user_indices, batch_size, MASKED_SCORE)
        padded_pair_indices = pad_by_user(tf.range(tf.size(scores)), pairs.user_indices, batch_size, -1)
        columns, sorted_scores, _ = sort_top_k(padded_scores)
        sorted_pair_indices = tf.gather(padded_pair_indices, columns, batch_dims=1)

        sorted_items = gather_or_zeros(pairs.item_indices, sorted_pair_indices)
        sorted_scores = business_rules.apply_rules(self.item_table, sorted_items, sorted_scores, inputs)
        columns, top_scores, is_padding = sort_top_k(sorted_scores, inputs["k"])
        top_pair_indices = tf.where(is_padding, -1, tf.gather(sorted_pair_indices, columns, batch_dims=1))
        return top_pair_indices, top_scores, is_padding

    def _compute_network_logits(self, context: QueryContext, pairs: UserItemPairs) -> tf.Tensor:
        """Return each pair's logit without its boost, whose column meets a zero in the query."""
        query_embeddings = tf.gather(tf.pad(context.query_embeddings, [[0, 0], [0, 1]]), pairs.user_indices)
        return tf.reduce_sum(gather_or_unknown(self.item_embeddings, pairs.item_indices) * query_embeddings, 1)

    def _compute_softmax_log_probabilities(self, context: QueryContext, pairs: UserItemPairs) -> tf.Tensor:
        log_normalizers = tf.reduce_logsumexp(compute_all_logits(self.item_embeddings, context.query_embeddings), 0)
        logits = self._compute_network_logits(context, pairs)
        log_probabilities = logits - tf.gather(log_normalizers, pairs.user_indices)
        return tf.where(self.item_table.contains(pairs.item_indices), log_probabilities, _UNKNOWN_ITEM_LOG_PROBABILITY)

    def _add_boosts(self, pairs: UserItemPairs, scores: tf.Tensor) -> tf.Tensor:
        """Add each item's log boost to `scores` [pair_count], which masks the unavailable items."""
        log_boosts = gather_or_unknown(self.item_table.log_boosts, pairs.item_indices)
        return scores + tf.where(self.item_table.contains(pairs.item_indices), log_boosts, 0.0)


def _build_reason_outputs(context: QueryContext, reasons: Reasons, is_padding: tf.Tensor) -> Outputs:
    source_item_indices = gather_or_zeros(context.history.item_indices, reasons.event_indices)
    return {
        "sources": tf.where(is_padding, "", tf.gather(CANDIDATE_SOURCES, reasons.source_indices)),
        "source_items": context.id_map.convert_to_ids(source_item_indices),
        "source_behaviors": tf.gather(tf.concat([[""], context.event_behaviors], 0), reasons.event_indices + 1),
        "intervals": reasons.interval_seconds,
    }


def _compute_repeat_shares(
    pairs: UserItemPairs, log_probabilities: tf.Tensor, in_history: tf.Tensor, batch_size: tf.Tensor
) -> tf.Tensor:
    """Return the share of the total probability of each user's candidates that falls on items of their history."""
    masks = tf.stack([cast_to_float(in_history), tf.ones_like(in_history, tf.float32)], 1)
    sums = tf.math.unsorted_segment_sum(tf.exp(log_probabilities)[:, None] * masks, pairs.user_indices, batch_size)
    return tf.math.divide_no_nan(sums[:, 0], sums[:, 1])
