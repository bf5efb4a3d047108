"""The file operations on an output directory, which is local or at a URL. Names are relative POSIX paths."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lmppl.data.sources.filesystem import DataFile, fetch_remote_version, open_filesystem
from lmppl.errors import InputError, redact_credentials
from lmppl.filtering.staging import create_remote_parent
from lmppl.utils.host import map_in_threads


class OutputDirectory(ABC):
    @abstractmethod
    def find_files(self, names: Iterable[str]) -> dict[str, DataFile]:
        """Return those of `names` that exist as files, with their current size and version."""

    @abstractmethod
    def iter_visible_names(self) -> Iterator[str]:
        """Yield the names of all files that are not hidden."""

    @abstractmethod
    def move_file(self, source: str, target: str) -> None:
        """Rename `source`, replacing any `target`."""

    @abstractmethod
    def remove_file(self, name: str) -> None:
        """Remove a file, and each parent directory that becomes empty."""

    def check_path(self, name: str, removable_names: set[str]) -> None:  # noqa: B027
        """Raise InputError if a file can't have `name` once `removable_names` are removed."""


class LocalDirectory(OutputDirectory):
    def __init__(self, root: Path) -> None:
        self.root = root

    def find_files(self, names: Iterable[str]) -> dict[str, DataFile]:
        paths = {name: self.root / name for name in names}
        return {
            name: DataFile(str(path), str(path), name, path.stat().st_size)
            for name, path in paths.items()
            if path.is_file()
        }

    def iter_visible_names(self) -> Iterator[str]:
        for directory, subdirectories, names in self.root.walk():
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            paths = (directory / name for name in sorted(names) if not name.startswith("."))
            yield from (path.relative_to(self.root).as_posix() for path in paths if not path.is_dir())

    def move_file(self, source: str, target: str) -> None:
        (self.root / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self.root / source, self.root / target)  # a subdirectory may be on another file system

    def remove_file(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                os.rmdir(self.root / parent)

    def check_path(self, name: str, removable_names: set[str]) -> None:
        path = self.root / name
        if path.exists() and not path.is_file():
            raise InputError(f"Can't write {path}: it is a directory or a device. Choose another output.")
        for parent in Path(name).parents[:-1]:
            if (self.root / parent).is_file() and parent.as_posix() not in removable_names:
                raise InputError(
                    f"Can't write {path}: {self.root / parent} is a file. Choose another output."
                )


class RemoteDirectory(OutputDirectory):
    def __init__(self, url: str) -> None:
        self.url = url

    def find_files(self, names: Iterable[str]) -> dict[str, DataFile]:
        sizes = self._list_sizes()

        def create_file(name: str) -> DataFile:
            file = DataFile(url := f"{self.url}/{name}", redact_credentials(url), name, sizes[name])
            return replace(file, version=fetch_remote_version(file))

        return {file.relative_path: file for file in map_in_threads(create_file, sizes.keys() & names)}

    def iter_visible_names(self) -> Iterator[str]:
        return (name for name in sorted(self._list_sizes()) if "/." not in f"/{name}")

    def move_file(self, source: str, target: str) -> None:
        with open_filesystem(self.url) as (filesystem, root):
            create_remote_parent(filesystem, f"{root}/{target}")
            # `mv` would expand a name such as a[1].jsonl as a glob.
            filesystem.cp_file(f"{root}/{source}", f"{root}/{target}")
            filesystem.rm_file(f"{root}/{source}")

    def remove_file(self, name: str) -> None:
        with open_filesystem(f"{self.url}/{name}") as (filesystem, path), suppress(FileNotFoundError):
            filesystem.rm_file(path)

    def remove_files_below(self, directory: str) -> None:
        names = [name for name in self._list_sizes() if name.startswith(f"{directory}/")]
        list(map_in_threads(self.remove_file, names))

    def _list_sizes(self) -> dict[str, int]:
        with open_filesystem(self.url) as (filesystem, root):
            infos = filesystem.find(root, detail=True)
        return {path.removeprefix(root).lstrip("/"): info["size"] for path, info in infos.items()}
