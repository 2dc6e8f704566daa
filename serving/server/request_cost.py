"""Estimating a request's memory cost and running it in chunks, so that the graph's memory doesn't grow with its size.

The unit of cost is one candidate for the ranker, which takes a few kilobytes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from facetrec.errors import InputError
from facetrec.schema.arrays import Arrays
from facetrec.schema.padding import HISTORY_COLUMNS
from facetrec.schema.signatures import INPUT_SPECS, MAX_K, OPTION_INPUTS
from facetrec.serving.server.limits import (
    MAX_HISTORY_LENGTH,
    MAX_ID_BYTES,
    MAX_LIST_LENGTH,
    MAX_TEXT_BYTES,
    TEXT_INPUTS,
)

MAX_CHUNK_COST = 1 << 15
_BASE_INSTANCE_COST = 400  # the scores of all items, and the candidates that every instance starts with
_FILTER_VALUE_COST = 1 / 8
_STRING_BYTE_COST = 1 / 16
_EXAMPLES_INPUT = "examples"
# A tf.Example's feature is truncated to this length, at which it already exceeds either limit.
_MAX_FEATURE_LENGTH = max(MAX_HISTORY_LENGTH, MAX_LIST_LENGTH) + 1


def estimate_instance_costs(inputs: Arrays) -> list[float]:
    """Return the cost of each instance. Raises `InputError` if a string or a list exceeds its limit."""
    input_costs = sum(_estimate_input_costs(name, values) for name, values in inputs.items())
    return np.asarray(_BASE_INSTANCE_COST + input_costs).tolist()


def split_into_chunks(instance_costs: list[float]) -> Iterator[slice]:
    """Yield consecutive ranges of instances that each cost at most `MAX_CHUNK_COST`, or hold a single instance.

    The graph pads every instance of a chunk to the largest, so a chunk costs its size times its highest cost.
    """
    start = 0
    max_cost = 0.0
    for index, cost in enumerate(instance_costs):
        max_cost = max(max_cost, cost)
        if index > start and max_cost * (index + 1 - start) > MAX_CHUNK_COST:
            yield slice(start, index)
            start = index
            max_cost = cost
    yield slice(start, len(instance_costs))


def concat_batches(batches: Sequence[Arrays]) -> Arrays:
    """Concatenate batches of inputs, or of outputs, along the batch dimension. Lists are padded on the right."""
    if len(batches) == 1:
        return batches[0]
    return {name: _concat_with_padding([batch[name] for batch in batches]) for name in batches[0]}


def slice_batch(batch: Arrays, instance_range: slice) -> Arrays:
    return {name: values[instance_range] for name, values in batch.items()}


def _estimate_input_costs(name: str, values: np.ndarray) -> np.ndarray:
    """Return the cost [batch_size] that the input `name` adds to each instance."""
    if name == "k":
        return values.clip(0, MAX_K)
    if name.startswith("max_per_"):  # with such a cap, the result is selected from MAX_K candidates
        return (values > 0) * MAX_K

    rows = values.reshape(len(values), -1)
    length = rows.shape[1]
    if name in HISTORY_COLUMNS and length > MAX_HISTORY_LENGTH:
        raise InputError(f"A history can have at most {MAX_HISTORY_LENGTH} events; received a longer `{name}`")
    costs = np.full(len(rows), length * (_FILTER_VALUE_COST if name in OPTION_INPUTS else 1))
    if values.dtype != object or not values.size:
        return costs

    byte_lengths = np.fromiter(map(len, rows.flat), int, rows.size).reshape(rows.shape)
    if name == _EXAMPLES_INPUT:
        costs = costs + list(map(_estimate_example_cost, values))
    else:
        _validate_string_input(name, byte_lengths)
    return costs + byte_lengths.sum(axis=1) * _STRING_BYTE_COST


def _validate_string_input(name: str, byte_lengths: np.ndarray) -> None:
    """Check the limits on a string input, given the `byte_lengths` [batch_size, length] of its values."""
    max_bytes = MAX_TEXT_BYTES if name in TEXT_INPUTS else MAX_ID_BYTES
    if byte_lengths.max() > max_bytes:
        raise InputError(f"A value of {name} can have at most {max_bytes} bytes; received {byte_lengths.max()}")
    if name in OPTION_INPUTS or byte_lengths.shape[1] <= MAX_LIST_LENGTH:
        return
    if np.count_nonzero(byte_lengths, axis=1).max() > MAX_LIST_LENGTH:  # padding doesn't count
        raise InputError(f"An instance can have at most {MAX_LIST_LENGTH} values in {name}")


def _estimate_example_cost(serialized_example: bytes) -> float:
    """Return the cost of a tf.Example. Its features have the costs and limits of the inputs with the same names."""
    try:
        features = tf.train.Example.FromString(serialized_example).features.feature
    except DecodeError:  # the graph rejects it
        return len(serialized_example)
    cost = 0.0
    for name in (INPUT_SPECS.keys() - {_EXAMPLES_INPUT}) & set(features):
        if INPUT_SPECS[name].dtype == "string":
            values = np.array([features[name].bytes_list.value[:_MAX_FEATURE_LENGTH]], object)
        elif INPUT_SPECS[name].is_list:
            values = np.array([features[name].int64_list.value[:_MAX_FEATURE_LENGTH]], int)
        else:
            continue
        cost += _estimate_input_costs(name, values)[0]
    return cost


def _concat_with_padding(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate `arrays` along axis 0, padding every other axis to its maximum size with b"" or 0."""
    dtype = arrays[0].dtype
    max_shape = np.max([array.shape for array in arrays], axis=0)
    result = np.full((sum(map(len, arrays)), *max_shape[1:]), b"" if dtype.kind == "O" else 0, dtype)
    start = 0
    for array in arrays:
        region = (slice(start, start + len(array)), *map(slice, array.shape[1:]))
        result[region] = array
        start += len(array)
    return result
