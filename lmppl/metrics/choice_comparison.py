"""Test whether two results on the same multiple-choice records differ significantly in accuracy."""

from lmppl.metrics.choice_accuracy import compute_accuracy_difference
from lmppl.metrics.confidence_intervals import BootstrapSample
from lmppl.metrics.result import Result
from lmppl.metrics.tables import Row

METRIC_BY_COMPARISON = {
    "choice_comparison": "choice_accuracy",
    "choice_norm_comparison": "choice_accuracy_norm",
}


def has_same_choices(base: Result, result: Result) -> bool:
    """Return True if both results have the same records, choices and labels. Their tokens may differ."""
    return base.choice_accuracy is not None and base.resolved["data"] == result.resolved["data"]


def count_biased_ties(result: Result, group: Row | None = None) -> int:
    """Count the ties in `result`, or in its `group`, that were broken by order, which can inflate an accuracy."""
    tie_count = group["choice_ties"] if group else result.choice_ties or 0
    return tie_count if result.resolved.get("protocol") == "lm-eval" else 0


def compare_choices(
    base_name: str, base: BootstrapSample, sample: BootstrapSample, tie_counts: tuple[int, int]
) -> Row:
    """Return the entries of `METRIC_BY_COMPARISON`. `tie_counts` has the `count_biased_ties` of each."""
    entries = {}
    for name, metric in METRIC_BY_COMPARISON.items():
        difference, interval = compute_accuracy_difference(base, sample, metric)
        reason = None
        if interval is None:
            reason = "there is only one record"
        elif interval[0] <= 0 <= interval[1]:
            reason = "the difference is within its interval"
        elif round(abs(difference) * sample.documents.sum().choice_records) <= tie_counts[difference > 0]:
            reason = "ties between choices could explain the difference"
        entries[name] = {
            "with": base_name,
            "unit": metric,
            "difference": difference,
            "interval": interval and list(interval),
            "verdict": "unresolved" if reason else "better" if difference > 0 else "worse",
            "reason": reason,
        }
    return entries
