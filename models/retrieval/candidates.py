"""The union of the candidates that several sources retrieve."""

from typing import NamedTuple, Self

import tensorflow as tf

from facetrec.models.base.sparse_ops import UserItemPairs
from facetrec.schema.signatures import CANDIDATE_SOURCES


class Candidates(NamedTuple):
    pairs: UserItemPairs  # distinct, and sorted by user
    source_indices: tf.Tensor  # [pair_count]: the index in `CANDIDATE_SOURCES` of the source that ranked it highest
    source_ranks: tf.Tensor  # [pair_count]: its position in that source's list, from 0

    @classmethod
    def from_source_lists(cls, source_lists: list[tf.Tensor]) -> Self:
        """Merge each source's item indices: [batch_size, n], best first and padded with -1.

        The lists are in the order of `CANDIDATE_SOURCES`, and the earlier source wins a tie.
        """
        source_count = len(CANDIDATE_SOURCES)
        item_indices = tf.concat(source_lists, 1)
        pairs, pair_indices = UserItemPairs.from_padded(item_indices).deduplicate()

        # A column's code orders it by rank and then by source, so one minimum finds both.
        column_codes = [
            tf.range(tf.shape(source_list)[1]) * source_count + source_index
            for source_index, source_list in enumerate(source_lists)
        ]
        entry_codes = tf.gather(tf.concat(column_codes, 0), tf.where(item_indices >= 0)[:, 1])
        best_codes = tf.math.unsorted_segment_min(entry_codes, pair_indices, pairs.pair_count)
        return cls(pairs, best_codes % source_count, best_codes // source_count)
