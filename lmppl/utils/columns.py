"""A base class for dataclasses of equal-length arrays, and array helpers."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]


class Columns:
    """Indexes or concatenates all fields at once. A field that is None is an absent column."""

    def map_columns(self, function: Callable[[Any], Any]) -> Self:
        return type(self)(**{name: None if v is None else function(v) for name, v in vars(self).items()})

    def __getitem__(self, index: Any) -> Self:
        return self.map_columns(lambda column: column[index])

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`. A column that is absent from some parts is filled with zeros there."""
        dtypes = {
            name: values.dtype for part in parts for name, values in vars(part).items() if values is not None
        }

        def get_column(part: Self, name: str) -> np.ndarray:
            return np.zeros(len(part), dtypes[name]) if (values := getattr(part, name)) is None else values

        return cls(**{name: np.concatenate([get_column(part, name) for part in parts]) for name in dtypes})


def compute_offsets(counts: Ints) -> Ints:
    """Return the exclusive prefix sum of `counts`: the start offset of each run."""
    return np.cumsum(counts) - counts


def concatenate_ranges(starts: Ints, counts: Ints) -> Ints:
    """Return `concatenate([arange(start, start + count) for start, count in zip(starts, counts)])`."""
    return np.arange(counts.sum()) + np.repeat(starts - compute_offsets(counts), counts)


def mark_run_starts(values: Ints) -> Bools:
    """Return a mask of the first item of each run of equal values."""
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


class PrefixSums:
    """An indexable `append(0, cumsum(values))` for values from 0 to 31. It sums eight values at a time."""

    def __init__(self, values: np.ndarray) -> None:
        self._block_sums = np.zeros((len(values) // 8 + 1) * 8, np.uint8)
        self._block_sums[1 : len(values) + 1] = values
        blocks = self._block_sums.view("<u8")
        blocks *= 0x0101010101010101  # this adds each of eight bytes to all that follow it
        self._block_offsets = compute_offsets(self._block_sums[7::8].astype(np.int64))

    def __getitem__(self, indices: Ints) -> Ints:
        return self._block_offsets.take(indices >> 3) + self._block_sums.take(indices)
