import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from facetrec.components.maint.data.packing import PackedSequences

MAX_LENGTH = 6


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, MAX_LENGTH)), min_size=1))
def test_each_window_is_contiguous_and_follows_a_separator(windows):
    starts, lengths = np.array(windows).T
    sequences = PackedSequences(starts, starts + lengths, MAX_LENGTH)
    packed = sequences.pack_values(np.arange(40), fill_value=-1)
    for row, separator, start, length in zip(sequences.rows, sequences.separator_steps, starts, lengths, strict=True):
        assert packed[row, separator : separator + 1 + length].tolist() == [-1, *range(start, start + length)]
    assert np.count_nonzero(packed >= 0) == lengths.sum()
    required_steps = np.sum(lengths + (lengths > 0))
    assert packed.size <= 2 * required_steps + MAX_LENGTH + 1
