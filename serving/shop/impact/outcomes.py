"""The users who were exposed to each variant, and the attribution of their later events to impressions."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.serving.shop.storage.impression_log import Impression

ATTRIBUTION_WINDOW_SECONDS = 7 * SECONDS_PER_DAY
METRIC_NAMES = ("clicks", "purchases", "revenue")
ALL_PLACEMENTS = ""  # the placement key of a user's totals


class OutcomeEvent(NamedTuple):
    """An event that may have followed an impression."""

    # Epoch seconds, with a fraction where it is known, to order the event against an impression of the same second.
    timestamp: float
    is_purchase: bool
    revenue: float  # NaN if the price is unknown
    response_id: str = ""  # of the impression that the event names as its cause


EventsByUserItem = Mapping[tuple[str, str], list[OutcomeEvent]]


class _Attribution(NamedTuple):
    """An impression that may have caused an event. The greatest in tuple order is the one that is credited."""

    is_explicit: bool  # the event names this impression
    timestamp: float
    response_id: str
    placement: str


@dataclass
class OutcomeTotals:
    """One user's values of the `METRIC_NAMES`."""

    click_count: int = 0
    purchase_count: int = 0
    revenue: float = 0.0

    def to_row(self) -> tuple[float, float, float]:
        """Return the values in the order of `METRIC_NAMES`."""
        return self.click_count, self.purchase_count, self.revenue


@dataclass
class ExposedUser:
    """A user with at least one impression. The user counts in the variant of the first, even after a later login."""

    variant: str
    first_impression_time: float
    has_multiple_variants: bool = False
    totals_by_placement: dict[str, OutcomeTotals] = field(default_factory=lambda: {ALL_PLACEMENTS: OutcomeTotals()})

    def get_totals(self, attribution: _Attribution | None) -> list[OutcomeTotals]:
        """Return the totals to which an event adds: the overall ones, and those of the credited placement."""
        totals = [self.totals_by_placement[ALL_PLACEMENTS]]
        # The placement is missing if its impression was logged after the users were counted.
        if attribution and attribution.placement in self.totals_by_placement:
            totals.append(self.totals_by_placement[attribution.placement])
        return totals


@dataclass
class Exposures:
    """The exposed users of one traffic split, with counts of its impressions."""

    users: dict[str, ExposedUser] = field(default_factory=dict)
    impression_counts: Counter[str] = field(default_factory=Counter)  # by variant
    fallback_counts: Counter[str] = field(default_factory=Counter)  # by variant
    anonymous_impression_count: int = 0  # of requests without a user or session
    unpriced_purchase_count: int = 0
    start_time: float = math.inf  # of the first impression, in epoch seconds
    end_time: float = 0.0  # of the last impression

    @classmethod
    def from_impressions(cls, impressions: Iterable[Impression]) -> Self:
        exposures = cls()
        for impression in impressions:
            exposures._add_impression(impression)
        return exposures

    def add_outcomes(self, impressions: Iterable[Impression], events: EventsByUserItem) -> None:
        """Add `events` to the users' totals.

        A user's overall totals include every purchase since their first impression. A placement's totals include
        only the events that are attributed to one of its impressions.
        """
        attributions = _attribute_events(impressions, events)
        for (user_id, item), item_events in events.items():
            if user_id in self.users:
                self._add_item_events(self.users[user_id], item_events, attributions.get((user_id, item), {}))

    def _add_impression(self, impression: Impression) -> None:
        self.start_time = min(self.start_time, impression.timestamp)
        self.end_time = max(self.end_time, impression.timestamp)
        if not impression.user:
            self.anonymous_impression_count += 1
            return
        self.impression_counts[impression.variant] += 1
        self.fallback_counts[impression.variant] += impression.is_fallback
        if impression.user not in self.users:
            self.users[impression.user] = ExposedUser(impression.variant, impression.timestamp)
        user = self.users[impression.user]
        user.has_multiple_variants |= impression.variant != user.variant
        if impression.timestamp < user.first_impression_time:
            user.variant = impression.variant
            user.first_impression_time = impression.timestamp
        user.totals_by_placement.setdefault(impression.placement, OutcomeTotals())

    def _add_item_events(
        self, user: ExposedUser, events: list[OutcomeEvent], attributions: Mapping[int, _Attribution]
    ) -> None:
        """Add one user's events on one item. A click is an attributed non-purchase, counted once per impression."""
        clicked_response_ids = set()
        for event_index, event in enumerate(events):
            attribution = attributions.get(event_index)
            if event.is_purchase:
                self._add_purchase(user, event, attribution)
            elif attribution and attribution.response_id not in clicked_response_ids:
                clicked_response_ids.add(attribution.response_id)
                for totals in user.get_totals(attribution):
                    totals.click_count += 1

    def _add_purchase(self, user: ExposedUser, event: OutcomeEvent, attribution: _Attribution | None) -> None:
        if not user.first_impression_time <= event.timestamp <= self.end_time + ATTRIBUTION_WINDOW_SECONDS:
            return
        has_price = not math.isnan(event.revenue)
        if not has_price:
            self.unpriced_purchase_count += 1
        for totals in user.get_totals(attribution):
            totals.purchase_count += 1
            totals.revenue += event.revenue if has_price else 0


def _attribute_events(
    impressions: Iterable[Impression], events: EventsByUserItem
) -> dict[tuple[str, str], dict[int, _Attribution]]:
    """Return the impression that is credited for each event, by (user, item) and then by the event's index.

    That is the impression that the event names, or else the last one that showed the item to the user within the
    attribution window before the event. Events with neither are omitted.
    """
    attributions: dict[tuple[str, str], dict[int, _Attribution]] = defaultdict(dict)
    for impression in impressions:
        for item in impression.items:
            key = (impression.user, item)
            for event_index, event in enumerate(events.get(key, ())):
                is_explicit = event.response_id == impression.response_id
                is_in_window = 0 <= event.timestamp - impression.timestamp <= ATTRIBUTION_WINDOW_SECONDS
                if is_explicit or is_in_window:
                    candidate = _Attribution(
                        is_explicit, impression.timestamp, impression.response_id, impression.placement
                    )
                    attributions[key][event_index] = max(candidate, attributions[key].get(event_index, candidate))
    return attributions
