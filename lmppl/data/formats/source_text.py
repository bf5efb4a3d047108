"""The source text of a file, which writers copy with its byte-order mark, encoding and line endings."""

import codecs
import io
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

from lmppl.data.formats.base import FieldValues, InputFile, SelectedRecords, peek_blocks
from lmppl.utils import file_io
from lmppl.utils.text_decoding import resolve_encoding

# The first bytes of the UTF-8 of all whitespace characters. U+3000 is the last.
_SPACE_FIRST_BYTES = frozenset(chr(code).encode()[0] for code in range(0x3001) if chr(code).isspace())


class SourceText:
    """Reads a file as UTF-8 bytes, and writes parts of it in the file's own encoding.

    A file in UTF-8 is never decoded, so copying it costs little more than finding its lines.
    """

    def __init__(self, file: InputFile) -> None:
        head = file_io.read_bytes(file.stream, max(file_io.BLOCK_BYTES, len(codecs.BOM_UTF8)), file.name)
        rest = iter(partial(file_io.read_bytes, file.stream, file_io.BLOCK_BYTES, file.name), b"")
        self._encoding = resolve_encoding(head, file.encoding).removesuffix("-sig")
        blocks: Iterator[bytes] = chain([head], rest)
        if self._encoding != "utf-8":
            texts = codecs.iterdecode(blocks, self._encoding, "surrogateescape")
            blocks = codecs.iterencode(texts, "utf-8", "surrogatepass")
        head = next(blocks, b"")
        has_bom = self._encoding.startswith(("utf-8", "utf-16")) and head.startswith(codecs.BOM_UTF8)
        self._bom = codecs.BOM_UTF8 if has_bom else b""
        self.blocks: Iterator[bytes] = chain([head.removeprefix(self._bom)], blocks)

    def peek_text(self) -> str:
        """Return what `InputFile.peek_text` does, without consuming it."""
        consumed: list[bytes] = []

        def iter_blocks() -> Iterator[bytes]:
            for block in self.blocks:
                consumed.append(block)
                yield block

        head, _ = peek_blocks(codecs.iterdecode(iter_blocks(), "utf-8", "surrogateescape"))
        self.blocks = chain([b"".join(consumed)], self.blocks)
        return head.replace("\r\n", "\n").replace("\r", "\n")

    def iter_lines(self) -> Iterator[bytes]:
        """Yield the lines of `InputFile.iter_lines`, each with its own line ending."""
        return chain.from_iterable(self._iter_line_batches())

    def write_parts(self, parts: Iterable[bytes], output: BinaryIO) -> None:
        """Write the byte-order mark and `parts`."""
        parts = chain([self._bom], parts)
        if self._encoding != "utf-8":
            texts = codecs.iterdecode(parts, "utf-8", "surrogatepass")
            parts = codecs.iterencode(texts, self._encoding, "surrogateescape")
        output.writelines(parts)

    def _iter_line_batches(self) -> Iterator[list[bytes]]:
        pending: list[bytes] = []
        for block in self.blocks:
            pending.append(block)
            if b"\n" in block or b"\r" in block:
                data = b"".join(pending)
                # `readlines` uses memchr and is several times faster, but ends no line at a lone "\r".
                lines = data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()
                pending = [lines.pop()]  # it may continue, even with the "\n" of "\r\n"
                yield lines
        yield b"".join(pending).splitlines(keepends=True)


def select_lines(
    lines: Iterator[bytes], selected: SelectedRecords
) -> Iterator[tuple[bytes, FieldValues | None]]:
    """Yield each selected line with its values. A blank line has None, and is kept if the record above it is."""
    (next_index, values), index, is_kept = next(selected, (-1, ())), 0, True
    for line in lines:
        if line[0] in _SPACE_FIRST_BYTES and decode_source(line).isspace():
            if is_kept:
                yield line, None
        elif next_index < 0:
            return
        else:
            if is_kept := index == next_index:
                yield line, values
                next_index, values = next(selected, (-1, ()))
            index += 1


def decode_source(data: bytes) -> str:
    """Decode bytes of `SourceText`. An invalid byte, which an unscored field may have, is preserved."""
    return data.decode(errors="surrogateescape")


def encode_source(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
