"""Column names and Arrow schemas of the tables that the reader returns."""

from dataclasses import dataclass

import pyarrow as pa

USER = "user"
ITEM = "item"
BEHAVIOR = "behavior"
TIMESTAMP = "timestamp"
SESSION = "session"
SEQUENCE = "sequence"  # breaks ties between a user's events that have the same timestamp
STATUS = "status"  # an order's status, such as "refunded"
RATING = "rating"
REVIEW = "review"
TITLE = "title"
DESCRIPTION = "description"
CATEGORY = "category"
BRAND = "brand"
AVAILABLE = "available"
GROUP = "group"  # shared by the variants of one product
ORDER = "order"
QUANTITY = "quantity"
PRICE = "price"
BOOST = "boost"  # multiplies an item's score; 0 means no boost
EVENT_ID = "event_id"  # the shop's own id of an event, which is the same in the export and in the API
REVERSAL = "reversal"  # RETURN or CANCELLATION for a row that reverses a purchase, and otherwise ""
IS_POSTED = "is_posted"  # whether the row came through the shop API
DERIVED_COLUMNS = (REVERSAL, IS_POSTED)  # the reader computes these, and never maps a file's column to them

RETURN = "return"  # a purchase with a negative quantity
CANCELLATION = "cancellation"  # a purchase with a status such as "refunded"

CATEGORY_SEPARATOR = "|"  # between the levels of a category path
MISSING_TIMESTAMP = 0  # the timestamp of a review that has none


@dataclass(frozen=True)
class TableSpec:
    """The schema of a table, and the columns in which every input row must have a value.

    No value is null: a missing string is "", a missing amount is 0, and an item is available by default.
    """

    name: str
    schema: pa.Schema
    required: tuple[str, ...]


EVENTS = TableSpec(
    "events",
    pa.schema(
        {
            USER: pa.string(),
            ITEM: pa.string(),
            BEHAVIOR: pa.string(),
            TIMESTAMP: pa.int64(),
            CATEGORY: pa.string(),
            ORDER: pa.string(),
            QUANTITY: pa.float32(),
        }
    ),
    required=(USER, ITEM, BEHAVIOR, TIMESTAMP),
)
# Events before reconciliation, with the rows that reverse a purchase. Deduplication converts them to EVENTS.
RAW_EVENTS = TableSpec(
    EVENTS.name,
    pa.schema([*EVENTS.schema, (EVENT_ID, pa.string()), (REVERSAL, pa.string()), (IS_POSTED, pa.bool_())]),
    EVENTS.required,
)
REVIEWS = TableSpec(
    "reviews",
    pa.schema({USER: pa.string(), ITEM: pa.string(), RATING: pa.float32(), TIMESTAMP: pa.int64(), REVIEW: pa.string()}),
    required=(USER, ITEM, RATING),
)
ITEMS = TableSpec(
    "items",
    pa.schema(
        {
            ITEM: pa.string(),
            TITLE: pa.string(),
            DESCRIPTION: pa.string(),
            CATEGORY: pa.string(),
            BRAND: pa.string(),
            AVAILABLE: pa.bool_(),
            GROUP: pa.string(),
            PRICE: pa.float32(),
            BOOST: pa.float32(),
        }
    ),
    required=(ITEM,),
)

# The input rows that were rejected or skipped. `row` is the 1-based line number in the file `source`.
REJECTS_SCHEMA = pa.schema({"source": pa.string(), "row": pa.int64(), "reason": pa.string(), "text": pa.string()})
