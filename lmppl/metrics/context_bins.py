"""Accumulate the loss by context length, in bins that double, with a bootstrap sample for each bin."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lmppl.metrics.confidence_intervals import BootstrapSample
from lmppl.metrics.scored_chunk import ScoredChunk
from lmppl.metrics.statistics import NATS_PER_UNIT, SufficientStats
from lmppl.metrics.tables import Row
from lmppl.utils.columns import Ints, mark_run_starts


@dataclass
class ContextStats:
    """One entry for each run of a chunk's tokens that share a block and a context bin."""

    stats: SufficientStats
    bin_indices: Ints  # bin b holds the tokens that had from 2^b to 2^(b+1) - 1 tokens before them
    block_indices: Ints  # into the chunk's `BlockStats`

    @classmethod
    def from_scored_chunk(cls, scored: ScoredChunk) -> Self | None:
        if scored.context_lengths is None:
            return None
        bin_indices = np.log2(np.maximum(scored.context_lengths, 1)).astype(np.int8)
        is_start = mark_run_starts(bin_indices)
        is_start[scored.block_starts] = True
        starts = np.flatnonzero(is_start)
        return cls(
            scored.token_stats.select_fields(["nats", "tokens", "num_bytes"]).sum_segments(starts),
            bin_indices[starts],
            np.searchsorted(scored.block_starts, starts, side="right") - 1,
        )


class ContextAccumulator:
    def __init__(self) -> None:
        self._samples: dict[int, BootstrapSample] = {}  # by bin index

    def add(self, runs: ContextStats, document_indices: Ints, byte_offsets: Ints) -> None:
        """Add a chunk. `document_indices` and `byte_offsets` locate each of its blocks in the corpus."""
        for bin_index in np.flatnonzero(np.bincount(runs.bin_indices, runs.stats.tokens)).tolist():
            is_in_bin = runs.bin_indices == bin_index
            stats, block_indices = runs.stats[is_in_bin], runs.block_indices[is_in_bin]
            sample = self._samples.setdefault(bin_index, BootstrapSample())
            sample.add_documents(stats, document_indices[block_indices])
            sample.add_blocks(stats, byte_offsets[block_indices])

    def build_rows(self, window: int, base: str) -> list[Row] | None:
        """Return the result's `by_context`, with cross-entropies in the unit of `base`."""
        rows = []
        for bin_index, sample in sorted(self._samples.items()):
            totals, interval = sample.documents.sum(), sample.compute_interval("tokens")
            rows.append(
                {
                    "min_context": 2**bin_index,
                    "max_context": min(2 ** (bin_index + 1) - 1, window),
                    "tokens": int(totals.tokens),
                    "cross_entropy": float(totals.compute_loss() / NATS_PER_UNIT[base]),
                    "cross_entropy_interval": interval
                    and [bound / NATS_PER_UNIT[base] for bound in interval],
                }
            )
        return rows or None
