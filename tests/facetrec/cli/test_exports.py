"""`init` and `check` on synthetic files in the layouts that shops export."""

import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from typer.testing import CliRunner

from facetrec.cli.app import app
from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.reader.files import limits
from facetrec.reader.parsing.converter import read_rows
from facetrec.reader.tables import coverage
from facetrec.reader.tables.catalogue import read_items
from facetrec.reader.tables.deduplication import deduplicate
from facetrec.schema.columns import EVENTS, REVIEWS

TIMESTAMP = 1_700_000_000


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(*arguments):
    """Return the command's output, with runs of spaces collapsed."""
    return re.sub(" +", " ", CliRunner().invoke(app, arguments, catch_exceptions=False).output)


def init_and_check(files, *options):
    """Write `files`, run `init` on their directory and then `check`, and return the config and the output of `check`.

    A file's content is a string, or a list of records to write as JSON lines.
    """
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    run_command("init", ".", "--force", *options)
    return yaml.safe_load(Path("facetrec.yaml").read_bytes()), run_command("check", "facetrec.yaml")


def read_log(*columns, spec=EVENTS):
    """Return the deduplicated rows that the config gives, as tuples of `columns`."""
    source = getattr(Config.load("facetrec.yaml"), spec.name)
    rows = deduplicate(pa.concat_tables(read_rows(source, spec)), spec)
    return [tuple(row.values()) for row in rows.select(columns).to_pylist()]


def read_catalogue(*columns):
    """Return the items that the config gives, as tuples of the id and `columns`."""
    items = read_items(Config.load("facetrec.yaml").items).rows
    return [tuple(row.values()) for row in items.select(["item", *columns]).to_pylist()]


def test_google_analytics_export_gives_events_and_a_catalogue():
    def make_event(name, user, visitor, *item_ids):
        return {
            "event_timestamp": f"{TIMESTAMP}000000",
            "event_name": name,
            "user_id": user,
            "user_pseudo_id": visitor,
            "items": [{"item_id": item, "item_name": item.title()} for item in item_ids],
        }

    events = [
        make_event("page_view", None, "11.17"),
        make_event("view_item", None, "11.17", "MUG"),
        make_event("purchase", "c7", "12.17", "MUG", "CAP"),
    ]
    _, output = init_and_check({"events.jsonl": events})
    assert read_log("user", "item", "behavior") == [
        ("c7", "CAP", "purchase"),
        ("c7", "MUG", "purchase"),
        ("session:11.17", "MUG", "view_item"),
    ]
    assert "1 not about an item (no error)" in output
    assert read_catalogue("title") == [("CAP", "Cap"), ("MUG", "Mug")]


@pytest.mark.parametrize("item_key", ["aid", "sku"])
def test_event_lists_of_sessions_are_exploded(item_key):
    def make_event(item, offset_seconds, behavior):
        return {item_key: item, "ts": (TIMESTAMP + offset_seconds) * 1000, "type": behavior}

    sessions = [
        {"session": 1, "events": [make_event(10, 0, "clicks"), make_event(10, 60, "orders")]},
        {"session": 2, "events": [make_event(11, 100, "clicks")]},
    ]
    config, _ = init_and_check({"sessions.jsonl": sessions})
    assert read_log("user", "item", "timestamp") == [
        ("1", "10", TIMESTAMP),
        ("1", "10", TIMESTAMP + 60),
        ("2", "11", TIMESTAMP + 100),
    ]
    assert config["events"]["target"] == "orders"


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_line_items_of_json_orders_are_purchases(is_wrapped):
    lines = [{"id": 5, "sku": "a", "name": "Mug", "quantity": 2, "price": "4.50"}, {"id": 6, "sku": "b", "quantity": 1}]
    orders = [
        {"id": 1, "name": "#1", "created_at": TIMESTAMP, "customer": {"id": 7}, "line_items": lines},
        {"id": 2, "name": "#2", "created_at": TIMESTAMP, "customer": None, "line_items": lines[:1]},
    ]
    init_and_check({"orders.json": [{"orders": orders}] if is_wrapped else orders})
    assert read_log("user", "item", "behavior", "order", "quantity") == [
        ("7", "a", "buy", "1", 2),
        ("7", "b", "buy", "1", 1),
        ("order:2", "a", "buy", "2", 2),
    ]
    assert read_catalogue("title", "price") == [("a", "Mug", 4.5), ("b", "", 0)]


