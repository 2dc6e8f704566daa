"""`facetrec score` and `facetrec histories`, which run Beam jobs over all users or items."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from facetrec.cli import options
from facetrec.cli.app import ConfigFile, ModelName, app, suppress_library_output
from facetrec.console import console
from facetrec.errors import InputError

if TYPE_CHECKING:
    from facetrec.serving.batch.job import BatchJob


class ListType(StrEnum):
    USERS = "users"
    SIMILAR = "similar"
    TOGETHER = "together"


_ITEM_SIGNATURES = {ListType.SIMILAR: "similar_filtered", ListType.TOGETHER: "together"}

OutputOption = Annotated[
    str, typer.Option(help="A file, whose suffix gives the format, or a new directory for Parquet shards.")
]


@app.command("score")
def score_batch(
    config_file: ConfigFile,
    output: OutputOption,
    model: ModelName = None,
    users: Annotated[str | None, typer.Option(metavar="FILE", help="Only the users in its `user` column.")] = None,
    pairs: Annotated[str | None, typer.Option(metavar="FILE", help="Rate its `user`, `item` pairs instead.")] = None,
    lists: Annotated[
        ListType, typer.Option(help="Recommendations for each user, or similar or bought-together items for each item.")
    ] = ListType.USERS,
    k: options.KOption = 10,
    query_time: options.QueryTimeOption = None,
    exclude: options.ExcludeOption = None,
    block: options.BlockOption = None,
    allow: options.AllowOption = None,
    category: options.CategoryOption = None,
    brand: options.BrandOption = None,
    min_price: options.PriceOption = None,
    max_price: options.PriceOption = None,
    max_per_category: options.MaxPerCategoryOption = None,
    max_per_brand: options.MaxPerBrandOption = None,
) -> None:
    """Write the top items for every user or item, or ratings for given pairs, as .csv, .parquet or .jsonl."""
    from facetrec.config.config import Config
    from facetrec.store.overwrite_check import check_output_is_not_input

    with suppress_library_output():
        from facetrec.serving.batch import scoring

    config = Config.load(config_file)
    check_output_is_not_input(output, None, config_file, block, allow)
    filters = options.FilterArguments(
        exclude, block, allow, category, brand, min_price, max_price, max_per_category, max_per_brand
    )
    if lists in _ITEM_SIGNATURES:
        if users or pairs or query_time or exclude:
            raise InputError(f"--lists {lists} is for items, so it can't go with --users, --pairs, --at or --exclude.")
        model = config.select_model(model)
        request = options.build_request(model, k, filters, signature=_ITEM_SIGNATURES[lists])
        job = scoring.score_items(config, model, request, output)
    elif pairs is not None:
        if users or query_time or any(filters):
            raise InputError("--pairs rates every pair in its file, so it can't go with --users, --at or a filter.")
        job = scoring.score_pairs(config, config.select_model(model or "mamf"), pairs, output)
    else:
        model = config.select_model(model)
        request = options.build_request(model, k, filters, query_time)
        job = scoring.score_users(config, model, request, output, users, at_log_end=query_time is None)
    _print_job_summary(job)


@app.command("histories")
def write_histories(
    config_file: ConfigFile,
    output: OutputOption,
    length: Annotated[int, typer.Option(min=1, help="The number of latest events, besides all purchases.")] = 200,
) -> None:
    """Write users' recent histories for a key-value store, as .jsonl or .parquet."""
    from facetrec.config.config import Config

    with suppress_library_output():
        from facetrec.serving.batch.history_export import export_histories

    _print_job_summary(export_histories(Config.load(config_file), output, length))


def _print_job_summary(job: "BatchJob") -> None:
    if job.rejected_row_count:
        console.print(f"{job.rejected_row_count:,} input rows can't be used; `facetrec check` gives the reasons.")
    options.print_skipped_event_count(job.skipped_event_count)
    console.print(f"Wrote {job.output.row_count:,} rows to {job.output.path}.")
