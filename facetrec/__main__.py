"""The entry point of `python -m facetrec`."""

from facetrec.cli import main

main()
