"""A single pass over a corpus or a shard, which yields its documents in order and collects `ReadStats`."""

from collections.abc import Callable, Iterable, Iterator, Sized
from fractions import Fraction
from functools import partial
from itertools import chain, dropwhile
from typing import Any, BinaryIO, Literal, cast

from lmppl.data.choices import ChoiceRecordParser, get_choice_fields
from lmppl.data.corpus import Corpus
from lmppl.data.documents import BadValueError, Document, TokenIds, validate_text
from lmppl.data.fields import (
    RecordParser,
    create_plain_text_error,
    get_requested_fields,
    is_column_needed,
    read_head,
)
from lmppl.data.formats.base import InputFile, Records, peek_blocks
from lmppl.data.formats.detection import check_plain_text, detect_format
from lmppl.data.formats.registry import FORMAT_HANDLERS, FormatHandler
from lmppl.data.formats.token_files import read_token_file
from lmppl.data.read_stats import ReadStats
from lmppl.data.sharding import LineRangeStream, Shard, create_single_shard
from lmppl.data.sources.filesystem import DataFile
from lmppl.data.sources.sidecars import is_token_file
from lmppl.data.token_records import unpack_documents
from lmppl.errors import BadRecordError
from lmppl.utils.file_io import MAX_RECORD_CHARS, open_bytes
from lmppl.utils.text_decoding import NUL_BYTE_MESSAGE, count_lines, read_blocks, split_lines

DocumentUnit = Literal["file", "line", "row"]  # a row is a line with its newline; a blank row is empty
Head = list[tuple[int, Any]]  # the first records of a source


