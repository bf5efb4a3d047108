"""Reading and writing JSON Lines, JSON arrays and concatenated JSON objects."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from lmppl.data.documents import BadValueError
from lmppl.data.formats.base import (
    AddedFields,
    FieldValues,
    InputFile,
    Records,
    SelectedRecords,
    reject_field_conflicts,
)
from lmppl.data.formats.source_text import SourceText, decode_source, encode_source, select_lines
from lmppl.errors import InputError
from lmppl.utils.file_io import MAX_RECORD_CHARS, create_too_large_error, get_extension
from lmppl.utils.json_encoding import encode_non_finite

_DECODER = json.JSONDecoder()
_NON_JSON_VALUES = frozenset([None, math.inf, -math.inf])  # whose `repr` is not JSON
_ITEM_SEPARATOR = re.compile(r"[\s,]*")
_MULTILINE_OBJECT = re.compile(r"\s*\{[ \t]*\n")
_ARRAY_LINES = re.compile(r"\s*\[(\s*-?\d|[^\n]*\][ \t]*\n\s*\[)")  # token ids, or a second array below
_ARRAY_OF_RECORDS = re.compile(r'\s*\[[ \t]*(\n|\{\s*"(?!(role|content|from|value)"))')


def is_json_lines(head: str, name: str) -> bool:
    """Return True if each line is a record. A record can be an array of words, token ids or messages."""
    if not head.lstrip().startswith("["):
        return not _MULTILINE_OBJECT.match(head)
    if get_extension(name) in (".jsonl", ".ndjson"):
        return not _ARRAY_OF_RECORDS.match(head)
    return bool(_ARRAY_LINES.match(head))


def read_json_records(file: InputFile) -> Records:
    """Yield the lines of a JSON Lines file, or the items of a JSON array."""
    if is_json_lines(file.peek_text(), file.name):
        return read_json_lines(file)
    items = _ItemScanner(next(file.blocks), file.blocks, file.name)
    return ((line, record) for line, record, _, _ in items)


def read_json_lines(file: InputFile) -> Records:
    for line, text in enumerate(file.iter_lines(), 1):
        if not text.isspace():
            try:
                record, end = _DECODER.raw_decode(text) if text[0] == "{" else (None, 0)
                if text[end:] != "\n":  # `decode` also checks the text around the value, but is slower
                    record = _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                record = BadValueError(_describe_json_error(error))
            yield line, record


class _ItemScanner:
    """Streams the items of one array, or concatenated multi-line objects.

    ijson is faster, but it rejects NaN and integers over 64 bits, which Python writes, silently replaces a
    lone surrogate with "?", and reports neither an item's source text nor the line number of an error.
    """

    def __init__(self, head: str, blocks: Iterator[str], name: str) -> None:
        self._blocks, self._name = blocks, name
        self._in_array = head.lstrip().startswith("[")
        start = head.index("[") + 1 if self._in_array else 0
        self.prefix, self._text = head[:start], head[start:]
        self.suffix = ""  # the text after the last item, once the iteration has ended

    def __iter__(self) -> Iterator[tuple[int, Any, str, str]]:
        """Yield each item's line number, its value, the separator before it, and its source text."""
        text, offset, line = self._text, 0, 1 + self.prefix.count("\n")
        while True:
            start = _ITEM_SEPARATOR.match(text, offset).end()  # type: ignore[union-attr]
            item_line = line + text.count("\n", offset, start)
            if self._in_array and text.startswith("]", start):
                self.suffix = text[offset:] + self._read_trailing_space(text[start + 1 :], item_line)
                return
            try:
                record, end = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                if more_text := self._read_more_text(len(text) - offset, item_line):
                    text, offset = text[offset:] + more_text, 0
                elif start < len(text) or self._in_array:
                    item_line += text.count("\n", start, getattr(error, "pos", start))
                    message = f"{self._name}, line {item_line}: {_describe_json_error(error)}"
                    raise InputError(message) from None
                else:
                    self.suffix = text[offset:]
                    return
            else:
                yield item_line, record, text[offset:start], text[start:end]
                offset, line = end, item_line + text.count("\n", start, end)

    def _read_more_text(self, char_count: int, line: int) -> str:
        """Double a buffer of `char_count` characters, so that a long item is parsed O(log n) times."""
        if char_count > MAX_RECORD_CHARS:
            raise create_too_large_error(f"{self._name}, line {line}: the record is malformed, or") from None
        parts = []
        for block in self._blocks:
            parts.append(block)
            if (char_count := char_count - len(block)) < 0:
                break
        return "".join(parts)

    def _read_trailing_space(self, buffered_text: str, line: int) -> str:
        """Return the unread text, which must be whitespace, as must `buffered_text`."""
        rest = self._read_more_text(MAX_RECORD_CHARS, line)
        if (buffered_text + rest).strip():
            raise InputError(
                f"{self._name}, line {line}: extra data after the array. Use one array per file."
            )
        return rest


