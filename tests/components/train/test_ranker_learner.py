"""The ranker's training data for both models, on the demo shop's dataset."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tensorflow as tf
from scipy.special import expit
from upath import UPath

from facetrec import Config
from facetrec.components.ingest.dataset import ALL, TRAIN, VALIDATION, Dataset
from facetrec.components.registry import PLUGINS
from facetrec.components.train.network_weights import transfer_weights
from facetrec.components.train.ranker_learner import RankerLearner
from facetrec.components.train.ranker_weights import load_ranker, save_ranker
from facetrec.models.base.sparse_ops import UserItemPairs
from facetrec.models.ranker import batch_keys
from facetrec.models.ranker.network import Ranker
from facetrec.schema import padding
from facetrec.schema.signatures import USER_INPUTS
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.store.results import RunResult
from facetrec.store.version_files import RANKER_WEIGHTS_FILE

REPLACEMENT_ITEMS = ("0239", "0238")


class EditedDataset(Dataset):
    """A dataset in which the item of `edited_row`, if that is set, is `replacement_item`."""

    edited_row = None
    replacement_item = None

    def iterate_rows(self, split, random=None):
        for rows in super().iterate_rows(split, random):
            items = rows["item"].to_numpy()
            if self.edited_row:
                matches = [
                    rows[name].to_numpy() == getattr(self.edited_row, name) for name in ("user", "item", "timestamp")
                ]
                items[np.all(matches, axis=0)] = self.replacement_item
            yield rows.set_column(rows.column_names.index("item"), "item", pa.array(items, pa.string()))


def open_dataset(shop, model_name, training_split=TRAIN):
    step = "Transform" if training_split == TRAIN else "RefitTransform"
    examples_uri = shop.get_artifact(f"{model_name}_ExampleGen/examples")
    return EditedDataset(examples_uri, training_split, shop.get_artifact(f"{model_name}_{step}/transform_graph"))


def create_learner(shop, model_name, dataset):
    config = Config.load(shop.config_file)
    getattr(config, model_name).ranker.moments = 10**6  # so that no query is left out by sampling
    return PLUGINS[model_name].create_learner(dataset, config)


def compute_features(recommender, user_inputs):
    """Return the ranker's features of every item, for one query directly after its history."""
    inputs = [tf.constant(values) for values in user_inputs]
    context = recommender.build_query_context(inputs, tf.zeros([1], tf.int64), tf.zeros([0], tf.string))
    pairs = UserItemPairs.from_padded(tf.range(recommender.item_table.item_count)[None])
    ranker_inputs = recommender.build_ranker_inputs(context, recommender.build_feature_extractor(context), pairs)
    return ranker_inputs[batch_keys.FEATURES].numpy()


@pytest.mark.parametrize(
    ("model_name", "training_split", "split"),
    [("maint", TRAIN, TRAIN), ("maint", TRAIN, VALIDATION), ("maint", ALL, ALL), ("mamf", TRAIN, TRAIN)],
)
def test_label_does_not_leak_into_its_features(shop, model_name, training_split, split):
    """One relevant row gets each of two items in turn. The features of its query must be the same both times."""
    rows = pa.concat_tables(open_dataset(shop, model_name, training_split).iterate_rows(split)).to_pandas()
    previous_timestamps = rows.groupby("user")["timestamp"].shift()
    rows = rows.query("behavior == 'buy'" if model_name == "maint" else "rating >= 4")
    rows = rows[(rows["held_out"] > 0) == (split == VALIDATION)]
    rows = rows[(rows["timestamp"] > rows["timestamp"].median()) & ~rows["item"].isin(REPLACEMENT_ITEMS)]

    def compute_edited_features(row, item):
        """Return the features of the query for `row`: during training, and after the scorers have seen all rows."""
        dataset = open_dataset(shop, model_name, training_split)
        dataset.edited_row = row
        dataset.replacement_item = item
        learner = create_learner(shop, model_name, dataset)
        recommender = learner.build_recommender(Ranker(learner.settings.ranker, learner.build_feature_spec()))
        # The last user input identifies the query: MAMF's user, or the timestamps of MAINT's history.
        query_key = row.user.encode() if model_name == "mamf" else previous_timestamps[row.Index]
        query_inputs = None
        for examples in learner.iterate_ranking_examples(recommender):
            for index in np.flatnonzero((examples.relevant_items == item).any(1)):
                user_inputs = [values[index : index + 1] for values in examples.user_inputs]
                if user_inputs[-1].max() == query_key:
                    query_inputs = user_inputs
                    training_features = compute_features(recommender, query_inputs)
        if query_inputs is None:
            return None
        return training_features, compute_features(recommender, query_inputs)

    for row in rows.itertuples():
        first_result = compute_edited_features(row, REPLACEMENT_ITEMS[0])
        if first_result:
            break
    first_training_features, first_final_features = first_result
    second_training_features, second_final_features = compute_edited_features(row, REPLACEMENT_ITEMS[1])
    np.testing.assert_array_equal(first_training_features, second_training_features)
    # This shows that the test can fail: scorers that are fitted on the row do reveal its item.
    assert (first_final_features != second_final_features).any() == (split != VALIDATION)


