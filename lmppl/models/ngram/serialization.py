"""N-gram models in files: ARPA, and the archives that `lmppl train` writes."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmppl.config.settings import Settings
from lmppl.errors import InputError
from lmppl.models.archive import (
    create_corrupt_archive_error,
    is_archive,
    read_arrays,
    read_header,
    write_archive,
)
from lmppl.models.base import Identity
from lmppl.models.ngram.scorer import LoadedModel, NgramScorer
from lmppl.models.ngram.trie import TrieLevel
from lmppl.models.training_cache import TrainingCache
from lmppl.tokenization.base import Tokenizer, is_sentencepiece
from lmppl.tokenization.basic import (
    EOS_ID,
    UNK_ID,
    VOCAB_TOKENIZERS,
    ByteTokenizer,
    VocabTokenizer,
    WordTokenizer,
)
from lmppl.utils.file_io import expand_path, get_extension, open_bytes, read_bytes, suggest_file
from lmppl.utils.hashing import hash_files
from lmppl.utils.text_decoding import read_blocks
from lmppl.windowing.protocols import Protocol

# The magic bytes of other toolkits' binary formats, and the command that converts each to ARPA.
UNSUPPORTED_FORMAT_HINTS = {
    b"SRILM_BINARY": "an SRILM binary. Convert it with `ngram -lm FILE -write-lm FILE.arpa`",
    b"Trie Language Model": "a Sphinx binary. Convert it with `sphinx_lm_convert -i FILE -o FILE.arpa`",
    b"blmt": "an IRSTLM binary. Convert it with `compile-lm --text=yes FILE FILE.arpa`",
}
LEVEL_COLUMNS = ("keys", "log_probs", "backoffs")
ARPA_MARK = b"# Written by lmppl\n"  # toolkits ignore lines before the header


def is_saved_model(path: Path) -> bool:
    """Return True if `lmppl train` wrote `path`."""
    try:
        if is_archive(path):
            return bool(read_header(path))
        with open_bytes(path) as stream:
            return read_bytes(stream, len(ARPA_MARK), path) == ARPA_MARK
    except InputError:
        return False


def is_arpa_name(path: Path) -> bool:
    return get_extension(path) in (".arpa", ".lm")


class SavedNgramScorer(NgramScorer):
    """A model in a file, which determines its own tokenization."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, expand_path(name)

    @cached_property
    def _hash(self) -> str:
        """The file's hash. It is cached, because the scorer keeps the loaded model even if the file changes."""
        return hash_files([self.path])

    def identity(self) -> Identity:
        return {"weights": self._hash}


class ToolkitNgramScorer(SavedNgramScorer):
    """A model of words from another toolkit. With a SentencePiece `--tokenizer`, its words are those pieces."""

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name)
        self.tokenizer: WordTokenizer = WordTokenizer(self.read_entries)
        self._pieces_identity: Identity = {}
        self._entries: list[str] = []  # set by `load`
        if is_sentencepiece(settings.tokenizer):
            from lmppl.tokenization.sentencepiece import SentencePieceTokenizer, SentencePieceWordTokenizer

            pieces = SentencePieceTokenizer.load(os.fspath(settings.tokenizer))
            self.tokenizer, self._pieces_identity = (
                SentencePieceWordTokenizer(self.read_entries, pieces),
                {"pieces": pieces.fingerprint},
            )
            self.supported_settings |= {"tokenizer"}

    def read_entries(self) -> list[str]:
        """Return the vocabulary, excluding UNK, BOS and EOS."""
        _ = self.loaded
        return self._entries

    def identity(self) -> Identity:
        return super().identity() | self._pieces_identity

    def adapt_protocol(self, protocol: Protocol, settings: Settings) -> Protocol:
        return replace(protocol, eos_id=EOS_ID) if self._pieces_identity else protocol


