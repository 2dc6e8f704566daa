"""The recommender around MAINT. A score is the probability that the item is in the user's next order."""

from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import tensorflow as tf

from facetrec.config.ranker import RankerSettings
from facetrec.config.sources import EventSource
from facetrec.models.base.array_module import create_array_variable, gather_rows
from facetrec.models.base.normalization import convert_to_seconds
from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import UserItemPairs, gather_or_unknown, pad_by_user
from facetrec.models.base.tracing import fill_default_options, trace_function
from facetrec.models.maint.encoder import MaintOutput
from facetrec.models.maint.network import Maint
from facetrec.models.recommender import embed_keys
from facetrec.models.recommender.encoder import TransformEncoder
from facetrec.models.recommender.examples import require_features
from facetrec.models.recommender.outputs import Outputs
from facetrec.models.recommender.reasons import EventFeedback
from facetrec.models.recommender.request_events import RequestEvents, build_sequence_batch
from facetrec.models.recommender.two_stage import NewItemEmbeddings, QueryContext, RankingStage, TwoStageRecommender
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.request_id_map import RequestIdMap
from facetrec.models.scorers.history import HistoryBatch
from facetrec.schema.behaviors import PURCHASE_NAMES, select_negative_behaviors
from facetrec.schema.signatures import DEFAULT_K, INPUT_SPECS, OPTION_INPUTS, USER_INPUTS

_HISTORY_INPUTS = USER_INPUTS["maint"]


class BehaviorSpec(NamedTuple):
    aliases: dict[str, str]  # each name that a request may use, and its canonical name
    modeled: list[str]  # the behaviours that the model was trained on. The others only affect the exclusions


