"""Build tables of formatted strings, and render them as Markdown or HTML."""

import html
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmppl.reporting.escaping import escape_control_characters, escape_markdown


@dataclass
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    kind: str  # selects the caption in the HTML report
    notes: list[str] = field(default_factory=list)


def format_number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return "-"
    if abs(value) >= 1e7 and math.isfinite(value):
        return f"{value:.2e}"
    return f"{value:,.{0 if abs(value) >= 1e4 else digits}f}"


def format_interval(interval: Sequence[float] | None, digits: int = 2) -> str:
    if interval is None:
        return "-"
    return " to ".join(
        format_number(bound, 0 if digits == 2 and interval[0] >= 1000 else digits) for bound in interval
    )


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def format_group_name(group: Mapping[str, Any]) -> str:
    return "(no value)" if group["group"] is None else str(group["group"])


def format_verdict(group: Mapping[str, Any], comparison_name: str) -> str:
    return (group.get(comparison_name) or {}).get("verdict", "-")


def build_table(
    title: str, items: Sequence[Any], columns: dict[str, Callable[[Any], str]], kind: str
) -> TextTable:
    """Build a table with one row per item, omitting columns that have no values."""
    cells = {name: [format_cell(item) for item in items] for name, format_cell in columns.items()}
    cells = {name: column for name, column in cells.items() if set(column) != {"-"}}
    return TextTable(title, list(cells), [list(row) for row in zip(*cells.values(), strict=True)], kind)


def as_markdown(tables: Sequence[TextTable]) -> str:
    blocks = []
    for table in tables:
        rows = [[escape_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
        rows.insert(1, ["---", *["---:"] * (len(table.header) - 1)])
        blocks += [f"**{escape_markdown(table.title)}**", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
        blocks += map(escape_markdown, table.notes)
    return "\n\n".join(blocks)


def as_html(tables: Sequence[TextTable]) -> str:
    def wrap_in_tags(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(escape_control_characters(text))}</{tag}>" for text in texts)

    return "\n".join(
        f"<div class='table'><table>{wrap_in_tags('caption', [table.title])}<tr>{wrap_in_tags('th', table.header)}</tr>"
        + "".join(f"<tr>{wrap_in_tags('td', row)}</tr>" for row in table.rows)
        + f"</table></div>{wrap_in_tags('p', table.notes)}"
        for table in tables
    )
