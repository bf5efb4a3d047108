"""Reading and writing CSV and TSV, in the dialects of spreadsheets and scripts. Every value is a string."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import BinaryIO

from lmppl.data.documents import BadValueError
from lmppl.data.formats.base import (
    AddedFields,
    InputFile,
    Records,
    SelectedRecords,
    reject_field_conflicts,
)
from lmppl.data.formats.source_text import SourceText, decode_source, encode_source
from lmppl.errors import InputError
from lmppl.utils.file_io import MAX_RECORD_CHARS
from lmppl.utils.text_decoding import NUL_BYTE_MESSAGE

# The number of a row's first line, its line count, and its cells.
NumberedCells = tuple[int, int, list[str] | BadValueError]
MAX_QUOTED_LINES = 10_000


class DelimitedReader:
    """Reads the records of a table with their line numbers. The constructor reads the header."""

    def __init__(self, lines: Iterator[str], name: str, delimiter: str) -> None:
        """Detect the delimiter from the header: a tab, `delimiter`, ";" or ","."""
        self._name, numbered = name, enumerate(lines, 1)
        self.header_line, first = next(
            ((n, line) for n, line in numbered if line.strip(",;\t \n")), (0, "text")
        )
        # Exporters write a `sep=` line for Excel.
        if hint := re.fullmatch(r"sep=(.)\n", first):
            delimiter, self.header_line, first = hint[1], self.header_line + 1, next(lines, "text")
        unquoted = re.sub(r'"[^"]*"', "", first)
        self.delimiter = "\t" if "\t" in unquoted else max(delimiter + ";,", key=unquoted.count)
        self._header_text, lines = first.strip()[:60], chain([first], lines)
        is_csv = self.delimiter != "\t" and self.delimiter in unquoted
        # In a file that was typed by hand, such as `id, text`, the space after a delimiter is not data.
        self.has_spaces = is_csv and first.count(self.delimiter + " ") == first.count(self.delimiter)
        if is_csv:
            self._rows = self._read_quoted_rows(lines)
        else:
            self._rows = _read_plain_rows(lines, self.header_line, is_tsv=self.delimiter == "\t")
        _, self.header_line_count, header = next(self._rows, (0, 0, []))
        if isinstance(header, BadValueError):
            raise InputError(f"{name}, line {self.header_line}: {header}")
        self.header = [column.strip() for column in header]
        if duplicates := [column for column, count in Counter(self.header).items() if column and count > 1]:
            raise InputError(
                f"{name}, line {self.header_line}: duplicate column {duplicates[0]!r}. Rename one."
            )

    def iter_rows(self) -> Iterator[NumberedCells]:
        """Yield each row that is a record, valid or not. A row of empty cells is not one."""
        for line, line_count, row in self._rows:
            if isinstance(row, BadValueError):
                yield line, line_count, row
            elif "\0" in (text := "".join(row)):
                yield line, line_count, BadValueError(NUL_BYTE_MESSAGE)
            elif len(self.header) == 1 or text.strip():
                cells = row if self._fits_header(row) else self._create_column_count_error(row)
                yield line, line_count, cells

    def iter_records(self) -> Iterator[tuple[int, dict[str, str] | BadValueError]]:
        for line, _, row in self.iter_rows():
            yield line, row if isinstance(row, BadValueError) else dict(zip(self.header, row, strict=False))

    def _fits_header(self, row: list[str]) -> bool:
        """Return True if `row` has a cell for each named column, and only empty ones after the last column."""
        column_count = len(self.header)
        return len(row) == column_count or not (any(row[column_count:]) or any(self.header[len(row) :]))

    def _read_quoted_rows(self, lines: Iterator[str]) -> Iterator[NumberedCells]:
        """Yield the rows of CSV. After an unclosed quote, resume at the next line, so only its row is lost."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
        row_lines: list[str] = []
        pushed_back: deque[str] = deque()

        def iter_lines() -> Iterator[str]:
            while text := pushed_back.popleft() if pushed_back else next(lines, ""):
                row_lines.append(text)
                yield text

        line, rows = self.header_line, None
        while True:
            rows = rows or csv.reader(
                iter_lines(), delimiter=self.delimiter, strict=True, skipinitialspace=self.has_spaces
            )
            row: list[str] | BadValueError
            try:
                row = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                row = BadValueError(
                    f"invalid CSV up to line {line + len(row_lines) - 1} ({error}). "
                    "Close the quote, and double any quote inside a field."
                )
            if (
                len(row_lines) > 1
                and line > self.header_line
                and self._has_unclosed_quote(row, row_lines, line)
            ):
                pushed_back.extendleft(reversed(row_lines[1:]))
                del row_lines[1:]
                rows = None  # its line iterator may be exhausted
            if row:
                yield line, len(row_lines), row
            line += len(row_lines)
            row_lines.clear()

    def _has_unclosed_quote(self, row: list[str] | BadValueError, row_lines: list[str], line: int) -> bool:
        """Return True if `row` is invalid, and its lines after the first are to be parsed as other rows.

        Raise InputError if only some of them can be rows: the end of the invalid row is then unknown.
        """
        if isinstance(row, list) and self._fits_header(row):
            return False
        inner_lines = filter(str.strip, row_lines[1:-1])
        are_rows = {self._fits_header(text.rstrip("\n").split(self.delimiter)) for text in inner_lines}
        if isinstance(row, list):
            return are_rows == {True}
        if len(are_rows) > 1:
            raise InputError(f"{self._name}, line {line}: {row}")
        return True

    def _create_column_count_error(self, row: list[str]) -> BadValueError:
        return BadValueError(
            f"{len(row)} fields, but the header on line {self.header_line} ({self._header_text!r}) has "
            f"{len(self.header)}. Remove any title above the header, and quote cells that contain {self.delimiter!r}."
        )


