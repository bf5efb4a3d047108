"""The optimized array helpers match their reference expressions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmppl.tokenization.word_cache import WordCache
from lmppl.utils.columns import PrefixSums, compute_offsets
from lmppl.utils.hash_index import PADDING, are_equal_spans, hash_spans


@given(st.lists(st.sampled_from([0, 1, 4, 31]), max_size=40))
def test_prefix_sums_match_cumsum(values):
    sums = PrefixSums(np.array(values, np.uint8))
    assert sums[np.arange(len(values) + 1)].tolist() == [0, *np.cumsum(values, dtype=int)]


def create_spans(words):
    sizes = np.array([len(word) for word in words])
    return b"".join([*words, PADDING]), compute_offsets(sizes), sizes


@pytest.mark.parametrize("size", [9, 16, 17, 24, 25, 40])
def test_colliding_spans_compare_unequal(size):
    word = bytes(range(65, 65 + size))
    data, starts, sizes = create_spans([b"other words", word])
    assert are_equal_spans(data, starts[1:], word + PADDING, starts[:1], sizes[1:])
    for offset in range((size - 1) // 8 * 8):  # the hash determines the rest
        changed = word[:offset] + b"?" + word[offset + 1 :]
        assert not are_equal_spans(data, starts[1:], changed + PADDING, starts[:1], sizes[1:])


@pytest.mark.parametrize("words", ["trailing zero", "short and long", "same size"])
def test_the_word_cache_rejects_a_hash_collision(words):
    long = b"a_long_word,_end"
    first, second = {
        "trailing zero": (b"a", b"a\0"),
        "short and long": (long, hash_spans(*create_spans([long])).astype("<u8").tobytes()),
        "same size": (long, create_collision(long)),
    }[words]
    assert len(set(hash_spans(*create_spans([first, second])))) == 1

    def encode(texts):
        return np.zeros(len("".join(texts)), np.int32), None

    cache, piece_bytes = WordCache(), np.ones(1, np.int64)
    assert cache.encode_texts([first] * 4, encode, piece_bytes)[1].tolist() == [len(first)] * 4
    assert cache.encode_texts([second] * 4, encode, piece_bytes) is None


def create_collision(word):
    """Return another 16 bytes with the same hash. The last eight bytes enter the hash by XOR."""
    word_hash, prefix_hash = hash_spans(*create_spans([word, b"another " + bytes(8)]))
    return b"another " + int(word_hash ^ prefix_hash).to_bytes(8, "little")
