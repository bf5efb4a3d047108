"""Reading and writing Parquet. pyarrow is imported on first use."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, BinaryIO

import numpy as np

from lmppl.data.formats.base import AddedFields, InputFile, Records, SelectedRecords
from lmppl.data.formats.parquet_metadata import add_spark_fields, find_range_index, store_range_index
from lmppl.data.formats.record_batches import (
    READ_BATCH_ROWS,
    convert_rows,
    extend_schema,
    select_rows,
    translate_read_errors,
)
from lmppl.errors import InputError

WRITE_BATCH_ROWS = 1024
MAX_NANOSECOND_TIMESTAMP = (2**63 - 1) // 1000  # in microseconds: the year 2262
# The writer's name for each codec in a file's metadata. It can't write any other, and then uses Snappy.
_CODEC_NAMES = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"} | {
    name: name for name in ("GZIP", "BROTLI", "LZ4", "ZSTD")
}


def read_parquet_records(file: InputFile) -> Records:
    """Yield the rows within `file.row_fractions`, or all rows, with only the needed columns."""
    with translate_read_errors(file.name, "Parquet"):
        parquet = _open_parquet(file)
        sizes = (parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups))
        bounds, names = list(accumulate(sizes, initial=0)), parquet.schema_arrow.names
        start, end = (int(fraction * bounds[-1]) for fraction in file.row_fractions or (0, 1))
        groups = [group for group, (low, high) in enumerate(pairwise(bounds)) if low < end and high > start]
        offset = bounds[groups[0]] if groups else 0
        columns = list(filter(file.is_column_needed, names)) or names[:1]
        for batch in parquet.iter_batches(READ_BATCH_ROWS, groups, columns):
            low = max(0, start - offset)
            yield from convert_rows(batch[low : max(low, end - offset)], offset + low + 1, names)
            if (offset := offset + len(batch)) >= end:
                return


def write_parquet_records(
    file: InputFile, selected: SelectedRecords, added_fields: AddedFields, output: BinaryIO
) -> None:
    """Copy the selected rows with the same schema and codec, and a column for each of `added_fields`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from lmppl.utils.arrow import from_numpy, write_row_groups

    with translate_read_errors(file.name, "Parquet"):
        parquet = _open_parquet(file)
        schema, options = parquet.schema_arrow, _get_writer_options(parquet)
    index = find_range_index(schema, parquet.metadata.num_rows) if file.may_drop_records else None
    source_schema = store_range_index(schema, index) if index else schema
    schema = add_spark_fields(extend_schema(file, source_schema, added_fields), added_fields)

    def iter_batches() -> Iterator[Any]:
        offset = 0
        with translate_read_errors(file.name, "Parquet"):
            for batch in parquet.iter_batches(WRITE_BATCH_ROWS):
                if index:
                    labels = index.start + index.step * np.arange(offset, offset := offset + len(batch))
                    batch = batch.append_column(source_schema.names[-1], from_numpy(labels))
                yield batch

    writable_schema = pa.schema(map(_replace_struct_views, schema), schema.metadata)
    with pq.ParquetWriter(output, writable_schema, **options) as writer:
        tables: Iterator[Any] = map(pa.table, select_rows(iter_batches(), selected, schema))
        if writable_schema != schema:
            tables = (table.cast(writable_schema) for table in tables)
        write_row_groups(writer, tables)


def _open_parquet(file: InputFile) -> Any:
    """Open `file` with a unit for INT96 timestamps that preserves every value in the needed columns.

    INT96 has nanoseconds and any year. Arrow's 64 bits represent nanoseconds only from 1677 to 2262, and overflow
    silently outside that range.
    """
    import pyarrow.parquet as pq

    options = {"buffer_size": 1 << 20, "pre_buffer": False}
    in_nanoseconds = pq.ParquetFile(file.stream, **options)
    paths = [
        column.path
        for column in in_nanoseconds.schema
        if column.physical_type == "INT96" and file.is_column_needed(column.path.partition(".")[0])
    ]
    if not paths:
        return in_nanoseconds
    in_microseconds = pq.ParquetFile(file.stream, coerce_int96_timestamp_unit="us", **options)
    has_overflow = has_nanoseconds = False
    for nanoseconds, microseconds in zip(
        _iter_timestamps(in_nanoseconds, paths), _iter_timestamps(in_microseconds, paths), strict=True
    ):
        has_overflow |= bool((np.abs(microseconds) >= MAX_NANOSECOND_TIMESTAMP).any())
        has_nanoseconds |= bool((nanoseconds != microseconds * 1000).any())  # both overflow alike
    if has_overflow and has_nanoseconds:
        raise InputError(
            f"{file.name} has INT96 timestamps with nanoseconds and with years outside 1677 to 2262 "
            f"({', '.join(paths)}), and no Arrow type represents both. Export them as strings or in microseconds."
        )
    return in_microseconds if has_overflow else in_nanoseconds


def _iter_timestamps(parquet: Any, paths: list[str]) -> Iterator[np.ndarray]:
    """Yield the non-null values of the timestamp columns at `paths` as int64 arrays."""
    import pyarrow as pa

    from lmppl.utils.arrow import to_numpy

    for batch in parquet.iter_batches(columns=paths):
        arrays = list(batch.columns)
        for array in arrays:  # the children of a nested array are appended
            if pa.types.is_timestamp(array.type):
                yield to_numpy(array.drop_null().view(pa.int64()))
            elif pa.types.is_struct(array.type):
                arrays += array.flatten()
            elif pa.types.is_nested(array.type):
                arrays.append(array.values)


def _replace_struct_views(field: Any, is_in_struct: bool = False) -> Any:
    """Replace the view types within structs, which pyarrow can't write, by those of the same Parquet type."""
    import pyarrow as pa

    data_type = field.type
    if is_in_struct and data_type in (pa.string_view(), pa.binary_view()):
        data_type = pa.large_string() if data_type == pa.string_view() else pa.large_binary()
    elif pa.types.is_struct(data_type):
        data_type = pa.struct([_replace_struct_views(child, True) for child in data_type])
    elif pa.types.is_list(data_type):
        data_type = pa.list_(_replace_struct_views(data_type.value_field))
    elif pa.types.is_large_list(data_type):
        data_type = pa.large_list(_replace_struct_views(data_type.value_field))
    return field.with_type(data_type)


def _get_writer_options(parquet: Any) -> dict[str, Any]:
    """Return the options that reproduce the codec and the physical types of `parquet`."""
    columns, metadata = list(parquet.schema), parquet.metadata
    codec = metadata.row_group(0).column(0).compression if metadata.num_row_groups and columns else None
    timestamp_types = {
        column.physical_type
        for column in columns
        if column.physical_type == "INT96" or column.logical_type.type == "TIMESTAMP"
    }
    return {
        "compression": _CODEC_NAMES.get(codec or "", "SNAPPY"),
        "use_deprecated_int96_timestamps": timestamp_types == {"INT96"},  # it applies to all or none
        "store_decimal_as_integer": any(
            column.logical_type.type == "DECIMAL" and column.physical_type in ("INT32", "INT64")
            for column in columns
        ),
    }
