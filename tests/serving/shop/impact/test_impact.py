import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

from facetrec.cli import app
from facetrec.config.shop import Variant
from facetrec.errors import InputError
from facetrec.serving.shop.impact.comparison import SIGNIFICANCE_LEVEL, VariantComparison, compare_user_values
from facetrec.serving.shop.impact.logs import ExperimentLogs
from facetrec.serving.shop.impact.outcomes import ATTRIBUTION_WINDOW_SECONDS, METRIC_NAMES, Exposures, OutcomeEvent
from facetrec.serving.shop.recommend.traffic_split import TrafficSplit
from facetrec.serving.shop.storage.impression_log import Impression
from facetrec.store.state.event_log import rotate_events
from tests.support.shop_site import EVENTS_CSV, get_item_ids

VARIANT_SETTINGS = {"model": {}, "control": {"trending": True}}
PURCHASE = OutcomeEvent(timestamp=1, is_purchase=True, revenue=5)


def run_impact(site, *options):
    return CliRunner().invoke(app, ["impact", str(site.config_file), *options], catch_exceptions=False).output


def make_split(experiment="x"):
    return TrafficSplit(experiment, {name: Variant(**settings) for name, settings in VARIANT_SETTINGS.items()})


def make_impression(user, variant, timestamp=0.0):
    """Return an impression of the item "a" at the placement "home"."""
    return Impression(
        response_id=f"{user}-{timestamp}",
        model_name="maint",
        version=1,
        variant=variant,
        placement="home",
        is_fallback=False,
        timestamp=timestamp,
        user=user,
        split_id="",
        items=["a"],
    )


def compare_variants(split, impressions, events):
    exposures = Exposures.from_impressions(impressions)
    exposures.add_outcomes(impressions, events)
    return VariantComparison(split, exposures)


def test_planted_lift_is_detected_through_the_api(site):
    """Simulated users buy i21 with probability 0.1, or 0.4 if it is recommended. Only the model recommends it."""
    site.write_config(variants=VARIANT_SETTINGS)
    users = [f"u{index}" for index in range(400)]
    uniform_draws = np.random.default_rng(0).random(len(users))

    def simulate_session(user, uniform_draw):
        response = api.get(f"/users/{user}/recommendations?k=3&placement=home")
        purchase_probability = 0.4 if "i21" in get_item_ids(response) else 0.1
        has_purchased = uniform_draw < purchase_probability
        if has_purchased:
            api.post_event(user, "i21", "buy", quantity=2)
        return response["variant"], float(has_purchased)

    with site.skip_export().run_api() as api, ThreadPoolExecutor(8) as executor:
        with pytest.raises(InputError, match="served no recommendations yet"):
            run_impact(site)
        api.call("POST", "/events", [{"user": user, "item": "i20", "behavior": "buy"} for user in users])
        sessions = list(executor.map(simulate_session, users, uniform_draws))
    model_purchases = [count for variant, count in sessions if variant == "model"]
    control_purchases = [count for variant, count in sessions if variant == "control"]
    model_mean = np.mean(model_purchases)

    output = run_impact(site)
    match = re.search(r"model sells more than control: (\S+) \((\S+) to (\S+)\)", output)
    difference, lower_bound, upper_bound = map(float, match.groups())
    assert lower_bound < 0.3 < upper_bound
    assert difference == pytest.approx(model_mean - np.mean(control_purchases), abs=0.001)
    assert re.search(rf"home +model +{len(model_purchases)} .* {model_mean:.3f} .* {20 * model_mean:.2f} ", output)
    assert re.search(rf"home +control +{len(control_purchases)} +0.000 +0.000 +0.00\n", output)
    assert f"purchases per user, or {model_mean / np.mean(control_purchases) - 1:+.1%}." in output
    user_count = len(model_purchases)
    purchase_count = int(sum(model_purchases))
    assert re.search(rf"\nmodel +{user_count} +{user_count} +0 +{purchase_count} +{20 * purchase_count:,.2f}\n", output)
    assert output.splitlines()[1] in (site.layout.root / "impact.html").read_text()


def test_events_are_attributed_across_logins_the_export_and_splits(site):
    with site.skip_export().run_api() as api:
        api.post_event(None, "i0", session="s")  # before any impression
        home_response = api.get("/sessions/s/recommendations?k=2&placement=home")  # i1 and i2
        api.call("PUT", "/sessions/s", {"user": "cy"})
        api.get("/trending?k=3&user=cy&placement=footer")  # i0 to i2
        api.get("/trending")
        api.post_event("cy", "i1", recommendation=home_response["id"])
        api.post_event("cy", "i1", "cart", recommendation=home_response["id"])
        rotate_events(site.layout)
        purchase_time = int(time.time()) + 5
        api.post_event("cy", "i2", "buy", price=4, quantity=3, timestamp=purchase_time)
    exported_lines = [
        f"cy,i2,buy,{purchase_time}\n",  # a duplicate of the API's event
        f"session:s,i9,buy,{purchase_time}\n",
        f"cy,uncatalogued,buy,{purchase_time}\n",
        "cy,i2,buy,1700000000\n",
    ]
    site.replace_file("events.csv", EVENTS_CSV + "".join(exported_lines))
    comparison = ExperimentLogs(site.config).compare_variants()
    means = {group.placement: [mean.value for mean in group.means] for group in comparison.compute_group_means()}
    assert means == {"": [1, 3, 22], "home": [1, 0, 0], "footer": [0, 1, 12]}

    first_split_id = comparison.traffic_split.id
    site.write_config(variants=VARIANT_SETTINGS)
    with site.skip_export().run_api() as api:
        api.get("/trending?user=cy")
    output = run_impact(site)
    assert "too early to compare model with control" in output
    assert f"--split {first_split_id}" in output
    output = run_impact(site, f"--split={first_split_id}")
    for expected_text in ("same variant", "1 impressions have no user", "1 purchases have no price"):
        assert expected_text in output
    with pytest.raises(InputError, match="is an input"):
        run_impact(site, f"--output={site.directory / 'events.csv'}")


