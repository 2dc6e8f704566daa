"""The handling of a recommendation request: history lookup, variant, model call, availability and fallback."""

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.schema.signatures import MAX_K
from facetrec.serving.client.reasons import describe_recommendations
from facetrec.serving.shop.recommend.exclusions import list_excluded_items
from facetrec.serving.shop.recommend.fallback import TrendingFallback
from facetrec.serving.shop.recommend.inventory import Inventory
from facetrec.serving.shop.recommend.model_client import ModelClient, ModelInputs, ModelOutputs, VersionClient
from facetrec.serving.shop.recommend.restocks import Restocks
from facetrec.serving.shop.recommend.traffic_split import TrafficSplit
from facetrec.serving.shop.storage.erasure import ErasureList
from facetrec.serving.shop.storage.histories.base import HistoryStore
from facetrec.serving.shop.storage.histories.interactions import Interaction, select_model_history
from facetrec.serving.shop.storage.impression_log import Impression
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout

logger = logging.getLogger(__name__)

# A request type is also the default placement, and the `kind` label of the metric `facetrec_answers`.
SIGNATURE_BY_REQUEST_TYPE = {
    "recommendations": "recommend_at",
    "similar": "similar_filtered",
    "together": "together",
    "trending": "trending",
    "rank": "rank_at",
}
_PERSONALIZED_REQUEST_TYPES = ("recommendations", "rank")
# If the model rejects a request that sets one of these inputs, the client is responsible. Any other rejection is a
# server-side failure, for which the fallback is served.
_REJECTABLE_INPUTS = {"categories", "brands", "min_price", "max_price", "max_per_category", "max_per_brand"}
_MAX_BLOCKED_UNAVAILABLE_COUNT = 20_000
_FALLBACK_WARNING_INTERVAL_SECONDS = 10


class InvalidFilterError(InputError):
    """The model rejected a filter of the request, such as an unknown category."""


@dataclass
class _Visitor:
    """The id of a request's user or session, which the history lookup replaces with the resolved id.

    It is mutable so that a fallback after a later failure still has the results of the lookup.
    """

    id: str
    history: list[Interaction] = field(default_factory=list)  # complete
    is_unknown: bool = False


