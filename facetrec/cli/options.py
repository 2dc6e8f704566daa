"""The options that `score` and `recommend` share, and their conversion to a request."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from facetrec.console import console
from facetrec.errors import InputError

if TYPE_CHECKING:
    from facetrec.serving.client.request import SignatureRequest

LAST_EVENT = "last-event"

KOption = Annotated[int, typer.Option("--k", help="The number of items in each list.")]
QueryTimeOption = Annotated[
    str | None,
    typer.Option(
        "--at",
        metavar="TIME",
        help=f"The time of the query; by default, the end of the log. `{LAST_EVENT}` is each user's latest event.",
    ),
]
ExcludeOption = Annotated[
    str | None, typer.Option(help="auto, none, bought or seen; by default the config's, which defaults to auto.")
]
BlockOption = Annotated[str | None, typer.Option(metavar="FILE", help="Exclude the items in its `item` column.")]
AllowOption = Annotated[str | None, typer.Option(metavar="FILE", help="Recommend only the items in its `item` column.")]
CategoryOption = Annotated[list[str] | None, typer.Option(help="Recommend only from this category. Repeatable.")]
BrandOption = Annotated[list[str] | None, typer.Option(help="Recommend only this brand. Repeatable.")]
PriceOption = Annotated[float | None, typer.Option(help="Recommend only items with a known price within this limit.")]
MaxPerCategoryOption = Annotated[int | None, typer.Option(help="The maximum number of one category's items in a list.")]
MaxPerBrandOption = Annotated[int | None, typer.Option(help="The maximum number of one brand's items in a list.")]


class FilterArguments(NamedTuple):
    """The values of the filter options. None means that the option was not passed."""

    exclude: str | None
    block_file: str | None
    allow_file: str | None
    categories: list[str] | None
    brands: list[str] | None
    min_price: float | None
    max_price: float | None
    max_per_category: int | None
    max_per_brand: int | None


def build_request(
    model: str, k: int, filters: FilterArguments, query_time: str | None = None, signature: str = "recommend_at"
) -> "SignatureRequest":
    """Return the top-k request for a command's arguments. It has a `now` only if `query_time` is a time."""
    from facetrec.serving.batch.inputs import read_ids
    from facetrec.serving.client.request import SignatureRequest

    return SignatureRequest.create_top_k(
        model,
        k,
        signature,
        blocked=read_ids(filters.block_file, "item") if filters.block_file else None,
        allowed=read_ids(filters.allow_file, "item") if filters.allow_file else None,
        now=None if query_time is None or query_time == LAST_EVENT else _parse_query_time(query_time),
        categories=filters.categories or None,
        brands=filters.brands or None,
        min_price=filters.min_price,
        max_price=filters.max_price,
        exclude=filters.exclude,
        max_per_category=filters.max_per_category,
        max_per_brand=filters.max_per_brand,
    )


def print_skipped_event_count(event_count: int) -> None:
    """Print a notice if any events had a behaviour that is not in the live model's vocabulary."""
    if event_count:
        console.print(f"{event_count:,} events were skipped, because the live model wasn't trained on their behaviour.")


def _parse_query_time(text: str) -> int:
    """Return the value of `--at` in epoch seconds."""
    import pyarrow as pa

    from facetrec.reader.parsing.timestamps import TimestampParser

    message = f"--at takes a time such as 2024-01-31T14:05, epoch seconds or {LAST_EVENT}; received {text!r}."
    try:
        epoch_seconds = TimestampParser(None).parse(pa.array([text]))[0]
    except InputError as error:  # the order of day and month is ambiguous
        raise InputError(message) from error
    if not epoch_seconds > 0:  # NaN if it could not be parsed
        raise InputError(message)
    return int(epoch_seconds)
