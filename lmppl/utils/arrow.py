"""Conversion between NumPy, Python and Arrow through buffers, because Arrow's converters import pandas.

That takes 0.2 s, over half of a small baseline's whole command.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

ROW_GROUP_BYTES = 1 << 24
MAX_GROUP_TABLES = 256


def from_numpy(values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    """Wrap a numeric array, with nulls where `valid` is False."""
    bits = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [bits, pa.py_buffer(values)])


def from_bytes(data: bytes, bounds: np.ndarray) -> pa.Array:
    """Return the strings `data[bounds[i] : bounds[i + 1]]`."""
    buffers = [None, pa.py_buffer(bounds.astype(np.int64, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(bounds) - 1, buffers)


def from_texts(texts: Sequence[str]) -> pa.Array:
    encoded = list(map(str.encode, texts))
    return from_bytes(b"".join(encoded), np.cumsum([0, *map(len, encoded)]))


def to_numpy(values: pa.Array) -> np.ndarray:
    return np.from_dlpack(values)


def write_row_groups(writer: Any, tables: Iterable[pa.Table]) -> None:
    """Write small tables to Parquet as large row groups. A writer keeps each group's metadata in memory."""
    group, size = [], 0
    for table in tables:
        group.append(table)
        if (size := size + table.nbytes) >= ROW_GROUP_BYTES or len(group) >= MAX_GROUP_TABLES:
            writer.write_table(pa.concat_tables(group))
            group, size = [], 0
    if group:
        writer.write_table(pa.concat_tables(group))
