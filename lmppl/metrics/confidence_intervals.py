"""Compute 95% confidence intervals that allow for correlation between adjacent text.

An interval is the widest of three estimates: a bootstrap over documents, and Student's t over 16 and over 8
contiguous batches of the corpus (batch means). The bootstrap is the most precise if documents are independent;
the batch means capture the correlation between adjacent documents.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import numpy as np

from lmppl.metrics.statistics import SufficientStats
from lmppl.metrics.student_t import compute_t_quantile
from lmppl.utils.columns import Floats, Ints

Interval = tuple[float, float]
Denominator = Literal["tokens", "num_bytes", "num_words", "scored_documents", "choice_records"]
ResamplingUnit = Literal["documents", "blocks"]

MIN_UNITS = 20
MIN_BYTES = 19 << 10  # a corpus must exceed this size to be resampled by block
RESAMPLE_COUNT = 2000
DOCUMENT_BINS = 512  # document i goes to bin i mod 512, which preserves the variance of a sum
MAX_BLOCKS = 64
FIRST_BLOCK_BYTES = 16  # doubles whenever the text exceeds MAX_BLOCKS blocks
T_QUANTILE_BY_BATCH_COUNT = {16: 2.1314, 8: 2.3646}  # at 97.5%, for batch_count - 1 degrees of freedom
# These are known only once a document ends. They are added to the block in which it begins.
DOCUMENT_FIELDS = ("scored_documents", "choice_records", "correct_choices", "correct_choices_norm")
SAMPLED_FIELDS = ("nats", "tokens", "num_bytes", "num_words", "kl_nats", *DOCUMENT_FIELDS)


@dataclass
class BootstrapSample:
    """Hold a corpus's statistics in a bounded number of bins, whose boundaries depend only on the source text."""

    documents: SufficientStats = field(default_factory=SufficientStats)
    blocks: SufficientStats = field(default_factory=SufficientStats)
    block_bytes: int = FIRST_BLOCK_BYTES

    def add_documents(self, stats: SufficientStats, document_indices: Ints) -> None:
        self.documents += stats.select_fields(SAMPLED_FIELDS).sum_by_label(
            document_indices % DOCUMENT_BINS, DOCUMENT_BINS
        )

    def add_blocks(self, stats: SufficientStats, byte_offsets: Ints) -> None:
        """Add the `stats` of token spans that begin at `byte_offsets` in the corpus."""
        while byte_offsets.max(initial=0) >= MAX_BLOCKS * self.block_bytes:
            self.blocks, self.block_bytes = self._merge_blocks(2 * self.block_bytes), 2 * self.block_bytes
        self.blocks += stats.select_fields(SAMPLED_FIELDS).sum_by_label(
            byte_offsets // self.block_bytes, MAX_BLOCKS
        )

    def _merge_blocks(self, block_bytes: int) -> SufficientStats:
        return self.blocks.sum_by_label(
            np.arange(MAX_BLOCKS) // (block_bytes // self.block_bytes), MAX_BLOCKS
        )

    def choose_unit(self) -> ResamplingUnit | None:
        """Return the resampling unit: documents, unless they are few or one exceeds a quarter of the text."""
        byte_counts = np.asarray(self.documents.num_bytes)
        has_enough_documents = np.count_nonzero(self.documents.tokens) >= MIN_UNITS
        has_enough_blocks = (
            byte_counts.sum() > MIN_BYTES and np.count_nonzero(self.blocks.tokens) >= MIN_UNITS
        )
        if has_enough_blocks and not (has_enough_documents and 4 * byte_counts.max() <= byte_counts.sum()):
            return "blocks"
        return "documents" if has_enough_documents else None

    def compute_interval(self, denominator: Denominator, numerator: str = "nats") -> Interval | None:
        """Return the interval of sum(`numerator`) / sum(`denominator`)."""
        interval = _compute_ratio_interval([(1, self)], denominator, numerator)
        return interval and (max(0.0, interval[0]), interval[1])

    def compute_difference_interval(
        self, base: "BootstrapSample", denominator: Denominator
    ) -> Interval | None:
        """Return the paired interval of nats per `denominator`, minus that of `base` on the same text."""
        return _compute_ratio_interval([(-1, base), (1, self)], denominator, "nats")


Terms = Sequence[tuple[int, BootstrapSample]]  # (sign, sample) pairs over the same text
Linearized = tuple[float, Floats]  # an estimate, and the influence of each bin on it


