"""Print summary tables, rows and token heatmaps to a terminal."""

import json
import math
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any, TextIO

from lmppl.metrics import tables
from lmppl.metrics.result import Result
from lmppl.metrics.statistics import NATS_PER_UNIT
from lmppl.reporting.escaping import escape_control_characters
from lmppl.reporting.summary import build_summary_tables
from lmppl.reporting.text_table import TextTable

BOLD, DIM, RESET = "\x1b[1m", "\x1b[2m", "\x1b[0m"
SHADES = (None, 230, 223, 216, 209, 203)  # ANSI 256-color codes, BITS_PER_SHADE apart
BITS_PER_SHADE = 3
MIN_NAME_WIDTH = 24
COLUMN_GAP = 2
_HIDDEN_COLUMNS = {
    "bytes",
    "words",
    "word_perplexity",
    "cross_entropy",
    "known_perplexity",
    "token_id",
    "token",
}


def print_results(results: Sequence[Result], out: TextIO, use_color: bool) -> None:
    width = max(shutil.get_terminal_size().columns, 60) if out.isatty() else 80
    bold, dim, reset = (BOLD, DIM, RESET) if use_color else ("", "", "")
    for index, table in enumerate(build_summary_tables(results)):
        header, *lines = _render_table_lines(table, width)
        print(
            "\n" * bool(index) + bold + escape_control_characters(table.title) + reset,
            dim + header + reset,
            *lines,
            sep="\n",
            file=out,
        )
        for note in table.notes:
            print(_wrap_text(escape_control_characters(note), width, indent="  "), file=out)
    if len(results) == 1:
        (result,) = results
        speed = f"{result.tokens_per_second:,.0f} tokens/s. "
        print(f"\n{dim}{_wrap_text(speed + result.signature, width)}{reset}", file=out)


def _wrap_text(text: str, width: int, indent: str = "") -> str:
    """Wrap `text` only at spaces, so that names and paths stay intact."""
    return textwrap.fill(
        text, width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _render_table_lines(table: TextTable, width: int) -> list[str]:
    """Render `table` without splitting a cell. A name too long for `width` gets a line above its metrics."""
    from rich.cells import cell_len  # imported lazily, because JSON and CSV output do not need it

    rows = [list(map(escape_control_characters, row)) for row in (table.header, *table.rows)]
    metric_widths = [COLUMN_GAP + max(map(cell_len, column)) for column in list(zip(*rows, strict=True))[1:]]
    max_name_width = max(width - sum(metric_widths), MIN_NAME_WIDTH)
    name_width = max(cell_len(row[0]) for row in rows if cell_len(row[0]) <= max_name_width)
    lines = []
    for name, *cells in rows:
        metrics = "".join(
            " " * (metric_width - cell_len(cell)) + cell
            for cell, metric_width in zip(cells, metric_widths, strict=True)
        )
        if cell_len(name) > name_width:
            lines += [name, " " * name_width + metrics]
        else:
            lines.append(name + " " * (name_width - cell_len(name)) + metrics)
    return lines


class RowPrinter:
    """Stream tab-separated rows, which are readable and can be piped to `sort` or `cut`."""

    def __init__(self, out: TextIO, show_labels: bool) -> None:
        self._out, self._header = out, ""
        self._hidden_columns = _HIDDEN_COLUMNS if show_labels else {*_HIDDEN_COLUMNS, "model", "data"}

    def __call__(self, table: tables.ColumnTable) -> None:
        names = sorted(
            (name for name in table if name not in self._hidden_columns), key=lambda name: name == "text"
        )
        if (header := "\t".join(map(escape_control_characters, names))) != self._header:
            self._header = header
            print(header, file=self._out)
        is_padded = self._out.isatty()  # to the header's width, to align the columns
        line = "\t".join(f"%-{len(name)}s" if is_padded else "%s" for name in names) + "\n"
        columns = (tables.format_column(table[name], _format_cell, "%.4f".__mod__) for name in names)
        self._out.write("".join(map(line.__mod__, zip(*columns, strict=True))))


def _format_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return escape_control_characters(
            json.dumps(tables.to_strict_json(value), ensure_ascii=False, default=str)
        )
    if isinstance(value, float):
        return f"{value:.4f}"
    return "" if value is None else escape_control_characters(str(value))


class TokenHeatmapPrinter:
    """Print the text, with a background color for each token that darkens with its surprisal."""

    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._source: Any = None
        self._document: Any = None
        self._text, self._bits = "", 0.0

    def __call__(self, table: tables.ColumnTable) -> None:
        for row in tables.as_rows(table):
            # The later tokens of a split character have no text, and add their surprisal to the first.
            document = row["document"], row.get("choice")
            if row["text"] or document != self._document:
                self._flush_text()
            if (source := (row["model"], row["data"])) != self._source:
                legend = " ".join(
                    _apply_shade(f" {BITS_PER_SHADE * level}+ ", BITS_PER_SHADE * level)
                    for level in range(len(SHADES))
                )
                title = escape_control_characters(" on ".join(source))
                self._out.write("\n\n" * bool(self._source) + f"{BOLD}{title}{RESET}\nbits: {legend}\n\n")
            elif document != self._document:
                self._out.write("\n")
            self._source, self._document = source, document
            self._text += row["text"]
            self._bits -= (row["log_likelihood"] or 0) / NATS_PER_UNIT["2"]
        self._flush_text()

    def _flush_text(self) -> None:
        self._out.write(
            "\n".join(
                _apply_shade(escape_control_characters(line), self._bits) for line in self._text.split("\n")
            )
        )
        self._text, self._bits = "", 0.0


def _apply_shade(text: str, bits: float) -> str:
    shade = SHADES[-1 if math.isinf(bits) else min(int(bits / BITS_PER_SHADE), len(SHADES) - 1)]
    return text if shade is None or not text else f"\x1b[30;48;5;{shade}m{text}{RESET}"
