"""`facetrec check`."""

from typing import Annotated

import typer

from facetrec.cli.app import ConfigFile, app, convert_write_errors
from facetrec.console import console

_LABEL_WIDTH = 12


@app.command("check")
def check_data(
    config_file: ConfigFile,
    rows: Annotated[int, typer.Option(min=1, help="Stop after about this many rows of each log.")] = 5_000_000,
    rejects: Annotated[str | None, typer.Option(help="Write the rejected and skipped rows to this CSV file.")] = None,
) -> None:
    """Read and validate the data, and print its columns and statistics."""
    from upath import UPath

    from facetrec.autoconfig.profiler import DataProfile
    from facetrec.config.config import Config
    from facetrec.reader.parsing.rejects import write_rejects
    from facetrec.schema.columns import EVENTS, ITEMS, REVIEWS
    from facetrec.store.overwrite_check import check_output_is_not_input

    config = Config.load(config_file)
    if rejects:
        check_output_is_not_input(rejects, config, config_file)
    sources = {EVENTS: config.events, REVIEWS: config.reviews, ITEMS: config.items}
    profiles = {table.name: DataProfile(source, table, max_rows=rows) for table, source in sources.items() if source}
    catalogue_profile = profiles.get(ITEMS.name)
    log_profiles = [profile for profile in profiles.values() if profile is not catalogue_profile]

    for table_name, profile in profiles.items():
        console.print(table_name, style="bold")
        for label, text in profile.describe(catalogue_profile):
            _print_entry(label, text)
    if rejects:
        with convert_write_errors(rejects):
            write_rejects((profile.rejects for profile in profiles.values()), UPath(rejects))
    for profile in profiles.values():
        profile.validate()
    if catalogue_profile and log_profiles:
        _print_entry("complete", catalogue_profile.describe_completeness(log_profiles))
    elif catalogue_profile:
        console.print("To train a model, add `events` or `reviews`.")


def _print_entry(label: str, text: str) -> None:
    """Print `label` and `text` in two columns. `text` may have several lines."""
    prefix = f"  {label:{_LABEL_WIDTH}}"
    console.print(prefix + text.replace("\n", "\n" + " " * len(prefix)))
