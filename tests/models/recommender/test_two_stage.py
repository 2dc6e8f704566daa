"""The behaviour that every model's recommender must have, tested on the demo's pushed versions."""

import json
import subprocess
import sys
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from facetrec.schema import padding
from facetrec.schema.signatures import NON_PERSONALIZED_OPTION_INPUTS, OPTION_INPUTS
from facetrec.serving.saved_model.loader import LoadedModel
from tests.support.environment import get_clean_environment

NO_FILTERS = {"exclude": "none", "blocked": [], "allowed": [], "categories": []}
DEFAULT_OPTIONS = {name: padding.get_default_value(name) for name in OPTION_INPUTS}
DEFAULT_NON_PERSONALIZED_OPTIONS = {name: DEFAULT_OPTIONS[name] for name in NON_PERSONALIZED_OPTION_INPUTS}
UNKNOWN_USER_ID = "unknown user"
UNAVAILABLE_ITEM_ID = "0039"

# Prints the recommendations for one instance, and the graph's ops that are not stock ops.
PLAIN_SESSION_SCRIPT = """
import json, sys
sys.modules["facetrec"] = None  # importing it would now fail
import tensorflow as tf
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    model = tf.compat.v1.saved_model.loader.load(session, ["serve"], sys.argv[1])
    signature = model.signature_def["recommend"]
    feeds = {signature.inputs[name].name: [value] for name, value in json.loads(sys.argv[2]).items()}
    items = session.run(signature.outputs["items"].name, feeds)[0]
nodes = [*model.graph_def.node, *(node for f in model.graph_def.library.function for node in f.node_def)]
print(json.dumps([[item.decode() for item in items], sorted({node.op for node in nodes} - set(dir(tf.raw_ops)))]))
assert not any("PyFunc" in node.op or node.attr["_XlaMustCompile"].b for node in nodes)
"""


class PushedModel:
    """A live version, with the catalogue and the events or reviews that it was trained on."""

    def __init__(self, shop, model_name):
        self.model_name = model_name
        self.path = str(shop.layout.get_live_version(model_name))
        self.loaded_model = LoadedModel(self.path)
        self.catalogue = pd.read_csv(shop.directory / "items.csv", dtype={"item": str}).set_index("item")
        log_name = "events.csv" if model_name == "maint" else "reviews.csv"
        self.log = pd.read_csv(shop.directory / log_name, dtype={"item": str})
        # The most active user, an average one, and the least active.
        self.user_ids = self.log["user"].value_counts().index[[0, 50, -1]].tolist()

    def get_user_inputs(self, user_id):
        if self.model_name == "mamf":
            return {"user": user_id}
        events = self.log[self.log["user"] == user_id]
        return {name: events[column].tolist() for name, column in padding.HISTORY_COLUMNS.items()}

    def call(self, signature, *instances):
        """Return each instance's scores by item id, best first and without padding."""
        inputs = {
            name: padding.build_input_array(name, [instance[name] for instance in instances]) for name in instances[0]
        }
        outputs = self.loaded_model.call(signature, inputs)
        return [
            {item: score for item, score in zip(items, scores, strict=True) if item}
            for items, scores in zip(padding.decode_strings(outputs["items"]), outputs["scores"], strict=True)
        ]

    def recommend(self, user_id, k=10, **filters):
        [scores] = self.call("recommend_filtered", self.get_user_inputs(user_id) | {"k": k} | NO_FILTERS | filters)
        return scores

    def get_catalogue_rows(self, item_ids):
        return self.catalogue.loc[list(item_ids)]


@pytest.fixture(scope="module", params=["maint", "mamf"])
def model(shop, request):
    return PushedModel(shop, request.param)


def assert_best_first(scores):
    assert list(scores.values()) == sorted(scores.values(), reverse=True)


def test_list_has_k_available_items_best_first_with_one_variant_per_group(model):
    for user_id in [*model.user_ids, UNKNOWN_USER_ID]:
        scores = model.recommend(user_id, 40)
        items = model.get_catalogue_rows(scores)
        assert len(scores) == 40
        assert_best_first(scores)
        assert items["available"].all()
        assert items["group"].is_unique


