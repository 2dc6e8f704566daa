"""The MAMF network (Jang et al., "Attention-based multi attribute matrix factorization", 2024)."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras as keras
from scipy.special import logit

from facetrec.config.mamf import ATTRIBUTES, MamfSettings
from facetrec.models.base.tf_internals import disable_autocast
from facetrec.models.base.xla import select_active_indices
from facetrec.models.mamf import packed_batch
from facetrec.models.mamf.encoders import LabelEmbedding, TextEncoder
from facetrec.models.mamf.features import FEATURE_CLASSES, CategoricalFeature, Feature, TextFeature, check_integer
from facetrec.models.mamf.inputs import check_ratings, convert_inputs
from facetrec.models.mamf.mlp import build_mlp
from facetrec.models.mamf.ops import average_embeddings, has_values
from facetrec.models.mamf.retrieval import RetrievalLoss
from facetrec.models.mamf.scale import HIGH_RATING_THRESHOLD, RatingScale
from facetrec.models.mamf.tower import Token, Tower
from facetrec.schema import columns as c


@keras.saving.register_keras_serializable(package="facetrec")
class Mamf(keras.Model):
    """Predicts a rating from the ids and the text and categorical features of a user and an item.

    Each feature is encoded as one token. A tower on each side applies self-attention to its id and feature tokens,
    and then an MLP. The prediction network maps the two towers' outputs to a rating. The defaults are the paper's.

    The input is a dict of integer arrays: "user" and "item" [batch_size], and one entry for each feature (see
    `TextFeature` and `CategoricalFeature`). A feature whose ids are all 0 is missing, and is masked. The output is
    the ratings [batch_size, 1].

    Args:
        user_count: The largest user id. Id 0 stands for an unknown user.
        item_count: The largest item id. Id 0 stands for an unknown item.
        item_features: The item tower's features, by input name.
        user_features: The user tower's features, by input name.
        rating_range: The lowest and the highest rating. The output is a sigmoid that is scaled to this range.
        embedding_dim: The size of the embeddings and the hidden layers.
        filter_count: The number of filters of each text CNN.
        window_size: The number of words that a filter covers.
        tower_depth: The number of hidden layers of each tower.
        prediction_depth: The number of hidden layers of the prediction network.
        use_attention: If false, the tokens are concatenated without self-attention.
        dropout: The dropout rate after each hidden layer.
        id_dropout: The probability that training replaces an id by 0, which trains the embeddings of unknown ids.
        recommender_heads: Whether to add the weights that the pipeline's recommender needs: a projection for user
            profiles, a retrieval head, and blend weights. `compute_batch_loss` needs them and `fit` does not train
            them. They allow at most one user feature, the review.
        retrieval_weight: The weight of the retrieval loss in `compute_batch_loss`.
    """

    _weight_names: tuple[str, ...] = ()

    def __init__(
        self,
        *,
        user_count: int,
        item_count: int,
        item_features: Mapping[str, Feature] | None = None,
        user_features: Mapping[str, Feature] | None = None,
        rating_range: tuple[float, float] = (1.0, 5.0),
        embedding_dim: int = 64,
        filter_count: int = 300,
        window_size: int = 5,
        tower_depth: int = 1,
        prediction_depth: int = 3,
        use_attention: bool = True,
        dropout: float = 0.2,
        id_dropout: float = 0.0,
        recommender_heads: bool = False,
        retrieval_weight: float = 0.0,
        name: str = "mamf",
    ) -> None:
        super().__init__(name=name)
        self.user_count = check_integer("user_count", user_count, minimum=1)
        self.item_count = check_integer("item_count", item_count, minimum=1)
        self.item_features = _check_features("item_features", item_features, [c.USER, c.ITEM])
        self.user_features = _check_features("user_features", user_features, [c.USER, c.ITEM, *self.item_features])
        self.rating_scale = _check_rating_range(rating_range)
        self.embedding_dim = check_integer("embedding_dim", embedding_dim, minimum=1)
        self.filter_count = check_integer("filter_count", filter_count, minimum=1)
        self.window_size = check_integer("window_size", window_size, minimum=1)
        self.tower_depth = check_integer("tower_depth", tower_depth, minimum=0)
        self.prediction_depth = check_integer("prediction_depth", prediction_depth, minimum=0)
        self.use_attention = bool(use_attention)
        self.dropout = _check_float("dropout", dropout, limit=1)
        self.id_dropout = _check_float("id_dropout", id_dropout, limit=1)
        self.recommender_heads = bool(recommender_heads)
        self.retrieval_weight = _check_float("retrieval_weight", retrieval_weight, limit=math.inf)
        if self.retrieval_weight and not self.recommender_heads:
            raise ValueError(f"`retrieval_weight` needs `recommender_heads=True`; received {retrieval_weight!r}.")
        if self.recommender_heads and len(self.user_features) > 1:
            raise ValueError(f"`recommender_heads` allows one user feature; received {list(self.user_features)}.")

        self.item_feature_names = tuple(self.item_features)
        self.has_user_features = bool(self.user_features)
        self._create_layers()
        if self.recommender_heads:
            self._create_retrieval_head()
            self._create_blend_weights()
        self.built = True
        self._weight_names = tuple(weight.name for weight in self.weights)

    @classmethod
    def from_settings(cls, settings: MamfSettings, table_sizes: Mapping[str, int]) -> Self:
        """Return the pipeline's network, which predicts normalized ratings.

        `table_sizes` gives the number of rows, including row 0, for "user", "item" and each attribute.
        """
        features: dict[str, Feature] = {}
        for name in ATTRIBUTES:
            if name in settings.attributes:
                feature_class = TextFeature if name in (c.DESCRIPTION, c.REVIEW) else CategoricalFeature
                features[name] = feature_class(table_sizes[name] - 1)
        return cls(
            user_count=table_sizes[c.USER] - 1,
            item_count=table_sizes[c.ITEM] - 1,
            item_features={name: feature for name, feature in features.items() if name != c.REVIEW},
            user_features={name: feature for name, feature in features.items() if name == c.REVIEW},
            rating_range=(0.0, 1.0),
            embedding_dim=settings.width,
            filter_count=settings.filters,
            window_size=settings.window,
            tower_depth=settings.tower_depth,
            prediction_depth=settings.depth,
            use_attention=settings.attention,
            dropout=settings.dropout,
            id_dropout=settings.id_dropout,
            recommender_heads=True,
            retrieval_weight=settings.retrieval_weight,
        )

    # The Keras interface.

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Mapping[str, Any], training: bool = False) -> tf.Tensor:
        """Return the predicted ratings [batch_size, 1], within `rating_range`."""
        id_counts = {c.USER: self.user_count, c.ITEM: self.item_count}
        tensors = convert_inputs(inputs, id_counts, {**self.item_features, **self.user_features})
        user_tokens = self._encode_features(self.user_features, tensors)
        user_vectors, _ = self.user_tower(tensors[c.USER], user_tokens, training=training)
        item_vectors, _ = self.item_tower(tensors[c.ITEM], self.encode_item_features(tensors), training=training)
        ratings = self.predict_normalized_ratings(user_vectors, item_vectors, training)
        return self.rating_scale.denormalize(ratings)[:, None]

    @tf.autograph.experimental.do_not_convert
    def compute_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None) -> tf.Tensor:
        """Return the compiled loss, after checking that the ratings `y` are within `rating_range`."""
        if y is not None:
            check_ratings(y, self.rating_scale)
        return super().compute_loss(x, y, y_pred, sample_weight)

    @property
    def weights(self) -> list[tf.Variable]:
        """The weights in a fixed order. Keras's own order changes when a layer is frozen, and the order is stored."""
        positions = {name: position for position, name in enumerate(self._weight_names)}
        return sorted(super().weights, key=lambda weight: positions.get(weight.name, len(positions)))

    def get_config(self) -> dict[str, Any]:
        return {
            "user_count": self.user_count,
            "item_count": self.item_count,
            "item_features": _serialize_features(self.item_features),
            "user_features": _serialize_features(self.user_features),
            "rating_range": list(self.rating_scale),
            "embedding_dim": self.embedding_dim,
            "filter_count": self.filter_count,
            "window_size": self.window_size,
            "tower_depth": self.tower_depth,
            "prediction_depth": self.prediction_depth,
            "use_attention": self.use_attention,
            "dropout": self.dropout,
            "id_dropout": self.id_dropout,
            "recommender_heads": self.recommender_heads,
            "retrieval_weight": self.retrieval_weight,
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        arguments = dict(config)
        for key in ("item_features", "user_features"):
            arguments[key] = {entry["name"]: Feature.from_config(entry) for entry in config[key]}
        return cls(**arguments)

    def initialize_output_bias(self, mean_rating: float) -> None:
        """Set the output bias so that the untrained model predicts about `mean_rating`.

        Otherwise it starts in the middle of `rating_range`. On skewed ratings, Adam can then overshoot the mean and
        saturate the sigmoid.
        """
        normalized_rating = (mean_rating - self.rating_scale.low) / (self.rating_scale.high - self.rating_scale.low)
        self.head.layers[-1].bias.assign([logit(np.clip(normalized_rating, 0.01, 0.99))])

    # The stages of a prediction, which the recommender calls separately.

    def encode_item_features(self, features: Mapping[str, tf.Tensor]) -> list[Token]:
        """Return the item tower's feature tokens, given the ids [batch_size, length] of each item feature."""
        return self._encode_features(self.item_feature_names, features)

    def encode_users(
        self, user_ids: tf.Tensor, review_token: Token | None, uses_own_review: tf.Tensor, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the user tower's vectors and attention weights. This needs `recommender_heads`.

        Where `uses_own_review` [batch_size] is true, `review_token` encodes the review of the rating to predict.
        Elsewhere it is the user's profile, the mean of their other reviews, and passes through the profile projection.
        """
        tokens = []
        if review_token is not None:
            profiles = self.profile_projection(review_token.embeddings)
            embeddings = tf.where(uses_own_review[:, None], review_token.embeddings, profiles)
            tokens.append(Token(embeddings, review_token.is_present))
        return self.user_tower(user_ids, tokens, training=training)

    def predict_normalized_ratings(
        self, user_vectors: tf.Tensor, item_vectors: tf.Tensor, training: bool = False
    ) -> tf.Tensor:
        """Return float32 ratings [batch_size] from 0 to 1, given the outputs of the two towers."""
        logits = self.head(tf.concat([item_vectors, user_vectors], 1), training=training)[:, 0]
        return tf.sigmoid(tf.cast(logits, tf.float32))

    # The pipeline's interface. `packed_batch` describes the batches.

    def predict_batch(self, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Return the normalized ratings [example_count] of a packed batch."""
        return self.predict_normalized_ratings(*self._encode_batch(batch, training=False))

    def compute_batch_loss(self, batch: Mapping[str, tf.Tensor], training: bool = False) -> tf.Tensor:
        """Return the mean squared error of a packed batch, plus the weighted retrieval loss."""
        user_vectors, item_vectors = self._encode_batch(batch, training)
        ratings = batch[c.RATING]
        predictions = self.predict_normalized_ratings(user_vectors, item_vectors, training)
        loss = self.rating_loss(ratings[:, None], predictions[:, None], _compute_weights(batch[packed_batch.IS_VALID]))
        if self.retrieval_weight:
            # A retrieval query has no review, so only the examples that read the profile are positives.
            is_positive = (ratings >= HIGH_RATING_THRESHOLD) & ~batch[packed_batch.USES_OWN_REVIEW]
            loss += self.retrieval_weight * self._compute_retrieval_loss(user_vectors, item_vectors, is_positive)
        return loss

    def _encode_batch(self, batch: Mapping[str, tf.Tensor], training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the user vector and the item vector of each example of a packed batch."""
        if not self.recommender_heads:
            raise ValueError("Packed batches need a model with `recommender_heads=True`; this one has False.")
        review_token = None
        if self.has_user_features:
            [feature_name] = self.user_features
            review_vectors = self.encoders[feature_name](batch[feature_name])
            review_indices = batch[packed_batch.REVIEW_INDICES]
            mean_vectors = average_embeddings(review_vectors, review_indices, review_indices >= 0)
            review_token = Token(mean_vectors, has_values(review_indices + 1))
        user_vectors, _ = self.encode_users(batch[c.USER], review_token, batch[packed_batch.USES_OWN_REVIEW], training)
        item_vectors, _ = self.item_tower(batch[c.ITEM], self.encode_item_features(batch), training=training)
        return user_vectors, tf.gather(item_vectors, batch[packed_batch.ITEM_INDICES])

    def _compute_retrieval_loss(
        self, user_vectors: tf.Tensor, item_vectors: tf.Tensor, is_positive: tf.Tensor
    ) -> tf.Tensor:
        indices = select_active_indices(is_positive)
        queries = tf.cast(tf.gather(user_vectors, indices), tf.float32)
        candidates = tf.cast(tf.gather(item_vectors, indices), tf.float32)
        weights = tf.gather(_compute_weights(is_positive), indices)
        return self.retrieval_loss(queries @ self.query_projection, candidates @ self.candidate_projection, weights)

    def _encode_features(self, names: Iterable[str], features: Mapping[str, tf.Tensor]) -> list[Token]:
        return [Token(self.encoders[name](features[name]), has_values(features[name])) for name in names]

    # Construction. The order of creation determines the initial values under a seed, and the weight names are stored.

    def _create_layers(self) -> None:
        features = {**self.item_features, **self.user_features}
        layer_names = _make_layer_names(features)
        self.encoders = {name: self._create_encoder(layer_names[name], feature) for name, feature in features.items()}
        if self.recommender_heads and self.has_user_features:
            self.profile_projection = build_mlp("profile", self.embedding_dim, [self.embedding_dim], linear_output=True)
        self.user_tower = self._create_tower(c.USER, self.user_count, len(self.user_features))
        self.item_tower = self._create_tower(c.ITEM, self.item_count, len(self.item_features))
        input_dim = self.user_tower.output_dim + self.item_tower.output_dim
        layer_sizes = [self.embedding_dim] * self.prediction_depth + [1]
        self.head = build_mlp("head", input_dim, layer_sizes, self.dropout, linear_output=True)

    def _create_encoder(self, name: str, feature: Feature) -> TextEncoder | LabelEmbedding:
        table_size = feature.vocabulary_size + 1
        if isinstance(feature, TextFeature):
            return TextEncoder(name, table_size, self.embedding_dim, self.filter_count, self.window_size)
        return LabelEmbedding(name, table_size, self.embedding_dim)

    def _create_tower(self, name: str, id_count: int, feature_count: int) -> Tower:
        return Tower(
            name,
            table_size=id_count + 1,
            feature_count=feature_count,
            embedding_dim=self.embedding_dim,
            depth=self.tower_depth,
            use_attention=self.use_attention,
            dropout=self.dropout,
            id_dropout=self.id_dropout,
        )

    def _create_retrieval_head(self) -> None:
        query_shape = (self.user_tower.output_dim, self.embedding_dim)
        candidate_shape = (self.item_tower.output_dim, self.embedding_dim)
        # The query projection starts at zero, so that an untrained head retrieves by popularity alone.
        self.query_projection = self.add_weight("retrieval/query", query_shape, initializer="zeros")
        self.candidate_projection = self.add_weight("retrieval/candidate", candidate_shape)
        self.rating_loss = tfrs.tasks.Ranking(keras.losses.MeanSquaredError(reduction="sum"))
        disable_autocast(self.rating_loss)  # the loss needs float32
        self.retrieval_loss = RetrievalLoss()

    def _create_blend_weights(self) -> None:
        """Create the weights that blend the network with the linear models. They start at the network alone."""
        # The network's weight in a rating without a review.
        self.blend_weight = self.add_weight("share", (), initializer="ones", trainable=False)
        # The weights of the corrections that a review makes: [unknown user, known user] by [network, n-gram model].
        initializer = keras.initializers.Constant([[1, 0], [1, 0]])
        self.review_blend_weights = self.add_weight("review_shares", (2, 2), initializer=initializer, trainable=False)


def _compute_weights(mask: tf.Tensor) -> tf.Tensor:
    """Return the sample weights whose weighted sum is the mean over the entries where `mask` is true."""
    weights = tf.cast(mask, tf.float32)
    return weights / tf.maximum(tf.reduce_sum(weights), 1)


def _make_layer_names(feature_names: Iterable[str]) -> dict[str, str]:
    """Return a unique layer name for each feature, in the characters that TensorFlow allows in a name scope."""
    used_names = {c.USER, c.ITEM, "profile", "head"}
    layer_names = {}
    for feature_name in feature_names:
        layer_name = re.sub(r"[^A-Za-z0-9]+", "_", feature_name).strip("_") or "feature"
        while layer_name in used_names:
            layer_name += "_"
        used_names.add(layer_name)
        layer_names[feature_name] = layer_name
    return layer_names


def _serialize_features(features: Mapping[str, Feature]) -> list[dict[str, Any]]:
    """Return a list, because the order of the features matters and a serializer may sort the keys of a dict."""
    return [{"name": name, **feature.get_config()} for name, feature in features.items()]


def _check_features(parameter: str, features: Any, used_names: Sequence[str]) -> dict[str, Feature]:
    if features is None:
        return {}
    if not isinstance(features, Mapping):
        raise TypeError(f"`{parameter}` must be a dict from names to features; received {features!r}.")
    for name, feature in features.items():
        if not isinstance(name, str) or not name or name in used_names:
            raise ValueError(
                f"A name in `{parameter}` must be a non-empty string other than {list(used_names)}; received {name!r}."
            )
        if not isinstance(feature, FEATURE_CLASSES):
            raise TypeError(
                f"`{parameter}[{name!r}]` must be a TextFeature or a CategoricalFeature; received {feature!r}."
            )
    return dict(features)


def _check_rating_range(rating_range: Any) -> RatingScale:
    message = f"`rating_range` must be two finite numbers (low, high) with low < high; received {rating_range!r}."
    try:
        scale = RatingScale(*map(float, rating_range))
    except (TypeError, ValueError):
        raise ValueError(message) from None
    if not -math.inf < scale.low < scale.high < math.inf:
        raise ValueError(message)
    return scale


def _check_float(parameter: str, value: Any, limit: float) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < limit:
        raise ValueError(f"`{parameter}` must be a number in the interval [0, {limit}); received {value!r}.")
    return float(value)
