"""Window geometry. Every protocol is expressed as a `WindowSpec`."""

from dataclasses import dataclass

import numpy as np

from lmppl.utils.columns import Bools, Columns, Ints, concatenate_ranges


@dataclass
class WindowTable(Columns):
    """One row per window, which covers the tokens [begin, end) and scores [target_begin, target_end)."""

    begin: Ints
    target_begin: Ints
    target_end: Ints
    end: Ints

    def build_target_mask(self, token_count: int) -> Bools:
        """Return a mask of shape [token_count] that is True where these windows score a token."""
        has_targets = self.target_end > self.target_begin
        edges = np.stack([self.target_begin, self.target_end], axis=1)[has_targets].ravel()
        return np.repeat(np.arange(len(edges) + 1) % 2 == 1, np.diff(edges, prepend=0, append=token_count))


@dataclass(frozen=True)
class WindowSpec:
    span: int  # tokens that a window covers; a causal model reads all but the last
    stride: int
    min_left_context: int = 1  # leading tokens of a window that it never scores
    right_context: int = 0  # trailing tokens that only the next window scores, for masked models
    extend_last_window: bool = True  # the last window starts earlier, to be of full length
    drop_tail: bool = False  # a last window short of full length is dropped

    def count_windows(self, lengths: Ints, is_complete: Bools) -> Ints:
        """Count each document's windows. For an incomplete one, count only those that later tokens cannot change."""
        excess_lengths = lengths - self.span
        stable_counts = np.maximum(0, -(-excess_lengths // self.stride))
        total_counts = (
            np.maximum(0, excess_lengths // self.stride + 1) if self.drop_tail else stable_counts + 1
        )
        return np.where(is_complete, total_counts, stable_counts)

    def compute_target_end(self, count: Ints) -> Ints:
        """Return the end of the targets of a document's first `count` windows, assuming that more follow."""
        return np.where(count > 0, self.span + (count - 1) * self.stride - self.right_context, 0)

    def plan_windows(self, lengths: Ints, planned_counts: Ints, counts: Ints) -> tuple[WindowTable, Ints]:
        """Return windows [planned_counts, counts) of each document, in document positions, and their documents."""
        document = np.repeat(np.arange(len(lengths)), counts - planned_counts)
        window_index, length = concatenate_ranges(planned_counts, counts - planned_counts), lengths[document]
        end = np.minimum(self.span + window_index * self.stride, length)
        begin = np.maximum(0, end - self.span) if self.extend_last_window else window_index * self.stride
        target_end = np.where(end == length, end, end - self.right_context)
        target_begin = np.minimum(
            np.maximum(self.compute_target_end(window_index), begin + self.min_left_context), target_end
        )
        return WindowTable(begin, target_begin, target_end, end), document
