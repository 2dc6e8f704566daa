"""Exporting users' recent histories, from which the shop API or a storefront builds MAINT's requests."""

from collections.abc import Mapping

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.reader.formats.column_mapping import is_return_behavior
from facetrec.reader.parsing.values import match_predicate
from facetrec.schema import columns as c
from facetrec.schema.padding import HISTORY_COLUMNS
from facetrec.serving.batch.job import BatchJob
from facetrec.serving.batch.output import OutputWriter

# The list columns of a raw history, from which `reconcile_events` can still match events and apply returns.
RAW_HISTORY_COLUMNS = HISTORY_COLUMNS | {
    "orders": c.ORDER,
    "quantities": c.QUANTITY,
    "event_ids": c.EVENT_ID,
    "reversals": c.REVERSAL,
}


def _build_schema(list_columns: Mapping[str, str]) -> pa.Schema:
    list_types = {name: pa.list_(c.RAW_EVENTS.schema.field(column).type) for name, column in list_columns.items()}
    return pa.schema({c.USER: pa.string()} | list_types)


def export_histories(config: Config, output_path: str, recent_event_count: int, is_raw: bool = False) -> BatchJob:
    """Write one record per user, with the lists of `HISTORY_COLUMNS`, and return the finished job.

    A record holds the user's last `recent_event_count` events, and every earlier event that `exclude: bought` needs.
    If `is_raw`, the events are not reconciled, and a record has the lists of `RAW_HISTORY_COLUMNS` and also the
    last event of each earlier item, for `exclude: seen`.
    """
    if config.events is None:
        raise InputError("The config has no `events` section, so there are no histories to export.")
    list_columns = RAW_HISTORY_COLUMNS if is_raw else HISTORY_COLUMNS
    output = OutputWriter(output_path, _build_schema(list_columns), supported_suffixes=(".jsonl", ".parquet"))
    job = BatchJob(config, output)
    retained_behaviors = [config.events.target, *config.events.exclude_behaviors]
    with job.run_pipeline() as pipeline:
        partitions, _ = job.read_by_user(pipeline, config.events, c.RAW_EVENTS if is_raw else c.EVENTS)
        histories = partitions | beam.Map(_build_histories, recent_event_count, retained_behaviors, list_columns)
        _ = histories | beam.MapTuple(job.output.write_part)
    return job


def _build_histories(
    partition: tuple[int, pa.Table],
    recent_event_count: int,
    retained_behaviors: list[str],
    list_columns: dict[str, str],
) -> tuple[str, pa.Table]:
    """Return the part name and the records for a partition, whose events are sorted by user and time."""
    partition_index, events = partition
    users, event_counts = pc.value_counts(events[c.USER]).flatten()
    history_ends = np.cumsum(event_counts.to_numpy())
    position_from_end = np.repeat(history_ends, event_counts) - np.arange(len(events))  # 1 for a user's last event
    has_retained_behavior = pc.is_in(events[c.BEHAVIOR], pa.array(retained_behaviors)).to_numpy()
    is_exported = (position_from_end <= recent_event_count) | has_retained_behavior
    if c.REVERSAL in events.column_names:
        is_exported |= match_predicate(events[c.BEHAVIOR].combine_chunks(), is_return_behavior)
        user_indices = np.repeat(np.arange(len(users)), event_counts)
        is_exported |= _mark_last_event_of_each_item(events, user_indices, has_retained_behavior)

    list_offsets = np.r_[0, np.cumsum(is_exported)[history_ends - 1]].astype(np.int32)
    list_arrays = [
        pa.ListArray.from_arrays(list_offsets, events[column].filter(is_exported).combine_chunks())
        for column in list_columns.values()
    ]
    return f"{partition_index:06d}", pa.table([users, *list_arrays], schema=_build_schema(list_columns))


def _mark_last_event_of_each_item(events: pa.Table, user_indices: np.ndarray, is_retained: np.ndarray) -> np.ndarray:
    """Return a mask of each user's last event with each item.

    The events of `is_retained` count separately, so that an item stays seen when its purchase is returned.
    """
    item_indices = pc.index_in(events[c.ITEM], events[c.ITEM].unique()).to_numpy()
    keys = (user_indices.astype(np.int64) << 32 | item_indices) << 1 | is_retained
    return ~pd.Series(keys).duplicated(keep="last").to_numpy()
