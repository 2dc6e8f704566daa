"""A split's ratings and the catalogue's attributes, encoded as indices into MAMF's tables.

Word and label ids are kept in memory-mapped temporary files.
"""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sparse

from facetrec.components.ingest import records
from facetrec.components.mamf.preprocessing import INPUT_KEYS
from facetrec.models.recommender.encoder import TransformEncoder
from facetrec.schema import columns as c
from facetrec.schema.padding import pad_slices

ENCODING_BATCH_SIZE = 1 << 14  # strings per call of the Transform graph


@dataclass(frozen=True)
class RaggedArray:
    """Rows of varying length: row n is `values[row_splits[n] : row_splits[n + 1]]`."""

    values: np.ndarray
    row_splits: np.ndarray
    max_length: int  # at least 1

    @classmethod
    def from_file(cls, file: IO[bytes], row_length_chunks: Iterable[np.ndarray]) -> Self:
        """Memory-map the int32 values that have been written to `file`."""
        file.write(bytes(4))  # an empty file cannot be mapped
        file.flush()
        row_lengths = np.concatenate([[0], *row_length_chunks])
        return cls(np.memmap(file, np.int32, "r"), np.cumsum(row_lengths), max(int(row_lengths.max()), 1))

    @property
    def row_lengths(self) -> np.ndarray:
        return np.diff(self.row_splits)

    def gather_padded(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the rows at `row_indices` as [len(row_indices), max_length], padded with 0."""
        rows = pad_slices(self.values, self.row_splits[row_indices], self.row_splits[row_indices + 1])
        return np.pad(rows, [(0, 0), (0, self.max_length - rows.shape[1])])

    def count_values(self, column_count: int) -> sparse.spmatrix:
        """Return how often each value occurs in each row, as [row_count, column_count]."""
        values = np.array(self.values[: self.row_splits[-1]])
        shape = (len(self.row_splits) - 1, column_count)
        return sparse.csr_matrix((np.ones(len(values), np.float32), values, self.row_splits), shape)


@dataclass(frozen=True)
class RatingDataset:
    """Arrays with one entry for each rating, sorted by user and time."""

    user_indices: np.ndarray  # 0 for an unknown user
    user_starts: np.ndarray  # the index of the user's first row, which distinguishes unknown users too
    item_indices: np.ndarray  # 0 for an unknown item
    ratings: np.ndarray  # on the data's scale
    timestamps: np.ndarray
    first_copy_indices: np.ndarray  # see `find_first_copies`
    is_held_out: np.ndarray
    is_target: np.ndarray  # see `get_target_mask`
    has_review: np.ndarray  # the review has at least one word in the vocabulary
    is_in_profile: np.ndarray  # the review may be part of its user's profile
    reviews: RaggedArray  # word ids

    @classmethod
    def from_tables(
        cls, tables: Iterable[pa.Table], encoder: TransformEncoder, catalogue: pa.Table, max_words: int
    ) -> Self:
        """Encode `tables`, each of which holds whole users. If `max_words` is 0, the reviews are not read."""
        column_chunks = []
        review_length_chunks = []
        row_count = 0
        with tempfile.TemporaryFile() as file:
            for rows in filter(len, tables):
                column_chunks.append(_encode_columns(rows, encoder, catalogue, row_offset=row_count))
                if max_words and pc.any(pc.not_equal(rows[c.REVIEW], "")).as_py():
                    review_lengths = _write_token_ids(encoder, c.REVIEW, rows[c.REVIEW], max_words, file)
                else:
                    review_lengths = np.zeros(len(rows), int)
                review_length_chunks.append(review_lengths)
                row_count += len(rows)
            reviews = RaggedArray.from_file(file, review_length_chunks)

        columns = {name: np.concatenate([chunk[name] for chunk in column_chunks]) for name in column_chunks[0]}
        has_review = reviews.row_lengths > 0
        is_first_copy = columns["first_copy_indices"] == np.arange(row_count)
        is_in_profile = has_review & is_first_copy & ~columns["is_held_out"]
        return cls(**columns, has_review=has_review, is_in_profile=is_in_profile, reviews=reviews)

    def __len__(self) -> int:
        return len(self.ratings)


def encode_item_attribute(
    encoder: TransformEncoder, name: str, strings: pa.ChunkedArray, max_length: int
) -> RaggedArray:
    """Encode a catalogue column as the attribute `name`. Row 0 is empty, for the unknown item."""
    with tempfile.TemporaryFile() as file:
        row_lengths = _write_token_ids(encoder, name, strings, max_length, file)
        return RaggedArray.from_file(file, [np.zeros(1, np.int64), row_lengths])


def find_first_copies(rows: pa.Table) -> np.ndarray:
    """Return, for each row, the index of the first row in which the same user wrote the same review.

    Shops repeat a review for each variant of an item. Case and surrounding whitespace are ignored, and a row without
    a review is its own first copy.
    """
    reviews = pc.utf8_lower(pc.utf8_trim_whitespace(rows[c.REVIEW])).cast(pa.large_string()).combine_chunks()
    user_starts = records.find_user_starts(rows)
    review_codes = pc.dictionary_encode(reviews).indices.to_numpy()
    user_review_keys = np.repeat(user_starts[:-1], np.diff(user_starts)) * len(rows) + review_codes
    _, first_indices, inverse_indices = np.unique(user_review_keys, return_index=True, return_inverse=True)
    is_empty = pc.equal(reviews, "").to_numpy(zero_copy_only=False)
    return np.where(is_empty, np.arange(len(rows)), first_indices[inverse_indices])


def get_held_out_mask(rows: pa.Table) -> np.ndarray:
    return rows[records.HELD_OUT].to_numpy() > 0


def get_target_mask(rows: pa.Table) -> np.ndarray:
    """Return which rows are evaluated: the held-out ones, except those whose review has a copy that is not held out."""
    is_held_out = get_held_out_mask(rows)
    first_copy_indices = find_first_copies(rows)
    return is_held_out & ~np.isin(first_copy_indices, first_copy_indices[~is_held_out])


def _encode_columns(
    rows: pa.Table, encoder: TransformEncoder, catalogue: pa.Table, row_offset: int
) -> dict[str, np.ndarray]:
    """Return fields of `RatingDataset` for one table, whose first row has the index `row_offset` in the dataset."""
    user_starts = records.find_user_starts(rows)
    row_counts = np.diff(user_starts)
    user_ids = rows[c.USER].take(user_starts[:-1]).to_numpy()
    user_indices = encoder({c.USER: user_ids})[c.USER].numpy().astype(np.int32)
    catalogue_indices = pc.index_in(rows[c.ITEM], catalogue[c.ITEM].combine_chunks()).fill_null(-1).to_numpy()
    return {
        "user_indices": np.repeat(user_indices, row_counts),
        "user_starts": np.repeat(row_offset + user_starts[:-1], row_counts),
        "item_indices": catalogue_indices + np.int32(1),
        "ratings": rows[c.RATING].to_numpy(),
        "timestamps": rows[c.TIMESTAMP].to_numpy(),
        "first_copy_indices": row_offset + find_first_copies(rows),
        "is_held_out": get_held_out_mask(rows),
        "is_target": get_target_mask(rows),
    }


def _write_token_ids(
    encoder: TransformEncoder, name: str, strings: pa.ChunkedArray, max_length: int, file: IO[bytes]
) -> np.ndarray:
    """Append the first `max_length` ids of each string to `file` as int32, and return each string's number of ids."""
    row_length_chunks = [np.zeros(0, np.int64)]
    for start in range(0, len(strings), ENCODING_BATCH_SIZE):
        batch = strings[start : start + ENCODING_BATCH_SIZE].to_numpy()
        token_ids = encoder({INPUT_KEYS[name]: batch})[name][:, :max_length]
        file.write(token_ids.values.numpy().astype(np.int32).tobytes())
        row_length_chunks.append(token_ids.row_lengths().numpy())
    return np.concatenate(row_length_chunks)
