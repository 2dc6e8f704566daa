"""The demo's pushed MAMF model."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from facetrec import Config, InputError, Recommender
from facetrec.components.evaluate.inference import predict_recommendations
from facetrec.components.ingest.dataset import TEST, Dataset
from facetrec.components.mamf import evaluation
from facetrec.components.mamf.ratings import get_target_mask
from facetrec.serving.batch.scoring import score_pairs, score_users
from facetrec.serving.client.request import SignatureRequest
from facetrec.serving.saved_model.loader import LoadedModel
from tests.support.environment import get_clean_environment

RATE_INPUTS = ["user", "item", "review"]

# Reads a list of (signature, output, inputs) from stdin, and prints those outputs, using only TensorFlow.
PLAIN_SESSION_SCRIPT = """
import json, sys, tensorflow.compat.v1 as tf
with tf.Session(graph=tf.Graph()) as session:
    signatures = tf.saved_model.loader.load(session, ["serve"], sys.argv[1]).signature_def
    def predict(name, output, inputs):
        feeds = {signatures[name].inputs[key].name: values for key, values in inputs.items()}
        return session.run(signatures[name].outputs[output].name, feeds).tolist()
    print(json.dumps([predict(*request) for request in json.load(sys.stdin)], default=bytes.decode))
"""


@pytest.fixture(scope="module")
def client(shop):
    return Recommender(shop.config_file, "mamf")


@pytest.fixture(scope="module")
def reviews(shop):
    return pd.read_csv(shop.directory / "reviews.csv", dtype={"user": str, "item": str})


def run_in_plain_session(version, requests):
    process = subprocess.run(
        [sys.executable, "-c", PLAIN_SESSION_SCRIPT, str(version)],
        input=json.dumps(requests),
        capture_output=True,
        text=True,
        check=True,
        env=get_clean_environment(),
    )
    return json.loads(process.stdout)


def test_evaluator_batch_scoring_and_plain_session_agree(shop, tmp_path):
    config = Config.load(shop.config_file)
    version = shop.layout.require_live_version("mamf")
    model = LoadedModel(version)
    dataset = Dataset(str(next(shop.layout.artifacts_directory.glob("mamf_ExampleGen/examples/*"))))
    metrics_by_task = dict(list(evaluation.evaluate_models({"model": model}, dataset, config).groupby("question")))
    test_rows = dataset.sample_rows(TEST)
    targets = test_rows.to_pandas()[get_target_mask(test_rows)]
    user_ids = metrics_by_task["top"]["user"].tolist()

    pairs = pd.concat([targets.assign(review=""), targets])
    pairs[RATE_INPUTS].to_csv(tmp_path / "pairs.csv", index=False)
    score_pairs(config, "mamf", str(tmp_path / "pairs.csv"), str(tmp_path / "ratings.parquet"))
    score_users(config, "mamf", SignatureRequest.create_top_k("mamf", 10), str(tmp_path / "lists.parquet"))
    batch_ratings = pd.read_parquet(tmp_path / "ratings.parquet")["prediction"].to_numpy()
    batch_lists = pd.read_parquet(tmp_path / "lists.parquet").groupby("user")["item"].agg(list)[user_ids].tolist()

    evaluator_errors = pd.concat([metrics_by_task["without_review"], metrics_by_task["with_review"]])["model/mae"]
    np.testing.assert_allclose(evaluator_errors, np.abs(batch_ratings - pairs["rating"]), atol=1e-4)
    # The pushed model has trained on the targets and never recommends them, so compare lists and not metrics.
    batches = [(np.arange(len(user_ids)), {"user": np.array(user_ids, object)})]
    evaluator_lists = predict_recommendations(model, "mamf", "recommend_at", batches)["items"]
    assert [list(items) for items in evaluator_lists] == batch_lists

    requests = [
        ("rate", "prediction", pairs[RATE_INPUTS].to_dict("list")),
        ("recommend", "items", {"user": user_ids, "k": [10] * len(user_ids)}),
    ]
    session_ratings, session_lists = run_in_plain_session(version, requests)
    np.testing.assert_allclose(session_ratings, batch_ratings, atol=1e-4)
    assert session_lists == batch_lists


def test_unseen_words_are_stemmed(client, reviews):
    assert not reviews["review"].str.contains("disappointments|excellence").any()
    rate = partial(client.rate, "u0001", "0001")
    assert rate("<p>DISAPPOINTMENTS!</p>") == rate("disappointing") < rate("excellence") == rate("excellent")
    assert rate("qwzx 42") == rate("")


def test_rated_items_are_excluded_by_default(client, reviews):
    user_id = reviews["user"].value_counts().index[0]
    rated_items = set(reviews.loc[reviews["user"] == user_id, "item"])
    assert not rated_items & {item for item, _ in client.recommend(user_id, 1000)}
    assert client.recommend(user_id, allowed=sorted(rated_items)) == []
    assert client.recommend(user_id, allowed=sorted(rated_items), exclude="none")


def test_rank_gives_same_scores_as_recommend(client):
    recommended_scores = dict(client.recommend("u0001", 8))
    ranked_scores = dict(client.rank("u0001", ["unknown", "0039", *reversed(recommended_scores)]))
    assert {item: ranked_scores[item] for item in recommended_scores} == pytest.approx(recommended_scores, 1e-5)
    assert "unknown" in ranked_scores
    assert "0039" not in ranked_scores  # unavailable


def test_attention_weights_sum_to_one_for_item_and_for_user(client, reviews):
    def get_attention_weights(user_id, item_id):
        explanation = client.explain(user_id, item_id)
        assert explanation["prediction"] == pytest.approx(client.rate(user_id, item_id))
        return pd.Series(explanation["weights"], explanation["attributes"])

    weights = get_attention_weights(reviews["user"][0], "0001")
    assert (weights > 0).all()
    assert [weights[:"brand"].sum(), weights["user":].sum()] == pytest.approx([1, 1])
    unknown_pair_weights = get_attention_weights("unknown user", "unknown item")
    assert unknown_pair_weights[unknown_pair_weights > 0].to_dict() == {"item": 1, "user": 1}


def test_default_signature_rates_tf_examples(client):
    example = tf.train.Example()
    example.features.feature["user"].bytes_list.value.append(b"u0001")
    example.features.feature["item"].bytes_list.value.append(b"0001")
    outputs = client.call("serving_default", {"examples": np.array([example.SerializeToString()], object)})
    assert outputs["prediction"][0] == pytest.approx(client.rate("u0001", "0001"))


@pytest.mark.parametrize(("feature_names", "missing_name"), [(["user_id", "item_id"], "user"), (["user"], "item")])
def test_default_signature_rejects_example_without_user_or_item(client, feature_names, missing_name):
    example = tf.train.Example()
    for name in feature_names:
        example.features.feature[name].bytes_list.value.append(b"0001")
    with pytest.raises(InputError, match=f"lacks the feature `{missing_name}`"):
        client.call("serving_default", {"examples": np.array([example.SerializeToString()], object)})


def test_no_reason_names_an_item_with_a_low_rating(client, reviews):
    named_ratings = []
    for user_id in reviews.loc[reviews["rating"] == 1, "user"].unique()[:10]:
        ratings = reviews[reviews["user"] == user_id].sort_values("timestamp").groupby("item")["rating"].last()
        results = client.recommend(user_id, 1000, exclude="none")
        named_ratings += ratings[[result.reason.item for result in results if result.reason.item]].tolist()
    assert min(named_ratings) == 4


def test_no_review_text_is_stored(shop, reviews):
    paths = shop.layout.require_live_version("mamf").rglob("*")
    stored_bytes = b"".join(path.read_bytes() for path in paths if path.is_file())
    assert b"u0001" in stored_bytes
    assert not any(text.encode() in stored_bytes for text in set(reviews["review"]))
