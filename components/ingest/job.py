"""The steps of ExampleGen's pipeline that run on Beam workers."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from apache_beam.pvalue import TaggedOutput
from upath import UPath

from facetrec.components.ingest import drift_statistics, item_counts, records, splits
from facetrec.components.ingest.dataset import (
    ALL,
    CATALOGUE_FILE,
    SUMMARY_FILE,
    TEST,
    TRAIN,
    VALIDATION,
    get_split_directory,
)
from facetrec.components.ingest.feedback import get_feedback
from facetrec.config.config import MODEL_SECTIONS, Config
from facetrec.reader.beam.read_by_user import SortedRejects
from facetrec.reader.files.paths import list_files
from facetrec.reader.formats.scanner import peek_table
from facetrec.reader.parsing import rejects as parsing_rejects
from facetrec.reader.tables import coverage, tie_breaking
from facetrec.reader.tables.catalogue import read_items_with_stock_counts
from facetrec.reader.tables.log_end import HourlyCounts
from facetrec.schema import columns as c
from facetrec.store.io.atomic import write_atomically
from facetrec.store.layout import RootLayout
from facetrec.store.registry.weights import read_known_items
from facetrec.store.results import DataSummary, SplitPlan, SplitSize, WindowStatistics
from facetrec.store.state import stock_overrides
from facetrec.store.state.catalogue import Catalogue

SPLIT_INDICES = {TRAIN: splits.TRAIN_INDEX, VALIDATION: splits.VALIDATION_INDEX, TEST: splits.TEST_INDEX}
ROW_GROUP_BYTES = 8 << 20  # StatisticsGen and Transform read one row group at a time
LOG_START_QUANTILE = 0.01  # of the timestamps; the drift windows treat earlier rows as outliers

# A Counter with (topic, name) keys. Given the hint `Counter`, newer Beam releases pass it on as a plain dict.
Counters = Any
# The topics. Each split's name is also one, with the names "rows", "targets", "users", "items" and "complete".
_READ = "read"  # deduplicated rows, by behaviour or rating
_WRITTEN = "written"  # rows of the split "all", by behaviour or rating
_SKIPPED = "skipped"  # rejected and filtered rows, by reason


class Output:
    """The tags of the steps' outputs."""

    PARTITIONS = "partitions"
    COUNTERS = "counters"
    SAMPLE = "sample"
    ITEM_COUNTS = "item_counts"
    RECENT_ITEM_COUNTS = "recent_item_counts"
    TIME_RANGES = "time_ranges"


