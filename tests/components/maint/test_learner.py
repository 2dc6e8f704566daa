"""MAINT's batches and network, on the demo shop's dataset."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from scipy.special import log_softmax
from upath import UPath

from facetrec import Config
from facetrec.components.ingest.dataset import ALL, TRAIN, Dataset
from facetrec.components.maint.data.batches import BatchBuilder
from facetrec.components.maint.data.sequences import EventSequences
from facetrec.components.maint.learner import MaintLearner
from facetrec.components.train.loop import TrainingLoop
from facetrec.components.train.network_weights import save_network_weights, transfer_weights
from facetrec.config.maint import MaintSettings
from facetrec.models.maint.sequence_batch import SequenceBatch
from facetrec.schema import padding
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.store.results import TrainingHistory


@pytest.fixture(scope="module")
def datasets(shop):
    examples_uri = shop.get_artifact("maint_ExampleGen/examples")
    return {
        TRAIN: Dataset(examples_uri, TRAIN, shop.get_artifact("maint_Transform/transform_graph")),
        ALL: Dataset(examples_uri, ALL, shop.get_artifact("maint_RefitTransform/transform_graph")),
    }


@pytest.fixture(scope="module")
def live_learner(shop, datasets):
    """A learner with the live model's weights."""
    learner = MaintLearner(datasets[ALL], Config.load(shop.config_file))
    transfer_weights(shop.layout.get_live_version("maint"), learner)
    return learner


def create_learner(shop, dataset, **settings):
    config = Config.load(shop.config_file)
    config.maint = MaintSettings(**settings)
    return MaintLearner(dataset, config)


def randomize_weights(network):
    for weight in network.trainable_weights:
        weight.assign(np.random.default_rng(1).normal(0, 0.4, weight.shape))


def generate_history(length):
    """Return (item, behaviour, timestamp) tuples, with many equal timestamps."""
    random = np.random.default_rng(0)
    timestamps = 1_700_000_000 + np.cumsum(random.choice([0, 0, 40, 9000], length))
    items = [f"{item:04}" for item in random.integers(60, size=length)]
    behaviors = random.choice(["view", "view", "cart", "buy"], length)
    return list(zip(items, behaviors.tolist(), timestamps.tolist(), strict=True))


def build_table(history):
    items, behaviors, timestamps = zip(*history, strict=True)
    columns = {"user": ["u"] * len(history), "item": items, "behavior": behaviors, "timestamp": timestamps}
    return pa.table(columns | {"held_out": [0] * len(history)})


def encode_history(learner, history):
    return EventSequences(build_table(history), learner.dataset.encoder, "buy", learner.input_behaviors)


def build_padded_features(events):
    """Return one user's `events` as the features that `Maint.fit` and `Maint.predict` take."""
    return {
        "items": events.item_indices[None],
        "behaviors": events.behavior_indices[None] + 1,
        "timestamps": events.timestamps[None],
    }


def encode_prefixes(learner, history, share_window):
    """Return the encoder's output before each event, from one shared window or from a window for each."""
    target_indices = np.arange(len(history))
    window_ids = np.zeros_like(target_indices) if share_window else target_indices
    sequences = learner.batch_builder.build_sequence_batch(encode_history(learner, history), target_indices, window_ids)
    return learner.network.encode_sequences(sequences)


def get_first_batch(learner):
    return tf.nest.map_structure(tf.constant, next(learner.iterate_batches(np.random.default_rng(0))))


def encode_batch(learner, batch, training=False):
    sequences = SequenceBatch(*(batch[name] for name in SequenceBatch._fields))
    return learner.network.encoder(sequences, training=training).user_embeddings.numpy()


def test_shared_window_equals_separate_windows(live_learner):
    shared = encode_prefixes(live_learner, generate_history(20), share_window=True)
    separate = encode_prefixes(live_learner, generate_history(20), share_window=False)
    np.testing.assert_allclose(shared.user_embeddings, separate.user_embeddings, atol=1e-5)


@pytest.mark.parametrize("index", [3, 9, 15])
def test_event_affects_only_predictions_at_later_timestamps(live_learner, index):
    history = generate_history(20)
    timestamps = np.array([timestamp for _, _, timestamp in history])
    edited_history = history.copy()
    edited_history[index] = ("0200", "buy", int(timestamps[index]))
    original = encode_prefixes(live_learner, history, share_window=True).user_embeddings.numpy()
    edited = encode_prefixes(live_learner, edited_history, share_window=True).user_embeddings.numpy()
    is_later = timestamps > timestamps[index]
    np.testing.assert_allclose(original[~is_later], edited[~is_later], atol=1e-6)
    assert (np.abs(original - edited)[is_later].max(1) > 1e-3).all()


