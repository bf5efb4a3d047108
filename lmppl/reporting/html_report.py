"""Render stored results as one self-contained HTML page."""

import unicodedata
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from lmppl.config.settings import Settings
from lmppl.metrics.choice_comparison import METRIC_BY_COMPARISON
from lmppl.metrics.tables import Row
from lmppl.reporting import charts
from lmppl.reporting.choice_tables import METRIC_NAMES
from lmppl.reporting.escaping import escape_control_characters
from lmppl.reporting.plots import build_plots
from lmppl.reporting.result_view import ResultView, create_result_views, group_comparable_results
from lmppl.reporting.summary import build_summary_tables, get_groups_with_macro_average
from lmppl.reporting.text_table import (
    TextTable,
    format_group_name,
    format_number,
    format_percent,
    format_verdict,
)
from lmppl.storage.parquet import read_cells
from lmppl.storage.stored_result import StoredResult
from lmppl.version import __version__

MAX_PASSAGE_RESULTS = 12  # per corpus, to bound the page size of a long sweep
DIFFERING_DOCUMENT_COUNT = 5
MAX_SHADED_BITS = 16
LOSS_MARKERS = {"better": " ▼", "worse": " ▲"}
ACCURACY_MARKERS = {"better": " ▲", "worse": " ▼"}

# By `TextTable.kind`.
CAPTIONS = {
    "metrics": "Perplexity is the exponential of the mean loss per token. Lower is better. The 95% confidence "
    "interval estimates its sampling error on text of this kind. The bits or nats column is the mean loss per token. "
    "Bits per byte divide the total loss by the size of the text, so they are comparable across tokenizers.",
    "differences": "Each model's loss minus that of the model in the title, on the same text. Negative is better. "
    "A verdict requires a confidence interval that excludes zero.",
    "choices": "Accuracy is the fraction of records whose correct choice has the highest log-likelihood. Normalized "
    "accuracy ranks the choices by log-likelihood per character. Higher is better.",
    "choice-differences": "Each model's accuracy minus that of the model in the title, on the same records. "
    "Positive is better. A verdict requires a confidence interval that excludes zero.",
    "choice-groups": "▲ is significantly more accurate than the first model, and ▼ less. Without a "
    "real difference, about 5% of groups are still marked.",
    "kl": "The KL divergence between the reference's and each model's predicted distributions: its mean, percentiles "
    "and maximum over tokens. Zero means identical. The last column is how often their top-1 predictions agree.",
    "change": "The ratio of the model's perplexity to the reference's, and the target token's probability minus that "
    "under the reference: its mean, root mean square and percentiles.",
    "groups": "▼ is significantly better than the first model, and ▲ worse. Without a real difference, about 5% of "
    "groups are still marked. The macro average weights all groups equally.",
    "documents": "Each model's total loss in bits, on the documents where the two differ most.",
    "topics": "The most probable words of each topic.",
}


def render_report(stored: Sequence[StoredResult]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "printable": escape_control_characters,
        "color": charts.get_color,
        "merge_tokens": _merge_split_characters,
    }
    template = environment.from_string(files("lmppl.reporting").joinpath("report.html").read_text("utf-8"))
    corpora = dict.fromkeys(entry.result.data for entry in stored)
    sections = [
        _build_section(name, create_result_views([entry for entry in stored if entry.result.data == name]))
        for name in corpora
    ]
    return template.render(
        sections=sections, captions=CAPTIONS, version=__version__, max_shaded_bits=MAX_SHADED_BITS
    )


def _build_section(name: str, results: list[ResultView]) -> Row:
    """Build the template context for one corpus."""
    tables = [
        table
        for table in build_summary_tables(results)
        if table.kind not in ("groups", "choice-groups", "context")
    ]
    passages = [
        (r.label, r.stored.passages)
        for r in results
        if r.stored.passages["most"] and not r.model.endswith("uniform")
    ]
    return {
        "name": name,
        "results": results,
        "tables": [*tables, *_build_choice_group_tables(results), *_build_group_tables(results)],
        "plots": build_plots(results),
        "documents": list(_build_document_tables(results)),
        "topics": [result for result in results if result.topic_words],
        "passages": passages[:MAX_PASSAGE_RESULTS],
        "settings": _build_settings_rows(results),
    }


def _build_group_tables(results: list[ResultView]) -> Iterator[TextTable]:
    """Yield tables with one row per group and one column per model."""
    for comparable, metric in group_comparable_results([result for result in results if result.groups]):
        columns = [
            {
                format_group_name(group): _format_group_cell(group, metric)
                for group in get_groups_with_macro_average(r)
            }
            for r in comparable
        ]
        yield _join_group_columns(metric.replace("_", " "), comparable, columns, "groups")


