import numpy as np
import pytest
import tensorflow as tf
from scipy import sparse

from facetrec.models.base.sparse_ops import UserItemPairs
from facetrec.models.scorers.co_purchase import CoPurchase
from facetrec.models.scorers.history import Interactions
from facetrec.schema.units import SECONDS_PER_DAY

# Items 1 to 10 are torches, 11 to 20 batteries, and 21 to 30 best-selling mugs. Torch 10 has never sold.
CATEGORY_IDS = np.r_[0, np.repeat([1, 2, 3], 10)]
BATTERY_CATEGORY_ID = 2


def fit_co_purchase(has_order_ids):
    """Torch n is bought with battery 10 + n. A mug follows, under another order id or else on another day."""
    rng = np.random.default_rng(0)
    mug_delay_seconds = 120 if has_order_ids else SECONDS_PER_DAY
    purchases = []
    for user in range(900):
        torch = 1 + user % 9
        timestamp = rng.integers(10**7)
        purchases.append((user, torch, timestamp, 2 * user))
        purchases.append((user, 10 + torch, timestamp + 60, 2 * user))
        purchases.append((user, 21 + user % 2, timestamp + mug_delay_seconds, 2 * user + 1))
    users, items, timestamps, order_numbers = np.array(purchases).T
    if not has_order_ids:
        order_numbers = np.full(len(users), -1)

    interactions = Interactions(users, items, np.zeros_like(users), timestamps, np.zeros_like(users))
    co_purchase = CoPurchase()
    co_purchase.fit([(interactions, order_numbers)], CATEGORY_IDS, sparse.csr_matrix((len(CATEGORY_IDS), 1)))
    return co_purchase


@pytest.mark.parametrize("has_order_ids", [True, False])
def test_shares_follow_baskets_and_fall_back_to_category(has_order_ids):
    carts = np.array([[3, -1], [3, 5], [10, -1]], np.int32)
    shares, links = fit_co_purchase(has_order_ids).score_carts(
        UserItemPairs.from_padded(tf.constant(carts)), len(carts), tf.constant(CATEGORY_IDS, tf.int32)
    )
    rankings = [
        [item for item in np.argsort(-cart_shares) if item not in cart]
        for cart_shares, cart in zip(shares.numpy().T, carts, strict=True)
    ]
    assert rankings[0][0] == 13
    assert set(rankings[1][:2]) == {13, 15}
    assert set(CATEGORY_IDS[rankings[2][:5]]) == {BATTERY_CATEGORY_ID}
    source_items = links.find_source_items(tf.constant([[13, 21], [15, 13], [11, 21]]))
    assert source_items.numpy().tolist() == [[3, 0], [5, 3], [10, 0]]
