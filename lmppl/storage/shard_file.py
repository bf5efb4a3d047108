"""Write and read the file of a finished shard.

The file is one checksummed zstd frame. It holds a JSON header line, a record for each chunk, and a record for the
metadata. A record is a type byte, a length and a payload from `value_codec`.
"""

import json
import struct
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from lmppl.metrics.shard_metadata import ShardMetadata, ShardResult
from lmppl.storage.value_codec import SCHEMA, UnsupportedValueError, decode_value, encode_value
from lmppl.utils.file_io import replace_atomically

if sys.version_info >= (3, 14):
    from compression import zstd
else:  # scripts/check_gpu.sh may run under a GPU host's older Python
    from backports import zstd

_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
# Dataclass fields are stored by position, so a file with another schema is outdated.
_FILE_HEADER = json.dumps({"format": "lmppl shard", "format_version": 1, "schema": SCHEMA}).encode() + b"\n"
_RECORD_HEADER = struct.Struct("<cQ")
_CHUNK_RECORD, _METADATA_RECORD = b"C", b"M"


def write_shard[T](path: Path, result: ShardResult[T]) -> Generator[T, None, ShardMetadata]:
    """Yield each chunk once it is written, and return the metadata. `path` appears only when it is complete.

    If a kept field has a value that can't be encoded, the chunks are still yielded but no file is written.
    """
    unwritten: list[T] = []
    try:
        with (
            replace_atomically(path) as temporary,
            zstd.open(temporary, "wb", options=_ZSTD_OPTIONS) as stream,
        ):
            stream.write(_FILE_HEADER)
            for chunk in result.chunks:
                unwritten.append(chunk)
                _write_record(stream, _CHUNK_RECORD, chunk)
                yield unwritten.pop()
            _write_record(stream, _METADATA_RECORD, result.get_metadata())
    except UnsupportedValueError:
        yield from unwritten
        yield from result.chunks
    return result.get_metadata()


def read_shard(path: Path) -> Generator[Any, None, ShardMetadata]:
    """Yield each chunk, and return the metadata. Check `is_complete` first: the checksum is at the end."""
    for record_type, payload in _iter_records(path):
        if record_type == _METADATA_RECORD:
            return decode_value(payload)
        yield decode_value(payload)
    raise EOFError(f"{path} has no metadata record.")


def has_current_format(path: Path) -> bool:
    """Return True if `path` exists and has this version's header. The rest of the file is not read."""
    try:
        with zstd.open(path) as stream:
            return stream.read(len(_FILE_HEADER)) == _FILE_HEADER
    except (OSError, EOFError, zstd.ZstdError):
        return False


def is_complete(path: Path) -> bool:
    """Return True if `path` has the current format, a valid checksum and its metadata record."""
    try:
        return [record_type for record_type, _ in _iter_records(path)][-1:] == [_METADATA_RECORD]
    except Exception:  # corrupt bytes raise errors of many types
        return False


def _write_record(stream: zstd.ZstdFile, record_type: bytes, value: Any) -> None:
    payload = encode_value(value)
    stream.write(_RECORD_HEADER.pack(record_type, len(payload)))
    stream.write(payload)


def _iter_records(path: Path) -> Iterator[tuple[bytes, bytes]]:
    with zstd.open(path) as stream:
        if stream.read(len(_FILE_HEADER)) != _FILE_HEADER:
            raise ValueError(f"{path} is not a shard file of this version of lmppl.")
        while header := stream.read(_RECORD_HEADER.size):
            record_type, length = _RECORD_HEADER.unpack(header)
            if len(payload := stream.read(length)) != length:
                raise EOFError(f"{path} is truncated.")
            yield record_type, payload