def test_basket_given_as_a_list_of_ids_is_exploded():
    init_and_check({"baskets.csv": f"order_id,customer,date,items\n1,u,{TIMESTAMP},\"['a', 'b']\"\n"})
    assert read_log("user", "item") == [("u", "a"), ("u", "b")]


SHOPIFY_ORDERS = """Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem name,Lineitem sku,Vendor,Id
#1,ann@example.com,paid,2023-11-14 23:13:20 +0100,1,Blue mug,MUG-B,Acme,9000001
#1,ann@example.com,,2023-11-14 23:13:20 +0100,1,Tip,,,
#2,bob@example.com,paid,2023-11-14 23:13:21 +0100,1,Red cap,CAP,Acme,9000002
#3,ann@example.com,paid,2023-11-14 23:13:22 +0100,2,Red cap,CAP,Acme,9000003
#4,bob@example.com,refunded,2023-11-14 23:13:23 +0100,1,Red cap,CAP,Acme,9000004
#4,bob@example.com,,2023-11-14 23:13:23 +0100,1,Blue mug,MUG-B,Acme,
"""
SHOPIFY_PRODUCTS = """Handle,Title,Body (HTML),Vendor,Product Category,Type,Published,Variant SKU,\
Variant Inventory Tracker,Variant Inventory Qty,Variant Inventory Policy,Variant Price,Image Src,Status
mug,Mug,<p>Tall</p>,Acme,Home > Cups,,true,MUG-B,shopify,3,deny,9.00,1.jpg,active
mug,,,,,,,MUG-R,shopify,0,deny,8.00,,
mug,,,,,,,MUG-G,shopify,0,continue,8.00,,
mug,,,,,,,,,,,,2.jpg,
cap,Cap,,Elm,,Hats,true,CAP,,0,deny,5.00,,active
new,New,,Elm,,,true,NEW-S,,9,deny,5.00,,draft
new,,,,,,,NEW-L,,9,deny,5.00,,
"""


def test_shopify_exports_give_purchases_and_variants():
    config, _ = init_and_check({"orders_export.csv": SHOPIFY_ORDERS})
    assert read_log("user", "item", "timestamp") == [
        ("ann@example.com", "MUG-B", TIMESTAMP),
        ("ann@example.com", "CAP", TIMESTAMP + 2),
        ("bob@example.com", "CAP", TIMESTAMP + 1),
    ]
    assert config["events"]["target"] == "buy"
    init_and_check({"products_export.csv": SHOPIFY_PRODUCTS})
    assert read_catalogue("title", "description", "category", "group", "price", "available") == [
        ("CAP", "Cap", "", "Hats", "cap", 5, True),
        ("MUG-B", "Mug", "Tall", "Home|Cups", "mug", 9, True),
        ("MUG-G", "Mug", "Tall", "Home|Cups", "mug", 8, True),
        ("MUG-R", "Mug", "Tall", "Home|Cups", "mug", 8, False),
        ("NEW-L", "New", "", "", "new", 5, False),
        ("NEW-S", "New", "", "", "new", 5, False),
    ]


