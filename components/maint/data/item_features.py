"""Encoding of the catalogue as the arrays that MAINT and its scorers read."""

from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf
from scipy import sparse

from facetrec.components.ingest.dataset import Dataset
from facetrec.components.ingest.records import CATALOGUE_PREFIX, COUNT
from facetrec.components.maint.preprocessing import ATTRIBUTES, ITEMS, WORDS
from facetrec.components.transform.text import split_strings
from facetrec.models.base.sparse_ops import gather_or_zeros
from facetrec.models.recommender.encoder import TransformEncoder
from facetrec.schema import columns as c
from facetrec.schema.signatures import ITEM_ATTRIBUTE_INPUTS

# An item's attribute ids lie in these slots: the last levels of its category path (leaf first), its brand, its words.
CATEGORY_SLOT_COUNT = 4
WORD_SLOT_COUNT = 64  # all of these count for content similarity
NETWORK_WORD_SLOT_COUNT = 6  # the network reads only the first words
SLOT_COUNT = CATEGORY_SLOT_COUNT + 1 + WORD_SLOT_COUNT
NETWORK_SLOT_COUNT = CATEGORY_SLOT_COUNT + 1 + NETWORK_WORD_SLOT_COUNT

ENCODING_BATCH_SIZE = 1 << 14  # items in one call of Transform's graph


class AttributeEncoder:
    """Maps raw item attributes to ids in one table of categories, brands and words. Id 0 means none.

    Training and the SavedModel's `embed` signature both call it. `label_count` is the number of categories and brands,
    including id 0. `network_slots` lists the slots that the network reads.
    """

    def __init__(self, encoder: TransformEncoder, label_count: int, network_slots: list[int]) -> None:
        self.encoder = encoder
        self.label_count = label_count
        self.network_slots = network_slots

    def __call__(self, **attributes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the ids in the network's slots [n, len(network_slots)], and in all slots [n, SLOT_COUNT]."""
        category_paths = split_strings(attributes[c.CATEGORY], c.CATEGORY_SEPARATOR)
        raw_values = attributes | {c.CATEGORY: category_paths.values}
        encoded = self.encoder({CATALOGUE_PREFIX + name: values for name, values in raw_values.items()})

        level_indices = category_paths.row_splits[1:, None] - 1 - np.arange(CATEGORY_SLOT_COUNT)
        level_indices = tf.where(level_indices >= category_paths.row_splits[:-1, None], level_indices, -1)
        category_ids = gather_or_zeros(encoded[CATALOGUE_PREFIX + c.CATEGORY], level_indices)
        brand_ids = encoded[CATALOGUE_PREFIX + c.BRAND][:, None]
        word_indices = encoded[WORDS].to_tensor(shape=[None, WORD_SLOT_COUNT])
        word_ids = tf.where(word_indices > 0, word_indices + self.label_count - 1, 0)

        attribute_ids = tf.cast(tf.concat([category_ids, brand_ids, word_ids], 1), tf.int32)
        return tf.gather(attribute_ids, self.network_slots, axis=1), attribute_ids


class ItemFeatures(NamedTuple):
    """The catalogue by item index. Index 0 stands for unknown items."""

    item_ids: np.ndarray  # [item_count]: raw ids, as bytes
    event_counts: np.ndarray  # [item_count]
    attribute_ids: np.ndarray  # [item_count, slot_count]: the slots that the network reads, the leaf category first
    attribute_counts: sparse.spmatrix  # [item_count, attribute_count]: occurrences in all slots
    attribute_names: np.ndarray  # [attribute_count]: such as b"brand:acme"
    attribute_encoder: AttributeEncoder

    @classmethod
    def from_dataset(cls, dataset: Dataset, leaf_category_only: bool) -> Self:
        """Encode the catalogue. The network reads the leaf category alone, or else every slot that some item fills."""
        item_ids = np.insert(dataset.read_vocabulary(ITEMS), 0, b"")
        labels = np.insert(dataset.read_vocabulary(ATTRIBUTES), 0, b"")
        attribute_names = np.r_[labels, b"word:" + dataset.read_vocabulary(WORDS).astype(object)]

        catalogue = dataset.catalogue
        catalogue_ids = tf.constant(catalogue[c.ITEM].to_numpy(), tf.string)
        item_indices = dataset.encoder({c.ITEM: catalogue_ids})[c.ITEM].numpy()
        event_counts = np.zeros(len(item_ids), np.int64)
        event_counts[item_indices] = catalogue[COUNT].to_numpy()

        encode_attributes = AttributeEncoder(dataset.encoder, len(labels), network_slots=[0])
        attribute_ids = np.zeros((len(item_ids), SLOT_COUNT), np.int32)
        for start in range(0, len(catalogue), ENCODING_BATCH_SIZE):
            chunk = slice(start, start + ENCODING_BATCH_SIZE)
            rows = catalogue[chunk]
            raw_values = {name: tf.constant(rows[name].to_numpy(), tf.string) for name in ITEM_ATTRIBUTE_INPUTS}
            _, attribute_ids[item_indices[chunk]] = encode_attributes(**raw_values)

        network_slots = [0]
        if not leaf_category_only:
            network_slots += [slot for slot in range(1, NETWORK_SLOT_COUNT) if attribute_ids[:, slot].any()]
        return cls(
            item_ids=item_ids,
            event_counts=event_counts,
            attribute_ids=attribute_ids[:, network_slots],
            attribute_counts=_count_attributes(attribute_ids, len(attribute_names)),
            attribute_names=attribute_names,
            attribute_encoder=AttributeEncoder(dataset.encoder, len(labels), network_slots),
        )


def _count_attributes(attribute_ids: np.ndarray, attribute_count: int) -> sparse.csr_matrix:
    """Return how often each id other than 0 occurs in each row of `attribute_ids`, as [item_count, attribute_count]."""
    item_indices, slots = np.nonzero(attribute_ids)
    coordinates = (item_indices, attribute_ids[item_indices, slots])
    return sparse.csr_matrix((np.ones(len(item_indices)), coordinates), (len(attribute_ids), attribute_count))
