"""Run one evaluation: reuse its stored result, or score its shards and accumulate them."""

import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from lmppl.data.sharding import create_single_shard
from lmppl.distributed.base import Launcher
from lmppl.distributed.factory import choose_launcher
from lmppl.metrics.accumulator import MetricAccumulator
from lmppl.metrics.result import Result
from lmppl.metrics.tables import ColumnTable, Row, as_rows, iter_slices
from lmppl.pipeline.chunk_reducer import ChunkReducer, get_row_levels
from lmppl.pipeline.evaluation import Evaluation
from lmppl.pipeline.evaluation_store import EvaluationStore
from lmppl.pipeline.shard_runner import ShardRunner
from lmppl.reporting.progress import open_progress_bar
from lmppl.storage.result_writer import ResultWriter
from lmppl.storage.shard_cache import ShardCache, ShardTask
from lmppl.utils.file_io import open_atomic_writer
from lmppl.utils.hashing import generate_unique_id, hash_files

RowSink = Callable[[ColumnTable], None]


def run_evaluation(
    evaluation: Evaluation,
    store: EvaluationStore | None,
    progress: bool,
    sink: RowSink | None = None,
    log_probs_path: Path | None = None,
    quiet: bool = False,
) -> Result:
    """Return the result from `store` if it is there, or else compute it.

    The rows that the `per` setting requests go to `sink`, or else to `Result.rows`. For a member of a mixture,
    each token's log-probability is written to `log_probs_path`.
    """
    rows: list[Row] = []
    sink, per = sink or (lambda table: rows.extend(as_rows(table))), evaluation.settings.per
    if store and (stored := store.finished.get(evaluation)):
        result = stored.result
        if per:
            from lmppl.storage.parquet import read_tables  # pyarrow is slow to import

            for table in read_tables(stored.get_rows_path(per), stored.columns):
                sink(table)
    else:
        result = _compute_result(evaluation, store, progress, sink, log_probs_path)
    for note in () if quiet else filter(None, [*result.notes, result.format_window_note()]):
        logging.getLogger("lmppl").warning("%s: %s", result.model, note)
    return replace(result, rows=rows)


def _compute_result(
    evaluation: Evaluation,
    store: EvaluationStore | None,
    progress: bool,
    sink: RowSink,
    log_probs_path: Path | None,
) -> Result:
    settings, config_hash, writer = evaluation.settings, None, None
    if store:
        config_hash = store.config_hashes[evaluation]
        levels = get_row_levels(evaluation, is_stored=True)
        writer = ResultWriter(store.directory, store.keys[evaluation], levels, settings.per)
    runner = ShardRunner(evaluation, partial(ChunkReducer, evaluation, is_stored=store is not None))
    accumulator = MetricAccumulator(settings.group_by)
    with ExitStack() as stack:
        launcher = stack.enter_context(choose_launcher(settings))
        tasks = _create_tasks(evaluation, store, config_hash, launcher, stack)
        progress_bar = stack.enter_context(open_progress_bar(evaluation.name, progress))
        start_time = time.perf_counter()
        log_probs_file = stack.enter_context(open_atomic_writer(log_probs_path)) if log_probs_path else None
        for shard in stack.enter_context(closing(runner.iter_results(tasks, launcher, progress_bar))):
            for stats in shard.chunks:
                accumulator.add_chunk(stats)
                if log_probs_file and stats.log_probs is not None:
                    log_probs_file.write(stats.log_probs.data)
                if writer:
                    writer.add(stats.tables, stats.identifiers)
                for table in iter_slices(stats.tables.get(settings.per or "", {})):
                    sink(table)
            metadata = shard.get_metadata()
            if writer:
                writer.skipped_writer.add(metadata.read_stats.skipped_records)
            accumulator.finish_shard(metadata)
        wall_seconds = time.perf_counter() - start_time if launcher.is_multiprocess else None
        result = evaluation.build_result(accumulator, wall_seconds)
    if store and writer:
        hashes = {
            "corpus": store.shard_cache.get_corpus_hash(evaluation.corpus) or generate_unique_id(),
            "shards": config_hash,
        }
        hashes |= {"log_probs": hash_files([log_probs_path])} if log_probs_path else {}
        store.add_result(evaluation, writer.finish(result, hashes, accumulator.passages))
        store.shard_cache.remove_stale_shards(tasks, keep_current=config_hash is not None and len(tasks) > 1)
    return result


def _create_tasks(
    evaluation: Evaluation,
    store: EvaluationStore | None,
    config_hash: str | None,
    launcher: Launcher,
    stack: ExitStack,
) -> list[ShardTask]:
    """Split the corpus into shards only if workers can divide them or a later run can reuse them."""
    if launcher.is_multiprocess:
        evaluation.corpus.materialize()
    elif not config_hash:
        return [ShardTask(create_single_shard(evaluation.corpus))]
    shards, has_journals = evaluation.plan_shards(), evaluation.scorer.is_resumable
    if not store:
        directory = tempfile.TemporaryDirectory(prefix="lmppl-", ignore_cleanup_errors=True)
        return ShardCache(Path(stack.enter_context(directory))).create_tasks(
            evaluation.corpus, shards, None, has_journals
        )
    tasks = store.shard_cache.create_tasks(evaluation.corpus, shards, config_hash, has_journals)
    if len(tasks) > 1:
        store.shard_cache.save_file_hashes()
    return tasks if launcher.is_multiprocess or len(tasks) > 1 else [replace(tasks[0], path=None)]
