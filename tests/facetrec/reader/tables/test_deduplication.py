import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from facetrec.reader.tables.deduplication import deduplicate
from facetrec.schema.columns import EVENTS, REVIEWS

LETTERS = st.sampled_from("ab")
TIMESTAMPS = st.integers(0, 2)
EVENT_TUPLES = st.tuples(LETTERS, LETTERS, LETTERS, TIMESTAMPS, st.sampled_from(["", "c"]), LETTERS, st.integers(1, 2))
REVIEW_TUPLES = st.tuples(LETTERS, LETTERS, st.integers(1, 3), TIMESTAMPS, LETTERS)


def deduplicate_tuples(rows, table):
    records = [dict(zip(table.schema.names, row, strict=True)) for row in rows]
    result = deduplicate(pa.Table.from_pylist(records, table.schema), table)
    return [tuple(row.values()) for row in result.to_pylist()]


def get_sort_key(row):
    """Order by user, timestamp and then all columns."""
    return row[0], row[3], row


@given(st.lists(EVENT_TUPLES))
def test_one_event_is_kept_per_user_item_behavior_and_timestamp(events):
    event_by_key = {event[:4]: event for event in sorted(events)}
    assert deduplicate_tuples(events, EVENTS) == sorted(event_by_key.values(), key=get_sort_key)


@given(st.lists(REVIEW_TUPLES))
def test_latest_rating_is_kept_per_user_and_item(reviews):
    review_by_key = {review[:2]: review for review in sorted(reviews, key=get_sort_key)}
    assert deduplicate_tuples(reviews, REVIEWS) == sorted(review_by_key.values(), key=get_sort_key)