def _read_plain_rows(lines: Iterator[str], start: int, is_tsv: bool) -> Iterator[NumberedCells]:
    """Yield the rows of TSV or, if `is_tsv` is False, of single-column CSV, in which a comma is text.

    Most such files use no quoting, so a quote is literal unless the record is quoted exactly as by a spreadsheet.
    """
    lookahead: deque[str] = deque()
    column_count, all_quoted = 0, False
    while (line := lookahead.popleft() if lookahead else next(lines, None)) is not None:
        row, consumed_count = line.removesuffix("\n").split("\t", -1 if is_tsv else 0), 0
        if not column_count:
            column_count, all_quoted = len(row), line.startswith('"') or not is_tsv
        if line.startswith('"') or '\t"' in line:
            quoted, extra_line_count = _parse_quoted_record(line, lookahead, lines, all_quoted)
            are_complete_rows = column_count > 1 and all(
                s.count("\t") == column_count - 1 for s in islice(lookahead, extra_line_count)
            )
            if len(quoted) == column_count and not (
                extra_line_count and len(row) == column_count and are_complete_rows
            ):
                row, consumed_count = quoted, extra_line_count
        if line != "\n":
            yield start, 1 + consumed_count, row
        for _ in range(consumed_count):
            lookahead.popleft()
        start += 1 + consumed_count


_FIELD = r'"(?:[^"]|"")*+"|(?!")[^\t\n]*+'
_RECORD = re.compile(rf"(?:(?:{_FIELD})\t)*+(?:{_FIELD})\n?")


def _parse_quoted_record(
    line: str, lookahead: deque[str], lines: Iterator[str], all_quoted: bool
) -> tuple[list[str], int]:
    """Return the fields of the quoted record at `line`, and the number of `lookahead` lines that it spans."""
    quote_count, extra_line_count = line.count('"'), 0
    while quote_count % 2 and extra_line_count < MAX_QUOTED_LINES:
        if extra_line_count == len(lookahead):
            lookahead.extend(islice(lines, 1))
        if extra_line_count == len(lookahead):
            break
        quote_count += lookahead[extra_line_count].count('"')
        extra_line_count += 1
    text = "".join([line, *islice(lookahead, extra_line_count)])
    if not _RECORD.fullmatch(text):
        return [], 0
    fields = re.findall(rf"(?:^|\t)({_FIELD})", text.removesuffix("\n"))
    for index, field in enumerate(fields):
        if field.startswith('"') and (all_quoted or re.search(r'^$|["\t\n]', field[1:-1])):
            fields[index] = field[1:-1].replace('""', '"')
    return fields, extra_line_count


