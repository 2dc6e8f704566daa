"""`facetrec init`."""

from pathlib import Path
from typing import Annotated

import typer

from facetrec.cli.app import app, convert_write_errors
from facetrec.console import console
from facetrec.errors import InputError

# The option that sets each of the config keys in `InputError.config_keys`.
_OPTIONS_BY_CONFIG_KEY = {
    "columns": "--column NAME=SOURCE_COLUMN",
    "columns.sequence": "--column sequence=",
    "header": "--header",
    "behavior": "--behavior",
    "encoding": "--encoding",
    "time_format": "--time-format",
    "missing": "--missing NAME=TEXT",
    "scale": "--scale LOW,HIGH",
    "each": "--each",
    "parts": "--part",
    "multiline": "--no-multiline or --multiline",
}


@app.command("init")
def init_config(
    files: Annotated[list[str], typer.Argument(help="Events, reviews and catalogue: files, directories or globs.")],
    target: Annotated[str | None, typer.Option(help="The behaviour to predict. With ratings alone, a rating.")] = None,
    output: Annotated[Path, typer.Option(help="The config to write.")] = Path("facetrec.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace the config if it exists.")] = False,
    column: Annotated[
        list[str] | None, typer.Option(help="NAME=SOURCE_COLUMN, such as user=buyer. Repeatable.")
    ] = None,
    header: Annotated[str, typer.Option(help="The columns of files without a header: user,item,...")] = "",
    behavior: Annotated[str | None, typer.Option(help="The behaviour of a log without that column.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The text encoding if not UTF-8, such as cp1252.")] = None,
    time_format: Annotated[str | None, typer.Option(help="A strptime pattern, such as '%d/%m/%Y %H:%M'.")] = None,
    missing: Annotated[
        list[str] | None, typer.Option(help="NAME=TEXT for a text that means no value, such as rating=0. Repeatable.")
    ] = None,
    scale: Annotated[str, typer.Option(help="The lowest and the highest rating, such as 0,10.")] = "",
    each: Annotated[str | None, typer.Option(help="A list column to explode into one row per element.")] = None,
    part: Annotated[list[str] | None, typer.Option(help="A sheet, or an entry of an archive. Repeatable.")] = None,
    multiline: Annotated[bool | None, typer.Option(help="Whether a quoted field may span lines.")] = None,
) -> None:
    """Infer a config from data files, and write it."""
    from pydantic import ValidationError
    from upath import UPath

    from facetrec.autoconfig.generator import generate_config
    from facetrec.config.config import get_validation_message
    from facetrec.config.sources import ReadOptions, ReviewSource
    from facetrec.store.overwrite_check import check_output_is_not_input

    if output.suffix not in (".yaml", ".yml"):  # an input directory may contain the config that is being replaced
        check_output_is_not_input(output, None, *files)
    if output.exists() and not force:
        raise InputError(f"{output} exists; pass --force to replace it, or another --output.")
    try:
        options = ReadOptions(
            columns=_parse_column_options(column),
            missing=_group_values_by_name(missing),
            each=each,
            parts=part or [],
            multiline=multiline,
            header=[name.strip() for name in header.split(",")] if header else [],
            behavior=behavior,
            encoding=encoding,
            time_format=time_format,
        )
        rating_scale = ReviewSource(path=[], scale=scale.split(",") if scale else None).scale
        config_text = generate_config(files, options, target, UPath(output).absolute().parent, rating_scale)
    except ValidationError as error:
        details = error.errors()[0]
        message = get_validation_message(details)
        raise InputError(f"Can't use {details['input']!r} for {details['loc'][0]}: {message}.") from error
    except OSError as error:
        raise InputError(f"Can't read the files: {error}.") from error
    except InputError as error:
        flags = [flag for key, flag in _OPTIONS_BY_CONFIG_KEY.items() if key in error.config_keys]
        if not flags:
            raise
        message = f"{error} With `init`, that is {' or '.join(flags)}."
        raise InputError(message, config_keys=error.config_keys) from error
    with convert_write_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(config_text, encoding="utf-8")
    console.print(f"{config_text}\nWrote {output}. Next: facetrec check {output}")


def _parse_column_options(arguments: list[str] | None) -> dict[str, str | list[str]]:
    """Return the `columns` key for the --column options. "NAME=" gives [], which disables the column."""
    columns: dict[str, str | list[str]] = {}
    for name, source_columns in _group_values_by_name(arguments).items():
        if source_columns == [""]:
            columns[name] = []
        else:
            columns[name] = source_columns[0] if len(source_columns) == 1 else source_columns
    return columns


def _group_values_by_name(arguments: list[str] | None) -> dict[str, list[str]]:
    """Return the values of repeated NAME=VALUE arguments, by name."""
    values_by_name: dict[str, list[str]] = {}
    for argument in arguments or []:
        name, _, value = argument.partition("=")
        values_by_name.setdefault(name, []).append(value)
    return values_by_name
