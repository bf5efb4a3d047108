"""Name shard files by a hash of their inputs, so that a finished shard is reused and a stale one is not."""

import errno
import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from lmppl.data.corpus import Corpus, get_file_version
from lmppl.data.sharding import Shard
from lmppl.data.snapshots import FileSnapshot, get_stat_key
from lmppl.data.sources.filesystem import DataFile
from lmppl.data.sources.sidecars import list_with_sidecars
from lmppl.errors import InputError
from lmppl.storage.stored_result import KEY_GLOB, write_text
from lmppl.utils.hashing import generate_unique_id
from lmppl.utils.host import map_in_threads
from lmppl.utils.output_paths import JOURNALS_DIRECTORY, LOCK_FILENAME, SHARDS_DIRECTORY


@dataclass(frozen=True)
class ShardTask:
    """A shard to score, and the paths of its outputs."""

    shard: Shard
    path: Path | None = None  # of its file, once it is finished
    journal_directory: Path | None = None  # holds its scores until then
    partition: tuple[int, int] | None = None  # (index, count): score only this partition of its windows
    snapshots: tuple[FileSnapshot, ...] = ()  # of its files, as they were when `path` was computed


class ShardCache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.get_corpus_hash = cache(self._compute_corpus_hash)
        self._hashes_path = directory / SHARDS_DIRECTORY / "hashes.json"
        self._stored_hashes: dict[str, str] = {}  # the hash of each file, by its size and times
        with suppress(OSError, ValueError, TypeError):
            self._stored_hashes = dict(json.loads(self._hashes_path.read_bytes()))
        self._current_hashes: dict[str, str] = {}
        self._snapshots: dict[DataFile, FileSnapshot] = {}

    def _compute_corpus_hash(self, corpus: Corpus) -> str | None:
        return corpus.compute_hash(self._get_file_version)

    def _get_file_version(self, file: DataFile) -> str | None:
        """Return the file's hash, which is recomputed only if its size or times have changed."""
        if file not in self._snapshots:
            stat_key = get_stat_key(file)
            version = self._stored_hashes.get(stat_key or "") or get_file_version(file)
            self._snapshots[file] = FileSnapshot(file, stat_key, version)
            if stat_key and version:
                self._current_hashes[stat_key] = version
        return self._snapshots[file].version

    def take_snapshots(self, files: Sequence[DataFile]) -> None:
        """Record the current state of `files`, which `create_tasks` then puts into `ShardTask.snapshots`."""
        list(map_in_threads(self._get_file_version, files))

    def compute_config_hash(
        self, corpus: Corpus, config: Sequence[Any] | None, *extra_values: Any
    ) -> str | None:
        """Hash `config`, which with the data determines the shard files. Return None if they can't be reused."""
        return compute_key(*config, extra_values) if config and self.get_corpus_hash(corpus) else None

    def create_tasks(
        self, corpus: Corpus, shards: Sequence[Shard], config_hash: str | None, has_journals: bool
    ) -> list[ShardTask]:
        """Create a task for each of `shards`. Without `config_hash`, their keys are unique to this run."""
        name, tasks = config_hash or compute_key(generate_unique_id()), []
        for index, shard in enumerate(shards):
            files = list_with_sidecars(shard.files)
            content = config_hash and (
                [(file.name, self._get_file_version(file)) for file in files] or self.get_corpus_hash(corpus)
            )
            key = compute_key(name, content or index, shard.span)
            journal = self.directory / JOURNALS_DIRECTORY / key if has_journals else None
            snapshots = tuple(self._snapshots[file] for file in files if file in self._snapshots)
            path = self.directory / SHARDS_DIRECTORY / name / f"{key}.zst"
            tasks.append(ShardTask(shard, path, journal, snapshots=snapshots))
        return tasks

    def save_file_hashes(self) -> None:
        if self._current_hashes != self._stored_hashes:
            write_text(self._hashes_path, json.dumps(self._current_hashes))
            self._stored_hashes = dict(self._current_hashes)

    def remove_stale_shards(self, tasks: Sequence[ShardTask], keep_current: bool) -> None:
        """Remove journals and outdated shard files, and without `keep_current` also the files of `tasks`."""
        current_paths = {task.path for task in tasks if keep_current}
        for directory in {task.path.parent for task in tasks if task.path}:
            for path in set(directory.glob(f"*{KEY_GLOB}.zst")) - current_paths:
                path.unlink(missing_ok=True)
            _remove_if_empty(directory, directory.parent)
        for task in tasks:
            if task.journal_directory:
                shutil.rmtree(task.journal_directory, ignore_errors=True)
        _remove_if_empty(self.directory / JOURNALS_DIRECTORY)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory against other runs. The OS releases the lock when the process exits."""
        import filelock

        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            # The workers of a killed run may hold the lock until they exit.
            lock = filelock.FileLock(self.directory / LOCK_FILENAME).acquire(timeout=1)
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing to {self.directory}. Wait, or use another directory."
            ) from None
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise
            raise InputError(f"Can't store results in {self.directory}: {error.strerror}.") from None
        with lock:
            yield


def compute_key(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _remove_if_empty(*directories: Path) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()
