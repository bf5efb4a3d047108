"""Decode a byte stream into blocks and lines of text, and reject binary input."""

import codecs
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import webencodings

from lmppl.errors import BadRecordError, InputError
from lmppl.utils import file_io

NUL_BYTE_MESSAGE = "a NUL byte is not valid text. Remove it."
# The magic bytes of binary formats, with a description and a remedy.
_BINARY_SIGNATURES = {
    b"PK\3\4": "a zip archive, or an Excel or Word file. Unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text first",
    b"PAR1\x15": "Parquet. Add --format parquet",
    b"\x93NUMPY": "a NumPy array. Add --format npy",
    b"\xff\xff\xff\xff": "an Arrow stream. Add --format arrow",
    b"\x1f\x8b": "compressed with gzip. End its name with .gz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. End its name with .zst",
}


def resolve_encoding(head: bytes, encoding: str) -> str:
    """Return the codec that `read_blocks` uses for a file that begins with `head`."""
    return webencodings.decode(head[:4], _get_codec(encoding), "ignore")[1].codec_info.name


def _get_codec(name: str) -> webencodings.Encoding:
    # A label alone would exclude most of Python's codecs.
    return webencodings.Encoding(name, codecs.lookup(name))


def read_blocks(
    stream: BinaryIO, name: str | Path, encoding: str = "utf-8", size: int = 0, strict: bool = True
) -> Iterator[str]:
    """Yield the decoded text, with `\\n` for every line ending. A byte-order mark overrides `encoding`.

    If `strict` is False, an invalid byte becomes a lone surrogate, and the caller checks each record for
    those and for NUL.
    """
    decoder = webencodings.IncrementalDecoder(_get_codec(encoding), "strict" if strict else "surrogateescape")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, is_final, has_started = 1, False, False
    while not is_final:
        data = file_io.read_bytes(stream, size or file_io.BLOCK_BYTES, name)
        if not has_started:
            _reject_binary_format(data, name)
        is_final = not data
        try:
            text = newlines.decode(decoder.decode(data, is_final), is_final)
        except UnicodeDecodeError as error:
            if not has_started and b"\0" in data and error.encoding == "utf-8":
                raise _create_binary_file_error(name) from None
            raise BadRecordError(
                f"{name}, line",
                line + error.object.count(b"\n", 0, error.start),
                f"the byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}. "
                "Name the file's encoding, such as --encoding cp1252.",
            ) from None
        except UnicodeError as error:
            raise InputError(f"{name} is not {encoding}: {error}. Check --encoding.") from None
        if strict and b"\0" in data and "\0" in text:  # searching the bytes is many times faster
            if not has_started:
                raise _create_binary_file_error(name)
            line += text.count("\n", 0, text.index("\0"))
            raise BadRecordError(f"{name}, line", line, NUL_BYTE_MESSAGE)
        line, has_started = line + count_lines(text), True
        if text:
            yield text


def count_lines(text: str) -> int:
    """Return `text.count("\\n")`, several times faster."""
    encoding, dtype = ("ascii", "u1") if text.isascii() else ("utf-32-le", "<u4")
    return int(np.count_nonzero(np.frombuffer(text.encode(encoding, "surrogatepass"), dtype) == ord("\n")))


def _reject_binary_format(head: bytes, name: str | Path) -> None:
    for magic, description in _BINARY_SIGNATURES.items():
        if head.startswith(magic):
            raise InputError(f"{name} is not text, but {description}.")


def _create_binary_file_error(name: str | Path) -> InputError:
    return InputError(
        f"{name} is binary, not text: it contains NUL bytes. If it contains token ids, add --id-dtype. "
        "If it is UTF-16 with no byte-order mark, add --encoding utf-16-le. "
        "Otherwise export it as text, CSV, JSON Lines or Parquet."
    )


def split_lines(blocks: Iterable[str], name: str | Path) -> Iterator[str]:
    """Yield lines with their `\\n`. Nothing else ends a line: U+2028 and form feeds are text."""
    pending: list[str] = []
    size = 0
    for block in blocks:
        head, newline, tail = block.rpartition("\n")
        if newline:
            yield from map("{}\n".format, "".join([*pending, head]).split("\n"))
            pending, size = [], 0
        pending.append(tail)
        size += len(tail)
        if size > file_io.MAX_RECORD_CHARS:
            raise file_io.create_too_large_error(f"A line of {name}")
    if size:
        yield "".join(pending)
