"""Reading the current ratings for a refresh, with the validation and the time window of training."""

import pyarrow as pa

from facetrec.config.sources import Source
from facetrec.reader.files.paths import list_files
from facetrec.reader.parsing.converter import get_user_id_format, read_file
from facetrec.reader.parsing.rejects import MAX_REJECT_EXAMPLES, check_rejected, filter_errors
from facetrec.reader.tables.log_end import HourlyCounts, compute_window_start
from facetrec.schema import columns as c

# The reviews table without the review text.
RATINGS_TABLE = c.TableSpec(
    "ratings", pa.schema([column for column in c.REVIEWS.schema if column.name != c.REVIEW]), c.REVIEWS.required
)


def read_validated_ratings(source: Source) -> pa.Table:
    """Read the ratings of `source`. Raises InputError if it has none, or more rejected rows than it allows."""
    tables = [RATINGS_TABLE.schema.empty_table()]
    first_errors = c.REJECTS_SCHEMA.empty_table()
    error_count = 0
    user_id_format = None
    for file in list_files(source):
        for batch in read_file(file, source, RATINGS_TABLE):
            user_id_format = user_id_format or get_user_id_format(batch)
            errors = filter_errors(batch.rejects)
            tables.append(user_id_format.convert_rows(batch.rows))
            error_count += len(errors)
            if len(first_errors) < MAX_REJECT_EXAMPLES:
                first_errors = pa.concat_tables([first_errors, errors])
    ratings = pa.concat_tables(tables)
    check_rejected(source, c.REVIEWS, len(ratings) + error_count, error_count, first_errors)
    return ratings


def select_window(ratings: pa.Table, window_days: float | None) -> pa.Table:
    """Return the `ratings` of the log's last `window_days` days, or all of them for None."""
    timestamps = ratings[c.TIMESTAMP].to_numpy()
    window_start = compute_window_start(timestamps, HourlyCounts.from_rows(ratings).estimate_end(), window_days)
    return ratings if window_start is None else ratings.filter(timestamps >= window_start)
