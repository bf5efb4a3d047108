"""KenLM binary models. The file is memory-mapped, so local workers share it."""

import math
from itertools import chain, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from lmppl.config.settings import Settings
from lmppl.errors import InputError, ModelError, summarize_error
from lmppl.models.ngram.kenlm_format import map_probing_file, read_kenlm_header, read_trie_words
from lmppl.models.ngram.probing import ProbingModel
from lmppl.models.ngram.scorer import LoadedModel
from lmppl.models.ngram.serialization import ToolkitNgramScorer
from lmppl.models.training_cache import TrainingCache
from lmppl.tokenization.word_index import WordIndex, WordSpans
from lmppl.utils.columns import Bools, Floats, Ints
from lmppl.utils.file_io import expand_path


class KenlmBinaryScorer(ToolkitNgramScorer):
    def __getstate__(self) -> dict[str, Any]:
        """Omit the model from a pickle, so that a worker maps the file instead of receiving a copy."""
        return {name: value for name, value in vars(self).items() if name != "loaded"}


class KenlmProbingScorer(KenlmBinaryScorer):
    def load(self) -> LoadedModel:
        words, unigrams, tables = map_probing_file(self.path, read_kenlm_header(self.path))
        self._entries = _decode_entries(words)
        tokens = WordSpans.from_words([b"<unk>", b"</s>", *map(str.encode, self._entries), b"<s>"])
        word_ids = WordIndex(words, range(len(words))).find_ids(tokens, default=0)
        # KenLM keeps a flag in the sign bit of a log-probability.
        log_probs, backoffs = -np.abs(unigrams["log_prob"]), unigrams["backoff"].copy()
        return LoadedModel(ProbingModel(word_ids, log_probs, backoffs, tables))


class KenlmTrieScorer(KenlmBinaryScorer):
    def load(self) -> LoadedModel:
        self._entries = _decode_entries(read_trie_words(self.path, read_kenlm_header(self.path)))
        return LoadedModel(_KenlmModuleModel(self.path, self._entries))


class _KenlmModuleModel:
    """A `BackoffModel` that calls the kenlm module."""

    def __init__(self, path: Path, entries: list[str]) -> None:
        kenlm = _import_kenlm(path)
        config = kenlm.Config()
        config.show_progress = False
        try:
            self._model = kenlm.Model(str(path), config)
        except OSError as error:
            reason = summarize_error(error).rpartition("'. ")[2]
            raise ModelError(
                f"KenLM can't load {path} ({reason}). Build it again from its ARPA file."
            ) from None
        self.order: int = self._model.order
        self._id_to_word = np.array(["<unk>", "</s>", *entries, "<s>"], object)

    def compute_log_probs(self, ids: Ints, has_no_history: Bools, acts_as_bos: Bools) -> Floats:
        words, follows_bos = (
            self._id_to_word[ids].tolist(),
            np.append(False, acts_as_bos[:-1]) & ~has_no_history,
        )
        starts = np.flatnonzero(has_no_history | follows_bos | (np.arange(len(words)) == 0))
        sentences = (" ".join(words[start:end]) for start, end in pairwise([*starts.tolist(), len(words)]))
        scores = map(self._model.full_scores, sentences, follows_bos[starts].tolist(), [False] * len(starts))
        return np.fromiter(map(itemgetter(0), chain.from_iterable(scores)), float, len(words)) * math.log(10)


def _import_kenlm(path: Path) -> Any:
    try:
        import kenlm
    except ImportError:
        raise InputError(
            f"{path} is a KenLM trie binary, which needs the kenlm module. To install that, run "
            "`python scripts/rebuild.py kenlm` in a clone of lmppl. Or use the model's ARPA file, "
            "or the binary that `build_binary probing FILE.arpa FILE.bin` writes."
        ) from None
    return kenlm


def _decode_entries(words: list[bytes]) -> list[str]:
    """Return the vocabulary without UNK, which is the first word, EOS and BOS."""
    return [word.decode(errors="replace") for word in words[1:] if word not in (b"<s>", b"</s>")]


def create_kenlm_scorer(name: str, settings: Settings, cache: TrainingCache) -> KenlmBinaryScorer:
    path = expand_path(name)
    if not read_kenlm_header(path).is_trie:
        return KenlmProbingScorer(name, settings)
    _import_kenlm(path)  # fail before any other model of the job is scored
    return KenlmTrieScorer(name, settings)
