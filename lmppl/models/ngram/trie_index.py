"""Score tokens with a trie, through a hash table of each level's rows."""

from itertools import pairwise

import numpy as np
from numba import uint64

from lmppl.models.ngram.trie import TrieLevel
from lmppl.utils.columns import Bools, Floats, Ints
from lmppl.utils.host import map_in_threads
from lmppl.utils.jit import PREFETCH_DISTANCE, compile_inline, compile_kernel, prefetch_item


class IndexedTrie:
    """A trie and its tables, which take 8 bytes per n-gram. A bucket holds a row plus 1, or 0 if it is empty."""

    def __init__(self, levels: list[TrieLevel]) -> None:
        self.levels, self.order = levels, len(levels)
        self._tables = list(map_in_threads(_build_table, levels[1:]))

    def compute_log_probs(self, ids: Ints, has_no_history: Bools, acts_as_bos: Bools) -> Floats:
        """See `BackoffModel`."""
        unigrams, ids = self.levels[0], ids.astype(np.int32, copy=False)
        log_probs = unigrams.log_probs.take(ids).astype(np.float64, copy=False)
        is_history = np.append(~has_no_history[1:], False)  # of the next token
        is_extensible = is_history & ~acts_as_bos
        # The n-grams of the current order that are the history of a token: where they end, and their nodes.
        positions = np.flatnonzero(is_history)
        nodes = np.where(acts_as_bos, len(unigrams.keys) - 1, ids).take(positions).astype(np.int64)
        for (lower, level), table in zip(pairwise(self.levels), self._tables, strict=True):
            backoffs = lower.backoffs.take(nodes).astype(np.float64, copy=False)
            count = _apply_level(
                table, level.keys, level.log_probs, ids, is_extensible, backoffs, positions, nodes, log_probs
            )
            positions, nodes = positions[:count], nodes[:count]
        return log_probs


def _build_table(level: TrieLevel) -> Ints:
    table = np.zeros(2 * len(level.keys) + 1, np.uint32)
    _insert_rows(table, level.keys)
    return table


@compile_inline
def _get_first_bucket(table: Ints, key: int) -> np.uint64:
    mixed = uint64(key) * uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> uint64(32))) * uint64(0x9E3779B97F4A7C15)
    return ((mixed >> uint64(32)) * uint64(len(table))) >> uint64(32)


@compile_inline
def _get_next_bucket(table: Ints, bucket: np.uint64) -> np.uint64:
    return bucket + uint64(1) if bucket + uint64(1) < uint64(len(table)) else uint64(0)


@compile_kernel
def _insert_rows(table: Ints, keys: Ints) -> None:
    for row, key in enumerate(keys):
        prefetch_item(table, _get_first_bucket(table, keys[min(row + PREFETCH_DISTANCE, len(keys) - 1)]))
        bucket = _get_first_bucket(table, key)
        while table[bucket]:
            bucket = _get_next_bucket(table, bucket)
        table[bucket] = row + 1


@compile_kernel
def _apply_level(
    table: Ints,
    level_keys: Ints,
    level_log_probs: Floats,
    ids: Ints,
    is_extensible: Bools,
    backoffs: Floats,
    positions: Ints,
    nodes: Ints,
    log_probs: Floats,
) -> int:
    """Extend each n-gram of `positions` and `nodes` by the next token, and update that token's log-probability.

    Overwrite those two arrays with the longer n-grams that can be extended again, and return their count.
    """
    count, last = 0, len(positions) - 1
    keys = nodes
    for index in range(len(positions)):
        keys[index] = nodes[index] << 32 | ids[positions[index] + 1]
    for index in range(len(positions)):
        # A lookup has two dependent loads: the bucket, and then its row.
        prefetch_item(table, _get_first_bucket(table, keys[min(index + 2 * PREFETCH_DISTANCE, last)]))
        upcoming_row = table[_get_first_bucket(table, keys[min(index + PREFETCH_DISTANCE, last)])]
        prefetch_item(level_keys, upcoming_row - 1)
        prefetch_item(level_log_probs, upcoming_row - 1)

        position, key = positions[index] + 1, keys[index]
        bucket = _get_first_bucket(table, key)
        while table[bucket] and level_keys[table[bucket] - 1] != key:
            bucket = _get_next_bucket(table, bucket)
        if table[bucket]:
            log_probs[position] = level_log_probs[table[bucket] - 1]
            positions[count], nodes[count] = position, table[bucket] - 1
            count += is_extensible[position]
        else:
            log_probs[position] += backoffs[index]
    return count
