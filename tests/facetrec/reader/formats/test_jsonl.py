import json

import pytest

from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.schema.columns import MISSING_TIMESTAMP, REVIEWS
from tests.support.table_files import encode_jsonl


def test_numbers_keep_their_digits(read_content):
    line = '{"user": 123456789012345678901234, "item": %s, "rating": "4"}\n'
    rows, _ = read_content(line % "1e5" + line % "12.0", REVIEWS)
    assert [row[:3] for row in rows] == [("123456789012345678901234", "1e5", 4), ("123456789012345678901234", "12", 4)]


def test_malformed_lines_are_rejected_and_never_executed(read_content, tmp_path):
    marker_file = tmp_path / "executed"
    lines = [
        "// a comment",
        '{"user": "u", "item": "a", "rating": 3, "review": "half \\ud83d"},',
        "",
        f"{{'user': open({str(marker_file)!r}, 'w'), 'item': 'a', 'rating': 3}}",
        '{"user": null, "item": "a", "rating": 3}',
        '{"user": "u", "item": ["a", "b"], "rating": 3}',
        '{"user": "u", "item": "a", "rat',
    ]
    rows, rejects = read_content("\n".join(lines), REVIEWS)
    malformed = "not a JSON object"
    assert rows == [("u", "a", 3, MISSING_TIMESTAMP, "half ?")]
    assert rejects == [(1, malformed), (4, malformed), (5, "no user"), (6, "item is a list"), (7, malformed)]
    assert not marker_file.exists()


@pytest.mark.parametrize(
    "encode", [encode_jsonl, lambda records: json.dumps(records, indent=2)], ids=["lines", "indented"]
)
def test_key_may_first_appear_in_a_later_block(read_content, monkeypatch, encode):
    monkeypatch.setattr(limits, "MAX_LINE_CHARS", 100)
    records = [{"user": "u", "item": str(index), "rating": 3} for index in range(50)]
    records[30]["review"] = "late"
    rows, _ = read_content(encode(records), REVIEWS)
    assert [(row[1], row[4]) for row in rows] == [(record["item"], record.get("review", "")) for record in records]


def test_truncated_array_raises(read_content):
    with pytest.raises(InputError, match="not valid JSON"):
        read_content('[{"user": "u", "item": "a", "rating": 3}, {"user": "v"', REVIEWS)
