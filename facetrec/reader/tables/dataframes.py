"""Writing a DataFrame as a file, so that it is read by the same rules as any other input."""

from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from facetrec.errors import InputError
from facetrec.reader.files.batch import format_value


def write_dataframe(frame: pd.DataFrame, file: Path | UPath | str) -> None:
    """Write `frame` as Parquet. A named index level becomes a column, unless a column has that name."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_names:
        frame = frame.reset_index(index_names)
    names = pd.Index([_format_column_name(label) for label in frame.columns])
    if names.has_duplicates:
        raise InputError(f"The DataFrame has more than one column called {names[names.duplicated()][0]!r}.")
    table = pa.table({name: _convert_series(frame.iloc[:, index]) for index, name in enumerate(names)})
    with UPath(file).open("wb") as stream:
        # Without compression, a repetitive column can't exceed the reader's expansion limit.
        pq.write_table(table, stream, compression="none", coerce_timestamps="us", allow_truncated_timestamps=True)


def _format_column_name(label: Hashable) -> str:
    """Return a column label as a string. The levels of a MultiIndex label are joined by dots."""
    return ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _convert_series(series: pd.Series) -> pa.Array:
    """Convert a column to its Arrow type, or to strings if it has none or mixes Python types."""
    if isinstance(series.dtype, (pd.CategoricalDtype, pd.SparseDtype, pd.PeriodDtype, pd.IntervalDtype)):
        series = series.astype(object)
    if series.dtype == np.float16:
        series = series.astype(np.float32)
    # Arrow would coerce mixed types to one, such as dates and datetimes to dates.
    has_mixed_types = series.dtype == object and series.dropna().map(type).nunique() > 1
    if not has_mixed_types:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(series, from_pandas=True)
    return pa.array([_format_element(value) for value in series], pa.string())


def _format_element(value: Any) -> str | None:
    if pd.isna(value) is True:  # for a list, `isna` returns an array
        return None
    return format_value(value.tolist() if isinstance(value, (np.ndarray, np.number)) else value)