class RecommendationService:
    """Produces the responses of all recommendation routes, and buffers their impressions."""

    def __init__(
        self,
        config: Config,
        model_url: str,
        history_store: HistoryStore,
        inventory: Inventory,
        erasure_list: ErasureList,
        restocks: Restocks,
    ) -> None:
        self.traffic_split = TrafficSplit.from_settings(config.shop)
        self.model_clients = _create_model_clients(config, model_url, self.traffic_split)
        self._settings = config.shop
        self._history_store = history_store
        self._inventory = inventory
        self._erasure_list = erasure_list
        self._fallback = TrendingFallback(RootLayout(config.root), inventory)
        self._restocks = restocks
        self._model_name = config.select_model(config.shop.model)
        # These events exclude items from recommendations, so they are sent even if they are older than the rest.
        self._retained_behaviors = [config.events.target, *config.events.exclude_behaviors] if config.events else []
        self._default_exclude_mode = config.events.exclude if config.events else "auto"
        self._pending_impressions: list[Impression] = []
        self._last_warning_time = 0.0

    @property
    def behaviors(self) -> list[str]:
        """The behaviour vocabulary of the default variant's model, or an empty list if it is not known."""
        version = self._get_default_version()
        return version.info.behaviors if version else []

    def get_history(self, visitor: str) -> tuple[str, list[Interaction]]:
        """Return the resolved id of `visitor`, and the history that is sent to the model, oldest first.

        The history is the latest `shop.history_length` events, and the earlier purchases and `exclude_behaviors`.
        An erased user resolves to "" and has no history.
        """
        user, interactions = self.get_complete_history(visitor)
        return user, self._select_model_history(interactions)

    def get_complete_history(self, visitor: str) -> tuple[str, list[Interaction]]:
        """Return the resolved id of `visitor`, and all of their stored events, oldest first."""
        user, interactions = self._history_store.get_history(visitor)
        erased_ids = self._erasure_list.users
        return ("", []) if user in erased_ids or visitor in erased_ids else (user, interactions)

    def _select_model_history(self, interactions: list[Interaction]) -> list[Interaction]:
        return select_model_history(interactions, self._settings.history_length, self._retained_behaviors)

    def _block_earlier_items(self, inputs: ModelInputs, interactions: list[Interaction]) -> ModelInputs:
        """For `exclude=seen`, block the items of the events that are too old to be sent to the model."""
        if inputs.get("exclude", self._default_exclude_mode) != "seen":
            return inputs
        earlier_items = {event.item for event in interactions[: -self._settings.history_length]}
        return inputs | {"blocked": [*inputs.get("blocked", ()), *earlier_items]}

    async def recommend(self, request_type: str, visitor_id: str, placement: str | None, inputs: ModelInputs) -> Record:
        """Return the body of a `RecommendationResponse`. `visitor_id` is "" for a request without a visitor.

        If the model or the history store fails or exceeds `shop.timeout`, the response comes from the fallback.
        Raises InvalidFilterError if the model rejects one of the request's filters.
        """
        if self._inventory.has_stale_overrides():
            await asyncio.to_thread(self._inventory.refresh_overrides)
        visitor = _Visitor(visitor_id)
        version_number: int | None
        try:
            prediction = self._predict_for_visitor(request_type, visitor, inputs)
            version_number, outputs = await asyncio.wait_for(prediction, self._settings.timeout)
            is_fallback = False
        except (TimeoutError, InputError, OSError) as error:
            if isinstance(error, InputError) and not _REJECTABLE_INPUTS.isdisjoint(inputs):
                raise InvalidFilterError(str(error)) from error
            self._warn_of_fallback(error)
            outputs = self._recommend_from_fallback(request_type, visitor, inputs)
            version_number = self._fallback.version
            is_fallback = True

        variant = self.traffic_split.assign_variant(visitor.id)
        is_trending = is_fallback or self.traffic_split.variants[variant].trending
        items = self._build_response_items(outputs, inputs, is_trending)
        if len(items) < inputs["k"]:
            items += self._build_restocked_items(request_type, visitor, inputs, version_number, items)
        impression = Impression(
            response_id=uuid.uuid4().hex,
            model_name="trending" if is_trending else self.model_clients[variant].model_name,
            version=version_number,
            variant=variant,
            placement=placement or request_type,
            is_fallback=is_fallback,
            timestamp=time.time(),
            user=visitor.id,
            split_id=self.traffic_split.id,
            items=[entry["item"] for entry in items],
        )
        is_erased = bool(visitor_id) and not visitor.id
        if not is_erased:
            self._pending_impressions.append(impression)
        return _build_response(impression, items, visitor.is_unknown)

    def take_pending_impressions(self) -> list[Impression]:
        """Return the buffered impressions, and clear the buffer."""
        impressions = self._pending_impressions
        self._pending_impressions = []
        return impressions

    async def refresh_fallback(self) -> None:
        """Cache the trending items of the default variant's model version, if that version has changed."""
        version = self._get_default_version()
        if version and version.number != self._fallback.version:
            client = self.model_clients[self.traffic_split.default_variant]
            predict = partial(_predict, signature="trending", inputs={"k": MAX_K})
            version_number, outputs = await client.call_with_failover(predict)
            await asyncio.to_thread(self._fallback.update, version_number, outputs)

    def poll_restocks(self) -> None:
        """Find the restocked items that the served versions mask, and refresh the root if there are any."""
        versions = [client.version for client in self.model_clients.values()]
        self._restocks.update_masks({version.number for version in versions if version})
        self._restocks.refresh_root()

    def _get_exclude_mode(self, request_type: str, inputs: ModelInputs) -> str:
        return inputs.get("exclude", self._default_exclude_mode) if request_type == "recommendations" else "none"

    def _recommend_from_fallback(self, request_type: str, visitor: _Visitor, inputs: ModelInputs) -> ModelOutputs:
        mode = self._get_exclude_mode(request_type, inputs)
        excluded_items = list_excluded_items(mode, visitor.history, self._retained_behaviors)
        trending_inputs = _to_trending_inputs(inputs, excluded_items)
        return self._fallback.recommend(trending_inputs, excluded_items if mode == "auto" else ())

    def _get_default_version(self) -> VersionClient | None:
        return self.model_clients[self.traffic_split.default_variant].version

    async def _predict_for_visitor(
        self, request_type: str, visitor: _Visitor, inputs: ModelInputs
    ) -> tuple[int, ModelOutputs]:
        """Resolve `visitor`, call the model of its variant, and return the version's number and the outputs."""
        has_visitor = bool(visitor.id)
        if has_visitor:
            visitor.id, visitor.history = await asyncio.to_thread(self.get_complete_history, visitor.id)
        variant = self.traffic_split.assign_variant(visitor.id)
        client = self.model_clients[variant]
        if has_visitor:
            visitor.is_unknown = client.is_unknown_user(visitor.id, has_history=bool(visitor.history))

        signature = SIGNATURE_BY_REQUEST_TYPE[request_type]
        if self.traffic_split.variants[variant].trending or (visitor.is_unknown and request_type == "recommendations"):
            signature = "trending"
            # Without repurchase rates, "auto" would deny a control variant the repurchases that a model may list.
            mode = self._get_exclude_mode(request_type, inputs).replace("auto", "none")
            inputs = _to_trending_inputs(inputs, list_excluded_items(mode, visitor.history, self._retained_behaviors))
        elif request_type in _PERSONALIZED_REQUEST_TYPES:
            if request_type == "recommendations":
                inputs = self._block_earlier_items(inputs, visitor.history)
            inputs = inputs | _build_user_inputs(visitor.id, self._select_model_history(visitor.history))
        return await client.call_with_failover(
            partial(self._predict_available_items, signature=signature, inputs=inputs)
        )

    async def _predict_available_items(
        self, version: VersionClient, signature: str, inputs: ModelInputs
    ) -> ModelOutputs:
        """Call `signature`, and repeat the call with unavailable items blocked until its outputs have none.

        Only the unavailable items that this version has recommended before are blocked. Blocking all of them would
        make every request long. `rank_at` has no `blocked` input, so it is called once.
        """
        k = inputs["k"]
        outputs = await self._predict_with_blocking(version, signature, inputs, k)
        if signature == "rank_at":
            return outputs
        unavailable_items = self._find_unavailable_items(outputs)
        while unavailable_items and len(version.unavailable_items) < _MAX_BLOCKED_UNAVAILABLE_COUNT:
            version.unavailable_items.update(unavailable_items)
            outputs = await self._predict_with_blocking(version, signature, inputs, k)
            unavailable_items = self._find_unavailable_items(outputs)
            if unavailable_items:
                # There may be many more, so find them with one long list instead of many short ones.
                long_outputs = await self._predict_with_blocking(version, signature, inputs, MAX_K)
                unavailable_items += self._find_unavailable_items(long_outputs)
        return outputs

    async def _predict_with_blocking(
        self, version: VersionClient, signature: str, inputs: ModelInputs, k: int
    ) -> ModelOutputs:
        restocked_items = list(filter(self._inventory.is_available, version.unavailable_items))
        version.unavailable_items.difference_update(restocked_items)
        blocked_items = [*inputs.get("blocked", ()), *version.unavailable_items]
        return await _predict(version, signature, inputs | {"k": k, "blocked": blocked_items})

    def _find_unavailable_items(self, outputs: ModelOutputs) -> list[str]:
        return [item for item in outputs["items"] if item and not self._inventory.is_available(item)]

    def _build_response_items(self, outputs: ModelOutputs, inputs: ModelInputs, is_trending: bool) -> list[Record]:
        """Return the first `k` available items of `outputs`, each with its title, score and reason."""
        titles = self._inventory.item_index.titles
        entries = describe_recommendations(outputs, titles)
        if is_trending:
            entries = [entry | {"reason": "trending"} for entry in entries]
            # The candidates of a `rank` request that are not among the trending items come last.
            candidates = dict.fromkeys(inputs.get("candidates", ()))
            unranked_items = [item for item in candidates if item not in outputs["items"]]
            unranked_outputs: ModelOutputs = {"items": unranked_items, "scores": [0.0] * len(unranked_items)}
            entries += describe_recommendations(unranked_outputs, titles)
        available_entries = [
            entry for entry in entries if entry["item"] and self._inventory.is_available(entry["item"])
        ]
        return available_entries[: inputs["k"]]

    def _build_restocked_items(
        self, request_type: str, visitor: _Visitor, inputs: ModelInputs, version_number: int | None, items: list[Record]
    ) -> list[Record]:
        """Return the entries, with the score 0, of the restocked items that the version masks and that fit the list."""
        restocked_items = self._restocks.list_items(version_number)
        mode = self._get_exclude_mode(request_type, inputs)
        may_be_rated = self._model_name == "mamf" and visitor.id and mode != "none"  # only the model has the ratings
        if not restocked_items or may_be_rated:
            return []
        listed_items = [entry["item"] for entry in items]
        if request_type == "rank":
            additions = sorted(set(restocked_items).intersection(inputs["candidates"]).difference(listed_items))
        else:
            excluded_items = list_excluded_items(mode, visitor.history, self._retained_behaviors)
            filters = _to_trending_inputs(inputs, excluded_items)
            excluded_products = [*excluded_items, *_list_query_items(inputs)]
            additions = self._fallback.select_additions(listed_items, restocked_items, filters, excluded_products)
        additions = additions[: inputs["k"] - len(items)]
        outputs: ModelOutputs = {"items": additions, "scores": [0.0] * len(additions)}
        return describe_recommendations(outputs, self._inventory.item_index.titles)

    def _warn_of_fallback(self, error: Exception) -> None:
        if time.time() > self._last_warning_time + _FALLBACK_WARNING_INTERVAL_SECONDS:
            self._last_warning_time = time.time()
            cause = str(error) or f"the request exceeded `shop.timeout` ({self._settings.timeout} s)."
            logger.warning("Serving the cached trending items: %s", cause)


