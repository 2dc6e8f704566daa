"""Rating prediction with a trained MAMF: the network with precomputed vectors, blended with the linear models."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from facetrec.models.base.array_module import create_array_variable, gather_rows
from facetrec.models.mamf.network import Mamf
from facetrec.models.mamf.ops import has_values
from facetrec.models.mamf.tower import Token
from facetrec.models.rating.als import AlsModel
from facetrec.models.rating.ngrams import NgramModel
from facetrec.schema import columns as c


class ItemEncoding(NamedTuple):
    """Everything that the predictor needs of a batch of items."""

    item_index: tf.Tensor  # [batch_size], into the tables fitted on ratings; 0 for an item added after training
    vector: tf.Tensor  # [batch_size, dim], the item tower's output
    attention_weights: tf.Tensor  # [batch_size, 1 + feature_count], of the id and each feature
    als_factors: tf.Tensor | None  # [batch_size, 1 + rank]


class RatingPredictor(tf.Module):
    """Predicts normalized ratings, from 0 to 1, for user and item indices.

    `item_batches` yields the item tower's inputs for all items, in index order. `review_batches` yields user indices
    with the padded word ids of their reviews; the mean vector of a user's reviews is that user's profile. No text is
    stored. If `uses_reviews` is false, a review in a request is ignored.
    """

    def __init__(
        self,
        network: Mamf,
        item_batches: Iterable[Mapping[str, np.ndarray]],
        review_batches: Iterable[tuple[np.ndarray, np.ndarray]],
        uses_reviews: bool,
        als: AlsModel | None,
        ngrams: NgramModel | None,
    ) -> None:
        super().__init__()
        self.network = network
        # The checkpoint holds the weights and not the network, because saving a Keras layer traces it several times.
        self.network_weights = list(network.weights)
        self.uses_reviews = uses_reviews
        self.als = als
        self.ngrams = ngrams
        self._compute_item_tables(item_batches)
        self._compute_profiles(review_batches)

    def gather_items(self, item_indices: tf.Tensor) -> ItemEncoding:
        """Return the encodings of catalogue items, which include those that a refresh has added."""
        return ItemEncoding(
            item_index=tf.where(item_indices < self.trained_item_count, item_indices, 0),
            vector=gather_rows(self.item_vectors, item_indices),
            attention_weights=gather_rows(self.item_attention_weights, item_indices),
            als_factors=gather_rows(self.als.item_factors, item_indices) if self.als else None,
        )

    def encode_new_items(self, item_indices: tf.Tensor, features: Mapping[str, tf.Tensor]) -> ItemEncoding:
        """Encode items that are not in the catalogue from their `features`. `item_indices` holds a 0 for each."""
        als_factors = self.als.compute_prior_factors(features) if self.als else None
        vectors, attention_weights = self.network.item_tower(item_indices, self.network.encode_item_features(features))
        return ItemEncoding(item_indices, vectors, attention_weights, als_factors)

    def compute_unit_embeddings(self, candidate_embeddings: tf.Tensor, feature_tokens: list[Token]) -> tf.Tensor:
        """Return unit vectors [item_count, embedding_dim] for item similarity.

        The retrieval embedding and each feature that the item has are centred and normalized, and then summed. The
        features are included because, on small data, the retrieval embeddings barely reflect them.
        """
        is_present = tf.ones(tf.shape(candidate_embeddings)[:1], tf.bool)
        directions = []
        for index, token in enumerate([Token(candidate_embeddings, is_present), *feature_tokens]):
            centred_embeddings = tf.where(token.is_present[:, None], token.embeddings - self.centroids[index], 0.0)
            directions.append(tf.math.l2_normalize(centred_embeddings, 1, epsilon=1e-8))
        return tf.math.l2_normalize(tf.add_n(directions), 1)

    def encode_users(self, user_indices: tf.Tensor, word_ids: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the user tower's vectors and attention weights.

        The text is the review `word_ids` [batch_size, length] where it has words, and the user's profile elsewhere.
        """
        has_review = tf.zeros_like(user_indices, tf.bool)
        if not self.network.has_user_features:
            return self.network.encode_users(user_indices, None, has_review)

        if self.has_profiles:
            token = Token(gather_rows(self.profiles, user_indices), gather_rows(self.has_profile, user_indices))
        else:
            embeddings = tf.zeros([tf.size(user_indices), self.network.embedding_dim])
            token = Token(embeddings, tf.zeros_like(user_indices, tf.bool))
        if self.uses_reviews and word_ids is not None:
            has_review = has_values(word_ids)
            embeddings = tf.where(has_review[:, None], self.network.encoders[c.REVIEW](word_ids), token.embeddings)
            token = Token(embeddings, has_review | token.is_present)
        return self.network.encode_users(user_indices, token, has_review)

    def predict_component_ratings(
        self, user_indices: tf.Tensor, user_vectors: tf.Tensor, items: ItemEncoding
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the network's ratings and the linear models' ratings. Without linear models, both are the network's.

        `user_vectors` comes from `encode_users`.
        """
        network_ratings = self.network.predict_normalized_ratings(user_vectors, items.vector)
        if not self.als:
            return network_ratings, network_ratings
        als_ratings = self.als(user_indices, items.als_factors)
        knn_corrections = self.als.residual_knn(user_indices, items.item_index)
        return network_ratings, tf.clip_by_value(als_ratings + knn_corrections, 0, 1)

    def predict_ratings(self, user_indices: tf.Tensor, user_vectors: tf.Tensor, items: ItemEncoding) -> tf.Tensor:
        """Return the blended ratings [batch_size] without a review."""
        network_ratings, linear_ratings = self.predict_component_ratings(user_indices, user_vectors, items)
        return linear_ratings + self.network.blend_weight * (network_ratings - linear_ratings)

    def compute_review_corrections(
        self, user_indices: tf.Tensor, items: ItemEncoding, word_ids: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the ratings without the review [batch_size], and the corrections [batch_size, 2] that it suggests.

        The columns are the network's and the n-gram model's rating with the review, minus the rating without it. Both
        are 0 for a review without words.
        """
        profile_vectors, _ = self.encode_users(user_indices)
        base_ratings = self.predict_ratings(user_indices, profile_vectors, items)
        review_vectors, _ = self.encode_users(user_indices, word_ids)
        network_ratings = self.network.predict_normalized_ratings(review_vectors, items.vector)
        ngram_ratings = self.ngrams(word_ids, user_indices, items.item_index) if self.ngrams else network_ratings
        corrections = tf.stack([network_ratings, ngram_ratings], 1) - base_ratings[:, None]
        has_review = has_values(word_ids) & self.uses_reviews
        return base_ratings, tf.where(has_review[:, None], corrections, 0.0)

    def predict_ratings_with_reviews(
        self, user_indices: tf.Tensor, items: ItemEncoding, word_ids: tf.Tensor
    ) -> tf.Tensor:
        """Return the ratings [batch_size] given the reviews `word_ids`.

        A review only corrects the rating without it, so calibration can give uninformative reviews zero weight.
        """
        base_ratings, corrections = self.compute_review_corrections(user_indices, items, word_ids)
        # Row 0 holds the weights for an unknown user, and row 1 those for a known user.
        weights = tf.gather(self.network.review_blend_weights, tf.minimum(user_indices, 1))
        return tf.clip_by_value(base_ratings + tf.reduce_sum(weights * corrections, 1), 0, 1)

    def _compute_item_tables(self, item_batches: Iterable[Mapping[str, np.ndarray]]) -> None:
        batch_outputs = []
        for batch in item_batches:
            tokens = self.network.encode_item_features(batch)
            vectors, attention_weights = self.network.item_tower(batch[c.ITEM], tokens)
            batch_outputs.append((vectors, attention_weights, tokens))
        vectors, attention_weights, tokens = tf.nest.map_structure(
            lambda *arrays: np.concatenate(arrays), *batch_outputs
        )

        self.trained_item_count = len(vectors)
        self.item_vectors = create_array_variable(vectors)
        self.item_attention_weights = create_array_variable(attention_weights)
        self.candidate_embeddings = vectors @ self.network.candidate_projection.numpy()
        candidate_token = Token(self.candidate_embeddings, np.ones(len(vectors), bool))
        centroids = [_compute_centroid(token) for token in (candidate_token, *tokens)]
        self.centroids = create_array_variable(np.array(centroids))
        self.unit_embeddings = self.compute_unit_embeddings(self.candidate_embeddings, tokens).numpy()

    def _compute_profiles(self, review_batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        vector_sums = tf.Variable(tf.zeros_like(self.network.user_tower.table))
        review_counts = np.zeros(vector_sums.shape[0], np.float32)
        for user_indices, word_ids in review_batches:
            vector_sums.scatter_add(tf.IndexedSlices(self.network.encoders[c.REVIEW](word_ids), user_indices))
            np.add.at(review_counts, user_indices, 1)
        self.has_profiles = bool(review_counts.any())
        if self.has_profiles:
            self.profiles = create_array_variable(vector_sums.numpy() / np.maximum(review_counts, 1)[:, None])
            self.has_profile = create_array_variable(review_counts > 0)


def _compute_centroid(token: Token) -> np.ndarray:
    """Return the mean of the embeddings that are present, or zeros if none is."""
    return token.embeddings[token.is_present].sum(0) / max(token.is_present.sum(), 1)
