"""Update the metadata that pandas and Spark store in a Parquet schema, for a file whose rows or columns change."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from lmppl.data.formats.base import AddedFields

_PANDAS_KEY = b"pandas"
_SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_INVALID_METADATA_ERRORS = (LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class RangeIndex:
    """An index that pandas stores in the metadata instead of a column, so it is lost if a row is dropped."""

    name: Any
    start: int
    step: int


def find_range_index(schema: Any, row_count: int) -> RangeIndex | None:
    """Return the `RangeIndex` that pandas would restore for a file with `schema` and `row_count`."""
    with suppress(*_INVALID_METADATA_ERRORS):
        (index,) = json.loads(schema.metadata[_PANDAS_KEY])["index_columns"]
        if index["kind"] == "range" and len(range(index["start"], index["stop"], index["step"])) == row_count:
            return RangeIndex(index["name"], index["start"], index["step"])
    return None


def store_range_index(schema: Any, index: RangeIndex) -> Any:
    """Return `schema` with a last column for `index`, named and declared as pandas does for any other index."""
    import pyarrow as pa

    names = chain([] if index.name is None else [str(index.name)], map("__index_level_{}__".format, count()))
    name = next(name for name in names if name not in schema.names)
    metadata = json.loads(schema.metadata[_PANDAS_KEY])
    types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
    metadata["columns"] = [*metadata.get("columns", []), {"name": index.name, "field_name": name} | types]
    metadata["index_columns"] = [name]
    schema = schema.append(pa.field(name, pa.int64()))
    return schema.with_metadata(schema.metadata | {_PANDAS_KEY: json.dumps(metadata)})


def add_spark_fields(schema: Any, added_fields: AddedFields) -> Any:
    """Declare `added_fields` in Spark's copy of the schema, if there is one. Spark reads no other columns."""
    with suppress(*_INVALID_METADATA_ERRORS):
        metadata = json.loads(schema.metadata[_SPARK_KEY])
        metadata["fields"] += [
            {
                "name": name,
                "type": "long" if field_type is int else "double",
                "nullable": True,
                "metadata": {},
            }
            for name, field_type in added_fields.items()
        ]
        return schema.with_metadata(schema.metadata | {_SPARK_KEY: json.dumps(metadata)})
    return schema