def test_k_above_catalogue_size_gives_all_eligible_items(model):
    available_group_count = model.catalogue.query("available")["group"].nunique()
    assert len(model.recommend(model.user_ids[0], 1000)) == available_group_count


def test_result_is_independent_of_other_instances_in_batch(model):
    user_ids = [*model.user_ids, UNKNOWN_USER_ID]
    instances = [model.get_user_inputs(user_id) | {"k": k} for user_id, k in zip(user_ids, [3, 10, 7, 5], strict=True)]
    batch_results = model.call("recommend", *instances)
    assert len({tuple(scores)[:3] for scores in batch_results}) > 2
    for instance, batch_scores in zip(instances, batch_results, strict=True):
        [single_scores] = model.call("recommend", instance)
        assert list(batch_scores) == list(single_scores)
        assert batch_scores == pytest.approx(single_scores, rel=1e-3)


def test_filters_apply_before_top_k(model):
    user_id = model.user_ids[0]
    top_items = list(model.recommend(user_id))
    unblocked_items = set(model.recommend(user_id, blocked=top_items))
    assert len(unblocked_items) == 10
    assert unblocked_items.isdisjoint(top_items)

    bottom_items = list(model.recommend(user_id, 1000))[-12:]
    allowed_items = set(model.recommend(user_id, allowed=[*bottom_items, "no such item"]))
    assert len(allowed_items) == 10
    assert allowed_items < set(bottom_items)

    categories = model.get_catalogue_rows(model.recommend(user_id, categories=["Tent", "Music"]))["category"]
    assert len(categories) == 10
    assert categories.str.contains("Tent|Music").all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="No item has the category: Tnet"):
        model.recommend(user_id, categories=["Music", "Tnet"])


def test_brand_and_price_filters_and_caps(model):
    def recommend_rows(k=10, **options):
        instance = model.get_user_inputs(model.user_ids[0]) | {"k": k} | DEFAULT_OPTIONS | options
        [scores] = model.call("recommend_at", instance)
        return model.get_catalogue_rows(scores)

    brands = recommend_rows(brands=[" ELM", "Fir"])["brand"]
    assert len(brands) == 10
    assert set(brands) <= {"Elm", "Fir"}
    prices = recommend_rows(min_price=30, max_price=50)["price"]
    assert len(prices) == 10
    assert prices.between(30, 50).all()
    assert set(recommend_rows(categories=["kitchen > PAN"])["category"]) == {"Kitchen|Pan"}

    expected_items = []
    label_counts = Counter()
    for item_id, row in recommend_rows(1000).iterrows():
        if label_counts[row["category"]] < 1 and label_counts[row["brand"]] < 2:
            expected_items.append(item_id)
            label_counts.update([row["category"], row["brand"]])
    assert list(recommend_rows(max_per_category=1, max_per_brand=2).index) == expected_items[:10]


def test_score_is_independent_of_k_and_filters(model):
    user_id = model.user_ids[0]
    all_scores = model.recommend(user_id, 1000)
    for scores in (model.recommend(user_id, 3), model.recommend(user_id, categories=["Music"])):
        assert scores == pytest.approx({item: all_scores[item] for item in scores}, rel=1e-4)


def test_exclude_seen_removes_history_items(model):
    user_id = model.user_ids[0]
    seen_items = set(model.log.loc[model.log["user"] == user_id, "item"])
    assert set(model.recommend(user_id, 1000)) & seen_items
    assert not set(model.recommend(user_id, 1000, exclude="seen")) & seen_items


def test_rank_gives_same_scores_as_recommend(model):
    user_id = model.user_ids[0]
    recommended_scores = model.recommend(user_id)
    candidates = ["", *reversed(recommended_scores), UNAVAILABLE_ITEM_ID, *recommended_scores]
    [ranked_scores] = model.call("rank", model.get_user_inputs(user_id) | {"candidates": candidates})
    assert list(ranked_scores) == list(recommended_scores)
    assert ranked_scores == pytest.approx(recommended_scores, rel=1e-3)


