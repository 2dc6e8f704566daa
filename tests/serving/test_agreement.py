"""Python, REST, gRPC and Beam give the same results for the demo shop's trained models."""

import grpc
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from pandas.testing import assert_frame_equal
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from facetrec import Client, Config, Recommender
from facetrec.schema.signatures import INPUT_SPECS, ITEM_ATTRIBUTE_INPUTS
from facetrec.serving.batch.scoring import score_pairs, score_users
from facetrec.serving.client.request import SignatureRequest

TOLERANCE = {"rel": 1e-4, "abs": 1e-6}
USERS = ["u0001", "u0002", "u0003"]


def read_shop_table(shop, table_name):
    return pd.read_csv(shop.directory / f"{table_name}.csv", dtype={"user": str, "item": str})


def build_query(shop, model_name, user):
    """Return the first argument of `recommend`: the user id for MAMF, or the user's history for MAINT."""
    if model_name == "mamf":
        return user
    events = read_shop_table(shop, "events").query("user == @user")
    return list(events[["item", "behavior", "timestamp"]].itertuples(index=False))


def convert_to_instance(query):
    """Return the signature inputs for a result of `build_query`."""
    if isinstance(query, str):
        return {"user": query}
    items, behaviors, timestamps = map(list, zip(*query, strict=True))
    return {"items": items, "behaviors": behaviors, "timestamps": timestamps}


def assert_same_recommendations(actual, expected):
    assert [item for item, _ in actual] == [item for item, _ in expected]
    assert [score for _, score in actual] == pytest.approx([score for _, score in expected], **TOLERANCE)


def predict_with_grpc_stub(server, model_name, instance):
    inputs = {name: tf.make_tensor_proto([value], INPUT_SPECS[name].dtype) for name, value in instance.items()}
    request = PredictRequest(model_spec={"name": model_name, "signature_name": "recommend"}, inputs=inputs)
    with grpc.insecure_channel(server.grpc.removeprefix("grpc://")) as channel:
        outputs = PredictionServiceStub(channel).Predict(request).outputs
    return list(zip(map(bytes.decode, outputs["items"].string_val), outputs["scores"].float_val, strict=True))


def predict_with_rest(server, model_name, instance, signature="recommend"):
    _, response = server.send_request(f"{model_name}:predict", {"signature_name": signature, "instances": [instance]})
    [prediction] = response["predictions"]
    return list(zip(prediction["items"], prediction["scores"], strict=True))


@pytest.fixture(scope="module")
def recommenders(shop):
    return {model_name: Recommender(shop.config_file, model_name) for model_name in ("maint", "mamf")}


@pytest.mark.parametrize("model_name", ["maint", "mamf"])
def test_grpc_stub_rest_python_and_beam_agree(shop, shop_server, recommenders, model_name, tmp_path):
    output_file = tmp_path / "recommendations.parquet"
    request = SignatureRequest.create_top_k(model_name, 5)
    score_users(Config.load(shop.config_file), model_name, request, str(output_file))
    beam_results = pd.read_parquet(output_file)
    for user in USERS:
        query = build_query(shop, model_name, user)
        instance = convert_to_instance(query) | {"k": 5}
        expected = recommenders[model_name].recommend(query, 5)
        assert len(expected) == 5
        assert_same_recommendations(predict_with_grpc_stub(shop_server, model_name, instance), expected)
        assert_same_recommendations(predict_with_rest(shop_server, model_name, instance), expected)
        assert_same_recommendations(beam_results.query("user == @user")[["item", "score"]].to_numpy(), expected)
    rows = read_shop_table(shop, "events" if model_name == "maint" else "reviews")
    assert_frame_equal(recommenders[model_name].recommend(rows, 5), beam_results, rtol=1e-4)


