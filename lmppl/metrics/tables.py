"""Build, slice and format rows as column-oriented tables. Only the Python API converts them to dicts.

They are not Arrow tables, because a `--keep` field may hold values of arbitrary and mixed types. They are not
`Columns` dataclasses, because their column names depend on the settings and a column may be a list.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lmppl.utils.json_encoding import encode_non_finite

SLICE_ROWS = 1 << 14

Row = dict[str, Any]
# The columns are lists or arrays of one length. In an array, NaN marks an undefined metric.
ColumnTable = dict[str, Any]


def as_list(column: Any) -> list[Any]:
    """Convert `column` to a list, with None in place of NaN."""
    if not isinstance(column, np.ndarray):
        return column
    values = column.tolist()
    for index in np.flatnonzero(column != column).tolist():
        values[index] = None
    return values


def as_rows(table: ColumnTable) -> Iterator[Row]:
    return (
        dict(zip(table, values, strict=True)) for values in zip(*map(as_list, table.values()), strict=True)
    )


def format_column(
    column: Any, format_value: Callable[[Any], Any], format_float: Callable[[float], Any] = repr
) -> list[Any]:
    """Return `map(format_value, as_list(column))`, using the faster `format_float` for finite floats."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "if":
        cells = list(map(format_float if column.dtype.kind == "f" else str, column.tolist()))
        non_finite_indices = np.flatnonzero(~np.isfinite(column))
        for index, value in zip(
            non_finite_indices.tolist(), as_list(column[non_finite_indices]), strict=True
        ):
            cells[index] = format_value(value)
        return cells
    values = as_list(column)
    # Format each distinct value once. Unlike 1 and 1.0, equal strings or booleans always format identically.
    if set(map(type, values)) in ({str}, {bool}):
        format_value = {value: format_value(value) for value in set(values)}.__getitem__
    return list(map(format_value, values))


def iter_slices(table: ColumnTable) -> Iterator[ColumnTable]:
    """Yield slices of at most `SLICE_ROWS` rows, which bounds the memory for formatting."""
    for start in range(0, len(next(iter(table.values()), ())), SLICE_ROWS):
        yield {name: column[start : start + SLICE_ROWS] for name, column in table.items()}


def take_rows(table: ColumnTable, indices: np.ndarray) -> ColumnTable:
    index_list = indices.tolist()
    return {
        name: column[indices] if isinstance(column, np.ndarray) else list(map(column.__getitem__, index_list))
        for name, column in table.items()
    }


def concatenate_tables(first: ColumnTable, second: ColumnTable) -> ColumnTable:
    return {
        name: np.concatenate([first[name], column])
        if isinstance(column, np.ndarray)
        else first[name] + column
        for name, column in second.items()
    }


def replace_non_finite(value: Any, encode: Callable[[float], Any]) -> Any:
    """Replace each infinity and NaN in a nested `value` with the result of `encode`."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item, encode) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item, encode) for item in value]
    return encode(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_strict_json(value: Any) -> Any:
    """Replace NaN with None, and infinities with strings that `float` and JavaScript's `Number` parse."""
    return replace_non_finite(value, encode_non_finite)
