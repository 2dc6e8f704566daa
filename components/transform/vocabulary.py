"""Transform vocabularies that preserve any id exactly and are counted in batches.

`tft.vocabulary` sends each distinct value through Beam as a separate element, which is slow on a large catalogue. Its
text format also drops an entry that contains a line break, and a graph that reads its TFRecord format cannot be saved
inside another model. The files written here therefore hold one base64-encoded entry per line.
"""

from collections.abc import Iterable

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
import tensorflow_transform as tft
from tensorflow_transform.beam.experimental import PTransformAnalyzer

_COUNTS_SCHEMA = pa.schema({"value": pa.string(), "count": pa.int64()})
_PLACEHOLDER_ENTRY = "AA"  # a zero byte in base64; the only entry of an empty vocabulary, as a lookup table needs one
_MAX_PENDING_ROWS = 1 << 20  # of counts that an accumulator may hold before it merges them


def compute_vocabulary(name: str, values: tf.Tensor, max_size: int | None = None, min_count: int = 1) -> tf.Tensor:
    """Return the path of a vocabulary of the `max_size` most frequent `values`, in descending order of frequency.

    The empty string and values that occur fewer than `min_count` times are excluded.
    """
    unique_values, _, counts = tf.unique_with_counts(values)
    [path] = tft.experimental.ptransform_analyzer(
        [tf.io.encode_base64(unique_values), counts],
        _VocabularyAnalyzer(name, max_size, min_count),
        [tf.string],
        [[]],
        [_PLACEHOLDER_ENTRY.encode()],
        name,
    )
    return path


def apply_vocabulary(values: tf.Tensor, vocabulary: tf.Tensor, default_index: int = -1) -> tf.Tensor:
    """Return the zero-based index of each of `values` in `vocabulary`, or `default_index` for an unknown value."""
    return tft.apply_vocabulary(tf.io.encode_base64(values), vocabulary, default_value=default_index)


def read_vocabulary(transform_output: tft.TFTransformOutput, name: str) -> np.ndarray:
    """Return the entries of the vocabulary `name` as bytes, in index order."""
    content = tf.io.read_file(transform_output.vocabulary_file_by_name(name))
    return tf.io.decode_base64(tf.strings.split(content)).numpy()


class _VocabularyAnalyzer(PTransformAnalyzer):
    def __init__(self, name: str, max_size: int | None, min_count: int) -> None:
        super().__init__()
        self.name = name
        self.max_size = max_size
        self.min_count = min_count

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        counts = batches | beam.CombineGlobally(_CountValuesFn())
        return counts | beam.Map(_write_vocabulary, f"{self.base_temp_dir}/{self.name}", self.max_size, self.min_count)


class _CountValuesFn(beam.CombineFn):
    """Sums batches of (values, counts). An accumulator is a list of tables, of which only the first is merged."""

    def create_accumulator(self) -> list[pa.Table]:
        return [_COUNTS_SCHEMA.empty_table()]

    def add_input(self, tables: list[pa.Table], batch: tuple[np.ndarray, np.ndarray]) -> list[pa.Table]:
        tables.append(pa.table(list(batch), schema=_COUNTS_SCHEMA))
        # Merging only when the pending rows outnumber the merged ones keeps the total work linear.
        pending_row_count = sum(map(len, tables[1:]))
        if pending_row_count > len(tables[0]) + _MAX_PENDING_ROWS:
            return self.compact(tables)
        return tables

    def merge_accumulators(self, accumulators: Iterable[list[pa.Table]]) -> list[pa.Table]:
        return self.compact([table for tables in accumulators for table in tables])

    def compact(self, tables: list[pa.Table]) -> list[pa.Table]:
        if not any(map(len, tables)):
            return self.create_accumulator()  # pyarrow 10's group_by returns a buffer of invalid size for no rows
        sums = pa.concat_tables(tables).group_by("value").aggregate([("count", "sum")])
        return [pa.table([sums["value"], sums["count_sum"]], schema=_COUNTS_SCHEMA)]

    def extract_output(self, tables: list[pa.Table]) -> pa.Table:
        return self.compact(tables)[0]


def _write_vocabulary(counts: pa.Table, path: str, max_size: int | None, min_count: int) -> np.ndarray:
    counts = counts.filter((pc.field("count") >= min_count) & (pc.field("value") != ""))
    counts = counts.sort_by([("count", "descending"), ("value", "descending")])
    entries = counts["value"][:max_size].to_pylist() or [_PLACEHOLDER_ENTRY]
    tf.io.write_file(path, "\n".join(entries) + "\n")
    return np.array(path)
