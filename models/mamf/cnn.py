"""The convolutional text encoder."""

from collections.abc import Callable

import tensorflow as tf
import tf_keras as keras

from facetrec.models.base.tf_internals import is_compiled

# Filters are computed in blocks. Larger arrays would be memory-mapped again at each step, which doubles the step time.
FILTER_BLOCK_SIZE = 64


class TextCnn(keras.layers.Layer):
    """Embeds the words of a text, convolves them, and averages over the positions.

        c_t = ReLU(b + Σ_k E[w_{t+k}] K_k)      k = 0 .. window_size - 1
        o   = mean_t c_t

    A window starts at every word and reads zeros past the end, so a text shorter than the window is encoded too.
    An empty text gives zeros. `table_size` is the number of rows of E, including row 0 for padding.

    Two implementations share the weights. The padded one has static shapes, for XLA. The packed one skips the padding
    and multiplies each distinct word by K once, which is several times faster on a CPU.
    """

    def __init__(self, name: str, table_size: int, embedding_dim: int, filter_count: int, window_size: int) -> None:
        super().__init__(name=name)
        self.window_size = window_size
        self.filter_count = filter_count
        self.table = self.add_weight(f"{name}/table", (table_size, embedding_dim), initializer="uniform")
        self.kernel = self.add_weight(f"{name}/kernel", (window_size, embedding_dim, filter_count))
        self.bias = self.add_weight(f"{name}/bias", (filter_count,), initializer="zeros")
        self.built = True

    def call(self, word_ids: tf.Tensor) -> tf.Tensor:
        """Encode `word_ids` [text_count, length], right-padded with 0, as [text_count, filter_count]."""
        extended_ids = tf.pad(word_ids, [[0, 0], [0, self.window_size]])
        sums = self._sum_padded_windows(extended_ids) if is_compiled() else self._sum_packed_windows(extended_ids)
        word_counts = tf.reduce_sum(tf.cast(word_ids > 0, sums.dtype), 1, keepdims=True)
        return sums / tf.maximum(word_counts, 1)

    def _embed_words(self, word_ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.table, word_ids) * tf.cast(word_ids > 0, self.compute_dtype)[..., None]

    def _sum_padded_windows(self, word_ids: tf.Tensor) -> tf.Tensor:
        """Return Σ_t c_t for each text, by a dense convolution over the words and the padding."""
        activations = tf.nn.relu(tf.nn.conv1d(self._embed_words(word_ids), self.kernel, 1, "VALID") + self.bias)
        first_word_ids = word_ids[:, : tf.shape(activations)[1]]
        return tf.reduce_sum(activations * tf.cast(first_word_ids > 0, activations.dtype)[..., None], 1)

    def _sum_packed_windows(self, word_ids: tf.Tensor) -> tf.Tensor:
        """Return Σ_t c_t for each text, from one product E[w] K_k for each distinct word w and offset k."""
        flat_ids = tf.reshape(word_ids, [-1])
        offsets = tf.range(self.window_size)
        window_starts = tf.cast(tf.where(flat_ids > 0)[:, 0], tf.int32)
        window_word_ids = tf.gather(flat_ids, window_starts[:, None] + offsets)
        unique_ids, unique_indices = tf.unique(tf.reshape(window_word_ids, [-1]))

        # Each term of the sum over k is one row of `products`, and belongs to one window.
        term_indices = tf.range(tf.size(unique_indices))
        product_indices = unique_indices * self.window_size + term_indices % self.window_size
        window_indices = term_indices // self.window_size
        text_indices = window_starts // tf.shape(word_ids)[1]

        @tf.custom_gradient
        def sum_activations(products: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            """The custom gradient keeps a boolean mask, which takes a quarter of the memory of the activations."""
            activations = tf.nn.relu(tf.sparse.segment_sum(products, product_indices, window_indices))
            is_active = activations > 0
            product_count = tf.shape(products)[0]

            def compute_gradient(upstream: tf.Tensor) -> tf.Tensor:
                window_gradients = tf.gather(upstream, text_indices) * tf.cast(is_active, upstream.dtype)
                return tf.raw_ops.SparseSegmentSumGrad(
                    grad=window_gradients,
                    indices=product_indices,
                    segment_ids=window_indices,
                    output_dim0=product_count,
                )

            return tf.math.unsorted_segment_sum(activations, text_indices, tf.shape(word_ids)[0]), compute_gradient

        # The bias is folded into the kernel: a constant input of 1 adds b / window_size at each offset.
        embeddings = tf.pad(self._embed_words(unique_ids), [[0, 0], [0, 1]], constant_values=1)
        bias_row = tf.tile(self.bias[None, None] / self.window_size, [1, self.window_size, 1])
        kernel = tf.concat([tf.transpose(self.kernel, [1, 0, 2]), bias_row], 0)
        block_sums = []
        for first_filter in range(0, self.filter_count, FILTER_BLOCK_SIZE):
            kernel_block = kernel[..., first_filter : first_filter + FILTER_BLOCK_SIZE]
            products = tf.matmul(embeddings, tf.reshape(kernel_block, [kernel_block.shape[0], -1]))
            block_sums.append(sum_activations(tf.reshape(products, [-1, kernel_block.shape[2]])))
        return tf.concat(block_sums, 1)
