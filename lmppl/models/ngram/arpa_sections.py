"""Split an ARPA file from any toolkit into blocks of lines, by section."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmppl.errors import InputError, ModelError
from lmppl.models.ngram.trie import MAX_ORDER
from lmppl.utils.file_io import MAX_RECORD_CHARS

_MARKER = re.compile(rb"\\(data\\|end\\|\d{1,9}-grams:)[ \t]*$", re.MULTILINE)
_COUNT = re.compile(r"ngram[ \t]+(\d{1,9})[ \t]*=[ \t]*(\d{1,18})")
_IRSTLM_FORMAT = re.compile(r"^[ \t]*(iARPA|qARPA)[ \t\d]*$", re.MULTILINE)


class ArpaSyntaxError(Exception):
    """An invalid line. `args` are the line number and the reason."""


class ArpaBlock(NamedTuple):
    """Consecutive lines of n-grams of one order. Each section of the file gives at least one."""

    order: int
    line: int  # the number of the first
    data: bytes  # in UTF-8


def _iter_complete_lines(blocks: Iterator[str], path: Path) -> Iterator[bytes]:
    """Yield blocks that end at a line boundary. An unterminated last line is kept only if it is the end marker."""
    remainder = b""
    for block in map(str.encode, blocks):
        if cut := block.rfind(b"\n") + 1:
            yield remainder + memoryview(block)[:cut]
            remainder = b""
        if len(remainder := remainder + block[cut:]) > MAX_RECORD_CHARS:
            raise _create_not_arpa_error(path)
    if remainder.rstrip().endswith(b"\\end\\"):
        yield remainder


def _find_markers(data: bytes) -> Iterator[re.Match[bytes]]:
    """Yield the matches of `_MARKER`. `bytes.find` is many times faster than a search with the pattern."""
    offset = -1
    while (offset := data.find(b"\\", offset + 1)) >= 0:
        if match := _MARKER.match(data, offset):
            yield match


def _split_at_markers(blocks: Iterator[str], path: Path) -> Iterator[tuple[int, str | None, bytes]]:
    """Yield `(line_number, marker, data)`, starting a new block at each marker that is alone on its line."""
    line = 1
    for data in _iter_complete_lines(blocks, path):
        marker, offset = None, 0
        for match in _find_markers(data):
            if not data[data.rfind(b"\n", 0, match.start()) + 1 : match.start()].strip():
                yield line, marker, data[offset : match.start()]
                line += data.count(b"\n", offset, match.start())
                marker, offset = match[1].decode(), match.end()
        yield line, marker, data[offset:]
        line += int(np.count_nonzero(np.frombuffer(data, np.uint8)[offset:] == ord("\n")))


class ArpaSections:
    """Iterates over the blocks of an ARPA file, and collects the counts of its header."""

    def __init__(self, text_blocks: Iterator[str], path: Path) -> None:
        self._text_blocks, self._path = text_blocks, path
        self.declared_counts: dict[int, int] = {}  # by order

    def __iter__(self) -> Iterator[ArpaBlock]:
        order = None  # None before the header, and 0 in it
        line, data = 1, b""
        for line, marker, data in _split_at_markers(self._text_blocks, self._path):
            if marker == "data\\":  # what came before is a comment, whatever it looks like
                if order:
                    raise ArpaSyntaxError(line, "a second model begins before the \\end\\ of the first")
                order, self.declared_counts = 0, {}
            elif order is None:
                self._reject_irstlm_format(data.decode())
                continue
            elif marker == "end\\":
                return
            elif marker:
                order += 1
                if marker != f"{order}-grams:":
                    raise ArpaSyntaxError(line, f"expected \\{order}-grams: or \\end\\, but found \\{marker}")
                if order > MAX_ORDER:
                    raise ArpaSyntaxError(line, f"lmppl reads orders up to {MAX_ORDER}")
            if order:
                yield ArpaBlock(order, line, data)
            else:
                self._parse_counts(data.decode(), line)
        if order is None:
            raise _create_not_arpa_error(self._path)
        line += data.count(b"\n") - 1
        raise ModelError(
            f"{self._path} is truncated: it has no \\end\\ after line {line}. Copy or write it again."
        )

    def validate_counts(self, counts: Sequence[int]) -> None:
        """Raise an error if `counts`, from order 1 on, show that n-grams of the header are missing."""
        actual_counts = dict(enumerate(counts, 1))
        for order, declared_count in self.declared_counts.items():
            if (count := actual_counts.get(order, 0)) < declared_count:
                raise ModelError(
                    f"{self._path} has {count:,} {order}-grams, but its header declares {declared_count:,}. "
                    f"Copy or write it again. If lines were removed on purpose, set `ngram {order}={count}` there."
                )

    def _parse_counts(self, text: str, first_line: int) -> None:
        for line, content in enumerate(text.split("\n"), first_line):
            if match := _COUNT.fullmatch(content := content.strip(" \t")):
                self.declared_counts[int(match[1])] = int(match[2])
            elif content:
                raise ArpaSyntaxError(line, "expected `ngram N=COUNT` or \\1-grams:")

    def _reject_irstlm_format(self, preamble: str) -> None:
        """Raise an error for IRSTLM's own formats. They look like ARPA, but their numbers have another meaning."""
        if match := _IRSTLM_FORMAT.search(preamble):
            raise ModelError(
                f"{self._path} is in IRSTLM's {match[1]} format, which is not ARPA. "
                "Convert it with `compile-lm --text=yes FILE FILE.arpa`."
            )


def _create_not_arpa_error(path: Path) -> InputError:
    return ModelError(
        f"{path} is not an ARPA model: it has no line that reads \\data\\. "
        f"To fit a model on text, use -m ngram:3 --train {path}."
    )
