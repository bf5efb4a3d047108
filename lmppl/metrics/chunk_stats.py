"""The additive statistics and the rows of one chunk, independent of its shard's offset in the corpus."""

from dataclasses import dataclass, field
from typing import Any, Self

from lmppl.metrics.context_bins import ContextStats
from lmppl.metrics.divergence import DivergenceHistogram
from lmppl.metrics.scored_chunk import BlockStats, ScoredChunk
from lmppl.metrics.statistics import SufficientStats
from lmppl.metrics.tables import ColumnTable, Row
from lmppl.utils.columns import Floats
from lmppl.utils.hashing import Fingerprint


@dataclass
class ChunkStats:
    documents: SufficientStats  # one entry for each document that ends in the chunk
    blocks: BlockStats
    is_conditional: bool
    fingerprint: Fingerprint
    groups: list[Any] | None = None  # of each document, including one that continues in the next chunk
    by_context: ContextStats | None = None
    divergences: DivergenceHistogram | None = None
    log_probs: Floats | None = None  # for a mixture: of each token of the chunk; NaN if it is left out
    identifiers: ColumnTable = field(default_factory=dict)  # join each stored document to its record
    # In these two fields, document indices start at 0 in each shard.
    tables: dict[str, ColumnTable] = field(default_factory=dict)  # rows, by level
    passages: list[Row] = field(default_factory=list)  # the most and least surprising

    @classmethod
    def from_scored_chunk(cls, scored: ScoredChunk, group_by: str | None) -> Self:
        chunk = scored.chunk
        stats = cls(scored.document_stats, scored.blocks, scored.is_conditional, chunk.fingerprint)
        stats.by_context = ContextStats.from_scored_chunk(scored)
        if "kl" in scored.columns:
            stats.divergences = DivergenceHistogram.from_values(
                scored.columns["kl"][scored.is_scored],
                scored.token_stats.probability_changes[scored.is_scored],
            )
        if group_by:
            values = (document.get_field(group_by) for document in chunk.documents)
            stats.groups = [
                value if isinstance(value, str | int | float | None) and value == value else str(value)
                for value in values
            ]
        return stats

    def shift_document_indices(self, offset: int) -> None:
        """Add `offset`, the number of documents in earlier shards, to each row's document index."""
        for row in (*self.tables.values(), *self.passages):
            row["document"] = row["document"] + offset
