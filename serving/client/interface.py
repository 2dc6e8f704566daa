"""The methods that `Client` and `Recommender` share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, overload

import numpy as np

from facetrec.errors import InputError
from facetrec.schema import columns as c
from facetrec.schema.arrays import Arrays
from facetrec.schema.normalization import normalize_id
from facetrec.schema.padding import HISTORY_COLUMNS, build_input_array
from facetrec.schema.signatures import DEFAULT_K, SIGNATURES
from facetrec.serving.client.ids import ScoredItem, convert_to_id, convert_to_ids, is_dataframe
from facetrec.serving.client.reasons import extract_reasons
from facetrec.serving.client.request import PREDICTION, SOURCE_ITEM, SignatureRequest

if TYPE_CHECKING:
    from pandas import DataFrame

    from facetrec.config.sources import ExclusionMode, Source

# A user's events, each as (item, behaviour, epoch seconds).
History = Sequence[tuple[str, str, int]]
# An item's id, or a result of an earlier call.
Item = str | ScoredItem
# Epoch seconds, or a datetime. A naive datetime is in UTC.
QueryTime = int | float | datetime
_SCALAR_TYPES = (str, int, float, np.number)


class FilterOptions(TypedDict, total=False):
    """The filters of every top-k method. `RecommenderBase.recommend` describes them."""

    blocked: Sequence[Item] | None
    allowed: Sequence[Item] | None
    categories: Sequence[str] | None
    brands: Sequence[str] | None
    min_price: float | None
    max_price: float | None
    max_per_category: int | None
    max_per_brand: int | None


class RecommendOptions(FilterOptions, total=False):
    """The filters, and the options that only apply to a user's recommendations."""

    now: QueryTime | None
    exclude: ExclusionMode | None


