"""Accumulate histograms of the per-token differences between a model and its reference."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lmppl.utils.columns import Floats, Ints

KL_EDGES = np.geomspace(1e-9, 1e4, 6000)  # 0.5% apart
_POSITIVE_CHANGE_EDGES = np.geomspace(1e-9, 1, 4150)
CHANGE_EDGES = np.concatenate([-_POSITIVE_CHANGE_EDGES[::-1], _POSITIVE_CHANGE_EDGES])
KL_PERCENTILES = (50, 90, 99, 99.9)
CHANGE_PERCENTILES = (0.1, 1, 10, 50, 90, 99, 99.9)


@dataclass
class DivergenceHistogram:
    """Count tokens in the bins that `KL_EDGES` and `CHANGE_EDGES` define."""

    kl_counts: Ints
    change_counts: Ints  # of the change in the target's probability
    max_kl: float

    @classmethod
    def from_values(cls, kl: Floats, changes: Floats) -> Self:
        return cls(
            _compute_histogram(KL_EDGES, kl),
            _compute_histogram(CHANGE_EDGES, changes),
            float(kl.max(initial=0)),
        )

    def __add__(self, other: Self) -> Self:
        max_kl = max(self.max_kl, other.max_kl)
        return type(self)(self.kl_counts + other.kl_counts, self.change_counts + other.change_counts, max_kl)

    def compute_kl_percentiles(self) -> dict[str, float]:
        upper_edges = np.concatenate([[0], KL_EDGES[1:], [np.inf]])  # the first bin holds zeros
        return _compute_percentiles(self.kl_counts, np.minimum(upper_edges, self.max_kl), KL_PERCENTILES)

    def compute_change_percentiles(self) -> dict[str, float]:
        upper_edges = np.append(CHANGE_EDGES, 1)
        upper_edges[len(_POSITIVE_CHANGE_EDGES)] = 0
        return _compute_percentiles(self.change_counts, upper_edges, CHANGE_PERCENTILES)


def _compute_histogram(edges: Floats, values: Floats) -> Ints:
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)


def _compute_percentiles(
    counts: Ints, upper_edges: Floats, percentiles: tuple[float, ...]
) -> dict[str, float]:
    cumulative_counts = np.cumsum(counts)
    return {
        f"{percentile:g}": float(
            upper_edges[np.searchsorted(cumulative_counts, percentile / 100 * cumulative_counts[-1])]
        )
        for percentile in percentiles
    }
