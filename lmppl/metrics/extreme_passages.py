"""Select the passages with the highest and lowest mean surprisal, for the report."""

import numpy as np

from lmppl.metrics.scored_chunk import ScoredChunk
from lmppl.metrics.statistics import NATS_PER_UNIT
from lmppl.metrics.tables import Row
from lmppl.utils.columns import Floats, Ints, mark_run_starts
from lmppl.windowing.chunks import Chunk

PASSAGES_PER_EXTREME = 5  # most surprising, and least surprising
PASSAGE_TOKENS = 48  # a longer document is split into passages of this length
MIN_TOKENS = 8  # shorter passages are extreme by chance, so they are used only if no longer ones exist
MAX_TOKEN_CHARS = 64


def find_extreme_passages(scored: ScoredChunk) -> list[Row]:
    """Return the passages of a chunk that are candidates for the extremes of the corpus."""
    chunk, is_scored = scored.chunk, scored.token_stats.tokens > 0
    token_indices, nats = scored.token_indices[is_scored], scored.token_stats.nats[is_scored]
    if not len(token_indices) or chunk.tokens.weight is not None:  # a bag of words has no passages
        return []
    # Anchor each token to the start of its word, so that a passage begins inside a word only if that is very long.
    index = np.arange(len(token_indices))
    word_start = np.maximum.accumulate(np.where(chunk.tokens.num_words[token_indices] > 0, index, 0))
    anchor = token_indices[np.where(index - word_start < PASSAGE_TOKENS // 2, word_start, index)]
    starts = np.flatnonzero(
        mark_run_starts(chunk.tokens.document[token_indices])
        | mark_run_starts(chunk.position[anchor] // PASSAGE_TOKENS)
    )
    token_counts = np.diff(starts, append=len(token_indices))
    order = np.argsort(np.add.reduceat(nats, starts) / token_counts, kind="stable")
    order = order[token_counts[order] >= min(MIN_TOKENS, token_counts.max())]
    selected = sorted({*order[:PASSAGES_PER_EXTREME].tolist(), *order[-PASSAGES_PER_EXTREME:].tolist()})
    spans = (slice(starts[index], starts[index] + token_counts[index]) for index in selected)
    return [_build_passage(chunk, token_indices[span], nats[span] / NATS_PER_UNIT["2"]) for span in spans]


def _build_passage(chunk: Chunk, token_indices: Ints, bits: Floats) -> Row:
    tokens = chunk.tokens[token_indices]
    return {
        "document": int(chunk.first_document + tokens.document[0]),
        "start": max(0, int(tokens.start[0] - chunk.document_offsets[tokens.document[0]])),
        "bits": float(bits.mean()),
        "texts": [
            chunk.text[start:end][:MAX_TOKEN_CHARS]
            for start, end in zip(tokens.start, tokens.end, strict=True)
        ],
        "token_bits": bits.round(3).tolist(),
    }


def select_extreme_passages(passages: list[Row]) -> list[Row]:
    """Return the least and the most surprising of `passages`, in ascending order of surprisal."""
    min_token_count = min(MIN_TOKENS, max((len(passage["texts"]) for passage in passages), default=0))
    ranked = sorted(
        (passage for passage in passages if len(passage["texts"]) >= min_token_count),
        key=lambda passage: passage["bits"],
    )
    return ranked[:PASSAGES_PER_EXTREME] + ranked[PASSAGES_PER_EXTREME:][-PASSAGES_PER_EXTREME:]
