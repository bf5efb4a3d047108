"""Accumulate the statistics of a corpus, chunk by chunk and in order, in constant memory."""

import numpy as np

from lmppl.metrics.chunk_stats import ChunkStats
from lmppl.metrics.confidence_intervals import DOCUMENT_FIELDS, BootstrapSample
from lmppl.metrics.context_bins import ContextAccumulator
from lmppl.metrics.divergence import DivergenceHistogram
from lmppl.metrics.extreme_passages import select_extreme_passages
from lmppl.metrics.groups import GroupAccumulator
from lmppl.metrics.shard_metadata import ShardMetadata
from lmppl.metrics.statistics import SufficientStats
from lmppl.metrics.tables import Row
from lmppl.utils.hashing import Fingerprint


class MetricAccumulator:
    """All state from which `build_result` computes a result."""

    def __init__(self, group_by: str | None) -> None:
        self.corpus_stats, self.by_context = SufficientStats(), ContextAccumulator()
        self.sample = BootstrapSample()
        self.groups = GroupAccumulator(group_by) if group_by else None
        self.divergences: DivergenceHistogram | None = None
        self.passages: list[Row] = []  # the extreme passages, in ascending order of loss
        self.is_conditional = False
        self.fingerprint = Fingerprint()
        self.metadata: ShardMetadata | None = None  # merged over the finished shards
        self._document_count = 0  # excludes a document that continues in the next chunk
        self._byte_count = 0
        self._shard_document_offset = 0

    def add_chunk(self, stats: ChunkStats) -> None:
        """Add a chunk of the current shard, and renumber its rows from the start of the corpus."""
        stats.shift_document_indices(self._shard_document_offset)
        blocks, document_count = stats.blocks, len(stats.documents.documents)
        self.corpus_stats += stats.documents.sum()
        self.sample.add_documents(stats.documents, self._document_count + np.arange(document_count))
        self.sample.add_blocks(blocks.stats, self._byte_count + blocks.offset)
        document_offsets = self._byte_count + blocks.document_offsets[:document_count]
        self.sample.add_blocks(stats.documents.select_fields(DOCUMENT_FIELDS), document_offsets)
        if stats.by_context:
            self.by_context.add(
                stats.by_context, self._document_count + blocks.document, self._byte_count + blocks.offset
            )
        self._document_count += document_count
        self._byte_count += blocks.size
        self.is_conditional |= stats.is_conditional
        self.fingerprint += stats.fingerprint
        self.passages = select_extreme_passages(self.passages + stats.passages)
        if stats.divergences:
            self.divergences = self.divergences + stats.divergences if self.divergences else stats.divergences
        if self.groups:
            self.groups.add(stats)

    def finish_shard(self, metadata: ShardMetadata) -> None:
        self.metadata = self.metadata.merge(metadata) if self.metadata else metadata
        self._shard_document_offset = self._document_count
