"""The layout of a packed row: a forest of prefix trees in depth-first order, with no padding."""

from functools import cached_property
from typing import Self

import numpy as np

from lmppl.utils.columns import Ints, compute_offsets, concatenate_ranges
from lmppl.utils.memoization import Memo


class PackedLayout:
    """Key j is visible to query i if `j <= i < subtree_ends[j]`. A plain sequence is a tree with one branch."""

    def __init__(self, positions: Ints, subtree_ends: Ints) -> None:
        """`positions` [token_count] is each token's depth in its tree."""
        self.positions, self.subtree_ends = positions, subtree_ends
        self.memo = Memo()  # of what all the layers of a forward pass derive from the layout

    @classmethod
    def from_lengths(cls, lengths: Ints, shared_lengths: Ints | None = None) -> Self:
        """Lay out sequences, each of which reuses the first `shared_lengths` tokens of the one before it."""
        if shared_lengths is None or not shared_lengths.any():
            return cls(
                concatenate_ranges(np.zeros_like(lengths), lengths), np.repeat(np.cumsum(lengths), lengths)
            )
        new_counts = lengths - shared_lengths
        positions = concatenate_ranges(shared_lengths, new_counts)
        # A subtree ends with the last sequence that shares its root. At each depth, subtrees begin and end
        # alternately, so sorting both events by depth pairs them.
        kept_lengths = np.append(shared_lengths[1:], 0)
        end_depths = concatenate_ranges(kept_lengths, lengths - kept_lengths)
        ends = np.repeat(compute_offsets(new_counts) + new_counts, lengths - kept_lengths)
        subtree_ends = np.empty_like(positions)
        subtree_ends[_argsort_depths(positions)] = ends[_argsort_depths(end_depths)]
        return cls(positions, subtree_ends)

    def __len__(self) -> int:
        return len(self.positions)

    def find_ancestors(self, indices: Ints, depths: Ints) -> Ints:
        """Return the index of the token at each of `depths` on the path to each token of `indices`."""
        order = _argsort_depths(self.positions)
        keys = self.positions[order] * len(self) + order
        return order[np.searchsorted(keys, depths * len(self) + indices, side="right") - 1]

    @cached_property
    def max_length(self) -> int:
        return int(self.positions.max()) + 1

    @cached_property
    def is_rectangular(self) -> bool:
        """Whether the row holds only plain sequences of one length."""
        sequence_count, remainder = divmod(len(self), self.max_length)
        return (
            not remainder
            and np.count_nonzero(self.positions == 0) == sequence_count
            and bool((self.positions[self.max_length - 1 :: self.max_length] == self.max_length - 1).all())
        )

    @cached_property
    def mean_position(self) -> float:
        return float(self.positions.mean())


def _argsort_depths(depths: Ints) -> Ints:
    """Sort stably. NumPy uses radix sort for 16-bit integers."""
    return np.argsort(depths.astype(np.uint16) if depths.max() < 1 << 16 else depths, kind="stable")
