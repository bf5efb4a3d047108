"""Reading token ids together with their index, metadata and loss mask."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from lmppl.data.documents import IdBlock, Span, TokenIds
from lmppl.data.formats.array_file import ArrayFile, is_seekable, open_seekable_file
from lmppl.data.formats.base import Records
from lmppl.data.formats.token_ids import BLOCK_IDS, create_missing_dtype_error
from lmppl.data.formats.token_indexes import DatatroveIndex, MegatronIndex, TokenIndex
from lmppl.data.sources.filesystem import DataFile
from lmppl.data.sources.sidecars import TokenFile
from lmppl.errors import InputError
from lmppl.utils.file_io import BLOCK_BYTES, detect_compression, open_bytes, read_bytes

BLOCK_DOCUMENTS = 1 << 12  # index entries that are read at once
_DTYPE_BY_TOKEN_SIZE = {b"2": "<u2", b"4": "<u4"}


def read_token_file(file: TokenFile, stream: BinaryIO, id_dtype: str | None, span: Span | None) -> Records:
    """Yield the documents that start within the byte range `span`, or all. Sidecars override `id_dtype`."""
    with ExitStack() as stack:
        reader = _TokenFileReader(file, stream, id_dtype, stack)
        yield from reader.iter_documents(span)


class _TokenFileReader:
    def __init__(self, file: TokenFile, stream: BinaryIO, id_dtype: str | None, stack: ExitStack) -> None:
        self.file, self.data = file, ArrayFile(file.name, stream, is_seekable(file))
        self.data_size = None if detect_compression(file.name) else file.size
        dtype = _read_metadata_dtype(file.metadata) if file.metadata else None
        self.index: TokenIndex | None = None
        if file.index and file.layout == "megatron":
            self.index = MegatronIndex(*stack.enter_context(open_seekable_file(file.index)))
        elif dtype is None and (self.data_size is None or not file.index):
            if not id_dtype:
                raise create_missing_dtype_error(file.name)
            dtype = np.dtype(id_dtype)
        if file.index and file.layout == "datatrove":
            index_file, index_size = stack.enter_context(open_seekable_file(file.index))
            self.index = DatatroveIndex(index_file, index_size, dtype, self.data_size)
        self.dtype = self.index.dtype if self.index else np.dtype(dtype)
        self.token_count = self.index.token_count if self.index else None
        self.mask: ArrayFile | None = None
        self._validate_size(self.data_size)
        if file.mask:
            self.mask, mask_size = stack.enter_context(open_seekable_file(file.mask))
            self._validate_mask_size(mask_size)

    def iter_documents(self, span: Span | None) -> Records:
        if self.index:
            yield from self._iter_indexed_documents(self.index, span)
        else:
            yield 1, TokenIds(self._iter_blocks(0, self.token_count), has_context=self.mask is not None)
        if self.data_size is None and self.token_count is not None:
            expected_size = self.token_count * self.dtype.itemsize
            if self.data.read_bytes(expected_size, 1):
                raise self._create_mismatch_error(f"more than {expected_size:,}")

    def _iter_indexed_documents(self, index: TokenIndex, span: Span | None) -> Records:
        first, last = (self._find_document(index, o) for o in span) if span else (0, index.document_count)
        for block_start in range(first, last, BLOCK_DOCUMENTS):
            offsets = index.read_offsets(block_start, min(block_start + BLOCK_DOCUMENTS, last)).tolist()
            # The ids in memory, which are those of whole documents.
            buffer_start = buffer_end = -1
            for number, (start, end) in enumerate(pairwise(offsets), block_start + 1):
                if end - start > BLOCK_IDS:
                    yield number, TokenIds(self._iter_blocks(start, end), has_context=self.mask is not None)
                    continue
                if end > buffer_end:
                    buffer_start, buffer_end = start, offsets[bisect_left(offsets, start + BLOCK_IDS + 1) - 1]
                    ids, target_mask = self._read_block(buffer_start, buffer_end)
                rows = slice(start - buffer_start, end - buffer_start)
                yield (
                    number,
                    TokenIds.from_arrays(ids[rows], None if target_mask is None else target_mask[rows]),
                )

    def _find_document(self, index: TokenIndex, byte_offset: int) -> int:
        """Return the first document that starts at or after `byte_offset`. Empty ones at the end come before it."""
        if byte_offset == self.data_size:
            return index.document_count
        return bisect_left(
            range(index.document_count),
            byte_offset,
            key=lambda document: int(index.read_offsets(document, document)[0]) * self.dtype.itemsize,
        )

    def _iter_blocks(self, start: int, end: int | None) -> Iterator[IdBlock]:
        """Yield the ids from `start` to `end`, or to the end of the file."""
        if end is not None:
            for offset in range(start, end, BLOCK_IDS):
                yield self._read_block(offset, min(offset + BLOCK_IDS, end))
            return
        while data := self.data.read_bytes(start * self.dtype.itemsize, BLOCK_IDS * self.dtype.itemsize):
            self._validate_size(len(data))
            yield np.frombuffer(data, self.dtype), None
            start += BLOCK_IDS

    def _read_block(self, start: int, end: int) -> IdBlock:
        ids = self.data.read_array(start * self.dtype.itemsize, self.dtype, end - start)
        return ids, self.mask.read_array(start, np.dtype("u1"), end - start) != 0 if self.mask else None

    def _validate_size(self, size: int | None) -> None:
        if size is None:
            return
        if self.index and size != self.index.token_count * self.dtype.itemsize:
            raise self._create_mismatch_error(f"{size:,}")
        if size % self.dtype.itemsize:
            raise InputError(
                f"{self.file.name} is truncated, or its ids are not {self.dtype}. Copy it again."
            )

    def _validate_mask_size(self, mask_size: int) -> None:
        assert self.mask
        if self.token_count is None:
            self.token_count = mask_size if self.data_size is None else self.data_size // self.dtype.itemsize
        if mask_size != self.token_count:
            raise InputError(
                f"The loss mask {self.mask.name} has {mask_size:,} values, but {self.file.name} has "
                f"{self.token_count:,} ids of {self.dtype}. Copy both files again, and check any --id-dtype."
            )

    def _create_mismatch_error(self, formatted_size: str) -> InputError:
        sidecar = self.file.index or self.file.mask
        assert sidecar and self.token_count is not None
        return InputError(
            f"{sidecar.name} does not match {self.file.name}: it describes {self.token_count:,} ids of "
            f"{self.dtype}, or {self.token_count * self.dtype.itemsize:,} bytes, but the file has "
            f"{formatted_size}. Copy or build both files again."
        )


def _read_metadata_dtype(file: DataFile) -> np.dtype | None:
    """Return the dtype in datatrove's metadata, whose first line is `TOKENIZER|TOKEN_SIZE`, or None if absent."""
    with open_bytes(file.name, file.open()) as stream:
        first_line = read_bytes(stream, BLOCK_BYTES, file.name).partition(b"\n")[0]
    _, separator, token_size = first_line.strip().rpartition(b"|")
    if separator and token_size not in _DTYPE_BY_TOKEN_SIZE:
        raise InputError(
            f"{file.name} gives the token size {token_size[:20].decode(errors='replace')!r}, which is "
            "neither 2 nor 4. Fix or remove it."
        )
    return np.dtype(_DTYPE_BY_TOKEN_SIZE[token_size]) if separator else None
