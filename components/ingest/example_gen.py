"""ExampleGen's Beam pipeline, which reads the input files and writes four splits of Parquet records."""

from collections.abc import Iterable

import apache_beam as beam
import pandas as pd
from apache_beam.pvalue import AsIter, AsSingleton

from facetrec.components.ingest import drift_statistics, item_counts, splits
from facetrec.components.ingest.job import ExampleGenJob, Output, sum_counters
from facetrec.config.config import Config
from facetrec.reader.beam.read_by_user import ReadByUser
from facetrec.reader.tables import log_end
from facetrec.schema import columns as c
from facetrec.store import fingerprint
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Manifest
from facetrec.store.state.erasure_record import load_erased_ids
from facetrec.store.state.event_log import list_api_event_files
from facetrec.store.state.session_rows import SessionAssigner


def generate_examples(
    pipeline: beam.Pipeline, config: Config, model_name: str, output_uri: str, is_gated: bool = True
) -> None:
    """Build and run the pipeline.

    If `is_gated`, the candidate will be compared with the live model, so the split holds out rows that are later than
    the live model's data where there are enough.
    """
    live_version = RootLayout(config.root).get_live_version(model_name) if is_gated else None
    live_end = Manifest.load(live_version).trained_until if live_version else 0
    job = ExampleGenJob(config, model_name, output_uri, str(live_version or ""), live_end)
    data_hash = fingerprint.hash_data(config, model_name)
    table_spec = job.feedback.table
    api_files = list_api_event_files(config, table_spec)
    assign_sessions = SessionAssigner.from_config(config, table_spec)
    reader = ReadByUser(
        config,
        job.source,
        table_spec,
        api_files,
        erased_ids=load_erased_ids(config, assign_sessions.session_prefix),
        assign_sessions=assign_sessions,
    )

    with pipeline:
        # Each partition is a pair of its index and a table of whole users.
        unfiltered_partitions, rejects = pipeline | reader
        item_totals = _count_items(unfiltered_partitions) if job.split_settings.min_item_rows > 1 else None
        filtered = unfiltered_partitions | "FilterRows" >> beam.FlatMap(job.filter_rows, item_totals).with_outputs(
            Output.COUNTERS, Output.SAMPLE, main=Output.PARTITIONS
        )
        partitions = filtered[Output.PARTITIONS]

        # Global statistics, validation of the input, and the choice of the split.
        read_counters = filtered[Output.COUNTERS] | "SumReadCounters" >> beam.CombineGlobally(sum_counters)
        sample = AsSingleton(filtered[Output.SAMPLE] | "MergeSamples" >> beam.CombineGlobally(_merge_samples))
        hourly_counts = _count_hours(partitions)
        item_first_times = _find_item_first_times(partitions)
        input_counters = read_counters | "ValidateInput" >> beam.Map(
            job.validate_input,
            AsIter(rejects),
            AsSingleton(reader.usable_row_count),
            AsSingleton(reader.erased_row_count),
        )
        plan = AsSingleton(input_counters | "PlanSplit" >> beam.Map(job.plan_split, sample, hourly_counts))

        # The users' records, the catalogues, and the summary.
        write_users = beam.FlatMap(job.write_users, plan, hourly_counts, item_first_times)
        written = partitions | "WriteUsers" >> write_users.with_outputs(
            Output.ITEM_COUNTS, Output.RECENT_ITEM_COUNTS, Output.TIME_RANGES, main=Output.COUNTERS
        )
        recent_item_counts = written[Output.RECENT_ITEM_COUNTS] | "MergeRecentItemCounts" >> beam.CombineGlobally(
            item_counts.merge_item_counts
        )
        catalogue_counters = (
            written[Output.ITEM_COUNTS]
            | "MergeItemCountsBySplit" >> beam.CombinePerKey(item_counts.merge_item_counts)
            | "WriteCatalogue" >> beam.Map(job.write_catalogue, AsSingleton(recent_item_counts))
        )
        _ = (
            (input_counters, written[Output.COUNTERS], catalogue_counters)
            | "FlattenCounters" >> beam.Flatten()
            | "SumCounters" >> beam.CombineGlobally(sum_counters)
            | "WriteSummary" >> beam.Map(job.write_summary, plan, AsIter(written[Output.TIME_RANGES]), data_hash)
        )


def _count_items(partitions: beam.PCollection) -> AsSingleton:
    return AsSingleton(
        partitions
        | "CountItems" >> beam.MapTuple(lambda _, rows: item_counts.count_item_rows(rows))
        | "MergeItemCounts" >> beam.CombineGlobally(item_counts.merge_item_counts)
    )


def _count_hours(partitions: beam.PCollection) -> AsSingleton:
    return AsSingleton(
        partitions
        | "CountHours" >> beam.MapTuple(lambda _, rows: log_end.HourlyCounts.from_rows(rows))
        | "MergeHourlyCounts" >> beam.CombineGlobally(log_end.merge_hourly_counts)
    )


def _find_item_first_times(partitions: beam.PCollection) -> AsSingleton:
    return AsSingleton(
        partitions
        | "FindItemFirstTimes" >> beam.MapTuple(lambda _, rows: drift_statistics.find_item_first_times(rows))
        | "MergeItemFirstTimes" >> beam.CombineGlobally(drift_statistics.merge_item_first_times)
    )


def _merge_samples(samples: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Like `splits.merge_samples`, but also defined for no samples."""
    return splits.merge_samples([splits.sample_targets(c.EVENTS.schema.empty_table()), *samples])
