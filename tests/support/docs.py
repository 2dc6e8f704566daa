"""Reading the examples in docs/."""

import re
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def extract_code_blocks(page, language, prefix=""):
    """Return the code blocks in `language` of a page that start with `prefix`. There must be at least one."""
    markdown = (DOCS_DIRECTORY / page).read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", markdown, re.MULTILINE | re.DOTALL)
    matching_blocks = [block for block in blocks if block.startswith(prefix)]
    assert matching_blocks
    return matching_blocks
