"""The printed summary of the demo's run."""

import re

import pytest

from facetrec.components.evaluate import legend
from facetrec.components.report.summary import print_run_summary
from facetrec.store.results import RunResult


@pytest.fixture
def format_summary(shop, capsys):
    """Return a function that gives the summary of one result, without the gate's reason and with single spaces."""

    def format_result(result):
        print_run_summary({result.model: result.model_copy(update={"reason": ""})}, shop.layout)
        return re.sub(" +", " ", capsys.readouterr().out)

    return format_result


@pytest.mark.parametrize("model", ["maint", "mamf"])
def test_legend_describes_exactly_the_tasks_and_baselines_in_the_table(shop, format_summary, model):
    result = RunResult.load(shop.layout, model)
    summary = format_summary(result)
    for metric in result.evaluation.figures:
        assert f"{result.evaluation.titles[metric.question]} {legend.TASK_DESCRIPTIONS[metric.question]}" in summary
    described_models = {title for title, description in legend.MODEL_DESCRIPTIONS.items() if description in summary}
    assert described_models == {metric.system for metric in result.evaluation.figures}
    assert legend.METRIC_DESCRIPTIONS["NDCG@10"] in summary
    assert f"\nmodel {result.evaluation.figures[0].value:.3f} " in summary


def test_log_without_carts_has_no_cart_baseline(shop, format_summary):
    result = RunResult.load(shop.layout, "maint")
    [baseline_values] = re.findall("\ncart first (.*)", format_summary(result))
    del result.data.kinds["cart"]
    summary = format_summary(result)
    assert "cart first" not in summary
    assert f"\nrecent items {baseline_values}" in summary


def test_log_without_timestamps_has_no_trending_baseline(shop, format_summary):
    result = RunResult.load(shop.layout, "mamf")
    result.data.last = 0
    summary = format_summary(result)
    assert "trending" not in summary
    assert summary.count("\npopular ") == 1


def test_unchanged_model_has_no_table_or_legend(shop, format_summary):
    result = RunResult.load(shop.layout, "maint")
    summary = format_summary(result.model_copy(update={"status": "unchanged", "evaluation": None, "data": None}))
    assert [line.split()[0] for line in summary.splitlines() if line] == ["maint:", "Live", "Report", "Log"]


def test_log_path_is_omitted_for_a_runner_without_a_log(shop, capsys):
    print_run_summary({}, shop.layout, has_log=False)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if line] == ["Report"]


@pytest.mark.parametrize("behavior", ["cart", "addtocart", "add_to_basket"])
def test_cart_baseline_keeps_its_name_in_a_log_with_carts(behavior):
    assert legend.get_baseline_titles(["view", behavior, "buy"]) == {}
