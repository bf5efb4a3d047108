"""Score the shards of an evaluation, in this process or on workers, and return their results in order.

Workers communicate only through files. The driver scores any shard whose file is missing or corrupt.
"""

import math
import shutil
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from lmppl.data.reader import CorpusReader
from lmppl.data.snapshots import reject_input_changes
from lmppl.distributed.base import Launcher
from lmppl.errors import BadRecordError, InputError, LmpplError
from lmppl.metrics.scored_chunk import ScoreAggregator
from lmppl.metrics.shard_metadata import ShardMetadata, ShardResult
from lmppl.models.base import Scorer
from lmppl.pipeline.chunk_scorer import ChunkScorer
from lmppl.pipeline.evaluation import Evaluation
from lmppl.reporting.progress import ProgressBar
from lmppl.storage import shard_file
from lmppl.storage.journal import ScoreJournal
from lmppl.storage.shard_cache import ShardTask
from lmppl.utils.host import raise_gc_threshold
from lmppl.utils.interrupts import call_on_forced_exit
from lmppl.windowing.chunk_stream import ChunkStream

TASKS_PER_WORKER = 4  # with fewer, most workers would be idle during the last tasks


@dataclass(frozen=True)
class ShardRunner[T]:
    evaluation: Evaluation
    # A reducer converts each scored chunk to the value that the caller needs. It may have state, so each shard
    # gets a new one.
    create_reducer: Callable[[], Callable[[Any], T]]
    # The reducer's input is a `ScoredChunk`, unless a caller that needs fewer statistics sets this.
    create_aggregator: Callable[[Scorer, str], Any] = ScoreAggregator

    def iter_results(
        self, tasks: Sequence[ShardTask], launcher: Launcher, progress_bar: ProgressBar | None = None
    ) -> Generator[ShardResult[T], None, None]:
        """Yield the result of each task in order. A result is valid until the next one is requested."""
        missing = [task for task in tasks if task.path and not shard_file.has_current_format(task.path)]
        for directory in {task.path.parent for task in missing if task.path}:
            directory.mkdir(parents=True, exist_ok=True)
        partitions = _create_partition_tasks(missing, launcher.count_workers(self.evaluation.scorer))
        with ExitStack() as stack:
            completions: dict[ShardTask, Iterator[None]] = {}
            if partitions or launcher.should_dispatch(len(missing)):
                map_tasks = stack.enter_context(launcher.start_workers(self.run_task, self.evaluation.scorer))
                if progress_bar:
                    progress_bar.show_status("on workers")
                deque(map_tasks(partitions), 0)
                completions = dict.fromkeys(missing, map_tasks(missing))
            line_offset = 0  # lines of the shard's file in earlier shards
            for task in tasks:
                line_offset = line_offset if task.shard.is_continuation else 0
                chunks = self._fetch_shard(task, completions.get(task), line_offset, progress_bar)
                with closing(chunks):
                    yield (result := ShardResult(chunks))
                    line_offset += result.get_metadata().read_stats.line_count

    def run_task(self, task: ShardTask) -> None:
        """Write the shard file or the journal entries of `task`. Workers call this, and it is idempotent."""
        assert task.path
        if not task.path.parent.is_dir():
            raise InputError(
                f"A worker can't access {task.path.parent}. Pass -o with a directory that all machines share."
            )
        if task.partition:
            with suppress(LmpplError):  # the task for the whole shard raises it again, in corpus order
                deque(self._score_and_store(task), 0)
        elif not shard_file.has_current_format(task.path):
            deque(self._score_and_store(task), 0)

    def score_shard(
        self, task: ShardTask, journal: ScoreJournal | None, progress_bar: ProgressBar | None
    ) -> Generator[T, None, ShardMetadata]:
        """Read, tokenize and score a shard. Yield each reduced chunk, and return the shard's metadata."""
        evaluation, reduce_chunk = self.evaluation, self.create_reducer()
        tokenizer, reader = evaluation.scorer.tokenizer, CorpusReader(evaluation.corpus, task.shard)
        tokenizer.load_vocabulary()
        start_time = time.perf_counter()
        chunks = iter(ChunkStream(reader, tokenizer, evaluation.protocol))
        if task.shard.span is None and len(task.shard.files) == len(evaluation.corpus.files):
            chunks = evaluation.reject_empty_corpus(chunks)
        seconds = time.perf_counter() - start_time
        with (
            evaluation.scorer.open_session(evaluation.settings, evaluation.reference) as session,
            raise_gc_threshold(),
        ):
            chunk_scorer = ChunkScorer(session, journal, task.partition, progress_bar)
            aggregator = self.create_aggregator(session.scorer, session.precision)
            start_time = time.perf_counter()
            for chunk, batches in chunk_scorer.score_chunks(chunks):
                yield reduce_chunk(aggregator.aggregate_scores(chunk, batches))
            seconds += time.perf_counter() - start_time
            return ShardMetadata(
                identity=session.identity | tokenizer.identity(),
                measure=session.measure,
                precision=session.precision,
                drift=session.drift,
                corpus_nats=session.corpus_nats,
                notes=session.get_notes(),
                result_fields=session.result_fields,
                seconds=seconds,
                read_stats=reader.read_stats,
            )

    def _fetch_shard(
        self,
        task: ShardTask,
        completions: Iterator[None] | None,
        line_offset: int,
        progress_bar: ProgressBar | None,
    ) -> Generator[T, None, ShardMetadata]:
        """Wait for the worker if there is one, then read the shard's file or else score the shard here."""
        try:
            if completions:
                next(completions)
            if task.path and shard_file.is_complete(task.path):
                if progress_bar:
                    progress_bar.show_status("shards", task.shard.progress[1])
                metadata = yield from shard_file.read_shard(task.path)
            else:
                metadata = yield from self._score_and_store(task, progress_bar)
            errors = metadata.read_stats.skipped_records
            if errors and not self.evaluation.corpus.settings.skip_bad:  # stored by a run with --skip-bad
                raise errors[0].with_skip_hint()
        except BadRecordError as error:
            raise _add_line_offset(error, task, line_offset) from None
        errors = [_add_line_offset(error, task, line_offset) for error in errors]
        return replace(metadata, read_stats=replace(metadata.read_stats, skipped_records=errors))

    def _score_and_store(
        self, task: ShardTask, progress_bar: ProgressBar | None = None
    ) -> Generator[T, None, ShardMetadata]:
        """Score a shard, and write its journal and its file if `task` has paths for them."""
        journal = ScoreJournal(task.journal_directory) if task.journal_directory else None
        output_path = None if task.partition else task.path
        with (
            call_on_forced_exit(journal.commit) if journal else nullcontext(),
            journal.commit_on_error() if journal else nullcontext(),
            closing(self._score_unchanged_shard(task, journal, progress_bar)) as chunks,
        ):
            metadata = yield from (
                shard_file.write_shard(output_path, ShardResult(chunks)) if output_path else chunks
            )
        if journal and task.partition:
            journal.commit()
        elif journal and output_path and output_path.exists():
            shutil.rmtree(journal.directory, ignore_errors=True)
        return metadata

    def _score_unchanged_shard(
        self, task: ShardTask, journal: ScoreJournal | None, progress_bar: ProgressBar | None
    ) -> Generator[T, None, ShardMetadata]:
        """Run `score_shard`, and raise before the shard file is complete if its key is for other content."""
        with reject_input_changes(task.snapshots):
            return (yield from self.score_shard(task, journal, progress_bar))


def _create_partition_tasks(tasks: Sequence[ShardTask], worker_count: int) -> list[ShardTask]:
    """Partition the windows of each shard that is too large for an even load.

    Each partition task writes its scores to the shard's journal, so the shard's own task only aggregates them.
    """
    target_size = sum(task.shard.size for task in tasks) / (TASKS_PER_WORKER * worker_count)
    partitions = []
    for task in tasks:
        count = min(worker_count, math.ceil(task.shard.size / target_size))
        if task.journal_directory and count > 1:
            partitions += [replace(task, partition=(index, count)) for index in range(count)]
    return partitions


def _add_line_offset(error: BadRecordError, task: ShardTask, line_offset: int) -> BadRecordError:
    """Return `error` with its line counted from the start of the file instead of the shard."""
    if not line_offset:
        return error
    return BadRecordError(f"{task.shard.files[0].name}, line", line_offset + error.number, error.cause)
