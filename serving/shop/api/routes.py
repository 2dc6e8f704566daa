"""The FastAPI application and its routes.

A route's `name` is public: it is the `route` label of `facetrec_request_seconds`, and part of the OpenAPI operation
id. A route's docstring is its OpenAPI description.
"""

import asyncio
import secrets
from importlib import metadata
from itertools import filterfalse, islice
from typing import Annotated, Any

import jinja2
from fastapi import APIRouter, Body, FastAPI, Path, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware import Middleware
from fastapi.responses import HTMLResponse, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CollectorRegistry, Counter
from starlette.exceptions import HTTPException

from facetrec.errors import InputError
from facetrec.schema.visitors import format_session_visitor
from facetrec.serving.shop import schema
from facetrec.serving.shop.api.middleware import STATIC_PATH, AccessMiddleware, BodyLimitMiddleware, LatencyMiddleware
from facetrec.serving.shop.api.monitoring import add_monitoring_routes
from facetrec.serving.shop.api.responses import make_error_response, make_json_response
from facetrec.serving.shop.recommend.model_client import ModelInputs
from facetrec.serving.shop.recommend.recommender import InvalidFilterError
from facetrec.serving.shop.service import ShopService

PathId = Annotated[schema.Id, Path()]
PathUserId = Annotated[schema.UserId, Path()]
EventsBody = Annotated[list[schema.Event], Body(max_length=schema.MAX_LIST_LENGTH, examples=[[schema.EXAMPLE_EVENT]])]
CompleteFlag = Annotated[bool, Query(description="Also list the earlier events, which are not sent to the model")]

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("facetrec.serving.shop.api", "."), autoescape=True)
_ERROR_DESCRIPTIONS = {
    400: "The body is not valid JSON, or the model rejected a filter, such as an unknown category or brand",
    401: "The API key is missing or wrong",
    403: "No API key is configured, and the request is not a same-origin request to loopback",
    404: "The route doesn't exist",
    413: "The body exceeds the size limit",
    422: "A value is missing or invalid, and nothing was stored",
    429: "The rate limit or the concurrency limit was exceeded",
    503: "The disk or Redis is unavailable; retry the request",
}
# These bound the size of a validation error's message, whose locations may quote the request.
_MAX_REPORTED_ERROR_COUNT = 5
_MAX_ERROR_LOCATION_LENGTH = 100


def create_app(service: ShopService, api_key: str) -> FastAPI:
    """Return the application, whose lifespan runs the background tasks of `service`. `api_key` may be ""."""
    registry = CollectorRegistry()
    max_rate = service.config.shop.max_rate
    app = FastAPIOffline(
        title="facetrec shop API",
        version=metadata.version("facetrec"),
        static_url=STATIC_PATH,
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
        responses={
            status_code: {"model": schema.ErrorResponse, "description": description}
            for status_code, description in _ERROR_DESCRIPTIONS.items()
        },
        lifespan=lambda _: service.run_background_tasks(),
        middleware=[  # outermost first
            Middleware(LatencyMiddleware, registry=registry),
            Middleware(AccessMiddleware, api_key=api_key, max_requests_per_second=max_rate, registry=registry),
            Middleware(BodyLimitMiddleware),
        ],
    )
    _add_recommendation_routes(app.router, service, registry)
    _add_update_routes(app.router, service, registry)
    _add_browsing_routes(app.router, service)
    add_monitoring_routes(app.router, service, registry)
    for error_type in (RequestValidationError, HTTPException, InputError, OSError):
        app.add_exception_handler(error_type, _handle_error)
    if api_key:
        openapi_schema = app.openapi()  # FastAPI caches this dict and serves it
        openapi_schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        openapi_schema["security"] = [{"key": []}]
    return app


