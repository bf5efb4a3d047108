"""Build the summary tables of multiple-choice results."""

from collections.abc import Callable, Sequence
from typing import Any

from lmppl.metrics.choice_comparison import METRIC_BY_COMPARISON, count_biased_ties
from lmppl.metrics.result import Result
from lmppl.metrics.tables import Row
from lmppl.reporting.labels import group_results
from lmppl.reporting.text_table import (
    TextTable,
    build_table,
    format_group_name,
    format_percent,
    format_verdict,
)

METRIC_NAMES = {"choice_accuracy": "accuracy", "choice_accuracy_norm": "normalized accuracy"}


def build_choice_tables(data: str, results: Sequence[Result]) -> list[TextTable]:
    """Build the accuracy, difference and group tables of those `results` on the corpus `data` that have choices."""
    results = [result for result in results if result.choice_accuracy is not None]
    if not results:
        return []
    return [
        _build_accuracy_table(data, results),
        *_build_difference_tables(results),
        *(_build_group_table(result) for result in results if result.groups),
    ]


def _build_accuracy_table(data: str, results: Sequence[Result]) -> TextTable:
    rows = [
        [
            result.model,
            format_percent(result.choice_accuracy),
            _format_interval(result.choice_accuracy_interval),
            format_percent(result.choice_accuracy_norm),
            _format_interval(result.choice_accuracy_norm_interval),
            f"{result.documents:,}",
        ]
        for result in results
    ]
    notes = [
        f"{result.model}: in {result.choice_ties:,} records the correct choice ties with another, "
        f"and {'the first' if count_biased_ties(result) else 'a pseudo-random one'} is predicted."
        for result in results
        if result.choice_ties
    ]
    if any("label_column" not in result.resolved for result in results):
        notes.append("Without --label-column, the first choice counts as correct.")
    header = ["model", "accuracy", "95% interval", "normalized", "95% interval", "records"]
    return TextTable(f"{data}: multiple choice", header, rows, "choices", notes)


def _build_difference_tables(results: Sequence[Result]) -> list[TextTable]:
    columns: dict[str, Callable[[Any], str]] = {
        "model": lambda row: row["model"],
        "metric": lambda row: row["metric"],
        "difference": lambda row: "-" if row["difference"] is None else f"{row['difference']:+.1%}",
        "95% interval": lambda row: _format_interval(row["interval"]),
        "verdict": lambda row: row["verdict"],
    }
    tables = []
    compared = [result for result in results if result.choice_comparison]
    results_by_base = group_results(compared, lambda r: (r.choice_comparison or {})["with"])
    for base, matching_results in results_by_base.items():
        rows: list[Row] = [
            {"model": result.model, "metric": METRIC_NAMES[metric].split()[0], **getattr(result, name)}
            for result in matching_results
            for name, metric in METRIC_BY_COMPARISON.items()
        ]
        table = build_table(f"Difference in accuracy from {base}", rows, columns, "choice-differences")
        table.notes += dict.fromkeys(f"{row['model']}: {row['reason']}." for row in rows if row["reason"])
        tables.append(table)
    return tables


def _build_group_table(result: Result) -> TextTable:
    columns: dict[str, Callable[[Any], str]] = {
        "group": format_group_name,
        "accuracy": lambda group: format_percent(group["choice_accuracy"]),
        "95% interval": lambda group: _format_interval(group["choice_accuracy_interval"]),
        "verdict": lambda group: format_verdict(group, "choice_comparison"),
        "normalized": lambda group: format_percent(group["choice_accuracy_norm"]),
        "records": lambda group: f"{group['documents']:,}",
    }
    return build_table(f"{result.model}: accuracy by group", result.groups or [], columns, "choice-groups")


def _format_interval(interval: Sequence[float] | None) -> str:
    return "-" if interval is None else " to ".join(map(format_percent, interval))
