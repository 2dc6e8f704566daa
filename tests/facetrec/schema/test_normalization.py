import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facetrec.schema import normalization


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (7, "7"),
        (7.0, "7"),
        (np.float32(7), "7"),
        (np.int64(7), "7"),
        (7.5, "7.5"),
        (2.0**53, "9007199254740992"),
        (1e18, "1e+18"),
        ("7.0", "7.0"),
        (" 007", " 007"),
    ],
)
def test_whole_floats_become_integer_ids_and_strings_are_unchanged(value, expected):
    assert normalization.normalize_id(value) == expected


@pytest.mark.parametrize("value", [None, True, "7.0", [7.0], 7.5, float("inf"), float("nan")])
def test_convert_whole_float_returns_other_values_unchanged(value):
    assert normalization.convert_whole_float(value) is value


@given(st.integers(-(2**53), 2**53))
def test_scalar_json_and_arrow_id_rules_agree(integer):
    value = float(integer)
    assert normalization.normalize_id(value) == str(integer)
    assert normalization.normalize_float_literal(json.dumps(value)) == str(integer)
    assert normalization.normalize_float_ids(pa.array([value])).to_pylist() == [str(integer)]


@pytest.mark.parametrize("float_type", [pa.float32(), pa.float64()])
def test_arrow_id_rule_keeps_fractions_and_inexact_numbers(float_type):
    values = pa.array([7.0, 7.5, 1e18, float("nan"), None], float_type)
    assert normalization.normalize_float_ids(values).to_pylist() == ["7", "7.5", "1e+18", None, None]


def test_whole_numbers_expand_to_both_spellings():
    ids = normalization.expand_id_spellings(pa.chunked_array([["7", "8.0"], ["7.0", "a.0", "9.5"]]))
    assert sorted(ids.to_pylist()) == ["7", "7.0", "8", "8.0", "9.5", "a.0"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" Add To Cart ", "add to cart"), ("5.0", "5"), ("5,00", "5"), ("4.5", "4.5"), ("Aime\u0301", "aim\xe9")],
)
def test_behaviors_are_trimmed_and_lower_case(text, expected):
    assert normalization.normalize_behavior(text) == expected


def test_labels_keep_their_case_and_lose_extra_whitespace():
    assert normalization.normalize_label(" Cafe\u0301\xa0 de\nParis ") == "Caf\xe9 de Paris"


@pytest.mark.parametrize("text", ["Home|Lamps", " Home | Lamps |", "Home > Lamps"])
def test_category_paths_have_one_stored_form(text):
    assert normalization.normalize_category_path(text) == "Home|Lamps"


def test_category_names_are_the_levels_and_then_the_prefixes():
    names = normalization.list_category_names("Home|Lamps|Desk")
    assert names == ["Home", "Lamps", "Desk", "Home|Lamps", "Home|Lamps|Desk"]


@pytest.mark.parametrize(
    ("filter_value", "is_match"),
    [
        ("Home > Lamps", True),
        (" home | LAMPS ", True),
        ("desk", True),
        ("Home|Lamps|Desk", True),
        ("Lamps|Desk", False),
        ("Home>Lamps", False),
    ],
)
def test_filter_matches_a_level_or_a_prefix_in_any_spelling(filter_value, is_match):
    category_keys = normalization.make_category_keys("Home|Lamps|Desk")
    assert (normalization.make_label_key(filter_value) in category_keys) == is_match


def test_label_keys_are_case_folded():
    assert normalization.make_label_key("Straße") == normalization.make_label_key("STRASSE")
