"""Converts lists of different lengths to the dense arrays of the signatures, padded on the right with "" or 0."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from facetrec.schema import columns as c
from facetrec.schema.signatures import INPUT_SPECS

# The column of the events that each history input is read from.
HISTORY_COLUMNS = {"items": c.ITEM, "behaviors": c.BEHAVIOR, "timestamps": c.TIMESTAMP}


def build_input_array(name: str, values: Sequence[Any]) -> np.ndarray:
    """Return the input `name` of a batch from each instance's value: [batch_size], or [batch_size, n] for lists."""
    spec = INPUT_SPECS[name]
    dtype = object if spec.dtype == "string" else spec.dtype
    if not spec.is_list:
        return np.array(values, dtype)
    row_splits = np.cumsum([0, *map(len, values)])
    flat_values = np.array(list(chain.from_iterable(values)), dtype)
    return pad_slices(flat_values, row_splits[:-1], row_splits[1:])


def get_default_value(name: str) -> Any:
    """Return the value with which an instance leaves the input `name` at its default."""
    spec = INPUT_SPECS[name]
    if spec.is_list:
        return []
    return "" if spec.dtype == "string" else 0


def repeat_instance(instance: np.ndarray, batch_size: int) -> np.ndarray:
    """Return `batch_size` copies of `instance`, which is a batch of one."""
    # `np.repeat` is not thread-safe here: in NumPy 1.26 it changes the strings' reference counts without the GIL.
    return np.broadcast_to(instance, (batch_size, *instance.shape[1:])).copy()


def pad_slices(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return a padded row for each slice `values[start:end]`. The result has at least one column."""
    indices = starts[:, None] + np.arange(np.max(ends - starts, initial=1))
    is_value = indices < ends[:, None]
    padded_values = np.full(indices.shape, "" if values.dtype == object else 0, values.dtype)
    padded_values[is_value] = values[indices[is_value]]
    return padded_values


def iterate_history_batches(
    events: pa.Table | Mapping[str, np.ndarray],
    starts: np.ndarray,
    ends: np.ndarray,
    max_batch_size: int = 64,
    max_padded_size: int = 1 << 14,
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Group the histories `events[start:end]` by length, and yield each batch's indices into `starts` and its inputs.

    A batch's size times its longest history is at most `max_padded_size`, unless it is a single longer history.
    """
    columns = {name: np.asarray(events[column]) for name, column in HISTORY_COLUMNS.items()}
    lengths = ends - starts
    pending_indices = np.argsort(lengths, kind="stable")
    while len(pending_indices):
        next_lengths = lengths[pending_indices[:max_batch_size]]
        padded_sizes = next_lengths * np.arange(1, len(next_lengths) + 1)
        batch_size = max(1, np.count_nonzero(padded_sizes <= max_padded_size))
        indices = pending_indices[:batch_size]
        pending_indices = pending_indices[batch_size:]
        yield indices, {name: pad_slices(values, starts[indices], ends[indices]) for name, values in columns.items()}


def decode_strings(values: np.ndarray) -> np.ndarray:
    """Return a signature's output with its `bytes` decoded to `str`. A numeric output is returned unchanged."""
    if values.dtype != object:
        return values
    return np.frompyfunc(bytes.decode, 1, 1)(values)
