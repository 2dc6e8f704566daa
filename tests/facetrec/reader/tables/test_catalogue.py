from itertools import permutations

import pytest

from facetrec.config.sources import ItemSource, Source
from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.tables.catalogue import read_items, read_items_with_stock_counts
from facetrec.schema.columns import ITEMS


def test_merged_item_does_not_depend_on_row_order(read_content):
    lines = ["a,Lamp,,yes\n", "a,Desk lamp,Acme,no\n", "a,Hall lamp,,\n", "b,Rug,,\n"]
    expected_rows = [("a", "Hall lamp", "", "", "Acme", False, ""), ("b", "Rug", "", "", "", True, "")]
    for permuted_lines in permutations(lines):
        assert read_content("id,name,brand,in_stock\n" + "".join(permuted_lines), ITEMS) == (expected_rows, [])


def test_property_logs_and_a_category_tree_are_merged(tmp_path):
    header = "timestamp,itemid,property,value\n"
    (tmp_path / "part1.csv").write_text(
        header + "1441000000000,1,categoryid,30\n1441000000000,1,available,1\n1441000000000,2,888,n27.2 11\n"
    )
    (tmp_path / "part2.csv").write_text(
        header + "1431000000000,1,categoryid,999\n1431000000000,1,available,0\n1431000000000,2,available,0\n"
        "1431000000000,2,categoryid,7\n"
    )
    (tmp_path / "tree.csv").write_text("categoryid,parentid\n30,20\n20,10\n10,\n7,8\n8,7\n")
    rows = read_items(Source(path=str(tmp_path))).rows.select(["item", "category", "available"])
    assert rows.to_pydict() == {"item": ["1", "2"], "category": ["10|20|30", "8|7"], "available": [True, False]}


def test_empty_catalogue_raises(read_content):
    with pytest.raises(InputError, match="no rows of items"):
        read_content("item,title\n", ITEMS)


def test_total_id_size_over_the_limit_raises(read_content, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CATALOGUE_ID_BYTES", 149)
    with pytest.raises(InputError, match="ids take over 149 bytes"):
        read_content("item\n" + "".join(f"i{index:02}\n" for index in range(50)), ITEMS)


def test_latest_dated_row_wins_except_for_empty_text(read_content):
    header = "item,snapshot_date,title,available,price,boost\n"
    lines = ["a,2024-01-01,Old long name,no,9,2\n", "a,2024-01-03,,yes,7,\n", "a,2024-01-02,Lamp,no,8,3\n"]
    expected_rows = [("a", "Lamp", "", "", "", True, "", 7, 0), ("b", "Rug", "", "", "", False, "", 1, 0)]
    for permuted_lines in permutations(lines):
        content = header + "".join(permuted_lines) + "b,soon,Rug,no,1,\n"
        assert read_content(content, ITEMS, all_columns=True) == (expected_rows, [])


def test_dated_file_does_not_overwrite_columns_that_it_lacks(tmp_path):
    (tmp_path / "products.csv").write_text("item,created_at,title,price\na,2020-01-01,Lamp,9\n")
    for date, stock_count in (("2024-01-01", 0), ("2024-01-02", 5)):
        (tmp_path / f"dt={date}").mkdir()
        (tmp_path / f"dt={date}" / "stock.csv").write_text(f"item,in_stock\na,{stock_count}\n")
    rows = read_items(Source(path=str(tmp_path))).rows.select(["title", "price", "available"])
    assert rows.to_pylist() == [{"title": "Lamp", "price": 9, "available": True}]


@pytest.mark.parametrize(("first_date", "second_date"), [("01/02/2024", "02/01/2024"), ("week 1", "week 2")])
def test_unusable_dates_raise_only_if_an_item_has_conflicting_rows(read_content, first_date, second_date):
    first_lines = f"item,date,available\na,{first_date},no\n"
    rows, _ = read_content(first_lines + f"b,{second_date},yes\n", ITEMS)
    assert len(rows) == 2
    with pytest.raises(InputError, match="`time_format`") as raised:
        read_content(first_lines + f"a,{second_date},yes\n", ITEMS)
    assert "time_format" in raised.value.config_keys


@pytest.mark.parametrize(
    ("prices", "is_dated", "expected_price"),
    [
        ([2.5] * 20 + [5.75], True, 2.5),
        ([2.5] * 20 + [0.25, 0, 0], True, 2.5),
        ([2.5] * 20 + [5.75], False, 2.5),
        ([2.5] * 200 + [3] * 10, True, 3),
        ([2.5] * 200 + [3, 3, 9] * 30, True, 3),
        ([0], True, 0),
    ],
)
def test_price_from_a_log_ignores_outliers_and_follows_a_price_change(tmp_path, prices, is_dated, expected_price):
    lines = [f"a,{price},{1_705_000_000 + index}\n" for index, price in enumerate(prices)]
    header = f"item,price,{'timestamp' if is_dated else 'line'}\n"
    (tmp_path / "odd.csv").write_text(header + "".join(lines[1::2]) + "b,7,1705000000\n")
    (tmp_path / "even.csv").write_text(header + "".join(lines[::2]))
    rows = read_items(ItemSource(path=str(tmp_path), from_log=True)).rows
    assert rows["price"].to_pylist() == [expected_price, 7]


@pytest.mark.parametrize(
    "content",
    [
        "item,in_stock\na,50\nb,yes\nc,0\n",
        "item,snapshot_date,in_stock\na,2024-01-01,70\na,2024-01-02,50\nb,2024-01-02,yes\nc,2024-01-02,0\n",
        "timestamp,itemid,property,value\n1441000000,a,available,50\n1441000000,b,title,9\n1441000000,c,available,0\n",
    ],
)
def test_stock_counts_are_read_from_every_layout(tmp_path, content):
    (tmp_path / "items.csv").write_text(content)
    rows = read_items_with_stock_counts(Source(path=str(tmp_path))).rows
    assert rows["stock_count"].to_pylist() == [50, 0, 0]
    assert rows["available"].to_pylist() == [True, True, False]
