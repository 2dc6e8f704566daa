"""Refresh, erasure and rollback on the demo shop, after its catalogue, ratings and erasure list have changed."""

import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

from facetrec import Config, InputError, Recommender
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Manifest
from facetrec.store.results import RunResult
from facetrec.store.state.snapshot import CurrentData
from facetrec.store.version_files import MANIFEST_FILE
from tests.support.commands import invoke_command, read_csv
from tests.support.erasure import find_files_containing, find_files_containing_bytes, read_user_vectors

NOW = 1_705_000_000
GUITAR_HISTORY = [("0008", "view", NOW), ("0020", "cart", NOW + 60)]
KETTLE_HISTORY = [("0000", "view", NOW), ("0012", "cart", NOW + 60)]
REJECTED_REVIEW = "The handle melted in the first week."
ALL_ITEMS = 1000  # a `k` above the catalogue's size


def get_item_ids(recommendations):
    return [item for item, _ in recommendations]


def copy_shop_without_artifacts(shop, tmp_path):
    return shutil.copytree(shop.directory, tmp_path / "shop", ignore=shutil.ignore_patterns("artifacts"))


def simulate_second_training(layout, model_name):
    """Copy version 1 to version 2, with another fingerprint."""
    version = shutil.copytree(layout.get_live_version(model_name), layout.get_serving_directory(model_name) / "2")
    manifest = Manifest.load(version)
    updates = {"training": 2, "fingerprint": manifest.fingerprint.model_copy(update={"data": "later"})}
    (version / MANIFEST_FILE).write_text(manifest.model_copy(update=updates).model_dump_json())


def edit_catalogue(scenario):
    """Sell out, remove and boost one item each, and add a copy of a guitar and an item of a new category."""
    items = read_csv(scenario.directory / "items.csv").set_index("item")
    items.loc[scenario.sold_out_item, "available"] = False
    items["boost"] = 1
    items.loc["twin"] = items.loc["0008"]
    items.loc["twin", "group"] = ""
    items.loc[scenario.boosted_item, "boost"] = 1e9
    items.loc["novel"] = {"title": "Ukulele", "category": "Music|Ukulele", "brand": "Oak", "price": 9, "boost": 1}
    items.drop(scenario.removed_item).to_csv(scenario.directory / "items.csv")


def add_ratings(scenario):
    reviews = read_csv(scenario.directory / "reviews.csv")
    new_rows = [(user, scenario.rated_item, 5, NOW, "") for user in ("u0001", "newcomer")]
    reviews = pd.concat([reviews, pd.DataFrame(new_rows, columns=reviews.columns)])
    reviews.to_csv(scenario.directory / "reviews.csv", index=False)


def request_erasure(scenario):
    """Put the user in a rejects file and a trial, and then on the erasure list."""
    rejects_file = scenario.layout.get_rejects_file("reviews")
    rejects_file.parent.mkdir()
    rejects_file.write_text(f"source,row,reason,text\nreviews.csv,9,no item,{scenario.erased_user} {REJECTED_REVIEW}\n")
    scenario.layout.trials_directory.mkdir()
    pd.DataFrame({"user": [scenario.erased_user]}).to_parquet(scenario.layout.trials_directory / "trial.parquet")
    (scenario.directory / "erase.csv").write_text(f"user\n{scenario.erased_user}\n")
    scenario.config_file.write_text(scenario.config_file.read_text() + "erase: erase.csv\n")


def score_users(scenario, users):
    """Return each user's items from `facetrec score`."""
    users_file = scenario.directory / "users.csv"
    output_file = scenario.directory / "lists.csv"
    pd.DataFrame({"user": users}).to_csv(users_file, index=False)
    options = ("--model", "mamf", "--k", ALL_ITEMS, "--users", users_file, "--output", output_file)
    invoke_command("score", scenario.config_file, *options)
    return read_csv(output_file).groupby("user")["item"].agg(list)


@pytest.fixture(scope="module")
def scenario(shop, tmp_path_factory):
    """A copy of the shop after the changes, two refreshes and a rollback of MAMF, with what each step produced."""
    directory = shutil.copytree(shop.directory, tmp_path_factory.mktemp("refresh") / "shop")
    config_file = directory / "facetrec.yaml"
    layout = RootLayout(str(directory / "runs"))
    scenario = SimpleNamespace(directory=directory, config_file=config_file, layout=layout)
    scenario.output_before_changes = invoke_command("refresh", config_file)

    scenario.erased_user = RunResult.load(layout, "mamf").evaluation.examples[0]["user"]
    users = ["u0001", "nobody", scenario.erased_user]
    with Recommender(config_file, "mamf") as mamf:
        scenario.original_lists = {user: get_item_ids(mamf.recommend(user, ALL_ITEMS)) for user in users}
        scenario.original_rating = mamf.rate("u0002", "0001")
    scenario.sold_out_item, scenario.removed_item, scenario.rated_item = scenario.original_lists["u0001"][:3]
    scenario.boosted_item = scenario.original_lists["u0001"][-1]

    simulate_second_training(layout, "mamf")
    edit_catalogue(scenario)
    add_ratings(scenario)
    request_erasure(scenario)
    scenario.scored_lists = score_users(scenario, users)
    scenario.versions_after_score = [version.name for version in layout.list_versions("mamf")]

    scenario.first_refresh_output = invoke_command("refresh", config_file)
    scenario.second_refresh_output = invoke_command("refresh", config_file)
    scenario.model_config = layout.model_config_file.read_text()
    scenario.versions_after_refresh = [int(version.name) for version in layout.list_versions("mamf")]
    invoke_command("rollback", config_file, "--model", "mamf")
    scenario.maint = Recommender(config_file, "maint")
    scenario.mamf = Recommender(config_file, "mamf")
    return scenario


