import csv

import pyarrow as pa
import pytest
from upath import UPath

from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.parsing.rejects import check_rejected, escape_formulas, write_rejects
from facetrec.schema.columns import EVENTS, REJECTS_SCHEMA


def make_rejects(*texts):
    rows = [{"source": "a.csv", "row": 7, "reason": "time out of range", "text": text} for text in texts]
    return pa.Table.from_pylist(rows, REJECTS_SCHEMA)


def test_exceeding_max_rejected_raises_with_examples_and_a_hint():
    source = Source(path="a.csv")
    check_rejected(source, EVENTS, row_count=100, rejected_count=2, examples=make_rejects("x"))
    message = r"(?s)3 of 100 rows.*a.csv, row 7: time out of range: 'x\\x1b'.*`time_format`"
    with pytest.raises(InputError, match=message) as raised:
        check_rejected(source, EVENTS, row_count=100, rejected_count=3, examples=make_rejects("x\x1b"))
    assert raised.value.config_keys == ("time_format",)


@pytest.mark.parametrize("row_count", [0, 5])
def test_no_usable_row_raises_whatever_max_rejected_is(row_count):
    source = Source(path="a.csv", max_rejected=1)
    with pytest.raises(InputError):
        check_rejected(source, EVENTS, row_count, rejected_count=row_count, examples=make_rejects())


def test_rejects_file_escapes_formulas(tmp_path):
    formulas = ["=1+1", " +1", "-1+1", "@SUM(A1)", "\t=1"]
    file = UPath(tmp_path / "rejects.csv")
    write_rejects([make_rejects(*formulas), make_rejects(), make_rejects("a,b;=1")], file)
    with file.open(newline="") as stream:
        assert [row["text"] for row in csv.DictReader(stream)] == [f"'{text}" for text in formulas] + ["a,b;'=1"]


def test_signed_numbers_are_not_escaped():
    safe_values = ["-5", "+1.5", "-1e-3", "-.5", "a", None]
    formulas = ["-5+A1", "-5\n=1", "-", "=5"]
    escaped_values = escape_formulas(pa.chunked_array([safe_values, formulas])).to_pylist()
    assert escaped_values == [*safe_values, "'-5+A1", "'-5\n'=1", "'-", "'=5"]