@pytest.mark.parametrize("options", [[], ["--behavior", "buy"]])
def test_invoices_skip_returns_and_keep_guest_orders(options):
    invoices = """InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID
1001,A1,OLD MUG,2,2024-03-01 09:00:00,3,501.0
C1002,A1,MUG,-2,2024-03-04 10:00:00,2.5,501.0
1003,B2,CAP,1,2024-03-05 11:00:00,4,
1004,A1,damaged,-1,2024-03-06 12:00:00,0,
"""
    config, output = init_and_check({"orders.csv": invoices}, *options)
    assert read_log("user", "item", "behavior") == [("501.0", "A1", "buy"), ("order:1003", "B2", "buy")]
    assert read_catalogue("title", "price") == [("A1", "MUG", 2.5), ("B2", "CAP", 4)]
    assert config["items"]["complete"] is False
    assert "2 return (no error)" in output
    assert "1 orders without a user" in output


@pytest.mark.parametrize("header", ["Id,Name,Email,Created at,Qty,Ware", "id,name,order_id,date,qty,Ware"])
def test_order_export_is_not_classified_as_a_catalogue(header):
    files = {"orders.csv": f"{header}\n1,Ann,x,{TIMESTAMP},1,a\n"}
    with pytest.raises(InputError, match="no column for item"):
        init_and_check(files)
    config, _ = init_and_check(files, "--column", "item=Ware")
    assert "items" not in config
    assert read_log("item", "behavior") == [("a", "buy")]


@pytest.mark.parametrize("options", [[], ["--behavior", "buy"]])
def test_views_and_orders_in_separate_files_form_one_log(options):
    files = {
        "clicks.csv": f"user,item,event,time\nu,a,view,{TIMESTAMP}\n",
        "orders.csv": f"order_id,user,sku,description,time\n1,u,a,Mug,{TIMESTAMP + 1}\n",
    }
    init_and_check(files, *options)
    assert read_log("behavior") == [("view",), ("buy",)]
    assert read_catalogue("title") == [("a", "Mug")]


def test_na_is_inferred_as_a_missing_user():
    lines = [
        "session_id;user_id;item_id;eventdate",
        "s1;NA;a;2024-03-01",
        "s1;NA;b;2024-03-01",
        "s2;NA;a;2024-03-01",
        "s3;NA;c;2024-03-02",
        "s4;9;c;2024-03-02",
    ]
    config, _ = init_and_check({"views.csv": "\n".join(lines)}, "--behavior", "view")
    assert config["events"]["missing"] == {"user": ["NA"]}
    assert set(read_log("user")) == {("session:s1",), ("session:s2",), ("session:s3",), ("9",)}


@pytest.mark.parametrize("guest_id", ["NULL", "", "0", "guest"])
def test_guests_are_not_merged_with_each_other_or_a_customer(guest_id):
    guest_rows = "".join(f"{guest_id},{session},a,buy,{TIMESTAMP}\n" for session in range(1, 21))
    rows = guest_rows + f"1,99,a,buy,{TIMESTAMP}\n"
    init_and_check({"log.csv": "user,session,item,event,time\n" + rows})
    assert len(set(read_log("user"))) == 21
    _, output = init_and_check({"log.csv": "user,other,item,event,time\n" + rows})
    assert read_log("user") == [("1",)]
    assert "20 anonymous (no error)" in output


def test_dates_without_times_require_a_sequence_column():
    rows = "s;a;90000;2024-03-01\ns;b;45000;2024-03-01\ns;a;1000;2024-03-01\n"
    files = {"views.csv": "session_id;item_id;timeframe;eventdate\n" + rows}
    expected_message = r"dates alone leave these sessions without an order. If 'timeframe'.*--column sequence=\."
    with pytest.raises(InputError, match=expected_message):
        init_and_check(files, "--behavior", "view")
    init_and_check(files, "--behavior", "view", "--column", "sequence=timeframe")
    assert read_log("item", "timestamp") == [(item, 1_709_251_200 + second) for second, item in enumerate("aba")]
    _, output = init_and_check(files, "--behavior", "view", "--column", "sequence=")
    assert "dates alone leave" not in output


