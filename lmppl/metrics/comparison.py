"""Compare results that were scored under the same conditions, and test whether they differ significantly."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from lmppl.metrics.choice_comparison import (
    METRIC_BY_COMPARISON,
    compare_choices,
    count_biased_ties,
    has_same_choices,
)
from lmppl.metrics.confidence_intervals import BootstrapSample, Denominator, Interval, compute_macro_average
from lmppl.metrics.result import COMPARISON_FIELDS, Result
from lmppl.metrics.statistics import NATS_PER_UNIT
from lmppl.metrics.tables import Row

# Signature fields that must be equal if both results have them.
_MATCHING_FIELDS = ("protocol", "window", "stride", "masking", "seed")
_WINDOW_FIELDS = ("window", "stride")
ROUNDING_TOLERANCE = 1e-5  # the systematic error that float32 can add to a mean loss, in nats
NO_INTERVAL = "there is no interval"
_LOSSY_TOKENIZATION = "their tokens differ, and one tokenizer does not encode the whole text"


def add_comparisons(results: Sequence[Result]) -> list[Result]:
    """Return copies of `results` in which each is compared with its baseline, an earlier result on its corpus."""
    return [
        replace(result, **_build_comparison_fields(previous_results, result))
        for previous_results, result in iter_with_previous_results(results)
    ]


def iter_with_previous_results(results: Sequence[Result]) -> Iterator[tuple[list[Result], Result]]:
    """Yield the earlier results on each result's corpus, and that result."""
    results_by_corpus: dict[str, list[Result]] = {}
    for result in results:
        previous_results = results_by_corpus.setdefault(result.data, [])
        yield list(previous_results), result
        previous_results.append(result)


def find_loss_baseline(previous_results: Sequence[Result], result: Result) -> Result | None:
    """Return the first comparable result, or else the first of a window sweep, or else the first other model's."""
    candidates = chain(
        (other for other in previous_results if not find_incomparability_reason(other, result)),
        (other for other in previous_results if is_window_sweep(other, result)),
        (other for other in previous_results if other.model != result.model),
    )
    return next(candidates, None)


def find_choice_baseline(previous_results: Sequence[Result], result: Result) -> Result | None:
    """Return the first result with the same choices, or else the first other model's."""
    candidates = chain(
        (other for other in previous_results if has_same_choices(other, result)),
        (other for other in previous_results if other.model != result.model),
    )
    return next(candidates, None)


def is_window_sweep(base: Result, result: Result) -> bool:
    """Return True if one model scored the same tokens with two different windows or strides."""
    differing_names = {
        name
        for name in base.resolved | result.resolved
        if base.resolved.get(name) != result.resolved.get(name)
    }
    # A protocol that leaves out more than each document's first token selects its tokens by the window.
    leaves_out_same_tokens = base.tokens == result.tokens and result.left_out_tokens <= result.documents
    return bool(differing_names) and differing_names <= set(_WINDOW_FIELDS) and leaves_out_same_tokens


def find_incomparability_reason(base: Result, result: Result) -> str | None:
    """Return why `base` and `result` cannot be ranked together, or None if they can."""
    if base.measure != result.measure:
        return f"{result.measure} is not {base.measure}"
    fields, base_fields = result.resolved, base.resolved
    if fields["data"] != base_fields["data"] or fields.get("eos") != base_fields.get("eos"):
        is_same_version = fields["lmppl"] == base_fields["lmppl"]
        return "they scored different text" + (
            "" if is_same_version else ", or two versions of lmppl fingerprint it differently"
        )
    for name in _MATCHING_FIELDS:
        if name in fields and name in base_fields and fields[name] != base_fields[name]:
            return f"the {name} differs"
    if _has_same_tokens(base, result):
        return None
    if base.unknown_tokens or result.unknown_tokens:
        return "their unknown words differ, and the smaller vocabulary would win"
    if base.bits_per_byte is None or result.bits_per_byte is None:
        return _LOSSY_TOKENIZATION
    return None if base.bytes == result.bytes else "they scored different parts of the text"


def has_same_vocabulary(base: Result, result: Result) -> bool:
    """Return True for equal tokenizers, or for a reference and its variant, such as a GGUF file."""
    reference = result.resolved.get("reference")
    is_variant = reference is not None and reference == base.resolved.get("reference", base.resolved["model"])
    return is_variant or base.resolved["tokenizer"] == result.resolved["tokenizer"]


def _has_same_tokens(base: Result, result: Result) -> bool:
    return has_same_vocabulary(base, result) and base.tokens == result.tokens


def _build_comparison_fields(previous_results: list[Result], result: Result) -> Row:
    """Return the fields of `result` that depend on its baselines."""
    fields: Row = dict.fromkeys(COMPARISON_FIELDS)
    groups = [group | dict.fromkeys(group.keys() & COMPARISON_FIELDS) for group in result.groups or []]
    if base := find_loss_baseline(previous_results, result):
        if (reason := find_incomparability_reason(base, result)) and not is_window_sweep(base, result):
            fields["comparison"] = _build_incomparable_entry(base, reason)
        else:
            fields["comparison"] = _compare_losses(base, result)
            fields["macro_comparison"] = _compare_group_losses(base, result, groups)
    if result.choice_accuracy is not None and (base := find_choice_baseline(previous_results, result)):
        fields |= _compare_choice_accuracies(base, result, groups)
    return fields | {"groups": result.groups and groups}


