"""The config's `events`, `reviews` and `items` sections: where each table's files are and how to read them."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, FiniteFloat, field_validator

from facetrec.config.strict import StrictModel
from facetrec.schema.normalization import normalize_behavior

Behavior = Annotated[str, AfterValidator(normalize_behavior), Field(min_length=1)]
ColumnName = Literal[
    "user", "item", "behavior", "timestamp", "session", "rating", "review",
    "title", "description", "category", "brand", "available", "group", "order", "quantity", "price", "boost",
    "sequence", "status", "event_id",
]  # fmt: skip
ExclusionMode = Literal["auto", "none", "bought", "seen"]


class ReadOptions(StrictModel):
    """How to parse a file. If it is in a published format, that format provides the keys that the config omits."""

    # For each column, the source column in the file, or several source columns to concatenate.
    columns: dict[ColumnName, str | list[str]] = Field(default_factory=dict)
    header: list[str] = Field(default_factory=list)  # the column names of a file without a header row
    delimiter: str | None = Field(None, pattern=r'^[^"\r\n]+$')
    encoding: str | None = None  # by default UTF-8, or the published format's encoding
    time_format: str | None = None  # a strptime pattern, "seconds" or "spreadsheet"
    behavior: Behavior | None = None  # the behaviour of every row, in a file without that column
    behaviors: dict[Behavior, Behavior] = Field(default_factory=dict)  # renames, from the file's name to the new name
    html: bool = False  # whether texts contain HTML tags and entities
    parts: list[str] = Field(default_factory=list)  # a workbook's sheets or an archive's entries; by default all
    each: str | None = Field(None, min_length=1)  # a list column to explode into one row per element
    missing: dict[ColumnName, list[str]] = Field(default_factory=dict)  # by column, the strings that mean no value
    multiline: bool | None = None  # whether a quoted field may span lines
    category_separator: str | None = Field(None, min_length=1)  # in addition to | and >
    session_prefix: str = ""  # prepended to a session id that is used as the user id

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError as error:
            raise ValueError(f"{encoding!r} is not a text encoding") from error
        return encoding

    @field_validator("time_format")
    @classmethod
    def _check_time_format(cls, pattern: str | None) -> str | None:
        """Require that a date survives formatting and parsing with `pattern`."""
        if pattern is None or pattern in ("seconds", "spreadsheet"):
            return pattern
        sample_time = datetime(2001, 2, 3, tzinfo=UTC)
        with suppress(ValueError, re.error):
            if datetime.strptime(sample_time.strftime(pattern), pattern).date() == sample_time.date():
                return pattern
        raise ValueError(f"{pattern!r} is not a strptime pattern with a year, month and day, such as %d/%m/%Y")


class Source(ReadOptions):
    """A table's files, and how to parse them."""

    path: str | list[str]  # files, directories or globs; local, or URLs such as gs://
    max_rejected: float = Field(0.02, ge=0, le=1)  # the fraction of rejected rows above which reading fails


class EventSource(Source):
    """The event log, on which MAINT is trained."""

    target: Behavior  # the behaviour to predict
    exclude: ExclusionMode = "auto"  # which history items are excluded from recommendations
    exclude_behaviors: list[Behavior] = Field(default_factory=list)  # their items are excluded along with purchases


class ItemSource(Source):
    """The catalogue."""

    # Whether an item that is not in the catalogue is unavailable. By default it is inferred from the log's latest rows.
    complete: bool | None = None
    from_log: bool = False  # whether the files are a log, whose rows give the items' titles and prices
    not_for_sale: list[str] = Field(default_factory=list)  # ids that are never recommended, such as postage


class ReviewSource(Source):
    """The ratings and review texts, on which MAMF is trained."""

    scale: tuple[FiniteFloat, FiniteFloat] | None = None  # the lowest and the highest rating

    @field_validator("scale")
    @classmethod
    def _check_scale(cls, scale: tuple[float, float] | None) -> tuple[float, float] | None:
        if scale and scale[0] >= scale[1]:
            raise ValueError(f"the lowest rating must come first; received {list(scale)}")
        return scale
