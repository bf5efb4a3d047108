"""Splitting a corpus into shards. Boundaries depend only on the data, not on the number of workers."""

import io
import zlib
from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import BinaryIO

from lmppl.data.corpus import Corpus
from lmppl.data.formats.array_file import is_seekable
from lmppl.data.formats.detection import detect_format
from lmppl.data.formats.json_records import is_json_lines
from lmppl.data.formats.registry import FORMAT_HANDLERS
from lmppl.data.sources.filesystem import DataFile
from lmppl.data.sources.sidecars import is_token_file
from lmppl.utils.file_io import BLOCK_BYTES, open_bytes, read_bytes
from lmppl.utils.text_decoding import read_blocks, resolve_encoding

SHARDS_PER_FILE = 64  # within these bounds on a shard's size
MIN_SHARD_BYTES, MAX_SHARD_BYTES = 2 << 20, 64 << 20
MIN_SHARD_RECORDS, MAX_SHARD_RECORDS = 1 << 11, 1 << 16
MAX_UNGROUPED_FILES = 256  # in a corpus with more, small files share a shard
FILES_PER_SHARD = 256  # on average, and at most four times as many


@dataclass(frozen=True)
class Shard:
    """One or more complete files, a byte range of one file, or a range of in-memory records."""

    files: tuple[DataFile, ...]
    span: tuple[int, int] | None = None  # the byte range or the record range
    progress: tuple[float, float] = (0.0, 1.0)  # the corpus fraction at its start and at its end

    @property
    def size(self) -> int:
        return 1 + (self.span[1] - self.span[0] if self.span else sum(file.size or 0 for file in self.files))

    @property
    def is_continuation(self) -> bool:
        """Return True if the shard starts after the first byte or record."""
        return bool(self.span and self.span[0])


def create_single_shard(corpus: Corpus) -> Shard:
    return Shard(tuple(corpus.files))


def split_into_shards(corpus: Corpus, by_line: bool) -> list[Shard]:
    """Split `corpus`. `by_line` is True if each line of a text file is a document."""
    if isinstance(corpus.records, list | tuple) or (
        isinstance(corpus.records, Sized) and hasattr(corpus.records, "select")
    ):
        shards = [
            Shard((), span)
            for span in _split_range(len(corpus.records), MIN_SHARD_RECORDS, MAX_SHARD_RECORDS)
        ]
    else:
        shards = list(_iter_file_shards(corpus, by_line))
    if len(shards) < 2:
        return [create_single_shard(corpus)]
    total, offset = sum(shard.size for shard in shards), 0
    return [replace(s, progress=(offset / total, (offset := offset + s.size) / total)) for s in shards]


def _split_range(size: int, min_size: int, max_size: int) -> list[tuple[int, int]]:
    count = max(1, size // min(max(size // SHARDS_PER_FILE, min_size), max_size))
    return list(pairwise(size * index // count for index in range(count + 1)))


def _iter_file_shards(corpus: Corpus, by_line: bool) -> Iterator[Shard]:
    small_files: list[DataFile] = []
    size = 0
    for file in corpus.files:
        if len(corpus.files) > MAX_UNGROUPED_FILES and file.size is not None and file.size < MIN_SHARD_BYTES:
            small_files.append(file)
            size += file.size
            # The boundary depends on the name's hash, so adding or changing a file moves no distant boundary.
            is_boundary = zlib.crc32(file.relative_path.encode(errors="replace")) % FILES_PER_SHARD == 0
            if is_boundary or size >= MIN_SHARD_BYTES or len(small_files) >= 4 * FILES_PER_SHARD:
                yield Shard(tuple(small_files))
                small_files, size = [], 0
            continue
        if small_files:
            yield Shard(tuple(small_files))
            small_files, size = [], 0
        spans = _split_range(file.size or 0, MIN_SHARD_BYTES, MAX_SHARD_BYTES)
        if len(spans) > 1 and _is_splittable(file, corpus, by_line):
            yield from (Shard((file,), span) for span in spans)
        else:
            yield Shard((file,))
    if small_files:
        yield Shard(tuple(small_files))


def _is_splittable(file: DataFile, corpus: Corpus, by_line: bool) -> bool:
    """Return True if a reader can start in the middle of `file`."""
    file_format = detect_format(file.name, corpus.settings)
    if not is_seekable(file):
        return False
    if is_token_file(file, file_format):
        return file.index is not None
    handler = FORMAT_HANDLERS[file_format]
    if not (by_line if file_format == "text" else handler.read_partition):
        return False
    if handler.record_unit == "row":
        return True
    with open_bytes(file.name, file.open()) as stream:
        head = read_bytes(stream, BLOCK_BYTES, file.name)
    if corpus.settings.encoding != "utf-8" or resolve_encoding(head, "utf-8") != "utf-8":
        return False
    return file_format == "text" or is_json_lines(
        "".join(read_blocks(io.BytesIO(head), file.name, strict=False)), file.name
    )


class LineRangeStream(io.RawIOBase):
    """The bytes of a stream from the first newline after `start` to the first after `end`, inclusive.

    Adjacent ranges share a newline, so each line is in exactly one range. The leading newline also prevents a
    decoder from interpreting the first character as a byte-order mark.
    """

    def __init__(self, stream: BinaryIO, start: int, end: int) -> None:
        self._stream = stream
        self._end = self._find_newline(end) + 1
        stream.seek(self._find_newline(start) if start else 0)

    def _find_newline(self, offset: int) -> int:
        """Return the offset of the first newline at or after `offset`, or of the end of the stream."""
        self._stream.seek(offset)
        while (block := self._stream.read(BLOCK_BYTES)) and b"\n" not in block:
            offset += len(block)
        return offset + max(0, block.find(b"\n"))

    def read(self, size: int = -1) -> bytes:
        remaining = max(0, self._end - self._stream.tell())
        return self._stream.read(remaining if size < 0 else min(size, remaining))