class CorpusReader:
    def __init__(self, corpus: Corpus, shard: Shard | None = None) -> None:
        self.corpus, self.settings, self.shard = corpus, corpus.settings, shard or create_single_shard(corpus)
        self.read_stats = ReadStats()
        self._requested_fields = get_requested_fields(corpus.settings, corpus.requested_fields)
        self._requested_fields += get_choice_fields(corpus.settings)
        self._char_count = 0  # characters read from text files
        self._get_fraction_read: Callable[[], float | None] = lambda: None

    def iter_documents(self, unit: DocumentUnit = "file") -> Iterator[Document]:
        """Yield every document in order. `unit` says how to split a text file; `--lines` overrides it."""
        if self.corpus.records is not None:
            yield from self._read_memory(self.corpus.records)
        offset = -self.shard.span[0] if self.shard.span else 0
        for file in self.shard.files:
            raw = file.open()
            if file.size:
                self._get_fraction_read = partial(
                    _compute_fraction_read, raw, offset, file.size, self.shard.size
                )
            with open_bytes(file.name, raw) as stream:
                yield from self._read_file(stream, file, "line" if self.settings.lines else unit)
            offset += file.size or 0

    def estimate_progress(self, char_count: int) -> float | None:
        """Return the fraction of the corpus that is done after `char_count` characters, or None if unknown."""
        fraction_read, (start, end) = self._get_fraction_read(), self.shard.progress
        consumed = min(1, char_count / self._char_count) if self._char_count else 1  # text is prefetched
        return fraction_read and start + (end - start) * min(1, fraction_read) * consumed

    def reject_record(self, error: BadRecordError) -> None:
        """Raise `error`, or with `--skip-bad` add it to the skipped records."""
        if not self.settings.skip_bad:
            raise self._add_skip_hint(error) from None
        self.read_stats.skipped_records.append(error)

    def _read_memory(self, items: Any) -> Iterator[Document]:
        name, head, start = self.corpus.name, None, 0
        if self.shard.span:
            head, (start, end) = self._read_head(enumerate(items, 1), False), self.shard.span
            items = items.select(range(start, end)) if hasattr(items, "select") else items[start:end]
        return self._parse_records(self._enumerate_items(items, start), name, None, f"{name}, item", head)

    def _read_file(self, stream: BinaryIO, file: DataFile, unit: DocumentUnit) -> Iterator[Document]:
        name, file_format = file.name, detect_format(file.name, self.settings)
        handler, self.read_stats.record_count = FORMAT_HANDLERS[file_format], 0
        if is_token_file(file, file_format):
            self.read_stats.formats[file.layout] = None
            records = read_token_file(file, stream, self.settings.id_dtype, self.shard.span)
            return self._parse_records(records, name, name, f"{name}, row", head=[])
        self.read_stats.formats[file_format] = None
        if self.shard.span:
            return self._read_byte_range(stream, file, handler, *self.shard.span)
        source, location = self._create_input(stream, name), f"{name}, {handler.record_unit}"
        if handler.read_records:
            records = handler.read_records(source)
            return self._parse_records(records, name, name, location, None, handler.has_header)
        blocks = read_blocks(stream, name, self.settings.encoding) if unit == "file" else source.blocks
        return self._parse_text(blocks, file, unit, location)

    def _read_byte_range(
        self, stream: BinaryIO, file: DataFile, handler: FormatHandler, start: int, end: int
    ) -> Iterator[Document]:
        """Read one shard of a file. Fields are resolved on the file's first records, so that all shards agree."""
        name, head = file.name, None
        if handler.read_records:
            head = self._read_head(handler.read_records(self._create_input(stream, name)), False)
        if handler.record_unit == "row":
            source, location = self._create_input(stream, name), f"{name}, row"
            source.row_fractions = Fraction(start, file.size), Fraction(end, file.size)
        else:
            source = self._create_input(cast(BinaryIO, LineRangeStream(stream, start, end)), name)
            source.blocks = map(self._count_lines, source.blocks)
            location = f"{name} from byte {start:,}, line" if start else f"{name}, line"
            self.read_stats.line_count = -1  # the last newline is also the first of the next byte range
        if handler.read_partition:
            return self._parse_records(handler.read_partition(source), name, name, location, head)
        return self._parse_text(source.blocks, file, "line", location)

    def _create_input(self, stream: BinaryIO, name: str) -> InputFile:
        is_needed = partial(is_column_needed, requested_fields=self._requested_fields)
        return InputFile(name, stream, self._decode_blocks(stream, name), self.settings.id_dtype, is_needed)

    def _decode_blocks(self, stream: BinaryIO, name: str) -> Iterator[str]:
        """Decode `stream`. With `--skip-bad`, an invalid byte invalidates only its own record."""
        try:
            yield from read_blocks(stream, name, self.settings.encoding, strict=not self.settings.skip_bad)
        except BadRecordError as error:
            raise self._add_skip_hint(error) from None

    def _add_skip_hint(self, error: BadRecordError) -> BadRecordError:
        return error if self.corpus.is_training else error.with_skip_hint()

    def _read_head(self, records: Records, is_table: bool) -> Head:
        from_first_valid = dropwhile(lambda item: isinstance(item[1], BadValueError), records)
        return read_head(from_first_valid, self._requested_fields, is_table)

    def _parse_records(
        self,
        records: Records,
        source: str,
        file: str | None,
        location: str,
        head: Head | None,
        is_table: bool = False,
    ) -> Iterator[Document]:
        index, parser = -1, None
        for number, record in records:  # report a malformed first record, rather than a missing field
            if not isinstance(record, BadValueError):
                records = chain([(number, record)], records)
                if head is None:
                    records = chain(head := self._read_head(records, is_table), records)
                parser_type = ChoiceRecordParser if self.settings.choices else RecordParser
                parser = parser_type(head, source, self.settings, self.corpus.requested_fields, is_table)
                self.read_stats.fields |= dict.fromkeys(parser.scored_fields)
                break
            self.reject_record(BadRecordError(location, number, str(record)))
            index += 1
        for number, record in records:
            index += 1
            try:
                document = cast(RecordParser, parser).parse_record(record, file, location, number, index)
            except BadValueError as error:
                self.reject_record(BadRecordError(location, number, str(error)))
            else:
                if type(document.text) is TokenIds and document.text.document_ends:
                    yield from unpack_documents(document, document.text)
                else:
                    yield document
        self.read_stats.record_count = index + 1

    def _parse_text(
        self, blocks: Iterator[str], file: DataFile, unit: DocumentUnit, location: str
    ) -> Iterator[Document]:
        name = file.name
        if missing := [field for field in self._requested_fields if field not in ("text", "file")]:
            raise create_plain_text_error(name, missing[0])
        keeps_text = "text" in self.corpus.requested_fields
        try:
            head, blocks = peek_blocks(map(self._count_chars, blocks))
            if self.settings.format is None and not self.shard.is_continuation:
                check_plain_text(head, name)
            if unit == "file":
                # A file that `--skip-bad` may skip is read completely before any of it is scored.
                is_eager = keeps_text or (self.settings.skip_bad and (file.size or 0) <= MAX_RECORD_CHARS)
                text = "".join(blocks) if is_eager else blocks
                yield Document(text, {"text": text} if keeps_text else None, name, location)
                return
        except BadRecordError as error:
            if unit != "file":
                raise
            self.reject_record(error)
            return
        for number, line in enumerate(split_lines(blocks, name), 1):
            if unit == "line" and line.isspace():
                continue
            index = self.read_stats.record_count
            self.read_stats.record_count += 1
            text = line.removesuffix("\n") if unit == "line" else "" if line.isspace() else line
            try:
                if "\0" in validate_text(text):
                    raise BadValueError(NUL_BYTE_MESSAGE)
            except BadValueError as error:
                self.reject_record(BadRecordError(location, number, str(error)))
            else:
                yield Document(text, {"text": text} if keeps_text else None, name, location, number, index)

    def _count_chars(self, block: str) -> str:
        self._char_count += len(block)
        return block

    def _count_lines(self, block: str) -> str:
        self.read_stats.line_count += count_lines(block)
        return block

    def _enumerate_items(self, items: Iterable[Any], start: int) -> Records:
        number, total = start, len(items) if isinstance(items, Sized) else None
        self._get_fraction_read = lambda: (number - start) / total if total else None
        for number, item in enumerate(items, start + 1):
            yield number, item


def validate_corpus(corpus: Corpus) -> None:
    """Read up to the first non-empty document, so that a wrong column or an empty file fails early."""
    if not corpus.is_rereadable:
        return
    for document in CorpusReader(corpus).iter_documents():
        if document.messages or not isinstance(document.text, str | Iterator) or any(document.iter_blocks()):
            return
    raise corpus.create_no_text_error()


def _compute_fraction_read(raw: BinaryIO, offset: int, file_size: int, shard_size: int) -> float:
    return (offset + (file_size if raw.closed else raw.tell())) / shard_size
