"""The request and response models of the shop API, with their limits.

Field names are the public JSON fields and query parameters. Docstrings and descriptions appear in the OpenAPI page.
"""

import time
from datetime import UTC, datetime
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from facetrec.config.shop import Identifier
from facetrec.config.sources import ExclusionMode
from facetrec.config.strict import StrictModel
from facetrec.reader.parsing.timestamps import MIN_TIMESTAMP
from facetrec.schema.normalization import convert_whole_float
from facetrec.schema.signatures import DEFAULT_K, MAX_K
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.schema.visitors import SESSION_PREFIX, format_session_visitor

MAX_ID_LENGTH = 256  # characters
MAX_LIST_LENGTH = 1000  # events in a request, candidates, or values of one filter

_STRING_CONSTRAINTS: dict[str, Any] = {
    "max_length": MAX_ID_LENGTH,
    "pattern": r"^[^\x00-\x1f]*$",  # no control characters
}


def _normalize_text(value: Any) -> Any:
    """Read a value as the reader reads an id: spaces around it count, and spaces alone are a missing value."""
    return "" if isinstance(value, str) and value.isspace() else convert_whole_float(value)


def _validate_timestamp(timestamp: datetime) -> datetime:
    """Return `timestamp` with UTC as its default time zone, or raise ValueError if it is out of range."""
    timestamp = timestamp.replace(tzinfo=timestamp.tzinfo or UTC)
    if not MIN_TIMESTAMP <= timestamp.timestamp() <= time.time() + SECONDS_PER_DAY:
        raise ValueError(f"`timestamp` must be between 1980 and a day from now; received {timestamp.isoformat()}")
    return timestamp


def _validate_user(user: str) -> str:
    """Return `user`, or raise ValueError if it would be a session's visitor id."""
    if user.startswith(SESSION_PREFIX):
        raise ValueError(f"a user id must not start with {SESSION_PREFIX!r}; pass a session's id as `session`")
    return user


Id = Annotated[str, StringConstraints(min_length=1, **_STRING_CONSTRAINTS), BeforeValidator(_normalize_text)]
Text = Annotated[str, StringConstraints(**_STRING_CONSTRAINTS), BeforeValidator(_normalize_text)]
UserId = Annotated[Id, AfterValidator(_validate_user)]
OptionalUserId = Annotated[Text, AfterValidator(_validate_user)]
Ids = Annotated[list[Id], Field(max_length=MAX_LIST_LENGTH)]
Amount = Annotated[float, Field(ge=0, le=1e12)]
Count = Annotated[int, Field(ge=1, le=MAX_K)]
Timestamp = Annotated[datetime, AfterValidator(_validate_timestamp)]


class BaseQuery(StrictModel):
    placement: Identifier | None = Field(
        None, description="Your name for the position on the page; `facetrec impact` reports on each placement"
    )


class VisitorQuery(BaseQuery):
    user: OptionalUserId = Field("", description="The user who sees the items")
    session: Text = Field("", description="The session that sees the items, if there is no `user`")

    @property
    def visitor(self) -> str:
        """The visitor id of the user, or else of the session, or else empty."""
        return format_session_visitor(self.session) if self.session and not self.user else self.user


class FilteredQuery(BaseQuery):
    k: Count = Field(DEFAULT_K, description="The maximum number of items")
    blocked: Ids = Field([], description="Items to exclude")
    allowed: Ids = Field([], description="Recommend only these items")
    categories: Ids = Field([], description="Only items whose category has one of these as a level or as a path prefix")
    brands: Ids = Field([], description="Only items of these brands")
    min_price: Amount | None = None
    max_price: Amount | None = Field(None, gt=0)
    max_per_category: Count | None = None
    max_per_brand: Count | None = None

    def to_model_inputs(self) -> dict[str, Any]:
        """Return the signature inputs that the request sets, by input name."""
        inputs = {
            "k": self.k,
            "blocked": self.blocked,
            "allowed": self.allowed,
            "categories": self.categories,
            "brands": self.brands,
            "min_price": self.min_price,
            "max_price": self.max_price,
            "max_per_category": self.max_per_category,
            "max_per_brand": self.max_per_brand,
        }
        return {name: value for name, value in inputs.items() if value}


