"""Word splitting and stop words for topic models."""

import unicodedata

from lmppl.config.settings import Settings
from lmppl.data.formats.word_lists import read_lines


class _Separators(dict[int, int]):
    """A table for `str.translate`. Unlike `\\w`, it leaves the vowel signs of Indic scripts in their words."""

    def __missing__(self, code: int) -> int:
        category = unicodedata.category(chr(code))
        in_word = category[0] in "LMN" or chr(code) in "_\u200c\u200d"
        return self.setdefault(code, code if in_word else ord(" "))


_SEPARATORS = _Separators()


def split_words(text: str, keep_case: bool) -> list[str]:
    """Split `text` into runs of letters, digits and underscores."""
    return (text if keep_case else text.lower()).translate(_SEPARATORS).split()


def read_stop_words(settings: Settings) -> frozenset[str]:
    if settings.stop_words is None:
        return frozenset()
    if settings.stop_words == "english":
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        return ENGLISH_STOP_WORDS
    text = " ".join(read_lines(settings.stop_words, settings.encoding))
    return frozenset(text.split() + ([] if settings.keep_case else text.lower().split()))
