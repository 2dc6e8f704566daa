import numpy as np
import pandas as pd
import pytest

from facetrec.components.evaluate.gate import validate_candidate
from facetrec.components.evaluate.tasks import EvaluationTask
from facetrec.components.registry import PLUGINS
from tests.support.evaluation_results import RANKING_TASK, RATING_TASK, make_results


def is_accepted(results, tasks, **options):
    passed, _ = validate_candidate(results, tasks, **options)
    return passed


def test_significant_regression_is_refused_and_names_the_reference():
    hits = np.random.default_rng(0).random((3, 400)) < [[0.3], [0.1], [0.5]]
    results = make_results(RANKING_TASK, range(400), model=hits[0], popular=hits[1], live=hits[2])
    passed, reason = validate_candidate(results, (RANKING_TASK,))
    assert not passed
    assert "the live model" in reason


def test_regression_within_sampling_noise_passes():
    candidate_hits = np.tile([1.0, 0], 30)
    live_hits = np.tile([0.0, 1], 30)
    live_hits[0] = 1
    results = make_results(RANKING_TASK, range(60), model=candidate_hits, live=live_hits)
    passed, reason = validate_candidate(results, (RANKING_TASK,))
    assert passed
    assert "within sampling noise" in reason


def test_reason_uses_the_title_of_a_baseline():
    results = make_results(RANKING_TASK, range(60), model=0.5, popular=0.25)
    verdict = validate_candidate(results, (RANKING_TASK,), baseline_titles={"popular": "best sellers"})
    assert verdict == (True, "Its NDCG (next) is 0.500 against 0.250 for the best sellers baseline.")


def test_user_with_many_targets_does_not_decide_the_verdict():
    users = ["bot"] * 1000 + list(map(str, range(50)))
    hits = np.r_[np.zeros(1000), np.ones(50)]
    assert is_accepted(make_results(RANKING_TASK, users, model=hits, recent=1 - hits), (RANKING_TASK,))


@pytest.mark.parametrize(("squared_error", "expected"), [(0.5, True), (1.5, False), (np.nan, False)])
def test_error_metric_must_be_low_and_finite(squared_error, expected):
    results = make_results(RATING_TASK, range(60), model=squared_error, bias=1.0)
    assert is_accepted(results, (RATING_TASK,)) == expected


@pytest.mark.parametrize(("model_name", "gated_task_count"), [("maint", 3), ("mamf", 2)])
def test_regression_on_a_single_task_is_refused(model_name, gated_task_count):
    tasks = [task for task in PLUGINS[model_name].tasks if task.gated]
    assert len(tasks) == gated_task_count

    def make_all_results(regressed_task, user_count=200):
        frames = []
        for task in tasks:
            is_baseline_higher = (task is regressed_task) == task.primary_metric.higher_is_better
            frames.append(make_results(task, range(user_count), model=0.5, trending=0.9 if is_baseline_higher else 0.1))
        return pd.concat(frames)

    assert is_accepted(make_all_results(None), tasks)
    for regressed_task in tasks:
        results = make_all_results(regressed_task)
        passed, reason = validate_candidate(results, tasks)
        assert not passed
        assert [task for task in tasks if task.title.lower() in reason] == [regressed_task]
        # It passes with too few users, with too short a log, or when only the live model is a reference.
        assert is_accepted(make_all_results(regressed_task, user_count=49), tasks)
        assert is_accepted(results.assign(gated=False), tasks)
        assert is_accepted(results, tasks, compare_with_baselines=False)


def test_false_refusal_rate_holds_over_many_comparisons():
    generator = np.random.default_rng(0)
    tasks = [EvaluationTask(f"task{index}", "", RANKING_TASK.metrics, gated=True) for index in range(3)]

    def sample_equal_results(task):
        hits = {model_name: 1.0 * (generator.random(60) < 0.3) for model_name in ("model", *"abcde")}
        return make_results(task, range(60), **hits)

    is_refused = [not is_accepted(pd.concat(map(sample_equal_results, tasks)), tasks) for _ in range(100)]
    assert np.mean(is_refused) <= 0.05


@pytest.mark.parametrize(("network_ndcg", "expected"), [(0.3, True), (0.1, False)])
def test_large_network_regression_is_refused_even_if_the_ranker_compensates(network_ndcg, expected):
    values_by_model = {"model": 0.5, "live": 0.5, "network alone": network_ndcg, "live network alone": 0.4}
    assert is_accepted(make_results(RANKING_TASK, range(60), **values_by_model), (RANKING_TASK,)) == expected
