"""Prevents a command from overwriting one of its inputs."""

import os
from collections.abc import Iterator
from contextlib import suppress

from upath import UPath

from facetrec.buckets import translate_bucket_errors
from facetrec.config.config import Config
from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.files.paths import list_files


def check_output_is_not_input(
    output: str | os.PathLike[str], config: Config | None, *other_inputs: str | os.PathLike[str] | None
) -> None:
    """Raise InputError if `output` is one of the config's input files or of `other_inputs`, or a link to one."""
    output_file = UPath(output).absolute()
    with translate_bucket_errors(output_file):
        if not output_file.is_file():
            return
    input_patterns = [str(path) for path in other_inputs if path]
    if config:
        input_patterns += _list_input_patterns(config)
    for input_file in _expand_patterns(input_patterns, output_file.protocol):
        if _is_same_file(input_file, output_file):
            raise InputError(f"{output} is an input, so it can't be the output.")


def _list_input_patterns(config: Config) -> list[str]:
    patterns = [config.erase] if config.erase else []
    for source in filter(None, (config.events, config.reviews, config.items)):
        patterns += [source.path] if isinstance(source.path, str) else source.path
    return patterns


def _expand_patterns(patterns: list[str], output_protocol: str) -> Iterator[UPath]:
    """Yield the existing files that match `patterns` and could be on the output's file system."""
    for pattern in patterns:
        if "://" in pattern and UPath(pattern).protocol not in (output_protocol, "file"):
            continue  # it can't be the output, and this machine may have no credentials for that bucket
        with suppress(InputError):  # a missing input is not an error here, since the command may not need it
            yield from list_files(Source(path=pattern))


def _is_same_file(first: UPath, second: UPath) -> bool:
    if first == second:
        return True
    are_local = not first.protocol and not second.protocol
    return are_local and os.path.samefile(str(first), str(second))
