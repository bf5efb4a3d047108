"""Aggregate a chunk's finished scores by token, block and document."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import get_setting_names
from lmppl.data.choices import Candidate
from lmppl.errors import LmpplError, ModelError
from lmppl.metrics.choice_predictions import ChoicePredictions
from lmppl.metrics.statistics import SufficientStats, exp_or_inf
from lmppl.models.base import Scorer, TokenScores
from lmppl.tokenization.base import Tokenizer
from lmppl.utils.columns import Bools, Floats, Ints, mark_run_starts
from lmppl.windowing.chunks import Chunk

STATS_BLOCK_BYTES = 1024
LOG_PROB_TOLERANCE = 1e-3  # by which a log-probability may exceed zero


@dataclass
class BlockStats:
    """Blocks start every `STATS_BLOCK_BYTES` from a document's start, so they do not depend on chunking."""

    stats: SufficientStats
    document: Ints  # index within the chunk
    offset: Ints  # in bytes from the chunk's start; negative for a block that began in the previous chunk
    document_offsets: Ints  # the same for each document
    size: int  # of the chunk, in bytes


@dataclass
class ScoredChunk:
    """A chunk with its scores: the input for statistics and rows."""

    chunk: Chunk
    token_indices: Ints  # of the tokens that this chunk scores or leaves out, in order
    token_stats: SufficientStats  # one entry for each of those
    blocks: BlockStats
    block_starts: Ints  # the index in `token_indices` at which each block begins
    context_lengths: Ints | None  # the tokens that precede each in its window, for a causal model
    columns: dict[str, np.ndarray]  # the fields of `TokenScores`, for each of those
    is_scored: Bools
    document_stats: SufficientStats  # one entry for each document that ends in this chunk
    is_conditional: bool  # whether any document has a context, or is a conversation
    # With `choices`, each document above is a record's correct choice, and these two cover all choices.
    predictions: ChoicePredictions | None = None
    candidates: "ScoredChunk | None" = None


