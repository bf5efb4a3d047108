"""The scorer base class of `uniform` and the n-gram models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import Settings, get_setting_names
from lmppl.data.writing_systems import is_unsegmented_text
from lmppl.models.base import Scorer, ScoringSession, TokenScores
from lmppl.tokenization.basic import WordTokenizer
from lmppl.utils.columns import Floats
from lmppl.utils.host import raise_malloc_trim_threshold, run_in_background
from lmppl.windowing.chunks import Chunk


class BaselineScorer(Scorer, ABC):
    """A model without a context window. It scores the same targets as a neural model."""

    supported_settings = get_setting_names(SettingFlag.SEQUENCE)
    is_fork_safe = True

    @abstractmethod
    def compute_target_log_probs(self, chunk: Chunk) -> Floats:
        """Return the log-probability of each target of `chunk`, or NaN to exclude it."""

    @contextmanager
    def open_session(self, settings: Settings, reference: Scorer | None) -> Iterator[ScoringSession]:
        self.tokenizer.load_vocabulary()
        yield BaselineSession(self, self.identity())

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        """Score in the background while the next chunk is read. The first chunk is too small to amortize a thread."""
        defer = run_in_background if chunk.index else partial
        return _iter_scores(chunk, defer(self.compute_target_log_probs, chunk))


def _iter_scores(chunk: Chunk, get_log_probs: Callable[[], Floats]) -> Iterator[TokenScores]:
    scores = TokenScores(chunk.target_indices, get_log_probs())
    is_missing = np.isnan(scores.log_probs)
    yield scores[~is_missing] if is_missing.any() else scores


class BaselineSession(ScoringSession):
    _is_unsegmented = False

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        if chunk.index == 0:
            raise_malloc_trim_threshold()
            is_word_level = isinstance(self.scorer.tokenizer, WordTokenizer)
            self._is_unsegmented = is_word_level and is_unsegmented_text(chunk.text)
        return super().score(chunk)

    def get_notes(self) -> list[str]:
        note = (
            "The text is written without spaces, so the word tokenizer treats each phrase as one word. "
            "Segment it into words first, or use a model with --tokenizer char, byte or a Hub id."
        )
        return super().get_notes() + [note] * self._is_unsegmented
