"""Submit chunks to a scoring session and collect their scores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from lmppl.models.base import ScoringSession, TokenScores
from lmppl.reporting.progress import ProgressBar
from lmppl.storage.journal import ScoreJournal
from lmppl.windowing.chunks import Chunk


@dataclass(frozen=True)
class PendingChunk:
    """The handle of a submitted chunk."""

    chunk: Chunk
    batches: Iterable[TokenScores]  # iterating waits for the model, or runs it if it has no queue


@dataclass(frozen=True)
class ChunkScorer:
    session: ScoringSession
    journal: ScoreJournal | None = None
    partition: tuple[int, int] | None = None  # (index, count): score only this partition of the windows
    progress_bar: ProgressBar | None = None

    def score_chunks(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, list[TokenScores]]]:
        """Yield each chunk with its finished scores, in order.

        The next chunk is submitted first, so that the device has work queued while the caller aggregates.
        """
        previous: PendingChunk | None = None
        for chunk in chunks:
            submitted = self.submit_chunk(chunk)
            if previous:
                yield previous.chunk, self.collect_scores(previous)
            previous = submitted
        if previous:
            yield previous.chunk, self.collect_scores(previous)

    def submit_chunk(self, chunk: Chunk) -> PendingChunk:
        """Pass the session those targets of the partition that the journal has no scores for."""
        requested = chunk.select_partition(*self.partition) if self.partition else chunk
        if not self.journal:
            return PendingChunk(chunk, self.session.score(requested))
        key = self.journal.compute_chunk_key(requested, self.session.precision)
        restored, is_missing = self.journal.read_scores(key), requested.tokens.target.copy()
        for scores in restored:
            is_missing[scores.token_indices] = False
        batches = self.session.score(requested.select_targets(is_missing))
        return PendingChunk(chunk, chain(restored, self.journal.record_batches(key, batches)))

    def collect_scores(self, pending: PendingChunk) -> list[TokenScores]:
        """Wait for all batches of a chunk. Each is journaled and advances the progress bar as it arrives."""
        if self.progress_bar:
            return list(self.progress_bar.track_batches(pending.chunk, pending.batches))
        return list(pending.batches)