def test_similar_items_share_top_level_category(model):
    results = model.call("similar", *({"item": item_id, "k": 3} for item_id in model.catalogue.index))
    top_categories = model.catalogue["category"].str.split("|").str[0]
    has_same_category = [
        top_categories[similar_id] == category
        for category, scores in zip(top_categories, results, strict=True)
        for similar_id in scores
    ]
    assert np.mean(has_same_category) > 0.6
    assert model.call("similar", {"item": "no such item", "k": 3}) == [{}]


@pytest.mark.parametrize(
    ("signature", "item_inputs"),
    [("similar_filtered", {"item": "0003"}), ("together", {"given": ["0003"]}), ("trending", {})],
)
def test_non_personalized_signatures_apply_filters_and_rules(model, signature, item_inputs):
    def recommend_rows(k=10, **options):
        [scores] = model.call(signature, item_inputs | {"k": k} | DEFAULT_NON_PERSONALIZED_OPTIONS | options)
        assert_best_first(scores)
        return model.get_catalogue_rows(scores)

    all_rows = recommend_rows(1000)
    expected_groups = set(model.catalogue.query("available")["group"])
    if item_inputs:
        expected_groups.discard(model.catalogue["group"]["0003"])
    assert all_rows["available"].all()
    assert sorted(all_rows["group"]) == sorted(expected_groups)

    blocked_ids = list(all_rows.index[:2])
    assert recommend_rows(blocked=blocked_ids).index.intersection(blocked_ids).empty
    filtered_rows = recommend_rows(5, categories=["music"], brands=["Elm", "Fir"], min_price=30, max_price=130)
    condition = "category.str.startswith('Music') and brand in ['Elm', 'Fir'] and 30 <= price <= 130"
    assert len(filtered_rows.query(condition)) == 5
    assert list(recommend_rows(max_per_brand=1).index) == list(all_rows.drop_duplicates("brand").index)


def test_trending_items_are_popular_and_are_fallback_for_unknown_cart(model):
    instance = {"k": 10} | DEFAULT_NON_PERSONALIZED_OPTIONS
    [trending_scores] = model.call("trending", instance)
    popular_items = set(model.log["item"].value_counts().index[:40])
    assert len(popular_items.intersection(trending_scores)) >= 7
    assert model.call("together", instance | {"given": ["no such item"]}) == [pytest.approx(trending_scores)]


def test_model_runs_without_facetrec_and_has_only_stock_ops(model, tmp_path):
    instance = model.get_user_inputs(model.user_ids[0]) | {"k": 10}
    command = [sys.executable, "-c", PLAIN_SESSION_SCRIPT, model.path, json.dumps(instance)]
    process = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, check=False, env=get_clean_environment()
    )
    assert process.returncode == 0, process.stderr
    item_ids, custom_ops = json.loads(process.stdout)
    assert item_ids == list(model.call("recommend", instance)[0])
    assert custom_ops == []


def test_no_variable_has_both_sparse_and_dense_reads(model):
    """After a sparse read TensorFlow copies a variable at every dense read, so latency would grow with its size."""
    graph = model.loaded_model.meta_graph.graph_def
    functions = {function.signature.name: function for function in graph.library.function}
    read_ops_by_variable = defaultdict(set)

    def visit_node(node, variables_by_tensor):
        input_variables = [variables_by_tensor.get(name) for name in node.input if not name.startswith("^")]
        if node.op in ("ReadVariableOp", "ResourceGather"):
            read_ops_by_variable[input_variables[0]].add(node.op)
        for attribute in node.attr.values():
            function = functions.get(attribute.func.name)
            if function is None:
                continue
            # Arguments are matched from the end, because an If op has its condition as an extra first input.
            argument_names = [argument.name for argument in function.signature.input_arg]
            variables_by_argument = dict(zip(reversed(argument_names), reversed(input_variables), strict=False))
            for inner_node in function.node_def:
                visit_node(inner_node, variables_by_argument)

    variables_by_handle = {node.name: node.name for node in graph.node if node.op == "VarHandleOp"}
    for node in graph.node:
        if node.name.partition("/")[0] in model.loaded_model.signatures:  # not the nodes that save and restore
            visit_node(node, variables_by_handle)
    assert len(read_ops_by_variable) > 30
    assert [name for name, read_ops in read_ops_by_variable.items() if len(read_ops) > 1] == []