@dataclass
class ExampleGenJob:
    """The settings and the steps of one ExampleGen run. The public methods are in pipeline order."""

    config: Config
    model_name: str
    output_uri: str
    live_version_uri: str  # empty if there is no live model to compare with
    live_end: int  # the end of the live model's data in epoch seconds, or 0

    def __post_init__(self) -> None:
        self.feedback = get_feedback(self.model_name)
        self.source = getattr(self.config, MODEL_SECTIONS[self.model_name])
        self.split_settings = getattr(self.config, self.model_name).split

    def filter_rows(self, partition: Any, item_totals: Any) -> Iterator[Any]:
        """Apply the limits on each item's and each user's rows, and sample the remaining targets.

        `item_totals` holds the item counts of all partitions, or None if there is no limit for items.
        """
        partition_index, rows = partition
        tie_breaking.check_order(self.source, rows)
        counters = self._count_feedback_types(_READ, rows)
        if item_totals is not None:
            frequent_items = item_counts.select_frequent_items(item_totals, self.split_settings.min_item_rows)
            is_frequent = pc.is_in(rows[c.ITEM], pa.array(frequent_items, pa.string())).to_numpy()
            rows = _filter_and_count(rows, is_frequent, counters, "item has too few rows")
        rows = self._filter_by_user_targets(rows, counters)
        rows = self._filter_by_user_rows(rows, counters)
        yield TaggedOutput(Output.COUNTERS, counters)
        if len(rows):
            yield partition_index, rows
            yield TaggedOutput(Output.SAMPLE, splits.sample_targets(rows.filter(self._get_target_mask(rows))))

    def validate_input(
        self, counters: Counter, rejects: Iterable[pa.Table], usable_row_count: int, erased_row_count: int
    ) -> Counters:
        """Write the rejects file. Raise InputError if too many rows are rejected or the target behaviour is absent."""
        type_counts = _select_topic(counters, _READ)
        with TemporaryFile() as spool_file:
            counters = counters + self._report_rejects(
                SortedRejects(rejects, spool_file),
                self.source,
                self.feedback.table,
                usable_row_count + erased_row_count,
            )
        counters[_SKIPPED, "duplicate or replaced"] = usable_row_count - sum(type_counts.values())
        counters[_SKIPPED, "erased user"] = erased_row_count
        target_behavior = getattr(self.source, "target", None)
        if target_behavior and target_behavior not in type_counts:
            raise parsing_rejects.make_missing_target_error(target_behavior, type_counts)
        return counters

    def plan_split(self, _: Counter, target_sample: pd.DataFrame, hourly_counts: HourlyCounts) -> SplitPlan:
        """Choose the split. The unused input makes Beam run this step after `validate_input`."""
        log_end = hourly_counts.estimate_end()
        return splits.plan_split(
            target_sample, self.split_settings, self.feedback, log_end, self.config.window_days, self.live_end
        )

    def write_users(
        self, partition: Any, plan: SplitPlan, hourly_counts: HourlyCounts, item_first_times: pd.Series
    ) -> Iterator[Any]:
        """Write a partition's records for each split, and yield its counts for the catalogues and the summary."""
        partition_index, rows = partition
        counters: Counter = Counter()
        if plan.since is not None:
            rows = _filter_and_count(rows, rows[c.TIMESTAMP].to_numpy() >= plan.since, counters, "before the window")
        if not len(rows):
            yield counters
            return

        is_training_row = self._write_splits(partition_index, rows, plan, counters)
        yield TaggedOutput(Output.ITEM_COUNTS, (TRAIN, item_counts.count_item_rows(rows.filter(is_training_row))))
        yield TaggedOutput(Output.ITEM_COUNTS, (ALL, item_counts.count_item_rows(rows)))
        recent_items = pa.table({c.ITEM: coverage.select_recent_items(rows)})
        yield TaggedOutput(Output.RECENT_ITEM_COUNTS, item_counts.count_item_rows(recent_items))

        timestamps = rows[c.TIMESTAMP].to_numpy()
        is_in_range = timestamps <= plan.until
        if is_in_range.any():
            valid_timestamps = timestamps[is_in_range]
            yield TaggedOutput(Output.TIME_RANGES, (int(valid_timestamps.min()), int(valid_timestamps.max())))
            counters += self._count_drift_statistics(rows.filter(is_in_range), plan, hourly_counts, item_first_times)
        yield counters + self._count_feedback_types(_WRITTEN, rows)

    def write_catalogue(self, split_counts: Any, recent_item_counts: pd.DataFrame) -> Counters:
        """Write a split's catalogue, given the split's name with its item counts.

        `recent_item_counts` counts the log's latest rows. Unless the config sets `complete`, the items file's coverage
        of those rows decides whether the file is complete.
        """
        split, counts = split_counts
        counters: Counter = Counter()
        layout = RootLayout(self.config.root)
        source = self.config.items
        file_catalogue = Catalogue.create_empty()
        removed_items = []
        if source:
            read_time = time.time()
            file_items, rejects = read_items_with_stock_counts(source)
            file_catalogue = Catalogue.from_rows(layout, file_items, read_time)
            item_ids = file_items[c.ITEM].to_numpy()
            if split == ALL:
                counters += self._report_rejects([rejects], source, c.ITEMS, len(file_items))
                if len(item_ids) and not counts[c.ITEM].isin(item_ids).any():
                    raise coverage.make_id_mismatch_error(counts[c.ITEM].tolist(), item_ids.tolist())
            is_complete = _infer_complete(item_ids, recent_item_counts) if source.complete is None else source.complete
            counters[split, "complete"] = int(is_complete)
            removed_items = counts[c.ITEM] if is_complete else file_catalogue.removed_rows[c.ITEM].to_pylist()
        file_items = stock_overrides.apply_overrides(layout, file_catalogue)
        catalogue = item_counts.build_catalogue(counts, file_items, removed_items)
        self._write_records(records.make_item_records(catalogue, self.feedback.table), split, CATALOGUE_FILE)
        return counters + Counter({(split, "items"): len(catalogue)})

    def write_summary(
        self, counters: Counter, plan: SplitPlan, time_ranges: Iterable[tuple[int, int]], data_hash: str
    ) -> None:
        first_times, last_times = zip(*time_ranges, strict=True)
        type_counts = _select_topic(counters, _WRITTEN)
        statistics = drift_statistics.build_window_statistics(counters)
        split_sizes = {
            split: SplitSize(
                rows=counters[split, "rows"], targets=counters[split, "targets"], users=counters[split, "users"]
            )
            for split in SPLIT_INDICES
        }
        summary = DataSummary(
            hash=data_hash,
            plan=plan,
            rows=sum(type_counts.values()),
            users=counters[ALL, "users"],
            items=counters[ALL, "items"],
            first=min(first_times),
            last=max(last_times),
            kinds=type_counts,
            set_aside=_select_topic(counters, _SKIPPED),
            splits=split_sizes,
            complete=counters[ALL, "complete"] > 0,
            renames=self._collect_behavior_renames(),
            whole=statistics[drift_statistics.WHOLE_LOG],
            old=statistics.get(drift_statistics.BEFORE_LIVE_END, WindowStatistics()),
            windows={period: values for period, values in statistics.items() if isinstance(period, int)},
            time_zone_overlaps=list(drift_statistics.find_time_zone_overlaps(counters)),
        )
        (UPath(self.output_uri) / SUMMARY_FILE).write_text(summary.model_dump_json())

    def _get_target_mask(self, rows: pa.Table) -> np.ndarray:
        return self.feedback.get_target_mask(rows, self.source)

    def _filter_by_user_targets(self, rows: pa.Table, counters: Counter) -> pa.Table:
        """Drop the users with fewer than `min_user_targets` targets."""
        if not self.split_settings.min_user_targets or not len(rows):
            return rows
        user_starts = records.find_user_starts(rows)
        target_counts = np.add.reduceat(self._get_target_mask(rows), user_starts[:-1], dtype=int)
        has_enough_targets = np.repeat(target_counts >= self.split_settings.min_user_targets, np.diff(user_starts))
        return _filter_and_count(rows, has_enough_targets, counters, f"user has too few {self.feedback.target_noun}")

    def _filter_by_user_rows(self, rows: pa.Table, counters: Counter) -> pa.Table:
        """Drop the users with fewer than `min_user_rows` rows, and keep the latest `max_user_rows` of the others."""
        max_user_rows = self.split_settings.max_user_rows
        user_starts = records.find_user_starts(rows)
        row_counts = np.diff(user_starts)
        has_enough_rows = np.repeat(row_counts >= self.split_settings.min_user_rows, row_counts)
        is_recent = np.repeat(user_starts[1:], row_counts) - np.arange(len(rows)) <= max_user_rows
        rows = _filter_and_count(rows, has_enough_rows, counters, "user has too few rows")
        reason = f"before the user's latest {max_user_rows} rows"
        return _filter_and_count(rows, is_recent[has_enough_rows], counters, reason)

    def _write_splits(self, partition_index: int, rows: pa.Table, plan: SplitPlan, counters: Counter) -> np.ndarray:
        """Write the four splits of `rows`, add their sizes to `counters`, and return the mask of the training rows."""
        is_target = self._get_target_mask(rows)
        split_indices = splits.assign_splits(rows, is_target, plan, self.split_settings, self.config.seed)
        if self.split_settings.hide_targets:
            is_visible = ~splits.find_leaking_rows(rows, is_target, split_indices)
        else:
            is_visible = np.ones(len(rows), bool)
        user_starts = records.find_user_starts(rows)

        for split, split_index in SPLIT_INDICES.items():
            is_in_split = is_visible & (split_indices == split_index)
            user_has_target = np.logical_or.reduceat(is_in_split & is_target, user_starts[:-1])
            counters[split, "rows"] = is_in_split.sum()
            counters[split, "targets"] = (is_in_split & is_target).sum()
            counters[split, "users"] = user_has_target.sum()
            if split == TRAIN:
                self._write_user_records(split, partition_index, rows.filter(is_in_split))
            else:
                # A held-out split also stores the earlier splits' rows of its users, as their history.
                is_stored = is_visible & (split_indices <= split_index)
                is_stored &= np.repeat(user_has_target, np.diff(user_starts))
                self._write_user_records(split, partition_index, rows.filter(is_stored), is_in_split[is_stored])
        self._write_user_records(ALL, partition_index, rows)
        counters[ALL, "users"] = len(user_starts) - 1
        return is_visible & (split_indices == splits.TRAIN_INDEX)

    def _count_drift_statistics(
        self, rows: pa.Table, plan: SplitPlan, hourly_counts: HourlyCounts, item_first_times: pd.Series
    ) -> Counter:
        windows = None
        trained_items = []
        if self.live_version_uri:
            log_start = max(hourly_counts.compute_quantile(LOG_START_QUANTILE), plan.since or 0)
            windows = drift_statistics.TimeWindows.from_span(log_start, self.live_end, plan.until)
            trained_items = read_known_items(UPath(self.live_version_uri))
        type_column = self.feedback.type_column
        return drift_statistics.count_statistics(rows, type_column, windows, item_first_times, trained_items)

    def _count_feedback_types(self, topic: str, rows: pa.Table) -> Counter:
        value_counts = pc.value_counts(rows[self.feedback.type_column].cast(pa.string())).to_pylist()
        return Counter({(topic, entry["values"]): entry["counts"] for entry in value_counts})

    def _collect_behavior_renames(self) -> dict[str, str]:
        """Return the behaviour renames of the config, and those of each file's published format."""
        renames: dict[str, str] = {}
        for file in list_files(self.source):
            renames |= peek_table(file, self.source)[0].behaviors
        return renames

    def _report_rejects(
        self, rejects: Iterable[pa.Table], source: Any, table_spec: c.TableSpec, usable_row_count: int
    ) -> Counter:
        """Write or remove the rejects file of `table_spec`, and count its rows by reason.

        `rejects` is iterated twice. Raises InputError if the errors exceed the source's `max_rejected`.
        """
        counters: Counter = Counter()
        error_count = 0
        first_errors = c.REJECTS_SCHEMA.empty_table()
        for chunk in rejects:
            counters.update((_SKIPPED, f"{table_spec.name}: {reason}") for reason in chunk["reason"].to_pylist())
            errors = parsing_rejects.filter_errors(chunk)
            error_count += len(errors)
            if not len(first_errors):
                first_errors = errors

        file = RootLayout(self.config.root).get_rejects_file(table_spec.name)
        if counters:
            # The steps of both models write the catalogue's rejects file, possibly at the same time.
            with write_atomically(file) as temp_file:
                parsing_rejects.write_rejects(rejects, temp_file)
        else:
            file.unlink(missing_ok=True)
        parsing_rejects.check_rejected(source, table_spec, usable_row_count + error_count, error_count, first_errors)
        return counters

    def _write_user_records(
        self, split: str, partition_index: int, rows: pa.Table, is_held_out: np.ndarray | None = None
    ) -> None:
        if not len(rows):
            return
        if is_held_out is None:
            is_held_out = np.zeros(len(rows), bool)
        rows = rows.append_column(records.HELD_OUT, pa.array(is_held_out))
        user_records = records.make_user_records(rows, self.feedback.table)
        self._write_records(user_records, split, f"users-{partition_index:05}.parquet")

    def _write_records(self, table: pa.Table, split: str, file_name: str) -> None:
        directory = get_split_directory(UPath(self.output_uri), split)
        directory.mkdir(parents=True, exist_ok=True)
        row_group_size = 1 + len(table) * ROW_GROUP_BYTES // (1 + table.nbytes)
        with (directory / file_name).open("wb") as stream:
            pq.write_table(table, stream, row_group_size=row_group_size)


def sum_counters(partial_counters: Iterable[Counters]) -> Counters:
    return sum(partial_counters, Counter())


def _filter_and_count(rows: pa.Table, mask: np.ndarray, counters: Counter, reason: str) -> pa.Table:
    """Return the rows where `mask` is true, and count the others as skipped for `reason`."""
    counters[_SKIPPED, reason] += int(len(rows) - mask.sum())
    return rows if mask.all() else rows.filter(mask)


def _infer_complete(item_ids: np.ndarray, recent_item_counts: pd.DataFrame) -> bool:
    """Return whether `item_ids` cover enough of the log's latest rows to be the complete catalogue."""
    row_counts = recent_item_counts[records.COUNT]
    is_covered = recent_item_counts[c.ITEM].isin(item_ids)
    return coverage.is_complete(row_counts[is_covered].sum(), row_counts.sum())


def _select_topic(counters: Counter, topic: str) -> dict[str, int]:
    """Return the non-zero counts of `topic`, sorted by name."""
    counts = {name: int(count) for (key_topic, name), count in counters.items() if key_topic == topic and count}
    return dict(sorted(counts.items()))
