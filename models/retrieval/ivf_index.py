"""An inverted file (IVF) index of item embeddings, so that a request scores a small part of a large catalogue."""

import math
import warnings

import numpy as np
import tensorflow as tf
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from facetrec.models.base.array_module import ArrayModule, gather_rows

BLOCK_SIZE = 128  # items
TARGET_CLUSTER_SIZE = 0.7 * BLOCK_SIZE  # below a block, because some clusters come out larger
UPPER_BOUND_STDDEVS = 3.0  # how far a block's best logit is assumed to exceed its mean
_KMEANS_SAMPLES_PER_CLUSTER = 100


class IvfIndex(ArrayModule):
    """Groups similar items into blocks. A request probes the blocks with the highest estimated upper bound:

        bound = query · centroid + UPPER_BOUND_STDDEVS |query| stddev + the block's highest log boost

    `item_embeddings` is [item_count, embedding_dim] and `log_boosts` is [item_count]. A request scores at most
    `max_scanned_items` indexed items, but always at least one block.
    """

    blocks: tf.Variable  # [block_count, BLOCK_SIZE] item indices, padded with 0
    block_statistics: tf.Variable  # [block_count, embedding_dim + 1]: the centroid, and then the stddev
    max_log_boosts: tf.Variable  # [block_count]; a refresh replaces it

    def __init__(self, item_embeddings: np.ndarray, log_boosts: np.ndarray, max_scanned_items: int) -> None:
        super().__init__()
        self.indexed_item_count = len(item_embeddings)
        self.probe_count = max(max_scanned_items // BLOCK_SIZE, 1)
        block_members = _partition_items(item_embeddings)
        blocks = np.array([np.pad(members, (0, BLOCK_SIZE - len(members))) for members in block_members], np.int32)
        self.store_arrays(
            blocks=blocks,
            block_statistics=np.array([_summarize_block(item_embeddings[members]) for members in block_members]),
            max_log_boosts=compute_max_block_boosts(log_boosts, blocks),
        )

    def probe(self, query_embeddings: tf.Tensor, item_count: tf.Tensor) -> tf.Tensor:
        """Return the [batch_size, n] indices of the items to score for `query_embeddings` [batch_size, embedding_dim].

        They are the items of the best blocks, and all items up to `item_count` that were added after the indexing.
        """
        batch_size = tf.shape(query_embeddings)[0]
        stddev_weights = UPPER_BOUND_STDDEVS * tf.norm(query_embeddings, axis=1, keepdims=True)
        extended_queries = tf.concat([query_embeddings, stddev_weights], 1)
        logit_bounds = tf.transpose(tf.matmul(self.block_statistics, extended_queries, transpose_b=True))
        probe_count = tf.minimum(self.probe_count, tf.size(self.max_log_boosts))
        block_indices = tf.math.top_k(logit_bounds + self.max_log_boosts, probe_count).indices
        probed_items = tf.reshape(
            gather_rows(self.blocks, block_indices), [batch_size, tf.shape(block_indices)[1] * BLOCK_SIZE]
        )
        new_items = tf.tile(tf.range(self.indexed_item_count, item_count)[None], [batch_size, 1])
        return tf.concat([probed_items, new_items], 1)


def compute_max_block_boosts(log_boosts: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return each block's highest log boost. The padding doesn't count, because item 0 is never available."""
    return log_boosts[blocks].max(1)


def _partition_items(item_embeddings: np.ndarray) -> list[np.ndarray]:
    """Split all items but item 0 into lists of at most `BLOCK_SIZE` indices, by two levels of k-means."""
    item_indices = np.arange(1, len(item_embeddings))
    coarse_cluster_count = (len(item_indices) / TARGET_CLUSTER_SIZE) ** 0.5
    block_members = []
    for coarse_cluster in _cluster_items(item_embeddings, item_indices, coarse_cluster_count):
        for cluster in _cluster_items(item_embeddings, coarse_cluster, len(coarse_cluster) / TARGET_CLUSTER_SIZE):
            block_members += np.array_split(cluster, math.ceil(len(cluster) / BLOCK_SIZE))
    return block_members


def _cluster_items(item_embeddings: np.ndarray, item_indices: np.ndarray, target_count: float) -> list[np.ndarray]:
    """Split `item_indices` into about `target_count` non-empty clusters, by k-means on a sample."""
    embeddings = item_embeddings[item_indices]
    cluster_count = max(round(target_count), 1)
    sample_stride = len(item_indices) // (_KMEANS_SAMPLES_PER_CLUSTER * cluster_count) + 1
    kmeans = KMeans(cluster_count, init="random", n_init=1, max_iter=10, random_state=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # items without events can have identical embeddings
        labels = kmeans.fit(embeddings[::sample_stride]).predict(embeddings)
    order = np.argsort(labels, kind="stable")
    return np.split(item_indices[order], 1 + np.flatnonzero(np.diff(labels[order])))


def _summarize_block(embeddings: np.ndarray) -> np.ndarray:
    """Return the centroid, followed by the root of the mean variance of the dimensions."""
    return np.r_[embeddings.mean(0), embeddings.var(0).mean() ** 0.5]
