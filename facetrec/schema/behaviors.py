"""The meaning of common behaviour names, on which the reason for a recommendation depends."""

from collections.abc import Iterable

from facetrec.schema.units import SECONDS_PER_DAY

MIN_REPURCHASE_INTERVAL_SECONDS = SECONDS_PER_DAY // 2  # closer purchases of an item count as one

VIEW_NAMES = ("view", "viewed", "pv", "click", "clicked", "detail", "pageview", "view_item", "product_view")
CART_NAMES = ("cart", "addtocart", "add_to_cart", "add-to-cart", "basket")
FAVORITE_NAMES = ("fav", "favorite", "favourite", "wish", "wishlist", "add_to_wishlist")
LIKE_NAMES = ("like", "rated high")
PURCHASE_NAMES = (
    "buy", "bought", "purchase", "purchased", "order", "ordered", "transaction", "sale", "paid", "checkout",
)  # fmt: skip
NEGATIVE_NAMES = (
    "rated low", "dislike", "disliked", "thumbs_down", "not_interested", "hide", "return", "returned", "refund",
    "refunded", "cancel", "canceled", "cancelled",
)  # fmt: skip

_POSITIVE_NAMES = {*VIEW_NAMES, *CART_NAMES, *FAVORITE_NAMES, *LIKE_NAMES, *PURCHASE_NAMES}


def select_negative_behaviors(behaviors: Iterable[str], target: str, exclude_behaviors: Iterable[str]) -> list[str]:
    """Return the distinct `behaviors` by which a user rejects an item.

    They have one of `NEGATIVE_NAMES`, or are `exclude_behaviors` without a name that shows interest, as "cart" does.
    """
    negative_names = {*NEGATIVE_NAMES, *exclude_behaviors} - _POSITIVE_NAMES - {target}
    return sorted(negative_names.intersection(behaviors))