def test_purchase_after_the_attribution_window_is_not_credited_to_a_placement():
    impressions = [make_impression("u", "model"), make_impression("v", "model", 2.0 * ATTRIBUTION_WINDOW_SECONDS)]
    events = {("u", "a"): [PURCHASE._replace(timestamp=ATTRIBUTION_WINDOW_SECONDS + 1)]}
    groups = compare_variants(make_split(), impressions, events).compute_group_means()
    assert {group.placement: group.means[1].value for group in groups} == {"": 0.5, "home": 0}


def test_sample_ratio_mismatch_prevents_a_comparison():
    impressions = [make_impression(f"u{index}", "model" if index < 600 else "control") for index in range(1000)]
    events = {(f"u{index}", "a"): [PURCHASE] for index in range(300)}
    (result,) = compare_variants(make_split(), impressions, events).run_tests()
    assert result.conclusion == "uneven"


def test_false_positive_rate_is_at_most_five_percent_without_a_lift():
    users = [f"u{index}" for index in range(600)]
    conclusions = []
    for trial in range(200):
        split = make_split(f"trial-{trial}")
        # Most users buy nothing, and a few buy many items.
        purchase_counts = np.random.default_rng(trial).negative_binomial(0.3, 0.4, len(users))
        impressions = [make_impression(user, split.assign_variant(user)) for user in users]
        events = {(user, "a"): [PURCHASE] * count for user, count in zip(users, purchase_counts, strict=True) if count}
        conclusions += [result.conclusion for result in compare_variants(split, impressions, events).run_tests()]
    assert conclusions.count("better") + conclusions.count("worse") <= 10
    assert "early" not in conclusions
    assert conclusions.count("uneven") <= 2


def read_daily_conclusions(seed, lift, user_count=300, day_count=30):
    """Simulate users who arrive over the first 10 days and then buy at their own rates, and test after each day."""
    random = np.random.default_rng(seed)
    is_treated = random.random(user_count) < 0.5
    arrival_days = random.integers(0, 10, user_count)
    daily_rates = random.gamma(2, 0.05, user_count) * (1 + lift * is_treated)
    is_exposed = arrival_days <= np.arange(day_count)[:, None]  # [day_count, user_count]
    purchase_counts = random.poisson(daily_rates * is_exposed).cumsum(0)
    conclusions = set()
    for day in range(day_count):
        values = np.tile(purchase_counts[day, :, None], len(METRIC_NAMES))
        treatment_values = values[is_exposed[day] & is_treated]
        control_values = values[is_exposed[day] & ~is_treated]
        conclusions.add(compare_user_values("model", treatment_values, control_values, SIGNIFICANCE_LEVEL).conclusion)
    return conclusions


def test_daily_readings_claim_a_lift_in_at_most_five_percent_of_trials_without_one():
    trials = [read_daily_conclusions(seed, lift=0) for seed in range(200)]
    assert all("unclear" in conclusions for conclusions in trials)
    assert sum(not conclusions.isdisjoint({"better", "worse"}) for conclusions in trials) <= 10


def test_daily_readings_detect_a_lift():
    assert sum("better" in read_daily_conclusions(seed, lift=0.7) for seed in range(10)) >= 9


def test_purchases_count_once_without_returns_and_skipped_rows_are_not_errors(site):
    with site.skip_export().run_api() as api:
        api.get("/users/ivy/recommendations?k=1")
        purchase_time = int(time.time()) + 5
        api.post_event("ivy", "i5", "buy", order="o1", price=7, timestamp=purchase_time)
        api.post_event("ivy", "i6", "buy", timestamp=purchase_time)
        api.post_event("ivy", "i7", "buy", quantity=-1, timestamp=purchase_time + 9)
    site.replace_file(
        "events.csv",
        "user,item,behavior,timestamp,order,quantity\n"
        "ivy,i5,buy,1700000000,o0,1\n"
        f"ivy,i5,buy,{purchase_time + 3600},o1,1\n"
        f"ivy,i5,buy,{purchase_time + 7200},o0,-1\n"
        f"ivy,i6,buy,{purchase_time + 1},o2,1\n"
        f"ivy,i6,buy,{purchase_time + 9},o3,-1\n"
        f"ivy,i7,buy,{purchase_time},o4,3\n"
        f"ivy,,page view,{purchase_time},,\n",
    )
    output = run_impact(site)
    assert re.search(r"\n\w+ +1 +1 +0 +2 +27.00\n", output)  # i5 for 7, and two of i7 for 10 each
    assert "rejected" not in output
