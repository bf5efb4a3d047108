"""A back-off model as hash tables, one for each order, in the layout of KenLM's probing binaries.

An n-gram's key is a 64-bit hash of its word ids from last to first. Weights are float32 logarithms to base 10.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import uint64

from lmppl.utils.columns import Bools, Floats, Ints
from lmppl.utils.jit import PREFETCH_DISTANCE, compile_inline, compile_kernel, prefetch_item

# An empty bucket has the key 0. The highest order needs no back-off weights.
BUCKET = np.dtype([("key", "<u8"), ("log_prob", "<f4"), ("backoff", "<f4")])
BUCKET_WITHOUT_BACKOFF = np.dtype([("key", "<u8"), ("log_prob", "<f4")])
BUCKETS_PER_NGRAM = 1.5

_Columns = tuple[Ints, Floats, Floats]  # keys, log-probabilities and back-off weights


@dataclass
class ProbingTable:
    """The n-grams of one order above 1, with linear probing. At least one bucket is empty."""

    buckets: np.ndarray
    # Whether the table of the next lower order has each n-gram without its last word, and without its first.
    has_prefixes: bool = True
    has_suffixes: bool = True

    @classmethod
    def create_empty(cls, capacity: int, has_backoffs: bool) -> Self:
        dtype = BUCKET if has_backoffs else BUCKET_WITHOUT_BACKOFF
        return cls(np.zeros(int(BUCKETS_PER_NGRAM * capacity) + 2 | 1, dtype))

    @property
    def has_backoffs(self) -> bool:
        return self.buckets.dtype != BUCKET_WITHOUT_BACKOFF

    def get_columns(self, is_writable: bool) -> _Columns:
        """Return views of the fields. Numba compiles a kernel once for read-only arrays, and once for others."""
        zeros = np.ndarray(len(self.buckets), np.float32, bytearray(4), strides=[0])
        backoffs = self.buckets["backoff"] if self.has_backoffs else zeros
        columns = self.buckets["key"], self.buckets["log_prob"], backoffs
        for column in columns:
            column.flags.writeable = is_writable
        return columns

    def ensure_capacity(self, capacity: int, needs_backoffs: bool) -> None:
        """Rebuild the table if it cannot hold `capacity` n-grams, or lacks back-off weights that are needed."""
        if BUCKETS_PER_NGRAM * capacity >= len(self.buckets) or needs_backoffs > self.has_backoffs:
            is_used = self.buckets["key"] != 0
            ngrams = [column[is_used] for column in self.get_columns(is_writable=False)]
            self.buckets = self.create_empty(2 * capacity, needs_backoffs or self.has_backoffs).buckets
            self.insert_ngrams(*ngrams)

    def insert_ngrams(self, keys: Ints, log_probs: Floats, backoffs: Floats) -> int:
        """Insert n-grams up to the first whose key is already present, and return how many were inserted."""
        return _insert_ngrams(self.get_columns(is_writable=True), keys, log_probs, backoffs)

    def contains_all(self, keys: Ints) -> bool:
        return _contains_all(self.buckets["key"], keys)


@dataclass
class ProbingModel:
    word_ids: Ints  # the model's id for each of the tokenizer's; the last is for BOS
    unigram_log_probs: Floats  # by the model's id; NaN for a word that the model lacks
    unigram_backoffs: Floats
    tables: list[ProbingTable]

    @property
    def order(self) -> int:
        return len(self.tables) + 1

    def compute_log_probs(self, ids: Ints, has_no_history: Bools, acts_as_bos: Bools) -> Floats:
        """See `BackoffModel`."""
        ids, count = self.word_ids.take(ids), len(ids)
        history_ids, history_lengths = np.empty(count, np.uint32), np.empty(count, np.uint8)
        _find_histories(ids, has_no_history, acts_as_bos, self.word_ids[-1], history_ids, history_lengths)
        # The key and the back-off weight of the n-gram that ends at each token, for the current order.
        keys, backoffs = ids.astype(np.uint64), self.unigram_backoffs.take(history_ids)
        is_found, candidates = np.ones(count, bool), np.empty(count, np.uint32)
        log_probs = self.unigram_log_probs.take(ids).astype(np.float64)
        for history_length, table in enumerate(self.tables, 1):
            _apply_table(
                table.get_columns(is_writable=False),
                (table.has_prefixes, table.has_suffixes),
                history_length,
                history_ids,
                history_lengths,
                keys,
                backoffs,
                is_found,
                candidates,
                log_probs,
            )
        log_probs *= math.log(10)
        return log_probs


def compute_ngram_keys(ids: Ints) -> Ints:
    """Return the keys of the n-grams whose word ids are the columns of `ids` [order, count]."""
    keys = ids[-1].astype(np.uint64)
    _extend_keys(keys, ids[:-1])
    return keys


@compile_inline
def _extend_key(key: np.uint64, word_id: int) -> np.uint64:
    """Return the key of the n-gram that has `word_id` before the n-gram of `key`."""
    return (key * uint64(8978948897894561157)) ^ (uint64(word_id + 1) * uint64(17894857484156487943))


@compile_kernel
def _extend_keys(keys: Ints, ids: Ints) -> None:
    for row in range(len(ids) - 1, -1, -1):
        for index in range(len(keys)):
            keys[index] = _extend_key(keys[index], ids[row, index])


@compile_inline
def _prefetch_bucket(table_keys: Ints, key: np.uint64) -> None:
    bucket = key % uint64(len(table_keys))
    prefetch_item(table_keys, bucket)
    prefetch_item(table_keys, bucket + uint64(4))  # probing often continues in the next cache line


@compile_inline
def _find_bucket(table_keys: Ints, key: np.uint64) -> np.uint64:
    """Return the bucket that holds `key`, or the empty one where it belongs."""
    bucket = key % uint64(len(table_keys))
    while table_keys[bucket] != key and table_keys[bucket] != 0:
        bucket += uint64(1)
        if bucket == uint64(len(table_keys)):
            bucket = uint64(0)
    return bucket


@compile_kernel
def _insert_ngrams(table: _Columns, keys: Ints, log_probs: Floats, backoffs: Floats) -> int:
    table_keys, table_log_probs, table_backoffs = table
    for index, key in enumerate(keys):
        _prefetch_bucket(table_keys, keys[min(index + PREFETCH_DISTANCE, len(keys) - 1)])
        bucket = _find_bucket(table_keys, key)
        if table_keys[bucket] != 0:
            return index
        table_keys[bucket] = key
        table_log_probs[bucket], table_backoffs[bucket] = log_probs[index], backoffs[index]
    return len(keys)


@compile_kernel
def _contains_all(table_keys: Ints, keys: Ints) -> bool:
    for index, key in enumerate(keys):
        _prefetch_bucket(table_keys, keys[min(index + PREFETCH_DISTANCE, len(keys) - 1)])
        if table_keys[_find_bucket(table_keys, key)] == 0:
            return False
    return True


@compile_kernel
def _find_histories(
    ids: Ints,
    has_no_history: Bools,
    acts_as_bos: Bools,
    bos_id: int,
    history_ids: Ints,
    history_lengths: Ints,
) -> None:
    """Write each token's id in the history of later tokens, and the length of its own history, up to 255."""
    length = 0
    for index in range(len(ids)):
        length = 0 if has_no_history[index] else length
        history_ids[index], history_lengths[index] = bos_id if acts_as_bos[index] else ids[index], length
        length = 1 if acts_as_bos[index] else min(length + 1, 255)


