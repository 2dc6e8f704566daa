"""Reading order exports: returns, guests, inherited values and rounded ids."""

import pytest

from facetrec.reader.files import limits

TIMESTAMP = 1_700_000_000


@pytest.mark.parametrize(
    ("behavior", "quantity", "status", "reason"),
    [
        *[("buy", quantity, "", "return") for quantity in ("-2", "−2", "(2)", "2-", "-0.5")],
        ("buy", "1", "Refunded", "cancelled or refunded"),
        ("buy", "1", "partially_refunded", None),
        ("buy", "2-pack", "paid", None),
        ("remove from cart", "-1", "failed", None),
    ],
)
def test_returned_or_cancelled_purchase_is_skipped(read_content, behavior, quantity, status, reason):
    rows, rejects = read_content(f"user,item,event,time,qty,status\nu,a,{behavior},{TIMESTAMP},{quantity},{status}\n")
    assert len(rows) == (0 if reason else 1)
    assert rejects == ([(2, reason)] if reason else [])


def test_missing_item_is_an_error_only_for_a_purchase_or_unknown_behavior(read_content):
    lines = [f"{fields},{TIMESTAMP}" for fields in ("u,,page view", ",,search", "u,,purchase", "u,,")]
    _, rejects = read_content("user,item,event,time\n" + "\n".join(lines))
    assert [reason for _, reason in rejects] == ["not about an item", "not about an item", "no item", "no item"]


@pytest.mark.parametrize("marker", ["", "NA", "NULL", "\\N", "(not set)"])
def test_guest_is_identified_by_session_and_then_by_order(read_content, marker):
    id_fields = [f"{marker},s1,7", f"{marker},{marker},8", f"8,{marker},9", f"{marker},{marker},0"]
    lines = "".join(f"{ids},a,buy,{TIMESTAMP}\n" for ids in id_fields)
    rows, rejects = read_content("user,session,order,item,event,time\n" + lines)
    assert [row[0] for row in rows] == ["session:s1", "order:8", "8"]
    assert rejects == [(5, "anonymous" if marker else "no user")]


def test_missing_option_replaces_the_default_null_markers(read_content):
    rows, _ = read_content(f"user,session,item,event,time\nNA,s,a,buy,{TIMESTAMP}\n", missing={"user": []})
    assert rows[0][0] == "NA"


@pytest.mark.parametrize("block_chars", [60, limits.MAX_LINE_CHARS])
def test_later_order_lines_inherit_user_timestamp_and_status(read_content, monkeypatch, block_chars):
    monkeypatch.setattr(limits, "MAX_LINE_CHARS", block_chars)
    content = "order,user,time,status,item\n"
    for order, user, status in ((1, "u", "paid"), (2, "", "paid"), (3, "v", "voided")):
        content += f"{order},{user},{TIMESTAMP + order},{status},a\n" + f"{order},,,,b\n" * 15
    rows, rejects = read_content(content, behavior="buy")
    assert [(row[0], row[3]) for row in rows] == [("u", TIMESTAMP + 1)] * 16 + [("order:2", TIMESTAMP + 2)] * 16
    assert [reason for _, reason in rejects] == ["cancelled or refunded"] * 16


@pytest.mark.parametrize(
    ("user", "item", "timestamp"),
    [
        ("u", "4.00638E+12", TIMESTAMP),
        ("4,00638E+12", "a", TIMESTAMP),
        ("1.2345678901234568e+18", "a", TIMESTAMP),
        ("u", "a", "1.70195E+12"),
    ],
)
def test_id_or_timestamp_rounded_by_a_spreadsheet_is_rejected(read_content, user, item, timestamp):
    valid_line = f"a+b@example.com;1e+05;buy;{TIMESTAMP}\n"
    rows, rejects = read_content(f"user;item;event;time\n{user};{item};buy;{timestamp}\n{valid_line}")
    assert len(rows) == 1
    assert rejects == [(2, "rounded by a spreadsheet")]
