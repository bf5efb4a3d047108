"""The writing pass, which copies the selected records of each input file to the staging area."""

import inspect
import shutil
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

import numpy as np

from lmppl.config.settings import DataSettings
from lmppl.data.formats.base import AddedFields, FieldValues, InputFile, reject_field_conflicts
from lmppl.data.formats.detection import detect_format
from lmppl.data.formats.registry import FORMAT_HANDLERS
from lmppl.data.snapshots import FileSnapshot, create_input_changed_error, reject_input_changes
from lmppl.data.sources.filesystem import DataFile
from lmppl.filtering.positions import INDEX_BITS
from lmppl.filtering.spool import Spool
from lmppl.filtering.staging import StagedFile, StagingArea
from lmppl.metrics.tables import as_list
from lmppl.utils.file_io import open_bytes, open_compressor
from lmppl.utils.text_decoding import read_blocks

CONVERSION_ROWS = 1 << 12


@dataclass(frozen=True)
class AddedField:
    name: str  # in the output
    column: str  # of `RECORD_DTYPE`
    value_type: type


@dataclass(frozen=True)
class WriteTask:
    snapshot: FileSnapshot
    output_name: str
    rows: range  # of the spool of kept records


@dataclass(frozen=True)
class FileWriter:
    """Workers call this with the tasks of one shard's files."""

    settings: DataSettings
    splits_by_line: bool
    added_fields: Sequence[AddedField]
    may_drop_records: bool
    kept_records: Spool
    staging_area: StagingArea

    def __call__(self, tasks: Sequence[WriteTask]) -> list[StagedFile]:
        staged_files = []
        for task in tasks:
            file = task.snapshot.file
            is_document = not self.splits_by_line and detect_format(file.name, self.settings) == "text"
            if task.rows or not is_document:
                write_content = (
                    partial(_copy_file, file) if is_document else partial(self._write_records, task)
                )
                with reject_input_changes([task.snapshot]):
                    staged_files.append(self.staging_area.stage_file(task.output_name, write_content))
        return staged_files

    def _write_records(self, task: WriteTask, output: BinaryIO) -> None:
        file, selected = task.snapshot.file, self._iter_selected_records(task.rows)
        handler = FORMAT_HANDLERS[detect_format(file.name, self.settings)]
        assert handler.write_records, "the plan rejects a format without a writer"
        with (
            _open_input(file, self.settings) as source,
            nullcontext(output)
            if handler.compresses_output
            else open_compressor(output, task.output_name) as compressor,
        ):
            source = replace(source, may_drop_records=self.may_drop_records)
            handler.write_records(source, selected, get_field_types(self.added_fields), compressor)
        # For a server that reports no versions, too few records are the only evidence of a change.
        if task.rows and inspect.getgeneratorstate(selected) != inspect.GEN_CLOSED:
            raise create_input_changed_error(file.name)

    def _iter_selected_records(self, rows: range) -> Generator[tuple[int, FieldValues], None, None]:
        for start in rows[::CONVERSION_ROWS]:
            records = self.kept_records.read_rows(start, min(start + CONVERSION_ROWS, rows.stop))
            columns = (_to_values(records[field.column], field.value_type) for field in self.added_fields)
            indices = records["position"] & ((1 << INDEX_BITS) - 1)
            yield from zip(indices.tolist(), zip(*columns, strict=True), strict=True)


def find_file_rows(records: Spool, file_count: int) -> list[range]:
    """Return the rows of `records` that belong to each file."""
    counts = np.zeros(file_count, np.int64)
    for rows in records.iter_blocks():
        np.add.at(counts, rows["position"] >> INDEX_BITS, 1)
    stops = np.cumsum(counts)
    return list(map(range, (stops - counts).tolist(), stops.tolist()))


def check_first_record(file: DataFile, settings: DataSettings, added_fields: Sequence[AddedField]) -> None:
    """Raise before scoring if the first record of `file` has an added field. The writers check the others."""
    if read_records := FORMAT_HANDLERS[detect_format(file.name, settings)].read_records:
        with _open_input(file, settings) as source:
            source.is_column_needed = lambda column: False
            if isinstance(record := next(read_records(source), (0, None))[1], Mapping):
                reject_field_conflicts(source, record, get_field_types(added_fields))


def get_field_types(added_fields: Sequence[AddedField]) -> AddedFields:
    return {field.name: field.value_type for field in added_fields}


@contextmanager
def _open_input(file: DataFile, settings: DataSettings) -> Iterator[InputFile]:
    with open_bytes(file.name, file.open()) as stream:
        blocks = read_blocks(stream, file.name, settings.encoding, strict=False)
        yield InputFile(file.name, stream, blocks, encoding=settings.encoding)


def _copy_file(file: DataFile, output: BinaryIO) -> None:
    with file.open() as stream:
        shutil.copyfileobj(stream, output)


def _to_values(column: np.ndarray, value_type: type) -> list[float | int | None]:
    """Convert `column` to a list of `value_type`, with None in place of NaN."""
    values = as_list(column)
    if value_type is int and column.dtype.kind == "f":
        return [None if value is None else int(value) for value in values]
    return values
