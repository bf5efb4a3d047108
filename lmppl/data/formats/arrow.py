"""Reading and writing Arrow's IPC stream format, in which `datasets` saves its rows."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from lmppl.data.formats.base import AddedFields, InputFile, Records, SelectedRecords
from lmppl.data.formats.record_batches import convert_rows, extend_schema, select_rows, translate_read_errors


def read_arrow_records(file: InputFile) -> Records:
    """Yield the rows, with only the needed columns."""
    schema, batches = _open_stream(file)
    columns, number = list(filter(file.is_column_needed, schema.names)) or schema.names[:1], 1
    for batch in batches:
        with translate_read_errors(file.name, "Arrow stream"):
            needed = batch.select(columns)
            needed.validate(full=True)  # the stream reader does not check offsets
            yield from convert_rows(needed, number, schema.names)
        number += len(batch)


def write_arrow_records(
    file: InputFile, selected: SelectedRecords, added_fields: AddedFields, output: BinaryIO
) -> None:
    """Copy the selected rows with the same schema, and a column for each of `added_fields`."""
    import pyarrow as pa

    schema, batches = _open_stream(file, should_validate=True)
    schema = extend_schema(file, schema, added_fields)
    with pa.ipc.new_stream(output, schema) as writer:
        for batch in select_rows(batches, selected, schema):
            writer.write_batch(batch)


def _open_stream(file: InputFile, should_validate: bool = False) -> tuple[Any, Iterator[Any]]:
    """Return the schema and the record batches."""
    import pyarrow as pa

    with translate_read_errors(file.name, "Arrow stream"):
        reader = pa.ipc.open_stream(file.stream)

    def iter_batches() -> Iterator[Any]:
        with translate_read_errors(file.name, "Arrow stream"):
            for batch in reader:
                batch.validate(full=should_validate)
                yield batch

    return reader.schema, iter_batches()
