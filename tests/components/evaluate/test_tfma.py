import apache_beam as beam
import pandas as pd
import pytest
import tensorflow_model_analysis as tfma
from tensorflow_model_analysis.slicer.slicer_lib import SingleSliceSpec

from facetrec.components.evaluate import ranking_metrics
from facetrec.components.evaluate.tasks import EvaluationTask
from facetrec.components.evaluate.tfma import compute_sliced_metrics
from facetrec.config.config import Config
from facetrec.reader.beam.options import build_beam_options
from tests.support.evaluation_results import RANKING_TASK, RATING_TASK, make_results

TOP_K_TASK = EvaluationTask("top", "Top", ranking_metrics.ACCURACY_METRICS + ranking_metrics.BEYOND_ACCURACY_METRICS)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return str(tmp_path_factory.mktemp("tfma"))


@pytest.fixture(scope="module")
def metric_values(output_directory):
    """Run TFMA on the results of three tasks."""
    ranking_results = make_results(RANKING_TASK, list("aaab"), model=[1, 1, 1, 0])
    ranking_results["slice/item"] = ["head", "tail"] * 2
    rating_results = make_results(RATING_TASK, list("aaab"), model=[1, 1, 1, 13], bias=[4, 4, 4, 4])
    recommendations = {"model": [["p", "q"], ["q", "r", "s"], ["p"], []], "popular": [["p"]] * 4}
    top_k_results = pd.DataFrame(
        {"user": list("abcd"), "question": "top", "slice/history": ["long", "long", "short", "short"]}
        | ranking_metrics.compute_metric_columns(recommendations, [["p"]] * 4, head_items={"p"}, catalogue_size=10)
    )
    results = pd.concat([ranking_results, rating_results, top_k_results])
    pipeline = beam.Pipeline(argv=build_beam_options(Config()))
    return compute_sliced_metrics(pipeline, results, (RANKING_TASK, RATING_TASK, TOP_K_TASK), output_directory)


def test_every_slice_is_averaged_by_user_or_by_target(metric_values):
    entries = [entry for entry in metric_values if entry.question != "top"]
    assert [(entry.question, entry.system, entry.slice, entry.value, entry.users) for entry in entries] == [
        ("next", "model", "all", 0.5, 2),
        ("next", "model", "head item", 1.0, 1),
        ("next", "model", "tail item", 0.5, 2),
        ("rate", "model", "all", 2.0, 2),
        ("rate", "bias", "all", 2.0, 2),
    ]
    assert [(entry.low, entry.high) for entry in entries] == [(0, 1), (None, None), (0, 1), (1, 13**0.5), (None, None)]


def test_coverage_is_computed_within_each_slice(metric_values):
    assert {(entry.system, entry.slice): entry.value for entry in metric_values if entry.metric == "coverage"} == {
        ("model", "all"): 0.4,
        ("model", "long history"): 0.4,
        ("model", "short history"): 0.1,
        ("popular", "all"): 0.1,
        ("popular", "long history"): 0.1,
        ("popular", "short history"): 0.1,
    }


@pytest.mark.usefixtures("metric_values")
def test_tfma_viewer_reads_metrics_by_feature(output_directory):
    result = tfma.load_eval_result(output_directory)

    def get_slices(*features):
        slices = tfma.view.util.get_slicing_metrics(result.slicing_metrics, slicing_spec=SingleSliceSpec(features))
        return {entry["slice"]: entry["metrics"][""][""] for entry in slices}

    assert get_slices("question").keys() == {"question:next", "question:rate", "question:top"}
    tail_metrics = get_slices("question", "item")["item_X_question:tail_X_next"]
    assert tail_metrics.keys() == {"model/ndcg", "users", "example_count"}
    bounded_value = tail_metrics["model/ndcg"]["boundedValue"]
    assert [bounded_value[key] for key in ("lowerBound", "value", "upperBound")] == [0, 0.5, 1]
    weight_metric = tfma.view.util.get_slicing_config(result.config)["weightedExamplesColumn"]
    assert get_slices("question")["question:next"][weight_metric] == {"doubleValue": 4}
