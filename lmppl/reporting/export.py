"""Export results and rows as strict JSON and CSV."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any, TextIO

from lmppl.metrics.result import Result
from lmppl.metrics.tables import ColumnTable, Row, format_column, to_strict_json
from lmppl.reporting.escaping import escape_spreadsheet_cell

_NESTED_KEYS = (
    "read",
    "groups",
    "by_context",
    "resolved",
    "notes",
    "kl_percentiles",
    "mix_weights",
    "topic_words",
)
_ENCODER = json.JSONEncoder(allow_nan=False, default=str)


def format_results_json(results: Sequence[Result]) -> str:
    return json.dumps(
        to_strict_json({"results": [result.to_dict() for result in results]}), indent=2, default=str
    )


def write_json_lines(table: ColumnTable, out: TextIO) -> None:
    def encode_value(value: Any) -> str:
        return _ENCODER.encode(to_strict_json(value))

    line_template = ", ".join(f"{encode_value(name).replace('%', '%%')}: %s" for name in table)
    columns = (format_column(column, encode_value) for column in table.values())
    out.write("".join(map(f"{{{line_template}}}\n".__mod__, zip(*columns, strict=True))))


class CsvWriter:
    """Write tables as CSV, repeating the header if the columns change, as they may between models."""

    def __init__(self, out: TextIO) -> None:
        self._out, self._header = out, list[str]()

    def __call__(self, table: ColumnTable) -> None:
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        if list(table) != self._header:
            self._header = list(table)
            writer.writerow(map(escape_spreadsheet_cell, table))
        writer.writerows(
            zip(*(format_column(column, escape_spreadsheet_cell) for column in table.values()), strict=True)
        )
        self._out.write(buffer.getvalue())


def flatten_results(results: Sequence[Result]) -> ColumnTable:
    """Return one flat row for each result and for each of its groups."""
    rows = []
    for result in results:
        row = _flatten_row(
            {name: value for name, value in result.to_dict().items() if name not in _NESTED_KEYS}
        )
        labels = {name: row[name] for name in ("model", "data", "measure", "signature")}
        rows += [row, *(labels | _flatten_row(group) for group in result.groups or [])]
    non_null_names = {name for row in rows for name, value in row.items() if value is not None}
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name in non_null_names]
    names.sort(key=lambda name: (name not in ("model", "data", "group"), name == "signature"))
    return {name: [row.get(name) for row in rows] for name in names}


def _flatten_row(row: Row) -> Row:
    flattened: Row = {}
    for name, value in row.items():
        if name.endswith("interval"):
            low, high = value or (None, None)
            flattened |= {name.replace("interval", "low"): low, name.replace("interval", "high"): high}
        elif name.endswith(("comparison", "probability_change")):
            flattened |= _flatten_row({f"{name}_{key}": item for key, item in (value or {}).items()})
        else:
            flattened[name] = value
    return flattened