def _build_choice_group_tables(results: list[ResultView]) -> Iterator[TextTable]:
    """Yield a table of each accuracy, with one row per group and one column per model."""
    results = [result for result in results if result.groups and result.choice_accuracy is not None]
    for comparison, metric in METRIC_BY_COMPARISON.items() if results else ():
        columns = [
            {
                format_group_name(group): format_percent(group[metric])
                + ACCURACY_MARKERS.get(format_verdict(group, comparison), "")
                for group in result.groups or []
            }
            for result in results
        ]
        yield _join_group_columns(METRIC_NAMES[metric], results, columns, "choice-groups")


def _join_group_columns(
    metric_name: str, results: list[ResultView], columns: list[dict[str, str]], kind: str
) -> TextTable:
    """Build a table from the cells of each result, which `columns` holds by group name."""
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name, "-") for column in columns)] for name in names]
    return TextTable(
        f"{metric_name.capitalize()} by group", ["group", *(r.label for r in results)], rows, kind
    )


def _format_group_cell(group: Row, metric: str) -> str:
    marker = LOSS_MARKERS.get(format_verdict(group, "comparison"), "")
    return format_number(group.get(metric), 2 if metric == "perplexity" else 3) + marker


def _build_document_tables(results: list[ResultView]) -> Iterator[TextTable]:
    """Yield tables of the documents on which the first two comparable models differ most."""
    for comparable, _ in group_comparable_results(results):
        if len(comparable) > 1 and comparable[0].documents > DIFFERING_DOCUMENT_COUNT:
            first, second = (result.document_losses["bits"] for result in comparable[:2])
            with np.errstate(invalid="ignore"):
                differences = np.nan_to_num(second - first, posinf=0, neginf=0)
            indices = np.argsort(-np.abs(differences), kind="stable")[:DIFFERING_DOCUMENT_COUNT].tolist()
            texts = read_cells(comparable[0].stored.get_rows_path("document"), "excerpt", indices)
            rows = [
                [
                    f"{index}: {texts.get(index) or ''}".removesuffix(": "),
                    format_number(first[index], 1),
                    format_number(second[index], 1),
                    f"{differences[index]:+,.1f}",
                ]
                for index in indices
                if differences[index]
            ]
            header = ["document", comparable[0].label, comparable[1].label, "difference"]
            if rows:
                yield TextTable("Documents that differ most", header, rows, "documents")


def _build_settings_rows(results: list[ResultView]) -> list[tuple[str, str, str]]:
    """Return the name, value and description of each setting in the signatures."""
    rows = []
    for name, field in Settings.model_fields.items():
        labels_by_value: dict[str, list[str]] = {}
        for result in results:
            if name in result.resolved and name not in ("train", "tokenizer"):  # those are hashes
                value = "yes" if result.resolved[name] is True else str(result.resolved[name])
                labels_by_value.setdefault(value, []).append(result.label)
        if labels_by_value:
            values = (
                f"{value} for {', '.join(labels)}" if len(labels_by_value) > 1 else value
                for value, labels in labels_by_value.items()
            )
            rows.append(
                (name.replace("_", "-"), "; ".join(values), str(field.description).partition(" Default: ")[0])
            )
    return rows


def _merge_split_characters(passage: Row) -> list[tuple[str, float, float]]:
    """Return each token's text, bits and opacity, merging tokens that split a grapheme cluster."""
    merged: list[list[Any]] = []
    for text, bits in zip(passage["texts"], passage["token_bits"], strict=True):
        if merged and _is_grapheme_continuation(merged[-1][0], text):
            merged[-1] = [merged[-1][0] + text, merged[-1][1] + bits, merged[-1][2] + 1]
        else:
            merged.append([text, bits, 1])
    return [
        (
            "↵".join(map(escape_control_characters, text.split("\n"))),
            bits,
            min(1, bits / count / MAX_SHADED_BITS),
        )
        for text, bits, count in merged
    ]


def _is_grapheme_continuation(previous_text: str, text: str) -> bool:
    if not text or not previous_text:
        return True
    is_emoji_sequence = "\u200d" in (previous_text[-1], text[0]) or "\U0001f3fb" <= text[0] <= "\U0001f3ff"
    follows_virama = unicodedata.combining(previous_text[-1]) == 9
    return is_emoji_sequence or follows_virama or unicodedata.category(text[0])[0] == "M"
