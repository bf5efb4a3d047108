"""Write and read rows as Parquet, in bounded memory."""

import errno
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmppl.errors import InputError
from lmppl.metrics.tables import ColumnTable
from lmppl.storage.stored_result import INPUT_KEY_COLUMN, KEY_GLOB
from lmppl.utils import arrow
from lmppl.utils.file_io import replace_atomically

_JSON_FIELD_METADATA = {b"spelling": b"json"}
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)


class ParquetRowWriter:
    """Spool tables until `finish`, because a user's field may change type after the first table."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(exist_ok=True)
        self._spool = tempfile.TemporaryFile(dir=path.parent, prefix=".")  # noqa: SIM115 (closed by `finish`)
        self._table_sizes: list[int] = []
        self._types: dict[str, set[Any]] = {}
        self._wide_integer_columns: set[str] = set()  # with an integer that a float64 can't represent

    def add(self, columns: ColumnTable) -> None:
        table = pa.table({name: _to_arrow_array(column) for name, column in columns.items()})
        for field in table.schema:
            self._types.setdefault(field.name, set()).add(field.type)
            is_python_column = not isinstance(columns[field.name], np.ndarray)
            if is_python_column and "int64" in str(field.type) and _has_wide_integer(columns[field.name]):
                self._wide_integer_columns.add(field.name)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        self._table_sizes.append(self._spool.write(sink.getvalue()))

    def finish(self) -> None:
        schema = pa.schema(
            {
                name: _find_common_type(types, name in self._wide_integer_columns)
                for name, types in self._types.items()
            }
        )
        self._spool.seek(0)
        with self._spool, _open_writer(self.path, schema) as writer:
            tables = (pa.ipc.open_stream(self._spool.read(size)).read_all() for size in self._table_sizes)
            arrow.write_row_groups(writer, (_cast_table(table, schema) for table in tables))


def read_tables(path: Path, columns: Sequence[str]) -> Iterator[ColumnTable]:
    with _open_reader(path) as file:
        json_columns = [field.name for field in file.schema_arrow if field.metadata == _JSON_FIELD_METADATA]
        stored_names = {name: name for name in columns}
        if "key" in columns and INPUT_KEY_COLUMN in set(file.schema_arrow.names) - set(columns):
            stored_names["key"] = INPUT_KEY_COLUMN
        for batch in file.iter_batches(columns=list(stored_names.values())):
            table = batch.to_pydict()
            for name in table.keys() & json_columns:
                table[name] = [value and json.loads(value) for value in table[name]]
            yield {name: table[stored_name] for name, stored_name in stored_names.items()}


def read_columns(path: Path, columns: Sequence[str]) -> Any:
    with _open_reader(path) as file:
        return file.read(list(columns))


def read_cells(path: Path, column: str, rows: Sequence[int]) -> dict[int, Any]:
    """Return the values of `column` by row index. A file from an earlier version may lack the column."""
    values_by_row: dict[int, Any] = {}
    offset = 0
    with _open_reader(path) as file:
        for batch in file.iter_batches(columns=[column]) if column in file.schema_arrow.names else ():
            values_by_row |= {
                row: batch[column][row - offset].as_py()
                for row in rows
                if offset <= row < offset + len(batch)
            }
            offset += len(batch)
    return values_by_row


def is_complete(path: Path) -> bool:
    try:
        with _open_reader(path) as file:
            return sum(map(len, file.iter_batches())) == file.metadata.num_rows
    except InputError:
        return False


def unify_schemas(directory: Path) -> None:
    """Rewrite the files in `directory` with one schema, so that they can be read as one table.

    A field whose type differs between corpora, such as an id, is stored as JSON text, which `read_tables` decodes.
    """
    schemas = {}
    for path in sorted(directory.glob(f"{KEY_GLOB}.parquet")):
        with suppress(InputError), _open_reader(path) as file:
            schemas[path] = file.schema_arrow
    types: dict[str, set[Any]] = {}
    for field in chain.from_iterable(schemas.values()):
        types.setdefault(field.name, set()).update({field.type} - {pa.null()})
    common_types = {
        name: pa.string() if len(field_types) > 1 else next(iter(field_types), pa.null())
        for name, field_types in types.items()
    }
    for path, schema in schemas.items():
        if dict(zip(schema.names, schema.types, strict=True)) != common_types:
            json_columns = {
                field.name
                for field in schema
                if field.metadata or field.type not in (common_types[field.name], pa.null())
            }
            unified_schema = pa.schema(
                pa.field(name, data_type, metadata=_JSON_FIELD_METADATA if name in json_columns else None)
                for name, data_type in common_types.items()
            )
            with (
                suppress(InputError),
                _open_writer(path, unified_schema) as writer,
                _open_reader(path) as file,
            ):
                for batch in file.iter_batches():
                    writer.write_table(_cast_table(batch, unified_schema))


@contextmanager
def _open_writer(path: Path, schema: Any) -> Iterator[Any]:
    with (
        replace_atomically(path) as temporary,
        pq.ParquetWriter(temporary, schema, write_page_checksum=True) as writer,
    ):
        yield writer


@contextmanager
def _open_reader(path: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None) not in (None, errno.ENOENT):  # for example, a full disk
            raise
        raise InputError(f"{path} is corrupt or missing. Rerun its job to regenerate it.") from None


def _to_arrow_array(column: Any) -> Any:
    """Convert `column` to an Arrow array, with null in place of NaN."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "if":
        return arrow.from_numpy(np.ascontiguousarray(column), column == column)
    value_types = set(map(type, column))
    try:
        if value_types == {str}:
            return arrow.from_texts(column).cast(pa.string())
        return pa.nulls(len(column)) if value_types == {type(None)} else pa.array(column, from_pandas=True)
    except _CONVERSION_ERRORS:
        return _to_string_array(column)


def _to_string_array(values: Sequence[Any]) -> Any:
    texts = (
        value if value is None or isinstance(value, str) else json.dumps(value, default=str)
        for value in values
    )
    return pa.array(
        [value and value.encode(errors="backslashreplace").decode() for value in texts], pa.string()
    )


def _has_wide_integer(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_wide_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | np.integer) and abs(int(value)) > 2**53


def _find_common_type(types: set[Any], has_wide_integer: bool) -> Any:
    """Return a type that holds the values of all `types` exactly."""
    try:
        (field,) = pa.unify_schemas(
            [pa.schema({"a": data_type}) for data_type in types], promote_options="permissive"
        )
    except pa.ArrowException:
        return pa.string()
    if has_wide_integer and len(types - {pa.null()}) > 1 and "double" in str(field.type):
        return pa.string()
    return pa.string() if "struct<>" in str(field.type) else field.type  # Parquet has no empty struct


def _cast_table(table: Any, schema: Any) -> Any:
    return pa.table([_cast_column(table, field) for field in schema], schema=schema)


def _cast_column(table: Any, field: Any) -> Any:
    if field.name not in table.column_names:
        return pa.nulls(len(table), field.type)
    column = table[field.name]
    if column.type == field.type:
        return column
    return (
        _to_string_array(column.to_pylist())
        if field.type == pa.string()
        else column.cast(field.type, safe=False)
    )
