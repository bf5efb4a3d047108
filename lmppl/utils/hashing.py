"""Content hashes of files and values, and a composable fingerprint of a corpus's text."""

import hashlib
import json
import re
import uuid
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

HASH_LENGTH = 12
_CRC_POLYNOMIAL, _ADLER_MODULUS = 0xEDB88320, 65521
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def compute_short_hash(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:HASH_LENGTH]


def hash_files(files: Iterable[Path]) -> str:
    """Hash the contents of `files` with xxHash, which keeps up with the disk."""
    digest = xxhash.xxh3_128()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, xxhash.xxh3_128).digest())  # type: ignore[arg-type]
    return digest.hexdigest()[:HASH_LENGTH]


def hash_values(values: Iterable[Any]) -> str:
    """Hash strings, arrays, dataclasses and containers of them, deterministically across processes."""
    digest = xxhash.xxh3_128()

    def update_digest(value: Any) -> None:
        if isinstance(value, str):
            digest.update(b"s%d:" % len(value) + value.encode(errors="surrogatepass"))
        elif hasattr(value, "tobytes") and hasattr(value, "dtype") and value.dtype != object:
            digest.update(f"a{value.dtype}{value.shape}".encode())
            digest.update(
                value.data if value.flags.c_contiguous and value.dtype.kind in "biuf" else value.tobytes()
            )
        elif isinstance(value, dict | list | tuple) and (text := _as_json(value)):
            digest.update(text.encode())
        elif (children := _get_children(value)) is not None:
            digest.update(b"[")
            for child in children:
                update_digest(child)
            digest.update(b"]")
        else:  # such as an image, whose `repr` contains its memory address
            digest.update(f"o{_ADDRESS.sub('', repr(value))};".encode(errors="replace"))

    for value in values:
        update_digest(value)
    return digest.hexdigest()[:HASH_LENGTH]


def _as_json(value: Any) -> str | None:
    """Serialize `value` if possible. The JSON encoder is many times faster than `update_digest`."""
    try:
        return json.dumps(value)
    except (TypeError, ValueError):
        return None


def _get_children(value: Any) -> Iterable[Any] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "__dataclass_fields__"):
        return (getattr(value, name) for name in value.__dataclass_fields__)
    if hasattr(value, "tolist"):  # the `repr` of a long array is abbreviated
        return [value.tolist()]
    return value if isinstance(value, list | tuple) else None


def generate_unique_id() -> str:
    """Return a random id, to replace the hash of something that cannot be hashed."""
    return f"unique-{uuid.uuid4().hex[:HASH_LENGTH]}"


@dataclass(frozen=True)
class Fingerprint:
    """A composable hash: `from_bytes(a) + from_bytes(b) == from_bytes(a + b)`.

    zlib's two checksums have that property, and a cryptographic hash does not. They detect only accidental changes.
    """

    length: int = 0
    crc: int = 0
    adler: int = 1

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(len(data), zlib.crc32(data), zlib.adler32(data))

    def __add__(self, other: Self) -> Self:
        """Combine as zlib's `crc32_combine` and `adler32_combine` do, which Python does not expose."""
        if not self.length:
            return other
        (high, low), (other_high, other_low) = divmod(self.adler, 1 << 16), divmod(other.adler, 1 << 16)
        high, low = high + other_high + other.length * (low - 1), low + other_low - 1
        adler = high % _ADLER_MODULUS << 16 | low % _ADLER_MODULUS
        return type(self)(self.length + other.length, _shift_crc(self.crc, other.length) ^ other.crc, adler)

    def __str__(self) -> str:
        return compute_short_hash(f"{self.length} {self.crc} {self.adler}")


def _shift_crc(crc: int, length: int) -> int:
    """Multiply `crc` by x^(8 * length), by repeated squaring. Its highest bit represents x^0."""
    power = 1 << 23  # x^8
    while length:
        crc = _multiply_polynomials(crc, power) if length & 1 else crc
        power, length = _multiply_polynomials(power, power), length >> 1
    return crc


def _multiply_polynomials(first: int, second: int) -> int:
    """Multiply two polynomials modulo the CRC-32 polynomial."""
    result = 0
    for bit in reversed(range(32)):
        result ^= second * (first >> bit & 1)
        second = second >> 1 ^ _CRC_POLYNOMIAL * (second & 1)
    return result
