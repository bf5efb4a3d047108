"""The manifest of `lmppl filter`, which identifies the files that it wrote by their content."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import BinaryIO, Self

import xxhash

from lmppl.data.sources.filesystem import DataFile
from lmppl.errors import InputError
from lmppl.utils.output_paths import FILTER_MANIFEST_PATH

FORMAT_VERSION = 2  # version 1, of lmppl 0.2, is a list of names


@dataclass(frozen=True)
class FileContent:
    size: int
    xxh3_128: str
    version: str | None = None  # at a URL, the server's identifier of this content, which saves a download


@dataclass
class Manifest:
    # By relative path. While a run replaces its files, a name has both its previous and its next content.
    contents: dict[str, list[FileContent]] = field(default_factory=dict)
    # Names from version 1. Such a file may since have been replaced by a user's.
    unverified_names: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, file: DataFile) -> Self:
        """Read a manifest. A corrupt one is empty, so that no file counts as lmppl's."""
        with file.open() as stream:
            data = stream.read()
        try:
            stored = json.loads(data)
            if isinstance(stored, list):
                return cls({}, set(filter(_is_inside_directory, stored)))
            if (version := stored["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{file.name} has format version {version}. Upgrade lmppl.")
            contents = {
                name: [FileContent(**content) for content in contents]
                for name, contents in stored["files"].items()
                if _is_inside_directory(name)
            }
            return cls(contents)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return cls()

    def serialize(self) -> bytes:
        files = {name: list(map(vars, contents)) for name, contents in self.contents.items()}
        return json.dumps({"format_version": FORMAT_VERSION, "files": files}, indent=1).encode()

    def has_file(self, name: str, file: DataFile) -> bool:
        """Return True if `file` has a content that lmppl wrote under `name`."""
        candidates = [content for content in self.contents.get(name, ()) if content.size == file.size]
        if not candidates:
            return False
        if file.version and any(content.version == file.version for content in candidates):
            return True
        with file.open() as stream:
            return hash_stream(stream) in {content.xxh3_128 for content in candidates}


def hash_stream(stream: BinaryIO) -> str:
    return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]


def split_filter_outputs(files: list[DataFile]) -> tuple[list[DataFile], list[DataFile]]:
    """Return the user's files, and those that a manifest among `files` lists. The manifests are in neither."""
    marker = f"/{FILTER_MANIFEST_PATH}"
    files_by_path = {file.relative_path: file for file in files if not file.relative_path.endswith(marker)}
    outputs = []
    for manifest_file in (file for file in files if file.relative_path.endswith(marker)):
        manifest, directory = Manifest.read(manifest_file), manifest_file.relative_path.removesuffix(marker)
        for name in sorted(manifest.contents.keys() | manifest.unverified_names):
            file = files_by_path.get(f"{directory}/{name}")
            if file and (name in manifest.unverified_names or manifest.has_file(name, file)):
                outputs.append(files_by_path.pop(file.relative_path))
    return list(files_by_path.values()), outputs


def _is_inside_directory(name: str) -> bool:
    """Return True if `name` is relative and has no `..`. A manifest is untrusted, and its files may be removed."""
    path = PurePath(name)
    return not (path.anchor or ".." in path.parts or "\0" in name)
