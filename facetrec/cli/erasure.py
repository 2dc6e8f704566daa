"""`facetrec restore`, and the summary of erasures that `run` and `refresh` print."""

from typing import TYPE_CHECKING, Annotated

import typer

from facetrec.cli.app import ConfigFile, app
from facetrec.console import console

if TYPE_CHECKING:
    from facetrec.config.config import Config

_MAX_PRINTED_IDS = 100


@app.command("restore")
def restore_erased_users(
    config_file: ConfigFile, users: Annotated[list[str], typer.Argument(metavar="USER...", help="The erased ids.")]
) -> None:
    """Use the data of erased users again. Removing them from the `erase` list is not enough."""
    from facetrec.components.push.erasure import restore_users
    from facetrec.config.config import Config
    from facetrec.store.io.lock import lock_root
    from facetrec.store.layout import RootLayout

    config = Config.load(config_file)
    with lock_root(RootLayout(config.root)):
        restore_users(config, users)
    console.print(f"Restored {', '.join(map(repr, users))}. The next `run` or `refresh` reads their exported rows.")


def print_erasure_summary(config: "Config") -> None:
    """Print how many ids of the `erase` list have matched, and those that have not. Prints nothing without erasures."""
    from facetrec.components.push.erasure import summarize_erasures

    erased_count, listed_count, unmatched_ids = summarize_erasures(config)
    if not erased_count:
        return
    matched_count = listed_count - len(unmatched_ids)
    console.print(f"Erasure: {matched_count:,} of {listed_count:,} listed ids matched; {erased_count:,} erased in all.")
    if unmatched_ids:
        omitted_count = len(unmatched_ids) - _MAX_PRINTED_IDS
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        console.print(f"No user or session matched {', '.join(map(repr, unmatched_ids[:_MAX_PRINTED_IDS]))}{suffix}.")
