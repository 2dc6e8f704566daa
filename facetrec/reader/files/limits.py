"""Size limits that bound the reader's memory use on any input."""

from collections.abc import Callable

from facetrec.errors import InputError

MAX_LINE_CHARS = 4 << 20  # of a line, or of a row that spans lines; also the size of a block of lines
MAX_LITERAL_CHARS = 256 << 10  # of a line of Python literals, whose parser needs far more memory than JSON's
MAX_TEXT_BYTES = 1 << 20  # of one field
MAX_ID_BYTES = 1 << 10  # of an id, behaviour, rating or timestamp
MAX_CATALOGUE_ID_BYTES = 1 << 30  # of all the ids of a catalogue together
MAX_NESTING_DEPTH = 64  # of JSON values, Parquet structs and category trees
MAX_REJECT_CHARS = 500  # of the text that is kept of a rejected row
MAX_ARCHIVE_DEPTH = 3  # nested archives and compressions
MAX_SHARED_STRINGS_BYTES = 256 << 20  # of a workbook's shared strings, which are held in memory
MAX_XML_TAGS = 400_000  # in a workbook's styles or in one of its rows
MAX_EXPANSION_RATIO = 250  # uncompressed size over compressed size
EXPANSION_ALLOWANCE_BYTES = 32 << 20  # uncompressed size up to which any ratio is accepted


def check_expansion(expanded_bytes: int, stored_bytes: int) -> None:
    """Raise InputError if `stored_bytes` of input expand to more than the limits allow."""
    if expanded_bytes > max(EXPANSION_ALLOWANCE_BYTES, MAX_EXPANSION_RATIO * stored_bytes):
        raise InputError(f"it expands to over {MAX_EXPANSION_RATIO} times its stored size, which is the limit")


class DecompressionLimiter:
    """Counts the bytes that are decompressed from one file, and enforces the expansion limit on their total.

    `get_compressed_bytes` returns how many bytes of the file they came from.
    """

    def __init__(self, get_compressed_bytes: Callable[[], int]) -> None:
        self._get_compressed_bytes = get_compressed_bytes
        self._decompressed_bytes = 0

    def check(self, byte_count: int) -> None:
        """Raise InputError if `byte_count` more bytes would exceed the limit."""
        check_expansion(self._decompressed_bytes + byte_count, self._get_compressed_bytes())

    def add(self, byte_count: int) -> None:
        """Check `byte_count` more bytes, and count them."""
        self.check(byte_count)
        self._decompressed_bytes += byte_count
