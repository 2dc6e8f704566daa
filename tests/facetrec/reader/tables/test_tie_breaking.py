import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.parsing.converter import make_empty_rows
from facetrec.reader.tables.deduplication import deduplicate
from facetrec.reader.tables.tie_breaking import check_order
from facetrec.schema.columns import EVENTS
from facetrec.schema.units import SECONDS_PER_DAY

TIMESTAMP = 1_700_000_000
EVENT_TUPLES = st.tuples(
    st.sampled_from("uv"), st.integers(TIMESTAMP, TIMESTAMP + 3), st.integers(0, 9), st.sampled_from("ab")
)


def make_views(events):
    """Return a table of views from (user, timestamp, sequence, item) tuples."""
    constants = {"behavior": "view", "category": "", "order": "", "quantity": 0}
    rows = [dict(zip(("user", "timestamp", "sequence", "item"), event, strict=True)) | constants for event in events]
    schema = make_empty_rows(Source(path="log", columns={"sequence": "step"}), EVENTS).schema
    return pa.Table.from_pylist(rows, schema)


@given(st.lists(EVENT_TUPLES))
def test_sequence_moves_each_tied_event_to_the_next_free_second(events):
    expected_rows = []
    previous_key = None
    for user, timestamp, sequence, item in sorted(set(events)):
        if not previous_key or previous_key[0] != user:
            new_timestamp = timestamp
        elif previous_key != (user, timestamp, sequence):
            new_timestamp = max(timestamp, new_timestamp + 1)
        previous_key = (user, timestamp, sequence)
        expected_rows.append({"user": user, "timestamp": new_timestamp, "item": item})

    rows = deduplicate(make_views(events), EVENTS)
    assert rows.schema == EVENTS.schema
    assert rows.select(["user", "timestamp", "item"]).to_pylist() == expected_rows


def test_date_only_log_of_single_day_users_raises_unless_order_is_irrelevant():
    rows = make_views([(str(user), SECONDS_PER_DAY * (19000 + user), 0, item) for user in range(60) for item in "ab"])
    with pytest.raises(InputError, match=r"100% of users.*`columns: \{sequence: NAME\}`"):
        check_order(Source(path="log"), rows)
    check_order(Source(path="log", columns={"sequence": []}), rows)
    check_order(Source(path="log"), rows.set_column(5, "order", rows["user"]))
    check_order(Source(path="log"), rows.set_column(2, "behavior", pa.repeat("purchase", len(rows))))
