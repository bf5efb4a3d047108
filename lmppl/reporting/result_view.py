"""Add the display attributes that a section of the HTML report needs to stored results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lmppl.metrics.comparison import find_incomparability_reason
from lmppl.metrics.result import Result
from lmppl.reporting.labels import build_labels
from lmppl.storage.parquet import read_columns
from lmppl.storage.stored_result import StoredResult


@dataclass(kw_only=True, repr=False)
class ResultView(Result):
    index: int  # within the section; selects the color
    label: str
    document_losses: dict[str, np.ndarray]  # total bits, bits per token and bits per byte
    stored: StoredResult


def create_result_views(stored: Sequence[StoredResult]) -> list[ResultView]:
    labeled = zip(stored, build_labels([entry.result for entry in stored]), strict=True)
    return [
        ResultView(
            **vars(entry.result),
            index=index,
            label=label,
            document_losses=_read_document_losses(entry),
            stored=entry,
        )
        for index, (entry, label) in enumerate(labeled)
    ]


def group_comparable_results(results: Sequence[ResultView]) -> Iterator[tuple[list[ResultView], str]]:
    """Yield each group of mutually comparable results, with the metric that ranks them."""
    groups: list[list[ResultView]] = []
    for result in filter(is_finite, results):
        for group in groups:
            if not any(find_incomparability_reason(other, result) for other in group):
                group.append(result)
                break
        else:
            groups.append([result])
    return ((group, choose_common_metric(group)) for group in groups)


def is_finite(result: Result) -> bool:
    return result.perplexity is not None and math.isfinite(result.perplexity)


def choose_common_metric(results: Sequence[Result]) -> str:
    tokenizers_differ = len({result.resolved["tokenizer"] for result in results}) > 1
    return (
        "bits_per_byte"
        if tokenizers_differ and all(r.bits_per_byte is not None for r in results)
        else "perplexity"
    )


def _read_document_losses(stored: StoredResult) -> dict[str, np.ndarray]:
    table = read_columns(stored.get_rows_path("document"), ["bits", "tokens", "bytes"])
    bits, tokens, byte_counts = (column.to_numpy().astype(float) for column in table.columns)
    with np.errstate(divide="ignore", invalid="ignore"):
        return {"bits": bits, "tokens": bits / tokens, "bytes": bits / byte_counts}
