"""Compute a `Result` from the accumulated statistics of a corpus."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lmppl.config.settings import OutputSettings
from lmppl.data.corpus import Corpus
from lmppl.metrics.accumulator import MetricAccumulator
from lmppl.metrics.choice_accuracy import compute_choice_fields
from lmppl.metrics.choice_comparison import METRIC_BY_COMPARISON
from lmppl.metrics.confidence_intervals import Denominator, Interval, compute_macro_average
from lmppl.metrics.groups import GroupAccumulator
from lmppl.metrics.result import Result
from lmppl.metrics.rows import compute_metric_columns
from lmppl.metrics.signature import format_signature
from lmppl.metrics.statistics import (
    NATS_PER_UNIT,
    SufficientStats,
    divide_or_nan,
    exp_or_inf,
    to_optional_float,
)
from lmppl.metrics.tables import as_rows
from lmppl.models.base import Identity
from lmppl.tokenization.base import Tokenizer
from lmppl.windowing.protocols import Protocol


def build_result(
    accumulator: MetricAccumulator,
    tokenizer: Tokenizer,
    protocol: Protocol,
    settings: OutputSettings,
    resolved: Identity,
    corpus: Corpus,
    seconds: float,
    window_set_by: str | None,
) -> Result:
    """Compute all metrics and their confidence intervals. `resolved` holds the signature fields."""
    metadata = accumulator.metadata
    assert metadata
    preset = protocol.preset
    stats = accumulator.corpus_stats + SufficientStats(
        nats=metadata.corpus_nats, known_nats=metadata.corpus_nats
    )
    metrics = {
        name: to_optional_float(value)
        for name, value in compute_metric_columns(stats, tokenizer, settings, preset.per_example).items()
    }

    def compute_interval(
        metric: str, denominator: Denominator, scale: Callable[[float], float]
    ) -> Interval | None:
        numerator = "kl_nats" if metric == "kl_divergence" else "nats"
        bounds = (
            protocol.has_token_scores
            and metrics.get(metric) is not None
            and accumulator.sample.compute_interval(denominator, numerator)
        )
        return (float(scale(bounds[0])), float(scale(bounds[1]))) if bounds else None

    notes = list(filter(None, [*metadata.notes, metadata.read_stats.format_skipped_note()]))
    if stats.truncated_context_tokens:
        notes.append(
            f"{int(stats.truncated_context_tokens):,} tokens were scored with only part of their context, because "
            f"the context and the text exceed the window of {protocol.window}. Increase --window to include all of it."
        )
    return Result(
        model=resolved["model"],
        data=corpus.name,
        read=metadata.read_stats.to_summary(corpus),
        skipped_records=metadata.read_stats.skipped_count,
        measure=resolved["measure"],
        perplexity=metrics["perplexity"],
        perplexity_interval=compute_interval(
            "perplexity", "scored_documents" if preset.per_example else "tokens", exp_or_inf
        ),
        loss=to_optional_float(stats.compute_loss(preset.per_example)),
        base=settings.base,
        log_likelihood=float(0.0 - stats.nats),
        bits_per_byte=metrics["bits_per_byte"],
        bits_per_byte_interval=compute_interval(
            "bits_per_byte", "num_bytes", lambda nats: nats / NATS_PER_UNIT["2"]
        ),
        word_perplexity=metrics["word_perplexity"],
        word_perplexity_interval=compute_interval("word_perplexity", "num_words", exp_or_inf),
        bits_per_document=float(stats.nats / NATS_PER_UNIT["2"] / stats.documents),
        tokens=round(stats.tokens),
        documents=round(stats.documents),
        **{name: np.asarray(size).item() for name, size in stats.get_text_sizes().items()},
        left_out_tokens=round(stats.left_out),
        zero_probability_tokens=round(stats.zero_probability_tokens),
        unknown_tokens=round(stats.unknown),
        unknown_share=metrics.get("unknown_share"),
        known_perplexity=metrics.get("known_perplexity"),
        mean_perplexity=to_optional_float(
            divide_or_nan(stats.perplexities, stats.scored_documents * preset.mean_perplexity)
        ),
        accuracy=metrics.get("accuracy"),
        **compute_choice_fields(stats, accumulator.sample),
        kl_divergence=metrics.get("kl_divergence"),
        kl_divergence_interval=compute_interval("kl_divergence", "tokens", float),
        **_compute_divergence_fields(accumulator, stats),
        top1_agreement=metrics.get("top1_agreement"),
        interval_unit=accumulator.sample.choose_unit() if protocol.has_token_scores else None,
        **(
            _compute_group_fields(accumulator.groups, tokenizer, protocol, settings)
            if accumulator.groups
            else {}
        ),
        **metadata.result_fields,
        by_context=accumulator.by_context.build_rows(protocol.window, settings.base),
        window_set_by=window_set_by,
        precision=metadata.precision,
        precision_drift=metadata.drift,
        seconds=seconds,
        tokens_per_second=float(stats.tokens / seconds),
        notes=notes,
        resolved=resolved,
        signature=format_signature(resolved),
        sample=accumulator.sample,
    )


def _compute_divergence_fields(accumulator: MetricAccumulator, stats: SufficientStats) -> dict[str, Any]:
    if not accumulator.divergences:
        return {}
    change = {
        "mean": stats.probability_changes / stats.tokens,
        "rms": np.sqrt(stats.squared_probability_changes / stats.tokens),
    }
    return {
        "kl_percentiles": accumulator.divergences.compute_kl_percentiles(),
        "kl_max": accumulator.divergences.max_kl,
        "perplexity_ratio": to_optional_float(exp_or_inf((stats.nats - stats.reference_nats) / stats.tokens)),
        "probability_change": {name: float(value) for name, value in change.items()}
        | accumulator.divergences.compute_change_percentiles(),
    }


def _compute_group_fields(
    groups: GroupAccumulator, tokenizer: Tokenizer, protocol: Protocol, settings: OutputSettings
) -> dict[str, Any]:
    group_indices, names = groups.get_nonempty_indices(), list(groups.indices)
    stats, per_example = groups.stats[group_indices], protocol.preset.per_example
    denominator: Denominator = "scored_documents" if per_example else "tokens"
    table = {
        "group": [names[index] for index in group_indices],
        "documents": stats.documents.astype(np.int64),
        "tokens": stats.tokens.astype(np.int64),
        "bytes": stats.get_text_sizes()["bytes"],
        **compute_metric_columns(stats, tokenizer, settings, per_example),
    }
    rows, samples = list(as_rows(table)), groups.build_samples() if protocol.has_token_scores else None
    has_choices = np.any(stats.choice_records)
    for index, row in enumerate(rows):
        sample = samples[index] if samples else None
        interval = sample and sample.compute_interval(denominator)
        row |= {"perplexity_interval": interval and exp_or_inf(interval).tolist(), "comparison": None}
        if has_choices:
            row |= compute_choice_fields(stats[index], sample) | dict.fromkeys(METRIC_BY_COMPARISON)
    terms = [[(1, sample)] for sample in samples or () if np.any(sample.documents.tokens)]
    _, macro_interval = (terms and compute_macro_average(terms, denominator)) or (None, None)
    return {
        "groups": rows,
        "group_samples": samples,
        "macro_cross_entropy": float(np.nanmean(np.asarray(table["cross_entropy"]))),
        "macro_cross_entropy_interval": macro_interval
        and tuple(max(0.0, bound) / NATS_PER_UNIT[settings.base] for bound in macro_interval),
    }
