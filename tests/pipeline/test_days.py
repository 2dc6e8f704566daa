"""Successive runs on one root: from DataFrames, with new rows, a warm start, a corrupt backfill and a rollback."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import facetrec
from facetrec import demo
from facetrec.components.train.job import TrainingJob
from facetrec.components.train.network_training import train_network
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.store.layout import RootLayout

SPECIAL_IDS = ["007", "7", "1e5", "True", "12345678901234567890", "商品", 'a,"b"\nc']
VIEWED_ITEMS = {"guitars": ["0008", "0020"], "kettles": ["0000", "0012"]}  # the histories of two test users
REMOVED_ON_SECOND_DAY = "0001"
REMOVED_IN_BACKFILL = "0002"


def generate_events_and_items():
    """Return ten days of events, and a catalogue with SPECIAL_IDS and two items that have no events."""
    tables = demo.generate_tables(user_count=800, item_count=120, day_count=10, seed=2)
    for column, id_format in (("item", "{:04}"), ("user", "u{:04}")):
        renames = {id_format.format(30 + index): special_id for index, special_id in enumerate(SPECIAL_IDS)}
        tables = {name: table.replace({column: renames}) for name, table in tables.items()}
    items = tables["items"]
    items["group"] = ""
    items.loc[len(items)] = ["unsold", "", "", "Music|Guitar", "Elm", True, "", 0, 0]
    items.loc[len(items)] = ["untold", "A sturdy kettle", "", "", "", True, "", 0, 0]
    return tables["events"], items


def get_elapsed_days(events):
    return (events["timestamp"] - demo.START_TIMESTAMP) / SECONDS_PER_DAY


def run_on_dataframes(events, items, day_count, directory):
    return facetrec.run(
        events=events[get_elapsed_days(events) < day_count],
        items=items,
        folder=directory,
        maint={"width": 32, "ranker": {"moments": 4000}},
        progress=False,
    )


def score_test_users(recommender):
    """Return `{item: score}`, best first, for each history in VIEWED_ITEMS. Closes `recommender`."""
    with recommender:
        return {
            name: dict(recommender.recommend([(item, "view", demo.START_TIMESTAMP) for item in items], k=200))
            for name, items in VIEWED_ITEMS.items()
        }


def train_without_warm_start(config_file):
    """Return the TrainingHistory of a new network on the latest run's examples."""
    config = facetrec.Config.load(config_file)

    def find_latest_artifact(output):
        artifacts = RootLayout(config.root).artifacts_directory.glob(f"maint_{output}/*")
        return str(max(artifacts, key=lambda path: int(path.name)))

    job = TrainingJob(
        config=config,
        model="maint",
        examples=find_latest_artifact("ExampleGen/examples"),
        transform=find_latest_artifact("Transform/transform_graph"),
    )
    return train_network(job, job.open_dataset(), None)[1]


def write_corrupt_backfill(directory, events, items):
    """Shuffle the items of all rows that a candidate would train on, and disable warm starts, which would hide it."""
    last_day_purchases = events[(get_elapsed_days(events) >= 9) & (events["behavior"] == "buy")]
    is_corrupt = events["timestamp"] < last_day_purchases["timestamp"].quantile(0.75)
    shuffled_items = events["item"].mask(is_corrupt, np.random.default_rng(0).permutation(events["item"]))
    events.assign(item=shuffled_items).to_parquet(directory / "events.parquet")
    items[items["item"] != REMOVED_IN_BACKFILL].to_parquet(directory / "items.parquet")
    config_file = directory / "facetrec.yaml"
    config_file.write_text(config_file.read_text() + "warm_start: false\nstop_on_drift: false\n")


