"""Compare log-probabilities that may be infinite or NaN."""

import numpy as np

from lmppl.utils.columns import Floats


def compute_abs_errors(actual: Floats, expected: Floats) -> Floats:
    """Return `abs(actual - expected)`, with 0 for equal infinities and infinity for NaN."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(
            np.where(actual == expected, 0, np.abs(actual - expected)), nan=np.inf, posinf=np.inf
        )
