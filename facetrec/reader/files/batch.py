"""The batch of unparsed rows that the decoder of each file format returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.schema.normalization import normalize_id

LIST_SEPARATOR = "\x1f"  # joins the elements of a list, or the values of several columns, into one string
NO_BLOCK_INDEX = -1  # in a file that can only be read from its start

ReasonMasks = dict[str, np.ndarray]  # for each reject reason, a boolean mask [row_count] of the rows that it applies to


class ReadPosition(NamedTuple):
    """A decoder's position after a batch."""

    block_index: int = NO_BLOCK_INDEX  # of the block that the batch came from
    next_line: int = 0
    pending_text: str = ""  # the lines of an incomplete row, which the next block continues


class RawBatch(NamedTuple):
    """Consecutive non-empty rows of a file. Columns are decoded on request, so unused ones cost little."""

    column_names: Sequence[str]  # of all the file's columns
    get_strings: Callable[[str], pa.Array]  # a column as strings [row_count], without nulls
    get_values: Callable[[str], list[Any]]  # a column as Python values, which may be lists and dicts
    line_numbers: np.ndarray  # [row_count]: the 1-based line on which each row starts
    error_masks: ReasonMasks  # the malformed rows
    get_row_texts: Callable[[np.ndarray], pa.Array]  # the text of the rows at the given indices, for the rejects
    position: ReadPosition = ReadPosition()


def to_string_array(values: list[Any]) -> pa.Array:
    """Convert Python values to a string array without nulls, by the rules of `format_value`."""
    try:
        return pa.array(values, pa.string()).fill_null("")
    except (pa.ArrowException, UnicodeError):
        # "replace" handles an unpaired surrogate, which is valid in JSON but not in UTF-8.
        return pa.array([format_value(value).encode(errors="replace") for value in values], pa.string())


def format_value(value: Any) -> str:
    """Return a value as a string. None gives "", 7.0 gives "7", and a list or dict gives its values joined."""
    if value is None:
        return ""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return normalize_id(value)
    if value and isinstance(value[0], list):  # several category paths, of which the first is used
        return format_value(value[0])
    return LIST_SEPARATOR.join(map(format_value, value))


def is_blank(strings: pa.Array) -> np.ndarray:
    """Return a mask of the strings that are empty or only whitespace."""
    return (pc.binary_length(strings).to_numpy() == 0) | to_numpy_mask(pc.utf8_is_space(strings))


def to_numpy_mask(flags: pa.Array) -> np.ndarray:
    """Convert a boolean Arrow array without nulls to NumPy. This needs a copy, since Arrow packs booleans as bits."""
    return flags.to_numpy(zero_copy_only=False)