def _compare_losses(base: Result, result: Result) -> Row:
    denominator = _choose_denominator(base, result)
    # As Python floats, two infinite losses give NaN without a NumPy warning.
    base_count, count = (float(getattr(each.sample.documents.sum(), denominator)) for each in (base, result))
    difference = base.log_likelihood / base_count - result.log_likelihood / count
    has_interval = base.interval_unit and result.interval_unit
    interval = result.sample.compute_difference_interval(base.sample, denominator) if has_interval else None
    return _build_comparison(base, result, difference, interval)


def _compare_group_losses(base: Result, result: Result, groups: list[Row]) -> Row | None:
    """Set the `comparison` of each of `groups`, and return the comparison of the macro averages."""
    denominator, group_terms = _choose_denominator(base, result), []
    for group, base_group, sample, base_sample in _pair_groups(base, result, groups):
        if not (group["tokens"] and base_group["tokens"]):
            continue
        if denominator == "num_bytes" and None in (group["bits_per_byte"], base_group["bits_per_byte"]):
            group["comparison"] = _build_incomparable_entry(base, _LOSSY_TOKENIZATION)
            continue
        losses = [
            float(stats.nats / getattr(stats, denominator))
            for stats in (sample.documents.sum(), base_sample.documents.sum())
        ]
        group["comparison"] = _build_comparison(
            base, result, losses[0] - losses[1], sample.compute_difference_interval(base_sample, denominator)
        )
        group_terms.append([(-1, base_sample), (1, sample)])
    is_complete = 0 < len(group_terms) == sum(bool(group["tokens"]) for group in groups)
    macro_average = is_complete and compute_macro_average(group_terms, denominator)
    return _build_comparison(base, result, *macro_average) if macro_average else None


def _compare_choice_accuracies(base: Result, result: Result, groups: list[Row]) -> Row:
    """Add the choice comparisons to each of `groups`, and return those of the corpus."""
    if not has_same_choices(base, result):
        return dict.fromkeys(
            METRIC_BY_COMPARISON, _build_incomparable_entry(base, "they scored different choices or labels")
        )
    name = _format_baseline_name(base, result)
    for group, base_group, sample, base_sample in _pair_groups(base, result, groups):
        tie_counts = count_biased_ties(base, base_group), count_biased_ties(result, group)
        group |= compare_choices(name, base_sample, sample, tie_counts)
    return compare_choices(
        name, base.sample, result.sample, (count_biased_ties(base), count_biased_ties(result))
    )


def _pair_groups(
    base: Result, result: Result, groups: list[Row]
) -> Iterable[tuple[Row, Row, BootstrapSample, BootstrapSample]]:
    """Pair `groups` and their samples with those of `base`. There are no pairs if the groups differ."""
    has_same_groups = _get_group_sizes(base) == _get_group_sizes(result)
    if not (has_same_groups and base.group_samples and result.group_samples):
        return ()
    return zip(groups, base.groups or [], result.group_samples, base.group_samples, strict=True)


def _format_baseline_name(base: Result, result: Result) -> str:
    if not is_window_sweep(base, result):
        return base.model
    return " ".join([base.model, *(f"{name}={base.resolved[name]}" for name in _WINDOW_FIELDS)])


def _get_group_sizes(result: Result) -> list[tuple[str, int]]:
    return [(str(group["group"]), group["documents"]) for group in result.groups or []]


def _choose_denominator(base: Result, result: Result) -> Denominator:
    if not _has_same_tokens(base, result):
        return "num_bytes"
    return "scored_documents" if result.resolved.get("protocol") == "lambada" else "tokens"


def _build_incomparable_entry(base: Result, reason: str) -> Row:
    null_fields = dict.fromkeys(["unit", "difference", "interval"])
    return {"with": base.model, **null_fields, "verdict": "incomparable", "reason": reason}


def _build_comparison(base: Result, result: Result, difference: float, interval: Interval | None) -> Row:
    """Build the `comparison` entry of `result` from a `difference` and an `interval` in nats."""
    denominator, reason = _choose_denominator(base, result), None
    unit, scale = (
        ("bits_per_byte", 1 / NATS_PER_UNIT["2"])
        if denominator == "num_bytes"
        else ("cross_entropy", 1 / NATS_PER_UNIT[result.base])
    )
    drift = sum(
        abs(r.precision_drift) * r.tokens / np.sum(getattr(r.sample.documents, denominator))
        for r in (result, base)
        if r.precision_drift
    )
    if not math.isfinite(difference):
        reason = "a token has probability zero" if math.isnan(difference) else None
    elif interval is None:
        reason = NO_INTERVAL
    elif interval[0] <= 0 <= interval[1]:
        reason = "the difference is within its interval"
    elif abs(difference) <= ROUNDING_TOLERANCE:
        reason = "the difference is within rounding"
    elif abs(difference) <= drift:
        reason = "the difference is within the precision drift"
    return {
        "with": _format_baseline_name(base, result),
        "unit": unit,
        "difference": None if math.isnan(difference) else float(difference * scale),
        "interval": interval and [bound * scale for bound in interval],
        "verdict": "unresolved" if reason else "better" if difference < 0 else "worse",
        "reason": reason,
    }
