"""The header and the tensors of a GGUF file, or of the parts of a split one.

`gguf.GGUFReader` creates several NumPy arrays per string, which takes seconds for a vocabulary. So the header is
parsed here, and the library only dequantizes.
"""

import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from lmppl.errors import InputError, summarize_error
from lmppl.utils.hub import Repository

# The `struct` format of each scalar `GGUFValueType`.
_VALUE_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING_LENGTH = struct.Struct("<Q")
_PART_SUFFIX = re.compile(r"-00001(?=-of-\d{5}\.gguf$)")


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    offset: int  # in bytes, from the start of the file
    shape: tuple[int, ...]  # in torch's order
    type: gguf.GGMLQuantizationType

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.shape, self.type))


class GgufFile:
    def __init__(self, name: str, repo: Repository) -> None:
        self.name, self.paths = name, [repo.require_file(Path(name).name)]
        self.metadata, self.tensors = read_header(self.paths[0])
        if (part_count := self.metadata.get("split.count", 1)) > 1 and not _PART_SUFFIX.search(name):
            raise InputError(
                f"{name} is one of {part_count} parts. Name the first, *-00001-of-{part_count:05}.gguf."
            )
        for number in range(2, part_count + 1):
            self.paths.append(repo.require_file(_PART_SUFFIX.sub(f"-{number:05}", Path(name).name)))
            self.tensors |= read_header(self.paths[-1])[1]
        self.architecture: str = self.metadata.get("general.architecture", "")

    def read_tensor(self, name: str) -> Tensor:
        """Return the tensor `name`, dequantized to float32."""
        info = self.tensors[name]
        data = np.fromfile(info.path, np.uint8, np.prod(info.byte_shape), offset=info.offset)
        return torch.from_numpy(gguf.dequantize(data.reshape(info.byte_shape), info.type))


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """Return the metadata and the tensor table of one file."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _HeaderParser(data).parse_header(path)
    except (ValueError, KeyError, TypeError, ArithmeticError, struct.error) as error:
        raise InputError(
            f"{path} is not a valid GGUF file: {summarize_error(error)}. Download or convert it again."
        ) from None


class _HeaderParser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._offset = data, 0

    def parse_header(self, path: Path) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
        magic, version, tensor_count, key_count = self._unpack_values("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it does not start with a little-endian header of version 2 or 3")
        metadata: dict[str, Any] = {}
        entries: list[Any] = []
        for _ in range(key_count):
            key = self._read_string()
            metadata[key] = self._read_value(*self._unpack_values("I"))
        for _ in range(tensor_count):
            name, (rank,) = self._read_string(), self._unpack_values("I")
            entries.append((name, self._unpack_values(f"{rank}Q")[::-1], *self._unpack_values("IQ")))
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        data_start = self._offset + -self._offset % alignment
        tensors = {
            name: TensorInfo(path, data_start + offset, shape, gguf.GGMLQuantizationType(type_id))
            for name, shape, type_id, offset in entries
        }
        if any(info.offset + np.prod(info.byte_shape) > len(self._data) for info in tensors.values()):
            raise ValueError("it is truncated")
        return metadata, tensors

    def _unpack_values(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{layout}")
        return values

    def _read_string(self) -> str:
        start = self._offset + _STRING_LENGTH.size
        self._offset = start + _STRING_LENGTH.unpack_from(self._data, self._offset)[0]
        return self._data[start : self._offset].decode(errors="replace")

    def _read_value(self, value_type: int) -> Any:
        if value_type == gguf.GGUFValueType.STRING:
            return self._read_string()
        if value_type != gguf.GGUFValueType.ARRAY:
            return self._unpack_values(_VALUE_FORMATS[value_type])[0]
        item_type, count = self._unpack_values("IQ")
        if item_type == gguf.GGUFValueType.STRING:
            return [self._read_string() for _ in range(count)]
        return list(self._unpack_values(f"{count}{_VALUE_FORMATS[item_type]}"))
