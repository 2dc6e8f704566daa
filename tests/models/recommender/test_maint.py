"""How the demo's pushed MAINT model reads a history."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from upath import UPath

from facetrec import Config, InputError, Recommender
from facetrec.components.ingest.dataset import Dataset
from facetrec.components.maint.learner import MaintLearner
from facetrec.components.train import network_weights, ranker_weights
from facetrec.models.recommender.request_events import RequestEvents
from facetrec.schema import padding
from facetrec.schema.signatures import OPTION_INPUTS
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.serving.saved_model import checkpoint_editor
from facetrec.serving.saved_model.export import export_recommender
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.store.state.snapshot import CurrentData

NOW = 1_705_000_000
UNAVAILABLE_ITEM_ID = "0039"
SESSION = [("0003", "view", NOW), ("0015", "view", NOW), ("0027", "view", NOW + 60), ("0015", "cart", NOW + 90)]


@pytest.fixture(scope="module")
def live_version(shop):
    return shop.layout.get_live_version("maint")


@pytest.fixture(scope="module")
def model(live_version):
    return LoadedModel(live_version)


@pytest.fixture(scope="module")
def client(shop):
    with Recommender(shop.config_file) as client:
        yield client


@pytest.fixture(scope="module")
def recommender(shop, live_version):
    """An in-memory recommender whose config has the negative behaviour "mute"."""
    config = Config.load(shop.config_file)
    config.events.exclude_behaviors = ["mute"]
    return build_recommender(create_refit_learner(shop, config), config, live_version)


def create_refit_learner(shop, config):
    transform_uri = shop.get_artifact("maint_RefitTransform/transform_graph")
    return MaintLearner(Dataset(shop.get_artifact("maint_ExampleGen/examples"), "all", transform_uri), config)


def build_recommender(learner, config, version):
    """Return an in-memory recommender with the ranker of `version`."""
    recommender = learner.build_recommender(ranker_weights.load_ranker(config.maint.ranker, version))
    learner.fit_scorers(recommender)
    recommender.trace_shared_functions()
    return recommender


def build_inputs(events, **options):
    """Return the inputs of a batch of one history of (item, behavior, timestamp) tuples."""
    history = {name: [event[index] for event in events] for index, name in enumerate(padding.HISTORY_COLUMNS)}
    return {name: padding.build_input_array(name, [value]) for name, value in (history | options).items()}


def recommend(model, events, k=10, **filters):
    """Return the scores by item id, best first."""
    default_filters = {"exclude": "", "blocked": [], "allowed": [], "categories": []}
    outputs = model.call("recommend_filtered", build_inputs(events, k=k, **default_filters | filters))
    return dict(zip(padding.decode_strings(outputs["items"][0]), outputs["scores"][0], strict=True))


def test_cart_item_ranks_first_and_scores_are_probabilities(model):
    scores = recommend(model, SESSION, 1000, exclude="none")
    assert next(iter(scores)) == "0015"
    assert 0.7 < sum(scores.values()) < 1.5  # an order of this shop has one item


@pytest.mark.parametrize(
    "events",
    [
        SESSION[::-1],
        [("", "", 0), *SESSION[:2], ("", "buy", NOW + 999), *SESSION[2:], ("", "", 0)],
        [(item, f" {behavior.upper()}", timestamp) for item, behavior, timestamp in SESSION],
        [(item, behavior, timestamp * 1000) for item, behavior, timestamp in SESSION],
        [*SESSION, SESSION[2]],
    ],
    ids=["order", "padding", "letter case", "milliseconds", "duplicate"],
)
def test_equivalent_histories_get_same_recommendations(model, events):
    assert recommend(model, events) == pytest.approx(recommend(model, SESSION), rel=1e-4)


def test_empty_history_gets_popular_items(model, shop):
    events = pd.read_csv(shop.directory / "events.csv", dtype=str)
    popular_items = set(events["item"].value_counts().index[:40])
    recommended_items = list(recommend(model, []))
    assert len(popular_items.intersection(recommended_items)) >= 7

    zero_length_history = {name: values[:, :0] for name, values in build_inputs([]).items()}
    outputs = model.call("recommend", zero_length_history | {"k": np.array([10], np.int32)})
    assert padding.decode_strings(outputs["items"][0]).tolist() == recommended_items


def test_unknown_behavior_error_lists_known_behaviors(client):
    with pytest.raises(InputError, match=r"Unknown behaviour: purchase\. It must be one of: buy, cart, view"):
        client.recommend([*SESSION, ("0003", "purchase", NOW)])


def test_behaviors_are_normalized_and_renamed_as_by_reader():
    events = RequestEvents.from_padded(
        items=tf.constant([["a", "b", "c", ""]]),
        behaviors=tf.constant([["Buy", "purchase", "5.0", "anything"]]),
        timestamps=tf.constant([[1, 2, 3, 0]], tf.int64),
        behavior_aliases={"buy": "purchase", "purchase": "purchase", "5": "like"},
    )
    assert events.behaviors.numpy().tolist() == [b"purchase", b"purchase", b"like"]


def test_unknown_history_item_is_recommended_and_filtered_with_incomplete_catalogue(live_version, tmp_path):
    snapshot = CurrentData(is_complete=False).build_snapshot(live_version)
    checkpoint_editor.write_refreshed_copy(live_version, snapshot, UPath(tmp_path))
    model = LoadedModel(tmp_path)
    unknown_id = "新しい\n1e5"
    events = [*SESSION[:3], (unknown_id, "cart", NOW + 90)]
    assert next(iter(recommend(model, events))) == unknown_id
    for filters in ({"exclude": "seen"}, {"blocked": [unknown_id]}, {"allowed": ["0001"]}, {"categories": ["Music"]}):
        assert unknown_id not in recommend(model, events, **filters)


def test_boost_does_not_change_similar_items(live_version, client, tmp_path):
    snapshot = CurrentData(is_complete=False).build_snapshot(live_version)
    boosts = np.where(snapshot.catalogue["item"].to_numpy() == "0100", 5, 1).astype(np.float32)
    catalogue = snapshot.catalogue.set_column(snapshot.catalogue.column_names.index("boost"), "boost", [boosts])
    checkpoint_editor.write_refreshed_copy(live_version, snapshot._replace(catalogue=catalogue), UPath(tmp_path))
    with Recommender(tmp_path) as boosted_client:
        assert boosted_client.similar("0019", 1000) == client.similar("0019", 1000)
        [original] = client.together("0019", allowed=["0100"])
        assert boosted_client.together("0019", allowed=["0100"]) == [("0100", pytest.approx(5 * original.score))]


def test_exclusions_cover_events_before_the_network_window(model):
    bought_items = [*recommend(model, SESSION), "unknown"]
    old_purchases = [(item, "buy", NOW - 10**7) for item in bought_items]
    filler_views = [("0200", "view", NOW - 5000 + second) for second in range(3000)]
    events = [*old_purchases, *filler_views, *SESSION, ("unknown", "cart", NOW + 99)]
    assert set(recommend(model, events, exclude="none")) & set(bought_items)
    assert not set(recommend(model, events, 1000, exclude="bought")) & set(bought_items)


def test_cart_score_decays_with_idle_time_up_to_training_maximum(client):
    scores = [
        dict(client.recommend(SESSION, 1000, now=NOW + 90 + idle_days * SECONDS_PER_DAY))["0015"]
        for idle_days in (0, 5, 500, 5000)
    ]
    assert dict(client.recommend(SESSION))["0015"] == pytest.approx(scores[0])
    assert scores[0] > 3 * scores[1]
    assert scores[2] == scores[3]


def test_reasons_refer_to_history(client):
    weekly_purchases = [("0001", "buy", NOW - week * 7 * SECONDS_PER_DAY) for week in (1, 2, 3)]
    recommendations = client.recommend([*weekly_purchases, *SESSION], 1000, exclude="none")
    reasons = {recommendation.item: recommendation.reason for recommendation in recommendations}
    assert str(reasons["0015"]) == "you put this in the cart"
    assert str(reasons["0001"]) == "you buy this every 7 days"
    assert {reason.source for reason in reasons.values()} == {"history", "neighbours", "network", "trending"}
    neighbour_sources = {reason.item for reason in reasons.values() if reason.source == "neighbours"}
    assert neighbour_sources <= {"0001", "0003", "0015", "0027"}

    lapsed_history = [*weekly_purchases, ("0003", "view", NOW + 60 * SECONDS_PER_DAY)]
    assert str(client.recommend(lapsed_history, allowed=["0001"], exclude="none")[0].reason) == "you bought this"
    assert {str(recommendation.reason) for recommendation in client.recommend([])} == {"trending"}


@pytest.mark.parametrize(
    ("purchase_age_days", "idle_days", "expected_text"),
    [
        ([50, 0.007, 0], 0, "you bought this"),
        ([60, 10, 0], 0, "you bought this"),
        ([42, 21, 20.99, 0], 0, "you buy this every 3 weeks"),
        ([200, 100, 0], 290, "you buy this every 3 months"),
        ([200, 100, 0], 5000, "you bought this"),  # longer than the idle time that the ranker reads
    ],
)
def test_interval_needs_regular_recent_purchases(client, purchase_age_days, idle_days, expected_text):
    purchases = [("0005", "buy", NOW - age * SECONDS_PER_DAY) for age in purchase_age_days]
    other_events = [("0005", "view", NOW - 5 * SECONDS_PER_DAY), ("0001", "buy", NOW - 30 * SECONDS_PER_DAY)]
    options = {"now": NOW + idle_days * SECONDS_PER_DAY, "allowed": ["0001", "0005"], "exclude": "none"}
    results = client.recommend(purchases + other_events, **options)
    assert {result.item: str(result.reason) for result in results} == {"0005": expected_text, "0001": "you bought this"}


def test_rank_gives_scores_of_recommend_at_the_same_time(client):
    now = NOW + 60 * SECONDS_PER_DAY
    expected_scores = dict(client.recommend(SESSION, now=now, allowed=["0015", "0005"]))
    assert dict(client.rank(SESSION, ["0015", "0005"], now=now)) == pytest.approx(expected_scores, rel=1e-3)
    assert dict(client.rank(SESSION, ["0015"]))["0015"] > 3 * expected_scores["0015"]


def test_no_reason_names_an_item_that_is_not_for_sale(client):
    for named_items in ([], ["0003"]):
        items = [*named_items, UNAVAILABLE_ITEM_ID]
        history = [(item, "buy", NOW + index) for index, item in enumerate([*items, "unknown"])]
        for results in (client.recommend(history, 1000), client.together(items, 1000)):
            assert {result.reason.item for result in results} == {"", *named_items}


def test_no_reason_names_a_rejected_item(recommender):
    def find_source_items(events):
        options = {name: padding.get_default_value(name) for name in OPTION_INPUTS} | {"exclude": "none"}
        inputs = build_inputs(events, k=1000, **options)
        outputs = recommender.recommend_at(**{name: tf.constant(values) for name, values in inputs.items()})
        return set(padding.decode_strings(outputs["source_items"].numpy()).ravel()) - {""}

    assert find_source_items(SESSION) == {"0003", "0015", "0027"}
    assert find_source_items([*SESSION, ("0015", "mute", NOW + 99)]) == {"0003", "0027"}


def test_auto_mode_excludes_one_time_purchase_with_its_variants(shop, recommender):
    catalogue = pd.read_csv(shop.directory / "items.csv", dtype={"item": str})
    groups = catalogue.query("available").groupby("group")["item"].agg(list)
    variants = next(items for items in groups if len(items) > 1)

    def recommend_variants(exclude):
        inputs = build_inputs([(variants[0], "buy", NOW)], k=5, exclude=exclude, allowed=variants)
        outputs = recommender.recommend(**{name: tf.constant(values) for name, values in inputs.items()})
        return set(padding.decode_strings(outputs["items"].numpy()).ravel()) - {""}

    assert recommend_variants("")  # this shop's users do repurchase
    recommender.is_repurchasable.assign(tf.zeros_like(recommender.is_repurchasable))
    assert not recommend_variants("")
    assert set(variants[1:]) >= recommend_variants("bought") != set()


def test_ivf_index_gives_same_recommendations_and_follows_refresh(shop, live_version, model, tmp_path):
    config = Config.load(shop.config_file)
    config.maint.ranker.index_above = 1
    learner = create_refit_learner(shop, config)
    network_weights.transfer_weights(live_version, learner)
    recommender = build_recommender(learner, config, live_version)
    version = UPath(shutil.copytree(live_version, tmp_path / "1"))
    export_recommender(recommender, "maint", str(version), learner.build_warmup_inputs())
    indexed_model = LoadedModel(version)
    for filters in ({}, {"exclude": "seen"}, {"categories": ["Music"]}):
        expected = pytest.approx(recommend(model, SESSION, **filters), rel=1e-3)
        assert recommend(indexed_model, SESSION, **filters) == expected

    snapshot = CurrentData(is_complete=False).build_snapshot(version)
    boost_index = snapshot.catalogue.column_names.index("boost")
    boosts = np.full(len(snapshot.catalogue), 2, np.float32)
    snapshot = snapshot._replace(catalogue=snapshot.catalogue.set_column(boost_index, "boost", [boosts]))
    refreshed_version = UPath(tmp_path / "2")
    checkpoint_editor.write_refreshed_copy(version, snapshot, refreshed_version)
    max_log_boosts = tf.train.load_variable(
        f"{refreshed_version}/variables/variables", "clusters/lift/.ATTRIBUTES/VARIABLE_VALUE"
    )
    assert max_log_boosts == pytest.approx(np.log(2))


def test_default_signature_accepts_tf_examples(model):
    items, behaviors, timestamps = zip(*SESSION, strict=True)
    example = tf.train.Example()
    example.features.feature["items"].bytes_list.value.extend(map(str.encode, items))
    example.features.feature["behaviors"].bytes_list.value.extend(map(str.encode, behaviors))
    example.features.feature["timestamps"].int64_list.value.extend(timestamps)
    outputs = model.call("serving_default", {"examples": np.array([example.SerializeToString()], object)})
    assert padding.decode_strings(outputs["items"][0]).tolist() == list(recommend(model, SESSION))


def test_default_signature_needs_every_feature_but_accepts_empty_lists(client):
    def serialize_example(*feature_names):
        features = dict.fromkeys(feature_names, tf.train.Feature())
        return tf.train.Example(features={"feature": features}).SerializeToString()

    empty_history = serialize_example("items", "behaviors", "timestamps")
    outputs = client.call("serving_default", {"examples": np.array([empty_history], object)})
    assert outputs["items"][0].tolist() == list(dict(client.recommend([])))
    for invalid_example in (serialize_example("item", "behavior", "timestamp"), b""):
        with pytest.raises(InputError, match=r"^A tf\.Example lacks the feature `items`"):
            client.call("serving_default", {"examples": np.array([empty_history, invalid_example], object)})