def _add_recommendation_routes(router: APIRouter, service: ShopService, registry: CollectorRegistry) -> None:
    response_counter = Counter(
        "facetrec_answers", "Recommendation responses", ["kind", "variant", "fallback"], registry=registry
    )
    route_options: dict[str, Any] = {"response_model": schema.RecommendationResponse, "tags": ["recommendations"]}

    async def recommend(request_type: str, visitor: str, query: schema.BaseQuery, inputs: ModelInputs) -> Response:
        body = await service.recommender.recommend(request_type, visitor, query.placement, inputs)
        response_counter.labels(request_type, body["variant"], "true" if body["fallback"] else "false").inc()
        return make_json_response(body)

    @router.get("/users/{user:path}/recommendations", name="recommendations", **route_options)
    async def get_recommendations(user: PathUserId, query: Annotated[schema.UserQuery, Query()]) -> Response:
        """Personalized recommendations for a user. An unknown id gets trending items."""
        return await recommend("recommendations", user, query, query.to_model_inputs())

    @router.get("/sessions/{session:path}/recommendations", name="session_recommendations", **route_options)
    async def get_session_recommendations(session: PathId, query: Annotated[schema.UserQuery, Query()]) -> Response:
        """Personalized recommendations for an anonymous session, or for the user who is logged in to it."""
        return await recommend("recommendations", format_session_visitor(session), query, query.to_model_inputs())

    @router.get("/items/{item:path}/similar", name="similar", **route_options)
    async def get_similar_items(item: PathId, query: Annotated[schema.ItemQuery, Query()]) -> Response:
        """Substitutes for an item."""
        return await recommend("similar", query.visitor, query, query.to_model_inputs() | {"item": item})

    @router.get("/items/{item:path}/together", name="together", **route_options)
    async def get_complementary_items(item: PathId, query: Annotated[schema.CartQuery, Query()]) -> Response:
        """Items that are bought together with an item, or with a cart."""
        cart_items = [item, *query.also]
        return await recommend("together", query.visitor, query, query.to_model_inputs() | {"given": cart_items})

    @router.get("/trending", name="trending", **route_options)
    async def get_trending_items(query: Annotated[schema.ItemQuery, Query()]) -> Response:
        """Trending items, overall or in `categories`."""
        return await recommend("trending", query.visitor, query, query.to_model_inputs())

    @router.post("/rank", name="rank", **route_options)
    async def rank_candidates(query: schema.RankRequest) -> Response:
        """The available `candidates`, such as search results, in descending order of score."""
        return await recommend("rank", query.visitor, query, {"candidates": query.candidates, "k": query.k})


def _add_update_routes(router: APIRouter, service: ShopService, registry: CollectorRegistry) -> None:
    event_counter = Counter("facetrec_events", "Events received", ["outcome"], registry=registry)

    @router.post("/events", name="events", tags=["updates"], response_model=schema.EventsResponse)
    async def post_events(events: EventsBody) -> Response:
        """Store events, on disk before the response. They affect the next recommendations and the next training."""
        counts = await service.run_write(service.ingestor.ingest_events, events)
        counts_by_outcome = {
            "stored": counts.stored_count,
            "duplicates": counts.duplicate_count,
            "erased": counts.erased_count,
        }
        for outcome, count in counts_by_outcome.items():
            event_counter.labels(outcome).inc(count)
        vocabulary = service.recommender.behaviors
        behaviors = {service.ingestor.resolve_behavior(event) for event in events}
        unknown_behaviors = sorted(behaviors.difference(vocabulary)) if vocabulary else []
        return make_json_response(counts_by_outcome | {"unknown_behaviors": unknown_behaviors})

    @router.put("/sessions/{session:path}", name="login", tags=["updates"], status_code=204)
    async def put_session(session: PathId, login: schema.LoginRequest) -> None:
        """Record a login, which assigns the session's past and future anonymous events to `user`."""
        await service.run_write(service.ingestor.ingest_login, session, login.user)

    @router.patch("/items/{item:path}", name="patch", tags=["updates"], response_model=schema.InventoryItem)
    async def patch_item(item: PathId, override: schema.StockOverrideRequest) -> Response:
        """Override an item's availability, until its availability or stock count in the catalogue changes."""
        await asyncio.to_thread(service.inventory.override_availability, item, override.available)
        return make_json_response(_describe_item(service, item))


