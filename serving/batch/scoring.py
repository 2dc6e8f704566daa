"""Batch scoring on Beam, through the same signatures that the server calls."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.ml.inference.base import ModelHandler, RunInference
from upath import UPath

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.reader.beam.read_by_user import partition_by_user
from facetrec.reader.parsing.converter import detect_user_id_format
from facetrec.reader.tables import log_end
from facetrec.schema import columns as c
from facetrec.schema.arrays import Arrays
from facetrec.serving.batch.inputs import iterate_request_rows
from facetrec.serving.batch.job import BatchJob
from facetrec.serving.batch.output import OutputWriter
from facetrec.serving.client.recommender import Recommender
from facetrec.serving.client.request import (
    ITEM_RECOMMENDATIONS_SCHEMA,
    PREDICTION,
    RATINGS_SCHEMA,
    USER_RECOMMENDATIONS_SCHEMA,
    SignatureRequest,
)
from facetrec.serving.saved_model.refreshed_model import RefreshedModel
from facetrec.store.io.parquet import read_table, write_table

# Output rows per task. Together with the size of an input partition, this bounds a worker's memory.
MAX_USER_TASK_ROWS = 1 << 20
MAX_ITEM_TASK_ROWS = 1 << 16


class ScoringTask(NamedTuple):
    """The work for one part of the output."""

    part_name: str
    rows: pa.Table  # a partition of the log, or a chunk of items or of user-item pairs
    query_ids: pa.Array | None = None  # the users or items to recommend for; None predicts a rating for each row
    now: int = 0  # epoch seconds; 0 keeps the request's `now`


def score_users(
    config: Config,
    model_name: str,
    request: SignatureRequest,
    output_path: str,
    users_file: str | None = None,
    at_log_end: bool = False,
) -> BatchJob:
    """Write recommendations for each user in `users_file`, or for all users, and return the finished job.

    Each user's whole history is used. With `at_log_end`, the end of the log replaces the request's `now`.
    """
    job = BatchJob(config, OutputWriter(output_path, USER_RECOMMENDATIONS_SCHEMA), users_file)
    with job.run_pipeline() as pipeline:
        handler = _RecommenderHandler(job, model_name, request)
        partitions, usable_row_count = job.read_by_user(pipeline, *config.get_source(model_name))
        if request.reads_history:
            behaviors = handler.refreshed_model.behaviors
            job.record_skipped_events(partitions | beam.Map(_count_unknown_behaviors, behaviors))

        # Each element of `groups` is (partition index, (tables of log rows, tables of the users to score)).
        if users_file is None:
            groups = partitions | "SelectAllUsers" >> beam.MapTuple(lambda index, rows: (index, ([rows], [rows])))
        else:
            user_id_format = detect_user_id_format(*config.get_source(model_name))
            user_tables = map(user_id_format.convert_rows, iterate_request_rows(users_file, (c.USER,)))
            user_chunks = pipeline | _DistributeChunks(job, user_tables) | beam.Values()
            user_partitions = user_chunks | "PartitionUsers" >> beam.FlatMap(
                partition_by_user, usable_row_count, config.partitions
            )
            groups = (partitions, user_partitions) | beam.CoGroupByKey()
        tasks = groups | beam.FlatMap(_create_user_tasks, _compute_queries_per_task(request, MAX_USER_TASK_ROWS))

        if at_log_end and request.reads_history:
            hourly_counts = (
                partitions
                | "CountRowsByHour" >> beam.MapTuple(lambda _, rows: log_end.HourlyCounts.from_rows(rows))
                | beam.CombineGlobally(log_end.merge_hourly_counts)
            )
            tasks |= "SetNowToLogEnd" >> beam.Map(
                lambda task, counts: task._replace(now=counts.estimate_end()), beam.pvalue.AsSingleton(hourly_counts)
            )
        _ = tasks | RunInference(handler) | beam.MapTuple(job.output.write_part)
    return job


def score_items(config: Config, model_name: str, request: SignatureRequest, output_path: str) -> BatchJob:
    """Write the similar or co-purchased items of each available item, and return the finished job."""
    job = BatchJob(config, OutputWriter(output_path, ITEM_RECOMMENDATIONS_SCHEMA))
    with job.run_pipeline() as pipeline:
        handler = _RecommenderHandler(job, model_name, request)
        catalogue = handler.refreshed_model.catalogue
        if catalogue is None:
            raise InputError(
                "This model was pushed before batch scoring of items existed; run `facetrec run` to push a new one."
            )
        items = catalogue.filter(catalogue[c.AVAILABLE]).select([c.ITEM]).sort_by(c.ITEM)
        chunk_size = _compute_queries_per_task(request, MAX_ITEM_TASK_ROWS)
        item_chunks = (items.slice(start, chunk_size) for start in range(0, len(items), chunk_size))
        column_names = ITEM_RECOMMENDATIONS_SCHEMA.names
        _ = (
            pipeline
            | _DistributeChunks(job, item_chunks)
            | "CreateTasks" >> beam.MapTuple(lambda name, rows: ScoringTask(name, rows, rows[c.ITEM].combine_chunks()))
            | RunInference(handler)
            | "RenameColumns" >> beam.MapTuple(lambda name, rows: (name, rows.rename_columns(column_names)))
            | beam.MapTuple(job.output.write_part)
        )
    return job


def score_pairs(config: Config, model_name: str, pairs_file: str, output_path: str) -> BatchJob:
    """Write a predicted rating for each row of `pairs_file`, in the same order, and return the finished job."""
    job = BatchJob(config, OutputWriter(output_path, RATINGS_SCHEMA), pairs_file)
    with job.run_pipeline() as pipeline:
        handler = _RecommenderHandler(job, model_name, SignatureRequest(model_name, "rate"))
        _ = (
            pipeline
            | _DistributeChunks(job, iterate_request_rows(pairs_file, (c.USER, c.ITEM), (c.REVIEW,)))
            | "CreateTasks" >> beam.MapTuple(lambda name, rows: ScoringTask(name, rows))
            | RunInference(handler)
            | beam.MapTuple(job.output.write_part)
        )
    return job


class _DistributeChunks(beam.PTransform):
    """Emits `chunks` as `(part name, table)` pairs, whose names sort in the order of the chunks.

    The chunks are written to temporary files while the pipeline is built. An invalid input file therefore fails before
    the pipeline starts, and a large one is divided among the workers.
    """

    def __init__(self, job: BatchJob, chunks: Iterable[pa.Table]) -> None:
        super().__init__()
        self._chunk_paths = []
        for index, rows in enumerate(chunks):
            chunk_file = job.output.temp_directory / f"{index:08d}"
            write_table(chunk_file, rows)
            self._chunk_paths.append(str(chunk_file))

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return begin | beam.Create(self._chunk_paths) | beam.Map(_read_chunk)


def _read_chunk(path: str) -> tuple[str, pa.Table]:
    chunk_file = UPath(path)
    return chunk_file.name, read_table(chunk_file)


def _compute_queries_per_task(request: SignatureRequest, max_output_rows: int) -> int:
    return max(1, max_output_rows // int(request.shared_inputs["k"][0]))


def _count_unknown_behaviors(partition: tuple[int, pa.Table], known_behaviors: list[str]) -> int:
    """Return the number of the partition's events whose behaviour is not in `known_behaviors`."""
    _, events = partition
    is_known = pc.is_in(events[c.BEHAVIOR], pa.array(known_behaviors, pa.string()))
    return len(events) - pc.sum(is_known).as_py()


