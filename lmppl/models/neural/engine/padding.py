"""Batches as rectangles that are padded on the right, for the models that can't pack rows."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lmppl.models.neural.engine.batches import Batch, BatchPlan, InputSequence, Targets, TokenBudget
from lmppl.utils.columns import Ints

# Once a batch is half full, a sequence may be shorter than its longest by at most this fraction.
MAX_PADDING_FRACTION = 0.1


@dataclass(frozen=True)
class PaddedPlan(BatchPlan):
    sequences: list[InputSequence]  # longest first

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def token_count(self) -> int:
        return len(self.sequences) * len(self.sequences[0])

    def split_by_budget(self, budget: TokenBudget) -> Iterator["PaddedPlan"]:
        return plan_padded_batches(self.sequences, budget)

    def divide_evenly(self, count: int) -> list["PaddedPlan"] | None:
        if len(self) < 2 * count:
            return None
        return list(map(PaddedPlan, partition_sequences(self.sequences, count)))

    def build_batch(self) -> Batch:
        input_ids = pad_sequences([sequence.input_ids for sequence in self.sequences])
        targets = Targets.from_sequences(self.sequences)
        row_starts = np.arange(len(self)) * input_ids.shape[1]
        targets.logit_indices = targets.logit_indices + row_starts.repeat(
            [len(item.targets) for item in self.sequences]
        )
        source_ids = [sequence.source_ids for sequence in self.sequences if sequence.source_ids is not None]
        return Batch(self, input_ids, targets, source_ids=source_ids)


def pad_sequences(sequences: Sequence[Ints]) -> Ints:
    matrix = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    for matrix_row, sequence in zip(matrix, sequences, strict=True):
        matrix_row[: len(sequence)] = sequence
    return matrix


def plan_padded_batches(sequences: Iterable[InputSequence], budget: TokenBudget) -> Iterator[PaddedPlan]:
    """Group consecutive `sequences`, sorted longest first. A sequence that exceeds `budget` is batched alone."""
    batch: list[InputSequence] = []
    for sequence in sequences:
        if batch:
            token_count = len(batch) * len(batch[0])
            is_full = token_count + len(batch[0]) > budget.max_tokens
            is_short = len(sequence) < (1 - MAX_PADDING_FRACTION) * len(batch[0])
            if (
                is_full
                or (is_short and 2 * token_count >= budget.max_tokens)
                or sequence.group != batch[0].group
            ):
                yield PaddedPlan(batch)
                batch = []
        batch.append(sequence)
    if batch:
        yield PaddedPlan(batch)


def merge_prefixes(sequences: Iterable[InputSequence]) -> Iterator[InputSequence]:
    """Merge each causal sequence that is a prefix or a duplicate of another into that one, with its targets."""
    keyed = sorted(
        ((item.group, item.input_ids.tobytes(), item) for item in sequences), key=lambda entry: entry[:2]
    )
    chain: list[InputSequence] = []
    for (group, data, sequence), (next_group, next_data, _) in pairwise([*keyed, (-1, b"", keyed[-1][2])]):
        chain.append(sequence)
        if group != next_group or not next_data.startswith(data):
            targets = Targets.from_sequences(chain)
            yield InputSequence(
                sequence.input_ids, targets.logit_indices, targets.ids, targets.token_indices, group
            )
            chain = []


def partition_sequences(sequences: list[InputSequence], batch_count: int) -> list[list[InputSequence]]:
    """Split `sequences`, sorted longest first, into `batch_count` batches, minimizing the largest padded size."""

    def compute_bounds(max_tokens: int) -> list[int]:
        bounds = [0]
        for remaining_count in reversed(range(batch_count)):  # each remaining batch needs a sequence
            bounds.append(
                min(bounds[-1] + max_tokens // len(sequences[bounds[-1]]), len(sequences) - remaining_count)
            )
        return bounds

    sizes = range(len(sequences[0]), len(sequences) * len(sequences[0]) + 1)
    min_size = sizes[
        bisect_left(sizes, len(sequences), key=lambda max_tokens: compute_bounds(max_tokens)[-1])
    ]
    return [sequences[start:end] for start, end in pairwise(compute_bounds(min_size))]
