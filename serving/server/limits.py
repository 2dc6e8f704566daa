"""The embedded server's limits on request size and concurrency. `k` is limited by the signatures themselves."""

from facetrec.reader.files import limits as reader_limits

MAX_BODY_BYTES = 16 << 20
MAX_INSTANCES = 256
MAX_HISTORY_LENGTH = 10_000  # events, including padding
MAX_LIST_LENGTH = 10_000  # ids per instance in `candidates`, or in any other list that is not a filter
MAX_REQUEST_VALUES = 1 << 20  # summed over all inputs of a request
MAX_ID_BYTES = reader_limits.MAX_ID_BYTES
MAX_TEXT_BYTES = reader_limits.MAX_TEXT_BYTES
# MAX_TEXT_BYTES applies to the values of these inputs, and MAX_ID_BYTES to those of the other string inputs.
TEXT_INPUTS = frozenset({"review", "title", "description", "category", "brand", "categories", "brands"})

# A request with a larger body is "large": it needs an upload slot, and runs on the thread pool for large requests.
MAX_SMALL_BODY_BYTES = 256 << 10
UPLOAD_SLOT_COUNT = 16  # large requests in memory, per port
SMALL_REQUEST_THREAD_COUNT = 32  # most of these threads only wait for the result of a shared batch
LARGE_REQUEST_THREAD_COUNT = 2
MAX_PENDING_REQUESTS = 256  # applies separately to small requests, large requests, and uploads that wait for a slot
TRANSFER_TIMEOUT_SECONDS = 60.0  # to send a request, or to read a large response
UPLOAD_STALL_TIMEOUT_SECONDS = 1.0  # applies only while other uploads wait for a slot
