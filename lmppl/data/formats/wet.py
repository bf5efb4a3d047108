"""Common Crawl's WET files: WARC files with one `conversion` record, of plain text, for each page."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, BinaryIO

from lmppl.data.formats.base import AddedFields, InputFile, Records, SelectedRecords
from lmppl.errors import InputError, LmpplError, summarize_error
from lmppl.utils.file_io import MAX_RECORD_CHARS, open_compressor, read_bytes

# The field that each WARC header gives a record. `headers` has all of them under their own names.
_FIELD_HEADERS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}
_PAGE_TYPE = "conversion"
_METADATA_TYPES = ("warcinfo", "metadata", "request")
_MAGIC = b"WARC/"


@dataclass
class _WarcRecord:
    type: str
    headers: Any  # warcio's `StatusAndHeaders`
    body: bytes
    source: bytes  # the whole record, with the blank lines after it


def read_wet_records(file: InputFile) -> Records:
    """Yield a record for each page. An invalid byte is kept as a surrogate, and invalidates only its page."""
    pages = (record for record in _iter_warc_records(file) if record.type == _PAGE_TYPE)
    for number, page in enumerate(pages, 1):
        text = io.TextIOWrapper(io.BytesIO(page.body), "utf-8-sig", "surrogateescape").read()
        fields = {name: page.headers.get_header(header) for name, header in _FIELD_HEADERS.items()}
        yield number, {"text": text, **fields, "headers": dict(page.headers.headers)}


def write_wet_records(
    file: InputFile, selected: SelectedRecords, added_fields: AddedFields, output: BinaryIO
) -> None:
    """Copy the selected pages, and the records that are not pages. `added_fields` is ignored.

    Each record is compressed separately, because WARC readers reject a gzip member with several records.
    """
    page_indices, pending = count(), next(selected, None)
    is_empty = True
    for record in _iter_warc_records(file):
        if record.type == _PAGE_TYPE:
            if not pending or next(page_indices) != pending[0]:
                continue
            pending = next(selected, None)
        _write_member(record.source, output, file.name)
        is_empty = False
    if is_empty:
        _write_member(b"", output, file.name)


def _write_member(data: bytes, output: BinaryIO, name: str) -> None:
    with open_compressor(output, name) as compressor:
        compressor.write(data)


def _iter_warc_records(file: InputFile) -> Iterator[_WarcRecord]:
    from warcio.archiveiterator import WARCIterator

    stream = _RetainingStream(file)
    iterator = WARCIterator(stream, no_record_parse=True)
    for number in count(1):
        try:
            if (record := next(iterator, None)) is None:
                break
            body = record.raw_stream.read(min(record.length or 0, MAX_RECORD_CHARS))
            iterator.read_to_end()
        except LmpplError:
            raise
        except Exception as error:  # warcio's exceptions share no base class
            raise _create_corrupt_error(file, number, summarize_error(error)) from None
        if record.rec_type is None or len(body) != record.length or iterator.err_count:
            raise _create_corrupt_error(file, number, "it does not have the length that its header gives")
        if record.rec_type not in (_PAGE_TYPE, *_METADATA_TYPES):
            raise InputError(
                f"{file.name} has a WARC record of the type {record.rec_type[:40]!r}, which is not extracted text. "
                "Score the crawl's WET files instead."
            )
        yield _WarcRecord(record.rec_type, record.rec_headers, body, stream.take_bytes(iterator.offset))


def _create_corrupt_error(file: InputFile, number: int, cause: str) -> InputError:
    return InputError(
        f"{file.name} is truncated or corrupt in WARC record {number}: {cause}. Download it again."
    )


class _RetainingStream:
    """Retains the bytes that warcio reads, which returns only parsed headers, until `take_bytes` is called."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._buffer = file, bytearray()
        self._offset = 0  # of the buffer in the file

    def read(self, size: int = -1) -> bytes:
        data = read_bytes(self._file.stream, size, self._file.name)
        if data and not self.tell() and not data.startswith(_MAGIC):
            raise InputError(
                f"{self._file.name} does not begin with a WARC record. If it is compressed, end its name with .gz."
            )
        self._buffer += data
        return data

    def tell(self) -> int:
        return self._offset + len(self._buffer)

    def take_bytes(self, end: int) -> bytes:
        """Return and release the bytes before the file offset `end`."""
        data = bytes(self._buffer[: end - self._offset])
        del self._buffer[: len(data)]
        self._offset = end
        return data