class ScoreAggregator:
    """Take a shard's chunks in order, and carry over the statistics of a document that spans several."""

    def __init__(self, scorer: Scorer, precision: str) -> None:
        self.scorer, self.precision = scorer, precision
        # Of the document that continues in the next chunk, as arrays of length 1.
        self._open_stats = SufficientStats()
        self._open_bytes = 0
        self._record_count = 0  # multiple-choice records in earlier chunks

    def aggregate_scores(self, chunk: Chunk, batches: Sequence[TokenScores]) -> ScoredChunk:
        token_indices: Ints = np.flatnonzero(chunk.tokens.target | chunk.left_out)
        columns, is_scored = _gather_columns(chunk, token_indices, batches)
        self._validate_log_probs(chunk, token_indices, columns["log_probs"])
        if "boundary" in columns:
            token_indices, columns, is_scored = _apply_word_boundaries(
                chunk, token_indices, columns, is_scored, self.scorer.tokenizer
            )
        scored = self._sum_scores(chunk, token_indices, columns, is_scored)
        return self._reduce_to_records(scored) if isinstance(chunk.documents[0], Candidate) else scored

    def _reduce_to_records(self, candidates: ScoredChunk) -> ScoredChunk:
        """Predict each record's choice, and keep only the tokens of its correct candidate."""
        chunk = candidates.chunk
        predictions = ChoicePredictions.from_candidates(
            cast(list[Candidate], chunk.documents), candidates.document_stats, chunk.protocol.name
        )
        is_kept = np.isin(chunk.tokens.document[candidates.token_indices], predictions.get_correct_indices())
        scored = self._sum_scores(
            predictions.create_record_chunk(chunk, self._record_count),
            candidates.token_indices[is_kept],
            {name: column[is_kept] for name, column in candidates.columns.items()},
            candidates.is_scored[is_kept],
        )
        self._record_count += len(predictions.labels)
        document_stats = scored.document_stats + predictions.compute_stats()
        return replace(scored, document_stats=document_stats, predictions=predictions, candidates=candidates)

    def _sum_scores(
        self, chunk: Chunk, token_indices: Ints, columns: dict[str, Floats], is_scored: Bools
    ) -> ScoredChunk:
        tokens = _compute_token_stats(chunk, token_indices, columns, is_scored, self.scorer.tokenizer.unk_id)
        is_prompted = np.array([document.is_prompted for document in chunk.documents])
        context_lengths = None
        if get_setting_names(SettingFlag.WINDOW) <= self.scorer.supported_settings and len(chunk.windows):
            window_bounds = np.searchsorted(token_indices, chunk.windows.target_begin[1:])
            begin = np.repeat(
                chunk.windows.begin, np.diff(window_bounds, prepend=0, append=len(token_indices))
            )
            if is_prompted.any() and not chunk.protocol.has_encoder_context:
                tokens.truncated_context_tokens = (
                    is_scored
                    & is_prompted[chunk.tokens.document[token_indices]]
                    & (chunk.position[begin] > 0)
                )
            if chunk.protocol.window_spec.min_left_context:  # a causal model
                context_lengths = token_indices - begin
        blocks, block_starts = self._sum_by_block(chunk, token_indices, tokens)
        documents = self._sum_by_document(chunk, blocks)
        return ScoredChunk(
            chunk,
            token_indices,
            tokens,
            blocks,
            block_starts,
            context_lengths,
            columns,
            is_scored,
            documents,
            bool(is_prompted.any()),
        )

    def _validate_log_probs(self, chunk: Chunk, token_indices: Ints, log_probs: Floats) -> None:
        is_valid = log_probs <= (LOG_PROB_TOLERANCE if chunk.protocol.has_token_scores else np.inf)
        if is_valid.all():
            return
        value, name, precision = log_probs[is_valid.argmin()], self.scorer.name, self.precision
        document = chunk.documents[chunk.tokens.document[token_indices[is_valid.argmin()]]]
        location = f"{document.location} {document.number}"
        if value > 0:
            raise ModelError(
                f"{name} gave the log-probability {value:.3g} in {location}, so a probability above 1. "
                "The model is corrupt, or returns losses instead of log-probabilities."
            )
        remedy = "" if precision in ("float32", "float64") else ", or use --precision exact"
        raise LmpplError(f"{name} gave NaN in {precision}, in {location}. Check its weights for NaN{remedy}.")

    def _sum_by_block(
        self, chunk: Chunk, token_indices: Ints, tokens: SufficientStats
    ) -> tuple[BlockStats, Ints]:
        """Return the blocks, and the index in `token_indices` at which each begins."""
        table = chunk.tokens
        document = table.document[token_indices]
        # A bag of words has no bytes, so it is measured in words.
        sizes = table.num_bytes if table.weight is None else table.weight
        starts = np.append(0, np.cumsum(sizes[token_indices], dtype=np.int64))
        document_offsets = starts[np.searchsorted(document, np.arange(len(chunk.documents)))]
        document_offsets[0] -= self._open_bytes
        self._open_bytes = int(starts[-1] - document_offsets[-1]) * chunk.has_open_document
        block_index = (starts[:-1] - document_offsets[document]) // STATS_BLOCK_BYTES
        block_starts = np.flatnonzero(mark_run_starts(document) | mark_run_starts(block_index))
        offset = document_offsets[document[block_starts]] + block_index[block_starts] * STATS_BLOCK_BYTES
        blocks = BlockStats(
            tokens.sum_segments(block_starts),
            document[block_starts],
            offset,
            document_offsets,
            int(starts[-1]),
        )
        return blocks, block_starts

    def _sum_by_document(self, chunk: Chunk, blocks: BlockStats) -> SufficientStats:
        count = len(chunk.documents)
        documents = blocks.stats.sum_by_label(blocks.document, count) + self._open_stats.sum_by_label(
            np.zeros(1, int), count
        )
        self._open_stats = documents[-1:] if chunk.has_open_document else SufficientStats()
        documents = documents[: count - chunk.has_open_document]
        documents.documents = np.ones(count - chunk.has_open_document)
        documents.scored_documents = is_scored = documents.tokens > 0
        documents.correct_documents = is_scored & (documents.correct == documents.tokens)
        documents.perplexities = np.where(is_scored, exp_or_inf(documents.compute_loss()), 0)
        return documents


