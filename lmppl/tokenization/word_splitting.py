"""Split text into words at ASCII whitespace. A newline is a word too."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import uint64

from lmppl.data.documents import TextSegment
from lmppl.tokenization.word_index import WordSpans
from lmppl.utils.columns import Bools, Floats, Ints
from lmppl.utils.hash_index import PADDING
from lmppl.utils.jit import compile_kernel

_LINE_MARKERS = re.compile(r"^[ \t]*<s>(?!\S)|(?<!\S)</s>[ \t\r]*$", re.MULTILINE | re.ASCII)
_TAB, _NEWLINE, _CARRIAGE_RETURN, _SPACE = b"\t\n\r "


class SplitText(NamedTuple):
    """The words of several segments. The other fields are those of `EncodedBatch`."""

    words: WordSpans
    ends: Ints
    counts: Ints
    undecoded_fractions: Floats


def split_words(segments: Sequence[TextSegment]) -> SplitText:
    """Split `segments`, adding a newline to one that ends a document in mid-line."""
    data = _join_segments(segments)
    codes = np.frombuffer(data, np.uint8)[: -len(PADDING)]
    byte_offsets, char_offsets = np.empty((2, np.count_nonzero(codes <= _SPACE) + 1), np.uint32)
    whitespace_count = _find_whitespace(codes, byte_offsets, char_offsets)

    lengths = np.array([len(segment.text) for segment in segments], np.int64)
    is_continuation = np.array([bool(segment.left_context) for segment in segments], bool)
    starts, stops, ends = np.empty((3, 2 * whitespace_count), np.uint32)
    counts, undecoded_counts = np.zeros((2, len(segments)), np.int64)
    word_count = _find_words(
        codes,
        byte_offsets,
        char_offsets,
        lengths,
        is_continuation,
        starts,
        stops,
        ends,
        counts,
        undecoded_counts,
    )
    return SplitText(
        WordSpans(data, starts[:word_count], stops[:word_count]),
        ends[:word_count].astype(np.int64),
        counts,
        undecoded_counts / np.maximum(lengths, 1),
    )


def _join_segments(segments: Sequence[TextSegment]) -> bytes:
    """Encode and pad `segments`. Each is followed by a newline if it ends a document in mid-line, or else a space."""
    parts: list[bytes] = []
    for segment in segments:
        text = segment.text
        needs_newline = segment.is_last and (segment.left_context + text).rstrip(" \t\r\v\f")[-1:] not in "\n"
        if ">" in text and "s>" in text:  # searching for one character is many times faster than for two
            text = _LINE_MARKERS.sub(lambda marker: " " * len(marker[0]), text)
        parts += text.encode(), b"\n" if needs_newline else b" "
    return b"".join([*parts, PADDING])


@compile_kernel
def _find_whitespace(codes: Ints, byte_offsets: Ints, char_offsets: Ints) -> int:
    """Write the offsets of the whitespace in the UTF-8 `codes`, and return its count. The loop has no branch."""
    count, char_count = uint64(0), 0
    for offset in range(len(codes)):
        code = codes[offset]
        byte_offsets[count], char_offsets[count] = offset, char_count
        count += uint64((code == _SPACE) | ((code >= _TAB) & (code <= _CARRIAGE_RETURN)))
        char_count += code & 0xC0 != 0x80
    return count


@compile_kernel
def _find_words(
    codes: Ints,
    byte_offsets: Ints,
    char_offsets: Ints,
    lengths: Ints,
    is_continuation: Bools,
    starts: Ints,
    stops: Ints,
    ends: Ints,
    counts: Ints,
    undecoded_counts: Ints,
) -> int:
    """Write the spans of the words between the whitespace, and the counts of each segment. Return the word count."""
    one, index, count = uint64(1), uint64(0), uint64(0)
    start = segment_start = 0
    for segment, length in enumerate(lengths):
        previous_count, offset = count, -1
        while offset < length:  # the delimiter that follows the segment is at `length`
            stop, offset = byte_offsets[index], char_offsets[index] - segment_start
            follows_word = stop > start
            starts[count], stops[count], ends[count] = start, stop, offset
            count += uint64(follows_word)
            start, index = stop + 1, index + one
            if codes[stop] == _NEWLINE:
                starts[count], stops[count], ends[count] = stop, stop + 1, min(offset + 1, length)
                count += one
            elif offset < length:
                # Decoding restores a newline, and a single space between two words. Other whitespace is lost.
                is_decoded = (codes[stop] == _SPACE) & follows_word & (byte_offsets[index] > start)
                if not is_decoded and not (offset == 0 and is_continuation[segment]):
                    undecoded_counts[segment] += 1
        counts[segment] = count - previous_count
        segment_start += length + 1
    return count
