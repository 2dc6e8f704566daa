import csv
import gzip
import io

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.schema.columns import ITEMS, REVIEWS, USER, TableSpec

TIMESTAMP = 1_700_000_000
HEADER = "user,item,rating,timestamp,review\n"
FIRST_LINE = f"007,a,4.5,{TIMESTAMP},très bon\n"
SECOND_LINE = f"NA,b,2,{TIMESTAMP},poor\n"
CONTENT = HEADER + FIRST_LINE + SECOND_LINE
EXPECTED_ROWS = [("007", "a", 4.5, TIMESTAMP, "très bon"), ("NA", "b", 2, TIMESTAMP, "poor")]


def map_lines(transform):
    return "".join(f"{transform(line)}\n" for line in CONTENT.splitlines())


DIALECTS = {
    "gzip": gzip.compress(CONTENT.encode()),
    "semicolons": CONTENT.replace(",", ";"),
    "tabs": CONTENT.replace(",", "\t"),
    "pipes": CONTENT.replace(",", "|"),
    "decimal comma": CONTENT.replace(",", ";").replace(".", ","),
    "quoted decimal comma": CONTENT.replace("4.5", '"4,5"'),
    "exponent": CONTENT.replace("4.5", "4.5E+00"),
    "full-width digits": CONTENT.replace("4.5", "４．５"),
    "byte-order mark": "\ufeff" + CONTENT,
    "byte-order mark before a quote": '\ufeff"user"' + CONTENT.removeprefix("user"),
    "crlf": CONTENT.replace("\n", "\r\n"),
    "cr": CONTENT.replace("\n", "\r"),
    "mixed line endings": CONTENT.replace("\n", "\r\n", 1),
    "no final newline": CONTENT.removesuffix("\n"),
    "upper-case header": HEADER.upper() + FIRST_LINE + SECOND_LINE,
    "spaces in header": HEADER.replace(",", " ,") + FIRST_LINE + SECOND_LINE,
    "aliases": "Customer ID,product_id,Stars,created-at,reviewText\n" + FIRST_LINE + SECOND_LINE,
    "title rows": 'Reviews, by user\n"Exported: 3 May"\n\n' + CONTENT,
    "column group row": "who,what,,,\n" + CONTENT,
    "sep line": "sep=;\n" + CONTENT.replace(",", ";"),
    "empty rows": "\n" + HEADER + "\n" + FIRST_LINE + "  \n,,,,\n" + SECOND_LINE + "\n\n",
    "all quoted": map_lines(lambda line: '"' + line.replace(",", '","') + '"'),
    "space after delimiter": CONTENT.replace(",", ", ").replace("poor", '"poor"'),
    "trailing delimiter": map_lines(lambda line: line + ","),
    "trailing delimiter only in rows": CONTENT.replace("poor", "poor,,"),
    "reversed columns": map_lines(lambda line: ",".join(reversed(line.split(",")))),
    "index column": "," + HEADER + "0," + FIRST_LINE + "1," + SECOND_LINE,
    "line break in a name": map_lines(lambda line: '"a\nb",' + line),
    "decomposed accents": CONTENT.replace("è", "e\u0300"),
    "no-break space": CONTENT.replace(" ", "\xa0"),
    "NUL padding": CONTENT.replace("poor", "poor\0\0"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_rows(read_content, dialect):
    assert read_content(DIALECTS[dialect], REVIEWS) == (EXPECTED_ROWS, [])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_require_the_encoding_option(read_content, encoding):
    with pytest.raises(InputError, match="`encoding`") as raised:
        read_content(CONTENT.encode(encoding), REVIEWS)
    assert raised.value.config_keys == ("encoding",)
    assert read_content(CONTENT.encode(encoding), REVIEWS, encoding=encoding) == (EXPECTED_ROWS, [])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("u,c,3\n", "wrong number of fields"),
        (f"u,c,3,5,{TIMESTAMP},unquoted decimal comma\n", "wrong number of fields"),
        (f'u,"c,3,{TIMESTAMP},unbalanced quote\n', "wrong number of fields"),
        ("\ufeff" + HEADER, "header repeated"),
        (f" ,c,3,{TIMESTAMP},x\n", "no user"),
        (f"u,c,,{TIMESTAMP},x\n", "no rating"),
        (f"u,c,NaN,{TIMESTAMP},x\n", "unreadable rating"),
        ("u,c,3,soon,x\n", "unreadable time"),
    ],
)
def test_invalid_row_is_rejected_without_affecting_others(read_content, line, reason):
    assert read_content(HEADER + FIRST_LINE + line + SECOND_LINE, REVIEWS) == (EXPECTED_ROWS, [(3, reason)])


def test_empty_last_field_may_be_omitted_except_in_the_last_row(read_content):
    rows, rejects = read_content(HEADER + f"u,c,3,{TIMESTAMP}\n" + FIRST_LINE + f"u,d,3,{TIMESTAMP}", REVIEWS)
    assert rows == [("u", "c", 3, TIMESTAMP, ""), EXPECTED_ROWS[0]]
    assert rejects == [(4, "wrong number of fields")]


def test_totals_row_is_rejected(read_content):
    rows, rejects = read_content("item,title,price\na,Lamp,3\nTotal,,3\n", ITEMS)
    assert [row[0] for row in rows] == ["a"]
    assert rejects == [(3, "totals row")]


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ('"never closed', "never closed"),
        ('a 12" record', 'a 12" record'),
        ('"Great" it is', "Great it is"),
        (r'"so \"good\", yes"', 'so "good", yes'),
    ],
)
def test_invalid_quoting_does_not_merge_rows(read_content, field, expected):
    content = HEADER + f"u,c,3,{TIMESTAMP},{field}\n" + FIRST_LINE + SECOND_LINE.replace("poor", '"poor"')
    assert read_content(content, REVIEWS) == ([("u", "c", 3, TIMESTAMP, expected), *EXPECTED_ROWS], [])


