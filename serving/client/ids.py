"""The type of a result, and the conversion of a caller's values to ids."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from facetrec.errors import InputError
from facetrec.schema.normalization import normalize_id
from facetrec.serving.client.reasons import Reason


class _ItemScorePair(NamedTuple):
    item: str
    score: float


class ScoredItem(_ItemScorePair):
    """An `(item, score)` pair with an additional `reason` attribute, which is empty in the results of `rank`."""

    reason = Reason("")


def is_dataframe(value: object) -> bool:
    """Return whether `value` is a DataFrame, without importing pandas."""
    return hasattr(value, "columns")


def convert_to_id(name: str, value: Any) -> str:
    """Return the id that a string, a number or a `ScoredItem` stands for. `name` is the parameter, for errors."""
    if isinstance(value, ScoredItem):
        return value.item
    if not isinstance(value, str) and isinstance(value, Iterable):
        raise InputError(f"Pass ids or results in `{name}`; received a value of type {type(value).__name__} as an id.")
    return normalize_id(value)


def convert_to_ids(name: str, values: Any) -> list[str]:
    """Return the id of each of `values`, as `convert_to_id` does."""
    if isinstance(values, ScoredItem):  # as a tuple, it would give its score as a second id
        return [values.item]
    if isinstance(values, (str, bytes)):
        raise InputError(f"`{name}` must be a list; received the string {values!r}.")
    if is_dataframe(values):  # iterating it would give its column names
        raise InputError(f'Pass ids in `{name}`, such as `dataframe["item"]`; received a DataFrame.')
    if not isinstance(values, Iterable):
        raise InputError(f"`{name}` must be a list; received {values!r}.")
    return [convert_to_id(name, value) for value in values]
