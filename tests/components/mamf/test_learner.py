import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from upath import UPath

from facetrec.components.mamf.baselines import BiasBaseline
from facetrec.components.mamf.learner import MamfLearner
from facetrec.components.train.job import TrainingJob
from facetrec.components.train.loop import TrainingLoop
from facetrec.components.train.ranker_training import build_recommender
from facetrec.config.mamf import MamfSettings
from facetrec.models.mamf.packed_batch import ITEM_INDICES, USES_OWN_REVIEW
from facetrec.serving.saved_model.export import export_recommender
from facetrec.serving.saved_model.validation import validate_saved_model
from facetrec.store.results import TrainingHistory

ITEMS = [
    {
        "item": f"i{index}",
        "description": "a fine thing" if index % 3 else "",
        "category": f"c{index % 4}",
        "brand": f"b{index % 2}",
    }
    for index in range(24)
]


def make_all_pairs(user_count, item_count):
    return pd.MultiIndex.from_product([range(user_count), range(item_count)], names=["user", "item"]).to_frame(False)


def generate_brand_ratings(low=1.0, high=5.0, with_reviews=True):
    """Items of the brand b1 are mostly rated `high`, and the others `low`. Items from i20 on have no ratings."""
    random = np.random.default_rng(0)
    pairs = make_all_pairs(30, 20).sample(frac=0.5, random_state=0)
    is_high = random.random(len(pairs)) < np.where(pairs["item"] % 2, 0.9, 0.1)
    reviews = np.where(is_high, "love it ", "hate it ") + pairs["item"].astype(str).to_numpy()
    return pd.DataFrame(
        {
            "user": "u" + pairs["user"].astype(str),
            "item": "i" + pairs["item"].astype(str),
            "rating": np.where(is_high, high, low),
            "timestamp": 0,
            "review": reviews if with_reviews else "",
            "held_out": (random.random(len(pairs)) < 0.2).astype(int),
        }
    )


def generate_parity_ratings(with_low_ratings):
    """A user rates the items of the same parity 5 and the others 1, so user and item biases carry no information."""
    pairs = make_all_pairs(60, 40)
    is_same_parity = pairs["user"] % 2 == pairs["item"] % 2
    is_held_out = np.random.default_rng(0).random(len(pairs)) < 0.3
    rows = pairs.assign(rating=np.where(is_same_parity, 5, 1), timestamp=0, review="", held_out=is_held_out.astype(int))
    return rows[is_same_parity | with_low_ratings].astype({"user": str, "item": str})


def call_signature(recommender, signature, **inputs):
    return getattr(recommender, signature)(**{name: tf.constant(values) for name, values in inputs.items()})


def build_traced_recommender(learner):
    recommender = learner.build_recommender(None)
    recommender.trace_shared_functions()
    return recommender


def train_network(learner, epoch_count):
    history = TrainingHistory(device="CPU", warm=False, epochs=[])
    loop = TrainingLoop(learner, 0, tf.distribute.get_strategy())
    loop.run(history, epoch_count, UPath("memory://none"), None, False)


@pytest.mark.parametrize(("low", "high"), [(1, 5), (0.5, 5), (0, 1)])
def test_ratings_reflect_scale_review_and_brand_of_cold_item(make_dataset, low, high):
    learner = make_dataset(generate_brand_ratings(low, high), ITEMS).create_learner()
    learner.calibrate()
    ratings = call_signature(
        learner.build_recommender(None),
        "rate",
        user=["u1", "u1", "unknown", "unknown"],
        item=["i20", "i21", "i0", "i0"],
        review=["", "", "hate it", "love it"],
    )["prediction"].numpy()
    assert ((low <= ratings) & (ratings <= high)).all()
    assert (ratings[1::2] - ratings[::2] > 0.15 * (high - low)).all()


def test_configured_scale_takes_precedence_and_constant_ratings_are_valid(make_dataset):
    dataset = make_dataset(generate_brand_ratings(4, 4), ITEMS)
    assert dataset.create_learner(scale=(1, 5)).scale == (1, 5)
    recommender = dataset.create_learner().build_recommender(None)
    outputs = call_signature(recommender, "rate", user=["u1"] * 2, item=["i1"] * 2, review=["", "love it"])
    assert outputs["prediction"].numpy().tolist() == [4, 4]


def test_untrained_network_predicts_mean_rating(make_dataset):
    learner = make_dataset(generate_brand_ratings(4, 5), ITEMS).create_learner(scale=(1, 5))
    batch = next(learner.iterate_batches(np.random.default_rng(0)))
    ratings = 1 + 4 * learner.network.predict_batch(batch)
    np.testing.assert_allclose(ratings, learner.training_data.ratings.mean(), atol=0.1)


