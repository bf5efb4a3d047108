"""Vectorized hashing and lookup of words and integers, without a Python object per item."""

import numpy as np

from lmppl.utils.columns import Ints, concatenate_ranges

MISSING = -1
PADDING = bytes(8)  # must follow the data of `hash_spans`
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)  # indexed by span size
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def hash_spans(data: bytes, starts: Ints, sizes: Ints) -> Ints:
    """Return a 64-bit hash per byte span. Spans of up to 8 bytes never collide."""
    blocks = view_blocks(data)
    hashes = blocks[starts]
    hashes &= _MASKS.take(sizes, mode="clip")
    rows, offset = np.flatnonzero(sizes > 8), 8
    while len(rows):
        mixed, remaining = hashes[rows] * _MIXER, sizes[rows] - offset
        for _ in range(2):
            mixed = (mixed ^ mixed >> 32) * _MIXER
        hashes[rows] = mixed ^ blocks[starts[rows] + offset] & _MASKS.take(remaining, mode="clip")
        rows, offset = rows[remaining > 8], offset + 8
    return hashes


def are_equal_spans(data: bytes, starts: Ints, other_data: bytes, other_starts: Ints, sizes: Ints) -> bool:
    """Return True if the spans of `data` equal those of `other_data`, given that their sizes and hashes do.

    The hash determines the last block of up to eight bytes, so only the blocks before it are compared.
    """
    blocks, other_blocks = view_blocks(data), view_blocks(other_data)
    rows = np.flatnonzero(sizes > 8)
    counts = (sizes[rows] - 1) >> 3
    steps = concatenate_ranges(np.zeros_like(counts), counts) << 3
    return np.array_equal(
        blocks[np.repeat(starts[rows], counts) + steps],
        other_blocks[np.repeat(other_starts[rows], counts) + steps],
    )


def view_blocks(data: bytes) -> Ints:
    """Return a view whose item i is the eight bytes at offset i."""
    return np.ndarray(len(data) - 7, "<u8", data, strides=(1,))


class HashIndex:
    """Maps 64-bit keys to their array indices by linear probing, using 16 to 32 bytes per key."""

    def __init__(self, keys: Ints) -> None:
        self._keys, self._bits = keys, (4 * len(keys)).bit_length()
        self._table = np.full(1 << self._bits, MISSING, np.int32)
        pending, slots = np.arange(len(keys), dtype=np.int32), self._compute_slots(keys)
        while len(pending):
            # Reversed, so that of several keys for one slot the first is written last.
            free = np.flatnonzero(self._table[slots] == MISSING)[::-1]
            self._table[slots[free]] = pending[free]
            has_collided = self._table[slots] != pending
            pending, slots = pending[has_collided], (slots[has_collided] + 1) % len(self._table)

    def _compute_slots(self, keys: Ints) -> Ints:
        mixed = keys.view(np.uint64) * _MIXER
        mixed ^= mixed >> 32
        mixed *= _MIXER
        mixed >>= 64 - self._bits
        return mixed.view(np.int64)

    def find_indices(self, keys: Ints) -> Ints:
        """Return the index of each key, or MISSING."""
        slots = self._compute_slots(keys)
        indices = self._table.take(slots, mode="wrap").astype(np.int64)
        rows = np.flatnonzero((self._keys.take(indices) != keys) & (indices != MISSING))
        slots, keys = slots.take(rows), keys.take(rows)
        while len(rows):
            slots += 1
            indices[rows] = candidates = self._table.take(slots, mode="wrap")
            mismatches = np.flatnonzero((self._keys.take(candidates) != keys) & (candidates != MISSING))
            rows, slots, keys = rows.take(mismatches), slots.take(mismatches), keys.take(mismatches)
        return indices
