"""A linear interpolation of models, computed from their stored log-probabilities of the same tokens."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import Settings, get_setting_names
from lmppl.errors import ModelError
from lmppl.models.base import Identity, Scorer, ScoringSession, TokenScores
from lmppl.utils.columns import Floats
from lmppl.utils.hashing import hash_values
from lmppl.windowing.chunks import Chunk

MAX_EM_ITERATIONS = 10_000
TOLERANCE = 1e-9  # maximum gap to the optimal log-likelihood, in nats per token


@dataclass
class MixtureMember:
    name: str
    path: Path  # of its log-probabilities: a float64 for each token, and NaN for one that it leaves out
    held_out_path: Path  # the same for the text that the weights are fitted on
    resolved: Identity | None = None  # its signature fields, once it has been scored

    def set_path(self, path: Path) -> None:
        self.path = path

    def mark_scored(self, resolved: Identity) -> None:
        self.resolved = resolved


class MixtureScorer(Scorer):
    name, is_shardable = "mixture", False

    def __init__(
        self,
        primary: Scorer,
        members: Sequence[MixtureMember],
        weights: Sequence[float] | None,
        identity: Identity | None,
    ) -> None:
        """Use the tokenizer and settings of `primary`. If `weights` is None, fit them on the held-out scores."""
        self.tokenizer, self.measure = primary.tokenizer, primary.measure
        self.supported_settings = primary.supported_settings & get_setting_names(
            SettingFlag.SEQUENCE | SettingFlag.WINDOW
        )
        self.members, self.weights, self._identity = members, weights, identity

    def identity(self) -> Identity | None:
        return self._identity

    @contextmanager
    def open_session(self, settings: Settings, reference: Scorer | None) -> Iterator[ScoringSession]:
        if failed := [member.name for member in self.members if member.resolved is None]:
            raise ModelError(f"its member {failed[0]} has no result")
        weights = self.weights or fit_weights(
            _stack_rows([np.fromfile(member.held_out_path) for member in self.members])
        )
        with ExitStack() as stack:
            files = [stack.enter_context(member.path.open("rb")) for member in self.members]
            yield MixtureSession(self, np.array(weights), files)
            if any(file.read(1) for file in files):
                raise _create_length_mismatch_error()


class MixtureSession(ScoringSession):
    def __init__(self, scorer: MixtureScorer, weights: Floats, files: Sequence[BinaryIO]) -> None:
        members = scorer.members
        formatted_weights = ",".join(f"{weight:.4g}" for weight in weights)
        super().__init__(
            scorer,
            {"members": hash_values(member.resolved for member in members), "weights": formatted_weights},
        )
        self.result_fields["mix_weights"] = [
            {"model": member.name, "weight": float(weight)}
            for member, weight in zip(members, weights, strict=True)
        ]
        self._weights, self._files = weights, files

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        token_indices = np.flatnonzero(chunk.tokens.target | chunk.left_out)
        log_probs = _stack_rows([np.frombuffer(file.read(8 * len(token_indices))) for file in self._files])
        if log_probs.shape[1] != len(token_indices):
            raise _create_length_mismatch_error()
        # A model that leaves a token out gives it probability zero.
        with np.errstate(divide="ignore", invalid="ignore"):
            weighted = np.log(self._weights)[:, None] + np.where(np.isnan(log_probs), -np.inf, log_probs)
            mixed = np.logaddexp.reduce(weighted)
        is_scored = ~np.isnan(log_probs).all(0) & chunk.tokens.target[token_indices]
        return [TokenScores(token_indices, mixed)[is_scored]]


def fit_weights(log_probs: Floats) -> list[float]:
    """Fit maximum-likelihood weights by expectation-maximization. `log_probs` is (model_count, token_count)."""
    log_probs = np.where(np.isnan(log_probs), -np.inf, log_probs)
    log_probs = log_probs[:, np.isfinite(log_probs).any(0)]
    probs, weights = np.exp(log_probs - log_probs.max(0)), np.full(len(log_probs), 1 / len(log_probs))
    for _ in range(MAX_EM_ITERATIONS if probs.size else 0):
        update_ratios = probs @ (1 / (weights @ probs)) / probs.shape[1]
        weights *= update_ratios
        if update_ratios.max() - 1 < TOLERANCE:  # this bounds how far the likelihood is from its maximum
            break
    return (weights / weights.sum()).tolist()


def _stack_rows(rows: list[Floats]) -> Floats:
    if len(set(map(len, rows))) > 1:
        raise _create_length_mismatch_error()
    return np.array(rows)


def _create_length_mismatch_error() -> ModelError:
    return ModelError("The models scored different numbers of tokens. Give them the same --bos and --eos.")
