"""The `exclude` input for trending lists, which are computed without the history."""

from collections.abc import Collection, Iterable

from facetrec.serving.shop.storage.histories.interactions import Interaction


def list_excluded_items(mode: str, history: Iterable[Interaction], excluded_behaviors: Collection[str]) -> list[str]:
    """Return the distinct items of `history` that the `exclude` mode leaves out.

    `excluded_behaviors` are the target and `events.exclude_behaviors`. Only the model has the items' repurchase rates,
    so "auto" leaves out every purchase, as "bought" does.
    """
    if mode == "none":
        return []
    return list({event.item for event in history if mode == "seen" or event.behavior in excluded_behaviors})