class EncodeAttributesFn(Protocol):
    def __call__(self, **attributes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return items' attribute ids, [item_count, n] and padded with 0: those that the network reads, and all."""


class MaintRecommender(TwoStageRecommender):
    """Recommends from the history in a request.

    `is_repurchasable` [item_count] says whether the `exclude` mode "auto" may recommend an item again after a purchase.
    """

    model_name = "maint"

    def __init__(
        self,
        network: Maint,
        ranking_stage: RankingStage | None,
        encoder: TransformEncoder,
        encode_attributes: EncodeAttributesFn,
        item_table: ItemTable,
        is_repurchasable: np.ndarray,
        event_source: EventSource,
        behavior_spec: BehaviorSpec,
        ranker_settings: RankerSettings,
    ) -> None:
        item_embeddings = network.compute_item_embeddings().numpy()
        unit_embeddings = _compute_unit_embeddings(item_embeddings).numpy()
        super().__init__(item_table, item_embeddings, unit_embeddings, ranking_stage, ranker_settings)
        self.network = network
        # The SavedModel tracks only the variables. Tracking the Keras model would trace each of its layers again.
        self.network_weights = list(network.weights)
        self.encoder = encoder
        self.default_exclude_mode = event_source.exclude
        self._encode_attributes = encode_attributes
        self._event_source = event_source
        self._behavior_spec = behavior_spec

        attribute_ids = network.item_embedding.attribute_ids.numpy()
        attribute_count = network.item_embedding.attribute_embedding.table.shape[0]
        self.attribute_ids = create_array_variable(attribute_ids)
        self.is_repurchasable = create_array_variable(is_repurchasable)
        self.is_category_repurchasable = create_array_variable(
            _find_repurchasable_categories(is_repurchasable, attribute_ids[:, 0], attribute_count)
        )
        # This is traced once, for all signatures and for the ranker's training.
        self._traced_encode_histories = trace_function(self._encode_histories, _HISTORY_INPUTS)

    def build_query_context(
        self, user_inputs: list[tf.Tensor], query_times: tf.Tensor, extra_item_ids: tf.Tensor
    ) -> QueryContext:
        history_inputs = dict(zip(_HISTORY_INPUTS, user_inputs, strict=True))
        all_events, modeled_events, network_output = self._traced_encode_histories(**history_inputs)
        id_map = RequestIdMap(self.item_table, tf.concat([all_events.items, extra_item_ids], 0))
        user_embeddings = network_output.user_embeddings
        return QueryContext(
            exclusions_by_mode=self._find_exclusions(all_events, id_map),
            history=self._build_history_batch(modeled_events, id_map, query_times),
            event_behaviors=modeled_events.behaviors,
            feedback=self._build_feedback(all_events, modeled_events, id_map),
            query_embeddings=self.network.build_queries(user_embeddings, tf.ones_like(user_embeddings[:, 0])),
            id_map=id_map,
            adjust_scores=lambda _, log_probabilities: log_probabilities,
        )

    def embed_new_items(self, **attributes: tf.Tensor) -> NewItemEmbeddings:
        attribute_ids, all_attribute_ids = self._encode_attributes(**attributes)
        leaf_category_ids = attribute_ids[:, 0]
        unknown_item_indices = tf.zeros_like(leaf_category_ids)
        bias_offsets = cast_to_float(unknown_item_indices)
        item_embeddings = self.network.item_embedding.embed_outputs(unknown_item_indices, bias_offsets, attribute_ids)
        return NewItemEmbeddings(
            item_embeddings=item_embeddings,
            unit_embeddings=_compute_unit_embeddings(item_embeddings),
            term_indices=tf.where(all_attribute_ids > 0, all_attribute_ids, -1),
            model_arrays={
                embed_keys.ATTRIBUTE_IDS: attribute_ids,
                embed_keys.IS_REPURCHASABLE: gather_rows(self.is_category_repurchasable, leaf_category_ids),
            },
        )

    def convert_scores(self, outputs: Outputs) -> Outputs:
        """Convert log probabilities to probabilities."""
        return outputs | {"scores": tf.where(outputs["items"] == "", 0.0, tf.exp(outputs["scores"]))}

    def explain(self, items: tf.Tensor, behaviors: tf.Tensor, timestamps: tf.Tensor) -> Outputs:
        """Return the events that the network reads, its attention weights and gates, and the repeat share."""
        batch_size = tf.shape(items)[0]
        history_inputs = {"items": items, "behaviors": behaviors, "timestamps": timestamps}
        _, modeled_events, network_output = self._traced_encode_histories(**history_inputs)
        events = modeled_events.select_latest(self.network.max_length, batch_size)
        inputs = history_inputs | {"k": tf.ones([batch_size], tf.int32), "exclude": tf.fill([batch_size], "none")}
        recommendations = self._traced_recommend(**fill_default_options(inputs, OPTION_INPUTS))
        return {
            "items": pad_by_user(events.items, events.user_indices, batch_size, ""),
            "behaviors": pad_by_user(events.behaviors, events.user_indices, batch_size, ""),
            "attention": network_output.attention_weights,
            "gates": network_output.gates,
            "repeat_share": recommendations["repeat_share"],
        }

    def serving_default(self, examples: tf.Tensor) -> Outputs:
        """Recommend `DEFAULT_K` items for each serialized `tf.Example`, whose features are the history's lists."""
        features = {
            name: tf.io.FixedLenSequenceFeature([], INPUT_SPECS[name].dtype, allow_missing=True)
            for name in _HISTORY_INPUTS
        }
        history_inputs = tf.io.parse_example(require_features(examples, _HISTORY_INPUTS), features)
        return self.recommend(**history_inputs, k=tf.fill(tf.shape(examples), DEFAULT_K))

    def _encode_histories(
        self, items: tf.Tensor, behaviors: tf.Tensor, timestamps: tf.Tensor
    ) -> tuple[RequestEvents, RequestEvents, MaintOutput]:
        """Return all events of a request, those with a modeled behaviour, and the network's output for the latter."""
        all_events = RequestEvents.from_padded(items, behaviors, timestamps, self._behavior_spec.aliases)
        modeled_events = all_events.select(all_events.has_behavior(self._behavior_spec.modeled))
        item_indices = tf.maximum(self.item_table.lookup_indices(modeled_events.items), 0)
        sequences = build_sequence_batch(
            modeled_events._replace(items=item_indices),
            batch_size=tf.shape(items)[0],
            max_length=self.network.max_length,
            encoder=self.encoder,
            target_behavior=self._event_source.target,
        )
        # The network gathers from a tensor and not from the variable, for the reason that `gather_rows` gives.
        network_output = self.network.encode_sequences(sequences, attribute_ids=self.attribute_ids.value())
        return all_events, modeled_events, network_output

    def _find_exclusions(self, events: RequestEvents, id_map: RequestIdMap) -> dict[str, UserItemPairs]:
        """Return the pairs that each `exclude` mode leaves out. All leave out the items of `exclude_behaviors`."""
        pairs = UserItemPairs(events.user_indices, id_map.convert_to_indices(events.items))
        is_purchase = events.has_behavior([self._event_source.target])
        is_always_excluded = events.has_behavior(self._event_source.exclude_behaviors)
        is_one_time_purchase = is_purchase & ~gather_or_unknown(self.is_repurchasable, pairs.item_indices)
        return {
            "seen": pairs,
            "bought": pairs.select(is_purchase | is_always_excluded),
            "auto": pairs.select(is_one_time_purchase | is_always_excluded),
        }

    def _build_feedback(
        self, all_events: RequestEvents, modeled_events: RequestEvents, id_map: RequestIdMap
    ) -> EventFeedback:
        """Find the purchases among `modeled_events`, and the rejected items among `all_events`."""
        target = self._event_source.target
        is_purchase = modeled_events.has_behavior([target]) if target in PURCHASE_NAMES else None
        behaviors = self._behavior_spec.aliases.values()
        negative_behaviors = select_negative_behaviors(behaviors, target, self._event_source.exclude_behaviors)
        if not negative_behaviors:
            return EventFeedback(is_purchase, rejected_pairs=None)
        rejections = all_events.select(all_events.has_behavior(negative_behaviors))
        rejected_pairs = UserItemPairs(rejections.user_indices, id_map.convert_to_indices(rejections.items))
        return EventFeedback(is_purchase, rejected_pairs)

    def _build_history_batch(self, events: RequestEvents, id_map: RequestIdMap, query_times: tf.Tensor) -> HistoryBatch:
        if self.has_ranker:
            behavior_names = self.ranking_stage.ranker.feature_spec.behaviors
            max_idle_seconds = self.ranking_stage.ranker.max_idle_seconds
        else:
            behavior_names = [self._event_source.target]
            max_idle_seconds = 0.0
        return HistoryBatch(
            events.user_indices,
            item_indices=id_map.convert_to_indices(events.items),
            behavior_indices=tf.argmax(events.behaviors[:, None] == behavior_names, 1, tf.int32),
            timestamps=events.timestamps,
            query_times=convert_to_seconds(query_times),
            max_idle_seconds=max_idle_seconds,
        )


def _compute_unit_embeddings(item_embeddings: tf.Tensor) -> tf.Tensor:
    """Return the unit vectors of the network's item embeddings, without their last two columns, which are biases."""
    return tf.math.l2_normalize(item_embeddings[:, :-2], 1)


def _find_repurchasable_categories(
    is_repurchasable: np.ndarray, leaf_category_ids: np.ndarray, attribute_count: int
) -> np.ndarray:
    """Return, by attribute id, whether most items of that leaf category are repurchasable. New items inherit this.

    An id without items gets the unknown item's value.
    """
    repurchasable_shares = pd.Series(is_repurchasable).groupby(leaf_category_ids).mean()
    repurchasable_shares = repurchasable_shares.reindex(range(attribute_count)).fillna(int(is_repurchasable[0]))
    return repurchasable_shares.to_numpy() > 0.5
