"""Validation and conversion of the features and ratings that `Mamf.fit`, `evaluate` and `predict` receive."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from facetrec.models.base.tf_internals import is_compiled
from facetrec.models.mamf.features import CategoricalFeature, Feature
from facetrec.models.mamf.scale import RatingScale


def convert_inputs(inputs: Any, id_counts: Mapping[str, int], features: Mapping[str, Feature]) -> dict[str, tf.Tensor]:
    """Return int32 tensors: [batch_size] for each name in `id_counts`, and [batch_size, length] for each feature.

    `id_counts` gives the largest valid id. Other entries of `inputs` are ignored.
    """
    expected_names = [*id_counts, *features]
    if not isinstance(inputs, Mapping):
        raise TypeError(f"`inputs` must be a dict with the keys {expected_names}; received {type(inputs).__name__}.")
    missing_names = [name for name in expected_names if name not in inputs]
    if missing_names:
        raise ValueError(f"`inputs` lacks the keys {missing_names}; received the keys {list(inputs)}.")

    tensors = {name: _convert_ids(name, inputs[name], id_count) for name, id_count in id_counts.items()}
    return tensors | {name: _convert_feature(name, inputs[name], feature) for name, feature in features.items()}


def check_ratings(ratings: tf.Tensor, scale: RatingScale) -> None:
    """Raise InvalidArgumentError if a rating is outside `scale`, because the model could never predict it."""
    message = f"Ratings must be within `rating_range` {tuple(scale)}; received the minimum and maximum"
    _check_range(tf.cast(ratings, tf.float32), scale.low, scale.high, message)


def _convert_ids(name: str, values: Any, max_id: int) -> tf.Tensor:
    ids = _convert_to_int32(name, values, max_id)
    if ids.shape.rank == 2 and ids.shape[1] == 1:
        return ids[:, 0]
    if ids.shape.rank != 1:
        raise ValueError(f"`inputs[{name!r}]` must have the shape [batch_size]; received {ids.shape}.")
    return ids


def _convert_feature(name: str, values: Any, feature: Feature) -> tf.Tensor:
    ids = _convert_to_int32(name, values, feature.vocabulary_size)
    if ids.shape.rank == 1 and isinstance(feature, CategoricalFeature):
        return ids[:, None]
    if ids.shape.rank != 2:
        raise ValueError(f"`inputs[{name!r}]` must have the shape [batch_size, length]; received {ids.shape}.")
    return ids


def _convert_to_int32(name: str, values: Any, max_id: int) -> tf.Tensor:
    ids = values.to_tensor() if isinstance(values, tf.RaggedTensor) else tf.convert_to_tensor(values)
    if not ids.dtype.is_integer:
        raise TypeError(f"`inputs[{name!r}]` must hold integer ids; received the dtype {ids.dtype.name}.")
    ids = tf.cast(ids, tf.int64)
    # On a GPU, tf.gather returns zeros for an id that is out of range instead of raising an error.
    message = f"`inputs[{name!r}]` must hold ids from 0 to {max_id}; received the minimum and maximum"
    _check_range(ids, 0, max_id, message)
    return tf.cast(ids, tf.int32)


def _check_range(values: tf.Tensor, low: float, high: float, message: str) -> None:
    if is_compiled():  # XLA does not run assertions
        return
    is_in_range = tf.reduce_all((values >= low) & (values <= high))
    tf.debugging.Assert(is_in_range, [message, tf.reduce_min(values), tf.reduce_max(values)])
