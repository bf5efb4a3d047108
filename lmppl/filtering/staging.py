"""Output files that are complete but not yet visible. A run publishes them all at its end."""

import io
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from lmppl.data.sources.filesystem import open_filesystem
from lmppl.data.sources.manifest import FileContent, hash_stream
from lmppl.errors import LmpplError, summarize_error
from lmppl.utils.output_paths import FILTER_METADATA_DIRECTORY

STAGING_DIRECTORY = f"{FILTER_METADATA_DIRECTORY}/staging"
BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class StagedFile:
    name: str  # its final path, relative to the output directory
    staged_name: str  # its current one, whose extension no glob for data matches
    content: FileContent


@dataclass(frozen=True)
class StagingArea:
    """Workers get a copy of this."""

    directory: Path  # `STAGING_DIRECTORY` on a file system, which also contains the run's spools
    url: str | None  # of the output directory, if it is remote
    output_name: str  # of the output directory, for messages

    def stage_file(self, name: str, write_content: Callable[[BinaryIO], object]) -> StagedFile:
        """Pass `write_content` a stream for the future output file `name`."""
        path, description = self.directory / f"{uuid.uuid4().hex}.tmp", f"{self.output_name}/{name}"
        with _translate_write_errors(description):
            raw = _OutputFile(path, description)
        with io.BufferedWriter(raw, BUFFER_BYTES) as stream:
            write_content(stream)
            stream.flush()
            with _translate_write_errors(description):
                os.fsync(raw.fileno())
        with path.open("rb") as written:
            content = FileContent(path.stat().st_size, hash_stream(written))
        staged = StagedFile(name, f"{STAGING_DIRECTORY}/{path.name}", content)
        if self.url:
            with open_filesystem(f"{self.url}/{staged.staged_name}") as (filesystem, target):
                create_remote_parent(filesystem, target)
                filesystem.put_file(str(path), target)
            path.unlink()
        return staged


def create_remote_parent(filesystem: Any, path: str) -> None:
    # S3 has no directories, and makedirs would create a mistyped bucket.
    if "s3" not in filesystem.protocol:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)


class _OutputFile(io.FileIO):
    """Raises LmpplError, because a writer also reads, and an `OSError` would be attributed to its input."""

    def __init__(self, path: Path, description: str) -> None:
        super().__init__(path, "wb")
        self._description = description

    def write(self, data: Any) -> int:
        with _translate_write_errors(self._description):
            return super().write(data)


@contextmanager
def _translate_write_errors(description: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LmpplError(
            f"Can't write {description}: {error.strerror or summarize_error(error)}. "
            "Check the free space, quota and permissions there, and rerun; the scores are stored."
        ) from None
