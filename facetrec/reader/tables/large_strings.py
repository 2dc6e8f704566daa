"""Handling string columns over 2 GiB, the limit of one Arrow string array, by keeping them in several chunks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

CHUNK_BYTES = 1 << 30


def take_rows(rows: pa.Table, indices: pa.Array) -> pa.Table:
    """Return `rows.take(indices)` for distinct `indices`. Arrow's own would concatenate each column's chunks first."""
    if rows.nbytes <= CHUNK_BYTES:
        return rows.take(indices)
    arrays = [
        to_chunked_strings(to_large_array(array).take(indices)) if array.type == pa.string() else array.take(indices)
        for array in rows.columns
    ]
    return pa.table(arrays, schema=rows.schema)


def to_large_array(values: pa.ChunkedArray) -> pa.Array:
    """Concatenate the chunks into one array. Strings become `large_string`, which has 64-bit offsets."""
    if values.type == pa.string():
        values = values.cast(pa.large_string())
    return values.combine_chunks()


def to_chunked_strings(strings: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert `large_string` to `string`, in chunks of about CHUNK_BYTES at most."""
    chunks = []
    for array in strings.chunks if isinstance(strings, pa.ChunkedArray) else [strings]:
        if array.get_total_buffer_size() <= CHUNK_BYTES:
            chunks.append(array.cast(pa.string()))
            continue
        chunk_indices = np.cumsum(pc.binary_length(array).to_numpy()) // CHUNK_BYTES
        chunk_starts = np.flatnonzero(np.diff(chunk_indices)) + 1
        # `take` rebases the offsets, whereas a slice would keep ones that overflow 32 bits.
        chunks += [array.take(indices).cast(pa.string()) for indices in np.split(np.arange(len(array)), chunk_starts)]
    return pa.chunked_array(chunks, pa.string())
