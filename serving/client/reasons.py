"""The reason why an item is recommended, and its text for a shopper."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from facetrec.schema import behaviors
from facetrec.schema.signatures import REASON_OUTPUTS
from facetrec.schema.units import SECONDS_PER_DAY

# The phrase for each group of common behaviour names. `{item}` is the item's title.
_BEHAVIORS_BY_PHRASE = {
    "you viewed {item}": behaviors.VIEW_NAMES,
    "you put {item} in the cart": behaviors.CART_NAMES,
    "you saved {item}": behaviors.FAVORITE_NAMES,
    "you liked {item}": behaviors.LIKE_NAMES,
    "you bought {item}": behaviors.PURCHASE_NAMES,
}
_PHRASE_BY_BEHAVIOR = {behavior: phrase for phrase, group in _BEHAVIORS_BY_PHRASE.items() for behavior in group}
_DEFAULT_PHRASE = "you looked at {item}"
# For a reason that names no item.
_TEXT_BY_SOURCE = {"trending": "trending", "together": "often bought together"}
_DEFAULT_TEXT = "picked for you"

_SECONDS_PER_UNIT = {"month": 30.4 * SECONDS_PER_DAY, "week": 7 * SECONDS_PER_DAY}
_MIN_UNIT_COUNT = 1.75  # an interval is given in the largest unit of which it has this many, or else in days


class Reason(NamedTuple):
    """Why an item is recommended.

    Attributes:
        source: The candidate source: network, history, neighbours, trending, similar or together. It is "" if the
            model gives no reasons.
        item: The item that led to the recommendation, or "".
        behavior: The user's behaviour on `item`.
        interval: The mean number of seconds between the user's purchases of `item` if they are regular, or else 0.
    """

    source: str
    item: str = ""
    behavior: str = ""
    interval: float = 0.0

    def text(self, titles: Mapping[str, str] | None = None) -> str:
        """Return a phrase such as "because you viewed X", "you buy this every 3 weeks" or "trending".

        `titles` maps item ids to titles. An item without a title is shown as its id.
        """
        if self.interval >= behaviors.MIN_REPURCHASE_INTERVAL_SECONDS:
            return f"you buy this every {_format_interval(self.interval)}"
        if not self.source and not self.item:
            return ""
        if not self.item or self.behavior in behaviors.NEGATIVE_NAMES:
            return _TEXT_BY_SOURCE.get(self.source, _DEFAULT_TEXT)

        phrase = _PHRASE_BY_BEHAVIOR.get(self.behavior, _DEFAULT_PHRASE)
        if self.source == "history":
            return phrase.format(item="this")
        title = (titles or {}).get(self.item) or self.item
        if self.source == "similar":
            return f"like {title}"
        if self.source == "together":
            return f"goes with {title}"
        return f"because {phrase.format(item=title)}"

    def __str__(self) -> str:
        return self.text()


def extract_reasons(outputs: Mapping[str, Sequence[Any]]) -> list[Reason]:
    """Return a reason for each item in one instance's `outputs`.

    The reasons are empty if `outputs` have none, as for a model that an earlier release pushed.
    """
    if REASON_OUTPUTS[0] not in outputs:
        return [Reason("")] * len(outputs["items"])
    return [Reason(*fields) for fields in zip(*(outputs[name] for name in REASON_OUTPUTS), strict=True)]


def describe_recommendations(outputs: Mapping[str, Sequence[Any]], titles: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the `item`, `title`, `score` and `reason` text of each item in one instance's `outputs`."""
    return [
        {"item": item, "title": titles.get(item, ""), "score": score, "reason": reason.text(titles)}
        for item, score, reason in zip(outputs["items"], outputs["scores"], extract_reasons(outputs), strict=True)
    ]


def _format_interval(seconds: float) -> str:
    """Return an interval as the words after "every", such as "3 weeks" or "day"."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= _MIN_UNIT_COUNT * unit_seconds:
            return f"{round(seconds / unit_seconds)} {unit}s"
    day_count = round(seconds / SECONDS_PER_DAY)
    return f"{day_count} days" if day_count > 1 else "day"