@given(st.lists(st.text('ab1 ,"\\', max_size=6), min_size=1, max_size=12), st.sampled_from([0, 2, 4]))
def test_quotes_in_an_unquoted_tsv_file_never_merge_rows(read_content, reviews, review_index):
    def format_line(fields, review):
        return "\t".join([*fields[:review_index], review, *fields[review_index:]]) + "\n"

    header = format_line(["user", "item", "rating", "time"], "review")
    lines = [format_line([f"u{index}", "i1", "4", str(TIMESTAMP)], review) for index, review in enumerate(reviews)]
    rows, rejects = read_content(header + "".join(lines), REVIEWS)
    assert len(rows) + len(rejects) == len(reviews)


def test_quote_that_spans_plausible_rows_requires_the_multiline_option(read_content):
    content = 'user,item,rating,review\nu1,a,5,"Great\nu2,a,4,fine\nu3,b,5,fits my 27"\nu4,c,3,fine\n'
    with pytest.raises(InputError, match=r"quote on line 2 spans 2 more.*`multiline`") as raised:
        read_content(content, REVIEWS)
    assert raised.value.config_keys == ("multiline",)
    assert len(read_content(content, REVIEWS, multiline=False)[0]) == 4
    assert len(read_content(content, REVIEWS, multiline=True)[0]) == 2

    # As one row, these lines would have one field, so there is no ambiguity.
    rows, rejects = read_content(content.replace('u1,a,5,"Great', '"u1,a,5,Great'), REVIEWS)
    assert len(rows) == 3
    assert rejects == [(2, "wrong number of fields")]


def test_multiline_rows_and_line_numbers_continue_across_blocks(read_content, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_CHARS", 100)
    review = "\n".join(["line"] * 9)
    rows, rejects = read_content(HEADER + f'u,c,3,{TIMESTAMP},"{review}"\nshort\n' * 30, REVIEWS)
    assert rows == [("u", "c", 3, TIMESTAMP, review)] * 30
    assert [line_number for line_number, _ in rejects] == list(range(11, 302, 10))


def test_columns_option_maps_and_joins_columns(read_content):
    columns = {"user": "Kunde", "item": "user", "rating": "note", "timestamp": ["tag", "zeit"]}
    content = "Kunde;user;Note;Tag;Zeit\nu;a;3;2023-11-14;22:13:20\n"
    assert read_content(content, REVIEWS, columns=columns) == ([("u", "a", 3, TIMESTAMP, "")], [])


def test_header_option_names_the_columns_of_a_headerless_file(read_content):
    assert read_content(FIRST_LINE + SECOND_LINE, REVIEWS, header=HEADER.strip().split(",")) == (EXPECTED_ROWS, [])


def test_header_row_overrides_the_header_of_a_published_format(read_content):
    rows, _ = read_content("item,user,category,event,time\n" + f"1,2,3,pv,{TIMESTAMP}\n" * 3)
    assert rows[0] == ("2", "1", "pv", TIMESTAMP, "3")


@pytest.mark.parametrize(
    ("content", "options", "message", "config_keys"),
    [
        ("user,thing,rating\n", {}, "no column for item among 'user', 'thing', 'rating'", ("columns", "each")),
        ("id,user,rating\n1,u,3\n", {}, "no column for item", ("columns", "each")),
        (CONTENT, {"columns": {"review": "opinion"}}, "no column 'opinion'", ()),
        (CONTENT, {"each": "lines"}, "no column 'lines' for `each`", ("each",)),
        ("user,item,rating,rating\nu,a,1,2\n", {}, "more than one column called 'rating'", ()),
        (gzip.compress(CONTENT.encode(), mtime=0)[:-12], {}, "ended before", ()),
        (b"PK\x03\x04\x14\x00\x06\x00", {}, "not a zip file", ()),
        (b"\xd0\xcf\x11\xe0\xa1", {}, "an .xls workbook.*save it as .xlsx or CSV", ()),
        (b"\x89PNG\r\n\x1a\n\0", {}, "save it as CSV", ("encoding",)),
    ],
)
def test_unreadable_file_raises_with_the_cause(read_content, content, options, message, config_keys):
    with pytest.raises(InputError, match=message) as raised:
        read_content(content, REVIEWS, **options)
    assert raised.value.config_keys == config_keys


def test_single_column_file_has_no_delimiter_or_repeated_header(read_content):
    users = TableSpec("users", pa.schema({USER: pa.string()}), (USER,))
    assert read_content("User ID\n007\n\na;b\nuser\n", users) == ([("007",), ("a;b",), ("user",)], [])


@given(st.lists(st.text('ab,;"\n\t \\', max_size=12), max_size=8))
def test_trailing_noise_does_not_affect_earlier_rows(read_content, lines):
    rows, _ = read_content(CONTENT + "\n".join(lines), REVIEWS)
    assert rows == EXPECTED_ROWS


@given(st.lists(st.text('ab,;"\n\t\\', min_size=1, max_size=8), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_quoted_text_round_trips(read_content, reviews, delimiter):
    rows = [("u", "a", 3, TIMESTAMP, f"<{review}>") for review in reviews]
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([HEADER.strip().split(","), *rows])
    assert read_content(stream.getvalue(), REVIEWS) == (rows, [])
