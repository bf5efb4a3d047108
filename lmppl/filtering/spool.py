"""Per-record tables in temporary files, so that memory does not grow with the corpus."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from lmppl.utils.columns import Bools, Ints

BLOCK_ROWS = 1 << 17


@dataclass(frozen=True)
class Spool:
    """A structured array in a file."""

    path: Path
    dtype: np.dtype
    row_count: int

    @classmethod
    def write(cls, directory: Path, dtype: np.dtype, blocks: Iterable[np.ndarray]) -> Self:
        """Concatenate `blocks` into a new file in `directory`."""
        path = directory / f"{uuid.uuid4().hex}.tmp"
        with path.open("wb") as file:
            file.writelines(block.tobytes() for block in blocks)
            return cls(path, dtype, file.tell() // dtype.itemsize)

    def iter_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Yield the rows from `start` to `stop`, at most `BLOCK_ROWS` at a time."""
        stop = self.row_count if stop is None else stop
        for offset in range(start, stop, BLOCK_ROWS):
            yield self.read_rows(offset, min(offset + BLOCK_ROWS, stop))

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        return np.fromfile(self.path, self.dtype, stop - start, offset=start * self.dtype.itemsize)


def create_rows(dtype: np.dtype, **columns: np.ndarray | float) -> np.ndarray:
    """Return a structured array. The first of `columns` gives its length, and an omitted field is zero."""
    rows = np.zeros(np.shape(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        rows[name] = column
    return rows


class PositionLookup:
    """Finds rows in a spool that is sorted by `position`, for a caller whose positions ascend too."""

    def __init__(self, spool: Spool) -> None:
        self._blocks, self._block = spool.iter_blocks(), np.zeros(0, spool.dtype)

    def find_rows(self, positions: Ints) -> tuple[np.ndarray, Bools]:
        """Return the row for each of `positions`, and a mask of those that exist."""
        rows: np.ndarray = np.zeros(len(positions), self._block.dtype)
        has_row, start = np.zeros(len(positions), bool), 0
        while True:
            if len(self._block):
                stop = int(np.searchsorted(positions, self._block["position"][-1], "right"))
                rows[start:stop] = self._block[
                    np.searchsorted(self._block["position"], positions[start:stop])
                ]
                has_row[start:stop] = rows["position"][start:stop] == positions[start:stop]
                start = stop
            if start == len(positions) or (block := next(self._blocks, None)) is None:
                return rows, has_row
            self._block = block
