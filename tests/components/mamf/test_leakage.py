"""Neither the review nor the rating of a target may affect a prediction that is made without the review."""

import numpy as np
import pandas as pd
import pytest

from facetrec.components.mamf import evaluation
from facetrec.models.mamf.packed_batch import ITEM_INDICES, REVIEW_INDICES, USES_OWN_REVIEW

# Ann's items, named by their relation to her review of TARGET_ITEM.
COPY_ITEM = "i0"
EARLIER_ITEM = "i1"
TARGET_ITEM = "i3"
SAME_TIME_ITEM = "i4"
LATER_ITEM = "i5"


def make_reviews(has_timestamps, first_held_out_index=9):
    """Ann's review of TARGET_ITEM is repeated under COPY_ITEM. Bob's rows keep the scale and the catalogue fixed."""
    ann_rows = pd.DataFrame(
        {
            "user": "ann",
            "item": [f"i{index}" for index in range(6)],
            "rating": 5,
            "timestamp": [1, 2, 3, 4, 4, 5] if has_timestamps else 0,
            "review": ["Great strings ", "too quiet", "solid build", "great strings", "cheap case", "nice tone"],
            "held_out": (np.arange(6) >= first_held_out_index).astype(int),
        }
    )
    bob_rows = ann_rows.assign(user="bob", rating=[1, 5] * 3, held_out=0)
    return pd.concat([ann_rows, bob_rows], ignore_index=True)


def replace_reviews(rows, items):
    """Change Ann's reviews and ratings of `items`."""
    is_replaced = (rows["user"] == "ann") & rows["item"].isin(items)
    return rows.assign(
        review=rows["review"].mask(is_replaced, "awful noise"), rating=rows["rating"].mask(is_replaced, 1)
    )


def randomize_weights(network):
    """Use large weights, because the small initial ones could hide a leak below the rounding error."""
    random = np.random.default_rng(0)
    for weight in network.trainable_weights:
        weight.assign(random.normal(0.1 if "bias" in weight.name else 0, 0.4, weight.shape))
    return network


def predict_ann_ratings(network, learner, batches):
    """Return the predictions for Ann, by (item, whether the example reads its own review)."""
    predictions = {}
    for batch in batches:
        users = learner.raw_ids["user"][batch["user"]]
        items = learner.raw_ids["item"][batch["item"][batch[ITEM_INDICES]]]
        ratings = network.predict_batch(batch).numpy()
        for user, item, uses_own_review, rating in zip(users, items, batch[USES_OWN_REVIEW], ratings, strict=True):
            if user == "ann":
                predictions[item, uses_own_review] = rating
    return predictions


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_training_profile_excludes_own_copied_and_later_reviews(make_dataset, has_timestamps):
    rows = make_reviews(has_timestamps)
    network = randomize_weights(make_dataset(rows).create_learner().network)

    def predict_epoch(epoch_rows):
        learner = make_dataset(epoch_rows).create_learner(min_steps=3)
        return predict_ann_ratings(network, learner, learner.iterate_batches(np.random.default_rng(0)))

    original = predict_epoch(rows)

    def find_changed_examples(replaced_items):
        modified = predict_epoch(replace_reviews(rows, replaced_items))
        return {example for example in original if abs(original[example] - modified[example]) > 1e-6}

    changed_examples = find_changed_examples([TARGET_ITEM, COPY_ITEM])
    assert {(TARGET_ITEM, True), (COPY_ITEM, True), (LATER_ITEM, False)} <= changed_examples
    assert not {(TARGET_ITEM, False), (COPY_ITEM, False)} & changed_examples
    assert (TARGET_ITEM, False) in find_changed_examples([EARLIER_ITEM])
    assert ((TARGET_ITEM, False) in find_changed_examples([LATER_ITEM, SAME_TIME_ITEM])) == (not has_timestamps)


def test_repeated_review_counts_once_in_profile(make_dataset):
    learner = make_dataset(make_reviews(has_timestamps=False)).create_learner(min_steps=1)
    [batch] = learner.iterate_batches(np.random.default_rng(0))
    profile_sizes = (batch[REVIEW_INDICES][~batch[USES_OWN_REVIEW]] >= 0).sum(1)
    assert set(profile_sizes) == {4}  # five distinct texts, minus the target's

    distinct_reviews = learner.training_data.reviews.gather_padded(np.array([0, 1, 2, 4, 5]))
    expected_profile = learner.network.encoders["review"](distinct_reviews).numpy().mean(0)
    np.testing.assert_allclose(learner.predictor.profiles[1], expected_profile, atol=1e-6)


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_validation_profile_excludes_held_out_reviews(make_dataset, has_timestamps):
    rows = make_reviews(has_timestamps, first_held_out_index=3)
    learner = make_dataset(rows).create_learner()
    network = randomize_weights(learner.network)
    original = predict_ann_ratings(network, learner, learner.iterate_validation_batches())
    # TARGET_ITEM is skipped, because its review is in the training rows under COPY_ITEM.
    assert {item for item, _ in original} == {SAME_TIME_ITEM, LATER_ITEM}

    modified_learner = make_dataset(replace_reviews(rows, [SAME_TIME_ITEM, LATER_ITEM])).create_learner()
    modified = predict_ann_ratings(network, modified_learner, modified_learner.iterate_validation_batches())
    for (item, uses_own_review), rating in original.items():
        assert (abs(modified[item, uses_own_review] - rating) > 1e-6) == uses_own_review


def test_evaluation_without_review_withholds_target_review(make_dataset):
    rows = make_reviews(has_timestamps=True, first_held_out_index=3)
    training_reviews = {review.strip().lower() for review in rows.query("user == 'ann' and held_out == 0")["review"]}
    reviews_by_item = rows.query("user == 'ann'").set_index("item")["review"]

    class MemorizingModel:
        """Predicts the true rating, 5, if the target's review is in the request or in the training rows."""

        signatures = ()

        def call(self, signature, inputs):
            if signature != "rate":
                return {"items": np.full((len(inputs["user"]), 1), b"", object)}
            is_memorized = reviews_by_item[inputs["item"]].isin(training_reviews).to_numpy()
            return {"prediction": np.where((inputs["review"] != "") | is_memorized, 5.0, 3.0)}

    dataset = make_dataset(rows)
    results = evaluation.evaluate_models({"model": MemorizingModel()}, dataset, dataset.make_config())
    absolute_errors = results.groupby("question")["model/mae"]
    assert absolute_errors.get_group("without_review").tolist() == [2, 2]
    assert absolute_errors.get_group("with_review").tolist() == [0, 0]
