"""Scorers for back-off n-gram models."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from lmppl.config.settings import Settings
from lmppl.models.base import Identity, Scorer, ScoringSession
from lmppl.models.baseline import BaselineScorer, BaselineSession
from lmppl.tokenization.basic import EOS_ID, WordTokenizer
from lmppl.utils.columns import Bools, Floats, Ints
from lmppl.utils.hashing import generate_unique_id
from lmppl.windowing.chunks import Chunk


class BackoffModel(Protocol):
    @property
    def order(self) -> int: ...

    def compute_log_probs(self, ids: Ints, has_no_history: Bools, acts_as_bos: Bools) -> Floats:
        """Return each token's natural log-probability given its history, or NaN if the model has none.

        A token in `acts_as_bos` is treated as BOS in the history of the following tokens. All shapes are [tokens].
        """


@dataclass
class LoadedModel:
    model: BackoffModel
    details: Identity = field(default_factory=dict)  # signature fields that are known only after loading
    notes: list[str] = field(default_factory=list)


class NgramScorer(BaselineScorer):
    @abstractmethod
    def load(self) -> LoadedModel:
        """Fit or read the model."""

    @cached_property
    def loaded(self) -> LoadedModel:
        return self.load()

    @contextmanager
    def open_session(self, settings: Settings, reference: Scorer | None) -> Iterator[ScoringSession]:
        identity = self.identity() or {"train": generate_unique_id()}
        self.tokenizer.load_vocabulary()
        details = {"order": self.loaded.model.order} | identity | self.loaded.details
        yield BaselineSession(self, details, self.loaded.notes)

    def release(self) -> None:
        vars(self).pop("loaded", None)

    def compute_target_log_probs(self, chunk: Chunk) -> Floats:
        log_probs = self.loaded.model.compute_log_probs(
            chunk.tokens.id, *self._find_history_boundaries(chunk)
        )
        return log_probs.take(chunk.target_indices)

    def _find_history_boundaries(self, chunk: Chunk) -> tuple[Bools, Bools]:
        """Return two masks: tokens without history, and tokens that act as BOS in the history of later ones."""
        ids, has_no_history, tokenizer = chunk.tokens.id, chunk.position == 0, self.tokenizer
        bos_ids = {tokenizer.start, tokenizer.select_bos_id(chunk.protocol.preset.bos_rule)} - {None}
        acts_as_bos = np.zeros(len(ids), bool) if not isinstance(tokenizer, WordTokenizer) else ids == EOS_ID
        acts_as_bos[has_no_history] |= np.isin(ids[has_no_history], np.array(list(bos_ids)))
        return has_no_history, acts_as_bos
