"""Read each record's `--group-by` value. This pass runs no model, so stored scores serve any grouping."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lmppl.data.corpus import Corpus
from lmppl.data.reader import CorpusReader
from lmppl.data.snapshots import reject_input_changes
from lmppl.distributed.base import Launcher
from lmppl.distributed.local import LocalLauncher
from lmppl.errors import InputError
from lmppl.filtering.positions import compute_positions, locate_documents
from lmppl.filtering.spool import Spool, create_rows
from lmppl.metrics.groups import MAX_GROUPS
from lmppl.pipeline.evaluation import Evaluation
from lmppl.storage.shard_cache import ShardTask
from lmppl.windowing.protocols import Protocol

GROUP_DTYPE = np.dtype([("position", np.int64), ("group", np.int64)])
BATCH_DOCUMENTS = 256


@dataclass
class RecordGroups:
    spool: Spool  # of `GROUP_DTYPE`, whose `group` is an index into `labels`
    labels: list[Any]  # in order of first appearance


def read_groups(
    evaluation: Evaluation,
    field: str,
    tasks: Sequence[ShardTask],
    launcher: Launcher,
    scratch_directory: Path,
) -> RecordGroups:
    """Return the value of `field` for each record of `tasks`."""
    # The scoring pass reports bad records, with their line numbers in the whole file.
    settings = evaluation.corpus.settings.model_copy(update={"skip_bad": True})
    corpus = evaluation.corpus.with_settings(settings, [field])
    read_shard = _ShardGroupReader(corpus, evaluation.protocol, field, scratch_directory)
    indices: dict[Any, int] = {}

    def iter_blocks() -> Iterator[np.ndarray]:
        record_offset = 0  # records of the shard's file in earlier shards
        for task, (groups, record_count) in zip(tasks, map_tasks(tasks), strict=True):
            record_offset = record_offset if task.shard.is_continuation else 0
            corpus_indices = _index_labels(groups.labels, indices, field)
            for rows in groups.spool.iter_blocks():
                positions = rows["position"] + record_offset
                yield create_rows(GROUP_DTYPE, position=positions, group=corpus_indices[rows["group"]])
            record_offset += record_count
            groups.spool.path.unlink()

    with (launcher if len(tasks) > 1 else LocalLauncher()).start_workers(read_shard, None) as map_tasks:
        return RecordGroups(Spool.write(scratch_directory, GROUP_DTYPE, iter_blocks()), list(indices))


class _ShardGroupReader:
    def __init__(self, corpus: Corpus, protocol: Protocol, field: str, scratch_directory: Path) -> None:
        self.corpus, self.protocol, self.field = corpus, protocol, field
        self.scratch_directory = scratch_directory
        self.file_indices = {file.name: index for index, file in enumerate(corpus.files)}

    def __call__(self, task: ShardTask) -> tuple[RecordGroups, int]:
        """Return the groups of one shard, and its record count."""
        reader, indices = CorpusReader(self.corpus, task.shard), dict[Any, int]()

        def iter_blocks() -> Iterator[np.ndarray]:
            documents = self.protocol.iter_documents(reader)
            while batch := list(islice(documents, BATCH_DOCUMENTS)):
                labels = [_to_label(document.get_field(self.field)) for document in batch]
                positions = compute_positions(locate_documents(batch), self.file_indices)
                yield create_rows(
                    GROUP_DTYPE, position=positions, group=_index_labels(labels, indices, self.field)
                )

        with reject_input_changes(task.snapshots):
            spool = Spool.write(self.scratch_directory, GROUP_DTYPE, iter_blocks())
        return RecordGroups(spool, list(indices)), reader.read_stats.record_count


def _to_label(value: Any) -> Any:
    """Return a hashable JSON value that equals itself, as `lmppl score --group-by` does."""
    return value if isinstance(value, str | int | float | None) and value == value else str(value)


def _index_labels(labels: list[Any], indices: dict[Any, int], field: str) -> np.ndarray:
    """Return the index of each of `labels`, and add the new ones to `indices`."""
    result = np.array([indices.setdefault(label, len(indices)) for label in labels], np.int64)
    if len(indices) > MAX_GROUPS:
        raise InputError(f"--group-by {field!r} has over {MAX_GROUPS:,} values. Name a field with fewer.")
    return result
