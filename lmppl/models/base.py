"""The interface that every model type implements. It contains no tensors.

A `Scorer` describes a model, and no evaluation changes it. It opens a `ScoringSession`, which scores one shard.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import Settings, get_setting_names
from lmppl.errors import InputError
from lmppl.tokenization.base import Tokenizer
from lmppl.utils.columns import Bools, Columns, Floats, Ints
from lmppl.utils.hashing import generate_unique_id
from lmppl.windowing.chunks import Chunk
from lmppl.windowing.protocols import Protocol

Identity = dict[str, Any]  # signature fields, by name


@dataclass
class TokenScores(Columns):
    """A model's outputs for a batch of a chunk's targets. Each field has one entry per target."""

    token_indices: Ints
    log_probs: Floats  # natural logarithms
    correct: Bools | None = None  # whether the target is the model's argmax
    kl: Floats | None = None  # KL(reference || model), in nats
    agreed: Bools | None = None  # whether the reference has the same argmax
    reference_log_probs: Floats | None = None
    entropy: Floats | None = None  # of the model's distribution, in nats
    top_ids: Ints | None = None  # (target_count, top_k), most probable first
    top_log_probs: Floats | None = None
    boundary: Floats | None = None  # the log-probability that the token begins a word
    counts: Floats | None = None  # how many occurrences of a weighted token are scored; by default all


class Scorer:
    """A model that gives tokens their log-probabilities.

    To score a model of your own, subclass this, set `tokenizer` to a transformers tokenizer, a Hub id or "byte",
    and implement `log_probs`. A model that works in batches overrides `score` instead.
    """

    tokenizer: Tokenizer
    name: str = "custom"
    measure: str = "likelihood"
    max_context_length: int | None = None  # in tokens
    # The model-specific settings that it supports. The others are omitted from its signature.
    supported_settings: frozenset[str] = get_setting_names(SettingFlag.SEQUENCE | SettingFlag.WINDOW) | {
        "tokenizer"
    }
    # True if scoring is so much slower than reading that scores should be journaled and partitioned.
    is_resumable: bool = False
    is_shardable: bool = True  # False if it must be given the documents of a corpus in order, from the first
    is_fork_safe: bool = False  # whether it works in a forked process, which then shares what was loaded
    uses_gpu: bool = False
    loading_notes: Sequence[str] = ()  # how a checkpoint's files were interpreted
    # The model registry sets these two when it creates the scorer.
    settings: Settings | None = None  # those it was created with, which are the defaults of its evaluations
    recreate: Callable[[Identity | None], "Scorer"] | None = None  # recreates it from its name

    def log_probs(self, inputs: Ints, targets: Ints) -> ArrayLike:
        """Return the log-probability of each target.

        The last target follows all `inputs`, the one before it follows all but the last input, and so on.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement log_probs or score.")

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        """Score the chunk's targets, in any order and grouping. A target that is never yielded is left out."""
        for inputs, logit_indices, token_indices in chunk.iter_causal_windows():
            targets = chunk.tokens.id[token_indices[0] : token_indices[-1] + 1]
            log_probs = np.asarray(self.log_probs(inputs[: logit_indices[-1] + 1], targets), float)
            if log_probs.shape != targets.shape:
                raise ValueError(
                    f"log_probs of {self.name} returned the shape {log_probs.shape} for {len(targets)} targets."
                )
            yield TokenScores(token_indices, log_probs[token_indices - token_indices[0]])

    def identity(self) -> Identity | None:
        """Return what determines the scores, apart from the settings and a fixed tokenizer, without loading.

        It is part of both the signature and the cache key. None means that it is unknown before loading, so
        stored results are not reused.
        """
        return None

    def get_window_limit(self, settings: Settings) -> int | None:
        """Return the longest window under `settings`. A requested window may exceed `max_context_length`."""
        return self.max_context_length

    def refresh_snapshot(self) -> "Scorer":
        """Return this scorer, or a new one if it wraps an object that the caller may have changed."""
        return self

    def adapt_protocol(self, protocol: Protocol, settings: Settings) -> Protocol:
        """Adapt `protocol` to this model type, or raise if it is unsupported. This must not load the model."""
        return protocol

    def check_reference(self, reference: "Scorer") -> None:
        """Raise if the KL divergence from `reference` can't be computed."""

    @contextmanager
    def open_session(self, settings: Settings, reference: "Scorer | None") -> Iterator["ScoringSession"]:
        """Open a session for one shard. Load or fit the weights if necessary, and keep them for later sessions."""
        yield ScoringSession(self, self.identity())

    def as_reference(self) -> AbstractContextManager[None]:
        """Return a context in which evaluations that use this model as their reference may cache its outputs."""
        return nullcontext()

    def release(self) -> None:
        """Free whatever can be loaded again."""

    def save(self, path: Path) -> list[str]:
        """Fit the model, and write it to a file that can be named as a model. Return notes for the user."""
        raise InputError(f"{self.name} can't be trained. Name ngram:N or lda:K.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a scorer that was created by name as that name. The receiving process loads or fits it again."""
        return (self.recreate, (self.identity(),)) if self.recreate else super().__reduce_ex__(protocol)


class DelegatingScorer(Scorer):
    """A scorer with the attributes and the scores of `delegate`, and its own `tokenizer`."""

    def __init__(self, delegate: Scorer, tokenizer: Tokenizer) -> None:
        for name in Scorer.__annotations__.keys() - {"tokenizer", "recreate"}:
            setattr(self, name, getattr(delegate, name))
        self.delegate, self.tokenizer = delegate, tokenizer

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        return self.delegate.score(chunk)

    def identity(self) -> Identity | None:
        return self.delegate.identity()

    def get_window_limit(self, settings: Settings) -> int | None:
        return self.delegate.get_window_limit(settings)

    def adapt_protocol(self, protocol: Protocol, settings: Settings) -> Protocol:
        return self.delegate.adapt_protocol(protocol, settings)

    def release(self) -> None:
        self.delegate.release()


class ScoringSession:
    """All mutable state of a model while it scores one shard."""

    precision: str = "float64"  # the precision actually used
    drift: float | None = None  # relative difference of the perplexity from float32, if measured
    corpus_nats: float = 0.0  # a loss that belongs to the corpus as a whole

    def __init__(self, scorer: Scorer, identity: Identity | None, notes: Sequence[str] = ()) -> None:
        """`identity` is the scorer's, plus any fields that are known only after loading."""
        self.scorer, self.measure = scorer, scorer.measure
        self.identity: Identity = {"revision": generate_unique_id()} if identity is None else identity
        self.result_fields: dict[str, Any] = {}  # keys of the result that only this kind of model has
        self._notes = list(notes)

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        """Submit `chunk`. The caller iterates the results in order, possibly after submitting the next chunk."""
        return self.scorer.score(chunk)

    def get_notes(self) -> list[str]:
        """Return warnings for the user about how the model ran."""
        return list(self._notes)


def add_reference_identity(identity: Identity, name: str, reference: Identity) -> Identity:
    """Extend `identity` with that of the reference model for the KL divergence."""
    return identity | {"reference": name} | {f"reference_{key}": value for key, value in reference.items()}
