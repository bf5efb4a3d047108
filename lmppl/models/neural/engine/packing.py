"""Pack causal sequences into rows of prefix trees, with array operations. A shared prefix is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from lmppl.models.neural.engine.batches import Batch, BatchPlan, InputSequence, Targets, TokenBudget
from lmppl.models.neural.kernels.packed_layout import PackedLayout
from lmppl.utils.columns import Columns, Ints, compute_offsets, concatenate_ranges, mark_run_starts
from lmppl.windowing.chunks import Chunk

MAX_SORTED_TOKENS = 1 << 22  # at once; with a small stride, the windows hold far more tokens than their chunk
# A long sequence that shares little stays plain, since causal kernels are faster than masked ones.
MIN_PLAIN_LENGTH = 192
MAX_PLAIN_SHARED_FRACTION = 1 / 32
# A batch may exceed the budget until it is this many times the prefix that the next batch would repeat.
PREFIX_MULTIPLE = 4
# The cost of each token by which a batch differs from the mean size, relative to that of a recomputed token.
IMBALANCE_COST = 0.1
MAX_DIVISION_OVERHEAD = 1.1


@dataclass
class Spans(Columns):
    """One row for each sequence: its ranges in the arrays of input ids and of targets."""

    input_starts: Ints
    lengths: Ints
    shared_lengths: Ints  # of the prefix that it has in common with the sequence before it
    target_starts: Ints
    target_counts: Ints


@dataclass(frozen=True)
class PackedPlan(BatchPlan):
    """Sequences in the depth-first order of their prefix trees."""

    input_ids: Ints
    targets: Targets
    spans: Spans

    @classmethod
    def from_sequences(cls, sequences: Sequence[InputSequence]) -> Self:
        """Pack the sequences in the order given."""
        lengths, counts = np.array([(len(item.input_ids), len(item.targets)) for item in sequences]).T
        input_ids = np.concatenate([sequence.input_ids for sequence in sequences])
        targets = Targets.from_sequences(sequences)
        shared_lengths = _find_shared_lengths(input_ids, lengths)
        return cls(
            input_ids,
            targets,
            Spans(compute_offsets(lengths), lengths, shared_lengths, compute_offsets(counts), counts),
        )

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def token_count(self) -> int:
        return int(self._cumulative_counts[-1] + self.spans.shared_lengths[0])

    @cached_property
    def _cumulative_counts(self) -> Ints:
        """The count of unshared tokens before each sequence, followed by the total."""
        return np.append(0, np.cumsum(self.spans.lengths - self.spans.shared_lengths))

    def split_by_budget(self, budget: TokenBudget) -> Iterator[Self]:
        counts, shared_lengths = self._cumulative_counts, np.append(self.spans.shared_lengths, 0)
        start = 0
        while start < len(self):
            max_stop = self._find_stop(start, budget.max_tokens)
            if not budget.is_strict:
                max_stop = max(
                    max_stop, self._find_stop(start, PREFIX_MULTIPLE * int(shared_lengths[max_stop]))
                )
            # Prefer equal batches, so that the last is not tiny, and splits near the root of a tree.
            stops, remaining_count = slice(start + 1, max_stop + 1), counts[-1] - counts[start]
            max_count = max(budget.max_tokens - shared_lengths[start], counts[max_stop] - counts[start], 1)
            even_count = remaining_count / max(1, np.ceil(remaining_count / max_count))
            costs = shared_lengths[stops] + IMBALANCE_COST * np.abs(
                counts[stops] - counts[start] - even_count
            )
            stop = stops.start + int(np.argmin(costs))
            yield replace(self, spans=self.spans[start:stop])
            start = stop

    def _find_stop(self, start: int, max_tokens: int) -> int:
        """Return where a batch from sequence `start` must stop. It recomputes the prefix of that sequence."""
        limit = self._cumulative_counts[start] - self.spans.shared_lengths[start] + max_tokens
        return max(start + 1, int(np.searchsorted(self._cumulative_counts, limit, side="right")) - 1)

    def divide_evenly(self, count: int) -> list[Self] | None:
        counts = self._cumulative_counts
        midpoints = (counts[:-1] + counts[1:]) / 2
        bounds = np.searchsorted(midpoints, np.linspace(0, counts[-1], count + 1))
        bounds[-1] = len(self)
        if not np.diff(bounds).all():
            return None
        plans = [replace(self, spans=self.spans[start:stop]) for start, stop in pairwise(bounds)]
        # Each part computes the shared prefix again.
        is_even = count * max(plan.token_count for plan in plans) <= MAX_DIVISION_OVERHEAD * self.token_count
        return plans if is_even else None

    def build_batch(self) -> Batch:
        spans = self.spans
        shared_lengths = np.append(0, spans.shared_lengths[1:])
        new_counts = spans.lengths - shared_lengths
        layout = PackedLayout.from_lengths(spans.lengths, shared_lengths)
        input_ids = self.input_ids[np.repeat(spans.input_starts, new_counts) + layout.positions]
        targets = self.targets[concatenate_ranges(spans.target_starts, spans.target_counts)]
        # A target's logits come from a token of its own sequence, or from an ancestor that an earlier one added.
        last_indices = np.repeat(np.cumsum(new_counts) - 1, spans.target_counts)
        distances = np.repeat(spans.lengths - 1, spans.target_counts) - targets.logit_indices
        logit_indices = last_indices - distances
        shared = np.flatnonzero(distances >= np.repeat(new_counts, spans.target_counts))
        if len(shared):
            logit_indices[shared] = layout.find_ancestors(last_indices[shared], targets.logit_indices[shared])
        return Batch(
            self, input_ids[None].astype(np.int64), replace(targets, logit_indices=logit_indices), layout
        )


def pack_chunk(chunk: Chunk) -> Iterator[PackedPlan]:
    """Yield plans that together hold each causal window of the chunk."""
    windows, token_indices = chunk.windows, chunk.target_indices
    target_starts = np.searchsorted(token_indices, windows.target_begin)
    target_counts = np.searchsorted(token_indices, windows.end) - target_starts
    logit_indices = token_indices - np.repeat(windows.begin + 1, target_counts)
    targets = Targets(logit_indices, chunk.tokens.id[token_indices], token_indices)
    lengths = windows.end - windows.begin - 1
    bounds = np.append(
        np.flatnonzero(mark_run_starts(compute_offsets(lengths) // MAX_SORTED_TOKENS)), len(lengths)
    )
    for start, stop in pairwise(bounds):
        inputs = _read_inputs(chunk, slice(start, stop))
        order = start + np.array(sorted(range(len(inputs)), key=inputs.__getitem__))
        input_ids = np.frombuffer(b"".join(map(inputs.__getitem__, (order - start).tolist())), np.int32)
        shared_lengths = _find_shared_lengths(input_ids, lengths[order])
        spans = Spans(
            compute_offsets(lengths[order]),
            lengths[order],
            shared_lengths,
            target_starts[order],
            target_counts[order],
        )
        yield PackedPlan(input_ids, targets, _separate_plain_sequences(spans))


def _read_inputs(chunk: Chunk, selection: slice) -> list[bytes]:
    """Return the input ids of the selected windows as int32 bytes, which Python sorts without a loop over tokens."""
    data = chunk.tokens.id.astype(np.int32).tobytes()
    windows = chunk.windows[selection]
    bos_id = chunk.protocol.window_bos_id
    inputs = list(
        map(data.__getitem__, map(slice, (4 * windows.begin).tolist(), (4 * windows.end - 4).tolist()))
    )
    if bos_id is not None:
        for index in np.flatnonzero(chunk.position[windows.begin]).tolist():
            inputs[index] = np.int32(bos_id).tobytes() + inputs[index][4:]
    return inputs


def _find_shared_lengths(input_ids: Ints, lengths: Ints) -> Ints:
    """Return the length of each sequence's common prefix with the one before it. They are concatenated."""
    starts, previous_lengths = compute_offsets(lengths), np.append(0, lengths[:-1])
    previous_ids = input_ids[np.arange(len(input_ids)) - np.repeat(previous_lengths, lengths)]
    mismatches = np.append(np.flatnonzero(input_ids != previous_ids), len(input_ids))
    first_mismatches = mismatches[np.searchsorted(mismatches, starts)] - starts
    return np.minimum(first_mismatches, np.minimum(lengths, previous_lengths))


def _separate_plain_sequences(spans: Spans) -> Spans:
    """Move long sequences that share little to the front, longest first, so that equal ones form a rectangle."""
    most_shared = np.maximum(spans.shared_lengths, np.append(spans.shared_lengths[1:], 0))
    is_plain = (spans.lengths >= MIN_PLAIN_LENGTH) & (
        most_shared <= MAX_PLAIN_SHARED_FRACTION * spans.lengths
    )
    plain_indices, tree_indices = np.flatnonzero(is_plain), np.flatnonzero(~is_plain)
    plain = spans[plain_indices[np.argsort(-spans.lengths[plain_indices], kind="stable")]]
    plain.shared_lengths[:] = 0
    trees = spans[tree_indices]
    if len(trees):  # the shared length of two sequences is the minimum over the adjacent pairs between them
        range_starts = np.append(0, tree_indices[:-1] + 1)
        trees.shared_lengths = np.minimum.reduceat(spans.shared_lengths[: tree_indices[-1] + 1], range_starts)
    return Spans.concatenate([plain, trees])
