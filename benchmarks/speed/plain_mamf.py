"""Time a training step of the paper's MAMF against a reference implementation from standard Keras layers.

    python -m benchmarks.speed.plain_mamf

The reference has a padded Conv1D, encodes a description for each rating, and uses Keras's dense Adam. It gets the same
weights and batches, and the run fails unless its predictions match. The data is generated at the size of the paper's
Video Games set, with long-tailed items and words, and texts that fill about a third of their 128 words.
"""

import json
import time
from itertools import islice

import facetrec  # noqa: F401  (selects Keras 2)

# isort: split
import numpy as np
import tensorflow as tf
import tf_keras as keras

from facetrec.components.mamf.batches import BatchBuilder, shuffle_user_groups
from facetrec.components.mamf.ratings import RaggedArray, RatingDataset
from facetrec.config.mamf import MamfSettings
from facetrec.models.base.optimizer import LazyAdam
from facetrec.models.mamf.network import Mamf
from facetrec.models.mamf.packed_batch import ITEM_INDICES, REVIEW_INDICES, USES_OWN_REVIEW
from facetrec.models.mamf.scale import RatingScale

RATING_COUNT = 715_000
MAX_WORDS = 128
WARMUP_STEP_COUNT = 2
TIMED_STEP_COUNT = 8
TABLE_SIZES = {"user": 73_500, "item": 43_400, "review": 50_000, "description": 50_000, "category": 8000, "brand": 8000}
ITEM_ATTRIBUTES = ("description", "category", "brand")


def generate_batches(batch_count, batch_size, table_sizes=TABLE_SIZES, rating_count=RATING_COUNT, max_words=MAX_WORDS):
    """Return packed batches of random data."""
    random = np.random.default_rng(0)

    def draw_ids(name, count, rank_offset=30, exponent=1.0):
        """Draw from a Zipf-Mandelbrot distribution. A larger `rank_offset` flattens its head."""
        weights = (np.arange(1, table_sizes[name]) + rank_offset) ** -exponent
        return 1 + random.choice(len(weights), count, p=weights / weights.sum()).astype(np.int32)

    def draw_lists(name, lengths):
        # 100,000 such words have 9,000 distinct values; as many stems of real Amazon reviews have about 6,000.
        return RaggedArray(draw_ids(name, lengths.sum(), exponent=1.5), np.r_[0, np.cumsum(lengths)], lengths.max())

    def draw_texts(name, count):
        lengths = random.lognormal(np.log(max_words / 4), 0.9, count).astype(int)
        return draw_lists(name, np.clip(lengths, 1, max_words))

    user_indices = np.sort(draw_ids("user", rating_count, rank_offset=3000))
    rows = np.arange(rating_count)
    dataset = RatingDataset(
        user_indices=user_indices,
        user_starts=np.searchsorted(user_indices, user_indices),
        item_indices=draw_ids("item", rating_count, rank_offset=50),
        ratings=random.integers(1, 6, rating_count),
        timestamps=rows + 1,
        first_copy_indices=rows,
        is_held_out=np.zeros(rating_count, bool),
        is_target=np.zeros(rating_count, bool),
        has_review=np.ones(rating_count, bool),
        is_in_profile=np.ones(rating_count, bool),
        reviews=draw_texts("review", rating_count),
    )
    item_count = table_sizes["item"]
    item_attributes = {
        "description": draw_texts("description", item_count),
        "category": draw_lists("category", random.integers(0, 5, item_count)),
        "brand": draw_lists("brand", random.integers(0, 2, item_count)),
    }
    builder = BatchBuilder(item_attributes, np.ones(item_count, bool), RatingScale(1, 5))
    batches = builder.iterate_batches(dataset, shuffle_user_groups(dataset, random), rows, batch_size)
    return list(islice(batches, batch_count))


def repeat_items_per_rating(batch):
    """Return `batch` with the item inputs repeated for each rating. A rating's two examples still share them."""
    item_indices = batch[ITEM_INDICES][~batch[USES_OWN_REVIEW]]
    repeated_inputs = {name: batch[name][item_indices] for name in ("item", *ITEM_ATTRIBUTES)}
    _, first_positions = np.unique(item_indices, return_index=True)
    return batch | repeated_inputs | {ITEM_INDICES: first_positions[batch[ITEM_INDICES]]}


