"""The indexes of Megatron and datatrove, which give the dtype and the documents of a file of token ids."""

import struct
from abc import ABC, abstractmethod

import numpy as np

from lmppl.data.formats.array_file import ArrayFile
from lmppl.data.formats.token_ids import MEGATRON_DTYPES, MEGATRON_MAGIC
from lmppl.errors import InputError
from lmppl.utils.columns import Ints

# The magic bytes, the version, the dtype code, the sequence count and the length of the document table.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_INT32, _INT64 = np.dtype("<i4"), np.dtype("<i8")


class TokenIndex(ABC):
    """The document boundaries of a file of token ids. They are read and validated one block at a time."""

    dtype: np.dtype  # of the token ids
    document_count: int
    token_count: int

    def __init__(self, file: ArrayFile) -> None:
        self.file = file

    def read_offsets(self, start: int, stop: int) -> Ints:
        """Return the token offset of each document from `start` to `stop`, inclusive. The last may be the end."""
        offsets = self._read_offsets(start, stop)
        is_valid = (np.diff(offsets, prepend=0) >= 0) & (offsets <= self.token_count)
        if not is_valid.all():
            raise self.create_error(f"document {start + int(is_valid.argmin()):,} has an invalid offset")
        return offsets

    @abstractmethod
    def _read_offsets(self, start: int, stop: int) -> Ints: ...

    def create_error(self, cause: str) -> InputError:
        return InputError(
            f"The index {self.file.name} is corrupt: {cause}. Copy or build it again, or remove it and pass "
            "--id-dtype to read the ids as one document."
        )


class MegatronIndex(TokenIndex):
    """An `.idx` file: a header, the length and the byte offset of each sequence, and a table of documents.

    A document is one sequence, or with `--split-sentences` several. The table has the first of each, and the end.
    """

    def __init__(self, file: ArrayFile, file_size: int) -> None:
        super().__init__(file)
        header = file.read_array(0, np.dtype("u1"), min(file_size, _MEGATRON_HEADER.size)).tobytes()
        if not header.startswith(MEGATRON_MAGIC) or len(header) < _MEGATRON_HEADER.size:
            raise self.create_error("it does not begin with Megatron's MMIDIDX header")
        _, version, dtype_code, self._sequence_count, table_length = _MEGATRON_HEADER.unpack(header)
        if version != 1 or dtype_code not in MEGATRON_DTYPES:
            raise self.create_error(
                f"it has version {version} and dtype code {dtype_code}, but must have version 1 and an integer dtype"
            )
        self.dtype = np.dtype(MEGATRON_DTYPES[dtype_code])
        self._pointers_offset = _MEGATRON_HEADER.size + _INT32.itemsize * self._sequence_count
        self._table_offset = self._pointers_offset + _INT64.itemsize * self._sequence_count
        if file_size != (expected_size := self._table_offset + _INT64.itemsize * table_length):
            if file_size == expected_size + self._sequence_count:  # one mode byte per sequence
                raise InputError(f"{file.name} is a multimodal index. Export its text sequences alone.")
            raise self.create_error(f"it has {file_size:,} bytes, but its header implies {expected_size:,}")
        # A writer that never calls `end_document` leaves the table at [0]. Each sequence is then a document.
        self._has_table = table_length > 1
        self.document_count = table_length - 1 if self._has_table else self._sequence_count
        self.token_count = 0
        if self._sequence_count:
            self.token_count = int(self._read_sequence_offsets(self._sequence_count, self._sequence_count)[0])
        if self._has_table and (
            self._read_table(0, 0)[0] != 0
            or self._read_table(self.document_count, self.document_count)[0] != self._sequence_count
        ):
            raise self.create_error(f"its documents do not cover its {self._sequence_count:,} sequences")

    def _read_offsets(self, start: int, stop: int) -> Ints:
        sequences = self._read_table(start, stop) if self._has_table else np.arange(start, stop + 1)
        if (np.diff(sequences, prepend=0, append=self._sequence_count) < 0).any():
            raise self.create_error(f"the document table is not sorted in entries {start:,} to {stop:,}")
        if not self._sequence_count:
            return np.zeros_like(sequences)
        return self._read_sequence_offsets(int(sequences[0]), int(sequences[-1]))[sequences - sequences[0]]

    def _read_table(self, start: int, stop: int) -> Ints:
        return self.file.read_array(self._table_offset + _INT64.itemsize * start, _INT64, stop + 1 - start)

    def _read_sequence_offsets(self, start: int, stop: int) -> Ints:
        """Return the token offsets of sequences `start` to `stop`, inclusive. Lengths and pointers must agree."""
        first = min(start, self._sequence_count - 1)
        count = min(stop + 1, self._sequence_count) - first
        lengths = self.file.read_array(_MEGATRON_HEADER.size + _INT32.itemsize * first, _INT32, count)
        pointers = self.file.read_array(self._pointers_offset + _INT64.itemsize * first, _INT64, count)
        offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
        offsets += pointers[0] // self.dtype.itemsize if first else 0
        if not (is_valid := (lengths >= 0) & (offsets[:-1] * self.dtype.itemsize == pointers)).all():
            raise self.create_error(
                f"the byte offset or the length of sequence {first + int(is_valid.argmin()):,} is invalid"
            )
        return offsets[start - first : stop + 1 - first]


class DatatroveIndex(TokenIndex):
    """A `.ds.index` file: the end offset of each document, in tokens."""

    def __init__(
        self, file: ArrayFile, file_size: int, dtype: np.dtype | None, data_size: int | None
    ) -> None:
        """Read the token count. If `dtype` is None, derive it from `data_size`, in bytes."""
        super().__init__(file)
        self.document_count, remainder = divmod(file_size, _INT64.itemsize)
        if remainder:
            raise self.create_error(f"it has {file_size:,} bytes, which is not a multiple of 8")
        self.token_count = int(self._read_offsets(self.document_count, self.document_count)[0])
        self.dtype = dtype or np.dtype("<u4" if data_size == 4 * self.token_count else "<u2")

    def _read_offsets(self, start: int, stop: int) -> Ints:
        first = max(start - 1, 0)
        ends = self.file.read_array(_INT64.itemsize * first, _INT64, stop - first)
        return ends if start else np.append(0, ends)
