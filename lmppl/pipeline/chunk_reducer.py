"""Reduce a scored chunk to its statistics and rows. This runs in the process that scores the chunk."""

from dataclasses import replace

import numpy as np

from lmppl.data.fields import ID_FIELDS
from lmppl.metrics.chunk_stats import ChunkStats
from lmppl.metrics.extreme_passages import find_extreme_passages
from lmppl.metrics.scored_chunk import ScoredChunk
from lmppl.metrics.tables import ColumnTable
from lmppl.pipeline.evaluation import Evaluation

EXCERPT_CHARS = 80


def get_row_levels(evaluation: Evaluation, is_stored: bool) -> list[str]:
    """Return the levels to build rows for, from "document", "word" and "token"."""
    has_tokens = is_stored and evaluation.settings.store_tokens and evaluation.protocol.has_token_scores
    return list(
        dict.fromkeys(filter(None, ["document" * is_stored, evaluation.settings.per, "token" * has_tokens]))
    )


class ChunkReducer:
    """The reducer for one shard. With `is_stored`, it adds what an output directory needs."""

    def __init__(self, evaluation: Evaluation, is_stored: bool) -> None:
        self.evaluation = evaluation
        self.is_stored = is_stored
        self._row_builder = evaluation.create_row_builder()
        self._open_excerpt: str | None = None  # of the document that continues from the previous chunk

    def __call__(self, scored: ScoredChunk) -> ChunkStats:
        settings = self.evaluation.settings
        levels = get_row_levels(self.evaluation, self.is_stored)
        tables = {level: self._row_builder.build_table(level, scored) for level in levels}
        has_passages = self.is_stored and self.evaluation.protocol.has_token_scores
        log_probs, identifiers = None, {}
        if settings.has_mixture:
            all_tokens = scored.candidates or scored
            log_probs = np.where(all_tokens.is_scored, all_tokens.columns["log_probs"], np.nan)
        if self.is_stored:
            identifiers = self._get_identifiers(scored) | {"excerpt": self._extract_excerpts(scored)}
        return replace(
            ChunkStats.from_scored_chunk(scored, settings.group_by),
            tables={level: table for level, table in tables.items() if len(table["document"])},
            log_probs=log_probs,
            identifiers=identifiers,
            passages=find_extreme_passages(scored) if has_passages else [],
        )

    def _get_identifiers(self, scored: ScoredChunk) -> ColumnTable:
        documents = scored.chunk.documents[: len(scored.document_stats.nats)]
        fields = dict.fromkeys(name for document in documents for name in document.fields or ())
        names = [name for name in fields if str(name).lower() in ID_FIELDS]
        names += filter(None, ["file", self.evaluation.settings.group_by])
        return {name: [document.get_field(name) for document in documents] for name in names}

    def _extract_excerpts(self, scored: ScoredChunk) -> list[str]:
        """Return the start of each document's scored text, which labels it in the report."""
        chunk, tokens = scored.chunk, scored.chunk.tokens
        bounds = np.searchsorted(tokens.document[scored.token_indices], np.arange(len(chunk.documents) + 1))
        starts = np.append(tokens.start[scored.token_indices], 0)[bounds[:-1]]
        ends = np.append(0, tokens.end[scored.token_indices])[bounds[1:]] * (np.diff(bounds) > 0)
        excerpts = [
            chunk.text[start : min(end, start + EXCERPT_CHARS)]
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        ]
        excerpts[0] = self._open_excerpt or excerpts[0]
        self._open_excerpt = excerpts.pop() if chunk.has_open_document else None
        return excerpts
