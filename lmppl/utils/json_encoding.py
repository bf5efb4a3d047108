"""The representation of non-finite floats in lmppl's JSON output."""

import math


def encode_non_finite(value: float) -> str | None:
    """Map NaN to None, and an infinity to a string that Python's `float` and JavaScript's `Number` parse."""
    if math.isnan(value):
        return None
    return "Infinity" if value > 0 else "-Infinity"