def _describe_json_error(error: Exception) -> str:
    reason = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
    return f"invalid JSON ({str(reason).removesuffix(' at').removesuffix(' starting')}). Fix or remove that record."


def write_json_records(
    file: InputFile, selected: SelectedRecords, added_fields: AddedFields, output: BinaryIO
) -> None:
    """Copy the selected lines or items of `file`, with `added_fields` inserted into their source text."""
    source, inserter = SourceText(file), _FieldInserter(file, added_fields)
    if is_json_lines(source.peek_text(), file.name):
        parts = (
            line if values is None else inserter.insert_fields(line, values)
            for line, values in select_lines(source.iter_lines(), selected)
        )
        source.write_parts(parts, output)
    else:
        blocks = codecs.iterdecode(source.blocks, "utf-8", "surrogateescape")
        items = _ItemScanner(next(blocks, ""), blocks, file.name)
        source.write_parts(_select_items(items, selected, inserter), output)


class _FieldInserter:
    """Inserts the added fields into the UTF-8 source text of a record."""

    def __init__(self, file: InputFile, added_fields: AddedFields) -> None:
        self._file, self._added_fields = file, added_fields
        keys = [json.dumps(name).encode().replace(b"%", b"%%") for name in added_fields]
        self._number_template = b"".join(b", %s: %%r" % key for key in keys)
        self._literal_template = b"".join(b", %s: %%s" % key for key in keys)
        self._key_pattern = re.compile(
            b"|".join(
                re.escape(encode_source(json.dumps(name, ensure_ascii=is_ascii)))
                for name in added_fields
                for is_ascii in {True, name.isascii()}
            )
        )

    def insert_fields(self, source: bytes, values: FieldValues) -> bytes:
        """Append `values` to an object. Any other value becomes the field `text` of a new object."""
        if _NON_JSON_VALUES.isdisjoint(values):
            members = self._number_template % tuple(values)
        else:
            members = self._literal_template % tuple(map(_encode_json_literal, values))
        end = len(source.rstrip())
        if source[end - 1] != ord("}"):
            return b'{"text": %s%s}%s' % (source[:end], members, source[end:])
        if self._key_pattern.search(source):  # parse only then: the match may be a nested key or a value
            reject_field_conflicts(self._file, json.loads(decode_source(source)), self._added_fields)
        body = source[: end - 1].rstrip()
        return b"".join((body, members, source[len(body) :]))


def _select_items(
    items: _ItemScanner, selected: SelectedRecords, inserter: _FieldInserter
) -> Iterator[bytes]:
    """Yield the source text of an array without its unselected items and the separator before each."""
    yield encode_source(items.prefix)
    next_index, values = next(selected, (-1, ()))
    first_separator, has_written = "", False
    for index, (_, _, separator, source) in enumerate(items):
        first_separator = first_separator if index else separator
        if index == next_index:
            yield encode_source(separator if has_written else first_separator)
            yield inserter.insert_fields(encode_source(source), values)
            has_written, (next_index, values) = True, next(selected, (-1, ()))
    yield encode_source(items.suffix)


def _encode_json_literal(value: float | None) -> bytes:
    return json.dumps(value if value is None or math.isfinite(value) else encode_non_finite(value)).encode()
