"""The training documents of a run, counted once for every topic model that is fitted on them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import cast

import numpy as np

from lmppl.config.settings import Settings
from lmppl.data.corpus import Corpus
from lmppl.data.documents import BagOfWords, TextSegment
from lmppl.data.formats.word_lists import read_words
from lmppl.data.reader import CorpusReader
from lmppl.errors import InputError
from lmppl.models.topic.counts import WordCounts, count_terms, has_ids
from lmppl.models.topic.preprocessing import read_stop_words
from lmppl.models.topic.vocabulary import TopicTokenizer, TopicVocabulary
from lmppl.models.training_cache import hash_training_corpus
from lmppl.tokenization.segmentation import batch_segments
from lmppl.utils.columns import Bools

BATCH_BYTES = 1 << 21


class TrainingDocuments:
    def __init__(self, corpus: Corpus, settings: Settings) -> None:
        self.corpus, self.settings = corpus, settings

    @cached_property
    def identity(self) -> str | None:
        """A hash of the documents, the vocabulary and the stop words, computed without counting."""
        stop_words = self.settings.stop_words == "english" or read_stop_words(self.settings)
        return hash_training_corpus(self.corpus, self.settings, self._explicit_words, stop_words)

    @property
    def vocabulary(self) -> TopicVocabulary:
        return self._vocabulary_and_counts[0]

    @property
    def counts(self) -> WordCounts:
        return self._vocabulary_and_counts[1]

    @cached_property
    def _explicit_words(self) -> list[str] | None:
        source = self.settings.vocabulary
        return None if source is None else read_words(source, self.settings.encoding)

    @cached_property
    def _vocabulary_and_counts(self) -> tuple[TopicVocabulary, WordCounts]:
        options = {"keep_case": self.settings.keep_case, "stop_words": read_stop_words(self.settings)}
        terms = TopicVocabulary.create_unfiltered(
            len(self._explicit_words or []), self._explicit_words, **options
        )
        if not self._explicit_words:
            terms = self._collect_terms(terms)
        parts, document_count = [], 0
        for bags in self._iter_batches(terms):
            part = terms.count_entries(bags)
            parts.append(replace(part, document=part.document + document_count)[part.id >= 0])
            document_count += len(bags)
        if not any(map(len, parts)):
            raise self._create_no_words_error()
        counts = WordCounts.concatenate(parts)
        vocabulary = replace(terms, kept=self._select_terms(counts, len(terms.kept), document_count))
        return vocabulary, replace(counts, id=vocabulary.term_to_entry[counts.id])[vocabulary.kept[counts.id]]

    def _collect_terms(self, empty: TopicVocabulary) -> TopicVocabulary:
        """Return a vocabulary of every term in the corpus: its sorted words, or its ids."""
        words: set[str] = set()
        ids, examples = np.zeros(0, np.int64), []

        def collect_words(new_words: Iterable[str]) -> Iterable[int]:
            words.update(new_words)
            return repeat(0)

        for bags in self._iter_batches(empty):
            counts = count_terms(bags, collect_words)
            examples += [bags[index] for index in counts.document[:1]]
            if has_ids(examples):
                ids = np.union1d(ids, counts.id)
        if not examples:
            raise self._create_no_words_error()
        if has_ids(examples):
            return replace(
                empty, kept=np.ones(len(ids), bool), ids=ids, column_count=examples[0].column_count
            )
        return replace(
            empty, kept=np.ones(len(words), bool), words=sorted(words), ids=None, column_count=None
        )

    def _iter_batches(self, vocabulary: TopicVocabulary) -> Iterator[list[BagOfWords]]:
        tokenizer = TopicTokenizer(lambda: vocabulary)
        segments = (
            TextSegment(tokenizer.to_bag_of_words(document), "")
            for document in CorpusReader(self.corpus).iter_documents("line")
        )
        for batch, _ in batch_segments(segments, repeat(BATCH_BYTES)):
            yield [cast(BagOfWords, segment.document.text) for segment in batch]

    def _select_terms(self, counts: WordCounts, term_count: int, document_count: int) -> Bools:
        settings, totals = self.settings, np.bincount(counts.id, counts.count, term_count)
        document_frequencies = np.bincount(counts.id, minlength=term_count) / document_count
        kept = (totals >= settings.min_count) & (document_frequencies <= settings.max_share)
        if settings.vocab_size:
            kept[np.argsort(-totals * kept, kind="stable")[settings.vocab_size :]] = False
        if not kept.any():
            raise InputError(
                f"No word of {self.corpus.name} passes --min-count {settings.min_count} and "
                f"--max-share {settings.max_share:g}. Lower --min-count, raise --max-share, or train on more documents."
            )
        return kept

    def _create_no_words_error(self) -> InputError:
        return InputError(
            f"{self.corpus.name} has no words to fit a topic model on. "
            "Check the data, --column, --stop-words and --vocabulary."
        )
