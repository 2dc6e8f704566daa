"""The recommender around MAMF, which also predicts ratings."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from facetrec.config.mamf import MamfSettings
from facetrec.models.base.ops import cast_to_float
from facetrec.models.base.sparse_ops import UserItemPairs
from facetrec.models.mamf.scale import HIGH_RATING_THRESHOLD, RatingScale
from facetrec.models.rating.predictor import ItemEncoding, RatingPredictor
from facetrec.models.recommender import embed_keys
from facetrec.models.recommender.encoder import TransformEncoder
from facetrec.models.recommender.examples import require_features
from facetrec.models.recommender.outputs import Outputs
from facetrec.models.recommender.rating_history import LOW_RATING_BEHAVIOR_INDEX, RatingHistory
from facetrec.models.recommender.reasons import EventFeedback
from facetrec.models.recommender.two_stage import NewItemEmbeddings, QueryContext, RankingStage, TwoStageRecommender
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.request_id_map import RequestIdMap
from facetrec.schema import columns as c
from facetrec.schema.signatures import DEFAULT_K

RATING_BEHAVIORS = ["rated high", "rated low"]  # by behaviour index; these names are stored
POPULARITY_SMOOTHING = 0.5  # added to every item's count of high ratings

# These three refer to predicted ratings on a scale from 0 to 1.
RATING_UNCERTAINTY = 0.15  # the scale of the sigmoid that gives the probability of a high rating
LOW_RATING_THRESHOLD = 0.45
LOW_RATING_PENALTY = 20.0  # on the log score, so that an item below the threshold comes after all those above it


class MamfRecommender(TwoStageRecommender):
    """Recommends for a user id, from the ratings that are stored in the model.

    `encoder_input_names` maps each column to the encoder's input for it. `popularity` [item_count] is each item's
    decayed count of high ratings, and `word_count` is the size of the vocabulary of descriptions and titles.
    """

    model_name = "mamf"
    default_exclude_mode = "auto"

    def __init__(
        self,
        predictor: RatingPredictor,
        ranking_stage: RankingStage | None,
        encoder: TransformEncoder,
        encoder_input_names: Mapping[str, str],
        item_table: ItemTable,
        rating_history: RatingHistory,
        popularity: np.ndarray,
        word_count: int,
        rating_scale: RatingScale,
        settings: MamfSettings,
    ) -> None:
        # The last column meets a 1 in the query, which adds the log popularity to the logit.
        item_embeddings = np.c_[predictor.candidate_embeddings, np.log(popularity + POPULARITY_SMOOTHING)]
        super().__init__(item_table, item_embeddings, predictor.unit_embeddings, ranking_stage, settings.ranker)
        self.predictor = predictor
        self.encoder = encoder
        self.rating_history = rating_history
        self._encoder_input_names = encoder_input_names
        self._word_count = word_count
        self._rating_scale = rating_scale
        self._settings = settings

    def build_query_context(
        self, user_inputs: list[tf.Tensor], query_times: tf.Tensor, extra_item_ids: tf.Tensor
    ) -> QueryContext:
        """Encode a batch of user ids. Every `exclude` mode except "none" leaves out the items that they have rated."""
        [user_ids] = user_inputs
        user_indices = self._encode_columns(user=user_ids)[c.USER]
        history = self.rating_history.lookup_histories(user_ids)
        user_vectors, _ = self.predictor.encode_users(user_indices)
        query_embeddings = user_vectors @ self.predictor.network.query_projection
        low_rated_pairs = history.pairs.select(history.behavior_indices == LOW_RATING_BEHAVIOR_INDEX)
        return QueryContext(
            history=history,
            event_behaviors=tf.gather(RATING_BEHAVIORS, history.behavior_indices),
            feedback=EventFeedback(is_purchase=None, rejected_pairs=low_rated_pairs),
            query_embeddings=tf.pad(query_embeddings, [[0, 0], [0, 1]], constant_values=1),
            id_map=RequestIdMap(self.item_table, extra_item_ids),
            exclusions_by_mode=dict.fromkeys(("auto", "bought", "seen"), history.pairs),
            adjust_scores=partial(self._add_rating_terms, user_indices, user_vectors),
        )

    def embed_new_items(self, **attributes: tf.Tensor) -> NewItemEmbeddings:
        predictor = self.predictor
        titles = attributes.pop(c.TITLE)
        item_features = self._encode_columns(**attributes)
        encoding = predictor.encode_new_items(tf.zeros(tf.shape(titles), tf.int32), item_features)
        candidate_embeddings = encoding.vector @ predictor.network.candidate_projection
        model_arrays = {
            embed_keys.PREDICTOR_ITEM_VECTORS: encoding.vector,
            embed_keys.PREDICTOR_ATTENTION_WEIGHTS: encoding.attention_weights,
        }
        if predictor.als:
            model_arrays[embed_keys.ALS_ITEM_FACTORS] = encoding.als_factors
        log_popularity = np.log(POPULARITY_SMOOTHING)
        return NewItemEmbeddings(
            item_embeddings=tf.pad(candidate_embeddings, [[0, 0], [0, 1]], constant_values=log_popularity),
            unit_embeddings=predictor.compute_unit_embeddings(
                candidate_embeddings, predictor.network.encode_item_features(item_features)
            ),
            term_indices=self._build_term_indices(titles, item_features),
            model_arrays=model_arrays,
        )

    # Signatures. Their names and the names of their parameters are stored. Every input is [batch_size].

    def rate(self, user: tf.Tensor, item: tf.Tensor, review: tf.Tensor) -> Outputs:
        ratings, _ = self._predict_ratings(user, self._lookup_items(item), review)
        return {"prediction": ratings}

    def rate_new(
        self, user: tf.Tensor, description: tf.Tensor, category: tf.Tensor, brand: tf.Tensor, review: tf.Tensor
    ) -> Outputs:
        """Predict the rating of an item that is not in the catalogue, from its attributes."""
        item_features = self._encode_columns(description=description, category=category, brand=brand)
        item_encoding = self.predictor.encode_new_items(tf.zeros(tf.shape(user), tf.int32), item_features)
        ratings, _ = self._predict_ratings(user, item_encoding, review)
        return {"prediction": ratings}

    def explain(self, user: tf.Tensor, item: tf.Tensor, review: tf.Tensor) -> Outputs:
        """Return the rating with its attention weights, which sum to 1 for the item's attributes and for the user's."""
        network = self.predictor.network
        item_encoding = self._lookup_items(item)
        ratings, user_attention_weights = self._predict_ratings(user, item_encoding, review)
        attribute_names = [c.ITEM, *network.item_feature_names, c.USER]
        if network.has_user_features:
            attribute_names.append(c.REVIEW)
        return {
            "attributes": tf.tile([attribute_names], [tf.size(user), 1]),
            "weights": tf.concat([item_encoding.attention_weights, user_attention_weights], 1),
            "prediction": ratings,
        }

    def serving_default(self, examples: tf.Tensor) -> Outputs:
        """Predict the rating of each serialized `tf.Example`, with `user`, `item` and optionally `review`."""
        examples = require_features(examples, (c.USER, c.ITEM))
        string_feature = tf.io.FixedLenFeature([], tf.string, default_value="")
        return self.rate(**tf.io.parse_example(examples, dict.fromkeys((c.USER, c.ITEM, c.REVIEW), string_feature)))

    def _add_rating_terms(
        self, user_indices: tf.Tensor, user_vectors: tf.Tensor, pairs: UserItemPairs, log_probabilities: tf.Tensor
    ) -> tf.Tensor:
        """Add to each pair's score the weighted log probability that the user would rate the item high."""
        item_indices = tf.where(self.item_table.contains(pairs.item_indices), pairs.item_indices, 0)
        ratings = self.predictor.predict_ratings(
            tf.gather(user_indices, pairs.user_indices),
            tf.gather(user_vectors, pairs.user_indices),
            self.predictor.gather_items(item_indices),
        )
        high_rating_terms = tf.math.log_sigmoid((ratings - HIGH_RATING_THRESHOLD) / RATING_UNCERTAINTY)
        penalties = LOW_RATING_PENALTY * cast_to_float(ratings < LOW_RATING_THRESHOLD)
        return log_probabilities + self._settings.rating_weight * (high_rating_terms - penalties)

    def _build_term_indices(self, titles: tf.Tensor, item_features: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Return new items' columns of the scorers' term counts, as [item_count, n] padded with -1.

        The columns are the words, which titles and descriptions share, and then the labels of each other feature.
        """
        network = self.predictor.network
        term_lists = [self._encode_columns(description=titles)[c.DESCRIPTION]]
        next_label_offset = self._word_count
        for name in network.item_feature_names:
            offset = 0
            if name != c.DESCRIPTION:
                offset = next_label_offset
                next_label_offset += network.encoders[name].table.shape[0]
            term_lists.append(tf.where(item_features[name] > 0, item_features[name] + offset, 0))
        term_indices = tf.concat(term_lists, 1)
        return tf.where(term_indices > 0, term_indices, -1)

    def _encode_columns(self, **columns: tf.Tensor) -> dict[str, tf.Tensor]:
        """Encode [batch_size] strings as int32: `user` as [batch_size], and the others as [batch_size, n] lists."""
        encoded = self.encoder({self._encoder_input_names[name]: values for name, values in columns.items()})
        features = {}
        for name in columns:
            indices = tf.cast(encoded[name], tf.int32)
            features[name] = indices if name == c.USER else _pad_ragged(indices, self._settings.max_words)
        return features

    def _lookup_items(self, item_ids: tf.Tensor) -> ItemEncoding:
        return self.predictor.gather_items(tf.maximum(self.item_table.lookup_indices(item_ids), 0))

    def _predict_ratings(
        self, user_ids: tf.Tensor, item_encoding: ItemEncoding, reviews: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the ratings on the data's scale, and the attention weights of the users' attributes."""
        features = self._encode_columns(user=user_ids, review=reviews)
        user_indices = features[c.USER]
        review_words = features[c.REVIEW]
        _, attention_weights = self.predictor.encode_users(user_indices, review_words)
        ratings = self.predictor.predict_ratings_with_reviews(user_indices, item_encoding, review_words)
        return self._rating_scale.denormalize(ratings), attention_weights


def build_warmup_inputs(item_id: str) -> dict[str, Any]:
    """Return one instance's inputs for the warm-up requests. They hold no real user or review."""
    example = tf.train.Example()
    example.features.feature[c.USER].bytes_list.value.append(b"")
    example.features.feature[c.ITEM].bytes_list.value.append(item_id.encode())
    text = "Works well, but it is not cheap."
    return {
        "user": "",
        "item": item_id,
        "review": text,
        "description": text,
        "candidates": [item_id],
        "given": [item_id],
        "examples": example.SerializeToString(),
        "k": DEFAULT_K,
    }


def _pad_ragged(lists: tf.RaggedTensor, max_length: int) -> tf.Tensor:
    """Return `lists` as a dense tensor, padded with 0 and truncated to `max_length`."""
    length = tf.minimum(tf.reduce_max(lists.row_lengths()), max_length)
    return lists.to_tensor(shape=tf.stack([lists.nrows(), tf.maximum(length, 0)]))
