"""Decompressing files and opening archives. Formats are detected by magic bytes, not by file extension."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa

from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.files.limits import DecompressionLimiter

PARQUET_MAGIC = b"PAR1"
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_ZIP_ENCRYPTED_FLAG = 1
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_HIDDEN_MEMBER_PATTERN = r"(^|/)(_|\.[^/])"
_HEAD_BYTES = 1 << 20

# The keys of both tables are patterns for a file's first bytes.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
_UNSUPPORTED_FORMAT_MESSAGES = {
    rb"\xd0\xcf\x11\xe0": "it is an .xls workbook, or one with a password; save it as .xlsx or CSV",
    rb"7z\xbc\xaf|Rar!\x1a|(?s:.){257}ustar[\0 ]": "it is a tar, 7z or RAR archive; extract it, or repack it as zip",
}


class ArchiveEntry(NamedTuple):
    """The decompressed content of a file or of an archive's member."""

    name: str  # the member's path, with those of any enclosing members; "" outside an archive
    head: bytes  # the first bytes of `stream`
    stream: IO[bytes]


class WorkbookEntry(NamedTuple):
    """An .xlsx workbook, which is a zip archive whose members are not tables by themselves."""

    name: str
    stream: IO[bytes]
    archive: zipfile.ZipFile
    limiter: DecompressionLimiter


def iter_entries(stream: IO[bytes]) -> Iterator[ArchiveEntry | WorkbookEntry]:
    """Yield the entries of a seekable file. Each stays open until the next is requested.

    A file that is neither compressed nor an archive gives one entry, with `stream` itself.
    """
    file_size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    # A zip file is not read sequentially, so the position doesn't measure how much of it has been consumed.
    limiter = DecompressionLimiter((lambda: file_size) if head.startswith(_ZIP_MAGICS) else stream.tell)
    return _unpack_entry(ArchiveEntry("", head, stream), limiter, depth=0)


def join_entry_names(outer_name: str, inner_name: str) -> str:
    """Return the name of a member or sheet inside the entry `outer_name`."""
    return f"{outer_name}/{inner_name}".removeprefix("/")


def _unpack_entry(
    entry: ArchiveEntry, limiter: DecompressionLimiter, depth: int
) -> Iterator[ArchiveEntry | WorkbookEntry]:
    if depth > limits.MAX_ARCHIVE_DEPTH:
        raise InputError(f"it has more than {limits.MAX_ARCHIVE_DEPTH} levels of compression, which is the limit")
    for magic, message in _UNSUPPORTED_FORMAT_MESSAGES.items():
        if re.match(magic, entry.head):
            raise InputError(message)

    decompress = next((function for magic, function in _DECOMPRESSORS.items() if re.match(magic, entry.head)), None)
    needs_random_access = entry.head.startswith((PARQUET_MAGIC, *_ZIP_MAGICS))
    if decompress:
        yield from _unpack_entry(_make_limited_entry(entry.name, decompress(entry.stream), limiter), limiter, depth + 1)
    elif needs_random_access and not entry.stream.seekable():
        with tempfile.TemporaryFile() as temp_file:
            shutil.copyfileobj(entry.stream, temp_file)
            yield from _unpack_entry(entry._replace(stream=temp_file), limiter, depth)
    elif entry.head.startswith(_ZIP_MAGICS):
        yield from _unpack_zip(entry, limiter, depth)
    else:
        yield entry


def _unpack_zip(
    entry: ArchiveEntry, limiter: DecompressionLimiter, depth: int
) -> Iterator[ArchiveEntry | WorkbookEntry]:
    with zipfile.ZipFile(entry.stream) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.filename)
        # The declared sizes are an upper bound, because zipfile reads no member beyond its declared size.
        limiter.check(sum(member.file_size for member in members))
        _check_zip_support(members)
        if any(member.filename == "xl/workbook.xml" for member in members):
            yield WorkbookEntry(entry.name, entry.stream, archive, limiter)
            return
        for member in members:
            if member.is_dir() or re.search(_HIDDEN_MEMBER_PATTERN, member.filename):
                continue
            with archive.open(member) as stream:
                member_entry = _make_limited_entry(join_entry_names(entry.name, member.filename), stream, limiter)
                yield from _unpack_entry(member_entry, limiter, depth + 1)


def _check_zip_support(members: Sequence[zipfile.ZipInfo]) -> None:
    if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG or member.compress_type not in _ZIP_METHODS for member in members):
        raise InputError("it is a zip file with a password or an unsupported compression method; extract it first")
    if any(member.filename in ("xl/workbook.bin", "META-INF/manifest.xml") for member in members):
        raise InputError("it is an .xlsb or OpenDocument file; save it as .xlsx or CSV")


def _make_limited_entry(name: str, stream: IO[bytes], limiter: DecompressionLimiter) -> ArchiveEntry:
    buffered_stream = io.BufferedReader(_LimitedStream(stream, limiter), _HEAD_BYTES)
    return ArchiveEntry(name, buffered_stream.peek(_HEAD_BYTES), buffered_stream)


class _LimitedStream(io.RawIOBase):
    """Reads from a decompressing stream, and counts the bytes towards the expansion limit."""

    def __init__(self, stream: IO[bytes], limiter: DecompressionLimiter) -> None:
        self._stream = stream
        self._limiter = limiter

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._limiter.add(len(data))
        buffer[: len(data)] = data
        return len(data)
