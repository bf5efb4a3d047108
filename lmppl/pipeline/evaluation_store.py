"""Map the evaluations of a job to the keys of an output directory, and track which are finished."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from lmppl.metrics.result import Result
from lmppl.pipeline.evaluation import Evaluation
from lmppl.storage.output_directory import OutputDirectory
from lmppl.storage.shard_cache import ShardCache, compute_key
from lmppl.storage.stored_result import StoredResult
from lmppl.utils.hashing import generate_unique_id
from lmppl.utils.output_paths import to_local_path


class EvaluationStore:
    """Store each evaluation under a hash of its configuration and data, so that a stale result is never reused."""

    def __init__(self, directory: Path, evaluations: Sequence[Evaluation]) -> None:
        self.directory = to_local_path(directory)
        self.shard_cache = ShardCache(self.directory)
        self.config_hashes = {
            evaluation: self.shard_cache.compute_config_hash(evaluation.corpus, evaluation.get_shard_config())
            for evaluation in evaluations
        }
        self.keys = {evaluation: self._compute_result_key(evaluation) for evaluation in evaluations}
        self._output = OutputDirectory(self.directory)
        self._finished: dict[Evaluation, StoredResult] = {}

    @property
    def finished(self) -> Mapping[Evaluation, StoredResult]:
        """The stored result of each finished evaluation. `acquire_lock` reads those of earlier runs."""
        return self._finished

    @contextmanager
    def acquire_lock(self) -> Iterator[Self]:
        """Lock the directory against other runs, and read the results that it has."""
        with self.shard_cache.acquire_lock():
            self._output.prepare_run(set(self.keys.values()))
            for evaluation, key in self.keys.items():
                if stored := self._output.read_result(key):
                    self.add_result(evaluation, stored)
            yield self

    def add_result(self, evaluation: Evaluation, stored: StoredResult) -> None:
        """Mark `evaluation` as finished."""
        # `window_set_by` depends on the job's other models, and is in no key.
        if stored.result.window_set_by != evaluation.window_set_by:
            stored = replace(stored, result=replace(stored.result, window_set_by=evaluation.window_set_by))
            stored.write()
        self._finished[evaluation] = stored

    def get_log_probs_path(self, evaluation: Evaluation) -> Path:
        return self._output.get_log_probs_path(self.keys[evaluation])

    def get_status(self, evaluation: Evaluation) -> str:
        """Return "finished", "begun" or "new", without writing to the directory."""
        if self._output.has_result(self.keys[evaluation]):
            return "finished"
        tasks = self.shard_cache.create_tasks(
            evaluation.corpus,
            evaluation.plan_shards(),
            self.config_hashes[evaluation],
            evaluation.scorer.is_resumable,
        )
        paths = (path for task in tasks for path in (task.path, task.journal_directory) if path)
        return "begun" if any(path.exists() for path in paths) else "new"

    def write_summary(self, compared_results: Mapping[Evaluation, Result] | None = None) -> None:
        """List the finished evaluations in the summary, and move results of other jobs or settings to `earlier/`.

        `compared_results` have their comparisons, and are listed instead of the stored results.
        """
        for evaluation, compared in (compared_results or {}).items():
            self._finished[evaluation] = replace(self._finished[evaluation], result=compared)
        if self._finished:
            self._output.archive_other_results(self.keys.values(), set(self.config_hashes.values()))
            self._output.write_summary([self._finished[each] for each in self.keys if each in self._finished])

    def _compute_result_key(self, evaluation: Evaluation) -> str:
        """Hash everything that determines the stored files: the metrics, the file names and the requested rows."""
        corpus = evaluation.corpus
        return compute_key(
            self.config_hashes[evaluation] or generate_unique_id(),
            self.shard_cache.get_corpus_hash(corpus),
            [file.name for file in corpus.files],
            corpus.settings.skip_bad,
        )
