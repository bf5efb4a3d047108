"""Manage the results in an output directory by key: read them, archive stale ones, and write the summary."""

import json
import logging
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from lmppl.metrics.tables import to_strict_json
from lmppl.storage.stored_result import (
    FORMAT_VERSION,
    KEY_GLOB,
    CorruptFileError,
    StoredResult,
    check_summary,
    get_details_path,
    write_text,
)
from lmppl.utils.hashing import hash_files
from lmppl.utils.output_paths import (
    DETAILS_DIRECTORY,
    EARLIER_DIRECTORY,
    LOG_PROBS_DIRECTORY,
    RESULT_DIRECTORIES,
    ROW_DIRECTORIES,
    SHARDS_DIRECTORY,
    SUMMARY_FILENAME,
)


@dataclass(frozen=True)
class OutputDirectory:
    """The caller of a method that writes must hold the directory's lock, which `ShardCache` acquires."""

    path: Path

    @property
    def _archive_path(self) -> Path:
        return self.path / EARLIER_DIRECTORY

    def get_log_probs_path(self, key: str) -> Path:
        return self.path / LOG_PROBS_DIRECTORY / f"{key}.f8"

    def has_result(self, key: str) -> bool:
        """Return True if `key` has a result, current or archived. Its files are not validated."""
        return any(get_details_path(path, key).exists() for path in (self.path, self._archive_path))

    def prepare_run(self, keys: Collection[str]) -> None:
        """Validate the summaries, delete a killed run's temporary files, and restore `keys` from the archive."""
        check_summary(self.path)
        check_summary(self._archive_path)
        for subdirectory in RESULT_DIRECTORIES:
            for temporary_file in (self.path / subdirectory).glob(f".[0-9]*.{KEY_GLOB}.*"):
                temporary_file.unlink()
        _move_results(keys, self._archive_path, self.path)

    def read_result(self, key: str) -> StoredResult | None:
        """Return the result of `key`, or None if any of its files is missing or corrupt."""
        if not (get_details_path(self.path, key).exists() and (stored := _try_read_result(self.path, key))):
            return None
        log_probs_path = self.get_log_probs_path(key)
        log_probs_hash = hash_files([log_probs_path]) if log_probs_path.exists() else None
        if stored.metadata.get("log_probs") != log_probs_hash:
            return None
        from lmppl.storage.parquet import is_complete  # pyarrow is slow to import

        has_all_rows = all(is_complete(self.path / name) for name in stored.metadata["files"].values())
        return stored if has_all_rows else None

    def archive_other_results(self, keys: Collection[str], config_hashes: Collection[str | None]) -> None:
        """Move all results except `keys` to the archive. Delete their shard files, except under `config_hashes`."""
        stale_keys = {path.stem for path in (self.path / DETAILS_DIRECTORY).glob(f"{KEY_GLOB}.json")}
        stale_keys -= set(keys)
        if stale_keys:
            logging.getLogger("lmppl").warning(
                "%d stored results are not part of this run. They are kept in %s.",
                len(stale_keys),
                self._archive_path,
            )
        for key in stale_keys:
            stored = _try_read_result(self.path, key)
            config_hash = str(stored and stored.metadata.get("shards"))
            # The hash comes from a file, so it is validated before it is used in a path.
            if config_hash not in config_hashes and re.fullmatch(KEY_GLOB, config_hash):
                shutil.rmtree(self.path / SHARDS_DIRECTORY / config_hash, ignore_errors=True)
        _move_results(stale_keys, self.path, self._archive_path)
        if (details_directory := self._archive_path / DETAILS_DIRECTORY).is_dir():
            paths = sorted(details_directory.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime_ns)
            archived = (_try_read_result(self._archive_path, path.stem) for path in paths)
            OutputDirectory(self._archive_path).write_summary(list(filter(None, archived)))

    def write_summary(self, stored: Sequence[StoredResult]) -> None:
        """List `stored` in the summary, and give the row files of each level one schema."""
        from lmppl.storage.parquet import unify_schemas  # pyarrow is slow to import

        for subdirectory in ROW_DIRECTORIES:
            unify_schemas(self.path / subdirectory)
        summary = {
            "format_version": FORMAT_VERSION,
            "results": [entry.to_summary_entry() for entry in stored],
        }
        write_text(self.path / SUMMARY_FILENAME, json.dumps(to_strict_json(summary), indent=2, default=str))


def _try_read_result(directory: Path, key: str) -> StoredResult | None:
    try:
        return StoredResult.read(directory, key)
    except CorruptFileError:
        return None


def _move_results(keys: Collection[str], source: Path, destination: Path) -> None:
    for subdirectory in RESULT_DIRECTORIES:
        for file in (source / subdirectory).glob("*"):
            if file.stem in keys:
                (destination / subdirectory).mkdir(parents=True, exist_ok=True)
                file.replace(destination / subdirectory / file.name)