@pytest.mark.parametrize("transport", ["rest", "grpc"])
@pytest.mark.parametrize("model_name", ["maint", "mamf"])
def test_client_matches_recommender_on_every_method(shop, shop_server, recommenders, model_name, transport):
    client = Client(getattr(shop_server, transport), model_name, timeout=60)
    recommender = recommenders[model_name]
    query = build_query(shop, model_name, USERS[0])
    for call_method in (
        lambda model: model.recommend(query, 4, exclude="seen", blocked=["0000"], categories=["Music", "Pan"]),
        lambda model: model.recommend(query, allowed=["0001", "0002"], exclude="none"),
        lambda model: model.recommend(query, now=1_706_000_000, brands=["Elm"], max_price=99.5, max_per_category=1),
        lambda model: model.recommend([] if model_name == "maint" else "unknown user"),
        lambda model: model.rank(query, ["0003", "0004", "unknown"]),
        lambda model: model.similar("0005", 3, brands=["Elm"]),
        lambda model: model.together(["0005", "0006"], 3),
        lambda model: model.trending(3, categories=["Music"]),
    ):
        expected = call_method(recommender)
        assert expected
        assert_same_recommendations(call_method(client), expected)

    # The source, item and behaviour of each reason; the interval is a float.
    expected_reasons = [scored_item.reason[:3] for scored_item in recommender.recommend(query)]
    assert [scored_item.reason[:3] for scored_item in client.recommend(query)] == expected_reasons

    attributes = {name: np.array(["Music|Guitar"], object) for name in ITEM_ATTRIBUTE_INPUTS}
    embeddings = client.call("embed", attributes)
    for name, expected in recommender.call("embed", attributes).items():
        np.testing.assert_allclose(embeddings[name].astype(float), expected.astype(float), atol=1e-5)

    explain_arguments = (query,) if model_name == "maint" else (query, "0005", "It works well.")
    explanation = client.explain(*explain_arguments)
    expected_explanation = recommender.explain(*explain_arguments)
    assert explanation.keys() == expected_explanation.keys()
    for name, expected in expected_explanation.items():
        if np.asarray(expected).dtype.kind == "U":
            assert explanation[name] == expected
        else:
            assert np.allclose(explanation[name], expected, atol=1e-5)

    events = read_shop_table(shop, "events").query("user in @USERS")
    assert_frame_equal(client.recommend(events), recommender.recommend(events), rtol=1e-4)


def test_ratings_agree_and_keep_the_input_order(shop, shop_server, recommenders, tmp_path):
    pairs = read_shop_table(shop, "reviews")[["user", "item", "review"]].sample(300, random_state=0, replace=True)
    pairs.iloc[::2, 2] = None  # every other review
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    score_pairs(Config.load(shop.config_file), "mamf", str(tmp_path / "pairs.csv"), str(tmp_path / "ratings.parquet"))
    beam_results = pd.read_parquet(tmp_path / "ratings.parquet")

    expected_new_item_rating = recommenders["mamf"].rate_new("u0001", "A tent.")
    clients = [Client(url, "mamf", timeout=60) for url in (shop_server.rest, shop_server.grpc)]
    for model in (recommenders["mamf"], *clients):
        assert_frame_equal(model.rate(pairs).drop(columns="review").reset_index(drop=True), beam_results, rtol=1e-4)
        assert model.rate(*pairs.iloc[1]) == pytest.approx(beam_results["prediction"][1], **TOLERANCE)
        assert model.rate_new("u0001", "A tent.") == pytest.approx(expected_new_item_rating, **TOLERANCE)


def test_rest_accepts_empty_lists(shop_server, recommenders):
    instance = {name: [] for name in ("items", "behaviors", "timestamps", "blocked", "allowed", "categories")}
    actual = predict_with_rest(shop_server, "maint", instance | {"k": 3, "exclude": ""}, "recommend_filtered")
    assert_same_recommendations(actual, recommenders["maint"].recommend([], 3))


def test_client_results_are_unaffected_by_tf_serving_batch_padding(shop, recommenders):
    def pad_like_tf_serving(values):
        """Extend a list input with copies of its first element."""
        if values.ndim < 2:
            return values
        return np.hstack([values, np.full((len(values), 7), values.flat[0], values.dtype)])

    class PaddingTransport:
        def call(self, signature, inputs):
            padded_inputs = {name: pad_like_tf_serving(values) for name, values in inputs.items()}
            return recommenders["maint"].call(signature, padded_inputs)

    client = Client()
    client._transport = PaddingTransport()
    events = read_shop_table(shop, "events").query("user in @USERS")
    candidates = ["0001", "0002"]
    assert_frame_equal(client.rank(events, candidates), recommenders["maint"].rank(events, candidates), rtol=1e-4)