def compute_macro_average(
    groups: Sequence[Terms], denominator: Denominator
) -> tuple[float, Interval | None] | None:
    """Return the unweighted mean over `groups` of a signed sum of ratios, and its interval.

    Groups are assumed independent. Those too small for their own interval are pooled by Welch's method.
    """
    estimates, squared_half_widths, small_groups = [], [], []
    for terms in groups:
        linearized = _linearize_ratios(
            [(sign, sample.documents) for sign, sample in terms], denominator, "nats"
        )
        if linearized is None:
            return None
        estimate, influence = linearized
        estimates.append(estimate)
        if interval := _compute_ratio_interval(terms, denominator, "nats"):
            squared_half_widths.append((np.ptp(interval) / 2) ** 2)
        else:
            small_groups.append((influence @ influence, len(influence)))
    mean = float(np.mean(estimates))
    if any(count < 2 for _, count in small_groups):
        return mean, None
    variances = [squares * count / (count - 1) for squares, count in small_groups]
    if total_variance := sum(variances):
        degrees_of_freedom = total_variance**2 / sum(
            variance**2 / (count - 1) for variance, (_, count) in zip(variances, small_groups, strict=True)
        )
        squared_half_widths.append(total_variance * compute_t_quantile(float(degrees_of_freedom)) ** 2)
    half_width = float(np.sqrt(sum(squared_half_widths)) / len(groups))
    return mean, (mean - half_width, mean + half_width)


def _compute_ratio_interval(terms: Terms, denominator: Denominator, numerator: str) -> Interval | None:
    """Return the interval of a signed sum of ratios."""
    unit = "documents" if denominator == "scored_documents" else terms[0][1].choose_unit()
    if unit is None:
        return None
    by_document, by_block = linearize_samples(terms, denominator, numerator)
    by_unit = by_document if unit == "documents" else by_block
    if by_unit is None or len(by_unit[1]) < MIN_UNITS:
        return None
    estimate, influence = by_unit
    if np.linalg.norm(influence) <= 1e-12 * abs(estimate):
        return estimate, estimate
    half_width = max(
        _compute_bootstrap_half_width(influence),
        compute_batch_means_half_width(by_block[1]) if by_block else 0.0,
    )
    return estimate - half_width, estimate + half_width


def linearize_samples(
    terms: Terms, denominator: Denominator, numerator: str
) -> tuple[Linearized | None, Linearized | None]:
    """Linearize a signed sum of ratios by document, and by block."""
    block_bytes = max(sample.block_bytes for _, sample in terms)
    documents = [(sign, sample.documents) for sign, sample in terms]
    blocks = [(sign, sample._merge_blocks(block_bytes)) for sign, sample in terms]
    by_document = _linearize_ratios(documents, denominator, numerator)
    return by_document, _linearize_ratios(blocks, denominator, numerator)


def _linearize_ratios(
    terms: Sequence[tuple[int, SufficientStats]], denominator: Denominator, numerator: str
) -> Linearized | None:
    """Return a signed sum of ratios, and the influence on it of each bin that has tokens."""
    estimate, influence, has_tokens = 0.0, np.zeros(1), np.zeros(1, bool)
    for sign, bins in terms:
        numerators, denominators = getattr(bins, numerator), getattr(bins, denominator)
        if not np.isfinite(numerators).all() or not np.any(denominators):
            return None
        ratio = np.sum(numerators) / denominators.sum()
        estimate += sign * ratio
        influence = influence + sign * (numerators - ratio * denominators) / denominators.sum()
        has_tokens = has_tokens | (bins.tokens + bins.choice_records > 0)
    return float(estimate), influence[has_tokens]


def _compute_bootstrap_half_width(influence: Floats) -> float:
    """Compute a symmetric bootstrap-t, which keeps its coverage down to 20 bins, unlike the percentile method."""
    bin_count, standard_error = len(influence), np.linalg.norm(influence)
    sums, squares = (_draw_resample_counts(bin_count) @ np.stack([influence, influence**2], axis=1)).T
    resampled_errors = np.sqrt(np.maximum(squares - sums**2 / bin_count, 1e-4 * standard_error**2))
    return float(standard_error * np.quantile(np.abs(sums) / resampled_errors, 0.95))


def compute_batch_means_half_width(influence: Floats) -> float:
    block_count = len(influence)
    half_widths = (
        quantile
        * np.linalg.norm(np.bincount(np.arange(block_count) * batch_count // block_count, influence))
        * np.sqrt(batch_count / (batch_count - 1))
        for batch_count, quantile in T_QUANTILE_BY_BATCH_COUNT.items()
        if batch_count <= block_count
    )
    return float(max(half_widths, default=0.0))


@lru_cache(maxsize=MAX_BLOCKS)
def _draw_resample_counts(bin_count: int) -> Floats:
    """Return how often each resample draws each bin, with shape (RESAMPLE_COUNT, bin_count)."""
    draws = np.random.default_rng(0).integers(bin_count, size=(RESAMPLE_COUNT, bin_count))
    draws += bin_count * np.arange(RESAMPLE_COUNT)[:, None]
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)