def test_date_and_time_columns_are_joined():
    init_and_check({"log.csv": "user,item,event,Date,Time\nu,a,buy,2023-11-14,22:13:20\n"})
    assert read_log("timestamp") == [(TIMESTAMP,)]


def test_dotted_category_names_are_preferred_to_ids_and_split():
    header = "event_time,event_type,product_id,category_id,category_code,brand,user_id\n"
    row = "2024-03-01 09:00:00 UTC,purchase,1,7000000000000000001,home.light.lamp,acme,u1\n"
    init_and_check({"events.csv": header + row})
    assert read_log("category") == [("home|light|lamp",)]


def test_partition_directories_become_a_glob_and_a_column():
    content = f"user,item,time\nu,a,{TIMESTAMP}\n"
    config, _ = init_and_check({f"event_type={behavior}/day=1/0.csv": content for behavior in ("view", "buy")})
    assert config["events"] == {"path": "event_type=*", "target": "buy"}
    assert read_log("behavior") == [("buy",), ("view",)]


def test_empty_parquet_rows_are_ignored():
    pd.DataFrame({"item": ["", "", "a", "b"], "title": ["", "", "Mug", "Cap"]}).to_parquet("items.parquet")
    _, output = init_and_check({})
    assert "rejected none" in output
    assert read_catalogue("title") == [("a", "Mug"), ("b", "Cap")]


@pytest.mark.parametrize("container", ["xlsx", "zip"])
def test_tables_of_one_file_are_classified_separately(container):
    tables = {
        "log": [["user", "item", "event", "time"], ["u", "a", "buy", TIMESTAMP]],
        "list": [["id", "name"], ["a", "Mug"]],
        "notes": [["Exported on Monday"]],
    }
    if container == "zip":
        with zipfile.ZipFile("shop.zip", "w") as archive:
            for name, rows in tables.items():
                archive.writestr(name, "\n".join(",".join(map(str, row)) for row in rows))
    else:
        workbook = openpyxl.Workbook()
        for name, rows in tables.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        workbook.save("shop.zip")  # the format is detected from the content
    config, _ = init_and_check({})
    assert config["events"]["parts"] == ["log"]
    assert read_log("item") == [("a",)]
    assert read_catalogue("title") == [("a", "Mug")]


def test_recbole_atomic_files_give_reviews_and_a_catalogue():
    header = "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
    interactions = header + f"u1\ti1\t4\t{TIMESTAMP}\nu2\ti1\t5\t{TIMESTAMP}\n"
    init_and_check({"shop.inter": interactions, "shop.item": "item_id:token\ttitle:token_seq\ni1\tBlue mug\n"})
    assert read_log("user", "rating", spec=REVIEWS) == [("u1", 4), ("u2", 5)]
    assert read_catalogue("title") == [("i1", "Blue mug")]


def test_ids_and_times_in_scientific_notation_are_an_error():
    with pytest.raises(InputError, match=r"A spreadsheet rounded long ids or times.*Export the file again"):
        init_and_check({"events.csv": "user,item,behavior,timestamp\nu1,4.00638E+12,buy,1.70195E+12\n"})


def test_unbalanced_quote_does_not_merge_rows():
    lines = [
        "user\titem\trating\treview",
        'u1\ta\t5\t"Great, she said',
        "u2\ta\t4\tfine",
        "u3\tb\t2\tpoor",
        'u4\tb\t5\tfits my 27"',
        "u5\tc\t3\tfine",
    ]
    init_and_check({"reviews.tsv": "\n".join(lines)})
    assert read_log("rating", spec=REVIEWS) == [(5,), (4,), (2,), (5,), (3,)]


def test_boolean_ratings_have_a_binary_scale():
    reviews = "user_id,item_id,recommend,review\nu1,g1,true,Fun\nu2,g1,false,Dull\nu2,g2,true,Fun\n"
    config, _ = init_and_check({"reviews.csv": reviews})
    assert config["reviews"]["scale"] == [0, 1]
    assert read_log("rating", spec=REVIEWS) == [(1,), (0,), (1,)]