def test_training_and_serving_encode_a_history_equally(shop, live_learner):
    history = list(dict.fromkeys(generate_history(130)))
    trained = encode_prefixes(live_learner, [*history, ("0001", "buy", 1_800_000_000)], share_window=False)
    [(_, request)] = padding.iterate_history_batches(
        build_table(history[::-1]), np.array([0]), np.array([len(history)])
    )
    served = LoadedModel(str(shop.layout.get_live_version("maint"))).call("explain", request)
    np.testing.assert_allclose(served["attention"][0], trained.attention_weights[-1], atol=1e-5)
    np.testing.assert_allclose(served["gates"][0], trained.gates[-1], atol=1e-5)


@pytest.mark.parametrize("length", [5, 130])
def test_padded_and_packed_inputs_give_equal_embeddings(live_learner, length):
    history = generate_history(length)
    packed = encode_prefixes(live_learner, [*history, ("0001", "buy", 1_800_000_000)], share_window=False)
    padded = live_learner.network.encode_users(build_padded_features(encode_history(live_learner, history)))
    for padded_values, packed_values in zip(padded, packed, strict=True):
        np.testing.assert_allclose(padded_values[0], packed_values[-1], atol=1e-5)


@pytest.mark.parametrize("length", [15, 130])
def test_padded_and_packed_inputs_give_equal_losses(shop, datasets, length):
    class UnshiftedGenerator(np.random.Generator):
        def integers(self, high, size):
            """Split every history at the offset 0, as `fit` does."""
            return np.zeros(size, int)

    learner = create_learner(shop, datasets[TRAIN], ranker={"enabled": False}, balance=0, negatives=None)
    randomize_weights(learner.network)
    # The pipeline leaves items without events out of its softmax, so the comparison gives every item one.
    event_counts = np.r_[0, np.ones(len(learner.item_features.item_ids) - 1, int)]
    batch_builder = BatchBuilder(learner.settings, event_counts)
    events = encode_history(learner, generate_history(length))
    [batch] = batch_builder.iterate_batches(events, UnshiftedGenerator(np.random.PCG64(0)))
    packed_loss = learner.network.compute_batch_loss(tf.nest.map_structure(tf.constant, batch))
    padded_loss = learner.network.compute_loss(build_padded_features(events))
    assert float(padded_loss) == pytest.approx(float(packed_loss), rel=1e-5)


def test_events_are_labelled_by_later_purchases_and_recent_history(live_learner):
    history = [("a", "view", 1), ("b", "buy", 2), ("a", "buy", 3), ("b", "view", 4), ("c", "view", 5)]
    events = encode_history(live_learner, history)
    assert events.leads_to_purchase.tolist() == [True, True, True, False, False]
    assert events.is_new_item(recent_event_count=100).tolist() == [True, True, False, False, True]
    assert events.is_new_item(recent_event_count=1).all()


def test_paper_loss_is_item_plus_category_cross_entropy(shop, datasets):
    learner = create_learner(shop, datasets[TRAIN], preset="paper", category_weight=0.5)
    batch = get_first_batch(learner)
    user_embeddings = encode_batch(learner, batch)
    item_embedding = learner.network.item_embedding
    target_items = batch["target_items"].numpy()

    def compute_cross_entropy(embedding, classes, labels):
        log_probabilities = log_softmax(user_embeddings @ embedding.table.numpy()[classes].T, 1)
        return -np.mean(log_probabilities[np.arange(len(labels)), np.searchsorted(classes, labels)])

    item_categories = learner.item_features.attribute_ids[:, 0]
    leaf_categories = np.unique(item_categories[1:])
    assert len(leaf_categories) == 12  # which excludes parent categories and brands
    item_loss = compute_cross_entropy(
        item_embedding.output_embedding, batch["negative_items"].numpy()[1:], target_items
    )
    category_loss = compute_cross_entropy(
        item_embedding.category_embedding, leaf_categories, item_categories[target_items]
    )
    assert float(learner.network.compute_batch_loss(batch)) == pytest.approx(item_loss + 0.5 * category_loss, rel=1e-4)


def compute_gradient_norm(shop, dataset, settings):
    learner = create_learner(shop, dataset, batch_size=128, dropout=0, **settings)
    randomize_weights(learner.network)
    batch = get_first_batch(learner)
    with tf.GradientTape() as tape:
        loss = learner.network.compute_batch_loss(batch, training=True)
    return float(tf.linalg.global_norm(tape.gradient(loss, learner.network.trainable_weights)))


@pytest.fixture(scope="module")
def default_gradient_norm(shop, datasets):
    return compute_gradient_norm(shop, datasets[TRAIN], {})


