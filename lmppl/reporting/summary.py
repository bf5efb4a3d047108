"""Choose the tables that summarize results. The terminal, Markdown and HTML renderers share them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lmppl.metrics.comparison import NO_INTERVAL
from lmppl.metrics.result import Result
from lmppl.metrics.statistics import NATS_PER_UNIT, exp_or_inf
from lmppl.metrics.tables import Row
from lmppl.reporting.choice_tables import build_choice_tables
from lmppl.reporting.labels import build_labels, group_results
from lmppl.reporting.summary_notes import build_metric_notes, describe_input
from lmppl.reporting.text_table import (
    TextTable,
    build_table,
    format_group_name,
    format_interval,
    format_number,
    format_percent,
    format_verdict,
)

UNITS = {"2": "bits", "e": "nats", "10": "hartleys"}


def build_summary_tables(results: Sequence[Result]) -> list[TextTable]:
    """Build, for each corpus, any choice tables, one table per measure, then the other tables."""
    results = [
        replace(result, model=label) for result, label in zip(results, build_labels(results), strict=True)
    ]
    tables: list[TextTable] = []
    for data, matching_results in group_results(results, lambda r: r.data).items():
        tables += build_choice_tables(data, matching_results)
        for measure, measure_results in group_results(matching_results, lambda r: r.measure).items():
            has_choices = all(result.choice_accuracy is not None for result in measure_results)
            title = f"{data}: {measure}{' of the correct choices' * has_choices}"
            tables.append(_build_metrics_table(title, measure_results))
        tables[-1].notes += dict.fromkeys(
            filter(None, (describe_input(result.read) for result in matching_results))
        )
        tables += (
            _build_difference_tables(matching_results)
            + _build_divergence_tables(matching_results)
            + [_build_group_table(result) for result in matching_results if result.groups]
            + _build_context_tables(matching_results)
        )
    return tables


def _build_metrics_table(title: str, results: list[Result]) -> TextTable:
    has_shortened_window = any(result.window_set_by for result in results)
    table = build_table(
        title,
        results,
        {
            "model": lambda r: r.model,
            "perplexity": lambda r: format_number(r.perplexity),
            "95% interval": lambda r: format_interval(r.perplexity_interval),
            UNITS[results[0].base]: lambda r: format_number(r.cross_entropy(results[0].base), 3),
            "bits/byte": lambda r: format_number(r.bits_per_byte, 3),
            "accuracy": lambda r: format_percent(r.accuracy),
            "window": lambda r: format_number(r.resolved.get("window") if has_shortened_window else None, 0),
            "tokens": lambda r: f"{r.tokens:,}",
        },
        "metrics",
    )
    table.notes += build_metric_notes(results)
    return table


def _build_difference_tables(results: list[Result]) -> list[TextTable]:
    def format_difference(comparison: Row) -> str:
        return "-" if comparison["difference"] is None else f"{comparison['difference']:+.4f}"

    def format_unit(result: Result) -> str:
        units = {"cross_entropy": UNITS[result.base], None: "-"}
        return units.get((result.comparison or {})["unit"], "bits/byte")

    columns: dict[str, Callable[[Any], str]] = {
        "model": lambda r: r.model,
        "difference": lambda r: format_difference(r.comparison),
        "unit": format_unit,
        "95% interval": lambda r: format_interval(r.comparison["interval"], 4),
        "verdict": lambda r: r.comparison["verdict"],
    }
    tables = []
    results_by_base = group_results(
        [r for r in results if r.comparison], lambda r: (r.comparison or {})["with"]
    )
    for base, matching_results in results_by_base.items():
        table = build_table(f"Difference from {base}", matching_results, columns, "differences")
        reasons = [(r.model, (r.comparison or {})["reason"]) for r in matching_results]
        table.notes = [f"{model}: {reason}." for model, reason in reasons if reason]
        if any(reason != NO_INTERVAL for _, reason in reasons):  # otherwise it only repeats the first table
            tables.append(table)
    return tables


def _build_divergence_tables(results: list[Result]) -> list[TextTable]:
    def format_divergence(value: float | None) -> str:
        return "-" if value is None else f"{value:.3g}"

    def format_change(result: Result, name: str) -> str:
        return (
            f"{result.probability_change[name]:+.2%}".lstrip("+" * (name == "rms"))
            if result.probability_change
            else "-"
        )

    kl_columns: dict[str, Callable[[Any], str]] = {
        "model": lambda r: r.model,
        "mean": lambda r: f"{r.kl_divergence:.4g}",
        **{f"p{p}": lambda r, p=p: format_divergence(r.kl_percentiles[p]) for p in ("50", "99", "99.9")},  # type: ignore[misc]
        "max": lambda r: format_divergence(r.kl_max),
        "same top-1": lambda r: format_percent(r.top1_agreement),
    }
    change_columns: dict[str, Callable[[Any], str]] = {
        "model": lambda r: r.model,
        "perplexity ratio": lambda r: format_number(r.perplexity_ratio, 4),
        **{name: partial(format_change, name=name) for name in ("mean", "rms")},
        **{f"p{p}": partial(format_change, name=p) for p in ("1", "99")},
    }
    tables = []
    measured = [r for r in results if r.kl_divergence is not None]
    for reference, matching_results in group_results(measured, lambda r: r.resolved["reference"]).items():
        # The label adds the settings that distinguish the reference from a variant of the same checkpoint.
        labels = [r.model for r in results if r.kl_divergence is None and r.resolved["model"] == reference]
        title = f"KL divergence from {labels[0] if len(labels) == 1 else reference}, in nats per token"
        tables.append(build_table(title, matching_results, kl_columns, "kl"))
        if any(result.probability_change for result in matching_results):
            title = "Change in the probability of the target token"
            tables.append(build_table(title, matching_results, change_columns, "change"))
    return tables


def _build_group_table(result: Result) -> TextTable:
    columns: dict[str, Callable[[Any], str]] = {
        "group": format_group_name,
        "perplexity": lambda group: format_number(group["perplexity"]),
        "95% interval": lambda group: format_interval(group.get("perplexity_interval")),
        UNITS[result.base]: lambda group: format_number(group.get("cross_entropy"), 3),
        "bits/byte": lambda group: format_number(group.get("bits_per_byte"), 3),
        "accuracy": lambda group: format_percent(group.get("accuracy")),
        "tokens": lambda group: f"{group['tokens']:,}",
        "verdict": lambda group: format_verdict(group, "comparison"),
    }
    return build_table(f"{result.model} by group", get_groups_with_macro_average(result), columns, "groups")


def _build_context_tables(results: list[Result]) -> list[TextTable]:
    """Build the loss by position, which is what `--max-document-tokens` is for, unless the window is swept."""
    results = [r for r in results if r.by_context and "max_document_tokens" in r.resolved]
    if len({(r.resolved.get("window"), r.resolved.get("stride")) for r in results}) != 1:
        return []
    columns: dict[str, Callable[[Any], str]] = {
        "context": lambda row: " to ".join(
            dict.fromkeys(f"{row[name]:,}" for name in ("min_context", "max_context"))
        ),
        UNITS[results[0].base]: lambda row: format_number(row["cross_entropy"], 3),
        "95% interval": lambda row: format_interval(row["cross_entropy_interval"], 3),
        "tokens": lambda row: f"{row['tokens']:,}",
    }
    return [
        build_table(f"{r.model} by context length", r.by_context or [], columns, "context") for r in results
    ]


def get_groups_with_macro_average(result: Result) -> list[Row]:
    """Return the group rows of `result`, followed by a row for their macro average."""
    if result.macro_cross_entropy is None:
        return result.groups or []
    nats_per_unit, interval = NATS_PER_UNIT[result.base], result.macro_cross_entropy_interval
    macro_average = {
        "group": "macro average",
        "perplexity": float(exp_or_inf(result.macro_cross_entropy * nats_per_unit)),
        "perplexity_interval": interval and [float(exp_or_inf(bound * nats_per_unit)) for bound in interval],
        "cross_entropy": result.macro_cross_entropy,
        "tokens": result.tokens,
        "comparison": result.macro_comparison,
    }
    return [*(result.groups or []), macro_average]