def test_new_item_is_rated_like_unrated_catalogue_item_with_same_attributes(make_dataset):
    recommender = make_dataset(generate_brand_ratings(), ITEMS).create_learner().build_recommender(None)
    unrated_items = pd.DataFrame(ITEMS[20:])
    user_inputs = {"user": ["u1", "u2", "", "u3"], "review": ["", "", "", "love it"]}
    attributes = unrated_items.drop(columns="item").to_dict("list")
    ratings = call_signature(recommender, "rate_new", **attributes, **user_inputs)["prediction"]
    expected = call_signature(recommender, "rate", item=unrated_items["item"], **user_inputs)["prediction"]
    np.testing.assert_allclose(ratings, expected, rtol=1e-5)


def test_recommendations_are_independent_of_k_of_other_instances(make_dataset):
    learner = make_dataset(generate_brand_ratings(), ITEMS).create_learner(shortlist=3, rating_weight=100)
    recommender = build_traced_recommender(learner)
    single_items = call_signature(recommender, "recommend", user=["unknown"], k=[3])["items"]
    batched_items = call_signature(recommender, "recommend", user=["unknown"] * 2, k=[3, 20])["items"]
    assert single_items[0, :3].numpy().tolist() == batched_items[0, :3].numpy().tolist()


@pytest.mark.parametrize(("timestamps", "expected_item"), [(range(1, 6), b"new"), (0, b"old")])
def test_popularity_weights_recent_ratings_more(make_dataset, timestamps, expected_item):
    rows = pd.DataFrame({"user": list("abcde"), "item": ["old"] * 3 + ["new"] * 2, "timestamp": timestamps})
    dataset = make_dataset(rows.assign(rating=5, review="", held_out=0))
    recommender = build_traced_recommender(dataset.create_learner(scale=(1, 5), rating_weight=0))
    assert call_signature(recommender, "recommend", user=["unknown"], k=[1])["items"] == expected_item


@pytest.mark.parametrize(
    "ablation", [MamfSettings().get_input_ablations([])["no review"], MamfSettings.REFERENCES["NCF"]]
)
def test_ablation_without_reviews_ignores_review_input(make_dataset, ablation):
    learner = make_dataset(generate_brand_ratings(), ITEMS).create_learner(**ablation)
    learner.calibrate()
    recommender = learner.build_recommender(None)
    outputs = call_signature(recommender, "explain", user=["u1"] * 2, item=["i1"] * 2, review=["love it", "hate it"])
    assert outputs["prediction"][0] == outputs["prediction"][1]
    assert b"review" not in outputs["attributes"].numpy()


def test_ratings_without_text_or_attributes_export_valid_model(make_dataset, tmp_path):
    learner = make_dataset(generate_brand_ratings(with_reviews=False)).create_learner()
    assert np.isfinite(learner.compute_validation_loss())
    learner.calibrate()
    export_recommender(build_traced_recommender(learner), "mamf", str(tmp_path), learner.build_warmup_inputs())
    assert validate_saved_model(str(tmp_path)) == []


@pytest.mark.parametrize(("preset", "expected_modes"), [("default", (False, True)), ("paper", (True,))])
def test_epoch_has_each_rating_with_its_review_and_by_default_with_profile(make_dataset, preset, expected_modes):
    dataset = make_dataset(generate_brand_ratings(), ITEMS)
    learner = dataset.create_learner(preset=preset, batch_size=7, min_steps=1)
    examples = []
    for batch in learner.iterate_batches(np.random.default_rng(0)):
        users = learner.raw_ids["user"][batch["user"]]
        items = learner.raw_ids["item"][batch["item"][batch[ITEM_INDICES]]]
        examples += zip(users, items, batch[USES_OWN_REVIEW], 1 + 4 * batch["rating"], strict=True)
    rows = dataset.training_rows[["user", "item", "rating"]].to_numpy()
    expected = [(user, item, mode, rating) for user, item, rating in rows for mode in expected_modes]
    assert sorted(examples) == sorted(expected)


def test_bias_baseline_beats_mean(make_dataset):
    rows = generate_brand_ratings()
    dataset = make_dataset(rows)
    baseline = BiasBaseline(dataset.iterate_rows("train"), None)
    assert baseline.mean == pytest.approx(dataset.training_rows["rating"].mean())
    test_rows = rows.query("held_out == 1")
    bias_error = np.abs(baseline.predict_ratings(test_rows) - test_rows["rating"]).mean()
    assert bias_error < 0.7 * np.abs(baseline.mean - test_rows["rating"]).mean()


