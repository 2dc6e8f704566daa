"""Decoding text in blocks of whole lines.

A block holds the lines that end within a fixed byte range, so a reader can seek to any block.
"""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from facetrec.errors import InputError
from facetrec.reader.files import limits

_BYTE_ORDER_MARK = "\ufeff"
_SEEKABLE_ENCODING_PATTERN = "utf-8|ascii|iso8859|cp125"  # in these, the byte 0x0A is always a line feed


class LineBlock(NamedTuple):
    block_index: int
    text: str  # lines joined by "\n", without a final one
    is_last: bool
    follows_seek: bool  # the blocks before it were skipped, and it lacks its first line


def iter_line_blocks(stream: IO[bytes], encoding: str, skip_to: int = 0) -> Iterator[LineBlock]:
    """Yield the first block, which holds the header, and then the blocks from index `skip_to` on."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    code_unit_bytes = len("\n\n".encode(encoding)) - len("\n".encode(encoding))  # the difference omits any BOM
    block_bytes = limits.MAX_LINE_CHARS * code_unit_bytes
    data = stream.read(block_bytes)
    partial_line = ""
    for block_index in itertools.chain([0], itertools.count(max(skip_to, 1))):
        follows_seek = block_index == skip_to and skip_to > 1
        if follows_seek:
            stream.seek(skip_to * block_bytes)
            _, line_feed, data = stream.read(block_bytes).partition(b"\n")
            if not line_feed:
                raise InputError(f"no line starts in block {skip_to}")
            decoder.reset()
            partial_line = ""

        next_data = stream.read(block_bytes)
        is_last = not next_data
        text = partial_line + decoder.decode(data, final=is_last)
        _check_first_line_length(text)
        end = len(text) if is_last else text.rfind("\n") + 1
        partial_line = text[end:]
        text = text[:end]
        data = next_data
        if text or follows_seek:
            text = _clean_text(text)
            yield LineBlock(block_index, text, is_last, follows_seek)
        if is_last:
            return


def can_skip_blocks(head: bytes, encoding: str) -> bool:
    """Return whether a file that starts with `head` can be decoded from any line feed on."""
    return b"\n" in head and bool(re.match(_SEEKABLE_ENCODING_PATTERN, codecs.lookup(encoding).name))


def _check_first_line_length(text: str) -> None:
    """Check the only line that can exceed the limit: the one that began in an earlier block."""
    if len(text) > limits.MAX_LINE_CHARS and text.find("\n", 0, limits.MAX_LINE_CHARS + 1) < 0:
        raise InputError(f"a line is longer than the limit of {limits.MAX_LINE_CHARS:,} characters")


def _clean_text(text: str) -> str:
    """Remove the final line feed, the byte-order marks of concatenated files, and the NULs of fixed-width exports."""
    text = text.removesuffix("\n").removeprefix(_BYTE_ORDER_MARK)
    return text.replace(f"\n{_BYTE_ORDER_MARK}", "\n").replace("\0", "")
