"""Reading of one traffic split's impressions, and of its users' events from the event log and the export."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.reader.files import paths
from facetrec.reader.formats.column_mapping import is_return_behavior
from facetrec.reader.parsing import converter
from facetrec.reader.parsing.rejects import filter_errors
from facetrec.reader.tables.deduplication import concat_rows, deduplicate
from facetrec.reader.tables.reconciliation import MATCH_WINDOW_SECONDS, LoggedEvent, reconcile_events
from facetrec.schema import columns as c
from facetrec.schema.visitors import get_session_id
from facetrec.serving.shop.impact.comparison import VariantComparison
from facetrec.serving.shop.impact.outcomes import EventsByUserItem, Exposures, OutcomeEvent
from facetrec.serving.shop.recommend.inventory import ItemIndex
from facetrec.serving.shop.recommend.traffic_split import load_traffic_splits
from facetrec.serving.shop.storage.erasure import ErasureList
from facetrec.serving.shop.storage.impression_log import Impression, ImpressionLog
from facetrec.serving.shop.storage.ingestion import RECOMMENDATION_FIELD
from facetrec.serving.shop.storage.user_ids import read_user_id_format
from facetrec.store.io import jsonl
from facetrec.store.io.jsonl import Record
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import DEDUPLICATION_KEY, RECEIVED_FIELD, EventLog, get_visitor, list_segments
from facetrec.store.state.session_rows import SessionAssigner, find_session_prefix
from facetrec.store.state.sessions import find_owner

_END_OF_SECOND = 0.999999
_ROWS_PER_BATCH = 10_000

_EventsByUser = dict[str, list[LoggedEvent]]


class ExperimentLogs:
    """The logs of the split `split_id`, which is by default the one with the latest impression."""

    def __init__(self, config: Config, split_id: str | None = None) -> None:
        self._config = config
        self._layout = RootLayout(config.root)
        self._user_id_format = read_user_id_format(config)
        self._logins = EventLog(self._layout).read_logins()
        self._sessions = {*self._logins, *(event[c.SESSION] for event in self._iterate_api_events())} - {""}
        self._erased_users = ErasureList(config).users
        latest_times = {impression.split_id: impression.timestamp for impression in ImpressionLog(self._layout)}
        if not latest_times:
            raise InputError(
                "The shop API has served no recommendations yet; `facetrec serve CONFIG --shop-port 8080` starts it."
            )
        self._split_id = split_id or max(latest_times, key=latest_times.__getitem__)
        if self._split_id not in latest_times:
            raise InputError(f"The impression log has no split {split_id!r}; it has {', '.join(latest_times)}.")
        self.other_split_ids = [other_id for other_id in latest_times if other_id != self._split_id]
        self.rejected_row_count = 0  # of the export; `compare_variants` counts them

    def compare_variants(self) -> VariantComparison:
        """Join the impressions with the later events. The impression log is streamed twice, not held in memory."""
        exposures = Exposures.from_impressions(self._iterate_impressions())
        exposures.add_outcomes(self._iterate_impressions(), self._collect_events(exposures))
        return VariantComparison(load_traffic_splits(self._layout)[self._split_id], exposures)

    def _resolve_user(self, visitor: str, timestamp: float) -> str:
        """Return the user to whom the session `visitor` belongs at `timestamp`, or else `visitor` itself."""
        owner = find_owner(self._logins.get(get_session_id(visitor), ()), timestamp)
        return self._user_id_format.convert_id(owner or visitor)

    def _iterate_impressions(self) -> Iterator[Impression]:
        for impression in ImpressionLog(self._layout).iterate_impressions(self._sessions):
            user = self._resolve_user(impression.user, impression.timestamp)
            if impression.split_id == self._split_id and user not in self._erased_users:
                yield impression._replace(user=user)

    def _collect_events(self, exposures: Exposures) -> EventsByUserItem:
        """Return the exposed users' events since the first impression, as `reconcile_events` counts them."""
        events_by_user_item: dict[tuple[str, str], list[OutcomeEvent]] = defaultdict(list)
        if not exposures.users:
            return events_by_user_item
        target_behavior = self._config.events.target if self._config.events else "buy"
        catalogue = ItemIndex.load(self._config).rows
        prices = dict(zip(catalogue[c.ITEM].to_pylist(), catalogue[c.PRICE].to_pylist(), strict=True))
        # An event from just before the first impression may have its copy after it.
        min_timestamp = int(exposures.start_time) - MATCH_WINDOW_SECONDS
        posted = self._read_posted_events(exposures, min_timestamp)
        posted_orders = {event.order for events in posted.values() for event in events}
        exported = self._read_exported_events(exposures, min_timestamp, posted_orders)
        for user in exposures.users:
            for event in reconcile_events(exported.get(user, ()), posted.get(user, ())):
                if event.timestamp >= int(exposures.start_time) and not is_return_behavior(event.behavior):
                    events_by_user_item[user, event.item].append(_to_outcome_event(event, target_behavior, prices))
        return events_by_user_item

    def _iterate_api_events(self) -> Iterator[Record]:
        # The active file comes first, so that events which a run rotates meanwhile are read twice instead of missed.
        yield from jsonl.read_records(EventLog(self._layout).active_file)
        for segment in list_segments(self._layout):
            yield from jsonl.read_records(segment)

    def _read_posted_events(self, exposures: Exposures, min_timestamp: int) -> _EventsByUser:
        """Return the exposed users' events from `min_timestamp` on, and their earlier ones with an order.

        Each event's payload is its record.
        """
        events_by_user = defaultdict(list)
        seen_keys = set()
        for record in self._iterate_api_events():
            user = self._resolve_user(get_visitor(record), record[RECEIVED_FIELD])
            is_relevant = user in exposures.users and (record[c.TIMESTAMP] >= min_timestamp or record[c.ORDER])
            if is_relevant and record[DEDUPLICATION_KEY] not in seen_keys:
                seen_keys.add(record[DEDUPLICATION_KEY])
                events_by_user[user].append(LoggedEvent.from_record(record, payload=record))
        return events_by_user

    def _read_exported_events(self, exposures: Exposures, min_timestamp: int, posted_orders: set[str]) -> _EventsByUser:
        """Return the exposed users' rows from `min_timestamp` on, and the earlier rows of orders that are named again.

        With those, the return of an earlier order doesn't cancel a later purchase.
        """
        source = self._config.events
        if not source:
            return {}
        assign_sessions = SessionAssigner(self._logins, find_session_prefix(source))
        tables = [converter.make_empty_rows(source, c.RAW_EVENTS)]
        for file in paths.list_files(source):
            for rows, rejects in converter.read_file(file, source, c.RAW_EVENTS):
                self.rejected_row_count += len(filter_errors(rejects))
                is_recent = pc.greater_equal(rows[c.TIMESTAMP], min_timestamp)
                candidate_rows = rows.filter(pc.or_(is_recent, pc.not_equal(rows[c.ORDER], "")))
                tables.append(self._user_id_format.convert_rows(assign_sessions(candidate_rows)))

        visitors_by_export_id = {assign_sessions.format_export_id(visitor): visitor for visitor in exposures.users}
        rows = concat_rows(tables)
        rows = rows.filter(pc.is_in(rows[c.USER], pa.array(list(visitors_by_export_id), pa.string())))
        is_recent = pc.greater_equal(rows[c.TIMESTAMP], min_timestamp)
        named_orders = posted_orders.union(rows[c.ORDER].filter(is_recent).to_pylist())
        rows = rows.filter(pc.or_(is_recent, pc.is_in(rows[c.ORDER], pa.array(list(named_orders), pa.string()))))
        events_by_user = defaultdict(list)
        for batch in deduplicate(rows, c.RAW_EVENTS).to_batches(_ROWS_PER_BATCH):
            for row in batch.to_pylist():
                events_by_user[visitors_by_export_id[row[c.USER]]].append(LoggedEvent.from_record(row))
        return events_by_user


def _to_outcome_event(event: LoggedEvent, target_behavior: str, catalogue_prices: Mapping[str, float]) -> OutcomeEvent:
    record = event.payload or {}
    price = record.get(c.PRICE)
    if price is None:
        price = catalogue_prices.get(event.item) or math.nan
    # Timestamps are whole seconds. The arrival time orders an event within its second, and an exported event, which
    # has none, counts as the end of its second.
    timestamp = min(max(record.get(RECEIVED_FIELD, math.inf), event.timestamp), event.timestamp + _END_OF_SECOND)
    return OutcomeEvent(
        timestamp=timestamp,
        is_purchase=event.behavior == target_behavior,
        revenue=price * (event.quantity or 1),
        response_id=record.get(RECOMMENDATION_FIELD, ""),
    )
