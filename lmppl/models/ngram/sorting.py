"""Find the distinct n-grams of a text, with one multithreaded sort per order."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from lmppl.errors import InputError
from lmppl.models.ngram.trie import get_context_nodes, get_token_ids, pack_keys, split_at_contexts
from lmppl.tokenization.basic import BOS_ID
from lmppl.utils.columns import Ints, compute_offsets, mark_run_starts
from lmppl.utils.host import map_in_threads

MAX_TOKENS = 2**31 - 1


def iter_distinct_ngrams(
    ids: Ints, nodes: Ints, begins: Ints, order: int
) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Yield, for each order from 2: the n-gram keys, their counts, and the previous value of `nodes` at their ends.

    An n-gram starts at one of `begins` and ends before the next `BOS_ID`. `nodes` initially has each position's
    unigram, and is updated to the longest n-gram so far that ends there.
    """
    if len(ids) > MAX_TOKENS:
        raise InputError(f"An n-gram model holds at most {MAX_TOKENS:,} tokens. Use less text, or prune it.")
    blocks = _group_by_first_token(nodes[begins], begins) if order > 1 else []
    del begins
    for _ in range(1, order):
        parts = list(map_in_threads(_OccurrenceBlock.extend_ngrams, blocks, repeat(ids), repeat(nodes)))
        bases = compute_offsets(np.array([len(keys) for keys, *_ in parts]))
        list(map_in_threads(_OccurrenceBlock.assign_nodes, blocks, bases, repeat(nodes)))
        keys, counts, suffixes = map(np.concatenate, zip(*parts, strict=True))
        del parts
        yield keys, counts, suffixes


@dataclass
class _OccurrenceBlock:
    """The occurrences of all n-grams that begin with certain tokens. It is sorted by itself, in the cache."""

    positions: Ints  # where each ends in the text
    rows: Ints  # and its node

    def extend_ngrams(self, ids: Ints, nodes: Ints) -> tuple[Ints, Ints, Ints]:
        """Append the next token, and return the keys, counts and suffixes of the longer n-grams."""
        positions = self.positions + 1
        next_ids = ids.take(positions)
        extended = np.flatnonzero(next_ids != BOS_ID)
        rows, next_ids = self.rows.take(extended), next_ids.take(extended)
        by_key = _argsort_in_place((rows - rows[:1]) * np.int64(next_ids.max(initial=0) + 1) + next_ids)
        self.positions = positions.take(extended.take(by_key))
        keys = pack_keys(rows, next_ids.take(by_key))  # the rows were in order already
        is_run_start = mark_run_starts(keys)
        run_starts = np.flatnonzero(is_run_start)
        self.rows = np.cumsum(is_run_start, dtype=np.int32)
        counts = np.diff(run_starts, append=len(keys)).astype(np.int32)
        return keys.take(run_starts), counts, nodes.take(self.positions.take(run_starts))

    def assign_nodes(self, base: int, nodes: Ints) -> None:
        """Assign node ids, offset by `base`, the number of n-grams in the earlier blocks."""
        self.rows += base - 1
        nodes[self.positions] = self.rows


def _argsort_in_place(keys: Ints) -> Ints:
    """Argsort, overwriting `keys`. If an index fits in their spare bits, a plain sort is 3x faster."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys)
    keys <<= bits
    keys |= np.arange(len(keys))
    keys.sort()
    return keys & (1 << bits) - 1


def _group_by_first_token(tokens: Ints, positions: Ints) -> list[_OccurrenceBlock]:
    keys = pack_keys(tokens, positions)
    keys.sort()
    blocks = [keys[rows] for rows in split_at_contexts(keys)] or [keys]
    return [
        _OccurrenceBlock(get_token_ids(block).astype(np.int32), get_context_nodes(block).astype(np.int32))
        for block in blocks
    ]
