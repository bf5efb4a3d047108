"""Find exact order statistics of each group in memory that does not grow with the number of records.

Records are ordered by `rank`, and then by `position`. Each pass of a radix select splits every partition by the
next bits of that key, and keeps only the partitions that contain a requested record. The rest are sorted in memory.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from lmppl.filtering import spool
from lmppl.filtering.spool import Spool, create_rows
from lmppl.utils.columns import Bools, Ints, compute_offsets

KEY_DTYPE = np.dtype([("group", np.int64), ("rank", float), ("position", np.int64)])
HISTOGRAM_BITS = 18
MIN_DIGIT_BITS = 2


def find_order_statistics(keys: Iterable[np.ndarray], ordinals: Ints, directory: Path) -> np.ndarray:
    """Return the key at each of `ordinals`, [group_count, n], which count from 1 within their group.

    `keys` are blocks of `KEY_DTYPE`, with no NaN. The ordinal 0 gives a key that precedes every record's.
    """
    result = create_rows(KEY_DTYPE, rank=np.full(ordinals.shape, -np.inf), position=-1)
    is_requested = ordinals > 0
    # From here on, the field `group` is the index of a partition, and `remaining` are ordinals within those.
    partitions, remaining = np.nonzero(is_requested)[0], ordinals[is_requested]
    candidates, partition_count, bit_offset = Spool.write(directory, KEY_DTYPE, keys), len(ordinals), 0
    while len(remaining) and candidates.row_count > max(spool.BLOCK_ROWS, len(remaining)):
        bit_count = min(
            max(HISTOGRAM_BITS - partition_count.bit_length(), MIN_DIGIT_BITS), 64 - bit_offset % 64
        )
        histogram = np.zeros(partition_count << bit_count, np.int64)
        for rows in candidates.iter_blocks():
            np.add.at(histogram, _compute_bins(rows, bit_offset, bit_count), 1)
        bin_offsets = compute_offsets(histogram)
        targets = bin_offsets[partitions << bit_count] + remaining
        bins = np.searchsorted(bin_offsets, targets) - 1
        remaining = targets - bin_offsets[bins]
        kept_bins, partitions = np.unique(bins, return_inverse=True)
        partition_by_bin = np.full(len(histogram), -1)
        partition_by_bin[kept_bins] = np.arange(partition_count := len(kept_bins))
        survivors = _keep_partitions(candidates, partition_by_bin, bit_offset, bit_count)
        candidates, bit_offset = Spool.write(directory, KEY_DTYPE, survivors), bit_offset + bit_count
    if len(remaining):
        rows = candidates.read_rows(0, candidates.row_count)
        order = np.lexsort((rows["position"], rows["rank"], rows["group"]))
        result[is_requested] = rows[order[np.searchsorted(rows["group"][order], partitions) + remaining - 1]]
    candidates.path.unlink()
    return result


def is_after(keys: np.ndarray, bounds: np.ndarray) -> Bools:
    """Return a mask of the `keys` that follow their entry of `bounds`."""
    is_tied = keys["rank"] == bounds["rank"]
    return np.where(is_tied, keys["position"] > bounds["position"], keys["rank"] > bounds["rank"])


def count_preceding_bounds(keys: np.ndarray, bounds: np.ndarray) -> Ints:
    """Return how many of its group's ascending `bounds`, [group_count, n], each key follows, by binary search."""
    counts, bound_count = np.zeros(len(keys), np.int64), bounds.shape[1]
    for bit in reversed(range(bound_count.bit_length())):
        trial_counts = np.minimum(counts + (1 << bit), bound_count)
        counts = np.where(is_after(keys, bounds[keys["group"], trial_counts - 1]), trial_counts, counts)
    return counts


def _keep_partitions(
    candidates: Spool, partition_by_bin: Ints, bit_offset: int, bit_count: int
) -> Iterator[np.ndarray]:
    """Yield the rows whose bin has a new partition, and then remove `candidates`."""
    for rows in candidates.iter_blocks():
        rows["group"] = partition_by_bin[_compute_bins(rows, bit_offset, bit_count)]
        yield rows[rows["group"] >= 0]
    candidates.path.unlink()


def _compute_bins(rows: np.ndarray, bit_offset: int, bit_count: int) -> Ints:
    """Append to each row's partition index `bit_count` bits of its 128-bit key, from `bit_offset`."""
    if bit_offset < 64:  # map the floats to unsigned integers with the same order
        bits = rows["rank"].view(np.uint64)
        words = np.where(np.signbit(rows["rank"]), ~bits, bits | np.uint64(1 << 63))
    else:
        words = rows["position"].view(np.uint64)
    digits = words << np.uint64(bit_offset % 64) >> np.uint64(64 - bit_count)
    return rows["group"] << bit_count | digits.astype(np.int64)