def _create_user_tasks(group: Any, users_per_task: int) -> Iterator[ScoringTask]:
    """Divide the distinct users to score in one partition into tasks, in sorted order."""
    partition_index, (log_tables, user_tables) = group
    rows = next(iter(log_tables), c.EVENTS.schema.empty_table())  # a partition has at most one table
    user_arrays = [array for table in user_tables for array in table[c.USER].chunks]
    users = pc.unique(pa.chunked_array(user_arrays, pa.string()))
    users = users.take(pc.sort_indices(users))
    for start in range(0, len(users), users_per_task):
        yield ScoringTask(f"{partition_index:06d}-{start:09d}", rows, users[start : start + users_per_task])


class _RecommenderHandler(ModelHandler):
    """Runs `request` on the live version with the current data. Beam loads the model once per worker process."""

    def __init__(self, job: BatchJob, model_name: str, request: SignatureRequest) -> None:
        super().__init__()
        model_directory = job.output.temp_directory / "model"
        self.refreshed_model = RefreshedModel.from_live_version(
            job.config, model_name, request.shared_inputs, model_directory
        )
        self._request = request

    def load_model(self) -> Recommender:
        return Recommender(self.refreshed_model.directory, busy=True)

    def run_inference(
        self, batch: Sequence[ScoringTask], model: Recommender, inference_args: Any = None
    ) -> Iterator[tuple]:
        """Yield the part name and the output rows of each task."""

        def call_signature(signature: str, inputs: Arrays) -> Arrays:
            return model.call(signature, self.refreshed_model.adjust_inputs(inputs))

        for task in batch:
            if task.query_ids is None:
                ratings = pa.array(self._request.predict_ratings(call_signature, task.rows))
                output_rows = task.rows.select([c.USER, c.ITEM]).append_column(PREDICTION, ratings)
            else:
                request = self._request.with_now(task.now) if task.now else self._request
                output_rows = request.predict_recommendations(call_signature, task.rows, task.query_ids)
            yield task.part_name, output_rows

    def batch_elements_kwargs(self) -> dict[str, int]:
        return {"min_batch_size": 1, "max_batch_size": 1}  # a task is already a batch

    def get_num_bytes(self, batch: Sequence[ScoringTask]) -> int:
        return sum(task.rows.nbytes for task in batch)  # Beam's default would pickle the tasks to measure them
