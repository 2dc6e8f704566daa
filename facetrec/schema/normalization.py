"""The rules by which ids, behaviours and labels are compared, for input files and requests alike.

The SavedModel applies the behaviour and label rules with TensorFlow ops, which use the patterns defined here.
"""

import re
import unicodedata
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.schema.columns import CATEGORY_SEPARATOR

# Above these magnitudes a float has lost digits, so it no longer identifies one integer.
MAX_EXACT_INTEGERS = {pa.float32(): 2**24, pa.float64(): 2**53}
_MAX_EXACT_FLOAT64_INTEGER = MAX_EXACT_INTEGERS[pa.float64()]

# Both patterns are valid for Python's `re` and for RE2, which Arrow and TensorFlow use.
WHOLE_NUMBER_PATTERN = r"^(\d+)[.,]0+$"  # group 1 is the integer part
CATEGORY_SEPARATOR_PATTERN = r" > | *\| *"


# Ids. The number 7.0 is the id "7", because pandas stores an integer column with a missing value as floats.
# A string is never altered: "007", "7" and "7.0" are three ids.


def convert_whole_float(value: Any) -> Any:
    """Return a Python or NumPy float that is an exact integer as an `int`, and any other value unchanged."""
    is_whole_float = isinstance(value, (float, np.floating)) and value.is_integer()
    return int(value) if is_whole_float and abs(value) <= _MAX_EXACT_FLOAT64_INTEGER else value


def normalize_id(value: Any) -> str:
    """Return the id that a string or a number stands for."""
    return str(convert_whole_float(value))


def normalize_float_literal(literal: str) -> str:
    """Return the id that a JSON float literal stands for, without parsing it, so that a long one keeps its digits."""
    return literal.removesuffix(".0")


def normalize_float_ids(values: pa.Array) -> pa.Array:
    """Return the ids that a float32 or float64 array stands for, as strings. NaN and null give null."""
    values = pc.if_else(pc.is_nan(values), None, values)
    is_whole = pc.equal(values, pc.floor(values))
    is_exact = pc.less_equal(pc.abs(values), MAX_EXACT_INTEGERS[values.type])
    integer_strings = values.cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(pc.and_(is_whole, is_exact), integer_strings, values.cast(pa.string()))


def expand_id_spellings(ids: pa.ChunkedArray) -> pa.Array:
    """Return the distinct `ids`, with both spellings ("7" and "7.0") of each whole number among them.

    A text file doesn't say whether "7.0" was a number, so this is for uses that must not miss an id, such as erasure.
    """
    whole_numbers = ids.filter(pc.match_substring_regex(ids, r"^\d+(\.0)?$"))
    integer_spellings = pc.replace_substring_regex(whole_numbers, r"\.0$", "")
    float_spellings = pc.binary_join_element_wise(integer_spellings, "0", ".")
    return pa.chunked_array([*ids.chunks, *integer_spellings.chunks, *float_spellings.chunks], pa.string()).unique()


# Behaviours.


def normalize_behavior(text: str) -> str:
    """Return a behaviour name in Unicode NFC, trimmed and in lower case. The rating "5.0" is the behaviour "5"."""
    name = unicodedata.normalize("NFC", text).strip().lower()
    return re.sub(WHOLE_NUMBER_PATTERN, r"\1", name)


# Labels: categories and brands. The catalogue stores a label in its normalized form, which keeps the letter case.
# A filter finds it by its key.


def normalize_label(text: str) -> str:
    """Return a brand, a title or one level of a category in Unicode NFC, trimmed and with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalize_category_path(text: str) -> str:
    """Return the non-empty levels of a category path, normalized and joined by "|". " > " also separates levels."""
    levels = map(normalize_label, re.split(r"\|| > ", text))
    return CATEGORY_SEPARATOR.join(level for level in levels if level)


def list_category_names(path: str) -> list[str]:
    """Return the distinct names under which a filter finds a normalized path: each level, then each prefix.

    "Home|Lamps|Desk" gives "Home", "Lamps", "Desk", "Home|Lamps" and "Home|Lamps|Desk".
    """
    levels = path.split(CATEGORY_SEPARATOR)
    prefixes = accumulate(levels, lambda prefix, level: prefix + CATEGORY_SEPARATOR + level)
    return list(dict.fromkeys([*levels, *prefixes]))


def make_label_key(name: str) -> str:
    """Return the key by which a category name or a brand is compared, in the catalogue and in a filter alike.

    The key is trimmed and case-folded, with "|" between levels: " Home > Lamps" gives "home|lamps". It leaves out
    Unicode normalization, for which the SavedModel has no stock op.
    """
    return re.sub(CATEGORY_SEPARATOR_PATTERN, CATEGORY_SEPARATOR, name).strip().casefold()


def make_category_keys(path: str) -> set[str]:
    """Return the keys of all the filter values that match a normalized category path."""
    return {make_label_key(name) for name in list_category_names(path)}
