"""The methods that `Recommender` and `Client` share, on the toy model."""

import gc
import socket
import subprocess
import sys
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facetrec import Client, InputError, Recommender
from facetrec.schema.padding import iterate_history_batches
from facetrec.serving.saved_model.loader import LoadedModel
from tests.support.environment import get_clean_environment
from tests.support.servers import find_free_port
from tests.support.toy_recommender import TOY_ITEM_IDS


@pytest.fixture(scope="module")
def recommender(toy_model_directory):
    with Recommender(toy_model_directory) as recommender:
        yield recommender


def make_view_events(user_count):
    return pd.DataFrame({"user": range(user_count), "item": "7", "behavior": "view", "timestamp": 1})


@given(
    row_ranges=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)).map(sorted)),
    max_batch_size=st.integers(1, 5),
    max_value_count=st.integers(1, 50),
)
def test_each_history_is_in_exactly_one_bounded_batch(row_ranges, max_batch_size, max_value_count):
    item_ids = [str(number) for number in range(40)]
    events = pa.table({"item": item_ids, "behavior": item_ids, "timestamp": range(1, 41)})
    starts, ends = np.array(row_ranges, int).reshape(-1, 2).T
    histories = []
    for indices, inputs in iterate_history_batches(events, starts, ends, max_batch_size, max_value_count):
        assert len(indices) <= max_batch_size
        assert len(indices) == 1 or np.size(inputs["items"]) <= max(max_value_count, len(indices))
        assert ((inputs["items"] == "") == (inputs["timestamps"] == 0)).all()
        histories += [(index, list(filter(None, row))) for index, row in zip(indices, inputs["items"], strict=True)]
    assert sorted(histories) == [(index, item_ids[start:end]) for index, (start, end) in enumerate(row_ranges)]


def test_results_contain_no_padding(recommender):
    assert recommender.recommend([("007", "view", 1)], exclude="seen", categories=["a"]) == [("NA", 99), ("e", 97)]
    assert recommender.similar("unknown") == []


def test_integral_float_ids_are_normalized_as_in_files(recommender):
    assert "7" not in dict(recommender.recommend([], blocked=[7.0]))
    assert "7" not in dict(recommender.recommend([(np.float32(7), "view", 1)], exclude="seen"))
    assert recommender.similar(7.0) == recommender.similar("7") != []
    events = pd.DataFrame({"user": [1.0], "item": 7.0, "behavior": "view", "timestamp": 1})
    recommendations = recommender.recommend(events, exclude="seen")
    assert set(recommendations["user"]) == {"1"}
    assert "7" not in set(recommendations["item"])


def test_results_stand_for_their_items(recommender):
    results = recommender.recommend([], 3)
    assert list(dict(recommender.recommend([], 3, blocked=results))) == TOY_ITEM_IDS[3:]
    assert recommender.recommend([], allowed=results) == results
    assert list(dict(recommender.rank([], results))) == ["007", "NA", "7"]
    assert list(dict(recommender.rank([], results[0]))) == ["007"]
    assert recommender.similar(results[0]) == recommender.similar("007")
    assert recommender.together(results[0]) == recommender.together("007")
    assert "007" not in dict(recommender.recommend([(results[0], "view", 1)], exclude="seen"))


def test_now_accepts_seconds_and_datetimes(recommender):
    for now in (181, 181.5, datetime(1970, 1, 1, 0, 3, 1), pd.Timestamp("1970-01-01 01:03:01+01:00")):
        assert recommender.recommend([("007", "view", 1)], 1, now=now) == [("007", 104)]
        assert recommender.rank([("007", "view", 1)], ["NA"], now=now) == [("NA", 5)]


def test_dataframe_may_be_unsorted_with_datetimes_and_numeric_ids(recommender):
    timestamps = pd.to_datetime([3, 1, 2, 3], unit="s", utc=True)
    events = pd.DataFrame({"user": [2, 1, 2, 2], "item": 7, "behavior": "view", "timestamp": timestamps})
    assert recommender.recommend(events, 1).to_numpy().tolist() == [["1", "007", 1, 101], ["2", "007", 1, 102]]
    assert recommender.recommend(events, 2, exclude="seen")["item"].tolist() == ["007", "NA"] * 2
    assert list(recommender.recommend(events[:0])) == ["user", "item", "rank", "score"]


