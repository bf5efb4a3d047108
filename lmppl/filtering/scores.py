"""The scoring pass, which reduces each record to the few sums that filtering writes or selects by."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmppl.data.read_stats import ReadStats
from lmppl.distributed.base import Launcher
from lmppl.filtering.positions import compute_positions, locate_documents
from lmppl.filtering.spool import Spool, create_rows
from lmppl.metrics.scored_chunk import ScoreAggregator
from lmppl.metrics.shard_metadata import ShardMetadata
from lmppl.models.base import TokenScores
from lmppl.pipeline.evaluation import Evaluation
from lmppl.pipeline.shard_runner import ShardRunner
from lmppl.reporting.progress import open_progress_bar
from lmppl.storage.shard_cache import ShardTask
from lmppl.storage.skipped_records import SkippedRecordWriter
from lmppl.utils.columns import Floats, Ints, mark_run_starts
from lmppl.windowing.chunks import Chunk

# Part of the key of stored scores. Change it with the columns of `RecordAggregator`.
SHARD_FORMAT = "filter 3"
SUM_FIELDS = (
    "log_likelihood",  # NaN if the model gives one of the targets no probability
    "tokens",  # scored
    "num_bytes",  # zero unless the protocol `measures_text`
    "words",  # zero for a model without unknown words
    "unknown_words",
)
SCORE_DTYPE = np.dtype([("position", np.int64), *((name, float) for name in SUM_FIELDS)])


class RecordAggregator(ScoreAggregator):
    """Sums a shard's scores by document, without the token and block statistics that only a `Result` needs."""

    def aggregate_scores(self, chunk: Chunk, batches: Sequence[TokenScores]) -> dict[str, Any]:  # type: ignore[override]
        """Return `SUM_FIELDS` for the part of each document that is in `chunk`, and the documents' locations."""
        table, tokenizer, scores = chunk.tokens, self.scorer.tokenizer, _merge_batches(batches)
        indices = scores.token_indices
        self._validate_log_probs(chunk, indices, scores.log_probs)
        document_numbers = np.arange(len(chunk.documents) + 1, dtype=table.document.dtype)
        document_starts = np.searchsorted(table.document, document_numbers)

        def sum_tokens(token_indices: Ints, values: np.ndarray | None = None) -> Floats:
            """Sum `values`, one for each of `token_indices`. By default, count those tokens."""
            if values is None and table.weight is not None:
                values = table.weight[token_indices]
            bounds = np.searchsorted(token_indices, document_starts)
            totals = np.diff(bounds).astype(float)
            if values is not None and len(values):
                totals[totals > 0] = np.add.reduceat(values, bounds[:-1][totals > 0])
            return totals

        counts = scores.counts
        if counts is None and table.weight is not None:
            counts = table.weight[indices]
        tokens = sum_tokens(indices, counts)
        log_likelihood = sum_tokens(
            indices, scores.log_probs if counts is None else scores.log_probs * counts
        )
        if table.weight is None:  # a topic model omits words by design
            log_likelihood[tokens < sum_tokens(chunk.target_indices)] = np.nan
        sums = {"log_likelihood": log_likelihood, "tokens": tokens}
        if chunk.protocol.measures_text:
            sums["num_bytes"] = sum_tokens(indices, table.num_bytes.take(indices))
        if tokenizer.unk_id is not None:
            # An end token is not a word. If it counted, a line of one unknown word would have the share 0.5.
            is_word = table.target | chunk.left_out
            if tokenizer.eos_id is not None:
                is_word &= table.id != tokenizer.eos_id
            sums["words"] = sum_tokens(np.flatnonzero(is_word))
            sums["unknown_words"] = sum_tokens(np.flatnonzero(is_word & (table.id == tokenizer.unk_id)))
        return {"locations": locate_documents(chunk.documents), "sums": sums}


def _merge_batches(batches: Sequence[TokenScores]) -> TokenScores:
    """Concatenate `batches` in token order, so that a sum does not depend on how the model batched."""
    if not batches:
        return TokenScores(np.zeros(0, np.int64), np.zeros(0))
    scores = batches[0] if len(batches) == 1 else TokenScores.concatenate(batches)
    scores = TokenScores(scores.token_indices, np.asarray(scores.log_probs, float), counts=scores.counts)
    is_sorted = (scores.token_indices[1:] > scores.token_indices[:-1]).all()
    return scores if is_sorted else scores[np.argsort(scores.token_indices)]


def _sum_by_record(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Add consecutive rows with one position: the parts of a long document, or the documents of a packed record."""
    last_row = np.zeros(0, SCORE_DTYPE)
    for block in blocks:
        rows = np.concatenate([last_row, block])
        starts = np.flatnonzero(mark_run_starts(rows["position"]))
        if len(starts) < len(rows):
            sums = {name: np.add.reduceat(rows[name], starts) for name in SUM_FIELDS}
            rows = create_rows(SCORE_DTYPE, position=rows["position"][starts], **sums)
        yield rows[:-1]
        last_row = rows[-1:]
    yield last_row


@dataclass
class CorpusScores:
    spool: Spool  # of `SCORE_DTYPE`
    read_stats: ReadStats


def score_records(
    evaluation: Evaluation,
    tasks: Sequence[ShardTask],
    launcher: Launcher,
    scratch_directory: Path,
    skipped_writer: SkippedRecordWriter | None,
    progress: bool,
) -> CorpusScores:
    """Score the shards that have no stored file, and collect the scores of all."""
    runner: ShardRunner[dict[str, Any]] = ShardRunner(evaluation, lambda: dict, RecordAggregator)
    file_indices = {file.name: index for index, file in enumerate(evaluation.corpus.files)}
    merged: ShardMetadata | None = None

    def iter_blocks() -> Iterator[np.ndarray]:
        nonlocal merged
        record_offset = 0  # records of the shard's file in earlier shards
        for task, result in zip(tasks, results, strict=True):
            record_offset = record_offset if task.shard.is_continuation else 0
            for chunk in result.chunks:
                positions = compute_positions(chunk["locations"], file_indices) + record_offset
                yield create_rows(SCORE_DTYPE, position=positions, **chunk["sums"])
            metadata = result.get_metadata()
            record_offset += metadata.read_stats.record_count
            if skipped_writer:
                skipped_writer.add(metadata.read_stats.skipped_records)
            merged = merged.merge(metadata) if merged else metadata

    with (
        open_progress_bar(evaluation.name, progress) as progress_bar,
        closing(runner.iter_results(tasks, launcher, progress_bar)) as results,
    ):
        spool = Spool.write(scratch_directory, SCORE_DTYPE, _sum_by_record(iter_blocks()))
    assert merged
    for note in filter(None, [*merged.notes, merged.read_stats.format_skipped_note()]):
        logging.getLogger("lmppl").warning("%s: %s", evaluation.name, note)
    return CorpusScores(spool, merged.read_stats)
