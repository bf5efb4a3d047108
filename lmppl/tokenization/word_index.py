"""Map words to ids with a hash table, without a Python object per word."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numba import uint64

from lmppl.utils.columns import Ints
from lmppl.utils.hash_index import PADDING, view_blocks
from lmppl.utils.jit import PREFETCH_DISTANCE, compile_inline, compile_kernel, prefetch_item

_BUCKET = np.dtype([("key", "u8"), ("id", "i4")], align=True)  # the key of an empty bucket is 0


class WordSpans(NamedTuple):
    """Word i is `data[starts[i] : stops[i]]`."""

    data: bytes  # ends in `PADDING`
    starts: Ints
    stops: Ints

    @classmethod
    def from_words(cls, words: Sequence[bytes]) -> Self:
        bounds = np.cumsum([0, *map(len, words)], dtype=np.uint32)
        return cls(b"".join([*words, PADDING]), bounds[:-1], bounds[1:])

    def get_words(self, indices: Ints | slice = slice(None)) -> list[bytes]:
        slices = map(slice, self.starts[indices].tolist(), self.stops[indices].tolist())
        return list(map(self.data.__getitem__, slices))

    def compute_keys(self) -> Ints:
        """Return a nonzero 64-bit hash of each word."""
        keys = np.empty(len(self.starts), np.uint64)
        _hash_words(view_blocks(self.data), self.starts, self.stops, keys)
        return keys


class WordIndex:
    """A table with linear probing. As in KenLM, two words are equal if their 64-bit hashes are."""

    def __init__(self, words: Sequence[bytes], ids: Sequence[int]) -> None:
        """Map `words` to `ids`. A repeated word keeps its first id."""
        self._next_id, self._word_count = max(ids, default=-1) + 1, 0
        self._rebuild_table(WordSpans.from_words(words).compute_keys(), np.array(ids, np.int32), len(words))

    def find_ids(self, words: WordSpans, default: int) -> Ints:
        """Return the id of each word, or `default` for one that is not in the index."""
        ids = np.empty(len(words.starts), np.int32)
        _find_ids(self._table["key"], self._table["id"], words.compute_keys(), default, ids)
        return ids

    def add_words(self, words: WordSpans) -> tuple[Ints, list[bytes]]:
        """Assign each new word the next id. Return the id of each of `words`, and the new words in id order."""
        ids = self.find_ids(words, -1)
        misses = np.flatnonzero(ids < 0)
        if 2 * (self._word_count + len(misses)) > len(self._table):
            used = self._table[self._table["key"] != 0]
            self._rebuild_table(used["key"].copy(), used["id"].copy(), len(used) + len(misses))
        keys = WordSpans(words.data, words.starts[misses], words.stops[misses]).compute_keys()
        new_keys, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        by_position = np.argsort(first_indices)
        new_ids = np.empty(len(new_keys), np.int32)
        new_ids[by_position] = self._next_id + np.arange(len(new_keys))
        _insert_keys(self._table["key"], self._table["id"], new_keys, new_ids)
        self._next_id, self._word_count = self._next_id + len(new_keys), self._word_count + len(new_keys)
        ids[misses] = new_ids[inverse]
        return ids, words.get_words(misses[first_indices[by_position]])

    def _rebuild_table(self, keys: Ints, ids: Ints, capacity: int) -> None:
        self._table = np.zeros(1 << (3 * capacity + 1).bit_length(), _BUCKET)
        self._word_count = len(keys)
        _insert_keys(self._table["key"], self._table["id"], keys, ids)


@compile_inline
def _mix_bits(value: np.uint64) -> np.uint64:
    """Apply the finalizer of SplitMix64."""
    value = (value ^ (value >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> uint64(27))) * uint64(0x94D049BB133111EB)
    return value ^ (value >> uint64(31))


@compile_kernel
def _hash_words(blocks: Ints, starts: Ints, stops: Ints, keys: Ints) -> None:
    for index in range(len(keys)):
        offset, size = uint64(starts[index]), uint64(stops[index]) - uint64(starts[index])
        key = size * uint64(0x9E3779B97F4A7C15)
        while size >= uint64(8):
            key = _mix_bits(key ^ blocks[offset])
            offset, size = offset + uint64(8), size - uint64(8)
        mask = (uint64(1) << (uint64(8) * size)) - uint64(1)
        keys[index] = _mix_bits(key ^ (blocks[offset] & mask)) | uint64(1 << 63)


@compile_inline
def _find_bucket(table_keys: Ints, key: np.uint64) -> np.uint64:
    """Return the bucket that contains `key`, or the empty one where it belongs. The size is a power of two."""
    mask = uint64(len(table_keys) - 1)
    bucket = key & mask
    while table_keys[bucket] != key and table_keys[bucket] != 0:
        bucket = (bucket + uint64(1)) & mask
    return bucket


@compile_kernel
def _find_ids(table_keys: Ints, table_ids: Ints, keys: Ints, default: int, ids: Ints) -> None:
    for index in range(len(keys)):
        upcoming_key = keys[min(index + PREFETCH_DISTANCE, len(keys) - 1)]
        prefetch_item(table_keys, upcoming_key & uint64(len(table_keys) - 1))
        bucket = _find_bucket(table_keys, keys[index])
        ids[index] = table_ids[bucket] if table_keys[bucket] else default


@compile_kernel
def _insert_keys(table_keys: Ints, table_ids: Ints, keys: Ints, ids: Ints) -> None:
    for index in range(len(keys)):
        bucket = _find_bucket(table_keys, keys[index])
        if table_keys[bucket] == 0:
            table_keys[bucket], table_ids[bucket] = keys[index], ids[index]