class UserQuery(FilteredQuery):
    exclude: ExclusionMode | None = Field(None, description="Which items of the user's history to exclude")

    def to_model_inputs(self) -> dict[str, Any]:
        inputs = super().to_model_inputs()
        if self.exclude:
            inputs["exclude"] = self.exclude
        return inputs


class ItemQuery(FilteredQuery, VisitorQuery):
    """The visitor affects only the traffic split and the impression log."""


class CartQuery(ItemQuery):
    also: Ids = Field([], description="The other items in the cart")


class RankRequest(VisitorQuery):
    model_config = ConfigDict(json_schema_extra={"examples": [{"user": "u0001", "candidates": ["0001", "0019"]}]})

    candidates: Ids = Field(min_length=1, description="The items to rank")
    k: Count = Field(MAX_K, description="The maximum number of items")


class Event(StrictModel):
    user: OptionalUserId | None = None
    session: Text | None = Field(None, description="For an anonymous event. Together with `user`, it is also a login")
    item: Id
    behavior: Id
    timestamp: Timestamp | None = Field(
        None, description="ISO 8601, or epoch seconds or milliseconds; by default the time of arrival"
    )
    id: Text | None = Field(None, description="Your event id, which deduplicates retries of an event without a time")
    order: Text | None = None
    quantity: float | None = Field(None, ge=-1e12, le=1e12, description="Negative for the return of a purchase")
    price: Amount | None = Field(None, description="The unit price")
    recommendation: Text | None = Field(None, description="The `id` of the response that led to this event")

    @model_validator(mode="after")
    def _require_user_or_session(self) -> Self:
        if not (self.user or self.session):
            raise ValueError("an event needs a `user` or a `session`")
        return self


# The OpenAPI page posts its example as it is, so the example has no user and no revenue, and its `id` deduplicates it.
EXAMPLE_EVENT = {"session": "example-session", "item": "0019", "behavior": "view", "id": "example-event"}


class LoginRequest(StrictModel):
    user: UserId = Field(examples=["u0001"])


class StockOverrideRequest(StrictModel):
    available: bool


class Item(BaseModel):
    item: str
    title: str


class RecommendedItem(Item):
    score: float
    reason: str


class InventoryItem(Item):
    available: bool


class HistoryEvent(Item):
    behavior: str
    timestamp: int = Field(description="Epoch seconds")


class RecommendationResponse(BaseModel):
    id: str = Field(description="Send it as `recommendation` in the events that this response leads to")
    model: str = Field(description="maint, mamf or trending")
    version: int | None
    variant: str
    placement: str
    fallback: bool = Field(description="The model was unavailable or timed out, so these are cached trending items")
    unknown_user: bool = Field(
        description="The model has no data on the request's user or session, so nothing is personalized"
    )
    items: list[RecommendedItem]


class EventsResponse(BaseModel):
    stored: int
    duplicates: int
    erased: int = Field(description="Events of users on the erasure list, which are not stored")
    unknown_behaviors: list[str] = Field(
        description="Their events are stored, but don't affect recommendations until a run has trained on them"
    )


class RunSummary(BaseModel):
    status: str = Field(description="pushed, unchanged, refused or failed")
    age_seconds: int = Field(description="Since the run ended")


class HealthResponse(BaseModel):
    status: str = Field(description="ok or degraded")
    versions: dict[str, int | None] = Field(description="The model version that serves each variant")
    faults: list[str] = Field(description="The background tasks, and `writes`, whose latest attempt failed")
    model_age_seconds: dict[str, int | None] = Field(
        description="For each variant, since a run or a rollback pushed its weights"
    )
    data_age_seconds: dict[str, int | None] = Field(description="For each variant, since its last training row")
    last_run: RunSummary | None


class OverviewResponse(BaseModel):
    name: str
    behaviors: list[str]
    users: list[str] = Field(description="Example users from the exported event files")


class ErrorResponse(BaseModel):
    error: str