def test_dataframe_columns_and_values_are_parsed_as_in_files(recommender):
    events = pd.DataFrame({"Visitor ID": ["a"], "product_id": 7.0, "event_type": " View", "time": "2024-01-31 14:05"})
    assert recommender.recommend(events, 2, exclude="seen")["item"].tolist() == ["007", "NA"]
    assert recommender.together(events, 1).to_numpy().tolist() == [["7", "007", 1, 101]]
    with pytest.raises(InputError, match="Row 1 of the DataFrame can't be used: unreadable time"):
        recommender.recommend(events.assign(time="soon"))


def test_long_filter_gives_correct_results_across_smaller_batches(recommender):
    blocked_items = pd.Series([*TOY_ITEM_IDS[:2], *map(str, range(100, 40_000))])
    assert recommender.recommend(make_view_events(9), 1, blocked=blocked_items)["item"].tolist() == ["NA"] * 9


@pytest.mark.parametrize(
    ("call_method", "message"),
    [
        (lambda model: model.recommend("u1"), "`who` must be a list.*received 'u1'"),
        (lambda model: model.recommend(""), "`who` must be a list"),
        (lambda model: model.recommend(["7"]), "`who` must be a list"),
        (lambda model: model.recommend([], 1001), "k must be 1 to 1000; received 1001"),
        (lambda model: model.recommend([], blocked="007"), "`blocked` must be a list"),
        (lambda model: model.recommend([], blocked=7), "`blocked` must be a list; received 7"),
        (lambda model: model.recommend([], blocked=[("7", 0.5)]), "Pass ids or results in `blocked`.*tuple"),
        (lambda model: model.recommend([], allowed=make_view_events(1)), "Pass ids in `allowed`.*DataFrame"),
        (lambda model: model.rank([], make_view_events(1)), "Pass ids in `candidates`.*DataFrame"),
        (lambda model: model.together([{"item": "7"}]), "Pass ids or results in `items`.*dict"),
        (lambda model: model.recommend([(["7"], "view", 1)]), "Pass ids or results in `who`.*list"),
        (lambda model: model.recommend([], allowed=[]), "`allowed` is empty"),
        (lambda model: model.recommend(pd.DataFrame({"user": ["a"]})), "the DataFrame.*item"),
        (lambda model: model.recommend([], now="today"), "`now` must be a number"),
        (lambda model: model.recommend([], max_price=-1), "`max_price` must be a number.*received -1"),
        (lambda model: model.recommend([], brand=["a"]), "`brand` is not one of"),
        (lambda model: model.similar(None), "`item` must be a string"),
        (lambda model: model.similar(float("nan")), "`item` must be a string; received NaN"),
        (lambda model: model.rate("u1", "7"), "has no `rate`"),
        (lambda model: Client("127.0.0.1:1"), "`url` must start with"),
    ],
)
def test_invalid_argument_raises_input_error(recommender, call_method, message):
    with pytest.raises(InputError, match=message):
        call_method(recommender)


def test_directory_without_model_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="Can't load a model from"):
        Recommender(tmp_path)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_unresponsive_server_times_out_and_closed_port_raises_connection_error(scheme):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(TimeoutError):
        Client(f"{scheme}://127.0.0.1:{listener.getsockname()[1]}", timeout=0.2).similar("7")
    with pytest.raises(ConnectionError):
        Client(f"{scheme}://127.0.0.1:{find_free_port()}").similar("7")


def test_rest_client_imports_no_heavy_module():
    code = "import sys, facetrec; facetrec.Client(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, env=get_clean_environment()).split()
    assert not {"tensorflow", "pandas", "grpc", "apache_beam", "pydantic"} & set(modules)


def test_concurrent_batches_build_a_signature_once_and_keep_reference_counts(toy_model_directory, monkeypatch):
    built_signatures = []
    build_function = LoadedModel._build_function

    def record_and_build(model, signature):
        built_signatures.append(signature)
        return build_function(model, signature)

    monkeypatch.setattr(LoadedModel, "_build_function", record_and_build)
    blocked_items = [TOY_ITEM_IDS[0], *["a string that every element refers to"] * 10_000]
    initial_reference_count = sys.getrefcount(blocked_items[-1])
    with Recommender(toy_model_directory) as recommender:
        assert set(recommender.recommend(make_view_events(300), 1, blocked=blocked_items)["item"]) == {"7"}
    gc.collect()
    final_reference_count = sys.getrefcount(blocked_items[-1])  # outside `assert`, whose rewriting adds a reference
    assert final_reference_count == initial_reference_count
    assert len(built_signatures) == 1
