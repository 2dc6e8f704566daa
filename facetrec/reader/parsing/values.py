"""Parsing single values from strings, and applying such parsers to whole columns."""

import html
import math
import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.reader.files.batch import LIST_SEPARATOR, to_numpy_mask
from facetrec.reader.formats.column_mapping import normalize_name
from facetrec.schema.columns import CATEGORY_SEPARATOR
from facetrec.schema.normalization import normalize_category_path

_PLAIN_NUMBER_PATTERN = r"^-?\d+([.,]\d+)?([eE]\+?\d\d?)?$"
_NUMBER = re.compile(r"\s*(?P<number>[+-]?\d{1,20}([.,]\d*)?(e[+-]?\d\d?)?)( stars?)?\s*")
_SCIENTIFIC_AMOUNT = re.compile(r"[+-]?\d([.,]\d+)?[Ee][+-]?[0-2]?\d")
# Digits with separators, after a short prefix such as a currency and before any suffix.
_AMOUNT = re.compile(r"[^\d<>]{0,8}?(?P<digits>\d(?:[\d.,' ]{0,24}\d)?|[.,]\d+)(?:[^\d].{0,40})?")
# 1,299.50 and 12,99,000; 1.299,50; and 1.299.000. A single point, as in 1.299, is a decimal point.
_GROUPED_DIGITS = re.compile(
    r"[1-9]\d{0,2}(?:(?:,\d\d\d?)*,\d{3}(?P<point_fraction>\.\d+)?|(?:\.\d{3})+(?P<comma_fraction>,\d+)|(?:\.\d{3}){2,})"
)
_NEGATIVE_AMOUNT = re.compile(r"^\D*[-−]|^\D*\([^()]*\)$|\d-$")  # -2, and the accounting forms (2) and 2-
_LIST_LITERAL = re.compile(r"""\[(?:["'](?P<elements>.*)["'])?\]""")
_HTML_TAG_PATTERN = r"(?i)<(script|style)\b[^<]*|<[a-z/!][^<>]*>|^<[a-z]+ [^>]*$"

_AVAILABLE_WORDS = ("", "true", "t", "yes", "y", "instock", "available", "active", "preorder", "backorder")
_UNAVAILABLE_WORDS = (
    "false", "f", "no", "n", "outofstock", "soldout", "unavailable", "inactive", "discontinued", "draft", "archived",
)  # fmt: skip
_AVAILABILITY_BY_WORD = dict.fromkeys(_AVAILABLE_WORDS, True) | dict.fromkeys(_UNAVAILABLE_WORDS, False)


def map_distinct(strings: pa.Array, function: Callable[[str], Any], result_type: pa.DataType) -> pa.Array:
    """Apply `function` to an array or a chunked array, calling it once for each distinct string of each chunk."""
    if isinstance(strings, pa.ChunkedArray):  # the distinct strings of all chunks may not fit in one array
        return pa.chunked_array([map_distinct(chunk, function, result_type) for chunk in strings.chunks], result_type)
    distinct_strings = strings.unique()
    results = pa.array(list(map(function, distinct_strings.to_pylist())), result_type)
    return results.take(pc.index_in(strings, distinct_strings))


def count_values(strings: pa.Array) -> dict[str, int]:
    """Return how often each string occurs, in order of first occurrence."""
    return {entry["values"]: entry["counts"] for entry in strings.value_counts().to_pylist()}


def match_predicate(strings: pa.Array, predicate: Callable[[str], bool]) -> np.ndarray:
    """Return a mask of the strings for which `predicate` is true."""
    return to_numpy_mask(map_distinct(strings, predicate, pa.bool_()))


def match_regex(strings: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the strings that contain a match of the RE2 `pattern`."""
    return to_numpy_mask(pc.match_substring_regex(strings, pattern))


def may_contain(strings: pa.Array, substring: str) -> bool:
    """Return False only if no string contains `substring`. One search of the buffer is much faster than a match."""
    data = strings.buffers()[2]
    return data is not None and substring.encode() in data.to_pybytes()


def parse_plain_numbers(strings: pa.Array) -> np.ndarray:
    """Parse ASCII numbers to float64, with NaN for anything else. For mostly distinct values, such as timestamps."""
    is_number = pc.match_substring_regex(strings, _PLAIN_NUMBER_PATTERN)
    return pc.if_else(is_number, pc.replace_substring(strings, ",", "."), "nan").cast(pa.float64()).to_numpy()


def parse_number(text: str) -> float:
    """Parse a number with a decimal point or comma, such as "4,5" or "4 stars". Returns NaN for anything else."""
    match = _NUMBER.fullmatch(unicodedata.normalize("NFKC", text).lower())
    return float(match["number"].replace(",", ".")) if match else math.nan


def parse_amount(text: str) -> float:
    """Parse a price or a quantity, such as "$1,299.00" or "1.299,00 €". A range gives its start, and no number 0."""
    text = unicodedata.normalize("NFKC", text).strip()
    if _SCIENTIFIC_AMOUNT.fullmatch(text):
        return float(text.replace(",", "."))
    match = _AMOUNT.fullmatch(text)
    if not match:
        return 0.0
    magnitude = parse_number("0" + _remove_digit_grouping(match["digits"]))
    if math.isnan(magnitude):
        return 0.0
    return -magnitude if _NEGATIVE_AMOUNT.search(text) else magnitude


def parse_boost(text: str) -> float:
    """Parse a boost factor. Returns 0, which means no boost, unless it is a positive number that fits a float32."""
    factor = parse_number(re.sub(r"^\s*(?=[.,])", "0", text))
    return factor if 0 < factor <= float(np.finfo(np.float32).max) else 0.0


def parse_availability(text: str) -> bool | None:
    """Parse a stock count or a word such as "sold out". An empty string is available, and an unknown word None."""
    stock_count = parse_number(text)
    return _AVAILABILITY_BY_WORD.get(normalize_name(text)) if math.isnan(stock_count) else stock_count > 0


@lru_cache(maxsize=1 << 14)
def parse_category(text: str) -> str:
    """Parse a category path. Its levels may also be the elements of a list, which a CSV file holds as ['a', 'b']."""
    list_match = _LIST_LITERAL.fullmatch(text)
    if list_match:
        text = re.sub(r"""["'], ?["']""", CATEGORY_SEPARATOR, list_match["elements"] or "")
    return normalize_category_path(text.replace(LIST_SEPARATOR, CATEGORY_SEPARATOR))


def clean_text(text: str) -> str:
    """Return a description or a review in Unicode NFC and trimmed, with its line breaks."""
    return unicodedata.normalize("NFC", text).replace(LIST_SEPARATOR, " ").replace("\xa0", " ").strip()


def strip_html(strings: pa.Array) -> pa.Array:
    """Replace HTML tags with spaces, and decode entities."""
    return map_distinct(pc.replace_substring_regex(strings, _HTML_TAG_PATTERN, " "), html.unescape, pa.string())


def _remove_digit_grouping(digits: str) -> str:
    """Remove thousands separators, and keep the decimal point or comma."""
    digits = re.sub("[' ]", "", digits)
    match = _GROUPED_DIGITS.fullmatch(digits)
    if not match:
        return digits
    fraction = match["point_fraction"] or match["comma_fraction"] or ""
    return re.sub("[.,]", "", digits.removesuffix(fraction)) + fraction
