"""Run `lmppl filter`: score the records, select among them, stage the output files, and publish those."""

from collections.abc import Sequence
from itertools import chain, groupby
from operator import methodcaller
from pathlib import Path

import numpy as np

from lmppl.config.filter_settings import FilterSettings
from lmppl.config.job import Job
from lmppl.data.snapshots import FileSnapshot, create_input_changed_error
from lmppl.distributed.base import Launcher
from lmppl.distributed.factory import choose_launcher, count_default_workers
from lmppl.distributed.local import LocalLauncher
from lmppl.filtering.destination import FilterDestination
from lmppl.filtering.groups import read_groups
from lmppl.filtering.plan import FilterPlan, plan_filter
from lmppl.filtering.ranking import RECORD_DTYPE, rank_records
from lmppl.filtering.result import FilterResult
from lmppl.filtering.scores import SHARD_FORMAT, score_records
from lmppl.filtering.selection import RecordSelector
from lmppl.filtering.spool import Spool
from lmppl.filtering.staging import StagedFile, StagingArea
from lmppl.filtering.writer import FileWriter, WriteTask, find_file_rows, get_field_types
from lmppl.storage.shard_cache import ShardCache, ShardTask
from lmppl.storage.skipped_records import SkippedRecordWriter
from lmppl.utils.host import map_in_threads

SKIPPED_FILENAME = "skipped.jsonl"


def run_filter(
    job: Job, settings: FilterSettings, destination: FilterDestination, progress: bool, may_fork: bool
) -> FilterResult:
    """Filter the corpus of `job`. `may_fork` allows worker processes that the settings do not request."""
    plan = plan_filter(job, settings)
    result = FilterResult(
        destination.name,
        len(plan.corpus.files),
        max_unknown_share=settings.max_unknown_share,
        ranked_by=plan.metric,
        limit=plan.limit,
    )
    output_names, shard_cache = plan.list_output_names(), ShardCache(destination.work_directory)
    destination.check_outputs(output_names, plan.input_locations, settings.overwrite)
    worker_count = count_default_workers(
        [each.scorer for each in plan.evaluations], sum(file.size or 0 for file in plan.corpus.files)
    )
    with (
        shard_cache.acquire_lock(),
        choose_launcher(plan.evaluations[0].settings, worker_count if may_fork else 1) as launcher,
        destination.open_staging_area() as staging_area,
    ):
        shard_cache.take_snapshots(plan.corpus.files)  # every pass must read the same content
        config_hashes = [
            shard_cache.compute_config_hash(
                each.corpus, each.get_shard_config(), SHARD_FORMAT, each.protocol.measures_text
            )
            for each in plan.evaluations
        ]
        tasks = [
            shard_cache.create_tasks(each.corpus, each.plan_shards(), config_hash, each.scorer.is_resumable)
            for each, config_hash in zip(plan.evaluations, config_hashes, strict=True)
        ]
        shard_cache.save_file_hashes()
        run = _FilterRun(plan, settings, launcher, staging_area, result)
        kept_records = run.select_records(tasks, destination.work_directory / SKIPPED_FILENAME, progress)
        staged_files = run.stage_files(tasks[0], kept_records)
        _check_inputs(tasks[0])
        # The directory may have changed during a long run.
        previous = destination.check_outputs(output_names, plan.input_locations, settings.overwrite)
        result.removed_files = destination.publish_files(staged_files, previous)
        for model_tasks, config_hash in zip(tasks, config_hashes, strict=True):
            shard_cache.remove_stale_shards(model_tasks, keep_current=config_hash is not None)
    result.ignored_files = plan.corpus.ignored_files
    result.other_files = destination.list_other_files({file.name for file in staged_files})
    return result


