"""Plain text. It has no records: `CorpusReader` streams its blocks or lines as documents."""

from operator import itemgetter
from typing import BinaryIO

from lmppl.data.formats.base import AddedFields, InputFile, SelectedRecords
from lmppl.data.formats.source_text import SourceText, select_lines


def write_text_lines(
    file: InputFile, selected: SelectedRecords, added_fields: AddedFields, output: BinaryIO
) -> None:
    """Copy the selected lines. A line has no fields, so `added_fields` is ignored."""
    source = SourceText(file)
    source.write_parts(map(itemgetter(0), select_lines(source.iter_lines(), selected)), output)