def test_refresh_without_changes_publishes_nothing(scenario):
    assert scenario.output_before_changes.count("nothing has changed") == 2
    assert scenario.first_refresh_output.count("published") == 2
    assert scenario.second_refresh_output.count("nothing has changed") == 2


def test_erasure_republishes_each_training_and_moves_the_labels(scenario):
    assert scenario.versions_after_refresh == [3, 4]
    model_config = " ".join(scenario.model_config.split())
    assert 'key: "stable" value: 3' in model_config
    assert 'key: "canary" value: 4' in model_config
    assert [Manifest.load(version).training for version in scenario.layout.list_versions("mamf")] == [1, 2, 1]


def test_score_applies_current_files_without_publishing(scenario):
    scored_lists = scenario.scored_lists
    assert scenario.versions_after_score == ["1", "2"]
    assert not {scenario.sold_out_item, scenario.removed_item, scenario.rated_item} & set(scored_lists["u0001"])
    assert scored_lists[scenario.erased_user] == scored_lists["nobody"]
    assert scenario.original_lists[scenario.erased_user] != scenario.original_lists["nobody"]
    assert scored_lists["u0001"] == get_item_ids(scenario.mamf.recommend("u0001", ALL_ITEMS))


def test_sold_out_and_removed_items_stay_excluded_after_rollback(scenario):
    unavailable_items = [scenario.sold_out_item, scenario.removed_item]
    history = [(item, "cart", NOW) for item in (*unavailable_items, "DELETED-SKU")]
    for recommendations in (
        scenario.maint.recommend(history, ALL_ITEMS),
        scenario.mamf.recommend("u0001", ALL_ITEMS, exclude="none"),
        scenario.maint.trending(ALL_ITEMS),
        scenario.maint.similar("0001", ALL_ITEMS),
        scenario.maint.together(["0001"], ALL_ITEMS),
    ):
        assert len(recommendations) > 100
        assert not {*unavailable_items, "DELETED-SKU"} & set(get_item_ids(recommendations))
    assert get_item_ids(scenario.maint.rank(history, [*unavailable_items, "0001"])) == ["0001"]


def test_newly_rated_item_is_excluded_for_its_raters(scenario):
    for user in ("u0001", "newcomer"):
        assert scenario.mamf.recommend(user, allowed=[scenario.rated_item]) == []
    assert scenario.mamf.recommend("nobody", allowed=[scenario.rated_item])
    assert scenario.mamf.rate("u0002", "0001") == pytest.approx(scenario.original_rating)


def test_boost_multiplies_the_score(scenario):
    boosted_item = scenario.boosted_item
    assert scenario.mamf.recommend("u0001")[0].item == boosted_item
    assert scenario.maint.recommend(GUITAR_HISTORY)[0].item == boosted_item
    assert scenario.maint.trending()[0].item == boosted_item
    with Recommender(scenario.layout.list_versions("maint")[0]) as original_model:
        original_score = dict(original_model.trending(1, allowed=[boosted_item]))[boosted_item]
    assert scenario.maint.trending()[0].score == pytest.approx(1e9 * original_score, rel=1e-3)


def test_new_item_is_embedded_from_its_attributes(scenario):
    maint = scenario.maint
    mamf = scenario.mamf
    items = read_csv(scenario.directory / "items.csv").set_index("item")
    blocked = [scenario.boosted_item]

    def count_guitars(recommendations):
        return (items["category"][get_item_ids(recommendations)] == "Music|Guitar").sum()

    assert count_guitars(maint.similar("twin", 5, blocked=blocked)) >= 3
    assert count_guitars(mamf.similar("twin", 5, blocked=blocked)) >= 3
    assert count_guitars(maint.recommend([("twin", "view", NOW)], 5, blocked=blocked)) >= 4
    assert maint.rank(GUITAR_HISTORY, ["twin"])[0].score > 3 * maint.rank(KETTLE_HISTORY, ["twin"])[0].score
    filtered = maint.recommend(GUITAR_HISTORY, categories=["ukulele"], brands=["oak"], max_price=10)
    assert get_item_ids(filtered) == ["novel"]
    twin_attributes = items.loc["twin", ["description", "category", "brand"]]
    assert mamf.rate("u0001", "twin") == pytest.approx(mamf.rate_new("u0001", *twin_attributes))
    assert mamf.rate("u0001", "twin") != pytest.approx(mamf.rate("u0001", "no such item"))


