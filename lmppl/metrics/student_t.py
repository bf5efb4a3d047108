"""Compute Student's t quantile. `scipy.special.stdtrit` would add 0.3 s of import time to a command."""

import math
from functools import cache

import numpy as np

from lmppl.utils.columns import Floats

NORMAL_QUANTILE = 1.959963984540054  # at 97.5%
_QUADRATURE_NODE_COUNT = 48
_NEWTON_STEP_COUNT = 12


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the 97.5% quantile for any real `degrees_of_freedom` of at least 1.

    With t = sqrt(df) tan(angle), the density of the angle is proportional to cos(angle)^(df - 1). Its integral is
    concave, so Newton's method converges monotonically from the normal quantile, which is a lower bound.
    """
    df, (nodes, weights) = degrees_of_freedom, _get_quadrature_rule()
    scale = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2)) / math.sqrt(math.pi)
    angle = math.atan(NORMAL_QUANTILE / math.sqrt(df))
    for _ in range(_NEWTON_STEP_COUNT):
        central_probability = scale * angle * float(weights @ np.cos(angle * nodes) ** (df - 1))
        angle += (0.95 - central_probability) / (2 * scale * math.cos(angle) ** (df - 1))
    return math.sqrt(df) * math.tan(angle)


@cache
def _get_quadrature_rule() -> tuple[Floats, Floats]:
    """Return the Gauss-Legendre nodes and weights on [-1, 1]."""
    return np.polynomial.legendre.leggauss(_QUADRATURE_NODE_COUNT)