def test_ambiguous_zero_rating_requires_missing_or_scale():
    files = {"ratings.csv": "User-ID,ISBN,Book-Rating\n1,A1,0\n1,A2,8\n2,A1,0\n2,A3,0\n3,A2,9\n3,A3,0\n"}
    with pytest.raises(InputError, match=r"does it mean not rated\?.*--missing.*--scale"):
        init_and_check(files)
    _, output = init_and_check(files, "--missing", "rating=0")
    assert "6 read, 2 used" in output
    assert "mean 8.50" in output
    _, output = init_and_check(files, "--scale", "0,10")
    assert "6 read, 6 used" in output


def test_explicit_rating_column_classifies_a_log_as_reviews():
    header = "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,EVENT_VALUE\n"
    rows = "".join(f"u{index},a,{TIMESTAMP},RATING,{rating}\n" for index, rating in enumerate([9.0, 2.0, 7.0]))
    config, _ = init_and_check({"log.csv": header + rows}, "--column", "rating=EVENT_VALUE")
    assert "events" not in config
    assert read_log("rating", spec=REVIEWS) == [(9,), (2,), (7,)]


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--column", "review=note"),
        ("--behavior", "buy"),
        ("--missing", "rating=0"),
        ("--scale", "0,5"),
        ("--each", "lines"),
        ("--part", "one"),
        ("--header", "a,b"),
    ],
)
def test_option_without_effect_is_an_error(flag, value):
    with pytest.raises(InputError, match=f"{flag}.* was not used"):
        init_and_check({"log.csv": f"user,item,event,time,note\nu,a,buy,{TIMESTAMP},x\n"}, flag, value)


@pytest.mark.parametrize(("catalogue_item", "is_complete"), [("new", True), ("old", False)])
def test_catalogue_completeness_is_inferred_from_the_latest_rows(monkeypatch, catalogue_item, is_complete):
    monkeypatch.setattr(limits, "MAX_LINE_CHARS", 500)
    monkeypatch.setattr(coverage, "MIN_SAMPLE_ROWS", 40)
    rows = "".join(f"u,{'new' if index > 250 else 'old'},buy,{TIMESTAMP + index}\n" for index in range(300))
    files = {"log.csv": "user,item,event,time\n" + rows, "items.csv": f"item\n{catalogue_item}\n"}
    config, output = init_and_check(files)
    expected_entry = "complete yes" if is_complete else "complete no"
    assert config["items"]["complete"] is is_complete
    assert re.search(f"{expected_entry}.*set in the config", output)

    del config["items"]["complete"]
    Path("facetrec.yaml").write_text(yaml.safe_dump(config))
    output = run_command("check", "facetrec.yaml", "--rows", "20")
    assert re.search(f"{expected_entry}.*inferred from the latest rows", output)


def test_charges_are_marked_not_for_sale():
    titles = ["POSTAGE", "Express shipping", "Bank Charges", "Carriage", "Baby carriage", "Postage stamp album"]
    items = "item,title\n" + "".join(f"{index},{title}\n" for index, title in enumerate(titles))
    config, output = init_and_check({"log.csv": f"user,item,event,time\nu,0,buy,{TIMESTAMP}\n", "items.csv": items})
    assert config["items"]["not_for_sale"] == ["0", "1", "2", "3"]
    assert "of which 2 (33.3%) available" in output


def test_catalogue_without_any_id_of_the_log_is_an_error():
    init_and_check({"log.csv": f"user,item,event,time\nu,007,buy,{TIMESTAMP}\n", "items.csv": "item\n007\n"})
    Path("items.csv").write_text("item\n7\n")
    for arguments in (["check", "facetrec.yaml"], ["init", "log.csv", "items.csv", "--force"]):
        with pytest.raises(InputError, match="the log writes '007' where it writes '7'"):
            run_command(*arguments)
