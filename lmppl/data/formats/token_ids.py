"""Token ids in arrays, and in `.npy` and `.bin` files that have no index."""

import io
import re
import struct
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, Any, BinaryIO

import numpy as np

from lmppl.data.documents import TokenIds
from lmppl.data.formats.base import InputFile, Records
from lmppl.data.sources.sidecars import create_sidecar_error
from lmppl.errors import InputError, summarize_error
from lmppl.utils.columns import Ints
from lmppl.utils.file_io import MAX_RECORD_CHARS, read_bytes

BLOCK_IDS = 1 << 18
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # by code; 6 and 7 are floats
# An llm.c file begins with 256 integers: one of these magic numbers, a version, and the number of ids.
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_HEADER_BYTES = 1024
# A chunk of LitGPT's `PackedDataset` begins with the magic bytes, a version, a dtype code and the number of ids.
_LITGPT_MAGIC, _LITGPT_HEADER = b"LITPKDS", struct.Struct("<7sQBQ")
_LITDATA_CHUNK = re.compile(r"chunk-\d+-\d+\b")


def as_integer_array(value: Any, is_batch_allowed: bool = False) -> np.ndarray | None:
    """Convert a list, array or tensor of integers to an array. Return None for any other value.

    With `is_batch_allowed`, also convert a list of lists of equal length.
    """
    if isinstance(value, list | tuple):
        first = value[0] if value else None
        if is_batch_allowed and isinstance(first, list | tuple) and first:
            first = first[0]
        if not isinstance(first, int | np.integer) or isinstance(first, bool):
            return None
        try:
            value = np.array(value)
        except ValueError:
            return None
    elif hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.ndim else None


class ArrayRecords:
    """A flat array as one document, or each row of a matrix as one. A memory map stays on disk."""

    def __init__(self, array: np.ndarray) -> None:
        if array.ndim > 2:
            raise InputError(
                f"The array has the shape {array.shape}. Give token ids as a flat array or a matrix."
            )
        self.rows, self._is_matrix = np.atleast_2d(array), array.ndim == 2

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[TokenIds]:
        return (TokenIds([(row, None)], self._is_matrix) for row in self.rows)


def read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, the `fortran_order` flag and the dtype."""
    return _read_array_header(stream, np.lib.format.read_magic(stream))


def _read_array_header(stream: IO[bytes], version: tuple[int, int]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def read_npy_records(file: InputFile) -> Records:
    """Read a NumPy array, or the headerless ids that OLMo and Dolma also name `.npy`."""
    stream, name = file.stream, file.name
    if (head := read_bytes(stream, np.lib.format.MAGIC_LEN, name))[:-2] != np.lib.format.MAGIC_PREFIX:
        yield 1, _read_headerless_ids(file, head)
        return
    try:
        shape, fortran_order, dtype = _read_array_header(stream, np.lib.format.read_magic(io.BytesIO(head)))
    except Exception as error:  # NumPy propagates any exception from parsing the header
        raise InputError(
            f"{name} is not a valid .npy file ({summarize_error(error)}). Save it again."
        ) from None
    if (
        dtype.kind not in "iu"
        or len(shape) not in (1, 2)
        or min(shape) < 0
        or (fortran_order and len(shape) == 2)
    ):
        raise InputError(
            f"{name} contains {dtype} of shape {shape}{' in Fortran order' if fortran_order else ''}. "
            "Save token ids as integers, in a flat array or a matrix in C order."
        )
    if len(shape) == 1:
        yield 1, TokenIds(_read_id_blocks(stream, name, dtype, shape[0]))
    elif shape[1] > MAX_RECORD_CHARS:
        raise InputError(f"A row of {name} has over {MAX_RECORD_CHARS:,} ids. Save it as a flat array.")
    elif shape[1]:
        for row in range(shape[0]):
            yield row + 1, TokenIds(list(_read_id_blocks(stream, name, dtype, shape[1])), is_matrix_row=True)


def read_bin_records(file: InputFile) -> Records:
    """Read the ids of llm.c or LitGPT, whose headers give the dtype, or of nanoGPT, which has no header."""
    stream, name = file.stream, file.name
    head = read_bytes(stream, _LLMC_HEADER_BYTES, name)
    magic, _, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<u4").tolist()
    if magic in _LLMC_DTYPES:
        yield 1, TokenIds(_read_id_blocks(stream, name, np.dtype(_LLMC_DTYPES[magic]), count))
    elif head.startswith(_LITGPT_MAGIC):
        _, _, dtype_code, count = _LITGPT_HEADER.unpack_from(head.ljust(_LITGPT_HEADER.size, b"\0"))
        if dtype_code not in MEGATRON_DTYPES:
            raise InputError(
                f"{name} has the dtype code {dtype_code}, which is not an integer's. Copy it again."
            )
        dtype = np.dtype(MEGATRON_DTYPES[dtype_code])
        yield 1, TokenIds(_read_id_blocks(stream, name, dtype, count, head[_LITGPT_HEADER.size :]))
    else:
        yield 1, _read_headerless_ids(file, head)


def _read_headerless_ids(file: InputFile, head: bytes) -> TokenIds:
    """Return all of `file` as ids. `head` has the bytes that were already read."""
    if head.startswith(MEGATRON_MAGIC):
        raise create_sidecar_error(file.name)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputError(f"{file.name} is a NumPy array with a header. Add --format npy.")
    if _LITDATA_CHUNK.match(PurePath(file.name).name) and _has_litdata_header(head):
        raise InputError(
            f"{file.name} is a LitData chunk, whose headers would be read as token ids. "
            "In Python, pass the items of its StreamingDataset."
        )
    if not file.id_dtype:
        raise create_missing_dtype_error(file.name)
    return TokenIds(_read_id_blocks(file.stream, file.name, np.dtype(file.id_dtype), None, head))


def _has_litdata_header(head: bytes) -> bool:
    """Return True if `head` begins with an item count, and then the offset that follows a table of that length."""
    item_count, first_offset = struct.unpack_from("<II", head.ljust(8, b"\0"))
    return first_offset == 4 * (item_count + 2)


def create_missing_dtype_error(name: str) -> InputError:
    return InputError(
        f"{name} has no header or index with the dtype of its token ids. Put its index next to it if it has one, "
        "or add --id-dtype: uint16 for a vocabulary of up to 65,536 tokens, as nanoGPT's, and else uint32."
    )


def _read_id_blocks(
    stream: BinaryIO, name: str, dtype: np.dtype, count: int | None, head: bytes = b""
) -> Iterator[tuple[Ints, None]]:
    """Yield `count` ids, or all if None. `head` has the bytes that were already read."""
    while count is None or count > 0:
        byte_count = min(BLOCK_IDS, count or BLOCK_IDS) * dtype.itemsize
        data, head = head[:byte_count], head[byte_count:]
        data += read_bytes(stream, byte_count - len(data), name)
        if len(data) % dtype.itemsize or (count and len(data) < byte_count):
            raise InputError(
                f"{name} is truncated, or its ids are not {dtype.name}. Check the file, and --id-dtype."
            )
        if not data:
            return
        yield np.frombuffer(data, dtype), None
        count = None if count is None else count - BLOCK_IDS