@pytest.fixture(scope="module")
def scenario(tmp_path_factory, cli):
    """The results of each stage, and the test users' scores after it."""
    directory = tmp_path_factory.mktemp("days")
    config_file = directory / "facetrec.yaml"
    events, items = generate_events_and_items()
    scenario = SimpleNamespace()

    first_results = run_on_dataframes(events, items, 8, directory)
    scenario.first_result = first_results["maint"]
    scenario.first_scores = score_test_users(first_results.recommender())

    # On a copy of the root, two more hours of events arrive.
    copied_directory = shutil.copytree(directory, tmp_path_factory.mktemp("incremental") / "shop")
    incremental_results = run_on_dataframes(events, items, 8.08, copied_directory)
    scenario.incremental_result = incremental_results["maint"]
    scenario.incremental_scores = score_test_users(incremental_results.recommender())

    # By the second day's run, that day's best sellers are sold out, and another item has been removed.
    second_day_purchases = events[(get_elapsed_days(events) // 1 == 8) & (events["behavior"] == "buy")]
    scenario.sold_out_items = second_day_purchases["item"].value_counts().index[:6]
    items = items.assign(available=items["available"] & ~items["item"].isin(scenario.sold_out_items))
    items = items[items["item"] != REMOVED_ON_SECOND_DAY]
    scenario.second_result = run_on_dataframes(events, items, 9, directory)["maint"]
    scenario.second_scores = score_test_users(facetrec.Recommender(config_file))
    scenario.cold_start_history = train_without_warm_start(config_file)

    input_files = [directory / "events.parquet", directory / "items.parquet", config_file]
    valid_contents = {file: file.read_bytes() for file in input_files}
    write_corrupt_backfill(directory, events, items)
    scenario.corrupt_result = facetrec.run(config_file, progress=False)["maint"]
    scenario.corrupt_rerun = cli("run", config_file)
    scenario.corrupt_scores = score_test_users(facetrec.Recommender(config_file))
    for file, content in valid_contents.items():
        file.write_bytes(content)

    scenario.rollback = cli("rollback", config_file)
    scenario.rollback_scores = score_test_users(facetrec.Recommender(config_file))
    pd.DataFrame({"user": SPECIAL_IDS}).to_csv(directory / "users.csv", index=False)
    cli("score", config_file, "--users", directory / "users.csv", "--k", 200, "--output", directory / "scores.csv")
    scenario.batch_scores = pd.read_csv(directory / "scores.csv", dtype=str, keep_default_na=False)
    scenario.run_after_rollback = cli("run", config_file)
    scenario.models_command = cli("models", config_file)
    scenario.second_rollback = cli("rollback", config_file)
    return scenario


def approximate_without(scores_by_user, removed_items):
    """Return an object that equals `scores_by_user` without `removed_items`, to within 10% of each score."""
    return {
        name: pytest.approx({item: score for item, score in scores.items() if item not in removed_items}, rel=0.1)
        for name, scores in scores_by_user.items()
    }


def get_hit_rates(result):
    """Map each model and baseline to its overall hit rate on the next-purchase task."""
    return {
        metric_value.system: metric_value.value
        for metric_value in result.evaluation.figures
        if (metric_value.question, metric_value.metric, metric_value.slice) == ("next", "hr", "all")
    }


def get_ranks(scores_by_user, item):
    return {name: list(scores).index(item) for name, scores in scores_by_user.items()}


def test_few_new_rows_reuse_the_candidate_but_are_evaluated_and_refitted(scenario):
    first = scenario.first_result
    incremental = scenario.incremental_result
    assert (first.training.kept, incremental.training.kept, incremental.status) == (False, True, "pushed")
    assert incremental.training.epochs == first.training.epochs
    assert incremental.training.plan == first.data.plan
    assert incremental.refit.plan.until > first.refit.plan.until
    assert incremental.refit.best_epoch == first.refit.best_epoch
    assert get_hit_rates(incremental)["model"] == pytest.approx(get_hit_rates(first)["model"], abs=0.05)
    assert first.refit.ranker and not incremental.refit.ranker
    for name, scores in scenario.incremental_scores.items():
        first_top_items = list(scenario.first_scores[name])[:10]
        assert len(set(list(scores)[:10]).intersection(first_top_items)) >= 8


def test_second_day_is_warm_started_and_compared_with_the_live_model(scenario):
    first = scenario.first_result
    second = scenario.second_result
    assert (first.status, first.training.warm) == ("pushed", False)
    assert (second.status, second.training.warm) == ("pushed", True)
    assert second.training.ranker.warm
    assert second.data.plan.validation_from > first.data.last
    assert "live" in {metric_value.system for metric_value in second.evaluation.figures}


def test_warm_start_reaches_the_cold_start_loss_in_a_third_of_the_steps(scenario):
    cold_best_epoch = scenario.cold_start_history.epochs[scenario.cold_start_history.best_epoch]
    early_epochs = [
        epoch for epoch in scenario.second_result.training.epochs if epoch.steps <= cold_best_epoch.steps / 3
    ]
    assert min(epoch.validation_loss for epoch in early_epochs) <= cold_best_epoch.validation_loss


def test_model_trained_on_shuffled_labels_is_refused_and_the_live_one_stays(scenario):
    result = scenario.corrupt_result
    assert result.status == "refused"
    assert any("earlier rows repeat an item" in note for note in result.evaluation.notes)
    assert "the live model, which is worse beyond sampling noise" in result.reason
    assert scenario.corrupt_rerun.returncode == 3
    assert scenario.corrupt_rerun.stderr == ""  # no step ran
    assert REMOVED_IN_BACKFILL in scenario.second_scores["guitars"]
    assert scenario.corrupt_scores == approximate_without(scenario.second_scores, [REMOVED_IN_BACKFILL])


def test_neither_model_gets_hits_for_sold_out_or_removed_items(scenario):
    assert not {REMOVED_ON_SECOND_DAY, *scenario.sold_out_items} & scenario.second_scores["guitars"].keys()
    hit_rates = get_hit_rates(scenario.second_result)
    assert hit_rates["live"] == pytest.approx(hit_rates["model"], abs=0.05)
    assert hit_rates["live"] < 0.85


def test_rollback_restores_the_earlier_scores_and_is_not_undone_by_a_run(scenario):
    assert scenario.rollback.returncode == 0
    expected_scores = approximate_without(scenario.first_scores, [REMOVED_ON_SECOND_DAY, *scenario.sold_out_items])
    assert scenario.rollback_scores == expected_scores
    assert scenario.second_scores != expected_scores
    assert scenario.run_after_rollback.returncode == 3
    assert "rolled back" in scenario.run_after_rollback.stdout
    assert "(= 1)" in scenario.models_command.stdout
    assert "rolled back" in scenario.models_command.stdout
    assert scenario.second_rollback.returncode == 2


def test_ids_round_trip_exactly(scenario):
    assert set(SPECIAL_IDS) == set(scenario.batch_scores["user"])
    assert set(SPECIAL_IDS) < set(scenario.first_scores["guitars"])
    assert set(SPECIAL_IDS) - set(scenario.batch_scores["item"]) <= set(scenario.sold_out_items)


def test_item_without_events_is_recommended_by_its_attributes(scenario):
    ranks = get_ranks(scenario.first_scores, "unsold")
    assert ranks["guitars"] < ranks["kettles"] / 2
    assert ranks["guitars"] + 20 < ranks["kettles"]


def test_item_with_only_a_title_is_recommended_by_its_words(scenario):
    ranks = get_ranks(scenario.first_scores, "untold")
    assert ranks["kettles"] + 20 < ranks["guitars"]
