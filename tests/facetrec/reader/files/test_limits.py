import bz2
import gzip
import io
import json
import lzma
import struct
import subprocess
import sys
import zipfile
from functools import partial

import openpyxl
import pyarrow as pa

from facetrec.schema.columns import REVIEWS
from tests.support.table_files import encode_parquet, encode_zip, save_workbook

HEADER = "user,item,rating,review\n"
BLANK_LINE = " " * 999 + "\n"
EXPANSION_MESSAGE = "expands to over 250 times"
# Prints, for each file, its row count or its error.
MEMORY_LIMITED_READER = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
from upath import UPath
from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.parsing.converter import read_file
from facetrec.schema.columns import REVIEWS
for path in sys.argv[1:]:
    source = Source(path=path, each="lines" if open(path, "rb").read(8) == b'{"lines"' else None)
    try:
        print(sum(len(batch.rows) for batch in read_file(UPath(path), source, REVIEWS)), "rows")
    except InputError as error:
        print(error)
"""


def make_compression_bomb(prefix, repeated_text, compress=gzip.compress):
    """Return concatenated compressed streams that expand to `prefix` and 4 GiB of `repeated_text`."""
    repeat_count = (4 << 20) // len(repeated_text)
    return compress(prefix.encode()) + compress(repeated_text.encode() * repeat_count) * 1024


def set_declared_size(archive, size):
    """Return a zip file whose last member declares another uncompressed size."""
    offset = archive.rindex(b"PK\x01\x02") + 24
    return archive[:offset] + struct.pack("<I", size) + archive[offset + 4 :]


def make_workbook(rows_xml):
    """Return a workbook with `rows_xml` below its header row."""
    workbook = openpyxl.Workbook()
    workbook.active.append(HEADER.strip().split(","))
    with zipfile.ZipFile(io.BytesIO(save_workbook(workbook))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    sheet_name = "xl/worksheets/sheet1.xml"
    members[sheet_name] = members[sheet_name].replace(b"</sheetData>", rows_xml.encode() + b"</sheetData>")
    return encode_zip(members)


def test_input_over_a_limit_raises_within_one_gigabyte_of_memory(tmp_path):
    record_start = '{"user": "u", "item": "a", "rating": 3, "x": '
    repeated_strings = pa.DictionaryArray.from_arrays([0] * 10_000, ["x" * 1_000_000])
    cell_xml = '<c r="%s" t="inlineStr"><is><t>x</t></is></c>'
    large_zip = encode_zip({"log.csv": HEADER + BLANK_LINE * 40_000})
    nested_archive = gzip.compress(encode_zip({"a": encode_zip({"b": gzip.compress(HEADER.encode())})}))
    long_list_record = {"lines": ["a"] * 100_000, "user": "u", "rating": 3, "review": "x" * 10**6}
    compressors = (bz2.compress, partial(lzma.compress, preset=0), partial(pa.compress, codec="zstd", asbytes=True))
    cases = [
        *[(make_compression_bomb(HEADER, BLANK_LINE, compress), EXPANSION_MESSAGE) for compress in compressors],
        (large_zip, EXPANSION_MESSAGE),
        (set_declared_size(large_zip, 1000), "Bad CRC"),
        (encode_zip({"log.csv.gz": make_compression_bomb(HEADER, BLANK_LINE)}), EXPANSION_MESSAGE),
        (nested_archive, "more than 3 levels of compression"),
        (set_declared_size(make_workbook(""), 2**32 - 2), EXPANSION_MESSAGE),
        (make_workbook(f"<row>{'<c/>' * 7_000_000}</row>"), "over 400,000 tags"),
        (make_workbook(BLANK_LINE * 40_000), EXPANSION_MESSAGE),
        (make_workbook(f'<row r="{10**12}">{cell_xml % "A2"}</row>'), "more than 1,048,576 rows"),
        (make_workbook(f"<row>{cell_xml % 'XFD2'}</row>" * 10_000), EXPANSION_MESSAGE),
        (json.dumps(long_list_record).encode(), EXPANSION_MESSAGE),
        (make_compression_bomb(HEADER, "x"), "a line is longer than the limit"),
        (make_compression_bomb(HEADER + 'u,a,3,"', "x" * 999 + "\n"), "quote on line 2 is not closed"),
        (make_compression_bomb(HEADER, BLANK_LINE), EXPANSION_MESSAGE),
        (make_compression_bomb('[{"user": [', '"' + "x" * 999 + '",\n'), "characters long"),
        ((record_start + "[" * 100_000).encode(), "nests deeper"),
        (("[" + record_start + "[" * 100_000).encode(), "nests deeper"),
        ((record_start.replace('"', "'") + "[" * 65 + "]" * 65 + "}").encode(), "nests deeper"),
        (
            encode_parquet({"user": repeated_strings, "item": repeated_strings, "rating": [3] * 10_000}),
            EXPANSION_MESSAGE,
        ),
        ((record_start + '"' + "[" * 1000 + '", "y": ' + "[" * 63 + "]" * 63 + "}").encode(), "1 rows"),
    ]
    paths = [tmp_path / str(index) for index in range(len(cases))]
    for path, (content, _) in zip(paths, cases, strict=True):
        path.write_bytes(content)

    command = [sys.executable, "-c", MEMORY_LIMITED_READER, *paths]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    for output_line, (_, expected) in zip(process.stdout.splitlines(), cases, strict=True):
        assert expected in output_line


def test_field_over_its_limit_rejects_only_its_row(read_content):
    lines = [f"{'u' * 1025},a,3,\n", f"u,a,3,{'x' * (2**20 + 1)}\n", f'{"u" * 1024},a,3,"{"x" * 2**20}"\n']
    rows, rejects = read_content(HEADER + "".join(lines), REVIEWS)
    assert len(rows) == 1
    assert rejects == [(2, "user too long"), (3, "review too long")]
