"""The loss of MAMF's two-tower retrieval head."""

from collections.abc import Callable
from functools import cache

import tensorflow as tf
import tensorflow_recommenders as tfrs

from facetrec.models.base.tf_internals import disable_autocast

PADDING_LOGIT = -1e9


class RetrievalLoss(tfrs.tasks.Retrieval):
    """TFRS's in-batch softmax loss with a weight for each query, for graphs that are traced without AutoGraph.

    The negatives are the other items of the batch, so they are sampled by popularity. There is no logQ correction:
    the scores learn what popularity does not explain, and the recommender adds the log of popularity to them.
    """

    def __init__(self) -> None:
        super().__init__(loss=_compute_cross_entropy)
        disable_autocast(self)  # the softmax needs float32

    def call(self, queries: tf.Tensor, candidates: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Return the weighted sum of the losses of `queries` [batch_size, dim] against `candidates` [batch_size, dim].

        A row with weight 0 is padding, and is not used as a negative.
        """
        # An extra dimension, in which every query is 1, adds PADDING_LOGIT to the logits of the padding rows.
        logit_offsets = tf.where(weights > 0, 0.0, PADDING_LOGIT)
        candidates = tf.concat([candidates, logit_offsets[:, None]], 1)
        # An extra candidate of zeros gives the softmax a class even if there are no queries.
        candidates = tf.pad(candidates, [[0, 1], [0, 0]])
        queries = tf.pad(queries, [[0, 0], [0, 1]], constant_values=1)
        return _convert_retrieval_call()(self, queries, candidates, weights)


@cache
def _convert_retrieval_call() -> Callable[..., tf.Tensor]:
    """Return TFRS's `call` converted by AutoGraph, which it needs because it takes `len()` of a tensor.

    The conversion is not recursive, because converting the Keras code that it calls takes seconds.
    """
    return tf.autograph.to_graph(tfrs.tasks.Retrieval.call, recursive=False)


def _compute_cross_entropy(y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor) -> tf.Tensor:
    """The positives are on the diagonal of `y_pred`, so the dense labels `y_true` are never evaluated."""
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(y_pred)[0]), y_pred)
    return tf.reduce_sum(sample_weight * losses)
