"""The tokenizer of a baseline, and its tokenized training corpus."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import Settings, get_setting_names
from lmppl.data.corpus import Corpus
from lmppl.data.documents import TextSegment
from lmppl.data.formats.word_lists import read_words
from lmppl.data.reader import CorpusReader
from lmppl.data.writing_systems import is_unsegmented_text
from lmppl.errors import InputError
from lmppl.models.training_cache import TrainingCache, hash_training_corpus
from lmppl.tokenization.base import Tokenizer, is_sentencepiece
from lmppl.tokenization.basic import (
    BOS_ID,
    EOS_ID,
    UNK_ID,
    VOCAB_TOKENIZERS,
    BatchEncoder,
    ByteTokenizer,
    VocabTokenizer,
    WordTokenizer,
)
from lmppl.tokenization.pretokenized import encode_segments
from lmppl.tokenization.segmentation import batch_segments, segment_documents
from lmppl.utils.columns import Ints
from lmppl.utils.hashing import hash_values
from lmppl.windowing.protocols import DEFAULT_WINDOW, resolve_protocol

BATCH_BYTES = 1 << 18  # small enough that a batch's words fit in the CPU cache
SUBWORD_BATCH_BYTES = 1 << 20  # large enough to use every core


class TrainingText:
    """Hold the state that baselines with one tokenizer and training corpus share. The corpus is read on first use.

    If `tokenizer` is the name `word` or `char`, its vocabulary is learned from the corpus.
    """

    def __init__(self, tokenizer: Tokenizer | str, corpus: Corpus | None, settings: Settings) -> None:
        self.corpus, self.settings = corpus, settings
        self.learns_vocabulary = isinstance(tokenizer, str)
        self.tokenizer = (
            VOCAB_TOKENIZERS[tokenizer](self._collect_entries) if isinstance(tokenizer, str) else tokenizer
        )
        self.explicit_words: list[str] | None = None  # the words of `--vocabulary`
        self.mixture_texts: list[TrainingText] = []  # texts whose words join the vocabulary, for a mixture
        vocabulary_settings = get_setting_names(SettingFlag.LIMITS_VOCABULARY)
        if tokenizer == WordTokenizer.name and settings.vocabulary is not None:
            self.explicit_words, vocabulary_settings = _read_vocabulary(settings), frozenset({"vocabulary"})
        self.supported_settings = frozenset(
            {"tokenizer", "train", *vocabulary_settings} if self.learns_vocabulary else {"tokenizer"}
        )
        self.should_keep_ids = False  # whether a model will call `take_ids`
        self._ids: Ints | None = None

    @cached_property
    def identity(self) -> str | None:
        """A hash of the training corpus and the tokenizer type, computed without tokenizing."""
        if self.corpus is None:
            return hash_values([self.explicit_words])
        tokenizer_name = self.learns_vocabulary and self.tokenizer.name
        other_hashes = [
            other.corpus
            and hash_training_corpus(
                other.corpus,
                other.settings,
                other.settings.get_cache_key(get_setting_names(SettingFlag.LIMITS_VOCABULARY)),
            )
            for other in self.mixture_texts
            if other is not self
        ]
        return (
            hash_training_corpus(
                self.corpus, self.settings, tokenizer_name, *filter(None, [self.explicit_words, other_hashes])
            )
            if all(other_hashes)
            else None
        )

    def take_ids(self) -> Ints:
        """Return and release the training ids. Each sentence or document ends in EOS, with `BOS_ID` on both sides."""
        self.tokenizer.load_vocabulary()
        ids, self._ids = self._ids, None
        return self._read_ids(self.tokenizer, self._encode_batch) if ids is None else ids

    def _encode_batch(self, batch: Sequence[TextSegment]) -> tuple[Ints, Ints]:
        has_conversation = any(segment.document.messages is not None for segment in batch)
        encoded = encode_segments(batch, self.tokenizer, self.settings.special_tokens or has_conversation)
        return encoded.ids, encoded.counts

    def _collect_entries(self) -> list[str]:
        """Return the vocabulary. This text's words come first, so they keep the ids assigned while it was read."""
        return list(
            dict.fromkeys(
                word
                for text in (self, *self.mixture_texts)
                for word in text.explicit_words or text._learned_entries
            )
        )

    @cached_property
    def _learned_entries(self) -> list[str]:
        """The vocabulary of the corpus, which is tokenized in the same pass."""
        empty_tokenizer = VOCAB_TOKENIZERS[self.tokenizer.name](list)
        reserved_count = len(empty_tokenizer.reserved_tokens)
        entries: list[str] = []
        ids = self._read_ids(empty_tokenizer, empty_tokenizer.create_training_encoder(entries))
        if self.settings.vocab_size or self.settings.min_count > 1:
            kept_indices = self._select_frequent_entries(
                entries, np.bincount(ids[ids >= reserved_count])[reserved_count:]
            )
            id_mapping = np.array([UNK_ID, EOS_ID, *[UNK_ID] * len(entries), BOS_ID], np.int32)
            id_mapping[reserved_count + kept_indices] = reserved_count + np.arange(len(kept_indices))
            ids, entries = id_mapping[ids], [entries[index] for index in kept_indices]
        self._ids = ids if self.should_keep_ids else None
        return entries

    def _select_frequent_entries(self, entries: list[str], counts: Ints) -> Ints:
        """Return the indices within `min_count` and `vocab_size`. Ties break by code point, not by corpus order."""
        kept_indices, frequency = np.flatnonzero(counts >= self.settings.min_count).tolist(), counts.tolist()
        if not kept_indices:
            raise InputError(f"No training token occurs {self.settings.min_count} times. Lower --min-count.")
        kept_indices.sort(key=lambda index: (-frequency[index], entries[index]))
        return np.array(kept_indices[: self.settings.vocab_size])

    def _read_ids(self, tokenizer: Tokenizer, encode_batch: BatchEncoder) -> Ints:
        """Encode the corpus, with `BOS_ID` around each document, or each sentence of words."""
        parts: list[Ints] = [np.array([BOS_ID], np.int32)]
        for batch in self._iter_batches(tokenizer):
            ids, counts = encode_batch(batch)
            if isinstance(tokenizer, WordTokenizer):
                parts.append(np.insert(ids, np.flatnonzero(ids == EOS_ID) + 1, BOS_ID))
            elif len(ids):
                parts.append(_insert_boundaries(ids, counts, batch, tokenizer))
        return np.concatenate(parts, dtype=np.int32)

    def _iter_batches(self, tokenizer: Tokenizer) -> Iterator[list[TextSegment]]:
        corpus, settings = self.corpus, self.settings
        assert corpus
        reader = CorpusReader(corpus)
        documents = resolve_protocol(Settings(), DEFAULT_WINDOW, tokenizer).iter_documents(reader)
        batch_bytes = (
            BATCH_BYTES if isinstance(tokenizer, VocabTokenizer | ByteTokenizer) else SUBWORD_BATCH_BYTES
        )
        has_text = False
        segments = segment_documents(documents, tokenizer, reader.reject_record, settings.special_tokens)
        nonempty_segments = (segment for segment in segments if segment.text or segment.ids is not None)
        for batch, _ in batch_segments(nonempty_segments, repeat(batch_bytes)):
            text = "" if has_text else "\n".join(segment.text for segment in batch)
            if settings.tokenizer is None and tokenizer.name == "word" and is_unsegmented_text(text):
                raise InputError(
                    f"{corpus.name} is written without spaces, so it can't be split into words. Add --tokenizer "
                    "char, byte or a Hub id; --tokenizer word forces splitting at whitespace."
                )
            has_text = has_text or bool(text.strip())
            yield batch
        if not has_text:
            raise InputError(f"{corpus.name} has no text to train on. Check --train, and --column.")


