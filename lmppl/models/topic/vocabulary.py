"""The vocabulary of a topic model, and the tokenizer that counts documents with it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, repeat
from typing import Any, cast

import numpy as np

from lmppl.data.documents import BagOfWords, TextSegment
from lmppl.errors import InputError
from lmppl.models.topic.counts import WordCounts, count_terms, has_ids
from lmppl.models.topic.preprocessing import split_words
from lmppl.tokenization.bag_of_words import BagOfWordsTokenizer
from lmppl.tokenization.base import EncodedBatch
from lmppl.utils.columns import Bools, Ints
from lmppl.utils.hashing import compute_short_hash

UNKNOWN, STOP_WORD = -1, -2  # sentinel entry ids


@dataclass
class TopicVocabulary:
    """Terms, identified by word, by id or by both. Those selected by `kept` are the model's entries."""

    kept: Bools
    words: list[str] | None
    ids: Ints | None  # ascending
    column_count: int | None  # number of ids, if known; a larger id is then an error, not an unknown word
    keep_case: bool = False
    stop_words: frozenset[str] = frozenset()
    analyzer: Callable[[str], list[str]] | None = None  # the model's own text splitter

    @classmethod
    def create_unfiltered(cls, size: int, words: list[str] | None, **options: Any) -> "TopicVocabulary":
        """Create a vocabulary in which every id below `size` is an entry."""
        if words is not None and len(words) != size:
            raise InputError(
                f"Each topic has {size:,} weights, but the vocabulary has {len(words):,} words. "
                "Give a row for each topic, a column for each word, and the vocabulary it was fitted with."
            )
        return cls(np.ones(size, bool), words, np.arange(size), size, **options)

    @cached_property
    def entries(self) -> list[str]:
        """The word of each entry, or else its id."""
        names = self.words or map(str, cast(Ints, self.ids).tolist())
        return list(compress(names, self.kept.tolist()))

    @cached_property
    def term_to_entry(self) -> Ints:
        """The entry id of each term, or a sentinel."""
        term_to_entry = np.where(self.kept, np.cumsum(self.kept) - 1, UNKNOWN)
        if self.stop_words and self.words:
            term_to_entry[[word in self.stop_words for word in self.words]] = STOP_WORD
        return term_to_entry

    @cached_property
    def fingerprint(self) -> str:
        return compute_short_hash(
            "\n".join([*self.entries, "", *sorted(self.stop_words)]).encode(errors="replace")
        )

    def split_text(self, text: str) -> list[str]:
        return self.analyzer(text) if self.analyzer else split_words(text, self.keep_case)

    def count_entries(self, bags: Sequence[BagOfWords]) -> WordCounts:
        """Return merged counts by entry id. A document's unknown words share one row, and stop words are dropped."""
        counts = count_terms(bags, self._look_up_words)
        if has_ids(bags):
            counts.id = self._look_up_ids(counts, bags)
        elif self.words is None and len(counts):
            raise InputError(
                f"{bags[counts.document[0]].location} has words, but the model knows only their ids. "
                "Pass counts, or add --vocabulary with the word of each id."
            )
        return (counts[counts.id != STOP_WORD] if self.stop_words else counts).merge_duplicates()

    @cached_property
    def _entry_by_word(self) -> dict[str, int]:
        entry_ids = zip(self.words or [], self.term_to_entry.tolist(), strict=False)
        return dict(entry_ids) | dict.fromkeys(self.stop_words, STOP_WORD)

    def _look_up_words(self, words: Iterable[str]) -> Iterable[int]:
        return map(self._entry_by_word.get, words, repeat(UNKNOWN))

    def _look_up_ids(self, counts: WordCounts, bags: Sequence[BagOfWords]) -> Ints:
        if self.ids is None:
            raise InputError(
                f"{bags[0].location} has ids, but the model was fitted on words. "
                "Fit it with --vocabulary, a file with the word of each id."
            )
        if self.stop_words and self.words is None:
            raise InputError("--stop-words needs the word of each id. Add --vocabulary.")
        if self.column_count is not None:
            if mismatched_bag := next(
                (bag for bag in bags if bag.column_count not in (None, self.column_count)), None
            ):
                raise InputError(
                    f"The counts have {mismatched_bag.column_count:,} columns, but the model has "
                    f"{self.column_count:,} words. Give a row for each document, counted with the "
                    "vocabulary of the training data."
                )
            if (is_out_of_range := counts.id >= self.column_count).any():
                index = is_out_of_range.argmax()
                raise InputError(
                    f"{bags[counts.document[index]].location} has the word id {counts.id[index]}, but the model's ids "
                    f"run from 0 to {self.column_count - 1}. Count the words with the model's own vocabulary."
                )
        if len(self.ids) == self.column_count:
            return self.term_to_entry[counts.id]
        terms = np.searchsorted(self.ids[:-1], counts.id)
        return np.where(self.ids[terms] == counts.id, self.term_to_entry[terms], UNKNOWN)


class TopicTokenizer(BagOfWordsTokenizer):
    """Emit one token per distinct word of a document, weighted by its count. The vocabulary loads lazily."""

    name = "bag of words"
    unk_id = UNKNOWN

    def __init__(self, load_vocabulary: Callable[[], TopicVocabulary]) -> None:
        self._load_vocabulary = load_vocabulary

    @cached_property
    def vocabulary(self) -> TopicVocabulary:
        return self._load_vocabulary()

    @property
    def vocab_size(self) -> int:  # type: ignore[override]
        return len(self.vocabulary.entries)

    @property
    def fingerprint(self) -> str:
        return self.vocabulary.fingerprint

    def id_to_token(self, token: int) -> str:
        return "<unk>" if token == UNKNOWN else self.vocabulary.entries[token]

    def split_words(self, text: str) -> list[str]:
        return self.vocabulary.split_text(text)

    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        counts = self.vocabulary.count_entries(
            [cast(BagOfWords, segment.document.text) for segment in segments]
        )
        lengths = np.bincount(counts.document, minlength=len(segments))
        return EncodedBatch(counts.id, np.zeros_like(counts.id), lengths, weights=counts.count.astype(float))