@pytest.mark.parametrize("model_name", ["maint", "mamf"])
def test_training_scores_match_the_exported_model(shop, model_name):
    candidate_directory = UPath(shop.get_candidate(model_name))
    dataset = open_dataset(shop, model_name)
    learner = create_learner(shop, model_name, dataset)
    transfer_weights(candidate_directory, learner)
    ranker = load_ranker(learner.settings.ranker, candidate_directory)
    recommender = learner.build_recommender(ranker)

    # All available items are made relevant, so that all of them are sampled.
    items = dataset.catalogue.filter(pc.field("available"))["item"].to_numpy()
    *_, examples = learner.iterate_ranking_examples(recommender)
    query_count = len(examples.query_times)
    examples = examples._replace(
        relevant_items=np.tile(items, (query_count, 1)),
        in_next_order=np.ones((query_count, len(items)), bool),
        query_times=np.zeros_like(examples.query_times),
    )
    feature_statistics = ranker.feature_statistics.numpy()
    rows = RankerLearner(recommender, [examples], seed=0).rows
    ranker.feature_statistics.assign(feature_statistics)
    training_scores = np.exp(ranker.predict_log_probabilities(rows)).reshape(query_count, -1)

    request = dict(zip(USER_INPUTS[model_name], examples.user_inputs, strict=True))
    exported_model = LoadedModel(candidate_directory)
    response = exported_model.call("rank", request | {"candidates": examples.relevant_items})
    served_scores = response["scores"]
    if model_name == "mamf":
        # MAMF's served score also has the probability of a high rating as a factor, which is divided out here.
        users = np.repeat(request["user"], len(items))
        reviews = padding.build_input_array("review", [""] * len(users))
        predictions = exported_model.call("rate", {"user": users, "item": response["items"].ravel(), "review": reviews})
        unit_ratings = (predictions["prediction"].reshape(query_count, -1) - 1) / 4
        served_scores = np.exp(served_scores + 20 * (unit_ratings < 0.45)) / expit((unit_ratings - 0.7) / 0.15)
    # The tolerance allows for the float16 features of training.
    np.testing.assert_allclose(np.sort(training_scores), np.sort(served_scores), rtol=0.03)


@pytest.mark.parametrize("model_name", ["maint", "mamf"])
def test_ranker_training_is_validated_and_logged(shop, model_name):
    history = RunResult.load(shop.layout, model_name).training.ranker
    assert history.epochs[history.best_epoch].validation_loss < 0.9 * history.epochs[0].validation_loss
    log_directory = UPath(shop.get_artifact(f"{model_name}_Trainer/model_run"), "ranker")
    assert any(log_directory.glob("events.out.tfevents*"))


def test_saved_ranker_file_does_not_depend_on_frozen_layers(shop, tmp_path):
    candidate_directory = UPath(shop.get_candidate("maint"))
    ranker = load_ranker(Config.load(shop.config_file).maint.ranker, candidate_directory)
    ranker.network_gate.trainable = False
    (tmp_path / RANKER_WEIGHTS_FILE).parent.mkdir()
    save_ranker(ranker, UPath(tmp_path))
    with (
        np.load(tmp_path / RANKER_WEIGHTS_FILE) as actual,
        np.load(candidate_directory / RANKER_WEIGHTS_FILE) as expected,
    ):
        np.testing.assert_equal(dict(actual), dict(expected))