def get_training_text(settings: Settings, cache: TrainingCache) -> TrainingText:
    """Return the run's shared `TrainingText` for `settings`."""
    source = (cache.default_tokenizer or "word") if settings.tokenizer is None else settings.tokenizer
    tokenizer = cache.get_or_create(
        (Tokenizer, settings.get_cache_key(["tokenizer"])), lambda: load_tokenizer(source)
    )
    corpus = None if settings.train is None else cache.get_training_corpus(settings)
    key = settings.get_cache_key(
        [*get_setting_names(SettingFlag.READS_TRAINING | SettingFlag.LIMITS_VOCABULARY), "vocabulary"]
    )
    training = cache.get_or_create(
        (tokenizer, corpus, key), lambda: TrainingText(tokenizer, corpus, settings)
    )
    if (
        settings.has_mixture
        and training.learns_vocabulary
        and corpus
        and not training.explicit_words
        and not training.mixture_texts
    ):
        training.mixture_texts = cache.get_or_create((list, tokenizer), list)
        training.mixture_texts.append(training)
    return training


def _read_vocabulary(settings: Settings) -> list[str]:
    words = read_words(settings.vocabulary, settings.encoding)
    if invalid_word := next((word for word in words if len(word.encode().split()) != 1), None):
        raise InputError(
            f"The vocabulary has {invalid_word[:40]!r}, which is not one word. Put one word on each line."
        )
    if not (words := [word for word in words if word not in ("<s>", *WordTokenizer.reserved_tokens)]):
        raise InputError("The vocabulary has no words. Put one word on each line.")
    return words


def load_tokenizer(source: Any) -> Tokenizer | str:
    """Return the tokenizer for a name or an object, or the name if its vocabulary must be fitted."""
    if isinstance(source, Tokenizer):
        return source
    if not isinstance(source, str | os.PathLike):
        from lmppl.models.neural.loading.tokenizers import wrap_tokenizer

        return wrap_tokenizer(source)
    if source in VOCAB_TOKENIZERS or source == ByteTokenizer.name:
        return ByteTokenizer() if source == ByteTokenizer.name else str(source)
    if is_sentencepiece(source):
        from lmppl.tokenization.sentencepiece import SentencePieceTokenizer

        return SentencePieceTokenizer.load(os.fspath(source))
    from lmppl.tokenization.huggingface import HuggingFaceTokenizer

    return HuggingFaceTokenizer.load(os.fspath(source))


def _insert_boundaries(ids: Ints, counts: Ints, batch: Sequence[TextSegment], tokenizer: Tokenizer) -> Ints:
    """Append EOS to each document that lacks it, followed by `BOS_ID`."""
    ends, has_tokens = np.cumsum(counts), counts > 0
    document_starts = (ends - counts)[has_tokens & [segment.is_first for segment in batch]]
    ends = ends[has_tokens & [segment.is_last for segment in batch]]
    ids[document_starts[ids[document_starts] == tokenizer.start]] = BOS_ID  # a literal BOS in the text
    if tokenizer.eos_id is None:
        return np.insert(ids, ends, BOS_ID)
    ends_without_eos = ends[ids[ends - 1] != tokenizer.eos_id]
    inserted_ids = np.repeat([tokenizer.eos_id, BOS_ID], [len(ends_without_eos), len(ends)])
    return np.insert(ids, np.concatenate([ends_without_eos, ends]), inserted_ids)