def test_no_file_contains_an_erased_users_id_or_review(scenario, shop):
    erased_user = scenario.erased_user
    all_reviews = read_csv(scenario.directory / "reviews.csv")
    reviews = all_reviews["review"][all_reviews["user"] == erased_user]
    original_files = find_files_containing(shop.layout.root, [erased_user])
    assert {"users", "weights.npz", "mamf.json", "users-00000.parquet"} <= original_files
    assert find_files_containing(shop.layout.root, reviews)

    assert find_files_containing(scenario.layout.root, [erased_user, REJECTED_REVIEW, *reviews]) == set()
    [report_file] = scenario.layout.reports_directory.glob("*.json")
    assert len(json.loads(report_file.read_bytes())["models"][1]["evaluation"]["examples"]) == 2


def test_no_version_contains_an_erased_users_vectors(scenario, shop):
    vectors = read_user_vectors(shop.layout.get_live_version("mamf"), scenario.erased_user)
    assert len(vectors) == 4
    assert find_files_containing_bytes(scenario.layout.get_serving_directory("mamf"), vectors) == set()
    assert scenario.mamf.recommend(scenario.erased_user) == scenario.mamf.recommend("nobody")
    assert scenario.mamf.rate(scenario.erased_user, "0001") == scenario.mamf.rate("nobody", "0001")


@pytest.mark.parametrize(("command", "options"), [("refresh", []), ("run", []), ("recommend", ["--user", "u0001"])])
def test_truncated_catalogue_is_not_published(shop, tmp_path, command, options):
    directory = copy_shop_without_artifacts(shop, tmp_path)
    config_file = directory / "facetrec.yaml"
    read_csv(directory / "items.csv")[:130].to_csv(directory / "items.csv", index=False)
    with pytest.raises(InputError, match=r"lacks 107 of the 234 .*--allow-removals"):
        invoke_command(command, config_file, *options)
    assert RootLayout(str(directory / "runs")).get_live_version("maint").name == "1"
    if command == "refresh":
        output = invoke_command("refresh", config_file, "--allow-removals")
        assert "items: 130 in the catalogue, of which 3 are unavailable and 0 are new; 107 removed." in output
        assert output.count("published") == 2
        assert invoke_command("refresh", config_file).count("nothing has changed") == 2


@pytest.mark.parametrize("rows", ["", "u1,0001,5,1705000000,\nu2,0002,great,1705000000,\n"])
def test_invalid_reviews_are_not_published(shop, tmp_path, rows):
    directory = copy_shop_without_artifacts(shop, tmp_path)
    (directory / "reviews.csv").write_text(f"user,item,rating,timestamp,review\n{rows}")
    with pytest.raises(InputError, match=r"reviews\.csv"):
        invoke_command("refresh", directory / "facetrec.yaml")
    assert RootLayout(str(directory / "runs")).get_live_version("mamf").name == "1"


@pytest.mark.parametrize(("window_days", "expected_items"), [(None, ["a", "b", "c"]), (30, ["b", "c"])])
def test_refresh_keeps_only_the_ratings_within_window_days(tmp_path, window_days, expected_items):
    reviews_file = tmp_path / "reviews.csv"
    reviews_file.write_text("user,item,rating,timestamp\nu,a,5,2024-01-01\nu,b,5,2024-02-15\nu,c,5,2024-03-01\n")
    config = Config(root=str(tmp_path), reviews={"path": str(reviews_file)}, window_days=window_days)
    assert CurrentData.load(config).with_ratings(config, "mamf").ratings["item"].to_pylist() == expected_items


def test_invalid_catalogue_does_not_block_an_erasure(shop, tmp_path):
    directory = copy_shop_without_artifacts(shop, tmp_path)
    config_file = directory / "facetrec.yaml"
    items = read_csv(directory / "items.csv")
    items.assign(item=items["item"] + ".0").to_csv(directory / "items.csv", index=False)
    (directory / "erase.csv").write_text("user\nu0001\n")
    config_file.write_text(config_file.read_text() + "erase: erase.csv\n")
    with pytest.raises(InputError, match=r"'(\d+)' where it writes '\1\.0'"):
        invoke_command("refresh", config_file)
    assert find_files_containing(directory / "runs", ["u0001"]) == set()


def test_unknown_category_suggests_the_nearest_and_keeps_the_output_file(shop, tmp_path):
    output_file = tmp_path / "lists.csv"
    output_file.write_text("previous content")
    with pytest.raises(InputError, match="No item has the category 'kitchn'; the nearest are 'Kitchen'"):
        invoke_command("score", shop.config_file, "--category", "kitchn", "--output", output_file)
    assert output_file.read_text() == "previous content"
