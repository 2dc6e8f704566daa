"""Exploding a list column, such as an order's lines, into one row for each element. The `each` option names it."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.reader.files import limits
from facetrec.reader.files.batch import RawBatch, to_string_array
from facetrec.reader.formats.column_mapping import EMPTY_LIST_COLUMN, MissingColumnError, format_names
from facetrec.reader.formats.jsonl import Record, flatten_record, parse_list


class _ListLevel(NamedTuple):
    """The elements of the lists at one depth of nesting."""

    records: list[Record]
    record_indices: np.ndarray  # [exploded_row_count]: the element that each exploded row belongs to


class _ExplodedRows:
    """The rows that result from exploding a list column, and then any lists inside its elements."""

    def __init__(self, parent_count: int) -> None:
        self.parent_indices = np.arange(parent_count)  # [exploded_row_count]: each row's index in the original batch
        self.is_unreadable = np.zeros(parent_count, bool)
        self.levels: list[_ListLevel] = []
        self.key_depths: dict[str, int] = {}  # for each key of the elements, the index of its level

    def explode_level(self, list_name: str, values: list[Any]) -> list[str]:
        """Explode `values`, the list of each current row, and return the keys of their elements."""
        lists = [_parse_elements(value) for value in values]
        padded_lists = [elements or [None] for elements in lists]
        row_indices = np.repeat(np.arange(len(lists)), [len(elements) for elements in padded_lists])
        records = [_make_record(element, list_name) for elements in padded_lists for element in elements]
        keys = list(dict.fromkeys(chain.from_iterable(records)))

        self.parent_indices = self.parent_indices[row_indices]
        self.is_unreadable = (self.is_unreadable | np.array([elements is None for elements in lists], bool))[
            row_indices
        ]
        self.levels = [level._replace(record_indices=level.record_indices[row_indices]) for level in self.levels]
        self.levels.append(_ListLevel(records, np.arange(len(records))))
        self.key_depths.pop(list_name, None)
        self.key_depths |= dict.fromkeys(keys, len(self.levels) - 1)
        return keys

    def get_values(self, name: str) -> list[Any]:
        """Return the value of a key for each element of its level, or [] if `name` is not an element's key."""
        if name not in self.key_depths:
            return []
        return [record.get(name) for record in self.levels[self.key_depths[name]].records]


def find_list_column(names: Iterable[str], each: str) -> str | None:
    """Return the longest of `names` that is the dotted path `each` or one of its ancestors."""
    return max((name for name in names if f"{each}.".startswith(f"{name}.")), key=len, default=None)


def explode_batch(batch: RawBatch, each: str) -> RawBatch:
    """Return a batch with a row for each element of the list `each`, whose keys become the columns `each.key`.

    A row whose list is empty or unreadable stays as one row.
    """
    list_name = find_list_column(batch.column_names, each)
    if not list_name:
        raise MissingColumnError(
            f"it has no column {each!r} for `each`, only {format_names(batch.column_names)}", config_keys=["each"]
        )
    parent_names = [name for name in batch.column_names if name != list_name]
    values = batch.get_values(list_name)
    rows = _ExplodedRows(len(values))
    while list_name:
        innermost_keys = rows.explode_level(list_name, values)
        list_name = find_list_column(set(innermost_keys) - {list_name}, each)
        values = rows.get_values(list_name) if list_name else []

    @cache
    def get_strings(name: str) -> pa.Array:
        if name in rows.key_depths:
            strings = to_string_array(rows.get_values(name))
            indices = rows.levels[rows.key_depths[name]].record_indices
        elif name in parent_names:
            strings = batch.get_strings(name)
            indices = rows.parent_indices
        else:
            return pa.repeat("", len(rows.parent_indices))
        limits.check_expansion(int(pc.binary_length(strings).to_numpy()[indices].sum()), strings.nbytes)
        return strings.take(indices)

    def get_row_texts(indices: np.ndarray) -> pa.Array:
        # Truncating first bounds the memory that the copies of a long row take.
        parent_indices, inverse = np.unique(rows.parent_indices[indices], return_inverse=True)
        return pc.utf8_slice_codeunits(batch.get_row_texts(parent_indices), 0, limits.MAX_REJECT_CHARS).take(inverse)

    names = [*parent_names, *rows.key_depths]
    if not innermost_keys:
        names.append(EMPTY_LIST_COLUMN)
    parent_error_masks = {reason: mask[rows.parent_indices] for reason, mask in batch.error_masks.items()}
    return RawBatch(
        column_names=list(dict.fromkeys(names)),
        get_strings=get_strings,
        get_values=rows.get_values,
        line_numbers=batch.line_numbers[rows.parent_indices],
        error_masks=parent_error_masks | {"unreadable list": rows.is_unreadable},
        get_row_texts=get_row_texts,
        position=batch.position,
    )


def _parse_elements(value: Any) -> list[Any] | None:
    """Return the elements of a list, which a string may hold as JSON or with separators. None if it is unreadable."""
    if isinstance(value, str):
        return parse_list(value) if value.lstrip().startswith("[") else re.split(r"\s*[|;,]\s*", value)
    return value if isinstance(value, list) else [value]


def _make_record(element: Any, list_name: str) -> Record:
    if isinstance(element, dict):
        return dict(flatten_record(element, f"{list_name}."))
    return {} if element in (None, "") else {list_name: element}
