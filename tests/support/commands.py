"""Running facetrec's commands in the test process, and reading their output files."""

import pandas as pd
from typer.testing import CliRunner

from facetrec.cli.app import app


def invoke_command(*arguments):
    """Run `facetrec ARGUMENTS...` and return what it printed. An `InputError` propagates."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def read_csv(path):
    """Read a CSV file, with user and item ids as strings."""
    return pd.read_csv(path, dtype={"user": str, "item": str})