def read_delimited_records(delimiter: str, file: InputFile) -> Records:
    return DelimitedReader(file.iter_lines(), file.name, delimiter).iter_records()


def write_delimited_records(
    delimiter: str, file: InputFile, selected: SelectedRecords, added_fields: AddedFields, output: BinaryIO
) -> None:
    """Copy the header and the selected rows of `file`, with cells for `added_fields` appended to each."""
    source = SourceText(file)
    copier = _RowCopier(map(decode_source, source.iter_lines()), file.name, delimiter)
    reject_field_conflicts(file, copier.reader.header, added_fields)
    source.write_parts(map(encode_source, copier.select_rows(selected, added_fields)), output)


class _RowCopier:
    """Parses a table to find the lines of each row, and keeps their source text."""

    def __init__(self, source_lines: Iterator[str], name: str, delimiter: str) -> None:
        self._buffer: deque[str] = deque()  # source lines that the reader has consumed
        self._line = 1  # the number of the first of those
        self.reader = DelimitedReader(map(self._buffer_line, source_lines), name, delimiter)
        self._separator = self.reader.delimiter + " " * self.reader.has_spaces

    def select_rows(self, selected: SelectedRecords, added_fields: AddedFields) -> Iterator[str]:
        """Yield the output text. A line that is not a record is kept if the row above it is."""
        reader = self.reader
        yield from self._pop_lines(reader.header_line - 1)
        if header := "".join(self._pop_lines(reader.header_line_count)):
            names = (_quote_cell(name) if re.search(r'[,;"\s]', name) else name for name in added_fields)
            yield self._append_cells(header, reader.header, names)
        (next_index, values), is_kept = next(selected, (-1, ())), True
        for index, (line, line_count, cells) in enumerate(reader.iter_rows()):
            if line > self._line:
                empty_rows = self._pop_empty_rows(line - self._line, len(added_fields))
                yield from empty_rows if is_kept else ()
            if next_index < 0:
                return
            text = "".join(self._pop_lines(line_count))
            if is_kept := index == next_index:
                assert isinstance(cells, list), "an invalid row has no score"
                yield self._append_cells(text, cells, ("" if v is None else repr(v) for v in values))
                next_index, values = next(selected, (-1, ()))
        yield from self._pop_empty_rows(len(self._buffer), len(added_fields)) if is_kept else ()

    def _buffer_line(self, source_line: str) -> str:
        """Buffer `source_line`, and return it with the line ending that the reader expects."""
        self._buffer.append(source_line)
        return source_line.rstrip("\r\n") + "\n" if "\r" in source_line[-2:] else source_line

    def _pop_lines(self, count: int) -> list[str]:
        self._line += count
        return [self._buffer.popleft() for _ in range(count)]

    def _pop_empty_rows(self, count: int, added_count: int) -> list[str]:
        """Pop blank lines and rows of empty cells. Extend the latter, so that all rows have one length."""
        return [
            _insert_before_newline(text, self._separator * added_count)
            if self.reader.delimiter in text
            else text
            for text in self._pop_lines(count)
        ]

    def _append_cells(self, text: str, cells: list[str], added_cells: Iterable[str]) -> str:
        """Insert `added_cells` into a row's source `text`, after the header's last column."""
        delimiter, missing_count = self.reader.delimiter, len(self.reader.header) - len(cells)
        added_text = self._separator.join([delimiter * missing_count, *added_cells])
        if missing_count < 0:  # the cells past the header are empty
            extra_cells = rf'(?=(?:{re.escape(delimiter)} *(?:"")?){{{-missing_count}}}[\r\n]*\Z)'
            return added_text.join(re.split(extra_cells, text, maxsplit=1))
        # Single-column CSV needs no quotes until it gains a second column.
        if len(self.reader.header) == 1 and delimiter != "\t" and text.rstrip("\r\n") == cells[0]:
            needs_quotes = delimiter in text or text.startswith('"')
            text = _quote_cell(cells[0]) + text[len(cells[0]) :] if needs_quotes else text
        return _insert_before_newline(text, added_text)


def _insert_before_newline(text: str, inserted_text: str) -> str:
    body = text.rstrip("\r\n")
    return body + inserted_text + text[len(body) :]


def _quote_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
