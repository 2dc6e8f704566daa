import pytest

from facetrec.schema.behaviors import select_negative_behaviors
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.serving.client.reasons import Reason


@pytest.mark.parametrize(
    ("reason", "expected_text"),
    [
        (Reason("neighbours", "7", "pv"), "because you viewed Red mug"),
        (Reason("network", "8", "cart"), "because you put 8 in the cart"),
        (Reason("history", "7", "buy", 20 * SECONDS_PER_DAY), "you buy this every 3 weeks"),
        (Reason("history", "7", "view", 0.9 * SECONDS_PER_DAY), "you buy this every day"),
        (Reason("history", "7", "buy", 1.6 * SECONDS_PER_DAY), "you buy this every 2 days"),
        (Reason("history", "7", "buy", 90 * SECONDS_PER_DAY), "you buy this every 3 months"),
        (Reason("history", "7", "buy", 60), "you bought this"),
        (Reason("neighbours", "7", "share"), "because you looked at Red mug"),
        (Reason("neighbours", "{8}", "rated high"), "because you liked {8}"),
        (Reason("neighbours", "7", "rated low"), "picked for you"),
        (Reason("together"), "often bought together"),
        (Reason("similar", "7"), "like Red mug"),
        (Reason("together", "7"), "goes with Red mug"),
        (Reason("trending"), "trending"),
        (Reason("network"), "picked for you"),
        (Reason(""), ""),
    ],
)
def test_reason_text(reason, expected_text):
    assert reason.text({"7": "Red mug"}) == expected_text


def test_excluded_behavior_is_negative_unless_its_name_shows_interest():
    behaviors = ["buy", "view", "cart", "share", "dislike", "mute"]
    assert select_negative_behaviors(behaviors, "buy", ["cart", "mute"]) == ["dislike", "mute"]
