import pytest

from facetrec.schema.columns import ITEMS

SPELLINGS_BY_PRICE = {
    1299.5: ["1299.5", "$1,299.50", "1.299,50 €", "1 299,5", "CHF 1'299.50", "1299.50 - 1500", "1.2995E+03"],
    1299: ["1,299"],
    0.125: ["0,125"],
    1.125: ["1.125"],
    0.5: [".5"],
    1299000: ["1.299.000"],
    -2: ["-2"],
    0: ["", "free", "<span class=a1>", "1.2.3"],
}


@pytest.mark.parametrize(
    ("text", "expected"), [(text, price) for price, spellings in SPELLINGS_BY_PRICE.items() for text in spellings]
)
def test_price_is_parsed_in_any_notation_and_never_rejects_its_row(read_content, text, expected):
    rows, rejects = read_content(f"sku\tUnit Price\na\t{text}\n", ITEMS, all_columns=True)
    assert rows[0][-2] == expected
    assert rejects == []


def test_negative_or_unreadable_boost_is_zero(read_content):
    boosts = ["2", "0,5", "1.250", "", "-1", "high", "1e99"]
    content = "item;boost\n" + "".join(f"{item};{boost}\n" for item, boost in enumerate(boosts))
    rows, rejects = read_content(content, ITEMS, all_columns=True)
    assert [row[-1] for row in rows] == [2, 0.5, 1.25, 0, 0, 0, 0]
    assert rejects == []


def test_availability_is_parsed_from_words_and_stock_counts(read_content):
    values = ["TRUE", "in stock", "12", "", "False", "out_of_stock", "0", "maybe"]
    content = "item,available\n" + "".join(f"{item},{value}\n" for item, value in enumerate(values))
    rows, rejects = read_content(content, ITEMS)
    assert [row[5] for row in rows] == [True] * 4 + [False] * 3
    assert rejects == [(9, "unreadable availability")]


@pytest.mark.parametrize(("html", "expected"), [(False, "<b>Tea</b> &amp; cake < 5"), (True, "Tea & cake < 5")])
def test_html_is_stripped_only_with_the_html_option(read_content, html, expected):
    rows, _ = read_content("item,title\na,<b>Tea</b> &amp; cake < 5\n", ITEMS, html=html)
    assert rows[0][1] == expected
