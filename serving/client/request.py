"""Calling a signature for one instance, or in batches for every user or row of an Arrow table."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from datetime import UTC, datetime
from numbers import Real
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.errors import InputError
from facetrec.schema import columns as c
from facetrec.schema.arrays import Arrays
from facetrec.schema.padding import build_input_array, get_default_value, iterate_history_batches, repeat_instance
from facetrec.schema.signatures import EXCLUDE_MODES, INPUT_SPECS, MAX_K, OPTION_INPUTS, SIGNATURES
from facetrec.serving.client.errors import SignatureNotFoundError
from facetrec.serving.client.ids import convert_to_ids
from facetrec.serving.client.legacy_signatures import convert_to_legacy_request

# Takes a signature's name and inputs, and returns its outputs.
SignatureCaller = Callable[[str, Arrays], Arrays]
# The row indices [batch_size] that a batch covers, and its inputs or outputs.
IndexedBatch = tuple[np.ndarray, Arrays]

SOURCE_ITEM = "source"
RANK = "rank"
SCORE = "score"
PREDICTION = "prediction"
USER_RECOMMENDATIONS_SCHEMA = pa.schema(
    {c.USER: pa.string(), c.ITEM: pa.string(), RANK: pa.int32(), SCORE: pa.float32()}
)
ITEM_RECOMMENDATIONS_SCHEMA = USER_RECOMMENDATIONS_SCHEMA.set(0, pa.field(SOURCE_ITEM, pa.string()))
RATINGS_SCHEMA = pa.schema({c.USER: pa.string(), c.ITEM: pa.string(), PREDICTION: pa.float32()})

MAX_BATCH_SIZE = 32
# Several batches run concurrently, because many of a model's ops use only one core.
_CONCURRENCY = 3
_MAX_PENDING_BATCHES = 2 * _CONCURRENCY
# Every instance carries its own copy of the shared inputs, so a long filter reduces the batch size.
_MAX_SHARED_VALUES_PER_BATCH = 1 << 17

_EXCLUSIVE_MAX_BY_DTYPE = {"int32": 2**31, "int64": 2**63, "float32": 1e38}
# For any other option, the signatures read an empty list or 0 as "no limit", whereas the caller means "no item".
_OPTIONS_THAT_MAY_BE_EMPTY = ("now", "exclude", "blocked", "min_price")


class SignatureRequest:
    """A signature of a model, with the values of the inputs that all instances share.

    Attributes:
        shared_inputs: The shared inputs, each as a batch of one instance.
        instance_input_names: The signature's other inputs, which each instance supplies.
        reads_history: Whether an instance is an event history.
        batch_size: The maximum number of instances in one call.
    """

    def __init__(self, model_name: str, signature: str, **shared_values: Any) -> None:
        if signature not in SIGNATURES[model_name]:
            raise InputError(f"The {model_name} model has no `{signature}` signature.")
        if not 1 <= shared_values.get("k", 1) <= MAX_K:
            raise InputError(f"k must be 1 to {MAX_K}; received {shared_values['k']}.")
        self.model_name = model_name
        self.signature = signature
        self.shared_inputs = {
            name: build_input_array(name, [_normalize_input(name, value)]) for name, value in shared_values.items()
        }
        self.instance_input_names = [name for name in SIGNATURES[model_name][signature] if name not in shared_values]
        self.reads_history = "timestamps" in self.instance_input_names
        shared_value_count = sum(values.size for values in self.shared_inputs.values())
        self.batch_size = max(1, min(MAX_BATCH_SIZE, _MAX_SHARED_VALUES_PER_BATCH // (1 + shared_value_count)))

    @classmethod
    def create_top_k(cls, model_name: str, k: int, signature: str = "recommend_at", **options: Any) -> Self:
        """Create a request for the top `k` items.

        `options` are any of the signature's `OPTION_INPUTS`. An option that is omitted or None has its default.
        """
        supported_names = [name for name in OPTION_INPUTS if name in SIGNATURES[model_name][signature]]
        option_values = {name: get_default_value(name) for name in supported_names}
        for name, value in options.items():
            if value is None:
                continue
            if name not in supported_names:
                raise InputError(f"The option `{name}` is not one of {', '.join(supported_names)}.")
            option_values[name] = _parse_option(name, value)
        return cls(model_name, signature, k=k, **option_values)

    @classmethod
    def create_ranking(cls, model_name: str, candidates: Any, now: Any = None) -> Self:
        """Create a request that ranks `candidates` at the time `now`, or right after the history if that is None."""
        return cls(model_name, "rank_at", candidates=candidates, now=0 if now is None else _parse_option("now", now))

    def with_now(self, now: int) -> Self:
        """Return a copy of this request whose `now` input is `now`, in epoch seconds."""
        request = copy(self)
        request.shared_inputs = self.shared_inputs | {"now": build_input_array("now", [now])}
        return request

    def predict(self, call_signature: SignatureCaller, instance_inputs: Arrays) -> Arrays:
        """Return the outputs for one batch. Empty `instance_inputs` stand for a single instance."""
        batch_size = len(next(iter(instance_inputs.values()))) if instance_inputs else 1
        shared_inputs = {name: repeat_instance(values, batch_size) for name, values in self.shared_inputs.items()}
        inputs = instance_inputs | shared_inputs
        try:
            return call_signature(self.signature, inputs)
        except SignatureNotFoundError:
            pass
        return call_signature(*convert_to_legacy_request(self.model_name, self.signature, inputs))

    def predict_batches(
        self, call_signature: SignatureCaller, batches: Iterable[IndexedBatch]
    ) -> Iterator[IndexedBatch]:
        """Yield the row indices and the outputs of each batch, in order. Several batches run concurrently."""
        pending: deque[tuple[np.ndarray, Future[Arrays]]] = deque()
        with ThreadPoolExecutor(_CONCURRENCY) as executor:
            for indices, instance_inputs in batches:
                pending.append((indices, executor.submit(self.predict, call_signature, instance_inputs)))
                if len(pending) > _MAX_PENDING_BATCHES:
                    oldest_indices, oldest_future = pending.popleft()
                    yield oldest_indices, oldest_future.result()
            for indices, future in pending:
                yield indices, future.result()

    def predict_recommendations(
        self, call_signature: SignatureCaller, rows: pa.Table, query_ids: pa.Array | None = None
    ) -> pa.Table:
        """Return the ranked items for each query, as a table of `USER_RECOMMENDATIONS_SCHEMA` sorted by id and rank.

        Args:
            rows: For a request that reads histories, events sorted by user and time. Otherwise only the id column
                is used.
            query_ids: Distinct user ids, or item ids for an item-to-item signature. Either kind goes into the `user`
                column. The default is the ids in `rows`.
        """
        query_input_name = self.instance_input_names[0]
        id_column = c.ITEM if query_input_name in (c.ITEM, "given") else c.USER
        row_ids, row_counts = pc.value_counts(rows[id_column]).flatten()
        if query_ids is None:
            query_ids = row_ids
        if self.reads_history:
            starts, ends = _locate_histories(query_ids, row_ids, row_counts.to_numpy())
            batches = iterate_history_batches(rows, starts, ends, self.batch_size)
        else:
            batches = self._iterate_row_batches(pa.table({query_input_name: query_ids}))

        tables = [USER_RECOMMENDATIONS_SCHEMA.empty_table()]
        for indices, outputs in self.predict_batches(call_signature, batches):
            tables.append(_build_recommendation_table(query_ids, indices, outputs))
        return pa.concat_tables(tables).sort_by([(c.USER, "ascending"), (RANK, "ascending")])

    def predict_ratings(self, call_signature: SignatureCaller, rows: pa.Table) -> np.ndarray:
        """Return the float32 predictions [row_count] for `rows`, which have a column for each instance input."""
        batches = self.predict_batches(call_signature, self._iterate_row_batches(rows))
        predictions = [outputs[PREDICTION] for _, outputs in batches]
        return np.concatenate([np.zeros(0), *predictions], dtype=np.float32)

    def _iterate_row_batches(self, rows: pa.Table) -> Iterator[IndexedBatch]:
        """Yield batches with one instance per row. A list input gets a list of one value."""
        inputs = {}
        for name in self.instance_input_names:
            values = rows[name].to_numpy()
            inputs[name] = values[:, None] if INPUT_SPECS[name].is_list else values
        for start in range(0, len(rows), self.batch_size):
            indices = np.arange(start, min(start + self.batch_size, len(rows)))
            yield indices, {name: values[indices] for name, values in inputs.items()}


def _parse_option(name: str, value: Any) -> Any:
    """Validate the value of the option `name`, and return it normalised."""
    spec = INPUT_SPECS[name]
    if name == "exclude" and value not in EXCLUDE_MODES:
        raise InputError(f"`exclude` must be auto, none, bought or seen; received {value!r}.")
    if name == "now" and isinstance(value, datetime):
        value = value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    if spec.dtype != "string":
        upper_bound = _EXCLUSIVE_MAX_BY_DTYPE[spec.dtype]
        if not (isinstance(value, Real) and 0 <= float(value) < upper_bound):
            raise InputError(f"`{name}` must be a number, at least 0 and below {upper_bound}; received {value!r}.")
    value = _normalize_input(name, value)
    if name not in _OPTIONS_THAT_MAY_BE_EMPTY and not any(np.ravel(value).tolist()):
        raise InputError(f"`{name}` is {'empty' if spec.is_list else 0}, so no item could be recommended.")
    return value


def _normalize_input(name: str, value: Any) -> Any:
    """Return a list input as a list of string ids, and any other input unchanged."""
    if not INPUT_SPECS[name].is_list:
        return value
    return convert_to_ids(name, value)


def _locate_histories(users: pa.Array, row_users: pa.Array, row_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end row [len(users)] of each user's events. A user without events gets an empty range.

    The events are `row_counts[i]` consecutive rows for each `row_users[i]`, in that order.
    """
    offsets = np.cumsum(np.r_[0, row_counts, 0])  # the trailing 0 adds the empty range
    range_indices = pc.index_in(users, row_users).fill_null(len(row_users)).to_numpy()
    return offsets[range_indices], offsets[range_indices + 1]


def _build_recommendation_table(query_ids: pa.Array, indices: np.ndarray, outputs: Arrays) -> pa.Table:
    """Flatten the `items` and `scores` [batch_size, k] of `query_ids[indices]` into rows, without the padding."""
    batch_size, k = outputs["items"].shape
    items = pa.array(outputs["items"].ravel(), pa.string())
    ranks = np.tile(np.arange(1, k + 1), batch_size)
    columns = [query_ids.take(indices.repeat(k)), items, ranks, outputs["scores"].ravel()]
    return pa.table(columns, schema=USER_RECOMMENDATIONS_SCHEMA).filter(pc.not_equal(items, ""))