class _FilterRun:
    """The passes over the corpus. Each adds its counts to `result`."""

    def __init__(
        self,
        plan: FilterPlan,
        settings: FilterSettings,
        launcher: Launcher,
        staging_area: StagingArea,
        result: FilterResult,
    ) -> None:
        self.plan, self.settings, self.launcher = plan, settings, launcher
        self.staging_area, self.result = staging_area, result

    def select_records(
        self, tasks: Sequence[Sequence[ShardTask]], skipped_path: Path, progress: bool
    ) -> Spool:
        """Return the records to keep. `tasks` has the shards of each evaluation."""
        plan, field, directory = self.plan, self.settings.group_by, self.staging_area.directory
        # Groups are read first, so that a wrong field name fails before the scoring.
        groups = (
            read_groups(plan.evaluations[0], field, tasks[0], self.launcher, directory) if field else None
        )
        scores = self._score_records(tasks, skipped_path, progress)
        records = rank_records(plan.metric, scores, groups.spool if groups else None, directory)
        labels = groups.labels if groups else []
        selector = RecordSelector(records, max(1, len(labels)), self.settings, directory)
        kept_records = Spool.write(directory, RECORD_DTYPE, selector.select_records())
        self._summarize_selection(selector, labels)
        return kept_records

    def stage_files(self, shard_tasks: Sequence[ShardTask], kept_records: Spool) -> list[StagedFile]:
        """Write every output file. The files that share a shard form one task."""
        plan, files = self.plan, self.plan.corpus.files
        rows = dict(zip(files, find_file_rows(kept_records, len(files)), strict=True))
        tasks = [
            [
                WriteTask(snapshot, plan.get_output_name(snapshot.file), rows[snapshot.file])
                for snapshot in snapshots
            ]
            for snapshots, _ in groupby(task.snapshots for task in shard_tasks)
        ]
        writer = FileWriter(
            plan.corpus.settings,
            plan.evaluations[0].splits_by_line,
            plan.added_fields,
            plan.may_drop_records,
            kept_records,
            self.staging_area,
        )
        with (self.launcher if len(tasks) > 1 else LocalLauncher()).start_workers(writer, None) as map_tasks:
            staged_files = list(chain.from_iterable(map_tasks(tasks)))
        if plan.saved_dataset:
            metadata_files = plan.saved_dataset.create_metadata_files(
                staged_files, get_field_types(plan.added_fields)
            )
            for name, content in metadata_files.items():
                staged_files.append(self.staging_area.stage_file(name, methodcaller("write", content)))
        return staged_files

    def _score_records(
        self, tasks: Sequence[Sequence[ShardTask]], skipped_path: Path, progress: bool
    ) -> list[Spool]:
        """Return the scores of each evaluation, and list the records that the first one skips."""
        spools, skipped_writer = list[Spool](), SkippedRecordWriter(skipped_path)
        for evaluation, model_tasks in zip(self.plan.evaluations, tasks, strict=True):
            writer = None if spools else skipped_writer
            scores = score_records(
                evaluation, model_tasks, self.launcher, self.staging_area.directory, writer, progress
            )
            if writer and scores.read_stats.skipped_count:
                self.result.skipped_records = scores.read_stats.skipped_count
                self.result.skipped_file = str(skipped_path)
            spools.append(scores.spool)
            if self.plan.metric == "bits_per_byte_difference":  # so that two models are never in memory
                evaluation.scorer.release()
        skipped_writer.finish()
        return spools

    def _summarize_selection(self, selector: RecordSelector, labels: Sequence[object]) -> None:
        result, stats = self.result, selector.stats
        result.records, result.kept = int(stats.record_counts.sum()), int(stats.kept_counts.sum())
        result.dropped = result.records - result.kept
        result.unscored = result.records - int(stats.scored_counts.sum())
        result.unknown_records = int((stats.scored_counts - stats.ranked_counts).sum())
        result.percentiles = selector.compute_percentiles()
        result.kept_range = _to_range(
            np.fmin.reduce(stats.min_kept_ranks), np.fmax.reduce(stats.max_kept_ranks)
        )
        if selector.lowest_bounds is not None and result.kept and not labels:
            result.cutoff = float(selector.lowest_bounds["rank"][0, 0])
        result.groups = [
            {
                "group": label,
                "records": int(stats.record_counts[index]),
                "kept": int(stats.kept_counts[index]),
                "kept_range": _to_range(stats.min_kept_ranks[index], stats.max_kept_ranks[index]),
            }
            for index, label in enumerate(labels)
        ]


def _to_range(low: float, high: float) -> tuple[float, float] | None:
    return None if np.isnan(low) else (float(low), float(high))


def _check_inputs(tasks: Sequence[ShardTask]) -> None:
    """Raise InputError if a file has changed since it was copied."""
    snapshots = list(dict.fromkeys(chain.from_iterable(task.snapshots for task in tasks)))
    for snapshot, is_current in zip(
        snapshots, map_in_threads(FileSnapshot.is_current, snapshots), strict=True
    ):
        if not is_current:
            raise create_input_changed_error(snapshot.file.name)
