"""The command line.

Importing a command module registers its commands with `app`. Slow imports are made inside each command, so that
`--help`, `init` and `check` never load TensorFlow, TFX or Beam.
"""

import gc
import sys

from facetrec.cli import check, erasure, experiments, impact, init, kubeflow, recommend, run, score, serve, versions  # noqa: F401
from facetrec.cli.app import app
from facetrec.errors import InputError

EXIT_CODE_INPUT_ERROR = 2


def main() -> None:
    """Run the command in `sys.argv`. An `InputError` is printed without a traceback."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # by default, garbage collection takes a fifth of the time to import TensorFlow and TFX
    try:
        app(prog_name="facetrec")
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_CODE_INPUT_ERROR)
    finally:
        # Objects that a traceback kept alive, such as a partly written file, may raise in their finalizers at exit.
        # Those errors would be printed below the message.
        sys.unraisablehook = lambda _: None
