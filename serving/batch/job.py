"""The Beam pipeline, input validation and output handling that all batch jobs share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter

import apache_beam as beam
import orjson
import pyarrow as pa
from apache_beam.options.pipeline_options import PipelineOptions
from upath import UPath

from facetrec.config.config import Config
from facetrec.config.sources import Source
from facetrec.reader.beam.options import build_beam_options, unwrap_input_errors
from facetrec.reader.beam.read_by_user import ReadByUser
from facetrec.reader.parsing.rejects import MAX_REJECT_EXAMPLES, check_rejected, filter_errors
from facetrec.schema import columns as c
from facetrec.serving.batch.output import OutputWriter
from facetrec.store.overwrite_check import check_output_is_not_input
from facetrec.store.state.erasure_record import load_erased_ids
from facetrec.store.state.event_log import list_api_event_files
from facetrec.store.state.session_rows import SessionAssigner

# The number of rejected rows, and the first few of them.
_RejectSummary = tuple[int, list]


class BatchJob:
    """A Beam pipeline whose output is published only if it succeeds and few enough input rows were rejected.

    Workers pass their counts back through files in the output's temporary directory.

    Attributes:
        rejected_row_count: After the run, the number of input rows that couldn't be read.
        skipped_event_count: After the run, the number of events whose behaviour the model doesn't know.
    """

    def __init__(self, config: Config, output: OutputWriter, request_file: str | None = None) -> None:
        """Raises `InputError` if the output would overwrite `request_file` or an input of `config`."""
        check_output_is_not_input(str(output.path), config, request_file)
        self.config = config
        self.output = output
        self.rejected_row_count = 0
        self.skipped_event_count = 0
        self._row_counts_file = output.temp_directory / "row_counts.json"
        self._skipped_count_file = output.temp_directory / "skipped.txt"
        self._input: tuple[Source, c.TableSpec] | None = None

    @contextmanager
    def run_pipeline(self) -> Iterator[beam.Pipeline]:
        """Yield an empty pipeline to build. At the end of the block, run it and publish the output."""
        with self.output.open():
            with (
                unwrap_input_errors(),
                beam.Pipeline(options=PipelineOptions(build_beam_options(self.config))) as pipeline,
            ):
                yield pipeline
            if self._skipped_count_file.exists():
                self.skipped_event_count = int(self._skipped_count_file.read_text())
            if self._input:
                self._check_rejected_rows(*self._input)

    def read_by_user(
        self, pipeline: beam.Pipeline, source: Source, table_spec: c.TableSpec
    ) -> tuple[beam.PCollection, beam.pvalue.AsSingleton]:
        """Read `source`, together with the events that the shop API has logged.

        Returns the `(partition index, rows)` pairs, and the number of usable rows as a side input.
        """
        self._input = (source, table_spec)
        api_files = list_api_event_files(self.config, table_spec)
        assign_sessions = SessionAssigner.from_config(self.config, table_spec)
        read_transform = ReadByUser(
            self.config,
            source,
            table_spec,
            api_files,
            erased_ids=load_erased_ids(self.config, assign_sessions.session_prefix),
            assign_sessions=assign_sessions,
        )
        partitions, rejects = pipeline | read_transform
        usable_row_count = beam.pvalue.AsSingleton(read_transform.usable_row_count)
        _ = (
            rejects
            | beam.Map(_summarize_rejects)
            | beam.CombineGlobally(_merge_reject_summaries)
            | beam.Map(_write_row_counts, usable_row_count, self._row_counts_file)
        )
        return partitions, usable_row_count

    def record_skipped_events(self, counts: beam.PCollection) -> None:
        """Make the sum of `counts` this job's `skipped_event_count`."""
        total_count = counts | "SumSkippedEvents" >> beam.CombineGlobally(sum)
        _ = total_count | beam.Map(_write_count, self._skipped_count_file)

    def _check_rejected_rows(self, source: Source, table_spec: c.TableSpec) -> None:
        usable_row_count, self.rejected_row_count, examples = orjson.loads(self._row_counts_file.read_bytes())
        total_row_count = usable_row_count + self.rejected_row_count
        example_table = pa.Table.from_pylist(examples, c.REJECTS_SCHEMA)
        check_rejected(source, table_spec, total_row_count, self.rejected_row_count, example_table)


def _summarize_rejects(rejects: pa.Table) -> _RejectSummary:
    errors = filter_errors(rejects)
    return len(errors), errors[:MAX_REJECT_EXAMPLES].to_pylist()


def _merge_reject_summaries(summaries: Iterable[_RejectSummary]) -> _RejectSummary:
    total_count = 0
    first_examples: list[dict] = []
    for count, examples in summaries:
        total_count += count
        first_examples = sorted(first_examples + examples, key=itemgetter("source", "row"))[:MAX_REJECT_EXAMPLES]
    return total_count, first_examples


def _write_row_counts(reject_summary: _RejectSummary, usable_row_count: int, file: UPath) -> None:
    file.write_bytes(orjson.dumps([usable_row_count, *reject_summary]))


def _write_count(count: int, file: UPath) -> None:
    file.write_text(str(count))