@compile_kernel
def _apply_table(
    table: _Columns,
    guarantees: tuple[bool, bool],
    history_length: int,
    history_ids: Ints,
    history_lengths: Ints,
    keys: Ints,
    backoffs: Floats,
    is_found: Bools,
    candidates: Ints,
    log_probs: Floats,
) -> None:
    """Advance `keys`, `backoffs`, `is_found` and `log_probs` from the previous order to that of `table`."""
    (table_keys, table_log_probs, table_backoffs), (has_prefixes, has_suffixes) = table, guarantees
    one, count = uint64(1), uint64(0)
    for index in range(uint64(history_length), uint64(len(keys))):
        keys[index] = _extend_key(keys[index], history_ids[index - uint64(history_length)])
        has_history = history_lengths[index] >= history_length
        log_probs[index] += backoffs[index - one] if has_history else 0
        # An n-gram whose prefix or suffix was not found needs no lookup, if the model has all of those.
        may_exist = (is_found[index - one] | (not has_prefixes)) & (is_found[index] | (not has_suffixes))
        candidates[count] = index
        count += uint64(has_history & may_exist)
    for index in range(len(keys)):
        backoffs[index], is_found[index] = 0, False
    for position in range(count):
        _prefetch_bucket(table_keys, keys[candidates[min(position + uint64(PREFETCH_DISTANCE), count - one)]])
        token = candidates[position]
        bucket = _find_bucket(table_keys, keys[token])
        if table_keys[bucket] != 0:
            log_probs[token] = -abs(table_log_probs[bucket])  # KenLM keeps a flag in the sign bit
            backoffs[token], is_found[token] = table_backoffs[bucket], True
