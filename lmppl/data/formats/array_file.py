"""Reading arrays at byte offsets of a file, in constant memory."""

import io
import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from lmppl.data.sources.filesystem import DataFile
from lmppl.errors import InputError
from lmppl.utils.file_io import BLOCK_BYTES, detect_compression, open_bytes, read_bytes


class ArrayFile:
    """An open binary file. A local one is memory-mapped. Unless `is_seekable`, offsets must not decrease."""

    def __init__(self, name: str, stream: BinaryIO, is_seekable: bool) -> None:
        self.name, self._stream, self._is_seekable = name, stream, is_seekable
        self._can_map = is_seekable and isinstance(getattr(stream, "raw", None), io.FileIO)
        self._offset = 0  # of a stream that is not seekable

    def read_array(self, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
        """Return `count` values from the byte `offset`."""
        size = count * dtype.itemsize
        data = self._map_bytes(offset, size) if self._can_map and size else self.read_bytes(offset, size)
        if len(data) < size:
            raise InputError(
                f"{self.name} is truncated: it ends before byte {offset + size:,}. Copy it again."
            )
        return np.frombuffer(data, dtype)

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes from `offset`."""
        if self._is_seekable:
            self._stream.seek(offset)
        else:
            for skipped in range(self._offset, offset, BLOCK_BYTES):
                read_bytes(self._stream, min(BLOCK_BYTES, offset - skipped), self.name)
        self._offset = offset + size
        return read_bytes(self._stream, size, self.name)

    def _map_bytes(self, offset: int, size: int) -> bytes:
        """Map only the requested range, and unmap it: the pages of a whole-file map would count toward RSS."""
        padding = offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(
                self._stream.fileno(), padding + size, access=mmap.ACCESS_READ, offset=offset - padding
            )
        except (ValueError, OSError):  # the range is past the end, or the file system does not support mmap
            return self.read_bytes(offset, size)
        self._stream.seek(offset + size)  # progress is estimated from this position
        with pages:
            return pages[padding:]


def is_seekable(file: DataFile) -> bool:
    """Return True if a reader can start at any offset."""
    return file.size is not None and file.has_random_access and not detect_compression(file.name)


@contextmanager
def open_seekable_file(file: DataFile) -> Iterator[tuple[ArrayFile, int]]:
    """Yield `file` for random access, and its size. One that is not seekable is copied to a temporary file."""
    with open_bytes(file.name, file.open()) as stream:
        if is_seekable(file):
            yield ArrayFile(file.name, stream, True), file.size or 0
            return
        with tempfile.TemporaryFile(prefix="lmppl-") as copy:
            while block := read_bytes(stream, BLOCK_BYTES, file.name):
                copy.write(block)
            copy.flush()
            yield ArrayFile(file.name, copy, True), copy.tell()
