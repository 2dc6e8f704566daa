"""Access to ExampleGen's splits and to the output of Transform."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property

import numpy as np
import pyarrow as pa
import tensorflow_transform as tft
from upath import UPath

from facetrec.components.ingest import records
from facetrec.components.transform import vocabulary
from facetrec.models.recommender.encoder import TransformEncoder
from facetrec.schema import columns as c
from facetrec.store.io import local_copy
from facetrec.store.results import DataSummary
from facetrec.store.state.snapshot import convert_to_item_table

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
ALL = "all"

CATALOGUE_FILE = "catalogue.parquet"
SUMMARY_FILE = "summary.json"
MAX_EVALUATION_USERS = 5000
HEAD_FRACTION = 0.2


def get_split_directory(directory: UPath, split: str) -> UPath:
    """Return the directory of `split` in an Examples artifact, by TFX's convention."""
    return directory / f"Split-{split}"


class Dataset:
    """The splits of the Examples artifact at `uri`.

    `training_split` is the split that the model is trained on: "train" for a candidate, and "all" for a refit. The
    splits "validation" and "test" hold the users who have a target in them, each with all of their earlier rows.
    """

    def __init__(self, uri: str, training_split: str = TRAIN, transform_uri: str = "") -> None:
        self.directory = UPath(uri)
        self.training_split = training_split
        self.transform_uri = transform_uri

    def iterate_rows(self, split: str, random: np.random.Generator | None = None) -> Iterator[pa.Table]:
        """Yield a table for each partition, in shuffled order if `random` is set.

        A table holds whole users, sorted by user and time. Only one is read into memory at a time.
        """
        files = sorted(get_split_directory(self.directory, split).glob("users-*.parquet"), key=str)
        if random is not None:
            files = [files[index] for index in random.permutation(len(files))]
        for file in files:
            yield records.decode_rows(records.read_records(file))

    def sample_rows(self, split: str, max_users: int = MAX_EVALUATION_USERS) -> pa.Table:
        """Return the rows of up to `max_users` users.

        Users are partitioned by hash, so the first partitions are a random sample.
        """
        tables = []
        remaining_count = max_users
        for rows in self.iterate_rows(split):
            row_counts = np.diff(records.find_user_starts(rows))
            user_count = len(row_counts)
            if user_count > remaining_count:
                is_sampled = np.random.default_rng(0).permutation(user_count) < remaining_count
                rows = rows.filter(np.repeat(is_sampled, row_counts))
            tables.append(rows)
            remaining_count -= user_count
            if remaining_count <= 0:
                break
        return pa.concat_tables(tables)

    @cached_property
    def catalogue(self) -> pa.Table:
        """The items of the items file and of the training split's rows, in descending order of frequency."""
        file = get_split_directory(self.directory, self.training_split) / CATALOGUE_FILE
        return records.decode_catalogue(records.read_records(file))

    def select_items(self, item_ids: np.ndarray) -> pa.Table:
        """Return the catalogue rows of `item_ids`, in that order, without titles, descriptions and boosts.

        The Pusher applies the boosts, so that they do not affect the gate.
        """
        items = self.catalogue.select(c.ITEMS.schema.names).to_pandas().set_index(c.ITEM)
        items = items.assign(**{c.TITLE: "", c.DESCRIPTION: "", c.BOOST: 0})
        return convert_to_item_table(items.reindex(pa.array(item_ids, pa.string()).to_pylist()))

    @cached_property
    def head_items(self) -> set[str]:
        """The most frequent HEAD_FRACTION of the items that have rows."""
        active_item_count = np.count_nonzero(self.catalogue[records.COUNT].to_numpy())
        return set(self.catalogue[c.ITEM][: int(HEAD_FRACTION * active_item_count)].to_pylist())

    @cached_property
    def titles(self) -> dict[str, str]:
        """The title of each item, by item id."""
        return dict(zip(self.catalogue[c.ITEM].to_pylist(), self.catalogue[c.TITLE].to_pylist(), strict=True))

    @cached_property
    def summary(self) -> DataSummary:
        return DataSummary.read(self.directory / SUMMARY_FILE)

    @cached_property
    def transform_output(self) -> tft.TFTransformOutput:
        # An export copies the vocabulary files, so the local copy must exist for as long as this object does.
        exit_stack = ExitStack()
        weakref.finalize(self, exit_stack.close)
        return tft.TFTransformOutput(exit_stack.enter_context(local_copy.open_for_reading(self.transform_uri)))

    def read_vocabulary(self, name: str) -> np.ndarray:
        """Return the entries of Transform's vocabulary `name` as bytes, in index order."""
        return vocabulary.read_vocabulary(self.transform_output, name)

    @cached_property
    def encoder(self) -> TransformEncoder:
        return TransformEncoder(self.transform_output.transform_features_layer())
