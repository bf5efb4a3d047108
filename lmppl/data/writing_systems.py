"""Scripts that are written without spaces between words."""

import numpy as np

from lmppl.utils.columns import Bools, Ints

# The first code point of each range, and the one after its last.
_LETTERS = (0x0E00, 0x10A0, 0x1780, 0x1800)  # Thai, Lao, Tibetan and Burmese; Khmer
_HAN_AND_KANA = (0x3040, 0x3100, 0x3400, 0xA000, 0x20000, 0x40000)
_PUNCTUATION = (0x3001, 0x3040, 0xFF01, 0xFFA0)


def is_unspaced(code_points: Ints) -> Bools:
    """Return a mask of the code points that are letters or punctuation of an unspaced script."""
    return (
        _is_in_ranges(code_points, _LETTERS)
        | _is_in_ranges(code_points, _HAN_AND_KANA)
        | _is_in_ranges(code_points, _PUNCTUATION)
    )


def is_within_word(before: str, after: str) -> bool:
    """Return True if concatenating these two characters would merge two words into one."""
    pair = before + after
    return pair.isalnum() and not is_unspaced(_to_code_points(pair)).any()


def is_unsegmented_text(text: str) -> bool:
    """Return True if the start of `text` is mostly in an unspaced script and is not segmented into words."""
    words = text[:10_000].split()
    code_points = _to_code_points("".join(words))
    # A Han character or a kana counts as two letters. Segmented words average under eight letters.
    letters = 2 * _is_in_ranges(code_points, _HAN_AND_KANA) + _is_in_ranges(code_points, _LETTERS)
    word_indices = np.repeat(np.arange(len(words)), list(map(len, words)))
    return bool(letters.sum() > max(len(code_points) / 2, 8 * len(np.unique(word_indices[letters > 0]))))


def _to_code_points(text: str) -> Ints:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _is_in_ranges(code_points: Ints, bounds: tuple[int, ...]) -> Bools:
    return np.searchsorted(bounds, code_points, side="right") % 2 == 1
