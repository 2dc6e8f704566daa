"""The config's `shop` section: the settings of the shop API."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from facetrec.config.strict import StrictModel

IDENTIFIER_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$"
Identifier = Annotated[str, Field(pattern=IDENTIFIER_PATTERN)]


class Variant(StrictModel):
    """One arm of a traffic split: a labelled version, a numbered version, trending items or else the live model."""

    share: float = Field(1, gt=0, allow_inf_nan=False)  # of the users, relative to the other variants' shares
    label: Identifier | None = None
    version: PositiveInt | None = None
    trending: bool = False

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        set_keys = [key for key in ("label", "version", "trending") if getattr(self, key)]
        if len(set_keys) > 1:
            raise ValueError(f"set at most one of `label`, `version` and `trending`; received {' and '.join(set_keys)}")
        return self


class ShopSettings(StrictModel):
    """The shop API's model, history store, limits and traffic split."""

    model: Literal["maint", "mamf"] | None = None  # by default the config's first model
    redis: str | None = Field(None, pattern=r"^(rediss?://|unix://|\$)")  # stores the histories instead of SQLite
    history_length: int = Field(200, ge=1, le=5000)  # latest events sent to the model, besides purchases
    timeout: PositiveFloat = 1  # seconds to wait for the model
    max_rate: PositiveInt = 2000  # requests per second
    experiment: Identifier = "default"  # the salt of the assignment to variants; a new value reassigns all users
    variants: dict[Identifier, Variant] = Field(default_factory=lambda: {"live": Variant()}, min_length=1)
