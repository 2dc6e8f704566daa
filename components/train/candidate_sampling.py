"""Sampling of the candidates that the ranker is trained on, with their features, labels and weights."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import UserItemPairs, find_true_indices, gather_or_zeros
from facetrec.models.base.tracing import get_input_spec
from facetrec.models.ranker import batch_keys
from facetrec.models.ranker.examples import RankingExamples
from facetrec.models.ranker.features import FeatureExtractor
from facetrec.models.recommender.two_stage import QueryContext, TwoStageRecommender
from facetrec.models.retrieval.candidates import Candidates
from facetrec.models.retrieval.top_k import RetrievalQuery
from facetrec.schema.signatures import CANDIDATE_SOURCES, USER_INPUTS

# A source's top n candidates are always sampled. The candidate at a later rank r, from 1, has the probability n / r.
ALWAYS_SAMPLED_COUNTS = {"network": 8, "history": 32, "neighbours": 8, "trending": 8}
UNIFORM_SAMPLE_COUNT = 12  # items that are drawn from the whole catalogue for each query


class SampledCandidates(NamedTuple):
    """The candidates of a batch of queries, sorted by query."""

    rows: dict[str, np.ndarray]  # arrays [candidate_count, ...] for all `batch_keys` except QUERY_INDEX
    # [query_count]
    candidate_counts: np.ndarray
    user_hashes: np.ndarray
    idle_seconds: np.ndarray  # since the user's last event


class _SampledTensors(NamedTuple):
    ranker_inputs: dict[str, tf.Tensor]
    query_indices: tf.Tensor  # [candidate_count]
    is_relevant: tf.Tensor  # [candidate_count]
    idle_seconds: tf.Tensor  # [query_count]


class CandidateSampler:
    """Samples all relevant items of a query, and each other item with a probability that is independent of them."""

    def __init__(self, recommender: TwoStageRecommender) -> None:
        self.recommender = recommender
        input_signature = [
            [get_input_spec(name) for name in USER_INPUTS[recommender.model_name]],
            get_input_spec("now"),
            get_input_spec("candidates"),
            tf.TensorSpec([None, None], tf.bool),
            tf.TensorSpec([], tf.bool),
            tf.TensorSpec([2], tf.int64),
        ]
        self._sample_function = tf.function(self._sample_tensors, input_signature=input_signature, autograph=False)

    def sample_candidates(self, examples: RankingExamples, seed: list[int]) -> SampledCandidates:
        """Sample with the current state of the scorers. `seed` is a pair of integers."""
        tensors = self._sample_function(
            examples.user_inputs,
            examples.query_times,
            examples.relevant_items,
            examples.in_next_order,
            examples.is_held_out,
            seed,
        )
        rows = {name: values.numpy() for name, values in tensors.ranker_inputs.items()}
        query_indices = tensors.query_indices.numpy()
        rows |= _compute_loss_weights(examples, query_indices, tensors.is_relevant.numpy(), rows[batch_keys.IN_HISTORY])
        candidate_counts = np.bincount(query_indices, minlength=len(examples.query_times))
        return SampledCandidates(rows, candidate_counts, examples.user_hashes, tensors.idle_seconds.numpy())

    def _sample_tensors(
        self,
        user_inputs: list[tf.Tensor],
        query_times: tf.Tensor,
        relevant_items: tf.Tensor,
        in_next_order: tf.Tensor,
        is_held_out: tf.Tensor,
        seed: tf.Tensor,
    ) -> _SampledTensors:
        recommender = self.recommender
        item_table = recommender.item_table
        context = recommender.build_query_context(user_inputs, query_times, tf.zeros([0], tf.string))
        feature_extractor = recommender.build_feature_extractor(context)
        assert feature_extractor

        retrieved_pairs, probabilities = self._retrieve_candidates(context, feature_extractor, is_held_out)
        seeds = tf.random.split(seed)
        is_sampled = tf.random.stateless_uniform(tf.shape(probabilities), seeds[0]) < probabilities
        sampled_pairs = retrieved_pairs.gather(find_true_indices(is_sampled))
        uniform_shape = [context.history.batch_size, UNIFORM_SAMPLE_COUNT]
        uniform_items = tf.random.stateless_uniform(uniform_shape, seeds[1], 1, item_table.item_count, tf.int32)
        relevant_indices = context.id_map.convert_to_indices(relevant_items)
        relevant_pairs = UserItemPairs.from_padded(relevant_indices).deduplicate()[0]
        next_order_pairs = UserItemPairs.from_padded(tf.where(in_next_order, relevant_indices, -1)).deduplicate()[0]

        pairs = UserItemPairs.concat([sampled_pairs, UserItemPairs.from_padded(uniform_items), relevant_pairs])
        pairs = pairs.deduplicate()[0]
        pairs = pairs.gather(find_true_indices(item_table.is_available(pairs.item_indices)))
        pairs = pairs.gather(tf.argsort(pairs.user_indices))

        retrieval_probabilities = gather_or_zeros(probabilities, pairs.find_in(retrieved_pairs))
        uniform_probability = 1 - tf.exp(-UNIFORM_SAMPLE_COUNT / cast_to_float(item_table.item_count))
        sampling_probabilities = retrieval_probabilities + (1 - retrieval_probabilities) * uniform_probability

        inputs = recommender.build_ranker_inputs(context, feature_extractor, pairs)
        inputs |= {
            batch_keys.FEATURES: tf.cast(inputs[batch_keys.FEATURES], tf.float16),  # to halve the memory
            batch_keys.HAS_NETWORK_LOGIT: inputs[batch_keys.HAS_NETWORK_LOGIT] * cast_to_float(is_held_out),
            batch_keys.SAMPLING_OFFSET: -tf.math.log(sampling_probabilities),
            batch_keys.IN_NEXT_ORDER: cast_to_float(pairs.find_in(next_order_pairs) >= 0),
        }
        is_relevant = pairs.find_in(relevant_pairs) >= 0
        return _SampledTensors(inputs, pairs.user_indices, is_relevant, context.history.idle_seconds)

    def _retrieve_candidates(
        self, context: QueryContext, feature_extractor: FeatureExtractor, is_held_out: tf.Tensor
    ) -> tuple[UserItemPairs, tf.Tensor]:
        """Return the candidates of all sources, and each one's probability of being sampled.

        The network is a source only for held-out queries, because it has been trained on the labels of the others.
        """
        batch_size = context.history.batch_size

        def search_network_candidates() -> tf.Tensor:
            counts = tf.fill([batch_size], self.recommender.network_candidate_count)
            return self.recommender.search_top_k(RetrievalQuery(context.query_embeddings, counts)).item_indices

        network_items = tf.cond(is_held_out, search_network_candidates, lambda: tf.zeros([batch_size, 0], tf.int32))
        scorer_items = feature_extractor.generate_candidates(lambda pairs: pairs.item_indices > 0)
        candidates = Candidates.from_source_lists([network_items, *scorer_items])
        counts_by_source = [ALWAYS_SAMPLED_COUNTS[name] for name in CANDIDATE_SOURCES]
        ratios = tf.gather(counts_by_source, candidates.source_indices) / (1 + candidates.source_ranks)
        return candidates.pairs, tf.minimum(cast_to_float(ratios), 1)


def _compute_loss_weights(
    examples: RankingExamples, query_indices: np.ndarray, is_relevant: np.ndarray, in_history: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each candidate's weights in the softmax and sigmoid losses.

    A query's softmax weight is divided among its relevant items. A discovery query has no sigmoid loss, and its softmax
    omits the items of the history.
    """
    is_discovery = examples.is_discovery[query_indices]
    weights = examples.weights[query_indices].astype(np.float32)
    in_softmax = ~(is_discovery & in_history)
    is_positive = is_relevant & in_softmax
    positive_counts = np.bincount(query_indices, is_positive, len(examples.query_times)).astype(np.float32)
    return {
        batch_keys.IN_SOFTMAX: in_softmax.astype(np.float32),
        batch_keys.SOFTMAX_WEIGHT: weights * is_positive / np.maximum(positive_counts[query_indices], 1),
        batch_keys.SIGMOID_WEIGHT: weights * ~is_discovery,
    }
