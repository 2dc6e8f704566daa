"""Drops each optional column and table in turn, runs the steps up to Transform, and computes the ranker's features."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from facetrec import Config, demo
from facetrec.components.ingest.dataset import Dataset
from facetrec.components.registry import PLUGINS
from facetrec.config.config import MODEL_SECTIONS
from facetrec.models.base.sparse_ops import UserItemPairs
from facetrec.models.ranker.network import Ranker
from facetrec.pipeline.definition import ModelPipeline, assemble_pipeline
from facetrec.pipeline.local.launcher import launch_pipeline, open_run_session
from facetrec.schema import columns as c
from facetrec.schema import padding
from facetrec.schema.signatures import ITEM_ATTRIBUTE_INPUTS, USER_INPUTS

TABLES = demo.generate_tables(user_count=60, item_count=24, day_count=10, seed=3)
TABLES["events"] = TABLES["events"].assign(category="Any", order=TABLES["events"]["timestamp"], quantity=2)
OPTIONAL_COLUMNS = {
    table.name: [name for name in table.schema.names if name not in table.required]
    for table in (c.EVENTS, c.REVIEWS, c.ITEMS)
}


def generate_cases():
    """Yield `(model, dropped interaction columns, dropped item columns)`. None as the last drops the whole catalogue.

    To need few runs, each case drops an item attribute, another item column and an interaction column together.
    """
    other_item_columns = [name for name in OPTIONAL_COLUMNS["items"] if name not in ITEM_ATTRIBUTE_INPUTS]
    assert len(other_item_columns) <= len(ITEM_ATTRIBUTE_INPUTS)
    for model, section in MODEL_SECTIONS.items():
        for index, attribute in enumerate(ITEM_ATTRIBUTE_INPUTS):
            selection = slice(index, index + 1)
            yield model, OPTIONAL_COLUMNS[section][selection], [attribute, *other_item_columns[selection]]
        yield model, OPTIONAL_COLUMNS[section], None


def write_inputs(directory, model, dropped_interaction_columns, dropped_item_columns):
    """Write the tables without those columns, and return their config."""
    section = MODEL_SECTIONS[model]
    TABLES[section].drop(columns=dropped_interaction_columns).to_csv(directory / "interactions.csv", index=False)
    sources = {section: {"path": str(directory / "interactions.csv")}}
    if model == "maint":
        sources[section]["target"] = "buy"
    if dropped_item_columns is not None:
        TABLES["items"].drop(columns=dropped_item_columns).to_csv(directory / "items.csv", index=False)
        sources["items"] = {"path": str(directory / "items.csv")}
    return Config(root=str(directory), **sources, **{model: {"width": 8}})


def compute_ranker_features(learner, model):
    """Return the features [19, feature_count] of the first 19 items for the learner's warm-up request."""
    recommender = learner.build_recommender(Ranker(learner.settings.ranker, learner.build_feature_spec()))
    learner.fit_scorers(recommender)
    warmup_inputs = learner.build_warmup_inputs()
    user_inputs = [tf.constant(padding.build_input_array(name, [warmup_inputs[name]])) for name in USER_INPUTS[model]]
    query_context = recommender.build_query_context(user_inputs, tf.zeros([1], tf.int64), tf.zeros([0], tf.string))
    feature_extractor = recommender.build_feature_extractor(query_context)
    candidates = UserItemPairs.from_padded(tf.range(1, 20)[None])
    return recommender.build_ranker_inputs(query_context, feature_extractor, candidates)["features"].numpy()


@pytest.mark.parametrize(
    ("model", "dropped_interaction_columns", "dropped_item_columns"), list(generate_cases()), ids=str
)
def test_loss_and_features_are_finite_without(tmp_path, model, dropped_interaction_columns, dropped_item_columns):
    config = write_inputs(tmp_path, model, dropped_interaction_columns, dropped_item_columns)
    # TFX would fail if it parsed the script's `-v` as its own flag.
    with open_run_session(config) as progress_handler, mock.patch("sys.argv", ["scheduled.py", "-v"]):
        launch_pipeline(assemble_pipeline(config, ModelPipeline(config, model).components), config, progress_handler)

    [examples_directory] = tmp_path.glob("artifacts/*/examples/*")
    [transform_directory] = tmp_path.glob("artifacts/*/transform_graph/*")
    learner = PLUGINS[model].create_learner(Dataset(str(examples_directory), "train", str(transform_directory)), config)
    batch = tf.nest.map_structure(tf.constant, next(learner.iterate_batches(np.random.default_rng(0))))
    assert np.isfinite(learner.network.compute_batch_loss(batch))
    features = compute_ranker_features(learner, model)
    assert np.isfinite(features).all()
    assert len(np.unique(features, axis=0)) > 10
