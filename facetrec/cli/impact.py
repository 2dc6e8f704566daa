"""`facetrec impact`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from facetrec.cli.app import ConfigFile, app, convert_write_errors
from facetrec.console import console
from facetrec.errors import InputError


@app.command("impact")
def report_impact(
    config_file: ConfigFile,
    split: Annotated[str | None, typer.Option(help="The id of a traffic split; by default the latest.")] = None,
    output: Annotated[str | None, typer.Option(help="The HTML page; by default impact.html under the root.")] = None,
) -> None:
    """Show the clicks, purchases and revenue after the shop API's recommendations, by variant and placement."""
    from upath import UPath

    from facetrec.config.config import Config
    from facetrec.serving.shop.impact.summary import ImpactSummary
    from facetrec.store.io.atomic import write_atomically
    from facetrec.store.layout import RootLayout
    from facetrec.store.overwrite_check import check_output_is_not_input

    config = Config.load(config_file)
    page_file = UPath(output).absolute() if output else RootLayout(config.root).root / "impact.html"
    check_output_is_not_input(str(page_file), config, config_file)
    if page_file.is_dir():
        raise InputError(f"--output must name a file, and {page_file} is a directory.")
    summary = ImpactSummary.from_logs(config, split)

    console.print(summary.title, *(sentence for _, sentence in summary.verdicts), sep="\n")
    for table in summary.tables:
        console.print(f"\n{table.title}", style="bold")
        _print_aligned_rows([table.header, *table.rows])
    console.print("", *summary.notes, sep="\n")
    with convert_write_errors(page_file), write_atomically(page_file) as staged_file:
        staged_file.write_text(summary.render_html(), encoding="utf-8")
    console.print(f"Wrote {page_file}.")


def _print_aligned_rows(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` in left-aligned columns. Unlike a Rich table, this truncates no number in a narrow terminal."""
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        console.print("  ".join(map(str.ljust, row, column_widths)).rstrip())