def build_reference_model(network, batch):
    """Return a functional model of standard layers with `network`'s weights, for inputs shaped like `batch`."""
    inputs = {name: keras.Input(values.shape[1:], dtype=values.dtype.name) for name, values in batch.items()}

    def apply_layer(layer, values, *weights):
        outputs = layer(values)
        layer.set_weights([weight.numpy() for weight in weights])
        return outputs

    def embed_ids(table, ids):
        return apply_layer(keras.layers.Embedding(*table.shape), ids, table)

    def compute_masked_mean(vectors, mask):
        weights = tf.cast(mask, tf.float32)[..., None]
        return tf.reduce_sum(vectors * weights, 1) / tf.maximum(tf.reduce_sum(weights, 1), 1)

    def apply_mlp(mlp, values):
        return apply_layer(keras.models.clone_model(mlp), values, *mlp.weights)

    def encode_feature(name):
        encoder = network.encoders[name]
        mask = inputs[name] > 0
        embeddings = embed_ids(encoder.table, inputs[name])
        if name in ("category", "brand"):
            return compute_masked_mean(embeddings, mask)
        embeddings *= tf.cast(mask, tf.float32)[..., None]
        embeddings = keras.layers.ZeroPadding1D((0, network.window_size - 1))(embeddings)
        convolution = keras.layers.Conv1D(network.filter_count, network.window_size, activation="relu")
        activations = apply_layer(convolution, embeddings, encoder.cnn.kernel, encoder.cnn.bias)
        return apply_mlp(encoder.projection, compute_masked_mean(activations, mask))

    def apply_tower(tower, ids, feature_vectors, feature_masks):
        tokens = tf.stack([embed_ids(tower.table, ids), *feature_vectors], 1)
        mask = tf.stack([ids >= 0, *feature_masks], 1)
        query, key, value = (
            apply_layer(keras.layers.Dense(network.embedding_dim, use_bias=False), tokens, kernel)
            for kernel in tower.attention.kernels
        )
        outputs = keras.layers.Attention()([query / network.embedding_dim**0.5, value, key], mask=[mask, mask])
        return apply_mlp(tower.mlp, keras.layers.Flatten()(outputs))

    review_mask = inputs[REVIEW_INDICES] >= 0
    review_vectors = tf.gather(encode_feature("review"), tf.maximum(inputs[REVIEW_INDICES], 0))
    mean_vectors = compute_masked_mean(review_vectors, review_mask)
    profiles = apply_mlp(network.profile_projection, mean_vectors)
    text_vectors = tf.where(inputs[USES_OWN_REVIEW][:, None], mean_vectors, profiles)
    user_vectors = apply_tower(network.user_tower, inputs["user"], [text_vectors], [tf.reduce_any(review_mask, 1)])

    attribute_masks = [tf.reduce_any(inputs[name] > 0, 1) for name in ITEM_ATTRIBUTES]
    attribute_vectors = [encode_feature(name) for name in ITEM_ATTRIBUTES]
    item_vectors = apply_tower(network.item_tower, inputs["item"], attribute_vectors, attribute_masks)
    pair_vectors = tf.concat([tf.gather(item_vectors, inputs[ITEM_INDICES]), user_vectors], 1)
    return keras.Model(inputs, tf.sigmoid(apply_mlp(network.head, pair_vectors))[:, 0])


def build_train_step(model, compute_loss, optimizer, example_batch):
    specs = {name: tf.TensorSpec([None, *values.shape[1:]], values.dtype) for name, values in example_batch.items()}

    @tf.function(input_signature=[specs], autograph=False)
    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = compute_loss(batch)
        pairs = zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        optimizer.apply_gradients([(gradient, weight) for gradient, weight in pairs if gradient is not None])
        return loss

    return train_step


def main():
    """Print the ratings per second of both implementations as JSON."""
    settings = MamfSettings(preset="paper")
    batches = generate_batches(WARMUP_STEP_COUNT + TIMED_STEP_COUNT, settings.batch_size)
    reference_batches = list(map(repeat_items_per_rating, batches))
    network = Mamf.from_settings(settings, TABLE_SIZES)
    reference = build_reference_model(network, reference_batches[0])
    np.testing.assert_allclose(network.predict_batch(batches[0]), reference(reference_batches[0]), atol=1e-5)

    def compute_network_loss(batch):
        return network.compute_batch_loss(batch, training=True)

    def compute_reference_loss(batch):
        return tf.reduce_mean(tf.square(reference(batch, training=True) - batch["rating"]))

    dense_adam = keras.optimizers.Adam(settings.learning_rate)
    train_steps = {
        "facetrec": build_train_step(network, compute_network_loss, LazyAdam(settings.learning_rate), batches[0]),
        "plain": build_train_step(reference, compute_reference_loss, dense_adam, reference_batches[0]),
    }
    step_seconds = {name: [] for name in train_steps}
    # The implementations alternate, so that both run under the same machine load.
    for batch_pair in zip(batches, reference_batches, strict=True):
        for (name, train_step), batch in zip(train_steps.items(), batch_pair, strict=True):
            start_time = time.perf_counter()
            train_step(batch).numpy()
            step_seconds[name].append(time.perf_counter() - start_time)
    medians = {name: np.median(seconds[WARMUP_STEP_COUNT:]) for name, seconds in step_seconds.items()}
    print(json.dumps({name: settings.batch_size / seconds for name, seconds in medians.items()}))


if __name__ == "__main__":
    main()