@pytest.mark.parametrize("epoch_count", [0, 6])
def test_network_without_linear_models_learns_planted_ratings(make_dataset, epoch_count):
    rows = generate_parity_ratings(with_low_ratings=True)
    learner = make_dataset(rows).create_learner(linear=False, width=16, learning_rate=0.02)
    train_network(learner, epoch_count)
    test_rows = rows.query("held_out == 1")
    inputs = test_rows[["user", "item", "review"]].to_dict("list")
    ratings = call_signature(learner.build_recommender(None), "rate", **inputs)["prediction"]
    assert (np.abs(ratings - test_rows["rating"]).mean() < 0.5) == (epoch_count > 0)  # the mean's error is 2


@pytest.mark.parametrize("epoch_count", [0, 6])
def test_retrieval_head_learns_planted_preferences(make_dataset, epoch_count):
    dataset = make_dataset(generate_parity_ratings(with_low_ratings=False))
    learner = dataset.create_learner(scale=(1, 5), width=16, learning_rate=0.02, retrieval_weight=1)
    train_network(learner, epoch_count)
    users = np.arange(60)
    recommender = learner.build_recommender(None)
    items = call_signature(recommender, "retrieve", user=users.astype(str), k=[3] * 60, exclude=["none"] * 60)["items"]
    precision = np.mean(items.numpy().astype(int) % 2 == users[:, None] % 2)
    assert (precision > 0.9) == (epoch_count > 0)  # random items give 0.5


def test_rating_weight_demotes_popular_item_with_low_predicted_rating(make_dataset):
    # Item 1 is the most popular: every user except user 0 has a training rating of it.
    rows = generate_parity_ratings(with_low_ratings=True)
    rows.loc[rows["item"] == "1", "held_out"] = 0
    rows = rows.query("user != '0' or item != '1'")
    rows = rows[(rows["item"] == "1") | (np.arange(len(rows)) % 3 > 0)]

    def recommend_first_item(rating_weight):
        learner = make_dataset(rows).create_learner(rating_weight=rating_weight)
        learner.calibrate()
        return int(call_signature(build_traced_recommender(learner), "recommend", user=["0"], k=[1])["items"][0, 0])

    assert recommend_first_item(rating_weight=0) == 1
    assert recommend_first_item(rating_weight=1) % 2 == 0


def generate_variant_ratings():
    """A user gives all four variants of a product the same rating, and the reviews are nearly uninformative."""
    random = np.random.default_rng(0)
    rows = []
    for user in range(300):
        for product in random.choice(30, 3, replace=False):
            rating = random.integers(1, 6)
            for variant in range(4):
                noise_word = f"word{random.integers(50)}"
                sentiment = "good" if rating + random.normal(0, 3) > 3 else "bad"
                review = f"{noise_word} {sentiment} n{len(rows)}"
                rows.append((f"u{user}", f"i{product}-{variant}", rating, 0, review, int(random.random() < 0.2)))
    return pd.DataFrame(rows, columns=["user", "item", "rating", "timestamp", "review", "held_out"])


def test_uninformative_review_does_not_increase_error(make_dataset):
    rows = generate_variant_ratings()
    is_test_row = (rows["user"].str[1:].astype(int) >= 150) & (rows["held_out"] == 1)
    test_rows = rows[is_test_row]
    learner = make_dataset(rows[~is_test_row]).create_learner()
    learner.calibrate()
    recommender = learner.build_recommender(None)

    def compute_rmse(reviews):
        outputs = call_signature(recommender, "rate", user=test_rows["user"], item=test_rows["item"], review=reviews)
        return np.sqrt(np.mean((outputs["prediction"] - test_rows["rating"]) ** 2))

    assert compute_rmse(test_rows["review"]) <= 1.01 * compute_rmse([""] * len(test_rows)) < 0.6 * rows["rating"].std()


@pytest.mark.parametrize(("scale", "expects_ranker"), [(None, True), ((1, 10), False)])
def test_constant_ratings_train_ranker_only_if_they_are_high(make_dataset, scale, expects_ranker, tmp_path):
    dataset = make_dataset(generate_brand_ratings(4, 4, with_reviews=False))
    config = dataset.make_config(scale, ranker={"epochs": 1}).model_copy(update={"root": str(tmp_path)})
    job = TrainingJob(config=config, model="mamf", examples="", transform="")
    history = TrainingHistory(device="CPU", warm=False, epochs=[])
    recommender = build_recommender(job, MamfLearner(dataset, config), history, None)
    recommender.trace_shared_functions()
    assert (history.ranker is not None) == expects_ranker
    assert all(call_signature(recommender, "recommend", user=["u1"], k=[3])["items"].numpy()[0])
