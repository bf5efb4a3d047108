"""The table of file formats, with the reader and the writer of each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, Literal

from lmppl.config.settings import FileFormat
from lmppl.data.formats.arrow import read_arrow_records, write_arrow_records
from lmppl.data.formats.bag_of_words import read_ldac_records
from lmppl.data.formats.base import AddedFields, InputFile, Records, SelectedRecords
from lmppl.data.formats.delimited import read_delimited_records, write_delimited_records
from lmppl.data.formats.json_records import read_json_lines, read_json_records, write_json_records
from lmppl.data.formats.parquet import read_parquet_records, write_parquet_records
from lmppl.data.formats.text import write_text_lines
from lmppl.data.formats.token_ids import read_bin_records, read_npy_records
from lmppl.data.formats.wet import read_wet_records, write_wet_records

Reader = Callable[[InputFile], Records]
Writer = Callable[[InputFile, SelectedRecords, AddedFields, BinaryIO], None]


@dataclass(frozen=True)
class FormatHandler:
    read_records: Reader | None  # None for plain text, which has no records
    write_records: Writer | None = None  # None if `lmppl filter` does not support the format
    read_partition: Reader | None = None  # reads one shard of a file; None if a reader cannot start mid-file
    record_unit: Literal["line", "row", "page"] = "line"  # what record numbers count, and shards align to
    has_header: bool = False
    adds_fields: bool = True  # False if the writer can only select records
    compresses_output: bool = False  # True if the writer applies the file's compression itself


def _create_delimited_handler(delimiter: str) -> FormatHandler:
    """Return a handler without `read_partition`, because a quoted cell can contain a newline."""
    return FormatHandler(
        partial(read_delimited_records, delimiter),
        partial(write_delimited_records, delimiter),
        has_header=True,
    )


FORMAT_HANDLERS: dict[FileFormat, FormatHandler] = {
    "json": FormatHandler(read_json_records, write_json_records, read_json_lines),
    "csv": _create_delimited_handler(","),
    "tsv": _create_delimited_handler("\t"),
    "parquet": FormatHandler(read_parquet_records, write_parquet_records, read_parquet_records, "row"),
    "arrow": FormatHandler(read_arrow_records, write_arrow_records, record_unit="row"),
    "text": FormatHandler(None, write_text_lines, adds_fields=False),
    "ldac": FormatHandler(read_ldac_records),
    "npy": FormatHandler(read_npy_records, record_unit="row"),
    "bin": FormatHandler(read_bin_records, record_unit="row"),
    "wet": FormatHandler(
        read_wet_records, write_wet_records, record_unit="page", adds_fields=False, compresses_output=True
    ),
}
WRITABLE_FORMATS = tuple(name for name, handler in FORMAT_HANDLERS.items() if handler.write_records)