def _gather_columns(
    chunk: Chunk, token_indices: Ints, batches: Sequence[TokenScores]
) -> tuple[dict[str, Floats], Bools]:
    """Return each score column at `token_indices`, and a mask of the tokens that the model scored."""
    columns = {"log_probs": np.zeros(len(chunk.tokens))}
    is_scored = np.zeros(len(chunk.tokens), bool)
    for batch in batches:
        is_scored[batch.token_indices] = True
        for name, values in vars(batch).items():
            if name != "token_indices" and values is not None:
                if name not in columns:
                    columns[name] = np.zeros((len(chunk.tokens), *values.shape[1:]))
                columns[name][batch.token_indices] = values
    return {name: column[token_indices] for name, column in columns.items()}, is_scored[token_indices]


def _apply_word_boundaries(
    chunk: Chunk, token_indices: Ints, columns: dict[str, Floats], is_scored: Bools, tokenizer: Tokenizer
) -> tuple[Ints, dict[str, Floats], Bools]:
    """Zero `boundary` unless a word ends before the token.

    An EOS token that is not scored is dropped, and its value moves to the previous token's `closing`.
    """
    tokens = chunk.tokens[token_indices]
    is_last = np.append(mark_run_starts(chunk.tokens.document)[1:], not chunk.has_open_document)
    is_dropped = is_last[token_indices] & (tokens.id == tokenizer.eos_id) & (not chunk.protocol.scores_eos)
    columns["boundary"] = columns["boundary"] * (
        is_dropped | tokenizer.begins_word.take(tokens.id, mode="clip")
    )
    columns["closing"] = np.append(
        np.where(is_dropped & ~mark_run_starts(tokens.document), columns["boundary"], 0)[1:], 0
    )[: len(token_indices)]
    return (
        token_indices[~is_dropped],
        {name: column[~is_dropped] for name, column in columns.items()},
        is_scored[~is_dropped],
    )


def _compute_token_stats(
    chunk: Chunk, token_indices: Ints, columns: dict[str, Floats], is_scored: Bools, unk_id: int | None
) -> SufficientStats:
    table = chunk.tokens
    weight = np.ones(len(token_indices)) if table.weight is None else table.weight[token_indices]
    scored_counts = columns.get("counts", is_scored * weight)
    nats = -columns["log_probs"] * scored_counts
    stats = SufficientStats(
        nats=nats,
        tokens=scored_counts,
        num_bytes=table.num_bytes[token_indices] * is_scored,
        num_words=table.num_words[token_indices] * is_scored if table.weight is None else scored_counts,
        left_out=weight - scored_counts,
        correct=columns.get("correct", 0),
        kl_nats=columns.get("kl", 0),
        agreed=columns.get("agreed", 0),
    )
    if "reference_log_probs" in columns:
        reference_log_probs = columns["reference_log_probs"]
        change = np.exp(columns["log_probs"]) - np.exp(reference_log_probs)
        stats.reference_nats = -reference_log_probs
        stats.probability_changes = change
        stats.squared_probability_changes = change**2
    if table.weight is None and not is_scored.all():
        stats.unpredicted = table.target[token_indices] & ~is_scored
    if table.undecoded_bytes is not None:
        stats.undecoded_bytes = table.undecoded_bytes[token_indices] * is_scored
    if np.isinf(nats).any():
        stats.zero_probability_tokens = np.isinf(nats) * scored_counts
    if unk_id is not None:
        unknown = table.id[token_indices] == unk_id
        stats.unknown = unknown * weight
        stats.known_tokens, stats.known_nats = scored_counts * ~unknown, np.where(unknown, 0, nats)
    return stats
