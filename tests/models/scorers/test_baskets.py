import numpy as np

from facetrec.models.scorers.baskets import MAX_BASKET_GAP_SECONDS, mark_basket_starts


def test_basket_starts_at_new_user_new_order_or_long_gap():
    purchases = [
        ("a", "", 0, True),
        ("a", "", MAX_BASKET_GAP_SECONDS, False),
        ("a", "", 2 * MAX_BASKET_GAP_SECONDS + 1, True),
        ("a", "x", 5, True),
        ("a", "x", 6, False),
        ("b", "x", 6, True),
    ]
    user_ids, order_ids, timestamps, expected = map(np.array, zip(*purchases, strict=True))
    np.testing.assert_array_equal(mark_basket_starts(user_ids, order_ids, timestamps), expected)


def test_max_gap_can_differ_by_purchase():
    ids = np.zeros(3, int)
    is_start = mark_basket_starts(ids, ids, np.array([0, 1, 2]), max_gap_seconds=np.array([0, 0, 60]))
    assert is_start.tolist() == [True, True, False]


def test_no_purchases_give_no_baskets():
    empty = np.zeros(0, int)
    assert mark_basket_starts(empty, empty, empty).shape == (0,)
