"""Detect that an input file has changed since its content was hashed."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from lmppl.data.corpus import get_file_version
from lmppl.data.sources.filesystem import DataFile, fetch_remote_version
from lmppl.errors import InputError, LmpplError
from lmppl.utils.hashing import compute_short_hash


@dataclass(frozen=True)
class FileSnapshot:
    """The state of a file when the keys of its stored scores were computed."""

    file: DataFile
    stat_key: str | None  # from `get_stat_key`, taken before `version`
    version: str | None  # the hash of a local file, or the identifier that its server reports

    def is_current(self) -> bool:
        """Return True if the file still has this content. A local file is hashed only if its times differ."""
        if not self.file.is_local:
            # A listing and a request for one file may differ in whether they quote an ETag.
            return not self.version or (
                str(fetch_remote_version(self.file)).replace('"', "") == self.version.replace('"', "")
            )
        try:
            if os.path.getsize(self.file.location or "") != self.file.size:  # shards were planned by size
                return False
            if not (stat_key := get_stat_key(self.file)):
                return get_file_version(self.file) == self.version
            return stat_key == self.stat_key or _hash_stable_file(self.file, stat_key) == self.version
        except FileNotFoundError:
            return False


@contextmanager
def reject_input_changes(snapshots: Sequence[FileSnapshot]) -> Iterator[None]:
    """Raise InputError unless each file matches its snapshot from entry to exit.

    On exit, that error replaces any other that the change may have caused, such as a parse error.
    """
    modification_times = [_get_modification_time(snapshot.file) for snapshot in snapshots]

    def check_files() -> None:
        for snapshot, modification_time in zip(snapshots, modification_times, strict=True):
            # The time reveals a change that was reverted in between.
            if _get_modification_time(snapshot.file) != modification_time or not snapshot.is_current():
                raise create_input_changed_error(snapshot.file.name) from None

    check_files()
    try:
        yield
    except LmpplError:
        check_files()
        raise
    check_files()


def create_input_changed_error(name: str) -> InputError:
    return InputError(f"{name} changed during the run. Rerun when nothing writes to it, or use a copy.")


def get_stat_key(file: DataFile) -> str | None:
    """Hash a local file's size and times. Return None if it changed within the timestamp resolution."""
    if not (file.is_local and file.location):
        return None
    stat = os.stat(file.location)
    resolution = 0.05 if stat.st_ctime_ns % 10**9 else 2.0
    if time.time() - stat.st_ctime <= resolution:
        return None
    return compute_short_hash(ascii([file.location, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]))


@lru_cache(maxsize=16)
def _hash_stable_file(file: DataFile, stat_key: str) -> str | None:
    """Hash `file` once for each `stat_key`, instead of once for each of its shards."""
    return get_file_version(file)


def _get_modification_time(file: DataFile) -> int | None:
    try:
        return os.stat(file.location).st_mtime_ns if file.location and file.is_local else None
    except FileNotFoundError:
        return None