class RecommenderBase(ABC):
    """The recommendation and rating methods, built on the abstract method `call`.

    The argument `who` is an event history for MAINT, and a user id for MAMF. Most methods also take a DataFrame as
    their first argument, and then return a DataFrame with the results for all of its users or rows.
    """

    def __init__(self, model: str, events_source: Source | None = None) -> None:
        """`events_source` is the config's `events` section, which says how to read a DataFrame of raw events."""
        if model not in SIGNATURES:
            raise InputError(f"`model` must be {' or '.join(SIGNATURES)}; received {model!r}.")
        self.model = model
        self._events_source = events_source

    @abstractmethod
    def call(self, signature: str, inputs: Arrays) -> Arrays:
        """Call any signature on padded arrays, and return its outputs. Strings are returned as `str`."""

    @abstractmethod
    def close(self) -> None:
        """Release the model or the connections. A `with` block calls this on exit."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def recommend(self, who: History | str, k: int = ..., **options: Unpack[RecommendOptions]) -> list[ScoredItem]: ...
    @overload
    def recommend(self, who: DataFrame, k: int = ..., **options: Unpack[RecommendOptions]) -> DataFrame: ...
    def recommend(self, who: Any, k: int = DEFAULT_K, **options: Unpack[RecommendOptions]) -> Any:
        """Return the top `k` items for a user, in descending order of score.

        Args:
            who: For MAINT, a history of `(item, behavior, epoch seconds)` in any order. For MAMF, a user id.
                A DataFrame of events, or of MAMF's users, gives recommendations for each of its users.
            k: 1 to 1,000. Fewer items are returned only if fewer pass the filters.
            now: The time at which the recommendations are shown, as epoch seconds or a datetime. A naive datetime
                is in UTC. The default is right after the history.
            exclude: Which items of the user's history to exclude: `none`, `bought`, `seen`, or `auto` for the
                bought items that are not usually repurchased. The default is the config's.
            blocked: Items that must not be returned.
            allowed, categories, brands: Only matching items are returned. A category is a path or one part of it.
            min_price, max_price: Only items with a price in this range are returned.
            max_per_category, max_per_brand: The maximum number of items returned per category or per brand.

        Returns:
            `(item, score)` pairs that each have a `reason`. MAINT's score is the probability that the item is in
            the user's next order. An empty history, or a user unknown to MAMF, gets the items that a new user is
            most likely to choose.
            For a DataFrame, a DataFrame with the columns `user`, `item`, `rank` and `score`.

        Raises:
            InputError: For an unknown behaviour, category or brand, an empty filter, or a value out of range.
        """
        return self._recommend_for_query(SignatureRequest.create_top_k(self.model, k, **options), who)

    @overload
    def rank(self, who: History | str, candidates: Sequence[Item], now: QueryTime | None = ...) -> list[ScoredItem]: ...
    @overload
    def rank(self, who: DataFrame, candidates: Sequence[Item], now: QueryTime | None = ...) -> DataFrame: ...
    def rank(self, who: Any, candidates: Sequence[Item], now: QueryTime | None = None) -> Any:
        """Rank `candidates` for a user, by the scores that `recommend` gives them.

        Args:
            who, now: As for `recommend`.
            candidates: Item ids. An id that is not in the catalogue is scored as an item without attributes or events.

        Returns:
            An `(item, score)` pair for each distinct available candidate, in descending order of score.
            For a DataFrame, as for `recommend`.

        Raises:
            InputError: For an unknown behaviour, or a malformed history.
        """
        return self._recommend_for_query(SignatureRequest.create_ranking(self.model, candidates, now), who)

    @overload
    def similar(self, item: Item, k: int = ..., **filters: Unpack[FilterOptions]) -> list[ScoredItem]: ...
    @overload
    def similar(self, item: DataFrame, k: int = ..., **filters: Unpack[FilterOptions]) -> DataFrame: ...
    def similar(self, item: Any, k: int = DEFAULT_K, **filters: Unpack[FilterOptions]) -> Any:
        """Return the `k` items that are most similar to `item`, as substitutes for it.

        Args:
            item: An item id, or a DataFrame with an `item` column.
            **filters: The options of `recommend`, except `now` and `exclude`.

        Returns:
            `(item, cosine similarity)` pairs, excluding `item` and its variants. An unknown item gets an empty list.
            For a DataFrame, a DataFrame with the columns `source`, `item`, `rank` and `score`.

        Raises:
            InputError: As for `recommend`.
        """
        request = SignatureRequest.create_top_k(self.model, k, "similar_filtered", **filters)
        if is_dataframe(item):
            return self._recommend_for_dataframe(request, item).rename(columns={c.USER: SOURCE_ITEM})
        return self._recommend_for_instance(request, _build_instance_inputs(request, item))

    @overload
    def together(self, items: Sequence[Item], k: int = ..., **filters: Unpack[FilterOptions]) -> list[ScoredItem]: ...
    @overload
    def together(self, items: DataFrame, k: int = ..., **filters: Unpack[FilterOptions]) -> DataFrame: ...
    def together(self, items: Any, k: int = DEFAULT_K, **filters: Unpack[FilterOptions]) -> Any:
        """Return the `k` items that are most often bought together with an item or a cart.

        Args:
            items: The cart's item ids, or one id. In a DataFrame with an `item` column, each item is its own query.
            **filters: As for `similar`.

        Returns:
            `(item, score)` pairs, excluding `items` and their variants. A score is the item's expected share of the
            rest of the order. A cart without a known item gets the trending items. For a DataFrame, as for `similar`.

        Raises:
            InputError: As for `recommend`.
        """
        request = SignatureRequest.create_top_k(self.model, k, "together", **filters)
        if is_dataframe(items):
            return self._recommend_for_dataframe(request, items).rename(columns={c.USER: SOURCE_ITEM})
        cart_items = [items] if isinstance(items, _SCALAR_TYPES) else items
        cart_ids = convert_to_ids("items", cart_items)
        return self._recommend_for_instance(request, {"given": build_input_array("given", [cart_ids])})

    def trending(self, k: int = DEFAULT_K, **filters: Unpack[FilterOptions]) -> list[ScoredItem]:
        """Return the `k` items with the most sales at the end of the model's training log.

        Args:
            **filters: As for `similar`.

        Returns:
            `(item, share of recent sales)` pairs.

        Raises:
            InputError: As for `recommend`.
        """
        return self._recommend_for_instance(SignatureRequest.create_top_k(self.model, k, "trending", **filters), {})

    @overload
    def rate(self, user: str, item: Item, review: str = ...) -> float: ...
    @overload
    def rate(self, user: DataFrame) -> DataFrame: ...
    def rate(self, user: Any, item: Item | None = None, review: str = "") -> Any:
        """Predict the rating that a user would give an item.

        Args:
            user: A user id, or a DataFrame with the columns `user`, `item` and optionally `review`.
            item: An item id. If the user or the item is unknown, the prediction is based on the other one.
            review: The user's review of the item. If given, the prediction is the rating that accompanies this text.

        Returns:
            A rating on the scale of the training data. For a DataFrame, a copy with a `prediction` column.

        Raises:
            InputError: If the model is MAINT, which predicts no ratings.
        """
        return self._predict_ratings(SignatureRequest(self.model, "rate"), user, item, review)

    @overload
    def rate_new(
        self, user: str, description: str = ..., category: str = ..., brand: str = ..., review: str = ...
    ) -> float: ...
    @overload
    def rate_new(self, user: DataFrame) -> DataFrame: ...
    def rate_new(self, user: Any, description: str = "", category: str = "", brand: str = "", review: str = "") -> Any:
        """Predict a rating as `rate` does, for an item that is not in the catalogue, from its attributes alone.

        Args:
            user: A user id, or a DataFrame with a `user` column and any of the other arguments as columns.
            category: A path such as `Outdoors|Tent`. Every attribute is optional.
        """
        request = SignatureRequest(self.model, "rate_new")
        return self._predict_ratings(request, user, description, category, brand, review)

    def explain(self, who: History | str, item: Item | None = None, review: str = "") -> dict[str, Any]:
        """Return the attention weights of the paper's network for one query.

        Args:
            who: A history for MAINT, or a user id for MAMF.
            item, review: For MAMF, as for `rate`.

        Returns:
            For MAINT, the `items` and `behaviors` that the network read, each aspect's `attention` on them, each
            aspect's `gates`, and `repeat_share`. For MAMF, the `attributes`, their `weights`, and the `prediction`.
        """
        request = SignatureRequest(self.model, "explain")
        outputs = request.predict(self.call, _build_instance_inputs(request, who, item, review))
        explanation = {name: values[0] for name, values in outputs.items()}
        if request.reads_history:
            is_event = explanation["items"] != ""
            for name in explanation.keys() & {*HISTORY_COLUMNS, "attention"}:
                explanation[name] = explanation[name][..., is_event]
        return {name: np.asarray(value).tolist() for name, value in explanation.items()}

    def _recommend_for_query(self, request: SignatureRequest, query: Any) -> Any:
        if is_dataframe(query):
            return self._recommend_for_dataframe(request, query)
        return self._recommend_for_instance(request, _build_instance_inputs(request, query))

    def _recommend_for_instance(self, request: SignatureRequest, instance_inputs: Arrays) -> list[ScoredItem]:
        """Return the ranked items for a batch of one instance, without the padding."""
        outputs = {name: values[0].tolist() for name, values in request.predict(self.call, instance_inputs).items()}
        recommendations = []
        for item, score, reason in zip(outputs["items"], outputs["scores"], extract_reasons(outputs), strict=True):
            if item:
                scored_item = ScoredItem(item, score)
                scored_item.reason = reason
                recommendations.append(scored_item)
        return recommendations

    def _recommend_for_dataframe(self, request: SignatureRequest, dataframe: DataFrame) -> DataFrame:
        from facetrec.serving.client import dataframes  # imported here because it imports pandas

        if request.reads_history:
            rows = dataframes.read_events(dataframe, self._events_source)
        else:
            id_column = c.USER if request.instance_input_names == [c.USER] else c.ITEM
            rows = dataframes.read_string_columns(dataframe, [id_column])
        return request.predict_recommendations(self.call, rows).to_pandas()

    def _predict_ratings(self, request: SignatureRequest, user: Any, *other_values: Item | None) -> Any:
        if not is_dataframe(user):
            outputs = request.predict(self.call, _build_instance_inputs(request, user, *other_values))
            return float(outputs[PREDICTION][0])
        from facetrec.serving.client import dataframes  # imported here because it imports pandas

        rows = dataframes.read_string_columns(user, request.instance_input_names)
        return user.assign(**{PREDICTION: request.predict_ratings(self.call, rows)})


def _build_instance_inputs(request: SignatureRequest, query: Any, *other_values: Item | None) -> Arrays:
    """Return a batch of one instance: the history `query`, or one scalar for each of the request's instance inputs."""
    if request.reads_history:
        return _build_history_inputs(query)
    inputs = {}
    for name, value in zip(request.instance_input_names, (query, *other_values), strict=True):
        is_result = name == c.ITEM and isinstance(value, ScoredItem)
        if not (is_result or isinstance(value, _SCALAR_TYPES)):
            raise InputError(f"`{name}` must be a string; received a value of type {type(value).__name__}.")
        if value != value:
            raise InputError(f"`{name}` must be a string; received NaN.")
        inputs[name] = build_input_array(name, [convert_to_id(name, value)])
    return inputs


def _build_history_inputs(history: History | str) -> Arrays:
    """Return the `items`, `behaviors` and `timestamps` [1, length] of one history."""
    requirement = "`who` must be a list of (item, behavior, epoch seconds)"
    if isinstance(history, str):
        raise InputError(f"{requirement}, because MAINT has no user ids; received {history!r}.")
    try:
        events = [
            (convert_to_id("who", item), normalize_id(behavior), int(timestamp))
            for item, behavior, timestamp in history
        ]
        return {
            name: build_input_array(name, [[event[field_index] for event in events]])
            for field_index, name in enumerate(HISTORY_COLUMNS)
        }
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{requirement}: {error}.") from error
