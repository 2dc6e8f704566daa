"""The TensorFlow forms of the normalization rules, compared with the Python forms."""

import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from facetrec.models.base.normalization import convert_to_seconds, make_label_keys, normalize_behaviors
from facetrec.schema.normalization import make_label_key, normalize_behavior

# Fragments in NFC whose concatenations exercise every rule.
FRAGMENTS = [
    "Home",
    "lamps",
    "BUY",
    "É",
    "é",
    "Я",
    "新",
    "5",
    "12",
    "0",
    ".",
    ",",
    ".0",
    ",00",
    " ",
    "\t",
    "|",
    ">",
    " > ",
]
STRING_LISTS = st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join), min_size=10, max_size=30)


def apply_to_strings(function, strings):
    return [value.decode() for value in function(tf.constant(strings, tf.string)).numpy()]


@given(STRING_LISTS)
def test_behaviors_are_normalized_as_in_python(behaviors):
    behaviors = [*behaviors, " 5.0 ", "12,00", "5.50"]
    assert apply_to_strings(normalize_behaviors, behaviors) == [normalize_behavior(name) for name in behaviors]


@given(STRING_LISTS)
def test_label_keys_are_made_as_in_python(names):
    names = [*names, " Home > Lamps", "Home | Lamps"]
    assert apply_to_strings(make_label_keys, names) == [make_label_key(name) for name in names]


def test_documented_differences_from_python():
    decomposed_name = "e\u0301"
    assert apply_to_strings(normalize_behaviors, [decomposed_name]) == [decomposed_name]
    assert normalize_behavior(decomposed_name) == "é"
    assert apply_to_strings(make_label_keys, ["Straße"]) == ["straße"]
    assert make_label_key("Straße") == "strasse"


def test_timestamps_in_any_unit_become_seconds():
    seconds = 1_700_000_000
    timestamps = tf.constant([seconds, seconds * 10**3, seconds * 10**6, seconds * 10**9, -5], tf.int64)
    assert convert_to_seconds(timestamps).numpy().tolist() == [seconds] * 4 + [0]
