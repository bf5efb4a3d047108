"""Score bags of words with a topic model, using one of three estimators."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from lmppl.config.settings import SettingError, Settings
from lmppl.errors import InputError
from lmppl.models.base import Identity, Scorer, ScoringSession, TokenScores
from lmppl.models.topic.counts import WordCounts
from lmppl.models.topic.inference import VariationalInference, compute_dirichlet_kl
from lmppl.models.topic.parameters import TopicParameters
from lmppl.models.topic.vocabulary import UNKNOWN, TopicTokenizer, TopicVocabulary
from lmppl.utils.columns import Floats
from lmppl.utils.hashing import hash_values
from lmppl.windowing.chunks import Chunk
from lmppl.windowing.protocols import Protocol, ProtocolPreset
from lmppl.windowing.window_spec import WindowSpec

UNLIMITED_WINDOW = 1 << 40  # a window that holds any document
MAX_SHOWN_TOPICS = 200


@dataclass(frozen=True)
class TopicLoader:
    """Lazy accessors for the components of a topic model."""

    vocabulary: Callable[[], TopicVocabulary]
    topics: Callable[[], TopicParameters]
    supported_settings: frozenset[str] = frozenset()  # in addition to those of every topic model
    # None for an in-memory model, which the caller may refit, so it is read again for each evaluation.
    identity: Callable[[], Identity | None] | None = None
    release: Callable[[], None] | None = None
    save: Callable[[Path], None] | None = None
    has_posterior: bool = True  # whether the topics are Dirichlet parameters, as the bound needs
    mixtures: Callable[[], Floats] | None = None  # [documents, topics], if given instead of inferred


class TopicScorer(Scorer):
    measure, is_fork_safe = "completion", True
    tokenizer: TopicTokenizer

    def __init__(self, name: str, loader: TopicLoader) -> None:
        self.name, self.loader, self.tokenizer = name, loader, TopicTokenizer(loader.vocabulary)
        self.supported_settings = loader.supported_settings | {"estimator", "seed"}
        self.is_shardable = loader.mixtures is None

    def identity(self) -> Identity | None:
        return self.loader.identity() if self.loader.identity else None

    def refresh_snapshot(self) -> Scorer:
        if self.loader.identity:
            return self
        snapshot = TopicScorer(self.name, self.loader)
        snapshot.settings = self.settings
        return snapshot

    def resolve_estimator(self, settings: Settings) -> str:
        if self.loader.mixtures:  # they may have been inferred from the scored words
            if "estimator" in settings.model_fields_set and settings.estimator != "fold-in":
                raise SettingError(
                    "estimator",
                    f"Given mixtures are scored by fold-in. For {settings.estimator}, give a prior.",
                )
            return "fold-in"
        if settings.estimator == "bound" and not self.loader.has_posterior:
            raise SettingError(
                "estimator",
                "The bound needs the topics' Dirichlet posterior, which a matrix lacks. Use completion.",
            )
        return settings.estimator

    def adapt_protocol(self, protocol: Protocol, settings: Settings) -> Protocol:
        has_token_scores = self.resolve_estimator(settings) != "bound"
        if not has_token_scores and settings.per in ("word", "token"):
            raise SettingError(
                "per", f"The bound has no value for a {settings.per}. Use --per document, or completion."
            )
        window_spec = WindowSpec(UNLIMITED_WINDOW, UNLIMITED_WINDOW, min_left_context=0)
        return replace(
            protocol,
            preset=ProtocolPreset(unit="line"),
            window_spec=window_spec,
            bos_id=None,
            window_bos_id=None,
            eos_id=None,
            has_token_scores=has_token_scores,
        )

    @contextmanager
    def open_session(self, settings: Settings, reference: Scorer | None) -> Iterator[ScoringSession]:
        yield (session := TopicSession(self, settings))
        if not (settings.limit or settings.max_tokens):
            session.check_all_mixtures_used()

    def release(self) -> None:
        if self.loader.release:
            self.loader.release()

    def save(self, path: Path) -> list[str]:
        if self.loader.save is None:
            return super().save(path)
        self.loader.save(path)
        return []


class TopicSession(ScoringSession):
    def __init__(self, scorer: TopicScorer, settings: Settings) -> None:
        identity = scorer.identity()
        self._topics = topics = scorer.loader.topics()
        self._mixtures = scorer.loader.mixtures() if scorer.loader.mixtures else None
        self._seed, self._document_count, estimator = settings.seed, 0, scorer.resolve_estimator(settings)
        if self._mixtures is not None and self._mixtures.shape[1] != len(topics.prior):
            raise InputError(
                f"The mixtures have {self._mixtures.shape[1]:,} columns for {len(topics.prior):,} topics. "
                "Give one for each topic."
            )
        identity = identity or {
            "weights": hash_values([topics, self._mixtures, scorer.tokenizer.vocabulary.analyzer])
        }
        super().__init__(scorer, {"estimator": estimator, "topics": len(topics.prior)} | identity)
        self.measure = estimator
        if 1 < len(topics.prior) <= MAX_SHOWN_TOPICS:
            self.result_fields["topic_words"] = [
                [str(scorer.tokenizer.id_to_token(word)) for word in word_ids]
                for word_ids in topics.top_words
            ]
        if estimator == "bound" and topics.word_prior is not None:
            self.corpus_nats = float(compute_dirichlet_kl(topics.weights, topics.word_prior).sum())

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        tokens = chunk.tokens
        token_indices = np.flatnonzero(tokens.target & (tokens.id != UNKNOWN))
        weights = cast(Floats, tokens.weight)[token_indices].astype(np.int64)
        observed = scored = WordCounts(tokens.document[token_indices], tokens.id[token_indices], weights)
        inference = VariationalInference(self._topics, observed.id, len(chunk.documents))
        if self.measure == "completion":
            observed_counts = observed.sample_observed_counts(self._seed)
            has_held_out = weights > observed_counts
            scored = replace(scored, count=weights - observed_counts)[has_held_out]
            observed = replace(observed, count=observed_counts)[observed_counts > 0]
            token_indices = token_indices[has_held_out]
        estimate = inference.compute_bounds if self.measure == "bound" else inference.compute_log_probs
        mixtures = (
            inference.infer_posteriors(observed)
            if self._mixtures is None
            else self._slice_mixtures(self._mixtures, chunk)
        )
        yield TokenScores(token_indices, estimate(mixtures, scored), counts=scored.count.astype(float))

    def check_all_mixtures_used(self) -> None:
        if self._mixtures is not None and 0 < self._document_count < len(self._mixtures):
            raise _create_mixture_count_error(self._mixtures, f"{self._document_count:,}")

    def _slice_mixtures(self, mixtures: Floats, chunk: Chunk) -> Floats:
        self._document_count = chunk.first_document + len(chunk.documents)
        if self._document_count > len(mixtures):
            raise _create_mixture_count_error(mixtures, "more")
        return mixtures[chunk.first_document : self._document_count]


def _create_mixture_count_error(mixtures: Floats, document_count: str) -> InputError:
    return InputError(
        f"There are {len(mixtures):,} mixtures, but {document_count} documents. "
        "Give a row for each document, in order. Blank lines do not count as documents."
    )