def _add_browsing_routes(router: APIRouter, service: ShopService) -> None:
    @router.get("/", name="page", include_in_schema=False)
    async def get_page() -> Response:
        nonce = secrets.token_hex(16)
        policy = (
            f"default-src 'none'; connect-src 'self'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
            "frame-ancestors 'none'"
        )
        html = _TEMPLATES.get_template("page.html.jinja").render(nonce=nonce)
        return HTMLResponse(html, headers={"Content-Security-Policy": policy})

    def describe_history(visitor: str, is_complete: bool) -> Response:
        titles = service.inventory.item_index.titles
        recommender = service.recommender
        _, history = recommender.get_complete_history(visitor) if is_complete else recommender.get_history(visitor)
        events = [
            {
                "timestamp": event.timestamp,
                "item": event.item,
                "behavior": event.behavior,
                "title": titles.get(event.item, ""),
            }
            for event in history
        ]
        return make_json_response(events)

    history_options: dict[str, Any] = {"response_model": list[schema.HistoryEvent], "tags": ["browsing"]}

    # The next handlers block, so they are not async, and FastAPI runs them in its thread pool.
    @router.get("/users/{user:path}/history", name="history", **history_options)
    def get_history(user: PathUserId, complete: CompleteFlag = False) -> Response:
        """The events from which a user's recommendations are computed, oldest first."""
        return describe_history(user, complete)

    @router.get("/sessions/{session:path}/history", name="session_history", **history_options)
    def get_session_history(session: PathId, complete: CompleteFlag = False) -> Response:
        """The events of an anonymous session, or of the user who is logged in to it, oldest first."""
        return describe_history(format_session_visitor(session), complete)

    @router.get("/items", name="items", tags=["browsing"], response_model=list[schema.InventoryItem])
    def search_items(
        search: Annotated[schema.Text, Query()] = "", k: Annotated[schema.Count, Query()] = 10
    ) -> Response:
        """The catalogue's items whose id equals `search`, or whose title contains it."""
        items = service.inventory.item_index.search_items(search, k)
        return make_json_response([_describe_item(service, item) for item in items])

    @router.get(
        "/unavailable-items", name="unavailable_items", tags=["browsing"], response_model=list[schema.InventoryItem]
    )
    def list_unavailable_items(k: Annotated[schema.Count, Query()] = 10) -> Response:
        """Sold-out items: those with an override, latest first, and then those of the catalogue."""
        inventory = service.inventory
        item_index = inventory.item_index
        catalogue_items = sorted(item_index.unavailable_items & item_index.row_indices.keys())
        candidates = dict.fromkeys([*reversed(inventory.overrides), *catalogue_items])
        items = islice(filterfalse(inventory.is_available, candidates), k)
        return make_json_response([_describe_item(service, item) for item in items])

    @router.get("/shop", name="overview", tags=["browsing"], response_model=schema.OverviewResponse)
    def get_overview(users: Annotated[schema.Count, Query()] = 20) -> Response:
        """The shop's name, the model's behaviours, and example users."""
        example_users = [
            user for user in service.history_store.list_users(users) if user not in service.erasure_list.users
        ]
        body = {"name": service.config.name, "behaviors": _list_behaviors(service), "users": example_users}
        return make_json_response(body)


def _describe_item(service: ShopService, item: str) -> dict[str, Any]:
    """Return the body of an `InventoryItem`."""
    inventory = service.inventory
    return {"item": item, "title": inventory.item_index.titles.get(item, ""), "available": inventory.is_available(item)}


def _list_behaviors(service: ShopService) -> list[str]:
    """Return the model's behaviours with the target last, omitting names that are only aliases of another."""
    target = service.config.events.target if service.config.events else "buy"
    renames = service.ingestor.behavior_renames
    aliases = set(renames) - set(renames.values())
    behaviors = service.recommender.behaviors or ["view", "cart"]
    return [*(behavior for behavior in behaviors if behavior != target and behavior not in aliases), target]


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return _make_validation_error_response(error)
    if isinstance(error, HTTPException):
        return make_error_response(error.status_code, error.detail, error.headers)
    # Any other InputError or OSError comes from the shop's own files or from its history store.
    return make_error_response(400 if isinstance(error, InvalidFilterError) else 503, str(error))


def _make_validation_error_response(error: RequestValidationError) -> Response:
    details = error.errors()[:_MAX_REPORTED_ERROR_COUNT]
    messages = []
    for detail in details:
        location = ".".join(map(str, detail["loc"]))
        messages.append(f"{location[:_MAX_ERROR_LOCATION_LENGTH]}: {detail['msg']}")
    status_code = 400 if details[0]["type"] == "json_invalid" else 422
    return make_error_response(status_code, "; ".join(messages))
