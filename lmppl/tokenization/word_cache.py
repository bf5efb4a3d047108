"""Cache the token ids of each distinct word, for a byte-level vocabulary. Most words of a text are repeats.

A text is split before each single space between two visible ASCII characters, as the usual pre-tokenizers split it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from lmppl.utils.columns import Ints, compute_offsets, concatenate_ranges
from lmppl.utils.hash_index import MISSING, PADDING, HashIndex, are_equal_spans, hash_spans

# Returns the concatenated ids of the texts, and the token count of each.
EncodeFunction = Callable[[list[str]], tuple[Ints, Ints]]

WORD_BOUNDARY = re.compile("(?<=[!-~]) [!-~]")  # matches at the offsets that `_find_word_bounds` returns
MAX_UNCACHED_FRACTION = 0.6  # of bytes in distinct uncached words; above it, the cache saves too little
WORDS_PER_TEXT = 512  # uncached words that are concatenated into one tokenizer input
LONG_WORD_BYTES = 256  # a longer word is slow to hash, and seldom repeated
MAX_CACHE_BYTES = 1 << 21  # of words; about 200,000 English ones


@dataclass(frozen=True)
class WordTable:
    """Words with their token ids. It is immutable, so threads share it without a lock."""

    data: bytes  # the concatenated words, followed by `PADDING`
    byte_bounds: Ints  # word i is data[byte_bounds[i] : byte_bounds[i + 1]]
    hashes: Ints
    ids: Ints
    id_bounds: Ints  # the same for `ids`

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.data.removesuffix(PADDING) + other.data,
            np.append(self.byte_bounds[:-1], other.byte_bounds + self.byte_bounds[-1]),
            np.append(self.hashes, other.hashes),
            np.append(self.ids, other.ids),
            np.append(self.id_bounds[:-1], other.id_bounds + self.id_bounds[-1]),
        )

    def find_rows(self, hashes: Ints) -> Ints:
        """Return the row of each hash, or `MISSING`."""
        return self._index.find_indices(hashes) if len(self.hashes) else np.full(len(hashes), MISSING)

    @cached_property
    def _index(self) -> HashIndex:
        return HashIndex(self.hashes)


_EMPTY_TABLE = WordTable(
    PADDING, np.zeros(1, np.int64), np.zeros(0, np.uint64), np.zeros(0, np.int32), np.zeros(1, np.int64)
)


class WordCache:
    """The token ids of the words that one tokenizer has encoded. It is cleared when it exceeds `MAX_CACHE_BYTES`."""

    def __init__(self) -> None:
        self._table = _EMPTY_TABLE

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """Pickle an empty cache, so that workers are not sent its contents."""
        return type(self), ()

    def encode_texts(
        self, texts: Sequence[bytes], encode: EncodeFunction, token_byte_lengths: Ints
    ) -> tuple[Ints, Ints] | None:
        """Return the equivalent of `encode(texts)`, provided that the tokenizer splits at each `WORD_BOUNDARY`.

        Return None if too few words repeat, two words have the same hash, or a token spans a boundary.
        """
        data = b"".join([*texts, PADDING])
        text_bounds = np.append(0, np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts))))
        word_bounds = _find_word_bounds(np.frombuffer(data, np.uint8), text_bounds)
        starts, sizes = word_bounds[:-1], np.diff(word_bounds)
        max_new_bytes = MAX_UNCACHED_FRACTION * text_bounds[-1]
        if sizes[sizes > LONG_WORD_BYTES].sum() > max_new_bytes:
            return None

        table, hashes = self._table, hash_spans(data, starts, sizes)
        rows = table.find_rows(hashes)
        if len(misses := np.flatnonzero(rows == MISSING)):
            new_hashes, inverse = np.unique(hashes[misses], return_inverse=True)
            distinct = np.empty(len(new_hashes), np.int64)
            distinct[inverse] = misses
            if sizes[distinct].sum() > max_new_bytes:
                return None
            new_table = _encode_words(data, starts[distinct], sizes[distinct], encode, token_byte_lengths)
            if new_table is None:
                return None
            rows[misses] = len(table.hashes) + np.argsort(new_table.hashes)[inverse]
            table += new_table
            # Another thread may have replaced `_table` by now. An update that is lost only causes cache misses.
            is_full = len(self._table.data) + len(new_table.data) > MAX_CACHE_BYTES
            self._table = _EMPTY_TABLE if is_full else self._table + new_table

        if not np.array_equal(sizes, np.diff(table.byte_bounds).take(rows)):
            return None
        if not are_equal_spans(data, starts, table.data, table.byte_bounds.take(rows), sizes):
            return None
        counts = np.diff(table.id_bounds).take(rows)
        ids = table.ids.take(concatenate_ranges(table.id_bounds.take(rows), counts))
        id_bounds = np.append(0, np.cumsum(counts))
        return ids, np.diff(id_bounds[np.searchsorted(word_bounds, text_bounds)])


def _is_visible(byte_values: Ints) -> np.ndarray:
    return byte_values - np.uint8(ord("!")) < 94


def _find_word_bounds(byte_values: Ints, text_bounds: Ints) -> Ints:
    """Return the sorted offsets of `text_bounds` and of each `WORD_BOUNDARY` inside a text."""
    visible = _is_visible(byte_values)
    is_bound = np.zeros(len(byte_values), bool)
    is_bound[1:-1] = (byte_values[1:-1] == ord(" ")) & visible[:-2] & visible[2:]
    is_bound[text_bounds - 1] = False  # the character after such a space is in the next text
    is_bound[text_bounds] = True
    return np.flatnonzero(is_bound)


def _encode_words(
    data: bytes, starts: Ints, sizes: Ints, encode: EncodeFunction, token_byte_lengths: Ints
) -> WordTable | None:
    """Tokenize spans of `data` into a table, in any order. Return None if a token spans two of them."""
    byte_values = np.frombuffer(data, np.uint8)
    # Words that have a `WORD_BOUNDARY` between them when concatenated are tokenized together, and the others alone.
    is_joinable = (byte_values[starts] == ord(" ")) & (sizes > 1)
    is_joinable &= _is_visible(byte_values[starts + 1]) & _is_visible(byte_values[starts + sizes - 1])
    order, joinable_count = np.argsort(~is_joinable, kind="stable"), int(is_joinable.sum())
    starts, sizes = starts[order], sizes[order]
    words = byte_values[concatenate_ranges(starts, sizes)].tobytes() + PADDING
    byte_bounds = np.append(0, np.cumsum(sizes))
    first_words = np.append(
        np.arange(0, joinable_count, WORDS_PER_TEXT), np.arange(joinable_count, len(byte_bounds))
    )
    ids, _ = encode([words[low:high].decode() for low, high in pairwise(byte_bounds[first_words].tolist())])

    token_bounds = np.append(0, np.cumsum(token_byte_lengths[ids]))
    id_bounds = np.searchsorted(token_bounds, byte_bounds)
    if not np.array_equal(token_bounds.take(id_bounds, mode="clip"), byte_bounds):
        return None
    return WordTable(words, byte_bounds, hash_spans(words, compute_offsets(sizes), sizes), ids, id_bounds)
