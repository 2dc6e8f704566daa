"""Item indices for one request, which may name items that are not in the catalogue."""

import tensorflow as tf

from facetrec.models.base.sparse_ops import find_key_indices, find_true_indices
from facetrec.models.retrieval.item_table import ItemTable


class RequestIdMap:
    """Extends the item table's indices: each unknown id among `item_ids` [n] gets an index past the table's end."""

    def __init__(self, item_table: ItemTable, item_ids: tf.Tensor) -> None:
        self._item_table = item_table
        is_unknown = (item_table.lookup_indices(item_ids) < 0) & (item_ids != "")
        self._unknown_ids, _ = tf.unique(tf.gather(item_ids, find_true_indices(is_unknown)))

    def convert_to_indices(self, item_ids: tf.Tensor) -> tf.Tensor:
        """Return each item's index, or -1 for padding and for an unknown id that the constructor didn't receive."""
        item_indices = self._item_table.lookup_indices(item_ids)
        missing_coordinates = tf.where(item_indices < 0)
        offsets = find_key_indices(tf.gather_nd(item_ids, missing_coordinates), self._unknown_ids)
        extended_indices = tf.where(offsets < 0, -1, self._item_table.item_count + offsets)
        return tf.tensor_scatter_nd_update(item_indices, missing_coordinates, extended_indices)

    def convert_to_ids(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Return each item's id. The indices -1 and 0 give the empty string."""
        item_count = self._item_table.item_count
        in_table = item_indices < item_count
        table_ids = self._item_table.lookup_ids(tf.where(in_table, tf.maximum(item_indices, 0), 0))
        unknown_ids = tf.gather(tf.concat([[""], self._unknown_ids], 0), tf.maximum(item_indices - item_count + 1, 0))
        return tf.where(in_table, table_ids, unknown_ids)
