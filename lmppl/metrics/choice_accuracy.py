"""Compute multiple-choice accuracies, their 95% confidence intervals and their paired differences.

A bootstrap of a proportion near 0 or 1 is too narrow, so these intervals add pseudo-counts instead. Like those
of a loss, they are widened to the batch-means interval if adjacent records are correlated.
"""

import math

import numpy as np

from lmppl.metrics.confidence_intervals import (
    BootstrapSample,
    Interval,
    Terms,
    compute_batch_means_half_width,
    linearize_samples,
)
from lmppl.metrics.statistics import SufficientStats
from lmppl.metrics.student_t import NORMAL_QUANTILE, compute_t_quantile
from lmppl.metrics.tables import Row

# The field of `SufficientStats` that each accuracy counts.
COUNT_BY_METRIC = {"choice_accuracy": "correct_choices", "choice_accuracy_norm": "correct_choices_norm"}


def compute_choice_fields(stats: SufficientStats, sample: BootstrapSample | None) -> Row:
    """Return the choice metrics of a corpus or a group with the totals `stats`. It is empty without choices."""
    if not stats.choice_records:
        return {}
    fields: Row = {}
    for metric, count_name in COUNT_BY_METRIC.items():
        fields[metric] = float(getattr(stats, count_name) / stats.choice_records)
        fields[f"{metric}_interval"] = sample and compute_accuracy_interval(sample, metric)
    return fields | {"choice_ties": round(stats.tied_choices)}


def compute_accuracy_interval(sample: BootstrapSample, metric: str) -> Interval:
    """Return the Agresti-Coull interval of the accuracy `metric`."""
    totals, pseudo_count = sample.documents.sum(), NORMAL_QUANTILE**2
    adjusted_count = totals.choice_records + pseudo_count
    center = (getattr(totals, COUNT_BY_METRIC[metric]) + pseudo_count / 2) / adjusted_count
    half_width = NORMAL_QUANTILE * math.sqrt(center * (1 - center) / adjusted_count)
    low, high = _widen_to_batch_means((center - half_width, center + half_width), [(1, sample)], metric)
    return max(0.0, low), min(1.0, high)


def compute_accuracy_difference(
    base: BootstrapSample, sample: BootstrapSample, metric: str
) -> tuple[float, Interval | None]:
    """Return the accuracy of `sample` minus that of `base`, and its paired interval by Bonett and Price's method."""
    terms, record_count = [(-1, base), (1, sample)], float(np.sum(sample.documents.choice_records))
    by_record, _ = linearize_samples(terms, "choice_records", COUNT_BY_METRIC[metric])
    assert by_record
    difference, influence = by_record
    if (bin_count := len(influence)) < 2:
        return difference, None
    # The variance of the difference in counts. The 2 is one added record in each discordant cell.
    variance = float(influence @ influence) * record_count**2 * bin_count / (bin_count - 1) + 2
    center = difference * record_count / (record_count + 2)
    half_width = compute_t_quantile(bin_count - 1) * math.sqrt(variance) / (record_count + 2)
    low, high = _widen_to_batch_means((center - half_width, center + half_width), terms, metric)
    return difference, (max(-1.0, low), min(1.0, high))


def _widen_to_batch_means(interval: Interval, terms: Terms, metric: str) -> Interval:
    _, by_block = linearize_samples(terms, "choice_records", COUNT_BY_METRIC[metric])
    if by_block is None:
        return interval
    estimate, half_width = by_block[0], compute_batch_means_half_width(by_block[1])
    return float(min(interval[0], estimate - half_width)), float(max(interval[1], estimate + half_width))
