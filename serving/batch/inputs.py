"""Reading a request's inputs directly from files, without Beam."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.config import Config
from facetrec.config.sources import Source
from facetrec.reader.files import paths
from facetrec.reader.parsing import converter
from facetrec.reader.parsing.rejects import check_rejected
from facetrec.reader.tables import catalogue, deduplication, log_end
from facetrec.schema import columns as c
from facetrec.store.state.erasure_record import load_erased_ids
from facetrec.store.state.event_log import list_api_event_files
from facetrec.store.state.session_rows import SessionAssigner


def iterate_request_rows(
    path: str, required_columns: tuple[str, ...], optional_columns: tuple[str, ...] = ()
) -> Iterator[pa.Table]:
    """Yield the string columns of a request file, such as that of `--users` or `--pairs`, in batches.

    A rejected row is an error, because every row needs a result.
    """
    schema = pa.schema(dict.fromkeys(required_columns + optional_columns, pa.string()))
    table_spec = c.TableSpec(path, schema, required_columns)
    source = Source(path=path, max_rejected=0)
    row_count = 0
    for file in paths.list_files(source):
        for rows, rejects in converter.read_file(file, source, table_spec):
            row_count += len(rows) + len(rejects)
            if len(rejects):
                check_rejected(source, table_spec, row_count, len(rejects), rejects)
            yield rows


def read_ids(path: str, column: str) -> list[str]:
    """Return the values of `column` in the file at `path`."""
    return [value for rows in iterate_request_rows(path, (column,)) for value in rows[column].to_pylist()]


def read_user_rows(config: Config, model_name: str, user: str) -> tuple[pa.Table, int]:
    """Return one user's events or reviews in time order, and the end of the whole log in epoch seconds.

    An erased user has no rows.
    """
    source, table_spec = config.get_source(model_name)
    raw_table_spec = converter.get_raw_table(table_spec)
    empty_table = converter.make_empty_rows(source, raw_table_spec)
    assign_sessions = SessionAssigner.from_config(config, table_spec)
    user_id_format = None
    user_tables = [empty_table]
    hourly_counts = log_end.merge_hourly_counts([])
    for file, file_source in paths.list_files_with_sources(source, list_api_event_files(config, table_spec)):
        for batch in converter.read_file(file, file_source, raw_table_spec):
            user_id_format = user_id_format or converter.get_user_id_format(batch)
            rows = user_id_format.convert_rows(assign_sessions(batch.rows))
            user_tables.append(rows.filter(pc.equal(rows[c.USER], user_id_format.convert_id(user))))
            batch_counts = log_end.HourlyCounts.from_rows(converter.drop_reversals(rows))
            hourly_counts = log_end.merge_hourly_counts([hourly_counts, batch_counts])
    if user in load_erased_ids(config, assign_sessions.session_prefix):
        user_tables = [empty_table]
    user_rows = deduplication.deduplicate(deduplication.concat_rows(user_tables), table_spec)
    return user_rows, hourly_counts.estimate_end()


def read_titles(config: Config, items: list[str]) -> dict[str, str]:
    """Return the title of each of `items` that is in the config's catalogue."""
    if not config.items:
        return {}
    catalogue_rows = catalogue.read_items(config.items).rows
    matching_rows = catalogue_rows.filter(pc.is_in(catalogue_rows[c.ITEM], pa.array(items, pa.string())))
    return dict(zip(matching_rows[c.ITEM].to_pylist(), matching_rows[c.TITLE].to_pylist(), strict=True))
