"""In-memory splits with a fake Transform graph, so that a learner can be built without a pipeline run."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
import tf_keras as keras

from facetrec.components.ingest import records
from facetrec.components.ingest.dataset import TRAIN, Dataset
from facetrec.components.mamf.learner import MamfLearner
from facetrec.components.mamf.preprocessing import USER_VOCABULARY
from facetrec.config.config import Config
from facetrec.schema import columns as c

HASH_BUCKET_COUNT = 5000


class HashingEncoder(tf.Module):
    """Replaces TransformEncoder: it looks users up in a table, and hashes words and labels."""

    def __init__(self, user_ids):
        initializer = tf.lookup.KeyValueTensorInitializer(user_ids, np.arange(1, len(user_ids) + 1))
        self.user_table = tf.lookup.StaticHashTable(initializer, 0)
        self.resources = [self.user_table]

    def __call__(self, features):
        return {
            name.removeprefix(records.CATALOGUE_PREFIX): self._encode_feature(name, values)
            for name, values in features.items()
        }

    def _encode_feature(self, name, values):
        strings = tf.convert_to_tensor(values, tf.string)
        if name == c.USER:
            return self.user_table.lookup(strings)
        words = tf.strings.split(strings)
        return words.with_values(1 + tf.strings.to_hash_bucket_fast(words.values, HASH_BUCKET_COUNT))


class InMemoryDataset(Dataset):
    """`rows` has the reviews' columns and `held_out`. The held-out rows are both the validation and the test split."""

    def __init__(self, rows, items=()):
        super().__init__("memory://unused")
        self.all_rows = rows.sort_values([c.USER, c.TIMESTAMP], kind="stable").astype({c.RATING: np.float32})
        self.training_rows = self.all_rows[self.all_rows[records.HELD_OUT] == 0]
        self.user_ids = self.training_rows[c.USER].unique()
        self.summary = SimpleNamespace(complete=False)
        self.encoder = HashingEncoder(self.user_ids)

        counts = self.training_rows[c.ITEM].value_counts().rename(records.COUNT)
        catalogue = pd.DataFrame(items, columns=c.ITEMS.schema.names).set_index(c.ITEM).join(counts, how="outer")
        catalogue = catalogue.fillna({c.AVAILABLE: True, records.COUNT: 0, c.PRICE: 0, c.BOOST: 0}).fillna("")
        self.catalogue = pa.Table.from_pandas(catalogue.rename_axis(c.ITEM).reset_index(), records.CATALOGUE_SCHEMA)

    def iterate_rows(self, split):
        yield pa.Table.from_pandas(self.training_rows if split == TRAIN else self.all_rows, preserve_index=False)

    def read_vocabulary(self, name):
        return self.user_ids if name == USER_VOCABULARY else np.arange(HASH_BUCKET_COUNT).astype(bytes).astype(object)

    def make_config(self, scale=None, **settings):
        small_sizes = {"width": 8, "filters": 4, "factors": 2}
        return Config(reviews={"path": "unused", "scale": scale}, device="cpu", mamf=small_sizes | settings)

    def create_learner(self, **settings):
        keras.utils.set_random_seed(0)
        return MamfLearner(self, self.make_config(**settings))


@pytest.fixture
def make_dataset():
    return InMemoryDataset
