"""The console that commands print their results to."""

from rich.console import Console

# Markup, highlighting and emoji codes are off, so that ids and titles print unchanged.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