class ArpaScorer(ToolkitNgramScorer):
    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self.encoding = settings.encoding
        self._validate_file()

    def _validate_file(self) -> None:
        if not self.path.is_file():
            raise InputError(f"No model file {self.name}.{suggest_file(self.path) or ' Check the path.'}")
        try:
            with open_bytes(self.path) as stream:
                next(read_blocks(stream, self.path, self.encoding), None)
        except InputError:
            with self.path.open("rb") as file:
                head = file.read(64)
            if binary := next(
                (hint for magic, hint in UNSUPPORTED_FORMAT_HINTS.items() if head.startswith(magic)), None
            ):
                raise InputError(f"{self.name} is {binary}.") from None
            if is_arpa_name(self.path):
                raise
            raise InputError(
                f"{self.name} is neither ARPA text in {self.encoding} nor a model from `lmppl train`. "
                "For a neural checkpoint, pass its directory."
            ) from None

    def load(self) -> LoadedModel:
        from lmppl.models.ngram.arpa_reader import read_arpa

        self._entries, model = read_arpa(self.path, self.encoding)
        has_closed_vocabulary = bool(np.isnan(model.unigram_log_probs[UNK_ID]))
        return LoadedModel(model, {"unknown_words": "left-out"} if has_closed_vocabulary else {})


class ArchivedNgramScorer(SavedNgramScorer):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        header = read_header(self.path)
        try:
            self.order, self._notes = int(header["order"]), list(map(str, header["notes"]))
            self.tokenizer = _deserialize_tokenizer(header["tokenizer"])
        except InputError:
            raise
        except Exception as error:  # the tokenizers library raises plain Exception
            raise create_corrupt_archive_error(self.path, error) from None

    def load(self) -> LoadedModel:
        from lmppl.models.ngram.trie_index import IndexedTrie

        arrays = read_arrays(self.path)
        try:
            levels = [
                TrieLevel(**{c: arrays[f"{c}{n}"] for c in LEVEL_COLUMNS}) for n in range(1, self.order + 1)
            ]
            if len(levels[0].keys) != self.tokenizer.vocab_size + 1:
                raise ValueError("its unigram count does not match its vocabulary size")
            if not all(level.is_valid(highest=level is levels[-1]) for level in levels):
                raise ValueError("its n-grams are out of order, or lack a probability of at most 1")
        except (LookupError, TypeError, ValueError) as error:
            raise create_corrupt_archive_error(self.path, error) from None
        return LoadedModel(IndexedTrie(levels), notes=self._notes)


def create_arpa_scorer(name: str, settings: Settings, cache: TrainingCache) -> ArpaScorer:
    return ArpaScorer(name, settings)


def create_archived_ngram_scorer(name: str, settings: Settings, cache: TrainingCache) -> ArchivedNgramScorer:
    return ArchivedNgramScorer(name)


def save_archive(path: Path, tokenizer: Tokenizer, levels: list[TrieLevel], notes: list[str]) -> None:
    arrays = {f"{c}{n}": getattr(level, c) for n, level in enumerate(levels, 1) for c in LEVEL_COLUMNS}
    write_archive(
        path,
        "ngram",
        {"order": len(levels), "notes": notes, "tokenizer": _serialize_tokenizer(tokenizer)},
        arrays,
    )


def _serialize_tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, VocabTokenizer):
        return {"kind": tokenizer.name, "entries": tokenizer.entries}
    if isinstance(tokenizer, ByteTokenizer):
        return {"kind": tokenizer.name}
    if is_sentencepiece(tokenizer.name):
        return {"kind": "sentencepiece", **tokenizer.to_state()}  # type: ignore[attr-defined]
    from lmppl.tokenization.huggingface import HuggingFaceTokenizer

    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError(f"The tokenizer {tokenizer.name} can't be saved. Use one that has a tokenizer.json.")
    return {"kind": "subwords", **tokenizer.to_state()}


def _deserialize_tokenizer(state: dict[str, Any]) -> Tokenizer:
    if state["kind"] in VOCAB_TOKENIZERS:
        entries = list(map(str, state["entries"]))
        return VOCAB_TOKENIZERS[state["kind"]](lambda: entries)
    if state["kind"] == ByteTokenizer.name:
        return ByteTokenizer()
    if state["kind"] == "sentencepiece":
        from lmppl.tokenization.sentencepiece import SentencePieceTokenizer

        return SentencePieceTokenizer.from_state(state)
    from lmppl.tokenization.huggingface import HuggingFaceTokenizer

    return HuggingFaceTokenizer.from_state(state)
