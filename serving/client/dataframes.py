"""Converting a caller's DataFrame to an Arrow table, by the same rules as an input file."""

import tempfile

import pandas as pd
import pyarrow as pa
from upath import UPath

from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.parsing import converter, rejects
from facetrec.reader.tables import dataframes, deduplication
from facetrec.schema import columns as c

# 1980-01-01. The reader takes an earlier time in a file for a placeholder, but a caller's times may have any origin.
_MIN_FILE_TIMESTAMP_SECONDS = 315_532_800


def read_events(dataframe: pd.DataFrame, events_source: Source | None) -> pa.Table:
    """Return the deduplicated events of `dataframe`, sorted by user and time.

    `events_source` is the config's `events` section, if there is one. It applies unless `dataframe` already has the
    standard column names.
    """
    if events_source is None or set(c.EVENTS.required) <= set(dataframe.columns):
        dataframe = _convert_datetimes_to_seconds(dataframe)
        events_source = Source(path=[], time_format="seconds" if _has_early_timestamps(dataframe) else None)
    return deduplication.deduplicate(_read_dataframe(dataframe, events_source, c.RAW_EVENTS), c.EVENTS)


def read_string_columns(dataframe: pd.DataFrame, column_names: list[str]) -> pa.Table:
    """Return the string columns `column_names`, with one row per row of `dataframe`. Only id columns are required."""
    required_names = tuple(name for name in column_names if name in c.EVENTS.required)
    table_spec = c.TableSpec("rows", pa.schema(dict.fromkeys(column_names, pa.string())), required_names)
    rows = _read_dataframe(dataframe, Source(path=[]), table_spec)
    if len(rows) < len(dataframe):
        raise InputError(
            f"The DataFrame needs a `{required_names[0]}` in every row; "
            f"only {len(rows):,} of its {len(dataframe):,} rows have one."
        )
    return rows


def _read_dataframe(dataframe: pd.DataFrame, source: Source, table_spec: c.TableSpec) -> pa.Table:
    """Read `dataframe` through a temporary file. A rejected row is an error, because every row needs a result."""
    if not len(dataframe):
        return table_spec.schema.empty_table()
    with tempfile.TemporaryDirectory() as temp_directory:
        file = UPath(temp_directory, "frame.parquet")
        dataframes.write_dataframe(dataframe, file)
        batches = list(converter.read_file(file, source, table_spec, display_name="the DataFrame"))
    for batch in batches:
        errors = rejects.filter_errors(batch.rejects)
        if len(errors):
            raise InputError(f"Row {errors['row'][0]} of the DataFrame can't be used: {errors['reason'][0]}.")
    return pa.concat_tables([batch.rows for batch in batches] or [table_spec.schema.empty_table()])


def _convert_datetimes_to_seconds(dataframe: pd.DataFrame) -> pd.DataFrame:
    """Replace a `timestamp` column of datetimes with epoch seconds. Naive datetimes are in UTC."""
    timestamps = dataframe.get(c.TIMESTAMP)
    if timestamps is None or timestamps.dtype.kind != "M":
        return dataframe
    time_since_epoch = pd.to_datetime(timestamps, utc=True) - pd.Timestamp(0, tz="UTC")
    return dataframe.assign(**{c.TIMESTAMP: time_since_epoch // pd.Timedelta(seconds=1)})


def _has_early_timestamps(dataframe: pd.DataFrame) -> bool:
    """Return whether the `timestamp` column is numeric and has a value that a file's reader would reject as early."""
    timestamps = dataframe.get(c.TIMESTAMP)
    if timestamps is None or timestamps.dtype.kind not in "iuf" or not len(timestamps):
        return False
    return bool(timestamps.min() < _MIN_FILE_TIMESTAMP_SECONDS)
