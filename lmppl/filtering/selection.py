"""Select records by threshold, share or quantile, and assign their buckets.

The ranking of a group has its records that have a score and are within `max_unknown_share`, by ascending rank
and then by position.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from lmppl.config.filter_settings import FilterSettings
from lmppl.errors import InputError
from lmppl.filtering.order_statistics import (
    KEY_DTYPE,
    count_preceding_bounds,
    find_order_statistics,
    is_after,
)
from lmppl.filtering.spool import Spool, create_rows
from lmppl.utils.columns import Bools, Floats, Ints

PERCENTILES = (0, 1, 5, 10, 25, 50, 75, 90, 95, 99, 100)
MAX_BUCKET_BOUNDS = 2_000_000  # over all groups


@dataclass
class GroupStats:
    """Each field is [group_count]."""

    record_counts: Ints
    scored_counts: Ints
    ranked_counts: Ints
    kept_counts: Ints
    min_kept_ranks: Floats  # NaN if no record with a score is kept
    max_kept_ranks: Floats


def has_selection(settings: FilterSettings) -> bool:
    """Return True if `settings` can drop a record. The default of `max_unknown_share` alone does not."""
    bounds = (
        settings.min_perplexity,
        settings.max_perplexity,
        settings.lowest,
        settings.highest,
        settings.quantiles,
    )
    return any(bounds) or "max_unknown_share" in settings.model_fields_set


class RecordSelector:
    def __init__(self, records: Spool, group_count: int, settings: FilterSettings, directory: Path) -> None:
        """Find the bounds of the selection in `records`, a spool of `RECORD_DTYPE`. Spill to `directory`."""
        self._records, self._settings, self._directory = records, settings, directory
        self.stats = self._count_records(group_count)
        scored_counts, ranked_counts = self.stats.scored_counts, self.stats.ranked_counts
        # Each bound is the last key that is on its lower side: [group_count, n], or None if it is not requested.
        self.lowest_bounds = self._highest_bounds = self._quantile_bounds = self._bucket_bounds = None
        if settings.lowest:
            counts = np.minimum(_scale_counts(scored_counts, settings.lowest), ranked_counts)
            self.lowest_bounds = self._find_bounds(counts[:, None])
        if settings.highest:
            counts = np.minimum(_scale_counts(scored_counts, settings.highest), ranked_counts)
            self._highest_bounds = self._find_bounds(counts[:, None], is_descending=True)
        if settings.quantiles:
            ordinals = [_scale_counts(ranked_counts, quantile) for quantile in settings.quantiles]
            self._quantile_bounds = self._find_bounds(np.stack(ordinals, 1))
        if bucket_count := settings.buckets:
            if group_count * bucket_count > MAX_BUCKET_BOUNDS:
                raise InputError(
                    f"--buckets {bucket_count} in each of {group_count:,} groups is over {MAX_BUCKET_BOUNDS:,} "
                    "buckets. Use fewer."
                )
            # The record with index i of n is in bucket i * bucket_count // n.
            self._bucket_bounds = self._find_bounds(
                -(-np.outer(ranked_counts, range(1, bucket_count)) // bucket_count)
            )

    def compute_percentiles(self) -> dict[str, float]:
        """Return `PERCENTILES` of all ranked records by the nearest-rank method, so each is a record's value."""
        if not (count := int(self.stats.ranked_counts.sum())):
            return {}
        ordinals = np.array([[max(1, -(-count * percent // 100)) for percent in PERCENTILES]])
        keys = (
            create_rows(KEY_DTYPE, rank=keys["rank"], position=keys["position"]) for keys in self._iter_keys()
        )
        ranks = find_order_statistics(keys, ordinals, self._directory)["rank"][0]
        return dict(zip(map(str, PERCENTILES), ranks.tolist(), strict=True))

    def select_records(self) -> Iterator[np.ndarray]:
        """Yield the blocks of kept records with their `bucket`, and add them to `stats`."""
        for rows in self._records.iter_blocks():
            kept = rows[self._is_selected(rows)] if has_selection(self._settings) else rows
            if self._bucket_bounds is not None:
                buckets = count_preceding_bounds(kept, self._bucket_bounds)
                kept["bucket"] = np.where(self._is_ranked(kept), buckets, np.nan)
            groups, ranks = np.ascontiguousarray(kept["group"]), np.ascontiguousarray(kept["rank"])
            np.add.at(self.stats.kept_counts, groups, 1)
            np.fmin.at(self.stats.min_kept_ranks, groups, ranks)
            np.fmax.at(self.stats.max_kept_ranks, groups, ranks)
            yield kept

    def _is_ranked(self, rows: np.ndarray) -> Bools:
        return ~np.isnan(rows["rank"]) & ~(rows["unknown_share"] > self._settings.max_unknown_share)

    def _is_selected(self, rows: np.ndarray) -> Bools:
        settings, groups, is_selected = self._settings, rows["group"], self._is_ranked(rows)
        if settings.min_perplexity:
            is_selected &= rows["perplexity"] >= settings.min_perplexity
        if settings.max_perplexity:
            is_selected &= rows["perplexity"] <= settings.max_perplexity
        if self.lowest_bounds is not None:
            is_selected &= ~is_after(rows, self.lowest_bounds[groups, 0])
        if self._highest_bounds is not None:
            is_selected &= ~is_after(_create_keys(rows, is_descending=True), self._highest_bounds[groups, 0])
        if self._quantile_bounds is not None:
            is_selected &= count_preceding_bounds(rows, self._quantile_bounds) == 1
        return is_selected

    def _count_records(self, group_count: int) -> GroupStats:
        stats = GroupStats(*np.zeros((4, group_count), np.int64), *np.full((2, group_count), np.nan))
        for rows in self._records.iter_blocks():
            np.add.at(stats.record_counts, rows["group"], 1)
            np.add.at(stats.scored_counts, rows["group"][~np.isnan(rows["rank"])], 1)
            np.add.at(stats.ranked_counts, rows["group"][self._is_ranked(rows)], 1)
        return stats

    def _iter_keys(self, is_descending: bool = False) -> Iterator[np.ndarray]:
        for rows in self._records.iter_blocks():
            yield _create_keys(rows, is_descending)[self._is_ranked(rows)]

    def _find_bounds(self, ordinals: Ints, is_descending: bool = False) -> np.ndarray:
        return find_order_statistics(self._iter_keys(is_descending), ordinals, self._directory)


def _create_keys(rows: np.ndarray, is_descending: bool) -> np.ndarray:
    """Return the sort keys of `rows`. In either direction, a tie goes to the earlier record."""
    ranks = 0.0 - rows["rank"] if is_descending else rows["rank"]
    return create_rows(KEY_DTYPE, group=rows["group"], rank=ranks, position=rows["position"])


def _scale_counts(counts: Ints, share: float) -> Ints:
    """Return floor(share * count) in decimal arithmetic: 0.29 of 100 is 29, but 0.29 * 100 < 29 in floats."""
    fraction = Fraction(str(share))
    return np.array([math.floor(fraction * count) for count in counts.tolist()], np.int64)
