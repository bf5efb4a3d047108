"""Decode tokens to bytes, to measure pretokenized data and to detect text that a tokenizer loses."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from lmppl.utils.columns import Ints, PrefixSums, compute_offsets, concatenate_ranges

ROUND_TRIP_TEXT = "Aé  b,\n\n\tﬁ 猫"  # a tokenizer that round-trips this is assumed lossless
# A byte-level vocabulary writes these bytes as themselves, and the others as the characters from U+0100 on.
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_CODE_POINT_TO_BYTE = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class TokenBytes:
    """The bytes of each entry of a vocabulary. A special token has none."""

    def __init__(self, entries: Sequence[bytes], is_exact: bool, adds_space: bool = False) -> None:
        """Store `entries`. With `is_exact`, decoding restores the text, except for a leading space if `adds_space`."""
        self.is_exact, self.adds_space = is_exact, adds_space
        self.sizes = np.fromiter(map(len, entries), np.int64, len(entries))
        self._starts = compute_offsets(self.sizes)
        self._data = np.frombuffer(b"".join([*entries, b"\0"]), np.uint8)
        first_bytes = np.where(self.sizes > 0, self._data[self._starts], 0)
        self.starts_inside_char = first_bytes & 0xC0 == 0x80  # whether an entry begins inside a character
        self.starts_with_space = first_bytes == ord(" ")

    def get_bytes(self, token: int) -> bytes:
        return self._data[self._starts[token] :][: self.sizes[token]].tobytes()

    def decode(self, ids: Ints, is_start: bool) -> tuple[str, Ints]:
        """Return the decoded text, and each token's end offset in it. An invalid UTF-8 byte becomes `?`."""
        starts, sizes = self._starts[ids], self.sizes[ids]
        if self.adds_space:
            has_added_space = self.starts_with_space[ids] & np.append(is_start, sizes[:-1] == 0)
            starts, sizes = starts + has_added_space, sizes - has_added_space
        data, ends = self._data[concatenate_ranges(starts, sizes)].tobytes(), np.cumsum(sizes)
        if data.isascii():
            return data.decode(), ends
        data = data.decode(errors="surrogateescape").encode(errors="replace")
        return data.decode(), to_char_offsets(data, ends)


def to_char_offsets(data: bytes, ends: Ints) -> Ints:
    """Convert UTF-8 byte offsets to character offsets. An offset inside a character rounds up to its end."""
    if data.isascii():
        return ends
    return ends - PrefixSums(np.frombuffer(data, np.int8) < -64)[ends]  # continuation bytes


def decode_byte_level_token(piece: str) -> bytes:
    return piece.translate(_CODE_POINT_TO_BYTE).encode("latin-1", errors="replace")


def decode_sentencepiece_token(piece: str) -> bytes:
    fallback = _BYTE_FALLBACK.fullmatch(piece)
    return bytes.fromhex(fallback[1]) if fallback else piece.replace("▁", " ").encode()


def compute_undecoded_fraction(text: str, decoded: str) -> float:
    """Return the fraction of the bytes of `text` that are missing from `decoded`, such as collapsed whitespace."""
    if text == decoded or not text:
        return 0.0
    text_counts, decoded_counts = (
        np.bincount(np.frombuffer(t.encode(), np.uint8), minlength=256) for t in (text, decoded)
    )
    return float(np.maximum(text_counts - decoded_counts, 0).sum() / text_counts.sum())


def compute_unnormalized_fraction(text: str) -> float:
    """Return the undecoded fraction for a tokenizer whose only change to the text is NFC normalization."""
    return (
        0.0
        if unicodedata.is_normalized("NFC", text)
        else compute_undecoded_fraction(text, unicodedata.normalize("NFC", text))
    )