def _create_model_clients(config: Config, model_url: str, traffic_split: TrafficSplit) -> dict[str, ModelClient]:
    """Return each variant's client. Variants with the same label and version share one, and so share its batches."""
    variants = traffic_split.variants
    clients = {
        (variant.label, variant.version): ModelClient(config, model_url, variant) for variant in variants.values()
    }
    return {name: clients[variant.label, variant.version] for name, variant in variants.items()}


async def _predict(version: VersionClient, signature: str, inputs: ModelInputs) -> ModelOutputs:
    """Call `signature`. A model from before the `trending` signature gives trending items for an empty history."""
    if signature != "trending":
        return await version.predict(signature, inputs)
    with suppress(InputError):
        return await version.predict("trending", inputs)
    return await version.predict("recommend_at", inputs)


def _list_query_items(inputs: ModelInputs) -> list[str]:
    return [inputs["item"]] if "item" in inputs else inputs.get("given", [])


def _to_trending_inputs(inputs: ModelInputs, excluded_items: list[str]) -> ModelInputs:
    """Convert any request's inputs for `trending`: its query items are blocked, and only its candidates are allowed."""
    query_items = _list_query_items(inputs)
    trending_inputs = inputs | {"blocked": [*inputs.get("blocked", ()), *query_items, *excluded_items]}
    if "candidates" in inputs:
        trending_inputs["allowed"] = inputs["candidates"]
    return trending_inputs


def _build_user_inputs(user: str, history: list[Interaction]) -> ModelInputs:
    """Return the inputs that describe a user: MAMF reads the id, and MAINT reads the history."""
    latest_timestamp = history[-1].timestamp if history else 0
    return {
        "user": user,
        "items": [event.item for event in history],
        "behaviors": [event.behavior for event in history],
        "timestamps": [event.timestamp for event in history],
        "now": max(int(time.time()), latest_timestamp),
    }


def _build_response(impression: Impression, items: list[Record], is_unknown_user: bool) -> Record:
    return {
        "id": impression.response_id,
        "model": impression.model_name,
        "version": impression.version,
        "variant": impression.variant,
        "placement": impression.placement,
        "fallback": impression.is_fallback,
        "unknown_user": is_unknown_user,
        "items": items,
    }