@pytest.mark.parametrize(
    "settings",
    [*(MaintSettings.ABLATIONS | MaintSettings.REFERENCES).values(), {"ignore_behaviors": ["cart"]}, {"negatives": 50}],
)
def test_each_network_setting_changes_the_gradients(shop, datasets, default_gradient_norm, settings):
    gradient_norm = compute_gradient_norm(shop, datasets[TRAIN], settings)
    affects_network = "scorers" not in settings
    assert np.isfinite(gradient_norm)
    assert (gradient_norm != pytest.approx(default_gradient_norm, rel=1e-5)) == affects_network


def test_paper_preset_applies_dropout_only_to_user_embeddings(shop, datasets):
    learner = create_learner(shop, datasets[TRAIN], preset="paper")
    batch = get_first_batch(learner)
    with_dropout = encode_batch(learner, batch, training=True)
    without_dropout = encode_batch(learner, batch, training=False)
    assert np.mean(with_dropout[without_dropout != 0] == 0) == pytest.approx(0.2, abs=0.02)
    is_retained = with_dropout != 0
    np.testing.assert_allclose(0.8 * with_dropout[is_retained], without_dropout[is_retained], rtol=1e-4)


class PlantedDataset(Dataset):
    """A log in which item n is always followed by item n + 1, and all items are equally popular."""

    def iterate_rows(self, split, random=None):
        steps = np.tile(np.arange(8), 600)
        users = np.repeat(np.arange(600), 8)
        yield pa.table(
            {
                "user": [f"u{user:03}" for user in users],
                "item": [f"{item:04}" for item in (users + steps) % 30],
                "behavior": ["buy"] * len(steps),
                "timestamp": 60 * steps,
                "held_out": np.zeros_like(steps),
                "order": [""] * len(steps),
                "quantity": np.zeros_like(steps),
            }
        )


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_training_loop_learns_a_planted_pattern(shop, datasets, preset, tmp_path):
    dataset = PlantedDataset(str(datasets[TRAIN].directory), TRAIN, datasets[TRAIN].transform_uri)
    learner = create_learner(shop, dataset, preset=preset, width=16, aspect_width=8, batch_size=128, learning_rate=0.02)
    first_items = range(28)
    request = {
        "items": [[f"{item:04}", f"{item + 1:04}"] for item in first_items],
        "behaviors": [["buy", "buy"]] * len(first_items),
        "timestamps": [[0, 60]] * len(first_items),
        "k": [1] * len(first_items),
        "exclude": ["seen"] * len(first_items),
    }
    inputs = {name: tf.constant(padding.build_input_array(name, values)) for name, values in request.items()}

    def compute_hit_rate():
        top_items = learner.build_recommender(None).retrieve(**inputs)["items"].numpy()[:, 0]
        return np.mean(top_items == [b"%04d" % (item + 2) for item in first_items])

    assert compute_hit_rate() < 0.2
    history = TrainingHistory(device="CPU", warm=False, epochs=[])
    loop = TrainingLoop(learner, seed=0, strategy=tf.distribute.get_strategy())
    loop.run(history, 4, UPath(tmp_path / "checkpoint.npz"), log_directory=None, is_chief=False)
    assert compute_hit_rate() > 0.8


def test_weights_are_transferred_by_id_to_another_vocabulary(shop, datasets, live_learner, tmp_path):
    save_network_weights(live_learner, tmp_path, "", [])
    new_learner = MaintLearner(datasets[ALL], Config.load(shop.config_file))
    table = new_learner.network.item_embedding.id_embedding.table
    reversed_ids = live_learner.item_features.item_ids[:0:-1]
    new_learner.table_ids[table.name] = np.r_[reversed_ids, [b"new"]].astype(object)
    initial_values = table.numpy()
    transfer_weights(tmp_path, new_learner)

    live_network = live_learner.network
    np.testing.assert_array_equal(table[:-1], live_network.item_embedding.id_embedding.table.numpy()[:0:-1])
    np.testing.assert_array_equal(table[-1], initial_values[-1])
    np.testing.assert_array_equal(new_learner.network.encoder.fusion.kernel, live_network.encoder.fusion.kernel)


def test_batch_size_grows_with_event_count_unless_configured():
    resolved = [MaintSettings(l2=0.4).resolve_batch_size(event_count) for event_count in (10, 409_600, 10**9)]
    assert [(settings.batch_size, settings.l2) for settings in resolved] == [(1024, 0.4), (2048, 0.2), (4096, 0.1)]
    assert MaintSettings(batch_size=7).resolve_batch_size(10**9) == MaintSettings(batch_size=7)
