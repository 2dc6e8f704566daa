"""Packing of variable-length windows into rows of one length, so that the LSTMs process little padding."""

from collections import deque

import numpy as np

from facetrec.models.base.ops import expand_ranges


class PackedSequences:
    """Assigns the index ranges `[starts, ends)`, each of at most `max_length`, to rows of `max_length + 1` steps.

    Window i lies in the row `rows[i]`, directly after the step `separator_steps[i]`.
    """

    def __init__(self, starts: np.ndarray, ends: np.ndarray, max_length: int) -> None:
        self.starts = starts
        self.ends = ends
        self.step_count = max_length + 1
        self._separator_offsets, self.row_count = _assign_offsets(ends - starts, self.step_count)
        self.rows, self.separator_steps = np.divmod(self._separator_offsets, self.step_count)

    def pack_values(self, values: np.ndarray, fill_value: int = 0) -> np.ndarray:
        """Return each window's slice of `values` in an array [row_count, step_count], with `fill_value` elsewhere."""
        window_indices, source_indices = expand_ranges(self.starts, self.ends)
        shifts = self._separator_offsets + 1 - self.starts
        packed = np.full(self.row_count * self.step_count, fill_value, values.dtype)
        packed[source_indices + shifts[window_indices]] = values[source_indices]
        return packed.reshape(self.row_count, self.step_count)


def _assign_offsets(lengths: np.ndarray, step_count: int) -> tuple[np.ndarray, int]:
    """Return the flat offset of each window's separator, and the number of rows.

    Each row takes the longest remaining window, and then the shortest ones while they fit. An empty window takes no
    space: its separator is the first step of the first row.
    """
    window_lengths = lengths.tolist()
    offsets = [0] * len(lengths)
    remaining = deque(window for window in np.argsort(lengths, kind="stable").tolist() if window_lengths[window])
    row_count = 0
    while remaining:
        longest = remaining.pop()
        offsets[longest] = row_count * step_count
        used_steps = 1 + window_lengths[longest]
        while remaining and used_steps + 1 + window_lengths[remaining[0]] <= step_count:
            shortest = remaining.popleft()
            offsets[shortest] = row_count * step_count + used_steps
            used_steps += 1 + window_lengths[shortest]
        row_count += 1
    return np.array(offsets), max(row_count, 1)
