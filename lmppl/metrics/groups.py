"""Accumulate the statistics and the bootstrap sample of each group of documents."""

from typing import Any

import numpy as np

from lmppl.errors import InputError
from lmppl.metrics.chunk_stats import ChunkStats
from lmppl.metrics.confidence_intervals import (
    DOCUMENT_FIELDS,
    FIRST_BLOCK_BYTES,
    MAX_BLOCKS,
    SAMPLED_FIELDS,
    BootstrapSample,
)
from lmppl.metrics.statistics import SufficientStats
from lmppl.utils.columns import Ints, mark_run_starts

MAX_GROUPS = 100_000
MAX_SAMPLED_GROUPS = 1000
BINS_PER_GROUP = MAX_BLOCKS  # for documents, and for blocks


class GroupAccumulator:
    """Sample each group as a separate corpus. The bins of all groups are concatenated."""

    def __init__(self, field: str) -> None:
        self.field = field
        self.indices: dict[Any, int] = {}
        self.stats = SufficientStats()
        self._documents, self._blocks = SufficientStats(), SufficientStats()
        self._document_counts = np.zeros(MAX_SAMPLED_GROUPS, np.int64)
        self._byte_counts = np.zeros(MAX_SAMPLED_GROUPS, np.int64)
        self._block_bytes = np.full(MAX_SAMPLED_GROUPS, FIRST_BLOCK_BYTES, np.int64)

    def add(self, chunk_stats: ChunkStats) -> None:
        assert chunk_stats.groups is not None
        previous_group_count = len(self.indices)
        finished_document_count = len(chunk_stats.documents.documents)
        group_indices = np.array(
            [self.indices.setdefault(name, len(self.indices)) for name in chunk_stats.groups], int
        )
        if (group_count := len(self.indices)) > MAX_GROUPS:
            raise InputError(
                f"--group-by {self.field} has over {MAX_GROUPS:,} values. Use --per document --keep {self.field}."
            )
        self.stats = self.stats.sum_by_label(np.arange(previous_group_count), group_count)  # pad with zeros
        self.stats += chunk_stats.documents.sum_by_label(group_indices[:finished_document_count], group_count)
        if group_count <= MAX_SAMPLED_GROUPS:
            self._update_samples(chunk_stats, group_indices, finished_document_count, previous_group_count)

    def _update_samples(
        self,
        chunk_stats: ChunkStats,
        group_indices: Ints,
        finished_document_count: int,
        previous_group_count: int,
    ) -> None:
        """Add a chunk to the bins. Documents are numbered, and bytes counted, separately within each group."""
        spans, bin_count = chunk_stats.blocks, BINS_PER_GROUP * len(self.indices)
        finished_groups = group_indices[:finished_document_count]
        document_bytes = np.diff(spans.document_offsets, append=spans.size)
        document_indices = self._document_counts[group_indices] + _compute_prefix_sums_by_label(
            np.ones_like(group_indices), group_indices
        )
        starts = self._byte_counts[group_indices] + _compute_prefix_sums_by_label(
            document_bytes, group_indices
        )
        np.add.at(self._document_counts, finished_groups, 1)
        np.add.at(self._byte_counts, finished_groups, document_bytes[:finished_document_count])
        documents = chunk_stats.documents.select_fields(SAMPLED_FIELDS).sum_by_label(
            (group_indices * BINS_PER_GROUP + document_indices % BINS_PER_GROUP)[:finished_document_count],
            bin_count,
        )
        self._documents = (
            self._documents.sum_by_label(np.arange(BINS_PER_GROUP * previous_group_count), bin_count)
            + documents
        )

        span_groups = np.append(group_indices[spans.document], finished_groups)
        offsets = np.append(
            (starts - spans.document_offsets)[spans.document] + spans.offset, starts[:finished_document_count]
        )
        previous_block_bytes = self._block_bytes.copy()
        while len(
            overflowing_groups := span_groups[offsets >= BINS_PER_GROUP * self._block_bytes[span_groups]]
        ):
            self._block_bytes[overflowing_groups] *= 2
        group, block = np.divmod(np.arange(BINS_PER_GROUP * previous_group_count), BINS_PER_GROUP)
        labels = span_groups * BINS_PER_GROUP + offsets // self._block_bytes[span_groups]
        span_count = len(spans.offset)
        self._blocks = (
            self._blocks.sum_by_label(
                group * BINS_PER_GROUP + block // (self._block_bytes // previous_block_bytes)[group],
                bin_count,
            )
            + spans.stats.select_fields(SAMPLED_FIELDS).sum_by_label(labels[:span_count], bin_count)
            + chunk_stats.documents.select_fields(DOCUMENT_FIELDS).sum_by_label(
                labels[span_count:], bin_count
            )
        )

    def get_nonempty_indices(self) -> Ints:
        """Return the indices of the groups with a document. A joined document may lose its group value as it grows."""
        return np.flatnonzero(self.stats.documents)

    def build_samples(self) -> list[BootstrapSample] | None:
        if len(self.indices) > MAX_SAMPLED_GROUPS:
            return None
        samples = []
        for group_index in self.get_nonempty_indices().tolist():
            documents, blocks = (
                stats[group_index * BINS_PER_GROUP : (group_index + 1) * BINS_PER_GROUP]
                for stats in (self._documents, self._blocks)
            )
            blocks_are_complete = np.sum(blocks.tokens) == np.sum(documents.tokens)
            samples.append(
                BootstrapSample(
                    documents,
                    blocks if blocks_are_complete else SufficientStats(),
                    int(self._block_bytes[group_index]),
                )
            )
        return samples


def _compute_prefix_sums_by_label(values: Ints, labels: Ints) -> Ints:
    """Return, for each of `values`, the sum of the preceding values with the same label."""
    order = np.argsort(labels, kind="stable")
    prefix_sums = np.cumsum(values[order]) - values[order]
    sums = np.empty_like(prefix_sums)
    sums[order] = prefix_sums - np.maximum.accumulate(prefix_sums * mark_run_starts(labels[order]))
    return sums
