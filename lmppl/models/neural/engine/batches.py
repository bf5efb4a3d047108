"""Input sequences, and the batches that hold them, as NumPy arrays."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lmppl.models.neural.engine.precision import PrecisionPolicy
from lmppl.models.neural.kernels.packed_layout import PackedLayout
from lmppl.utils.columns import Columns, Ints


@dataclass(slots=True)
class InputSequence:
    """One model input, and the targets to score at some of its positions."""

    input_ids: Ints  # [seq_len]
    # [target_count] positions whose logits are scored; not necessarily contiguous or unique.
    logit_indices: Ints
    targets: Ints  # [target_count]
    token_indices: Ints  # [target_count] index of each target among the chunk's tokens
    group: int = 0  # sequences of different groups never share a batch
    source_ids: Ints | None = None  # the encoder's input

    def __len__(self) -> int:
        return len(self.input_ids) + (0 if self.source_ids is None else len(self.source_ids))


@dataclass
class TokenBudget:
    """The maximum number of input tokens in a batch."""

    max_tokens: int
    # Set after an out-of-memory error. Until then, a batch with a long shared prefix may exceed `max_tokens`.
    is_strict: bool = False

    def shrink_to(self, max_tokens: int) -> None:
        self.max_tokens, self.is_strict = min(self.max_tokens, max_tokens), True


class BatchPlan(ABC):
    """Sequences that may run as one batch. `len` counts them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def token_count(self) -> int:
        """The input tokens of its batch, with any padding."""

    @abstractmethod
    def split_by_budget(self, budget: TokenBudget) -> Iterator["BatchPlan"]:
        """Yield plans that fit `budget`, which may shrink meanwhile. A sequence that exceeds it is batched alone."""

    @abstractmethod
    def divide_evenly(self, count: int) -> Sequence["BatchPlan"] | None:
        """Return `count` plans of similar size, or None if there are none."""

    @abstractmethod
    def build_batch(self) -> "Batch": ...


@dataclass
class Targets(Columns):
    """One row for each token to score."""

    logit_indices: Ints  # the input position that predicts it
    ids: Ints
    token_indices: Ints  # its index among the chunk's tokens

    @classmethod
    def from_sequences(cls, sequences: Sequence[InputSequence]) -> "Targets":
        columns = ((item.logit_indices, item.targets, item.token_indices) for item in sequences)
        return cls(*map(np.concatenate, zip(*columns, strict=True)))


class Batch:
    """Model inputs, with each unique (position, target) pair listed once, in order of position.

    `input_ids` is [batch_size, seq_len], padded on the right, or [1, token_count] if there is a `layout`.
    `logit_indices` indexes it flattened. `inverse_indices` maps each of `token_indices` to its unique pair.
    """

    def __init__(
        self,
        plan: BatchPlan,
        input_ids: Ints,
        targets: Targets,
        layout: PackedLayout | None = None,
        source_ids: Sequence[Ints] = (),
    ) -> None:
        self.plan, self.input_ids, self.layout, self.source_ids = plan, input_ids, layout, source_ids
        pairs = targets.logit_indices.astype(np.int64) << 32 | targets.ids
        self.inverse_indices: Ints = np.arange(len(pairs))
        if (pairs[1:] <= pairs[:-1]).any():
            pairs, self.inverse_indices = np.unique(pairs, return_inverse=True)
        self.logit_indices, self.targets = pairs >> 32, pairs & 0xFFFFFFFF
        self.token_indices = targets.token_indices
        # The policies under which the model and any reference model ran.
        self.policies: list[PrecisionPolicy] = []

    @property
    def unique_token_indices(self) -> Ints:
        """Return one token index for each unique (position, target) pair."""
        token_indices = np.empty(len(self.targets), np.int64)
        token_indices[self.inverse_indices] = self.token_indices
        return token_indices
